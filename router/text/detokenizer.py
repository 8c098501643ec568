"""One answer's text, token by token: whole characters only, and cut at a stop string."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDetokenizer:
    """Joins tokens' bytes and decodes those, so text that has been released never changes.

    Decoding ids again as they grow lacks that property: with byte fallback, one stray byte turns
    the valid characters before it into U+FFFD.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: tuple[str, ...],
        starts_text: bool,
        shown_special_ids: frozenset[int] = frozenset(),
    ) -> None:
        """With `opening`, the answer begins a text. The special tokens in `shown` are spelt out."""
        self._shown = shown_special_ids
        self._tokenizer = tokenizer
        self._stop = stop
        self._initials = {string[0] for string in stop}
        self._opening = starts_text
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""  # may turn out to begin a stop string
        self.num_chars = 0  # characters decoded, released or not
        self.matched_stop: str | None = None  # the stop string that ended it

    @property
    def stopped(self) -> bool:
        return self.matched_stop is not None

    def add(self, token: int, may_stop: bool) -> str:
        """The text that this token releases."""
        tokenizer = self._tokenizer
        data = tokenizer.token_bytes(token) if token in self._shown else tokenizer.text_bytes(token)
        if self._opening and data:
            self._opening = False
            data = tokenizer.first_token_bytes(token)
        text = self._decoder.decode(data)
        self.num_chars += len(text)
        return self._release(text, may_stop) if self._stop else text

    def flush(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

    def _release(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop:
            # Only a match that ends in the new text counts: earlier ones were let pass.
            old = len(self._held)
            found = [text.find(string, max(0, old - len(string) + 1)) for string in self._stop]
            if max(found) >= 0:
                first = min(start for start in found if start >= 0)
                self.matched_stop = self._stop[found.index(first)]
                return text[:first]
        cut = next((at for at in range(len(text)) if self._may_begin_stop(text, at)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_begin_stop(self, text: str, at: int) -> bool:
        return text[at] in self._initials and any(s.startswith(text[at:]) for s in self._stop)
