"""Packs a step's inputs into one buffer, so that they reach the device in a single upload."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np

from ...cache.groups import round_up
from ...cache.save_points import MAX_STEP_SAVES
from ..step import SchedulerOutput
from .sampler import SampleRow

_ALIGNMENT = 4  # In elements, so that every input starts on a 16-byte boundary.
NO_REQ_SLOT = -1  # Kernels skip the tokens of a sequence without a request slot.


class StepShape(NamedTuple):
    """All that decides which kernels a step launches. Its sizes include any padding."""

    num_tokens: int
    num_seqs: int
    num_logits: int
    max_query_len: int
    drafter_only: bool
    cache_only: bool  # No hidden state is read, so the last feed-forward can be left out.


class InputSlices(NamedTuple):
    """Where each input lies in the buffer."""

    token_ids: slice
    positions: slice
    token_req_slots: slice
    query_start_loc: slice
    req_slots: slice
    save_offsets: slice
    logits_indices: slice
    rope_positions: slice  # Only a model with M-RoPE uploads these.


@functools.lru_cache(maxsize=1024)
def locate_inputs(num_tokens: int, num_seqs: int, num_logits: int) -> InputSlices:
    slices = []
    start = 0
    num_saves = num_seqs * MAX_STEP_SAVES
    sizes = (num_tokens, num_tokens, num_tokens, num_seqs + 1, num_seqs, num_saves, num_logits)
    for size in (*sizes, num_tokens):
        slices.append(slice(start, start + size))
        start += round_up(size, _ALIGNMENT)
    return InputSlices(*slices)


def pack_inputs(
    step: SchedulerOutput,
    logits_indices: list[int],
    shape: StepShape,
    first_rope_row: int | None = None,
) -> np.ndarray:
    """Build the buffer's contents, with padding as `ForwardBatch` describes it.

    `first_rope_row` is given for a model with M-RoPE: see `ImageInputs`.
    """
    num_padding = shape.num_seqs - len(step.req_slots)
    padding_len = 1 if shape.max_query_len == 1 else 0
    req_slots = step.req_slots + [NO_REQ_SLOT] * num_padding
    query_lens = step.num_scheduled + [padding_len] * num_padding
    query_ends = list(itertools.accumulate(query_lens))
    num_owned = query_ends[-1]  # The tokens that belong to a sequence.
    # These two have an entry for each sequence, until they are spread over its tokens.
    positions = step.num_computed + [0] * num_padding
    token_req_slots = req_slots
    if shape.max_query_len > 1:
        position_shifts = np.subtract(positions, query_ends) + query_lens
        positions = np.arange(num_owned) + position_shifts.repeat(query_lens)
        token_req_slots = np.repeat(req_slots, query_lens)

    where = locate_inputs(shape.num_tokens, shape.num_seqs, shape.num_logits)
    last = where.logits_indices if first_rope_row is None else where.rope_positions
    packed = np.zeros(last.stop, np.int32)
    packed[where.token_ids][: len(step.token_ids)] = step.token_ids
    packed[where.positions][:num_owned] = positions
    packed[where.token_req_slots] = NO_REQ_SLOT
    packed[where.token_req_slots][:num_owned] = token_req_slots
    packed[where.query_start_loc][1:] = query_ends
    packed[where.req_slots] = req_slots
    for index, offsets in step.save_offsets.items():
        packed[where.save_offsets].reshape(-1, MAX_STEP_SAVES)[index, : len(offsets)] = offsets
    packed[where.logits_indices][: len(logits_indices)] = logits_indices
    if first_rope_row is not None:
        rope_positions = packed[where.rope_positions]
        rope_positions[:] = packed[where.positions]
        for start, stop, shift in step.rope_shifts:
            rope_positions[start:stop] += shift
        for chunk in step.images:
            indices = chunk.indices
            rope_positions[indices] = first_rope_row + np.arange(indices.start, indices.stop)
    return packed


def list_sample_rows(step: SchedulerOutput) -> tuple[list[SampleRow], list[int]]:
    """List the rows to sample and, for each, the index of the token whose logits it needs."""
    lengths = list(map(operator.add, step.num_computed, step.num_scheduled))
    req_slots = step.req_slots
    if len(step.sampling_indices) == len(step.token_ids):  # Each token is a request's only row.
        return list(map(SampleRow, req_slots, lengths)), step.sampling_indices
    rows = []
    logits_indices = []
    query_ends = list(itertools.accumulate(step.num_scheduled))
    for index, num_drafts in zip(step.sampling_indices, step.num_drafts, strict=True):
        rows.append(SampleRow(req_slots[index], lengths[index] - num_drafts))
        logits_indices.append(query_ends[index] - num_drafts - 1)
        if num_drafts:
            first_draft = query_ends[index] - num_drafts
            position = rows[-1].position
            drafts = step.token_ids[first_draft : query_ends[index]]
            for count in range(1, num_drafts + 1):
                rows.append(SampleRow(req_slots[index], position + count, drafts[:count]))
                logits_indices.append(first_draft + count - 1)
    return rows, logits_indices
