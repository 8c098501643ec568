"""Runs the start-up check of every library call, at the shapes of real models' layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.interface import AttentionMask, ForwardBatch, HostLengths, LatentMaps, PagedCache
from ...kernels.parameters import DecayArgs
from ...kernels.quantised import Quantised
from .cases import CaseSizes
from .kernels import ToleranceCheck

if TYPE_CHECKING:
    from ...kernels.libraries.ops import LibraryOps

_BLOCK = 128  # of block-FP8 scales


def check_libraries(ops: LibraryOps, sizes: CaseSizes) -> list[ToleranceCheck]:
    """Print each trial's outcome, and return each call's largest error. No stored result is used.

    A call that is slower than our kernel, or does not exist for this GPU, has not failed.
    """
    from ...kernels.libraries.check import TOLERANCE

    layers = list(_LibraryLayers(ops, sizes))
    errors: dict[str, float] = {}
    for check in ops.try_libraries(lambda: [layer() for layer in layers], cached=False):
        print(f"    {check.call}, {check.shape}: {check.outcome} ({check.detail})", flush=True)
        if check.outcome != "unsupported":
            error = math.inf if check.error is None else check.error
            errors[check.call] = max(error, errors.get(check.call, 0))
    return [
        ToleranceCheck(f"{call}, against our own kernel", error, TOLERANCE)
        for call, error in errors.items()
    ]


class _LibraryLayers:
    """Calls of the ops that have libraries. Only weights hold values: trials make the rest."""

    def __init__(self, ops: LibraryOps, sizes: CaseSizes) -> None:
        self._ops = ops
        self._sizes = sizes
        self._generator = torch.Generator(ops.device).manual_seed(0)
        self._indices = torch.zeros(sizes.prompt_len, 2, dtype=torch.int32, device=ops.device)
        tokens = self._indices.flatten()[: sizes.prompt_len]
        self._batch = ForwardBatch(
            positions=tokens,
            token_req_slots=tokens,
            query_start_loc=tokens[:2],
            req_slots=tokens[:1],
            max_query_len=sizes.prompt_len,
            host=HostLengths([], [], []),
        )

    def __iter__(self) -> Iterator[Callable[[], None]]:
        yield from self._products()
        yield from self._attention()
        yield from self._recurrences()

    def _products(self) -> Iterator[Callable[[], None]]:
        ops = self._ops
        size = math.ceil(self._sizes.hidden_size / _BLOCK) * _BLOCK
        x = self._tokens(size)
        residual = self._tokens(size, dtype=torch.float32)
        bias = self._matrix(1, size)[0]
        for weight in (
            ops.pack(self._matrix(size, size)),
            ops.pack(self._matrix(size, size), bias),
            ops.pack_quantised([self._block_fp8(size, size)], bias=None),
        ):
            yield functools.partial(ops.matmul, self._tokens(size), x, weight)
            yield functools.partial(ops.matmul, residual, x, weight, add=True)
        num_experts = self._sizes.num_experts
        experts = [self._block_fp8(_BLOCK * (1 + size // 1024), size) for _ in range(num_experts)]
        stack = ops.stack([ops.pack_quantised([expert], bias=None) for expert in experts])
        out = self._tokens(2, experts[0].shape[0])
        inputs = x[:, None].expand(-1, 2, -1)
        yield functools.partial(ops.grouped_matmul, out, inputs, stack, self._indices)

    def _attention(self) -> Iterator[Callable[[], None]]:
        ops = self._ops
        sizes = self._sizes
        num_heads = sizes.num_heads
        head_dim = sizes.head_dim
        heads = self._tokens(num_heads, head_dim)
        cache = self._cache(sizes.num_kv_heads, 16, head_dim, ops.dtype)
        yield functools.partial(
            ops.attend, heads, heads, cache, cache, self._batch, 1.0, AttentionMask()
        )

        latent_dim = sizes.latent_dim
        rope_dim = head_dim // 2
        to_latent, from_latent = (
            ops.stack([ops.pack(self._matrix(*shape)) for _ in range(num_heads)])
            for shape in ((latent_dim, head_dim), (head_dim, latent_dim))
        )
        in_latent_space = self._tokens(num_heads, latent_dim)
        maps = LatentMaps(to_latent, from_latent, in_latent_space, in_latent_space)
        queries = self._tokens(num_heads, head_dim + rope_dim)
        latents = self._cache(1, 16, latent_dim + rope_dim, ops.dtype)
        yield functools.partial(ops.attend_mla, heads, queries, maps, latents, self._batch, 1.0)

    def _recurrences(self) -> Iterator[Callable[[], None]]:
        num_heads = self._sizes.num_heads
        head_dim = self._sizes.head_dim
        values = self._tokens(num_heads, head_dim)
        # Qwen3.5's gated delta rule, and Kimi's KDA.
        for num_key_heads, num_decays in ((max(num_heads // 2, 1), 1), (num_heads, head_dim)):
            keys = self._tokens(num_key_heads, head_dim)
            forget = self._tokens(num_heads, num_decays, dtype=torch.float32)
            yield functools.partial(
                self._ops.gated_delta,
                values,
                queries=keys,
                keys=keys,
                values=values,
                forget=forget,
                beta=self._tokens(num_heads),
                decay=DecayArgs(rate=forget[0, :, 0], bias=forget[0]),
                state=self._cache(num_heads, 1, head_dim**2, torch.float32),
                batch=self._batch,
            )

    def _tokens(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        ops = self._ops
        return torch.empty(
            self._sizes.prompt_len, *shape, dtype=dtype or ops.dtype, device=ops.device
        )

    def _cache(self, num_heads: int, num_rows: int, width: int, dtype: torch.dtype) -> PagedCache:
        data = torch.empty(1, num_heads, num_rows, width, dtype=dtype, device=self._ops.device)
        return PagedCache(data, self._indices)

    def _matrix(self, num_rows: int, num_columns: int) -> Tensor:
        shape = (num_rows, num_columns)
        values = torch.randn(shape, generator=self._generator, device=self._ops.device)
        return values * num_columns**-0.5

    def _block_fp8(self, num_rows: int, num_columns: int) -> Quantised:
        """Return a matrix whose blocks have widely different scales, so that their order shows."""
        codes, row_scales = fp8.quantise(self._matrix(num_rows, num_columns))
        factors = (100 * self._matrix(num_rows // _BLOCK, num_columns // _BLOCK)).sin() + 1.5
        scales = row_scales.mean() * factors.repeat_interleave(_BLOCK, 0)
        return Quantised("fp8", codes.view(torch.uint8), scales, group_size=_BLOCK)
