"""Turns logits into tokens, on the rank's device.

Shapes: S draws in this step, V vocabulary.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from msgspec import Struct
from torch import Tensor

from ...core.messages import MAX_TOP_LOGPROBS, SamplingParams
from ...kernels.device import download, upload
from ...kernels.interface import Ops, SamplingMetadata
from ..step import Logprobs, NewRequestData, SamplerOutput


class SampleRow(Struct, frozen=True, gc=False):
    """One draw. Those of a sequence that tries drafts come one after another."""

    seat: int
    position: int
    drafts: Sequence[int] = ()  # that it takes to have been drawn before it


class DeviceOutput(NamedTuple):
    """A `Drawn` that is still on its way to the host."""

    tokens: Tensor | None = None
    chosen: list[Tensor] | None = None
    scored: list[Tensor] | None = None


class _Lineup(NamedTuple):
    """What stays the same from step to step, while the same sequences draw."""

    seats: list[int]  # one for each draw
    places: Tensor  # the same
    samplings: list[SamplingParams]
    draws: SamplingMetadata  # but for the keys
    logprobs: list[int]  # how many, for each draw that wants them
    penalised: list[int]
    bans: bool  # whether any may not stop at once
    gaps: dict[int, float]  # how far below the largest logit `min_p` cuts
    stops: Tensor | None  # [S, the most that any has], if they halt a seat


def to_lists(results: DeviceOutput | None) -> SamplerOutput | None:
    if results is None:
        return None
    likelihoods = [
        Logprobs(*(part.tolist() for part in parts)) if parts else None for parts in results[1:]
    ]
    return SamplerOutput([] if results.tokens is None else results.tokens.tolist(), *likelihoods)


def likelihoods_of(logprobs: Tensor, tokens: Tensor, with_top: bool) -> list[Tensor]:
    chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    if not with_top:
        return [chosen]
    # Always the same count, or the order of ties could depend on what a neighbour asked for.
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
    return [chosen, top.indices, top.values]


def noise_key(sampling: SamplingParams, position: int) -> bytes:
    """Nothing else enters the noise, so an answer is the same wherever it is drawn or resumed."""
    return xxhash.xxh3_64_digest(
        struct.pack("<3Q", sampling.seed % 2**64, sampling.choice, position)
    )


def _penalties(sampling: SamplingParams) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _penalised(sampling: SamplingParams) -> bool:
    return _penalties(sampling) != (1, 0, 0)


class Sampler:
    """With `halts`, a seat's latest draw is negative if it is a stop token."""

    def __init__(
        self, ops: Ops, seats: int, vocabulary: int, draws: int, halts: bool = False
    ) -> None:
        self._ops, self._halts = ops, halts
        self._seated: dict[int, NewRequestData] = {}
        self._lineup: _Lineup | None = None  # the latest
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # by seat: tokens and addends
        # Each seat's latest draw. It feeds the next step without a trip through the host.
        self.latest = torch.zeros(seats, dtype=torch.int32, device=ops.device)
        self._tokens = torch.zeros(draws, dtype=torch.int32, device=ops.device)
        # For seats with penalties: twice a token's count in the answer, plus 1 if in the prompt.
        self._seen = torch.empty(seats, vocabulary, dtype=torch.int32, device=ops.device)

    def add_request(self, seating: NewRequestData) -> None:
        self._seated[seating.req_slot], self._lineup = seating, None
        self._biases.pop(seating.req_slot, None)
        if seating.sampling.logit_bias:
            ids, addends = zip(*seating.sampling.logit_bias, strict=True)
            bias = self._upload(ids, np.int64), self._upload(addends, np.float32)
            self._biases[seating.req_slot] = bias
        if _penalised(seating.sampling):
            tokens, split = np.array(seating.tokens), seating.prompt_length
            seen = 2 * np.bincount(tokens[split:], minlength=self._seen.shape[1]).astype(np.int32)
            seen[np.unique(tokens[:split])] += 1
            self._seen[seating.req_slot] = upload(seen, self._ops.device)

    def sample(
        self, logits: Tensor, rows: list[SampleRow], masks: list[tuple[int, bytes]]
    ) -> DeviceOutput:
        """Draw the token at each position. This overwrites logits[S, V]."""
        seats = [row.seat for row in rows]
        if not self._lineup or self._lineup.seats != seats:
            self._lineup = self._line_up(seats)
        lineup = self._lineup
        wanted, penalised = lineup.logprobs, lineup.penalised
        logprobs = logits.log_softmax(-1) if wanted else None  # the model's own, before all below

        for index, seat in enumerate(seats if self._biases else ()):
            if seat in self._biases:
                logits[index].index_add_(0, *self._biases[seat])
        if penalised:
            chosen, own = self._upload(penalised, np.int64), [rows[index] for index in penalised]
            logits[chosen] = self._penalise(logits[chosen], own)
        if lineup.bans:
            self._ban_early_stops(logits, rows)
        self._mask(logits, masks)
        self._drop_unlikely(logits, lineup.gaps)

        tokens = self._tokens[: len(rows)]
        self._ops.sample(tokens, logits, self._draws(lineup, rows))
        latest = valid = tokens.clamp(min=0)
        if lineup.stops is not None:
            latest = valid.masked_fill((lineup.stops == valid[:, None]).any(1), -1)
        self.latest[lineup.places] = latest
        if penalised:
            self._count(valid[self._upload(penalised, np.int64)], [rows[i] for i in penalised])
        if logprobs is None:
            return DeviceOutput(download(tokens))
        found = likelihoods_of(logprobs, valid, any(wanted))
        return DeviceOutput(download(tokens), [download(part) for part in found])

    def guess(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        """A drafter's tokens. Under the target's noise, like distributions give equal draws."""
        tokens = torch.empty(len(rows), dtype=torch.int32, device=self._ops.device)
        draws = self._draws(self._line_up([row.seat for row in rows]), rows)
        self._ops.sample(tokens, logits[:, : self._seen.shape[1]], draws)
        return tokens.clamp(min=0)

    def _line_up(self, seats: list[int]) -> _Lineup:
        samplings = [self._seated[seat].sampling for seat in seats]
        most = self._halts and max(len(s.stop_token_ids) for s in samplings)
        stops = [[*s.stop_token_ids, *[-1] * most][:most] for s in samplings]
        return _Lineup(
            seats,
            self._upload(seats, np.int64),
            samplings,
            SamplingMetadata(
                temperature=self._upload([s.temperature for s in samplings], np.float32),
                top_k=self._upload([s.top_k for s in samplings], np.int32),
                top_p=self._upload([s.top_p for s in samplings], np.float32),
                noise_keys=torch.zeros(len(seats), 2, dtype=torch.int32, device=self._ops.device),
                all_greedy=not any(s.temperature for s in samplings),
                no_top_k_top_p=all(s.top_k == 0 and s.top_p == 1 for s in samplings),
            ),
            logprobs=[s.logprobs for s in samplings if s.logprobs is not None],
            penalised=[row for row, s in enumerate(samplings) if _penalised(s)],
            bans=any(s.min_tokens for s in samplings),
            gaps={
                row: s.temperature * math.log(s.min_p)
                for row, s in enumerate(samplings)
                if s.min_p and s.temperature
            },
            stops=self._upload(stops, np.int32) if most else None,
        )

    def _penalise(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        seen = self._seen[self._upload([row.seat for row in rows], np.int64)]
        if drafts := [(index, token) for index, row in enumerate(rows) for token in row.drafts]:
            places = self._upload(drafts, np.int64).unbind(1)
            seen.index_put_(places, self._upload([2] * len(drafts), np.int32), accumulate=True)
        strengths = [_penalties(self._seated[row.seat].sampling) for row in rows]
        repetition, presence, frequency = self._upload(strengths, np.float32)[:, :, None].unbind(1)
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        counts = seen >> 1
        return (
            torch.where(seen > 0, repeated, logits) - frequency * counts - presence * (counts > 0)
        )

    def _count(self, tokens: Tensor, rows: list[SampleRow]) -> None:
        """Note each draw, unless it came after a draft that was not drawn."""
        facts = [
            (row.seat, row.drafts[-1] if row.drafts else -1, index - len(row.drafts))
            for index, row in enumerate(rows)
        ]
        seats, drafts, firsts = self._upload(facts, np.int64).unbind(1)
        rejections = ((drafts >= 0) & (tokens.roll(1) != drafts)).cumsum(0)
        counted = 2 * (rejections == rejections[firsts]).int()
        self._seen.index_put_((seats, tokens.long()), counted, accumulate=True)

    def _ban_early_stops(self, logits: Tensor, rows: list[SampleRow]) -> None:
        banned = []
        for index, row in enumerate(rows):
            seating = self._seated[row.seat]
            if row.position - seating.prompt_length < seating.sampling.min_tokens:
                banned += [index * logits.shape[1] + t for t in seating.sampling.stop_token_ids]
        if banned:
            logits.view(-1).index_fill_(0, self._upload(banned, np.int64), -torch.inf)

    def _mask(self, logits: Tensor, masks: list[tuple[int, bytes]]) -> None:
        if masks:
            rows = self._upload([row for row, _ in masks], np.int64)
            packed = self._upload([np.frombuffer(mask, np.uint8) for _, mask in masks], np.uint8)
            bits = packed[:, :, None] >> self._upload(range(8), np.uint8) & 1
            barred = bits.flatten(1)[:, : logits.shape[1]] == 0
            logits[rows] = logits[rows].masked_fill(barred, -torch.inf)

    def _drop_unlikely(self, logits: Tensor, gaps: dict[int, float]) -> None:
        if gaps:
            rows = self._upload(list(gaps), np.int64)
            own = logits[rows]
            least = own.amax(-1) + self._upload(list(gaps.values()), np.float32)
            logits[rows] = own.masked_fill(own < least[:, None], -torch.inf)

    def _draws(self, lineup: _Lineup, rows: list[SampleRow]) -> SamplingMetadata:
        if lineup.draws.all_greedy:
            return lineup.draws
        keys = bytearray().join(map(noise_key, lineup.samplings, (row.position for row in rows)))
        pairs = np.frombuffer(keys, np.int32).reshape(-1, 2)
        return replace(lineup.draws, noise_keys=upload(pairs, self._ops.device))

    def _upload(self, values: object, dtype: type[np.generic]) -> Tensor:
        return upload(np.array(values, dtype), self._ops.device)
