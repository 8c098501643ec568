"""Which tokens a grammar allows next, by llguidance.

A constraint's state depends only on the answer so far, so any worker can rebuild it.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from .errors import ConfigError
from .tokenizer_files import load_tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # or messages would quote the answer
_MAX_PROBLEM_LENGTH = 300
# llguidance needs one end token for all answers, but each has its own. It gets this made-up one.
_END = "<|end of grammar|>"


class GrammarError(ValueError):
    """This one answer cannot go on under its grammar."""


class GrammarCompiler:
    """Safe to use from several threads. The first `start` reads the tokenizer, which is slow."""

    def __init__(
        self, source: Path | Callable[[], str], vocab_size: int, eos_ids: Iterable[int] = ()
    ) -> None:
        """`source` is the model's folder, or gives its tokenizer as JSON.

        `eos_ids` are never text. They may be left out: each answer brings its own stop ids.
        """
        self._source = source
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def start(self, grammar: str, stop_ids: Iterable[int]) -> Constraint:
        """At the beginning of an answer. Compiles without the GIL. Raises GrammarError."""
        tokenizer = self.load()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        _check(matcher)
        barred = {
            token for token in (*self._eos_ids, tokenizer.eos_token) if token < self._vocab_size
        }
        return Constraint(matcher, self._vocab_size, frozenset(stop_ids), barred)

    def load(self) -> LLTokenizer:
        """Read the tokenizer now, unless that has been done. Raises GrammarError."""
        with self._lock:
            try:
                self._tokenizer = self._tokenizer or self._read()
            except (ConfigError, ValueError) as error:
                raise GrammarError(f"this model's tokenizer takes no grammar: {error}") from None
            return self._tokenizer

    def _read(self) -> LLTokenizer:
        if callable(self._source):
            backend = Tokenizer.from_str(self._source())
        else:
            backend = load_tokenizer(Path(self._source)).backend_tokenizer
        backend.add_special_tokens([_END])
        size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
        return LLTokenizer(backend.to_str(), size, backend.token_to_id(_END))


class Constraint:
    """One answer's place in its grammar. A stop token is never text: it can only end the answer."""

    def __init__(
        self, matcher: LLMatcher, vocab_size: int, stop_ids: frozenset[int], barred: set[int]
    ) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._never_text = stop_ids | barred
        self._vocab_size = vocab_size
        self._ended = False  # by a stop token, which the matcher never sees

    def allowed_mask(self) -> bytes:
        """Token t may come next if `mask[t // 8] >> t % 8 & 1`.

        The mask fills whole 32-bit words, and is never empty: GrammarError is raised instead.
        """
        size = (self._vocab_size + 31) // 32 * 4
        mask = bytearray(size if self._ended else self._matcher.compute_bitmask()[:size])
        _check(self._matcher)
        for token in (*self._never_text, *range(self._vocab_size, size * 8)):
            mask[token >> 3] &= ~(1 << (token & 7))
        if self._matcher.is_accepting():
            for token in self._stop_ids:
                mask[token >> 3] |= 1 << (token & 7)
        if mask.count(0) == size:
            raise GrammarError("the grammar allows no further token, given the stop tokens")
        return bytes(mask)

    def accept(self, token: int) -> None:
        """Raises GrammarError, and stays as it was, if the token cannot come next."""
        if not self._advance(token):
            _check(self._matcher)
            raise GrammarError(f"the grammar does not allow token {token} here")

    def fork(self) -> Constraint:
        """A copy that goes on by itself. Not every grammar could take a token back."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def valid_prefix(self, tokens: Sequence[int]) -> int:
        """How many of these `accept` would take in turn. Nothing changes.

        Where the grammar dictates the text, `allowed` is narrower: it has only the usual spelling.
        """
        twin = self.fork()
        return next(
            (at for at, token in enumerate(tokens) if not twin._advance(token)), len(tokens)
        )

    def _advance(self, token: int) -> bool:
        if self._ended or not 0 <= token < self._vocab_size:
            return False
        if token in self._never_text:
            self._ended = token in self._stop_ids and self._matcher.is_accepting()
            return self._ended
        return self._matcher.try_consume_tokens([token]) == 1


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        problem = matcher.get_error().replace("<non-verbose/>", "").strip()
        problem = problem.replace("NoExtensionBias", "the grammar allows no further token")
        raise GrammarError(problem[:_MAX_PROBLEM_LENGTH])
