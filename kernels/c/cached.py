"""The C back end's ops that read or write a paged cache. ops.py adds the rest."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ..interface import AttentionMask, ForwardBatch, Ops, PagedCache
from ..parameters import DecayArgs, PoolingArgs, SparseSelection
from .arguments import (
    ABSENT,
    batch_fields,
    cache_fields,
    expect_floats,
    expect_indices,
    optional_floats,
    optional_indices,
    plain_cache_fields,
    state_fields,
)

# Sizes are limited because these ops keep blocks of rows on the stack.
_MAX_ROW_SIZE = 1024


class CachedOps(Ops):
    """The part of `COps` that uses a paged cache."""

    token_minor = frozenset({"key"})
    _call: Callable[..., None]  # `Commands.call`, which COps provides

    def store(self, cache: PagedCache, x: Tensor, batch: ForwardBatch) -> None:
        num_tokens = x.shape[0]
        _, num_heads, _, head_size = cache.data.shape
        expect_floats((num_tokens, num_heads, head_size), x)
        self._call("store", *cache_fields(cache), x, *batch_fields(batch, num_tokens))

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
        num_tokens, num_heads, _ = queries.shape
        _, num_kv_heads, rows_per_page, key_size = keys.data.shape
        value_size = values.data.shape[3]
        _check_sizes("head size", key_size, value_size)
        assert values.data.shape[1:3] == (num_kv_heads, rows_per_page)
        assert values.data.dtype == keys.data.dtype
        assert num_heads % num_kv_heads == 0 and rows_per_page % 16 == 0
        assert keys.data.stride(2) == 1, "keys must be token-minor"
        assert values.data.stride(3) == 1, "values must be token-major"
        assert (keys.dcp_rank, keys.dcp_size) == (values.dcp_rank, values.dcp_size)
        assert keys.dcp_size == 1 or mask == AttentionMask(), "DCP supports no window or chunk"
        expect_floats((num_tokens, num_heads, key_size), queries)
        expect_floats((num_tokens, num_heads, value_size), out)
        self._call(
            "attend",
            out,
            queries,
            *cache_fields(keys),
            *cache_fields(values),
            *batch_fields(batch, num_tokens),
            float(scale),
            mask.window,
            mask.chunk,
            optional_floats((num_heads,), sinks),
            optional_floats((num_tokens, num_heads), lse),
            optional_indices((num_tokens,), batch.visible_ends),
        )

    def causal_conv1d(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        conv_state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        num_tokens, num_heads, head_size = x.shape
        num_taps = taps.shape[0]
        _check_sizes("recurrent head size", head_size)
        expect_floats(x.shape, out, x)
        expect_floats((num_taps, num_heads, head_size), taps)
        self._call(
            "causal_conv1d",
            *state_fields(conv_state, batch, num_tokens, num_heads, (num_taps - 1) * head_size),
            out,
            x,
            taps,
            optional_floats((num_heads, head_size), bias),
        )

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
        self._scan(out, queries, keys, values, forget, decay, state, batch, beta=beta)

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
        self._scan(out, queries, keys, values, forget, decay, state, batch, skip=skip)

    def _scan(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
        beta: Tensor = ABSENT,
        skip: Tensor = ABSENT,
    ) -> None:
        """Run the delta rule if `beta` is given, or Mamba2's scan if `skip` is."""
        num_tokens, num_heads, value_size = values.shape
        _, num_key_heads, key_size = keys.shape
        num_decays = forget.shape[2]
        _check_sizes("recurrent head size", key_size, value_size)
        assert num_heads % num_key_heads == 0 and num_decays in (1, key_size)
        assert state.data.dtype is torch.float32
        expect_floats(values.shape, out, values)
        expect_floats((num_tokens, num_key_heads, key_size), queries, keys)
        expect_floats((num_tokens, num_heads, num_decays), forget)
        expect_floats((num_heads, num_decays), decay.bias)
        expect_floats((num_heads,), decay.rate)
        self._call(
            "scan",
            *state_fields(state, batch, num_tokens, num_heads, width=key_size * value_size),
            out,
            queries,
            keys,
            values,
            forget,
            decay.rate,
            decay.bias,
            float(decay.floor),
            beta,
            skip,
        )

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
        num_tokens, num_heads, latent_size = queries.shape
        _, num_kv_heads, _, width = latents.data.shape
        _check_sizes("latent size", latent_size, width)
        assert num_kv_heads == 1 and latents.data.stride(3) == 1
        assert rope_queries is not None or width == latent_size
        expect_floats(queries.shape, out, queries)
        pools = ABSENT
        pool_size = 0
        if selection:
            pools = selection.pools
            pool_size = selection.pool_size
            expect_indices((num_tokens, pools.shape[1]), pools)
        self._call(
            "attend_latent",
            out,
            queries,
            optional_floats((num_tokens, num_heads, width - latent_size), rope_queries),
            *cache_fields(latents),
            *batch_fields(batch, num_tokens),
            float(scale),
            pools,
            pool_size,
            optional_floats((num_tokens, num_heads), lse),
        )

    def pool_keys(
        self,
        pooled: PagedCache,
        keys: PagedCache,
        gates: PagedCache,
        pooling: PoolingArgs,
        batch: ForwardBatch,
    ) -> None:
        _, head_size = pooling.offsets.shape
        _check_sizes("index head size", head_size)
        expect_floats(pooling.offsets.shape, pooling.offsets)
        expect_floats((head_size,), pooling.gain, pooling.bias)
        self._call(
            "pool_keys",
            *plain_cache_fields(pooled, num_heads=1, width=head_size),
            *plain_cache_fields(keys, num_heads=1, width=head_size),
            *plain_cache_fields(gates, num_heads=1, width=head_size),
            pooling.gain,
            pooling.bias,
            float(pooling.epsilon),
            pooling.offsets,
            *batch_fields(batch, num_tokens=batch.positions.shape[0]),
        )

    def select_pools(
        self,
        out: Tensor,
        queries: Tensor,
        weights: Tensor,
        pooled: PagedCache,
        pool_size: int,
        batch: ForwardBatch,
    ) -> None:
        num_tokens, num_heads, head_size = queries.shape
        _check_sizes("index head size", head_size)
        assert pool_size > 0 and out.shape[1] > 0
        expect_floats(queries.shape, queries)
        expect_floats((num_tokens, num_heads), weights)
        expect_indices((num_tokens, out.shape[1]), out)
        self._call(
            "select_pools",
            out,
            queries,
            weights,
            *plain_cache_fields(pooled, num_heads=1, width=head_size),
            pool_size,
            *batch_fields(batch, num_tokens),
        )


def _check_sizes(what: str, *sizes: int) -> None:
    for size in sizes:
        if size % 8 or size > _MAX_ROW_SIZE:
            raise ConfigError(
                f"the C kernels need every {what} to be a multiple of 8, up to {_MAX_ROW_SIZE}, "
                f"not {size}; KVSPAN_KERNELS=torch takes any"
            )
