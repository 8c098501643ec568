"""The shapes to which steps are padded, so that a few graphs can replay all of them.

A decode step, in which every sequence has one token, is padded to a number of sequences. Any other
step is padded to a number of tokens and, more coarsely, to a number of sequences. Kernels read the
real lengths on the device.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..step import MAX_CAPTURED_TOKENS
from .inputs import StepShape

# A padding token costs as much as a real one, so these are no further apart than a matmul's tiles.
_TOKEN_SIZES = (8, 16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, MAX_CAPTURED_TOKENS, 128))
# An empty sequence costs only a row of logits and some programs that return at once.
_SEQUENCE_SIZES = (8, 64, 256)


@dataclass(frozen=True)
class StepBuckets:
    """The captured shapes of one rank. Every pipeline stage pads tokens and sequences alike."""

    max_tokens: int
    max_seqs: int
    max_drafts: int = 0  # in one step
    has_logits: bool = True  # only the last pipeline stage has them
    drafts_blocks: bool = False  # whether the drafter's pass gives logits for every draft

    def pad(self, shape: StepShape) -> StepShape | None:
        """Return the smallest bucket that holds a step, or None if the step is not captured."""
        if shape.max_query_len == 1:
            num_seqs = _round_up(shape.num_seqs, self._decode_sizes)
            return self._decode_shape(num_seqs, shape.drafter_only)
        if shape.num_tokens > MAX_CAPTURED_TOKENS:
            return None
        num_tokens = _round_up(shape.num_tokens, self._token_sizes)
        num_seqs = _round_up(shape.num_seqs, self._sequence_sizes(num_tokens))
        return self.mixed_shape(num_tokens, num_seqs, shape.drafter_only)

    def list_shapes(self, drafter_only: bool = False) -> list[StepShape]:
        """List every bucket, largest first, so that the rest reuse the first one's memory."""
        mixed = [
            self.mixed_shape(num_tokens, num_seqs, drafter_only)
            for num_tokens in self._token_sizes
            for num_seqs in self._sequence_sizes(num_tokens)
            if num_tokens > 1
        ]
        decode = [self._decode_shape(num_seqs, drafter_only) for num_seqs in self._decode_sizes]
        return sorted(mixed + decode, reverse=True)

    def mixed_shape(self, num_tokens: int, num_seqs: int, drafter_only: bool) -> StepShape:
        """Return the shape that holds any step of at most these many tokens and sequences."""
        num_drafts = 0 if drafter_only and not self.drafts_blocks else self.max_drafts
        return StepShape(
            num_tokens=num_tokens,
            num_seqs=num_seqs,
            num_logits=min(num_seqs + num_drafts, num_tokens) if self.has_logits else 0,
            max_query_len=num_tokens,
            drafter_only=drafter_only,
            cache_only=False,
        )

    def _decode_shape(self, num_seqs: int, drafter_only: bool) -> StepShape:
        return self.mixed_shape(num_seqs, num_seqs, drafter_only)._replace(max_query_len=1)

    @cached_property
    def _decode_sizes(self) -> list[int]:
        return _limit(map(_decode_size, range(1, self.max_seqs)), self.max_seqs)

    @cached_property
    def _token_sizes(self) -> list[int]:
        return _limit(_TOKEN_SIZES, min(self.max_tokens, MAX_CAPTURED_TOKENS))

    def _sequence_sizes(self, num_tokens: int) -> list[int]:
        return _limit(_SEQUENCE_SIZES, min(self.max_seqs, num_tokens))


def _decode_size(num_seqs: int) -> int:
    """Round up to 1, 2, 4, a multiple of 8 up to 64, and then one of four sizes per doubling."""
    power = 1 << (num_seqs - 1).bit_length()
    step = power if num_seqs <= 8 else max(8, power // 8)
    return -(-num_seqs // step) * step


def _limit(sizes: Iterable[int], largest: int) -> list[int]:
    """Return the sizes below `largest` in order, and then `largest`."""
    return [*sorted({size for size in sizes if size < largest}), largest]


def _round_up(count: int, sizes: Sequence[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
