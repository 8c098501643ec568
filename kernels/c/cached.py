"""The ops in C that read or write a cache. ops.py adds the rest."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ..interface import AttentionMask, ForwardBatch, Ops, PagedCache
from ..parameters import DecayArgs, PoolingArgs, SparseSelection
from .arguments import ABSENT, batched, expect_floats, expect_indices, optional, paged, whole

# These ops keep blocks of rows on the stack.
_WIDEST = 1024


class CachedOps(Ops):
    token_minor = frozenset({"key"})
    _call: Callable[..., None]

    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        (_, heads, _, size), tokens = cache.data.shape, x.shape[0]
        expect_floats((tokens, heads, size), x)
        self._call("store", *paged(cache), x, *batched(batch, tokens))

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
        tokens, heads, _ = queries.shape
        (_, kv_heads, rows, key_size), value_size = keys.data.shape, values.data.shape[3]
        _limit("head size", key_size, value_size)
        assert values.data.shape[1:3] == (kv_heads, rows) and values.data.dtype == keys.data.dtype
        assert heads % kv_heads == 0 and rows % 16 == 0
        assert keys.data.stride(2) == 1, "keys must be token-minor"
        assert values.data.stride(3) == 1, "values must be token-major"
        assert (keys.dcp_rank, keys.dcp_size) == (values.dcp_rank, values.dcp_size)
        assert keys.dcp_size == 1 or mask == AttentionMask(), "a split cache has no window or chunk"
        expect_floats((tokens, heads, key_size), queries)
        expect_floats((tokens, heads, value_size), out)
        places = (*paged(keys), *paged(values), *batched(batch, tokens))
        settings = (float(scale), mask.window, mask.chunk)
        extras = (optional((heads,), sinks), optional((tokens, heads), lse))
        self._call("attend", out, queries, *places, *settings, *extras)

    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        conv_state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        (tokens, heads, size), count = x.shape, taps.shape[0]
        _limit("recurrent head size", size)
        expect_floats(x.shape, out, x)
        expect_floats((count, heads, size), taps)
        slots = (*whole(conv_state, heads, (count - 1) * size), *batched(batch, tokens))
        self._call("convolve", *slots, out, x, taps, optional((heads, size), bias))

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
        expect_floats(values.shape[:2], beta)
        fields = _scanned(out, queries, keys, values, forget, decay, state, batch)
        self._call("scan", *fields, beta, ABSENT)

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
        assert forget.shape[2] == 1 and not decay.floor
        expect_floats(values.shape[1:2], skip)
        fields = _scanned(out, queries, keys, values, forget, decay, state, batch)
        self._call("scan", *fields, ABSENT, skip)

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
        (tokens, heads, size), (_, kv_heads, _, width) = queries.shape, latents.data.shape
        _limit("latent size", size, width)
        assert kv_heads == 1 and latents.data.stride(3) == 1
        assert rope_queries is not None or width == size
        expect_floats(queries.shape, out, queries)
        pools, pool_size = (selection.pools, selection.pool_size) if selection else (ABSENT, 0)
        if selection:
            expect_indices((tokens, pools.shape[1]), pools)
        inputs = (queries, optional((tokens, heads, width - size), rope_queries))
        places = (*paged(latents), *batched(batch, tokens))
        settings = (float(scale), pools, pool_size, optional((tokens, heads), lse))
        self._call("attend_latent", out, *inputs, *places, *settings)

    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        _, size = pooling.offsets.shape
        _limit("index head size", size)
        expect_floats(pooling.offsets.shape, pooling.offsets)
        expect_floats((size,), pooling.gain, pooling.bias)
        caches = [part for cache in (pooled, keys, gates) for part in whole(cache, 1, size)]
        settings = (pooling.gain, pooling.bias, float(pooling.epsilon), pooling.offsets)
        self._call("pool_keys", *caches, *settings, *batched(batch, batch.positions.shape[0]))

    def select_pools(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        pooled: PagedCache,
        pool_size: int,
        batch: ForwardBatch,
    ) -> None:
        tokens, heads, width = queries.shape
        _limit("index head size", width)
        assert pool_size > 0 and out.shape[1] > 0
        expect_floats(queries.shape, queries)
        expect_floats((tokens, heads), weights)
        expect_indices((tokens, out.shape[1]), out)
        places = (*whole(pooled, 1, width), pool_size, *batched(batch, tokens))
        self._call("select_pools", out, queries, weights, *places)


def _scanned(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    forget: Tensor,
    decay: DecayArgs,
    state: PagedCache,
    batch: ForwardBatch,
) -> tuple[Tensor | float, ...]:
    """The fields of `Scan` in recurrent.c that both recurrences have."""
    (tokens, heads, size), (_, key_heads, key_size) = values.shape, keys.shape
    _limit("recurrent head size", key_size, size)
    assert heads % key_heads == 0 and forget.shape[2] in (1, key_size)
    assert state.data.dtype is torch.float32
    expect_floats(values.shape, out, values)
    expect_floats((tokens, key_heads, key_size), queries, keys)
    expect_floats((tokens, heads, forget.shape[2]), forget)
    expect_floats((heads, forget.shape[2]), decay.bias)
    expect_floats((heads,), decay.rate)
    slots = (*whole(state, heads, key_size * size), *batched(batch, tokens))
    return *slots, out, queries, keys, values, forget, decay.rate, decay.bias, float(decay.floor)


def _limit(what: str, *sizes: int) -> None:
    for size in sizes:
        if size % 8 or size > _WIDEST:
            raise ConfigError(
                f"the C kernels need every {what} to be a multiple of 8, up to {_WIDEST}, "
                f"not {size}; KVSPAN_KERNELS=torch takes any"
            )
