"""The torch back end, which defines every op's values and is the fallback without a C compiler."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from . import sampling
from .hashing import checksums
from .interface import (
    Activation,
    AttentionMask,
    ForwardBatch,
    Ops,
    PackedWeight,
    PagedCache,
    SamplingMetadata,
    SortedTokens,
    StagedRows,
    WeightStack,
)
from .parameters import DecayArgs, HyperConnectionArgs, PoolingArgs, RoutingArgs, SparseSelection
from .reference_cache import (
    as_integers,
    is_local,
    iter_sequences,
    iter_staged_layers,
    iter_states,
    local_positions,
    locate,
    read_rows,
    read_single_head,
    write_rows,
)
from .reference_scan import log_decay, scan


class TorchOps(Ops):
    """Every op in plain torch. It computes in float32, whatever the weights were rounded to."""

    name = "torch"
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype = dtype
        self.device = torch.device(device)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype).to(self.device, torch.float32, copy=True)

        return PackedWeight((rounded(matrix), None if bias is None else rounded(bias)))

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        matrix, _ = _unpack(weight)
        out.copy_(matrix[ids] * scale)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        matrix, bias = _unpack(weight)
        _write_or_add(out, F.linear(x.float(), matrix, bias), add)

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        _write_or_add(out, F.rms_norm(x.float(), x.shape[-1:], gain, epsilon), add)

    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        cos, sin = cos_sin[positions][:, None].unbind(2)
        rotary = x[..., : 2 * cos_sin.shape[2]]
        if interleaved:
            x1 = rotary[..., 0::2]
            x2 = rotary[..., 1::2]
        else:
            x1, x2 = rotary.chunk(2, -1)
        rotated1 = x1 * cos - x2 * sin
        rotated2 = x2 * cos + x1 * sin
        x1.copy_(rotated1)
        x2.copy_(rotated2)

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
        if activation == "situ":
            x = gate.float()
            activated = (slope * x).tanh() / slope * x.sigmoid()
            out.copy_(activated * limit * (up.float() / limit).tanh())
            return
        x = gate.float().clamp(max=limit)
        match activation:
            case "silu":
                activated = x * (slope * x).sigmoid()
            case "gelu_tanh":
                activated = F.gelu(x, approximate="tanh")
            case "sigmoid":
                activated = x.sigmoid()
        out.copy_(activated * (up.float().clamp(-limit, limit) + shift))

    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        out.copy_(x[index])

    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        for req_slot, tokens in iter_sequences(batch):
            positions = batch.positions[tokens]
            local = is_local(cache, positions)
            write_rows(cache, req_slot, positions[local], x[tokens][local])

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
        queries_per_kv = queries.shape[1] // keys.data.shape[1]
        for req_slot, tokens in iter_sequences(batch):
            positions = batch.positions[tokens]
            first = first_visible(positions, mask)
            ends = positions + 1 if batch.visible_ends is None else batch.visible_ends[tokens]
            kv_positions = local_positions(keys, int(first[0]), int(positions[-1]) + 1)
            k = read_rows(keys, req_slot, kv_positions).repeat_interleave(queries_per_kv, 1)
            v = read_rows(values, req_slot, kv_positions).repeat_interleave(queries_per_kv, 1)
            scores = torch.einsum("thd,shd->ths", queries[tokens].float(), k) * scale
            masked = (kv_positions < first[:, None]) | (kv_positions >= ends[:, None])
            scores.masked_fill_(masked[:, None], -torch.inf)
            weights = _softmax(scores, sinks, lse=None if lse is None else lse[tokens])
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
        history = len(taps) - 1
        for tokens, state in iter_states(conv_state, batch, num_rows=history):
            inputs = torch.cat([state.transpose(0, 1), x[tokens].to(state.dtype)])
            windows = inputs.float().unfold(0, len(taps), 1)
            total = (windows * taps.permute(1, 2, 0)).sum(-1)
            out[tokens] = F.silu(total if bias is None else total + bias).to(out.dtype)
            state.copy_(inputs[-history:].transpose(0, 1))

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
        key_size = keys.shape[2]
        queries = _l2_norm(queries) * key_size**-0.5
        keys = _l2_norm(keys)
        log_decays = log_decay(forget, decay)
        strengths = beta.float().sigmoid()
        for tokens, matrix in iter_states(state, batch, num_rows=key_size):
            result = scan(
                matrix,
                queries=queries[tokens],
                keys=keys[tokens],
                values=values[tokens],
                log_decays=log_decays[tokens],
                strengths=strengths[tokens],
                delta=True,
            )
            out[tokens] = result.to(out.dtype)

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
        log_decays = log_decay(forget, decay)
        strengths = F.softplus(forget + decay.bias)[..., 0]
        for tokens, matrix in iter_states(state, batch, num_rows=keys.shape[2]):
            result = scan(
                matrix,
                queries=queries[tokens],
                keys=keys[tokens],
                values=values[tokens],
                log_decays=log_decays[tokens],
                strengths=strengths[tokens],
                delta=False,
            )
            out[tokens] = (result + skip[:, None] * values[tokens]).to(out.dtype)

    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        return WeightStack(tuple(weights))

    def grouped_matmul(
        self,
        out: Tensor,
        x: Tensor,
        stack: WeightStack,
        topk_ids: Tensor | None,
        local_share: float = 1.0,
        sorted_tokens: SortedTokens | None = None,
    ) -> None:
        experts = cast(tuple[PackedWeight, ...], stack)
        if topk_ids is None:
            topk_ids = torch.arange(len(experts), device=x.device).expand(x.shape[:2])
        for expert_id in topk_ids[topk_ids >= 0].unique().tolist():
            chosen = topk_ids == expert_id
            matrix, bias = _unpack(experts[expert_id])
            out[chosen] = F.linear(x[chosen].float(), matrix, bias).to(out.dtype)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        top_k, num_experts = routing.count_routed(topk_weights, logits)
        logits, shared_logit = logits.tensor_split([num_experts], 1)
        scores = logits.softmax(-1) if routing.score == "softmax" else logits.sigmoid()
        ranking_scores = logits if routing.bias is None else scores + routing.bias
        if routing.topk_groups < routing.num_groups:
            ranking_scores = _mask_worst_groups(ranking_scores, routing)
        best = _argsort_descending(ranking_scores)[:, :top_k]
        weights = scores.gather(1, best)
        if routing.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        local = routing.local_range(num_experts)
        is_local = (best >= local.start) & (best < local.stop)
        topk_ids[:, :top_k] = torch.where(is_local, best - local.start, -1)
        topk_weights[:, :top_k] = torch.where(is_local, weights * routing.scale, 0)
        topk_ids[:, top_k:] = len(local)
        topk_weights[:, top_k:] = shared_logit.sigmoid() if routing.shared_expert == "gated" else 1

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        terms = weights[..., None] * x[:, None].float()
        _write_or_add(out, terms.masked_fill_(weights[..., None] == 0, 0).sum(2), add)

    def attend_residuals(self, out: Tensor, sums: Tensor, query: Tensor, epsilon: float) -> None:
        scores = (F.rms_norm(sums, sums.shape[-1:], eps=epsilon) * query).sum(-1)
        out.copy_((scores.softmax(-1)[..., None] * sums).sum(1))

    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        num_streams = read.shape[1]
        parts = (logits * params.scale + params.bias).unflatten(1, (2 + num_streams, num_streams))
        mixing = parts[:, 2:].softmax(-1) + params.epsilon
        for sinkhorn_pass in range(2 * params.iterations - 1):
            axis = 1 + sinkhorn_pass % 2
            mixing = mixing / (mixing.sum(axis, keepdim=True) + params.epsilon)
        read.copy_(parts[:, 0].sigmoid() + params.epsilon)
        carry.copy_(torch.cat([mixing, 2 * parts[:, 1:2].sigmoid()], 1).mT)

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
        queries = queries.float()
        if rope_queries is not None:
            queries = torch.cat([queries, rope_queries], -1)
        for req_slot, tokens in iter_sequences(batch):
            positions = batch.positions[tokens, None]
            kv_positions = local_positions(latents, 0, int(positions[-1]) + 1)
            visible = kv_positions <= positions
            if selection:
                visible &= _sparse_mask(
                    selection.pools[tokens], selection.pool_size, positions, kv_positions
                )
            rows = read_single_head(latents, req_slot, kv_positions)
            scores = queries[tokens] @ rows.T * scale
            scores.masked_fill_(~visible[:, None], -torch.inf)
            weights = _softmax(scores, sinks=None, lse=None if lse is None else lse[tokens])
            out[tokens] = (weights @ rows[:, : out.shape[2]]).to(out.dtype)

    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        pool_size, width = pooling.offsets.shape
        for req_slot, tokens in iter_sequences(batch):
            positions = batch.positions[tokens]
            completed = positions[(positions + 1) % pool_size == 0] // pool_size
            within_pool = torch.arange(pool_size, device=completed.device)
            members = completed[:, None] * pool_size + within_pool
            k = read_single_head(keys, req_slot, members)
            k = F.layer_norm(k, (width,), pooling.gain, pooling.bias, pooling.epsilon)
            weights = (read_single_head(gates, req_slot, members) + pooling.offsets).softmax(1)
            pages, rows = locate(pooled, req_slot, completed)
            pooled.data[pages, 0, rows] = (weights * k).sum(1).to(pooled.data.dtype)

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
        for req_slot, tokens in iter_sequences(batch):
            num_complete = (batch.positions[tokens, None] + 1) // pool_size
            pools = torch.arange(int(num_complete[-1]), device=out.device)
            keys = read_single_head(pooled, req_slot, pools)
            head_scores = (queries[tokens].float() @ keys.T).relu()
            scores = (weights[tokens, :, None] * head_scores).sum(1)
            scores.masked_fill_(pools >= num_complete, -torch.inf)
            best = _argsort_descending(scores)[:, : out.shape[1]].sort().values
            out[tokens, : best.shape[1]] = best.masked_fill(best >= num_complete, -1).int()

    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        sampling.sample(out, logits, metadata)

    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        pages, page_rows, indices = rows.locations.unbind(1)
        for layer, (staged, staged_sums, salt) in enumerate(iter_staged_layers(staging, rows)):
            staged.copy_(as_integers(rows.data)[pages, layer, :, page_rows].transpose(0, 1))
            staged_sums.copy_(checksums(staged, salt, rows.first_head, indices))

    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        indices = rows.locations[:, 2]
        for layer, (staged, staged_sums, salt) in enumerate(iter_staged_layers(staging, rows)):
            expected = checksums(staged, salt, rows.first_head, indices)
            num_damaged[layer] += (staged_sums != expected).sum()

    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        pages, page_rows, _ = rows.locations.unbind(1)
        for layer, (staged, _, _) in enumerate(iter_staged_layers(staging, rows)):
            as_integers(rows.data)[pages, layer, :, page_rows] = staged.transpose(0, 1)


def first_visible(positions: Tensor, mask: AttentionMask) -> Tensor:
    """Return the first position that each query attends to."""
    if mask.window:
        return (positions - mask.window + 1).clamp(min=0)
    if mask.chunk:
        return positions - positions % mask.chunk
    return torch.zeros_like(positions)


def _sparse_mask(pools: Tensor, pool_size: int, positions: Tensor, kv_positions: Tensor) -> Tensor:
    """Return [T, n]: whether each cached token is in a query's chosen pools or incomplete pool."""
    num_pools = int(positions[-1]) // pool_size + 1
    # An extra last column absorbs the -1s that pad `pools`.
    chosen = positions.new_zeros(len(positions), num_pools + 1, dtype=torch.bool)
    chosen.scatter_(1, pools.long() % (num_pools + 1), True)
    kv_pools = kv_positions // pool_size
    incomplete_pool = (positions + 1) // pool_size
    return chosen[:, kv_pools] | (kv_pools == incomplete_pool)


def _mask_worst_groups(scores: Tensor, routing: RoutingArgs) -> Tensor:
    """Return scores[T, E], with -inf for the experts outside each token's best groups."""
    grouped = scores.unflatten(1, (routing.num_groups, -1))
    group_scores = grouped.topk(2).values.sum(-1)
    dropped = _argsort_descending(group_scores)[:, routing.topk_groups :, None]
    return grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)


def _softmax(scores: Tensor, sinks: Tensor | None, lse: Tensor | None) -> Tensor:
    """Softmax over the last axis of scores[T, H, n]. A row with no finite score gets zeros."""
    log_total = scores.logsumexp(-1)
    if sinks is not None:
        log_total = log_total.logaddexp(sinks)
    if lse is not None:
        lse.copy_(log_total)
    log_total = log_total.masked_fill(log_total == -torch.inf, 0)
    return (scores - log_total[..., None]).exp()


def _l2_norm(x: Tensor) -> Tensor:
    return x * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _argsort_descending(scores: Tensor) -> Tensor:
    """Order each row's indices from best to worst. Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)


def _unpack(weight: PackedWeight) -> tuple[Tensor, Tensor | None]:
    return cast(tuple[Tensor, Tensor | None], weight)


def _write_or_add(out: Tensor, result: Tensor, add: bool) -> None:
    out.copy_(out + result if add else result)
