"""Every op in plain torch: the definition of its values, and the fallback with no C compiler."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.parallel import STRIPE
from . import fp8, sampling
from .hashing import checksums
from .interface import (
    Activation,
    AttentionMask,
    ForwardBatch,
    Ops,
    PackedWeight,
    PagedCache,
    SamplingMetadata,
    StagedRows,
    WeightStack,
)
from .parameters import DecayArgs, HyperConnectionArgs, PoolingArgs, RoutingArgs, SparseSelection
from .reference_scan import log_decay, scan


class TorchOps(Ops):
    """Computes in float32, whatever the weights were rounded to."""

    name = "torch"
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype, self.device = dtype, torch.device(device)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        def held(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype).to(self.device, torch.float32, copy=True)

        return PackedWeight((held(matrix), None if bias is None else held(bias)))

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        out.copy_(_unpack(weight)[0][ids] * scale)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        _write(out, F.linear(x.float(), *_unpack(weight)), add)

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        _write(out, F.rms_norm(x.float(), x.shape[-1:], gain, epsilon), add)

    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        cos, sin = cos_sin[positions][:, None].unbind(2)
        turned = x[..., : 2 * cos_sin.shape[2]]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        first, second = a * cos - b * sin, b * cos + a * sin
        a.copy_(first)
        b.copy_(second)

    def act_and_mul(
        self,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        activation: Activation,
        limit: float = math.inf,
        slope: float = 1.0,
        shift: float = 0.0,
    ) -> None:
        x = gate.float().clamp(max=limit)
        match activation:
            case "silu":
                opened = x * (slope * x).sigmoid()
            case "gelu_tanh":
                opened = F.gelu(x, approximate="tanh")
            case "sigmoid":
                opened = x.sigmoid()
        out.copy_(opened * (up.float().clamp(-limit, limit) + shift))

    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        out.copy_(x[index])

    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        for seat, tokens in sequences(batch):
            positions = batch.positions[tokens]
            own = positions // STRIPE % cache.dcp_size == cache.dcp_rank
            pages, rows = locate(cache, seat, positions[own])
            if cache.scales is None:
                cache.data[pages, :, rows] = x[tokens][own].to(cache.data.dtype)
            else:
                values, cache.scales[pages, :, rows] = fp8.quantise(x[tokens][own])
                _bits(cache.data)[pages, :, rows] = _bits(values)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        scale: float,
        mask: AttentionMask,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        sharing = queries.shape[1] // keys.data.shape[1]
        for seat, tokens in sequences(batch):
            positions = batch.positions[tokens]
            first = _first_seen(positions, mask)
            seen = _held(keys, int(first[0]), int(positions[-1]) + 1)
            k, v = (_read(kv, seat, seen).repeat_interleave(sharing, 1) for kv in (keys, values))
            scores = torch.einsum("thd,shd->ths", queries[tokens].float(), k) * scale
            hidden = (seen < first[:, None]) | (seen > positions[:, None])
            scores.masked_fill_(hidden[:, None], -torch.inf)
            weights = _softmax(scores, sinks, None if lse is None else lse[tokens])
            out[tokens] = torch.einsum("ths,shd->thd", weights, v).to(out.dtype)

    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        conv_state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        for tokens, kept in _slots(conv_state, batch, len(taps) - 1):
            inputs = torch.cat([kept.transpose(0, 1), x[tokens].to(kept.dtype)])
            windows = inputs.float().unfold(0, len(taps), 1)
            total = (windows * taps.permute(1, 2, 0)).sum(-1)
            out[tokens] = F.silu(total if bias is None else total + bias).to(out.dtype)
            kept.copy_(inputs[1 - len(taps) :].transpose(0, 1))

    def gated_delta(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        beta: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        size = keys.shape[2]
        q, k = (x * (x.float().square().sum(-1, True) + 1e-6).rsqrt() for x in (queries, keys))
        inputs = q * size**-0.5, k, values, log_decay(forget, decay), beta.float().sigmoid()
        for tokens, matrix in _slots(state, batch, size):
            out[tokens] = scan(matrix, *(x[tokens] for x in inputs), delta=True).to(out.dtype)

    def selective_scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        skip: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        strength = F.softplus(forget + decay.bias)[..., 0]
        inputs = queries, keys, values, log_decay(forget, decay), strength
        for tokens, matrix in _slots(state, batch, keys.shape[2]):
            result = scan(matrix, *(x[tokens] for x in inputs), delta=False)
            out[tokens] = (result + skip[:, None] * values[tokens]).to(out.dtype)

    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        return WeightStack(tuple(weights))

    def grouped_matmul(
        self, out: Tensor, x: Tensor, stack: WeightStack, topk_ids: Tensor | None
    ) -> None:
        members = cast(tuple[PackedWeight, ...], stack)
        if topk_ids is None:
            topk_ids = torch.arange(len(members), device=x.device).expand(x.shape[:2])
        for member in topk_ids.unique().tolist():
            chosen = topk_ids == member
            out[chosen] = F.linear(x[chosen].float(), *_unpack(members[member])).to(out.dtype)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
        ranks = logits if routing.bias is None else scores + routing.bias
        if routing.topk_groups < routing.num_groups:
            grouped = ranks.unflatten(1, (routing.num_groups, -1))
            dropped = _ranking(grouped.topk(2).values.sum(-1))[:, routing.topk_groups :, None]
            ranks = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf)
        best = _ranking(ranks.flatten(1))[:, : topk_ids.shape[1]]
        chosen = scores.gather(1, best)
        if routing.renormalise:
            chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
        topk_ids.copy_(best)
        topk_weights.copy_(chosen * routing.scale)

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        _write(out, weights @ x.float(), add)

    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        streams, epsilon = read.shape[1], params.epsilon
        parts = (logits * params.scale + params.bias).unflatten(1, (2 + streams, streams))
        square = parts[:, 2:].softmax(-1) + epsilon
        for turn in range(2 * params.iterations - 1):
            square = square / (square.sum(1 + turn % 2, keepdim=True) + epsilon)
        read.copy_(parts[:, 0].sigmoid() + epsilon)
        carry.copy_(torch.cat([square, 2 * parts[:, 1:2].sigmoid()], 1).mT)

    def attend_latent(
        self,
        out: Tensor,
        queries: Tensor,
        rope_queries: Tensor | None,
        latents: PagedCache,
        batch: ForwardBatch,
        scale: float,
        selection: SparseSelection | None = None,
        lse: Tensor | None = None,
    ) -> None:
        whole = (
            queries.float()
            if rope_queries is None
            else torch.cat([queries.float(), rope_queries], -1)
        )
        for seat, tokens in sequences(batch):
            positions = batch.positions[tokens, None]
            seen = _held(latents, 0, int(positions[-1]) + 1)
            visible = seen <= positions
            if selection:
                pools = seen // selection.pool_size
                # The extra column takes the -1s.
                chosen = visible.new_zeros(
                    len(positions), int(positions[-1]) // selection.pool_size + 2
                )
                chosen.scatter_(1, selection.pools[tokens].long() % chosen.shape[1], True)
                visible &= chosen[:, pools] | (pools == (positions + 1) // selection.pool_size)
            rows = _only_head(latents, seat, seen)
            scores = (whole[tokens] @ rows.T * scale).masked_fill_(~visible[:, None], -torch.inf)
            weights = _softmax(scores, None, None if lse is None else lse[tokens])
            out[tokens] = (weights @ rows[:, : out.shape[2]]).to(out.dtype)

    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        size, width = pooling.offsets.shape
        for seat, tokens in sequences(batch):
            positions = batch.positions[tokens]
            ended = positions[(positions + 1) % size == 0] // size
            members = ended[:, None] * size + torch.arange(size, device=ended.device)
            k, g = (_only_head(cache, seat, members) for cache in (keys, gates))
            k = F.layer_norm(k, (width,), pooling.gain, pooling.bias, pooling.epsilon)
            pages, rows = locate(pooled, seat, ended)
            result = ((g + pooling.offsets).softmax(1) * k).sum(1)
            pooled.data[pages, 0, rows] = result.to(pooled.data.dtype)

    def select_pools(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        pooled: PagedCache,
        pool_size: int,
        batch: ForwardBatch,
    ) -> None:
        out.fill_(-1)
        for seat, tokens in sequences(batch):
            ended = (batch.positions[tokens, None] + 1) // pool_size
            pools = torch.arange(int(ended[-1]), device=out.device)
            matches = (queries[tokens].float() @ _only_head(pooled, seat, pools).T).relu()
            scores = (weights[tokens, :, None] * matches).sum(1)
            scores.masked_fill_(pools >= ended, -torch.inf)
            best = _ranking(scores)[:, : out.shape[1]].sort().values
            out[tokens, : best.shape[1]] = best.masked_fill(best >= ended, -1).int()

    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        sampling.sample(out, logits, metadata)

    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        pages, slots, indices = rows.locations.unbind(1)
        for layer, (dense, sums, salt) in enumerate(_staged(staging, rows)):
            dense.copy_(_bits(rows.data)[pages, layer, :, slots].transpose(0, 1))
            sums.copy_(checksums(dense, salt, rows.first_head, indices))

    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        for layer, (dense, sums, salt) in enumerate(_staged(staging, rows)):
            expected = checksums(dense, salt, rows.first_head, rows.locations[:, 2])
            num_damaged[layer] += (sums != expected).sum()

    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        pages, slots, _ = rows.locations.unbind(1)
        for layer, (dense, _, _) in enumerate(_staged(staging, rows)):
            _bits(rows.data)[pages, layer, :, slots] = dense.transpose(0, 1)


def sequences(batch: ForwardBatch) -> Iterator[tuple[int, slice]]:
    """The seat and the tokens of each sequence that is not padding."""
    starts = batch.query_start_loc.tolist()
    for index, seat in enumerate(batch.req_slots.tolist()):
        if seat >= 0:
            yield seat, slice(starts[index], starts[index + 1])


def locate(cache: PagedCache, seat: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The page, and the row within it, of each of some rows that a seat holds here."""
    block_rows = cache.data.shape[2]
    indices = indices // (STRIPE * cache.dcp_size) * STRIPE + indices % STRIPE
    return cache.block_table[seat, indices // block_rows], indices % block_rows


def _slots(cache: PagedCache, batch: ForwardBatch, rows: int) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's tokens and a view of its state, [H, rows, -1], cleared if it begins now."""
    for seat, tokens in sequences(batch):
        state = cache.data[int(cache.block_table[seat, 0]), :, 0].unflatten(1, (rows, -1))
        yield tokens, state.zero_() if batch.positions[tokens.start] == 0 else state


def _held(cache: PagedCache, start: int, stop: int) -> Tensor:
    positions = torch.arange(start, stop, device=cache.data.device)
    return positions[positions // STRIPE % cache.dcp_size == cache.dcp_rank]


def _read(cache: PagedCache, seat: int, indices: Tensor) -> Tensor:
    """float32 [..., H, D]."""
    pages, rows = locate(cache, seat, indices)
    scales = None if cache.scales is None else cache.scales[pages, :, rows]
    return fp8.dequantise(_bits(cache.data)[pages, :, rows].view(cache.data.dtype), scales)


def _only_head(cache: PagedCache, seat: int, indices: Tensor) -> Tensor:
    return _read(cache, seat, indices)[..., 0, :]


def _softmax(scores: Tensor, sinks: Tensor | None, totals: Tensor | None) -> Tensor:
    """Over the last axis of scores[T, H, n]. A row with no finite score gets zeros."""
    total = scores.logsumexp(-1)
    if sinks is not None:
        total = total.logaddexp(sinks)
    if totals is not None:
        totals.copy_(total)
    return (scores - total.masked_fill(total == -torch.inf, 0)[..., None]).exp()


def _ranking(scores: Tensor) -> Tensor:
    """The indices of each row, from the best to the worst, and of equals the first first."""
    return scores.argsort(dim=-1, descending=True, stable=True)


def _unpack(weight: PackedWeight) -> tuple[Tensor, Tensor | None]:
    return cast(tuple[Tensor, Tensor | None], weight)


def _write(out: Tensor, result: Tensor, add: bool) -> None:
    out.copy_(out + result if add else result)


def _first_seen(positions: Tensor, sight: AttentionMask) -> Tensor:
    if sight.window:
        return (positions - sight.window + 1).clamp(min=0)
    if sight.chunk:
        return positions - positions % sight.chunk
    return torch.zeros_like(positions)


def _bits(data: Tensor) -> Tensor:
    return data.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[data.element_size()])


def _staged(staging: Tensor, rows: StagedRows) -> Iterator[tuple[Tensor, Tensor, int]]:
    """For each layer: its rows [H, n, width] as integers, its checksums [H, n], and its salt."""
    _, _, heads, _, width = rows.data.shape
    count, size = len(rows.locations), rows.data.element_size()
    for at, sums_at, salt in rows.layers.tolist():
        dense = staging[at : at + heads * count * width * size].view(_bits(rows.data).dtype)
        sums = staging[sums_at : sums_at + heads * count * 4].view(torch.int32)
        yield dense.view(heads, count, width), sums.view(heads, count), salt
