"""The host's plan of which tokens fla advances in a step of a recurrent layer.

fla returns a state only at the end of a sequence. So a sequence is cut into segments where it saves
its state, and one call advances one segment of each sequence. Our own kernel then goes on from
where fla stopped. It takes the short sequences and the short last segments.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..device import upload
from ..interface import ForwardBatch, HostLengths
from .trials import Thresholds


class FlaSegment(NamedTuple):
    """Consecutive tokens of one sequence, with no saved state between them."""

    seq: int  # its index in the batch
    tokens: range  # in the step
    req_slot: int
    is_fresh: bool  # whether it begins at position 0, where the stored state is stale
    save_block: int  # the block that gets a copy of its last state, or 0


class FlaCall(NamedTuple):
    """The inputs of one call, on the device. A call has room for M segments."""

    tokens: Tensor  # int64: the segments' tokens in order, and in a graph then all the others
    cu_seqlens: Tensor  # [M + 1] int64: where each segment begins in `tokens`
    states: Tensor  # [M, 3] int32: each one's req_slot or -1, is_fresh and save_block


class FlaPlan(NamedTuple):
    """The calls of one step, in order, and how many tokens of each sequence they advance."""

    calls: list[FlaCall]
    num_done: Tensor  # [S] int32


def choose_segments(
    host: HostLengths, thresholds: Thresholds, is_captured: bool
) -> list[list[FlaSegment]]:
    """Return the segments of each call. A graph holds just one call, which may have none."""
    chosen = []
    first_token = 0
    for seq, query_len in enumerate(host.query_lens):
        saves = host.save_offsets.get(seq, ())
        segments = [
            FlaSegment(
                seq=seq,
                tokens=range(first_token + start, first_token + stop),
                req_slot=host.req_slots[seq],
                is_fresh=host.context_lens[seq] + start == 0,
                save_block=1 + index if index < len(saves) else 0,
            )
            for index, (start, stop) in enumerate(itertools.pairwise([0, *saves, query_len]))
        ]
        if is_captured:
            del segments[1:]
        while segments and len(segments[-1].tokens) < thresholds.min_fla_segment:
            segments.pop()
        chosen.append(segments)
        first_token += query_len
    calls = [list(filter(None, column)) for column in itertools.zip_longest(*chosen)]
    if is_captured:
        return calls or [[]]
    while calls and sum(len(segment.tokens) for segment in calls[-1]) < thresholds.min_fla_call:
        calls.pop()
    return calls


class FlaPlanner:
    """Makes each step's plan once, for all of its layers."""

    def __init__(self, device: torch.device, thresholds: Thresholds) -> None:
        self._device = device
        self._thresholds = thresholds
        self._prepared = HostLengths([], [], [])
        # The plans that graphs read, by tokens and sequences. `prepare` overwrites their tensors.
        self._captured: dict[tuple[int, int], FlaPlan] = {}
        self._uncaptured: tuple[HostLengths, FlaPlan] | None = None

    def prepare(self, batch: ForwardBatch, host: HostLengths) -> None:
        self._prepared = host
        plan = self._captured.get((len(batch.positions), len(batch.req_slots)))
        if plan and batch.max_query_len > 1:
            new = self._make_plan(batch, host, is_captured=True)
            plan.num_done.copy_(new.num_done)
            for target, source in zip(plan.calls[0], new.calls[0], strict=True):
                target.copy_(source)

    def plan(self, batch: ForwardBatch) -> FlaPlan:
        if batch.host is None:
            key = (len(batch.positions), len(batch.req_slots))
            if key not in self._captured:
                self._captured[key] = self._make_plan(batch, self._prepared, is_captured=True)
            return self._captured[key]
        if self._uncaptured is None or self._uncaptured[0] is not batch.host:
            self._uncaptured = (batch.host, self._make_plan(batch, batch.host, is_captured=False))
        return self._uncaptured[1]

    def _make_plan(self, batch: ForwardBatch, host: HostLengths, is_captured: bool) -> FlaPlan:
        num_tokens = len(batch.positions)
        num_done = np.zeros(len(batch.req_slots), np.int32)
        calls = []
        for segments in choose_segments(host, self._thresholds, is_captured):
            is_taken = np.zeros(num_tokens, bool)
            for segment in segments:
                num_done[segment.seq] += len(segment.tokens)
                is_taken[segment.tokens.start : segment.tokens.stop] = True
            tokens = np.flatnonzero(is_taken)
            room = len(segments)
            if is_captured:
                tokens = np.concatenate([tokens, np.flatnonzero(~is_taken)])
                room = min(len(num_done), num_tokens // self._thresholds.min_fla_segment)
            calls.append(self._upload_call(tokens, segments, room))
        return FlaPlan(calls, upload(num_done, self._device))

    def _upload_call(
        self, tokens: np.ndarray, segments: Sequence[FlaSegment], room: int
    ) -> FlaCall:
        lengths = np.zeros(1 + room, np.int64)
        states = np.full((room, 3), -1, np.int32)
        for index, segment in enumerate(segments):
            lengths[1 + index] = len(segment.tokens)
            states[index] = (segment.req_slot, segment.is_fresh, segment.save_block)
        return FlaCall(
            *(upload(array, self._device) for array in (tokens, lengths.cumsum(), states))
        )
