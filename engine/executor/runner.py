"""Executes steps. It decides nothing, and never waits for the device.

Shapes: T tokens, S sequences, D of them that draw.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...cache.groups import round_up
from ...cache.storage import KVStorage
from ...kernels.device import download, upload
from ...kernels.interface import ForwardBatch
from ...models.decoder import Decoder
from ...models.drafters import Drafter
from ..step import SchedulerOutput
from .sampler import DeviceOutput, Sampler, SampleRow, gather_logprobs

_ALIGNMENT = 4  # elements, so that every input starts on a 16-byte boundary
_SMALL_TRIAL = 24  # tokens. Steps with drafts take many shapes, and only small ones are captured


@dataclass(frozen=True)
class _Program:
    """The model, bound to the input views for one shape of step."""

    ids: Tensor
    batch: ForwardBatch
    run: Callable[[], object]


class ModelRunner:
    def __init__(
        self,
        model: Decoder,
        storage: KVStorage,
        max_tokens: int,
        drafter: Drafter | None = None,
        max_drafts: int = 0,
    ) -> None:
        ops, seats, vocabulary = model.ops, len(storage.block_tables[0]), model.spec.vocab_size
        self._model, self._drafter, self._ops, self._storage = model, drafter, ops, storage
        self._draws = storage.rank_info.stage == storage.rank_info.parallel.pp - 1
        self._recurrent = any(group.is_recurrent for group in storage.groups)
        draws = min(seats + max_drafts, max_tokens)
        sizes = seats * self._draws, vocabulary, draws * self._draws
        self._sampler = Sampler(ops, *sizes, mark_stops=self._recurrent)
        self._logits = torch.empty(draws * self._draws, vocabulary, device=ops.device)
        shape = (seats, drafter.vocab_size) if drafter else (0, 0)
        self._draft_logits = torch.empty(shape, device=ops.device)
        size = _bounds(max_tokens, seats, draws)[-1].stop
        self._inputs = torch.zeros(size, dtype=torch.int32, device=ops.device)
        self._captured: dict[tuple[int, ...], _Program] = {}  # shapes that recur

    def run(self, step: SchedulerOutput) -> DeviceOutput | None:
        """Only the last pipeline stage draws. Its TP ranks all draw the same tokens."""
        if not self._draws:
            step = replace(
                step, sampling_indices=[], num_drafts=[], new_requests=[], prompt_targets=[]
            )
        self._update_tables(step)
        if step.num_proposals:
            return self._propose(step) if self._draws else None
        for seating in step.new_requests:
            self._sampler.add_request(seating)
        rows, places = _draws(step)
        program = self._load(step, places)
        if step.from_last_sample:
            self._feed(program, step)
        program.run()
        results = (
            self._sampler.sample(self._logits[: len(rows)], rows, step.grammar_masks)
            if rows
            else None
        )
        if step.prompt_targets:
            results = (results or DeviceOutput())._replace(prompt_logprobs=self._score(step))
        return results

    def _propose(self, step: SchedulerOutput) -> DeviceOutput:
        """One pass of the drafter for each token, which feeds the next on the device."""
        found: list[Tensor] = []
        going: list[int] = []  # the sequences of the pass before that are in this one
        while count := len(step.req_slots):
            program = self._load(
                step, [end - 1 for end in itertools.accumulate(step.num_scheduled)]
            )
            if found:
                program.ids[:count] = found[-1][upload(np.array(going), self._ops.device)]
            program.run()
            ends = [
                first + own
                for first, own in zip(step.num_computed, step.num_scheduled, strict=True)
            ]
            rows = list(map(SampleRow, step.req_slots, ends))
            found.append(self._sampler.sample_drafts(self._draft_logits[:count], rows))
            going = [
                index for index, wanted in enumerate(step.num_proposals) if wanted > len(found)
            ]
            seats, firsts, wishes = (
                [values[index] for index in going]
                for values in (step.req_slots, ends, step.num_proposals)
            )
            step = SchedulerOutput(
                seats, firsts, [1] * len(going), [0] * len(going), num_proposals=wishes
            )
        return DeviceOutput(download(torch.cat(found)))

    def _feed(self, program: _Program, step: SchedulerOutput) -> None:
        """A sequence that has drawn a stop token becomes padding, since state cannot rewind."""
        batch = program.batch
        tokens = sequences = slice(len(step.from_last_sample))
        if len(step.from_last_sample) < len(step.token_ids):
            sequences = upload(np.array(step.from_last_sample), self._ops.device)
            tokens = batch.query_start_loc[sequences]
        seats = batch.req_slots[sequences]
        latest = self._sampler.last_sampled.index_select(0, seats)
        if self._recurrent:
            batch.req_slots[sequences] = batch.token_req_slots[tokens] = seats.masked_fill(
                latest < 0, -1
            )
            latest = latest.clamp(min=0)
        program.ids[tokens] = latest

    def _score(self, step: SchedulerOutput) -> list[Tensor]:
        starts, device = np.cumsum([0, *step.num_scheduled]), self._ops.device
        rows = [starts[index] + i for index, own in step.prompt_targets for i in range(len(own))]
        targets = [token for _, own in step.prompt_targets for token in own]
        parts, most = [], len(self._logits)
        for first in range(0, len(rows), most):
            index = upload(np.array(rows[first : first + most], np.int32), device)
            logits = self._logits[: len(index)]
            self._model.logits(logits, index)
            tokens = upload(np.array(targets[first : first + most]), device)
            parts.append(gather_logprobs(logits.log_softmax(-1), tokens, with_top=True))
        return [download(torch.cat(pieces)) for pieces in zip(*parts, strict=True)]

    def _update_tables(self, step: SchedulerOutput) -> None:
        for group, table in enumerate(self._storage.block_tables if step.table_updates else ()):
            if entries := [entry[1:] for entry in step.table_updates if entry[0] == group]:
                seats, blocks, pages = upload(np.array(entries, np.int32), table.device).unbind(1)
                table[seats, blocks] = pages

    def _load(self, step: SchedulerOutput, places: list[int]) -> _Program:
        """Upload a step's inputs. Logits are wanted after the tokens at `places`."""
        if len(step.token_ids) == len(
            step.req_slots
        ):  # every stage pads alike, whichever of them draws
            rows = min(
                self._ops.padded_batch_size(len(step.req_slots)), len(self._storage.block_tables[0])
            )
            step, places = _padded(step, places, rows)
        inputs = _pack(step, places)
        self._inputs[: len(inputs)] = upload(inputs, self._ops.device)
        tokens, sequences, draws = len(step.token_ids), len(step.req_slots), len(places)
        cache_only = not (draws or step.prompt_targets or self._drafter)
        shape = (
            tokens,
            sequences,
            draws,
            max(step.num_scheduled),
            bool(step.num_proposals),
            cache_only,
        )
        if shape in self._captured:
            return self._captured[shape]
        program = self._bind(*shape)
        decoding = tokens == sequences and draws in (0, tokens)
        if decoding or (tokens <= _SMALL_TRIAL and (step.num_proposals or any(step.num_drafts))):
            run = self._ops.capture(program.run)
            program = self._captured[shape] = _Program(program.ids, program.batch, run)
        return program

    def _bind(
        self, tokens: int, sequences: int, draws: int, longest: int, alone: bool, cache_only: bool
    ) -> _Program:
        """`alone`: the drafter runs without the target."""
        views = (self._inputs[part] for part in _bounds(tokens, sequences, draws))
        ids, positions, token_req_slots, starts, seats, places = views
        batch = ForwardBatch(positions, token_req_slots, starts, seats, longest)
        model, drafter = self._model, self._drafter
        logits = (self._draft_logits if alone else self._logits)[:draws]

        def run() -> None:
            if drafter and alone:
                return drafter.propose(logits, ids, batch, places)
            model.forward(ids, batch, cache_only)
            if draws:
                model.logits(logits, places)
            if drafter:
                drafter.extend(ids, batch)

        return _Program(ids, batch, run)


def _draws(step: SchedulerOutput) -> tuple[list[SampleRow], list[int]]:
    """Each draw, and the place in `step.ids` of the token that it follows."""
    if len(step.sampling_indices) == len(step.token_ids):  # nothing but one token for each answer
        positions = [first + 1 for first in step.num_computed]
        return list(map(SampleRow, step.req_slots, positions)), step.sampling_indices
    rows, places, ends = [], [], list(itertools.accumulate(step.num_scheduled))
    for index, drafts in zip(step.sampling_indices, step.num_drafts, strict=True):
        seat, place = step.req_slots[index], ends[index] - drafts
        position = step.num_computed[index] + step.num_scheduled[index] - drafts
        for taken in range(drafts + 1):
            rows.append(SampleRow(seat, position + taken, step.token_ids[place : place + taken]))
            places.append(place + taken - 1)
    return rows, places


def _padded(
    step: SchedulerOutput, places: list[int], rows: int
) -> tuple[SchedulerOutput, list[int]]:
    """A step of one token for each sequence, with more of them, which have no seat."""
    if not (extra := rows - len(step.req_slots)):
        return step, places
    zeros = [0] * extra
    padded = SchedulerOutput(
        step.req_slots + [-1] * extra, step.num_computed + zeros, [1] * rows, step.token_ids + zeros
    )
    all_draw = len(places) == len(step.req_slots)
    return replace(padded, num_proposals=step.num_proposals), places + zeros * all_draw


def _bounds(tokens: int, sequences: int, draws: int) -> list[slice]:
    """Where each input lies in the one buffer that carries them all."""
    parts, start = [], 0
    for size in (tokens, tokens, tokens, sequences + 1, sequences, draws):
        parts.append(slice(start, start + size))
        start += round_up(size, _ALIGNMENT)
    return parts


def _pack(step: SchedulerOutput, places: list[int]) -> np.ndarray:
    starts = [0, *itertools.accumulate(step.num_scheduled)]
    positions, token_req_slots = step.num_computed, step.req_slots
    if len(step.token_ids) > len(step.req_slots):
        shifts = np.subtract(step.num_computed, starts[:-1])
        positions = np.arange(len(step.token_ids)) + np.repeat(shifts, step.num_scheduled)
        token_req_slots = np.repeat(step.req_slots, step.num_scheduled)
    inputs = (step.token_ids, positions, token_req_slots, starts, step.req_slots, places)
    bounds = _bounds(len(step.token_ids), len(step.req_slots), len(places))
    packed = np.zeros(bounds[-1].stop, np.int32)
    for part, values in zip(bounds, inputs, strict=True):
        packed[part] = values
    return packed
