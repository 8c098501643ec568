"""What an adapter tells the start-up check about its calls, and the inputs that trials share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import fp8
from ..interface import ForwardBatch, HostLengths, Ops, PagedCache


class UnsupportedCall(Exception):
    """A library call does not exist for this GPU or this shape. That is expected, and no fault."""


class TokenRange(NamedTuple):
    """Steps whose sizes are alike enough to share the result of one matmul trial."""

    name: str
    min_tokens: int
    trial_tokens: int


@dataclass(frozen=True)
class Thresholds:
    """The sizes at which the libraries take over. Tests lower them, to suit the interpreter."""

    token_ranges: tuple[TokenRange, ...] = (
        TokenRange("up to 64 tokens", min_tokens=1, trial_tokens=16),
        TokenRange("65 to 512 tokens", min_tokens=65, trial_tokens=256),
        TokenRange("over 512 tokens", min_tokens=513, trial_tokens=1024),
    )
    granule: int = 1024  # cuDNN sees only lengths that are multiples of this
    min_fla_call: int = 512  # tokens in one call of fla
    min_fla_segment: int = 128  # consecutive tokens of one sequence in that call

    def range_of(self, num_tokens: int) -> TokenRange:
        return self.ranges_up_to(num_tokens)[-1]

    def ranges_up_to(self, num_tokens: int) -> list[TokenRange]:
        first, *others = self.token_ranges
        return [first, *(sizes for sizes in others if sizes.min_tokens <= num_tokens)]


@dataclass(frozen=True)
class Problem:
    """One call of an op on seeded inputs, which both our kernel and a library will compute."""

    run: Callable[[], None]
    outputs: Sequence[Tensor]  # compared row by row, along their first dimension
    batch: ForwardBatch | None = None  # for `Ops.prepare`


@dataclass(frozen=True)
class Trial:
    """The library calls that could compute an op at one shape, and the problems to try them on."""

    shape: str  # names all that could decide whether a call works, or how fast it is
    calls: tuple[str, ...]
    make_problems: Callable[[], list[Problem]]  # only the first is timed
    is_captured: bool = True


class Candidate(Protocol):
    """The arguments of one op, which a library may be able to compute."""

    @property
    def shape(self) -> str | None:
        """The shape of the trial that decides about this op, or None if no library can take it."""
        ...

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        """Yield the trials for this layer, in steps of up to this size."""
        ...


def name_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class TrialInputs:
    """Makes seeded inputs on a back end's device."""

    def __init__(self, ops: Ops) -> None:
        self._device = ops.device
        self._dtype = ops.dtype
        self._generator = torch.Generator(ops.device).manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self._device)
        return values.to(dtype or self._dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._device)

    def like(self, tensor: Tensor, num_tokens: int) -> Tensor:
        """Return `num_tokens` rows with the dtype, the strides and the alignment of an output."""
        offset = int(tensor.storage_offset()) % 8
        memory = self.normal(offset + num_tokens * tensor.stride(0), dtype=tensor.dtype)
        return memory.as_strided((num_tokens, *tensor.shape[1:]), tensor.stride(), offset)

    def exact_in_fp8(self, *shape: int, group_size: int) -> Tensor:
        """Return activations that quantising does not change, with a different scale per group.

        A kernel that quantises them must then agree with one that does not, so no tolerance has
        to allow for fp8's rounding.
        """
        groups = self.normal(*shape, dtype=torch.float32).unflatten(-1, (-1, group_size))
        codes, scales = fp8.quantise(groups)
        powers_of_two = 2 ** (7 + (3 * self.uniform(*scales.shape)).int())
        return (codes.float() / powers_of_two).flatten(-2).to(self._dtype)

    def cache(self, like: PagedCache, block_table: Tensor) -> PagedCache:
        """Return random pages for a block table, of the shape and dtype of a layer's."""
        rows = self.normal(block_table.numel(), *like.data.shape[1:], dtype=torch.float32)
        if like.scales is None:
            return PagedCache(rows.to(like.data.dtype), block_table)
        codes, scales = fp8.quantise(rows)
        return PagedCache(codes, block_table, scales)

    def block_table(self, num_seqs: int, num_blocks: int) -> Tensor:
        return self.uniform(num_seqs * num_blocks).argsort().int().view(num_seqs, num_blocks)

    def batch(
        self,
        lengths: Sequence[tuple[int, int]],
        saves: Mapping[int, Sequence[int]] | None = None,
        max_saves: int = 1,
        num_tokens: int = 0,
    ) -> ForwardBatch:
        """Return a step of sequences (context length, query length), padded to `num_tokens`."""
        context_lens, query_lens = zip(*lengths, strict=True)
        req_slots = list(reversed(range(len(lengths))))
        padding = max(0, num_tokens - sum(query_lens))
        positions = []
        token_req_slots = []
        for req_slot, (context_len, query_len) in zip(req_slots, lengths, strict=True):
            positions += range(context_len, context_len + query_len)
            token_req_slots += [req_slot] * query_len
        save_offsets = [[0] * max_saves for _ in lengths]
        for index, offsets in (saves or {}).items():
            save_offsets[index][: len(offsets)] = offsets
        return ForwardBatch(
            positions=self._ints(positions + [0] * padding),
            token_req_slots=self._ints(token_req_slots + [-1] * padding),
            query_start_loc=self._ints([0, *itertools.accumulate(query_lens)]),
            req_slots=self._ints(req_slots),
            max_query_len=max(query_lens),
            save_offsets=self._ints(save_offsets),
            host=HostLengths(req_slots, query_lens, context_lens, saves or {}),
        )

    def _ints(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)
