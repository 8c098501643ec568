"""One call of each kernel at a real model's sizes, with its inputs on the host."""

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
class CaseSizes:
    """The cases' sizes: Llama 3.1 8B's, with DeepSeek V3's latents and Qwen3.5's states.

    The data of a memory-bound case should far exceed the GPU's own caches.
    """

    num_tokens: int = 16384  # for ops that treat each token alone
    prompt_len: int = 2048
    batch_size: int = 64
    context_len: int = 2048  # of each sequence in a batch; a lone sequence has the whole batch's
    hidden_size: int = 4096
    matmul_outputs: int = 28672
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    latent_dim: int = 512
    num_experts: int = 64
    vocab_size: int = 128256


class UnpackedWeight(NamedTuple):
    """An argument that each back end packs for itself. Several matrices become a stack."""

    matrices: list[Tensor | Quantised]


@dataclass(frozen=True)
class KernelCase:
    """One call of a method of `Ops`."""

    op: str
    arguments: tuple[Any, ...]
    label: str = ""  # tells the cases of one op apart
    outputs: tuple[int, ...] = (0,)  # the arguments to compare with the reference
    flops: float = 0  # of products on tensor cores
    traffic: int | None = None  # bytes; None if each argument is read or written just once


class KernelCases:
    """All cases, with seeded inputs. Each is built only when iteration reaches it."""

    def __init__(self, sizes: CaseSizes, dtype: torch.dtype) -> None:
        self._sizes = sizes
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)

    def __iter__(self) -> Iterator[KernelCase]:
        yield from self._matmul_cases()
        yield from self._rowwise_cases()
        yield from self._attention_cases()
        yield from self._recurrent_cases()
        yield from self._expert_cases()
        yield from self._indexer_cases()
        yield from self._sampling_cases()
        yield from self._transfer_cases()

    def _matmul_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        n = sizes.matmul_outputs
        k = sizes.hidden_size
        codes, scales = fp8.quantise(self._randn_float32(n, k))
        nibbles = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=self._generator)
        exponents = torch.randint(120, 124, (n, k // 32), generator=self._generator).byte()
        mxfp4 = Quantised("mxfp4", nibbles, exponents, group_size=32)
        plain = self._randn(n, k) * k**-0.5
        for label, matrix, num_tokens in (
            ("1 token", plain, 1),
            (f"{sizes.batch_size} tokens", plain, sizes.batch_size),
            ("prefill", plain, sizes.prompt_len),
            ("1 token, FP8", Quantised("fp8", codes.view(torch.uint8), scales, group_size=k), 1),
            ("1 token, MXFP4", mxfp4, 1),
            ("prefill, MXFP4", mxfp4, sizes.prompt_len),  # which has a tile of its own
        ):
            out = self._zeros(num_tokens, n)
            arguments = (out, self._randn(num_tokens, k), UnpackedWeight([matrix]))
            yield KernelCase("matmul", arguments, label, flops=2 * num_tokens * n * k)

    def _rowwise_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        num_tokens = sizes.num_tokens
        x = self._randn(num_tokens, sizes.hidden_size)
        out = self._zeros(num_tokens, sizes.hidden_size)
        ids = torch.randperm(num_tokens, generator=self._generator).int()
        yield KernelCase("embed", (out, UnpackedWeight([x]), ids, 2.0))
        yield KernelCase("rms_norm", (out, x, self._randn_float32(sizes.hidden_size), 1e-6))
        heads, gates = self._randn(2, num_tokens, sizes.num_heads, sizes.head_dim)
        arguments = (heads, gates, self._randn_float32(sizes.head_dim), 1e-6, "silu")
        yield KernelCase("gated_rms_norm", arguments, traffic=3 * heads.nbytes)
        yield KernelCase("act_and_mul", (out, x, x.flip(0), "silu"))

        batch = _make_batch(num_seqs=1, first_position=0, query_len=num_tokens)
        angles = 3 * self._randn_float32(num_tokens, sizes.head_dim // 2)
        cos_sin = torch.stack([angles.cos(), angles.sin()], 1)
        gain = self._randn_float32(sizes.head_dim)
        qkv = self._randn(num_tokens, sizes.num_heads + 2 * sizes.num_kv_heads, sizes.head_dim)
        traffic = 2 * qkv.nbytes + cos_sin.nbytes
        yield KernelCase("rope", (qkv, cos_sin, batch.positions), traffic=traffic)
        table = self._block_table(num_seqs=1, seq_len=num_tokens)
        keys = self._cache(table, sizes.num_kv_heads, sizes.head_dim)
        values = self._cache(table, sizes.num_kv_heads, sizes.head_dim)
        new_keys = self._randn(num_tokens, sizes.num_kv_heads, sizes.head_dim)
        yield KernelCase("store", (keys, new_keys, batch))
        arguments = (qkv, keys, values, batch, QKNorms(gain, gain, 1e-6), RopeArgs(cos_sin))
        yield KernelCase("qk_norm_rope_store", arguments, outputs=(1, 2), traffic=traffic)

    def _attention_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        long_context = sizes.batch_size * sizes.context_len
        for label, num_seqs, seq_len, query_len in (
            (
                f"decode, {sizes.batch_size} x {sizes.context_len}",
                sizes.batch_size,
                sizes.context_len,
                1,
            ),
            (f"decode, 1 x {long_context}", 1, long_context, 1),
            ("prefill", 1, sizes.prompt_len, sizes.prompt_len),
        ):
            batch = _make_batch(num_seqs, first_position=seq_len - query_len, query_len=query_len)
            num_tokens = num_seqs * query_len
            num_scores = num_tokens * sizes.num_heads * (seq_len - (query_len - 1) / 2)

            out = self._zeros(num_tokens, sizes.num_heads, sizes.head_dim)
            queries = self._randn(num_tokens, sizes.num_heads, sizes.head_dim)
            table = self._block_table(num_seqs, seq_len)
            keys = self._cache(table, sizes.num_kv_heads, sizes.head_dim)
            values = self._cache(table, sizes.num_kv_heads, sizes.head_dim)
            arguments = (out, queries, keys, values, batch, sizes.head_dim**-0.5, AttentionMask())
            yield KernelCase("attend", arguments, label, flops=4 * num_scores * sizes.head_dim)

            rope_dim = sizes.latent_dim // 8
            out = self._zeros(num_tokens, sizes.num_heads, sizes.latent_dim)
            queries = self._randn(num_tokens, sizes.num_heads, sizes.latent_dim)
            rope_queries = self._randn(num_tokens, sizes.num_heads, rope_dim)
            table = self._block_table(num_seqs, seq_len)
            latents = self._cache(table, num_heads=1, width=sizes.latent_dim + rope_dim)
            arguments = (out, queries, rope_queries, latents, batch, sizes.latent_dim**-0.5)
            flops = 2 * num_scores * (2 * sizes.latent_dim + rope_dim)
            yield KernelCase("attend_latent", arguments, label, flops=flops)

    def _recurrent_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        num_heads = sizes.num_heads
        head_dim = sizes.head_dim
        for label, num_seqs, query_len in (
            ("decode", sizes.batch_size, 1),
            ("prefill", 1, sizes.prompt_len),
        ):
            batch = _make_batch(num_seqs, first_position=5, query_len=query_len)
            num_tokens = num_seqs * query_len
            out = self._zeros(num_tokens, num_heads, head_dim)
            q, k, v = self._randn(3, num_tokens, num_heads, head_dim)
            table = self._block_table(num_seqs, seq_len=1)
            conv_state = PagedCache(self._randn(num_seqs, num_heads, 1, 3 * head_dim), table)
            taps = self._randn_float32(4, num_heads, head_dim)
            arguments = (out, v, taps, None, conv_state, batch)
            traffic = 2 * (v.nbytes + conv_state.data.nbytes)
            yield KernelCase("causal_conv1d", arguments, label, outputs=(0, 4), traffic=traffic)

            state = PagedCache(self._randn_float32(num_seqs, num_heads, 1, head_dim**2), table)
            rate = self._randn_float32(num_heads).sigmoid() / 8
            decay = DecayArgs(rate, bias=self._randn_float32(num_heads, 1))
            forget, beta = self._randn_float32(2, num_tokens, num_heads)
            skip = self._randn_float32(num_heads)
            traffic = 4 * v.nbytes + 2 * state.data.nbytes
            for op, beta_or_skip in (("gated_delta", beta), ("selective_scan", skip)):
                arguments = (out, q, k, v, forget[..., None], beta_or_skip, decay, state, batch)
                yield KernelCase(op, arguments, label, outputs=(0, 7), traffic=traffic)

    def _expert_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        top_k = sizes.num_experts // 8 + 1
        n = sizes.hidden_size // 4
        k = sizes.hidden_size
        stack = UnpackedWeight(list(self._randn(sizes.num_experts, n, k) * k**-0.5))
        for label, num_tokens in (
            ("unsorted", min(16, sizes.batch_size)),
            ("decode", sizes.batch_size),
            ("prefill", sizes.prompt_len),
        ):
            pairs = torch.arange(num_tokens * top_k).view(num_tokens, top_k)
            topk_ids = (pairs % sizes.num_experts).int()
            out = self._zeros(num_tokens, top_k, n)
            arguments = (out, self._randn(num_tokens, top_k, k), stack, topk_ids)
            flops = 2 * num_tokens * top_k * n * k
            yield KernelCase("grouped_matmul", arguments, label, flops=flops)

        topk_weights = self._randn_float32(sizes.num_tokens, top_k)
        topk_ids = torch.zeros(sizes.num_tokens, top_k).int()
        logits = self._randn_float32(sizes.num_tokens, sizes.num_experts)
        arguments = (topk_ids, topk_weights, logits, RoutingArgs("softmax"))
        yield KernelCase("route", arguments, outputs=(0, 1))

        expert_outputs = self._randn(sizes.prompt_len, top_k, k)
        out = self._randn_float32(sizes.prompt_len, 1, k)
        weights = topk_weights[: sizes.prompt_len, None]
        yield KernelCase("weighted_sum", (out, expert_outputs, weights))
        normed = self._zeros(sizes.prompt_len, k)
        arguments = (normed, out[:, 0], expert_outputs, weights[:, 0], self._randn_float32(k), 1e-6)
        yield KernelCase("add_rms_norm", arguments, outputs=(0, 1))
        sums = self._randn_float32(sizes.prompt_len, top_k, k)
        query = self._randn_float32(k) * k**-0.5
        yield KernelCase("attend_residuals", (out[:, 0], sums, query, 1e-6))

        read = self._randn_float32(sizes.num_tokens, 4)
        carry = self._randn_float32(sizes.num_tokens, 4, 5)
        logits = self._randn_float32(sizes.num_tokens, 24)
        params = HyperConnectionArgs(
            scale=self._randn_float32(24), bias=self._randn_float32(24), iterations=3, epsilon=1e-6
        )
        yield KernelCase("hyper_connection_weights", (read, carry, logits, params), outputs=(0, 1))

    def _indexer_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        pool_size = 4
        table = self._block_table(num_seqs=1, seq_len=sizes.num_tokens // pool_size)
        pooled = self._cache(table, num_heads=1, width=sizes.head_dim)
        gain, bias = self._randn_float32(2, sizes.head_dim)
        offsets = self._randn_float32(pool_size, sizes.head_dim)
        pooling = PoolingArgs(gain, bias, epsilon=1e-6, offsets=offsets)
        table = self._block_table(num_seqs=1, seq_len=sizes.num_tokens)
        keys = self._cache(table, num_heads=1, width=sizes.head_dim)
        gates = self._cache(table, num_heads=1, width=sizes.head_dim)
        batch = _make_batch(num_seqs=1, first_position=0, query_len=sizes.num_tokens)
        yield KernelCase("pool_keys", (pooled, keys, gates, pooling, batch))

        # The inputs are small whole numbers, so that no rounding can change the order of scores.
        table = self._block_table(sizes.batch_size, sizes.context_len)
        pooled = self._cache(table, num_heads=1, width=sizes.head_dim)
        pooled.data.round_()
        queries = self._randn(sizes.batch_size, sizes.num_heads, sizes.head_dim).round()
        weights = self._randn_float32(sizes.batch_size, sizes.num_heads).round()
        out = torch.zeros(sizes.batch_size, sizes.context_len // 4).int()
        position = pool_size * sizes.context_len - 1
        batch = _make_batch(sizes.batch_size, first_position=position, query_len=1)
        arguments = (out, queries, weights, pooled, pool_size, batch)
        yield KernelCase("select_pools", arguments, "decode")

    def _sampling_cases(self) -> Iterator[KernelCase]:
        num_seqs = self._sizes.batch_size
        logits = 3 * self._randn_float32(num_seqs, self._sizes.vocab_size)
        out = torch.zeros(num_seqs).int()
        noise_keys = torch.randint(2**31, (num_seqs, 2), generator=self._generator).int()
        for label, temperature, top_k, top_p in (
            ("greedy", 0, 0, 1),
            ("top_p", 1, 0, 0.9),
            ("top_k", 1, 20, 0.9),
        ):
            metadata = SamplingMetadata(
                temperature=temperature * torch.ones(num_seqs),
                top_k=torch.full_like(out, top_k),
                top_p=top_p * torch.ones(num_seqs),
                noise_keys=noise_keys,
            )
            yield KernelCase("sample", (out, logits, metadata), label)

    def _transfer_cases(self) -> Iterator[KernelCase]:
        sizes = self._sizes
        num_layers = 4
        num_pages = sizes.num_tokens // _PAGE_ROWS
        data = self._randn(num_pages, num_layers, sizes.num_kv_heads, _PAGE_ROWS, sizes.head_dim)
        index = torch.arange(sizes.num_tokens).int()
        locations = torch.stack([index.flip(0) // _PAGE_ROWS, index % _PAGE_ROWS, index], 1)
        data_bytes = data.nbytes // num_layers
        layer_bytes = data_bytes + 4 * sizes.num_kv_heads * sizes.num_tokens  # with checksums
        layers = [[i * layer_bytes, i * layer_bytes + data_bytes, i] for i in range(num_layers)]
        rows = StagedRows(data, locations, torch.tensor(layers))
        staging = torch.zeros(num_layers * layer_bytes, dtype=torch.uint8)
        yield KernelCase("gather", (staging, rows))

        TorchOps(self._dtype).gather(staging, rows)
        empty_rows = replace(rows, data=torch.zeros_like(data))
        yield KernelCase("scatter", (staging, empty_rows), outputs=(1,))

        staging[layer_bytes] ^= 1  # one damaged row, for `verify` to find
        num_damaged = torch.zeros(num_layers).int()
        yield KernelCase("verify", (num_damaged, staging, rows), traffic=len(staging))

    def _randn_float32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _randn(self, *shape: int) -> Tensor:
        return self._randn_float32(*shape).to(self._dtype)

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self._dtype)

    def _block_table(self, num_seqs: int, seq_len: int) -> Tensor:
        """Return a block table whose pages are shuffled."""
        num_pages = num_seqs * -(-seq_len // _PAGE_ROWS)
        return torch.randperm(num_pages, generator=self._generator).int().view(num_seqs, -1)

    def _cache(self, block_table: Tensor, num_heads: int, width: int) -> PagedCache:
        """Return a cache of random values, with just the pages of `block_table`."""
        data = self._randn(block_table.numel(), num_heads, _PAGE_ROWS, width)
        return PagedCache(data, block_table)


def _make_batch(num_seqs: int, first_position: int, query_len: int) -> ForwardBatch:
    req_slots = torch.arange(num_seqs).int()
    positions = torch.arange(first_position, first_position + query_len).int()
    return ForwardBatch(
        positions=positions.repeat(num_seqs),
        token_req_slots=req_slots.repeat_interleave(query_len),
        query_start_loc=torch.arange(num_seqs + 1).int() * query_len,
        req_slots=req_slots,
        max_query_len=query_len,
    )
