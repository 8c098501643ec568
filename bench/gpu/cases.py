"""One call of each kernel, at a real model's sizes, with its inputs on the host."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import fp8
from ...kernels.interface import (
    AttentionMask,
    ForwardBatch,
    PagedCache,
    SamplingMetadata,
    StagedRows,
)
from ...kernels.parameters import (
    DecayArgs,
    HyperConnectionArgs,
    PoolingArgs,
    QKNorms,
    RopeArgs,
    RoutingArgs,
)
from ...kernels.quantised import Quantised
from ...kernels.reference import TorchOps

_PAGE_ROWS = 16


@dataclass(frozen=True)
class Sizes:
    """Those of Llama 3.1 8B, with DeepSeek V3's latents and Qwen3.5's states.

    What is bound by memory should far exceed the GPU's own caches.
    """

    tokens: int = 16384  # for ops that treat each token alone
    prompt: int = 2048
    batch: int = 64
    context: int = 2048  # of each of those sequences; a lone one has all of theirs
    hidden: int = 4096
    wide: int = 28672
    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    latent: int = 512
    experts: int = 64
    vocabulary: int = 128256


class Matrix(NamedTuple):
    """An argument that each back end packs for itself. With several members it is a stack."""

    members: list[Tensor | Quantised]


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    arguments: tuple[Any, ...]
    written: tuple[int, ...] = (0,)  # which arguments to compare
    flops: float = 0  # of products on tensor cores
    traffic: int | None = None  # bytes, unless it reads or writes each argument just once


class Cases:
    def __init__(self, sizes: Sizes, dtype: torch.dtype) -> None:
        self._sizes, self._dtype = sizes, dtype
        self._random = torch.Generator().manual_seed(0)

    def __iter__(self) -> Iterator[Case]:
        for cases in (self._matmuls, self._rowwise, self._attention, self._recurrent):
            yield from cases()
        for cases in (self._experts, self._index, self._draws, self._transfer):
            yield from cases()

    def _matmuls(self) -> Iterator[Case]:
        n, k = self._sizes.wide, self._sizes.hidden
        codes, scales = fp8.quantise(self._floats(n, k))
        nibbles = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=self._random)
        exponents = torch.full((n, k // 32), 122, dtype=torch.uint8)
        plain = self._noise(n, k) * k**-0.5
        for name, matrix, tokens in (
            ("1 token", plain, 1),
            (f"{self._sizes.batch} tokens", plain, self._sizes.batch),
            ("prefill", plain, self._sizes.prompt),
            ("1 token, FP8", Quantised("fp8", codes.view(torch.uint8), scales, k), 1),
            ("1 token, MXFP4", Quantised("mxfp4", nibbles, exponents, 32), 1),
        ):
            arguments = self._empty(tokens, n), self._noise(tokens, k), Matrix([matrix])
            yield Case(name, "matmul", arguments, flops=2 * tokens * n * k)

    def _rowwise(self) -> Iterator[Case]:
        s, batch = self._sizes, _batch(1, 0, self._sizes.tokens)
        x, out = self._noise(s.tokens, s.hidden), self._empty(s.tokens, s.hidden)
        order = torch.randperm(s.tokens, generator=self._random).int()
        yield Case("", "embed", (out, Matrix([x]), order, 2.0))
        yield Case("", "rms_norm", (out, x, self._floats(s.hidden), 1e-6))
        yield Case("", "gate", (out, x, x.flip(0), "silu"))

        turns, gain = 3 * self._floats(s.tokens, s.head // 2), self._floats(s.head)
        angles = torch.stack([turns.cos(), turns.sin()], 1)
        heads = self._noise(s.tokens, s.heads + 2 * s.kv_heads, s.head)
        both = 2 * heads.nbytes + angles.nbytes
        yield Case("", "rope", (heads, angles, batch.positions), traffic=both)
        keys, values = self._caches(2, 1, s.tokens, s.kv_heads, s.head)
        yield Case("", "store", (keys, self._noise(s.tokens, s.kv_heads, s.head), batch))
        arguments = heads, keys, values, batch, QKNorms(gain, gain, 1e-6), RopeArgs(angles)
        yield Case("", "enter_heads", arguments, written=(1, 2), traffic=both)

    def _attention(self) -> Iterator[Case]:
        s = self._sizes
        for name, sequences, length, count in (
            (f"decode, {s.batch} x {s.context}", s.batch, s.context, 1),
            (f"decode, 1 x {s.batch * s.context}", 1, s.batch * s.context, 1),
            ("prefill", 1, s.prompt, s.prompt),
        ):
            batch, tokens = _batch(sequences, length - count, count), sequences * count
            pairs = tokens * s.heads * (length - (count - 1) / 2)
            out, queries = (
                self._empty(tokens, s.heads, s.head),
                self._noise(tokens, s.heads, s.head),
            )
            caches = self._caches(2, sequences, length, s.kv_heads, s.head)
            arguments = out, queries, *caches, batch, s.head**-0.5, AttentionMask()
            yield Case(name, "attend", arguments, flops=4 * pairs * s.head)

            shape, extra = (tokens, s.heads, s.latent), s.latent // 8
            inputs = self._empty(*shape), self._noise(*shape), self._noise(tokens, s.heads, extra)
            (latents,) = self._caches(1, sequences, length, 1, s.latent + extra)
            arguments = *inputs, latents, batch, s.latent**-0.5
            yield Case(name, "attend_latent", arguments, flops=2 * pairs * (2 * s.latent + extra))

    def _recurrent(self) -> Iterator[Case]:
        s = self._sizes
        for name, sequences, count in (("decode", s.batch, 1), ("prefill", 1, s.prompt)):
            batch, shape = _batch(sequences, 5, count), (sequences * count, s.heads, s.head)
            out, (q, k, v) = self._empty(*shape), self._noise(3, *shape)
            (tail,) = self._caches(1, sequences, 1, s.heads, 3 * s.head, rows=1)
            arguments = out, v, self._floats(4, *shape[1:]), None, tail, batch
            yield Case(
                name, "convolve", arguments, (0, 4), traffic=2 * (v.nbytes + tail.data.nbytes)
            )

            state = replace(tail, data=self._floats(sequences, s.heads, 1, s.head**2))
            decay = DecayArgs(self._floats(s.heads).sigmoid() / 8, self._floats(s.heads, 1))
            forget, write = self._floats(2, *shape[:2])
            for op, last in (("gated_delta", write), ("selective_scan", self._floats(s.heads))):
                arguments = out, q, k, v, forget[..., None], last, decay, state, batch
                yield Case(
                    name, op, arguments, (0, 7), traffic=4 * v.nbytes + 2 * state.data.nbytes
                )

    def _experts(self) -> Iterator[Case]:
        s, chosen = self._sizes, self._sizes.experts // 8 + 1
        n, k = s.hidden // 4, s.hidden
        stack = Matrix(list(self._noise(s.experts, n, k) * k**-0.5))
        for name, tokens in (("decode", s.batch), ("prefill", s.prompt)):
            choices = (torch.arange(tokens * chosen).view(tokens, chosen) % s.experts).int()
            arguments = (
                self._empty(tokens, chosen, n),
                self._noise(tokens, chosen, k),
                stack,
                choices,
            )
            yield Case(name, "matmul_stack", arguments, flops=2 * tokens * chosen * n * k)
        shares, choices = self._floats(s.tokens, chosen), torch.zeros(s.tokens, chosen).int()
        logits = self._floats(s.tokens, s.experts)
        yield Case("", "route", (choices, shares, logits, RoutingArgs("softmax")), (0, 1))
        results = self._noise(s.prompt, chosen, k)
        yield Case("", "mix", (self._floats(s.prompt, 1, k), results, shares[: s.prompt, None]))
        read, carry, logits = (self._floats(s.tokens, *shape) for shape in ([4], [4, 5], [24]))
        balance = HyperConnectionArgs(self._floats(24), self._floats(24), 3, 1e-6)
        yield Case("", "weigh_streams", (read, carry, logits, balance), (0, 1))

    def _index(self) -> Iterator[Case]:
        s, size = self._sizes, 4
        (pooled,) = self._caches(1, 1, s.tokens // size, 1, s.head)
        gain, bias = self._floats(2, s.head)
        pooling = PoolingArgs(gain, bias, 1e-6, self._floats(size, s.head))
        members = self._caches(2, 1, s.tokens, 1, s.head)
        yield Case("", "pool_keys", (pooled, *members, pooling, _batch(1, 0, s.tokens)))

        # Small whole numbers, so that no rounding can change the order of two scores.
        (pooled,) = self._caches(1, s.batch, s.context, 1, s.head)
        pooled.data.round_()
        queries, weights = self._noise(s.batch, s.heads, s.head), self._floats(s.batch, s.heads)
        out, batch = torch.zeros(s.batch, s.context // 4), _batch(s.batch, size * s.context - 1, 1)
        arguments = out.int(), queries.round(), weights.round(), pooled, size, batch
        yield Case("decode", "select_pools", arguments)

    def _draws(self) -> Iterator[Case]:
        rows = self._sizes.batch
        logits, out = 3 * self._floats(rows, self._sizes.vocabulary), torch.zeros(rows).int()
        keys = torch.randint(2**31, (rows, 2), generator=self._random).int()
        for name, heat, k, p in (("greedy", 0, 0, 1), ("top_p", 1, 0, 0.9), ("top_k", 1, 20, 0.9)):
            settings = heat * torch.ones(rows), torch.full_like(out, k), p * torch.ones(rows)
            yield Case(name, "draw", (out, logits, SamplingMetadata(*settings, keys)))

    def _transfer(self) -> Iterator[Case]:
        s, layers = self._sizes, 4
        data = self._noise(s.tokens // _PAGE_ROWS, layers, s.kv_heads, _PAGE_ROWS, s.head)
        index, size = torch.arange(s.tokens).int(), data.nbytes // layers
        places = torch.stack([index.flip(0) // _PAGE_ROWS, index % _PAGE_ROWS, index], 1)
        stride = size + 4 * s.kv_heads * s.tokens
        offsets = [[layer * stride, layer * stride + size, layer] for layer in range(layers)]
        rows = StagedRows(data, places, torch.tensor(offsets))
        staging = torch.zeros(layers * stride, dtype=torch.uint8)
        yield Case("", "gather", (staging, rows))
        TorchOps(self._dtype).gather(staging, rows)
        yield Case("", "scatter", (staging, replace(rows, data=torch.zeros_like(data))), (1,))
        staging[stride] ^= 1
        yield Case("", "verify", (torch.zeros(layers).int(), staging, rows), traffic=len(staging))

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def _noise(self, *shape: int) -> Tensor:
        return self._floats(*shape).to(self._dtype)

    def _empty(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype)

    def _caches(
        self, count: int, seats: int, length: int, heads: int, width: int, rows: int = _PAGE_ROWS
    ) -> list[PagedCache]:
        """Full of noise, in shuffled pages, under one table."""
        pages = seats * -(-length // rows)
        table = torch.randperm(pages, generator=self._random).int().view(seats, -1)
        return [PagedCache(self._noise(pages, heads, rows, width), table) for _ in range(count)]


def _batch(sequences: int, first: int, count: int) -> ForwardBatch:
    seats, starts = torch.arange(sequences).int(), torch.arange(sequences + 1).int() * count
    positions = torch.arange(first, first + count).int().repeat(sequences)
    return ForwardBatch(positions, seats.repeat_interleave(count), starts, seats, count)
