"""Structured output: which tokens a grammar allows next, computed by llguidance.

A constraint's state depends only on the answer so far, so any worker can rebuild it.
"""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from tokenizers import Tokenizer

from .errors import ConfigError
from .process import count_usable_cores
from .tokenizer_files import load_tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)  # verbose errors would quote the answer
_MAX_PROBLEM_LENGTH = 300
_MAX_MASK_THREADS = 8
# llguidance needs one end token for all answers, but each request has its own stop tokens. So it
# is given this made-up token.
_END_TOKEN = "<|end of grammar|>"


class GrammarError(ValueError):
    """An answer cannot continue under its grammar. Other requests are not affected."""


class GrammarCompiler:
    """Compiles grammars for one model. It is thread-safe. Its first use loads the tokenizer."""

    def __init__(
        self, source: Path | Callable[[], str], vocab_size: int, eos_ids: Iterable[int] = ()
    ) -> None:
        """`source` is the model's folder, or a function that returns its tokenizer as JSON.

        `eos_ids` are never allowed as text. They are optional, as each request has its stop ids.
        """
        self._source = source
        self._vocab_size = vocab_size
        self._eos_ids = frozenset(eos_ids)
        self._lock = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def start(self, grammar: str, stop_ids: Iterable[int]) -> Constraint:
        """Compile a grammar for a new answer, without the GIL. Raises GrammarError."""
        tokenizer = self.load()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        _raise_if_failed(matcher)
        eos_ids = (*self._eos_ids, tokenizer.eos_token)
        banned_ids = {token for token in eos_ids if token < self._vocab_size}
        return Constraint(
            matcher=matcher,
            matcher_vocab_size=tokenizer.vocab_size,
            vocab_size=self._vocab_size,
            stop_ids=frozenset(stop_ids),
            banned_ids=banned_ids,
        )

    def load(self) -> LLTokenizer:
        """Load the tokenizer, which is slow, unless it is already loaded. Raises GrammarError."""
        with self._lock:
            try:
                self._tokenizer = self._tokenizer or self._build_tokenizer()
            except (ConfigError, ValueError) as error:
                raise GrammarError(f"this model's tokenizer takes no grammar: {error}") from None
            return self._tokenizer

    def _build_tokenizer(self) -> LLTokenizer:
        if callable(self._source):
            backend = Tokenizer.from_str(self._source())
        else:
            backend = load_tokenizer(Path(self._source)).backend_tokenizer
        backend.add_special_tokens([_END_TOKEN])
        size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
        return LLTokenizer(backend.to_str(), size, backend.token_to_id(_END_TOKEN))


class Constraint:
    """One answer's state in its grammar. A stop token is never text, and can only end it."""

    def __init__(
        self,
        matcher: LLMatcher,
        matcher_vocab_size: int,
        vocab_size: int,
        stop_ids: frozenset[int],
        banned_ids: set[int],
    ) -> None:
        self._matcher = matcher
        self._matcher_vocab_size = matcher_vocab_size
        self._stop_ids = stop_ids
        self._never_text = stop_ids | banned_ids
        self._vocab_size = vocab_size
        self._ended = False  # by a stop token, which the matcher never sees

    def allowed_mask(self) -> bytes:
        """Return a bitmask in which token t may come next if `mask[t // 8] >> t % 8 & 1`.

        The mask fills whole 32-bit words. If no token is allowed, GrammarError is raised.
        """
        return self._finish_mask(b"" if self._ended else self._matcher.compute_bitmask())

    def _finish_mask(self, matcher_mask: bytes) -> bytes:
        """Fit llguidance's mask to the model's vocabulary and to this answer's stop tokens."""
        size = (self._vocab_size + 31) // 32 * 4
        mask = bytearray(matcher_mask[:size].ljust(size, b"\0"))
        _raise_if_failed(self._matcher)
        for token in (*self._never_text, *range(self._vocab_size, size * 8)):
            mask[token >> 3] &= ~(1 << (token & 7))
        if self._matcher.is_accepting():
            for token in self._stop_ids:
                mask[token >> 3] |= 1 << (token & 7)
        if mask.count(0) == size:
            raise GrammarError("the grammar allows no further token, given the stop tokens")
        return bytes(mask)

    def accept(self, token: int) -> None:
        """Advance by one token. If it cannot come next, change nothing and raise GrammarError."""
        if not self._advance(token):
            _raise_if_failed(self._matcher)
            raise GrammarError(f"the grammar does not allow token {token} here")

    def fork(self) -> Constraint:
        """Return an independent copy. Not every grammar supports rolling a token back."""
        forked = copy.copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def _advance(self, token: int) -> bool:
        if self._ended or not 0 <= token < self._vocab_size:
            return False
        if token in self._never_text:
            self._ended = token in self._stop_ids and self._matcher.is_accepting()
            return self._ended
        return self._matcher.try_consume_tokens([token]) == 1


def compute_masks(constraints: Sequence[Constraint]) -> list[bytes | GrammarError]:
    """Compute the `allowed_mask` of several unfinished answers in parallel, without the GIL."""
    if not constraints:
        return []
    bitmask = allocate_token_bitmask(len(constraints), constraints[0]._matcher_vocab_size)
    matchers = [(constraint._matcher, row) for row, constraint in enumerate(constraints)]
    fill_next_token_bitmask_par(_start_executor(), matchers, bitmask)
    results: list[bytes | GrammarError] = []
    for constraint, row in zip(constraints, bitmask, strict=True):
        try:
            results.append(constraint._finish_mask(row.tobytes()))
        except GrammarError as error:
            results.append(error)
    return results


@functools.cache
def _start_executor() -> LLExecutor:
    return LLExecutor(min(_MAX_MASK_THREADS, count_usable_cores()))


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        problem = matcher.get_error().replace("<non-verbose/>", "").strip()
        problem = problem.replace("NoExtensionBias", "the grammar allows no further token")
        raise GrammarError(problem[:_MAX_PROBLEM_LENGTH])
