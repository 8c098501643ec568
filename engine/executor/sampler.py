"""Turns logits into tokens, on the rank's device.

Shapes: S is the number of rows that a step samples, and V is the size of the vocabulary.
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
    """One row of logits to sample from. The rows of a request with drafts are consecutive."""

    req_slot: int
    position: int  # The position of the token that is sampled.
    drafts: Sequence[int] = ()  # The drafts before it, which this row assumes to be accepted.


class DeviceOutput(NamedTuple):
    """A SamplerOutput whose tensors are still on their way to the host."""

    tokens: Tensor | None = None
    logprobs: list[Tensor] | None = None
    prompt_logprobs: list[Tensor] | None = None


class _BatchParams(NamedTuple):
    """The sampling parameters of all rows. They are kept while the same requests sample."""

    req_slots: list[int]
    device_req_slots: Tensor
    params: list[SamplingParams]
    metadata: SamplingMetadata  # Its noise keys are filled in at each step.
    num_logprobs: list[int]  # For the rows that ask for logprobs.
    penalised_rows: list[int]
    has_min_tokens: bool
    min_p_gaps: dict[int, float]  # By row: how far below the largest logit `min_p` cuts.
    stop_token_ids: Tensor | None  # [S, the longest list], padded with -1.


def to_sampler_output(output: DeviceOutput | None) -> SamplerOutput | None:
    """Convert a step's results to lists, once the device has finished the step."""
    if output is None:
        return None
    return SamplerOutput(
        tokens=[] if output.tokens is None else output.tokens.tolist(),
        logprobs=_to_logprobs(output.logprobs),
        prompt_logprobs=_to_logprobs(output.prompt_logprobs),
    )


def gather_logprobs(logprobs: Tensor, tokens: Tensor, with_top: bool) -> list[Tensor]:
    """Pick the fields of a `Logprobs` for tokens[S] out of logprobs[S, V]."""
    chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    if not with_top:
        return [chosen]
    # The count is fixed, or the order of ties could depend on what another request asked for.
    top = logprobs.topk(min(MAX_TOP_LOGPROBS, logprobs.shape[1]))
    return [chosen, top.indices, top.values]


def noise_key(sampling: SamplingParams, position: int) -> bytes:
    """Derive a row's noise from its seed, choice and position alone.

    So an answer is the same on whichever worker it is sampled or resumed.
    """
    packed = struct.pack("<3Q", sampling.seed % 2**64, sampling.choice, position)
    return xxhash.xxh3_64_digest(packed)


class Sampler:
    """Samples the next tokens.

    With `mark_stops`, for recurrent models, a sampled stop token is recorded as -1 in
    `last_sampled`. The step that is already queued then skips the request, and leaves its state as
    it was.
    """

    def __init__(
        self, ops: Ops, max_running: int, vocab_size: int, max_rows: int, mark_stops: bool = False
    ) -> None:
        self._ops = ops
        self._vocab_size = vocab_size
        self._mark_stops = mark_stops
        self._requests: dict[int, NewRequestData] = {}  # By request slot.
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # By request slot: tokens and addends.
        self._batch: _BatchParams | None = None
        # Each slot's last sample feeds the next step without a trip through the host.
        self.last_sampled = torch.zeros(max_running, dtype=torch.int32, device=ops.device)
        self._tokens = torch.zeros(max_rows, dtype=torch.int32, device=ops.device)
        # For slots with penalties: twice a token's count in the output, plus 1 if in the prompt.
        self._seen = torch.empty(max_running, vocab_size, dtype=torch.int32, device=ops.device)

    def add_request(self, request: NewRequestData) -> None:
        req_slot = request.req_slot
        self._requests[req_slot] = request
        self._batch = None
        self._biases.pop(req_slot, None)
        if request.sampling.logit_bias:
            token_ids, addends = zip(*request.sampling.logit_bias, strict=True)
            self._biases[req_slot] = (
                self._upload(token_ids, np.int64),
                self._upload(addends, np.float32),
            )
        if _has_penalties(request.sampling):
            prompt, generated = np.split(np.array(request.tokens), [request.prompt_length])
            seen = 2 * np.bincount(generated, minlength=self._vocab_size).astype(np.int32)
            seen[np.unique(prompt)] += 1
            self._seen[req_slot] = upload(seen, self._ops.device)

    def sample(
        self, logits: Tensor, rows: list[SampleRow], masks: list[tuple[int, bytes]]
    ) -> DeviceOutput:
        """Sample one token for each row. This overwrites logits[S, V]."""
        req_slots = [row.req_slot for row in rows]
        if not self._batch or self._batch.req_slots != req_slots:
            self._batch = self._build_batch_params(req_slots)
        batch = self._batch
        # The logprobs are the model's own, before any bias, penalty or mask.
        logprobs = logits.log_softmax(-1) if batch.num_logprobs else None

        self._apply_biases(logits, req_slots)
        self._apply_penalties(logits, rows, batch.penalised_rows)
        if batch.has_min_tokens:
            self._ban_early_stops(logits, rows)
        self._apply_grammar_masks(logits, masks)
        self._apply_min_p(logits, batch.min_p_gaps)

        tokens = self._tokens[: len(rows)]
        self._ops.sample(tokens, logits, self._add_noise_keys(batch, rows))
        valid_tokens = tokens.clamp(min=0)
        self._record_last_sampled(valid_tokens, batch)
        self._count_tokens(valid_tokens, rows, batch.penalised_rows)
        if logprobs is None:
            return DeviceOutput(download(tokens))
        parts = gather_logprobs(logprobs, valid_tokens, with_top=any(batch.num_logprobs))
        return DeviceOutput(download(tokens), [download(part) for part in parts])

    def sample_drafts(self, logits: Tensor, rows: list[SampleRow]) -> Tensor:
        """Sample a drafter's tokens with the target's noise, so that like logits agree."""
        tokens = torch.empty(len(rows), dtype=torch.int32, device=self._ops.device)
        batch = self._build_batch_params([row.req_slot for row in rows])
        self._ops.sample(tokens, logits[:, : self._vocab_size], self._add_noise_keys(batch, rows))
        return tokens.clamp(min=0)

    def _build_batch_params(self, req_slots: list[int]) -> _BatchParams:
        params = [self._requests[req_slot].sampling for req_slot in req_slots]
        metadata = SamplingMetadata(
            temperature=self._upload([p.temperature for p in params], np.float32),
            top_k=self._upload([p.top_k for p in params], np.int32),
            top_p=self._upload([p.top_p for p in params], np.float32),
            noise_keys=torch.zeros(len(params), 2, dtype=torch.int32, device=self._ops.device),
            all_greedy=not any(p.temperature for p in params),
            no_top_k_top_p=all(p.top_k == 0 and p.top_p == 1 for p in params),
        )
        min_p_gaps = {
            row: p.temperature * math.log(p.min_p)
            for row, p in enumerate(params)
            if p.min_p and p.temperature
        }
        return _BatchParams(
            req_slots=req_slots,
            device_req_slots=self._upload(req_slots, np.int64),
            params=params,
            metadata=metadata,
            num_logprobs=[p.logprobs for p in params if p.logprobs is not None],
            penalised_rows=[row for row, p in enumerate(params) if _has_penalties(p)],
            has_min_tokens=any(p.min_tokens for p in params),
            min_p_gaps=min_p_gaps,
            stop_token_ids=self._upload_stop_token_ids(params),
        )

    def _upload_stop_token_ids(self, params: list[SamplingParams]) -> Tensor | None:
        width = max(len(p.stop_token_ids) for p in params)
        if not (self._mark_stops and width):
            return None
        padded = np.full((len(params), width), -1, np.int32)
        for row, p in enumerate(params):
            padded[row, : len(p.stop_token_ids)] = p.stop_token_ids
        return upload(padded, self._ops.device)

    def _apply_biases(self, logits: Tensor, req_slots: list[int]) -> None:
        if not self._biases:
            return
        for index, req_slot in enumerate(req_slots):
            if req_slot in self._biases:
                token_ids, addends = self._biases[req_slot]
                logits[index].index_add_(0, token_ids, addends)

    def _apply_penalties(self, logits: Tensor, all_rows: list[SampleRow], which: list[int]) -> None:
        if not which:
            return
        rows = [all_rows[index] for index in which]
        seen = self._seen[self._upload([row.req_slot for row in rows], np.int64)]
        drafts = [(index, token) for index, row in enumerate(rows) for token in row.drafts]
        if drafts:
            locations = self._upload(drafts, np.int64).unbind(1)
            seen.index_put_(locations, self._upload([2] * len(drafts), np.int32), accumulate=True)
        penalties = [_get_penalties(self._requests[row.req_slot].sampling) for row in rows]
        repetition, presence, frequency = self._upload(penalties, np.float32)[:, :, None].unbind(1)
        indices = self._upload(which, np.int64)
        values = logits[indices]
        if_repeated = torch.where(values > 0, values / repetition, values * repetition)
        values = torch.where(seen > 0, if_repeated, values)
        counts = seen >> 1
        logits[indices] = values - frequency * counts - presence * (counts > 0)

    def _count_tokens(self, tokens: Tensor, all_rows: list[SampleRow], which: list[int]) -> None:
        """Count each sample for the penalties, unless it follows a rejected draft."""
        if not which:
            return
        tokens = tokens[self._upload(which, np.int64)]
        columns = []
        for index, row in enumerate(all_rows[i] for i in which):
            last_draft = row.drafts[-1] if row.drafts else -1
            first_row_of_request = index - len(row.drafts)
            columns.append((row.req_slot, last_draft, first_row_of_request))
        req_slots, last_drafts, first_rows = self._upload(columns, np.int64).unbind(1)
        rejected = (last_drafts >= 0) & (tokens.roll(1) != last_drafts)
        num_rejected = rejected.cumsum(0)
        is_valid = num_rejected == num_rejected[first_rows]
        self._seen.index_put_((req_slots, tokens.long()), 2 * is_valid.int(), accumulate=True)

    def _ban_early_stops(self, logits: Tensor, rows: list[SampleRow]) -> None:
        banned = []
        for index, row in enumerate(rows):
            request = self._requests[row.req_slot]
            if row.position - request.prompt_length < request.sampling.min_tokens:
                row_start = index * logits.shape[1]
                banned += [row_start + token for token in request.sampling.stop_token_ids]
        if banned:
            logits.view(-1).index_fill_(0, self._upload(banned, np.int64), -torch.inf)

    def _apply_grammar_masks(self, logits: Tensor, masks: list[tuple[int, bytes]]) -> None:
        if not masks:
            return
        rows = self._upload([row for row, _ in masks], np.int64)
        packed = self._upload([np.frombuffer(mask, np.uint8) for _, mask in masks], np.uint8)
        bits = packed[:, :, None] >> self._upload(range(8), np.uint8) & 1
        forbidden = bits.flatten(1)[:, : logits.shape[1]] == 0
        logits[rows] = logits[rows].masked_fill(forbidden, -torch.inf)

    def _apply_min_p(self, logits: Tensor, gaps: dict[int, float]) -> None:
        if not gaps:
            return
        rows = self._upload(list(gaps), np.int64)
        values = logits[rows]
        threshold = values.amax(-1) + self._upload(list(gaps.values()), np.float32)
        logits[rows] = values.masked_fill(values < threshold[:, None], -torch.inf)

    def _add_noise_keys(self, batch: _BatchParams, rows: list[SampleRow]) -> SamplingMetadata:
        if batch.metadata.all_greedy:
            return batch.metadata
        positions = [row.position for row in rows]
        packed = bytearray().join(map(noise_key, batch.params, positions))
        keys = np.frombuffer(packed, np.int32).reshape(-1, 2)
        return replace(batch.metadata, noise_keys=upload(keys, self._ops.device))

    def _record_last_sampled(self, tokens: Tensor, batch: _BatchParams) -> None:
        if batch.stop_token_ids is not None:
            is_stop = (batch.stop_token_ids == tokens[:, None]).any(1)
            tokens = tokens.masked_fill(is_stop, -1)
        self.last_sampled[batch.device_req_slots] = tokens

    def _upload(self, values: object, dtype: type[np.generic]) -> Tensor:
        return upload(np.array(values, dtype), self._ops.device)


def _to_logprobs(parts: list[Tensor] | None) -> Logprobs | None:
    if not parts:
        return None
    return Logprobs(*(part.tolist() for part in parts))


def _get_penalties(sampling: SamplingParams) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty


def _has_penalties(sampling: SamplingParams) -> bool:
    return _get_penalties(sampling) != (1, 0, 0)
