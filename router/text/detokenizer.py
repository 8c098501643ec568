"""Incremental detokenising, which releases only whole characters and ends at a stop string."""

from __future__ import annotations

import codecs
from typing import TYPE_CHECKING

from .tool_parser import ReasoningSkipper

if TYPE_CHECKING:
    from .conversation import ResponseSyntax
    from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class IncrementalDetokenizer:
    """Turns one answer's tokens into text by decoding their bytes, so released text never changes.

    Decoding the growing list of ids again lacks that property: with byte fallback, one stray byte
    turns the valid characters before it into U+FFFD.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: tuple[str, ...],
        starts_text: bool,
        shown_special_ids: frozenset[int] = frozenset(),
        syntax: ResponseSyntax | None = None,
    ) -> None:
        """The last three arguments are described in `TokenizedPrompt`.

        Stop strings do not apply inside the reasoning that `syntax` allows.
        """
        self._tokenizer = tokenizer
        self._stop = stop
        self._stop_first_chars = {string[0] for string in stop}
        self._at_text_start = starts_text
        self._shown_special_ids = shown_special_ids
        self._decoder = _Utf8Decoder(errors="replace")
        self._held = ""  # text that may turn out to begin a stop string
        self._skipper = None  # set until the reasoning has ended
        if stop and syntax and syntax.reasoning_format:
            self._skipper = ReasoningSkipper(syntax)
        self.num_chars = 0  # decoded so far, whether released or held
        self.matched_stop: str | None = None  # the stop string that ended the text

    @property
    def stopped(self) -> bool:
        return self.matched_stop is not None

    def add(self, token: int, may_stop: bool) -> str:
        """Add a token and return the text that it releases. `may_stop` enables the stop strings."""
        if token in self._shown_special_ids:
            data = self._tokenizer.token_bytes(token)
        else:
            data = self._tokenizer.text_bytes(token)
        if self._at_text_start and data:
            self._at_text_start = False
            data = self._tokenizer.first_token_bytes(token)
        text = self._decoder.decode(data)
        self.num_chars += len(text)
        if not self._stop:
            return text
        if self._skipper is None:
            return self._release(text, may_stop)
        reasoning, rest = self._skipper.feed(text)
        if rest is None:
            return reasoning
        self._skipper = None
        return reasoning + self._release(rest, may_stop)

    def flush(self) -> str:
        """Return the text that was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        if self._skipper:
            reasoning, rest = self._skipper.feed("", is_last=True)
            self._skipper = None
            self._held = reasoning + (rest or "")
        return self._held + self._decoder.decode(b"", final=True)

    def _release(self, new_text: str, may_stop: bool) -> str:
        text = self._held + new_text
        if may_stop:
            # Only a match that ends in the new text counts. An earlier one came before `may_stop`.
            num_held = len(self._held)
            starts = [text.find(stop, max(0, num_held - len(stop) + 1)) for stop in self._stop]
            if max(starts) >= 0:
                earliest = min(start for start in starts if start >= 0)
                self.matched_stop = self._stop[starts.index(earliest)]
                return text[:earliest]
        cut = self._find_partial_stop(text)
        self._held = text[cut:]
        return text[:cut]

    def _find_partial_stop(self, text: str) -> int:
        """Return where the longest suffix that could begin a stop string starts, or `len(text)`."""
        for start, char in enumerate(text):
            if char in self._stop_first_chars:
                suffix = text[start:]
                if any(stop.startswith(suffix) for stop in self._stop):
                    return start
        return len(text)
