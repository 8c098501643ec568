"""Executes steps. It decides nothing, and never waits for the device.

Shapes: T tokens, S sequences, D of them that draw.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ..cache.groups import round_up
from ..cache.storage import Storage
from ..kernels.device import download, upload
from ..kernels.interface import Batch, Ops
from ..models.decoder import Decoder
from .sampler import Results, Sampler, likelihoods_of
from .step import Step

_ALIGNMENT = 4  # elements, so that every input starts on a 16-byte boundary


@dataclass(frozen=True)
class _Program:
    """The model, bound to the input views for one shape of step."""

    ids: Tensor
    batch: Batch
    run: Callable[[], object]


class Runner:
    def __init__(
        self, model: Decoder, ops: Ops, storage: Storage, vocabulary: int, max_tokens: int
    ) -> None:
        seats = len(storage.tables[0])
        self._model, self._ops, self._storage = model, ops, storage
        self._draws = storage.place.stage == storage.place.layout.pp - 1
        self._recurrent = any(group.in_place for group in storage.groups)
        self._sampler = Sampler(ops, seats * self._draws, vocabulary, self._recurrent)
        self._logits = torch.empty(seats * self._draws, vocabulary, device=ops.device)
        size = _bounds(max_tokens, seats, seats)[-1].stop
        self._inputs = torch.zeros(size, dtype=torch.int32, device=ops.device)
        self._captured: dict[tuple[int, int], _Program] = {}  # steps that only decode

    def run(self, step: Step) -> Results | None:
        """Only the last pipeline stage draws. Its TP ranks all draw the same tokens."""
        if not self._draws:
            step = replace(step, drawing=[], seatings=[], scoring=[])
        self._update_tables(step)
        for seating in step.seatings:
            self._sampler.seat(seating)
        inputs = _pack(step)
        self._inputs[: len(inputs)] = upload(inputs, self._ops.device)
        program = self._program(step)
        if step.fed:
            self._feed(program, step)
        program.run()
        results = None
        if step.drawing:
            seats = [step.seats[index] for index in step.drawing]
            positions = [step.firsts[index] + step.counts[index] for index in step.drawing]
            results = self._sampler.draw(self._logits[: len(seats)], seats, positions, step.masks)
        if step.scoring:
            results = (results or Results())._replace(scored=self._score(step))
        return results

    def _feed(self, program: _Program, step: Step) -> None:
        """A sequence that has drawn a stop token becomes padding, since state cannot rewind."""
        batch, sequences = program.batch, upload(np.array(step.fed), self._ops.device)
        tokens, seats = batch.starts[sequences], batch.seats[sequences]
        latest = self._sampler.latest[seats]
        if self._recurrent:
            batch.seats[sequences] = batch.token_seats[tokens] = seats.masked_fill(latest < 0, -1)
            latest = latest.clamp(min=0)
        program.ids[tokens] = latest

    def _score(self, step: Step) -> list[Tensor]:
        starts, device = np.cumsum([0, *step.counts]), self._ops.device
        rows = [starts[index] + i for index, own in step.scoring for i in range(len(own))]
        targets = [token for _, own in step.scoring for token in own]
        parts, most = [], len(self._logits)
        for first in range(0, len(rows), most):
            index = upload(np.array(rows[first : first + most], np.int32), device)
            logits = self._logits[: len(index)]
            self._model.logits(logits, index)
            tokens = upload(np.array(targets[first : first + most]), device)
            parts.append(likelihoods_of(logits.log_softmax(-1), tokens, with_top=True))
        return [download(torch.cat(pieces)) for pieces in zip(*parts, strict=True)]

    def _update_tables(self, step: Step) -> None:
        for group, table in enumerate(self._storage.tables):
            if entries := [entry[1:] for entry in step.entries if entry[0] == group]:
                seats, blocks, pages = upload(np.array(entries, np.int32), table.device).unbind(1)
                table[seats, blocks] = pages

    def _program(self, step: Step) -> _Program:
        tokens, sequences, draws = len(step.ids), len(step.seats), len(step.drawing)
        decoding = tokens == sequences and draws in (0, tokens)
        if decoding and (tokens, draws) in self._captured:
            return self._captured[tokens, draws]
        views = (self._inputs[part] for part in _bounds(tokens, sequences, draws))
        ids, positions, token_seats, starts, seats, last_tokens = views
        batch = Batch(positions, token_seats, starts, seats, longest=max(step.counts))
        logits = self._logits[:draws]

        def run() -> None:
            self._model.forward(ids, batch)
            if draws:
                self._model.logits(logits, last_tokens)

        program = _Program(ids, batch, self._ops.capture(run) if decoding else run)
        if decoding:
            self._captured[tokens, draws] = program
        return program


def _bounds(tokens: int, sequences: int, draws: int) -> list[slice]:
    """Where each input lies in the one buffer that carries them all."""
    parts, start = [], 0
    for size in (tokens, tokens, tokens, sequences + 1, sequences, draws):
        parts.append(slice(start, start + size))
        start += round_up(size, _ALIGNMENT)
    return parts


def _pack(step: Step) -> np.ndarray:
    counts = np.array(step.counts)
    starts = np.concatenate(([0], counts.cumsum()))
    positions = np.arange(len(step.ids)) + np.repeat(step.firsts - starts[:-1], counts)
    token_seats = np.repeat(step.seats, counts)
    inputs = (step.ids, positions, token_seats, starts, step.seats, starts[1:][step.drawing] - 1)
    bounds = _bounds(len(step.ids), len(step.seats), len(step.drawing))
    packed = np.zeros(bounds[-1].stop, np.int32)
    for part, values in zip(bounds, inputs, strict=True):
        packed[part] = values
    return packed
