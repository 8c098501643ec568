"""Attention and MLA in steps that are not captured, whose long chunks go to cuDNN.

Our own kernels go first, and compute the step's other sequences.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ..interface import AttentionMask, ForwardBatch, LatentMaps, Ops, PagedCache
from ..triton.device import TritonDevice, ceil_div
from ..triton.ops import TritonOps
from ..triton.weights import WeightParts
from .cudnn import PromptChunk, attend_chunk, gather_rows, list_chunks, skip_chunks
from .trials import Problem, Trial, TrialInputs, name_dtype

_SCORE_DEVIATION = 2.0  # in a trial, so that a few keys dominate and a misplaced one shows


@dataclass(frozen=True)
class PromptAttention:
    """The arguments of `Ops.attend`, for a layer that sees all earlier tokens."""

    out: Tensor
    queries: Tensor
    keys: PagedCache
    values: PagedCache
    batch: ForwardBatch
    scale: float
    sinks: Tensor | None
    granule: int

    @property
    def shape(self) -> str | None:
        if not _suits_cudnn(self.queries, self.keys, self.batch):
            return None
        _, num_kv_heads, _, key_dim = self.keys.data.shape
        heads = f"{self.queries.shape[1]}/{num_kv_heads} x {key_dim}/{self.out.shape[2]}"
        sinks = "" if self.sinks is None else " with sinks"
        return f"attention {heads}{sinks}, {_describe_dtypes(self.queries, self.keys)}"

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        def make_problems() -> list[Problem]:
            steps = _list_trial_steps(timed_len=8 * self.granule, granule=self.granule)
            return [self._make_problem(ops, lengths) for lengths in steps]

        if self.shape:
            yield Trial(self.shape, ("cudnn_attention",), make_problems, is_captured=False)

    def run(self, ops: TritonOps, device: TritonDevice) -> None:
        assert self.batch.host
        chunks = list_chunks(self.batch.host)
        # In a shorter chunk, the padding to whole granules would cost more than cuDNN saves.
        long_chunks = [chunk for chunk in chunks if chunk.query_len >= 2 * self.granule]
        if len(long_chunks) < len(chunks):
            TritonOps.attend(
                ops,
                self.out,
                self.queries,
                keys=self.keys,
                values=self.values,
                batch=skip_chunks(device, self.batch, long_chunks),
                scale=self.scale,
                mask=AttentionMask(),
                sinks=self.sinks,
            )
        for chunk in long_chunks:
            attend_chunk(
                device,
                self.out,
                self.queries,
                chunk,
                load_rows=functools.partial(self._load_rows, device, chunk),
                scale=self.scale,
                sinks=self.sinks,
                granule=self.granule,
            )

    def _load_rows(
        self, device: TritonDevice, chunk: PromptChunk, rows: range
    ) -> tuple[Tensor, Tensor]:
        keys = gather_rows(device, self.keys, chunk, rows, self.queries.dtype)
        return keys, gather_rows(device, self.values, chunk, rows, self.queries.dtype)

    def _make_problem(self, ops: Ops, lengths: Sequence[tuple[int, int]]) -> Problem:
        inputs = TrialInputs(ops)
        batch = inputs.batch(lengths)
        num_tokens = len(batch.positions)
        table = _make_block_table(inputs, self.keys, lengths)
        out = inputs.like(self.out, num_tokens)
        queries = inputs.like(self.queries, num_tokens)
        run = functools.partial(
            ops.attend,
            out,
            queries,
            keys=inputs.cache(self.keys, table),
            values=inputs.cache(self.values, table),
            batch=batch,
            scale=_SCORE_DEVIATION * queries.shape[2] ** -0.5,
            mask=AttentionMask(),
            sinks=self.sinks,
        )
        return Problem(run, [out], batch)


@dataclass(frozen=True)
class ExpandedAttention:
    """The arguments of `Ops.attend_mla`, for a layer that is not sparse.

    A long chunk expands the latents to each head's keys and values. For DeepSeek's sizes, a query
    and a key then cost 320 products and not 1,088.
    """

    out: Tensor
    queries: Tensor
    maps: LatentMaps
    latents: PagedCache
    batch: ForwardBatch
    scale: float
    granule: int

    @property
    def shape(self) -> str | None:
        if not _suits_cudnn(self.queries, self.latents, self.batch) or self._key_maps is None:
            return None
        heads = f"{self.queries.shape[1]} x {self.queries.shape[2]}/{self.out.shape[2]}"
        dtypes = _describe_dtypes(self.queries, self.latents)
        return f"MLA {heads}, latent {self.latents.data.shape[3]}, {dtypes}"

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        def make_problems() -> list[Problem]:
            steps = _list_trial_steps(timed_len=4 * self.granule, granule=self.granule)
            return [self._make_problem(ops, lengths) for lengths in steps]

        if self.shape:
            yield Trial(self.shape, ("cudnn_mla",), make_problems, is_captured=False)

    def run(self, ops: TritonOps, device: TritonDevice) -> None:
        assert self.batch.host
        chunks = list_chunks(self.batch.host)
        long_chunks = list(filter(self._is_long, chunks))
        short_chunks = [chunk for chunk in chunks if not self._is_long(chunk)]
        if short_chunks:
            tokens = slice(short_chunks[0].tokens.start, short_chunks[-1].tokens.stop)
            self._attend_absorbed(ops, skip_chunks(device, self.batch, long_chunks), tokens)
        for chunk in long_chunks:
            attend_chunk(
                device,
                self.out,
                self.queries,
                chunk,
                load_rows=functools.partial(self._expand_rows, ops, device, chunk),
                scale=self.scale,
                sinks=None,
                granule=self.granule,
            )

    @property
    def _key_maps(self) -> Tensor | None:
        """The matrices [H, L, D] that turn a latent into keys, unless they are quantised."""
        (part, *other_parts), *other_runs = cast(tuple[WeightParts, ...], self.maps.to_latent)
        is_plain = part.format == "plain" and part.bias is None
        return part.codes if is_plain and not other_parts and not other_runs else None

    def _is_long(self, chunk: PromptChunk) -> bool:
        """Return whether a chunk has enough queries to repay the expansion, and enough work."""
        return (
            4 * chunk.query_len >= self.granule and chunk.query_len * chunk.end >= self.granule**2
        )

    def _attend_absorbed(self, ops: Ops, batch: ForwardBatch, tokens: slice) -> None:
        """Run the default `attend_mla`, but map only some tokens into and out of latent space."""
        maps = self.maps
        nope, rope = maps.split_queries(self.queries, self.latents)
        ops.grouped_matmul(maps.queries[tokens], nope[tokens], maps.to_latent, topk_ids=None)
        ops.attend_latent(maps.results, maps.queries, rope, self.latents, batch, self.scale)
        ops.grouped_matmul(self.out[tokens], maps.results[tokens], maps.from_latent, topk_ids=None)

    def _expand_rows(
        self, ops: Ops, device: TritonDevice, chunk: PromptChunk, rows: range
    ) -> tuple[Tensor, Tensor]:
        key_maps = self._key_maps
        assert key_maps is not None
        num_heads, latent_dim, nope_dim = key_maps.shape
        cached = gather_rows(device, self.latents, chunk, rows, self.queries.dtype)
        latents, rope_keys = cached.expand(-1, num_heads, -1).tensor_split([latent_dim], -1)
        keys = cached.new_empty(num_heads, len(rows), self.queries.shape[2])
        values = cached.new_empty(len(rows), num_heads, self.out.shape[2])

        def expand_keys() -> None:
            torch.bmm(latents.transpose(0, 1), key_maps, out=keys[..., :nope_dim])
            keys[..., nope_dim:] = rope_keys.transpose(0, 1)

        device.call("cudnn_mla_keys", expand_keys, launches=2)
        ops.grouped_matmul(values, latents, self.maps.from_latent, topk_ids=None)
        return keys.transpose(0, 1), values

    def _make_problem(self, ops: Ops, lengths: Sequence[tuple[int, int]]) -> Problem:
        inputs = TrialInputs(ops)
        batch = inputs.batch(lengths)
        num_tokens = len(batch.positions)
        latents = inputs.cache(self.latents, _make_block_table(inputs, self.latents, lengths))
        out = inputs.like(self.out, num_tokens)
        queries = inputs.like(self.queries, num_tokens)
        assert self._key_maps is not None
        key_deviations = self._key_maps.float().square().sum(1).mean(1, keepdim=True).sqrt()
        self.maps.split_queries(queries, latents)[0].div_(key_deviations.clamp(min=0.01))
        maps = dataclasses.replace(
            self.maps,
            queries=self.maps.queries.new_zeros(num_tokens, *self.maps.queries.shape[1:]),
            results=self.maps.results.new_zeros(num_tokens, *self.maps.results.shape[1:]),
        )
        scale = _SCORE_DEVIATION * queries.shape[2] ** -0.5
        run = functools.partial(ops.attend_mla, out, queries, maps, latents, batch, scale)
        return Problem(run, [out], batch)


def _suits_cudnn(queries: Tensor, cache: PagedCache, batch: ForwardBatch) -> bool:
    is_causal = batch.visible_ends is None
    is_captured = batch.host is None
    return is_causal and not is_captured and queries.element_size() == 2 and cache.dcp_size == 1


def _describe_dtypes(queries: Tensor, cache: PagedCache) -> str:
    return f"{name_dtype(queries.dtype)}, cache in {name_dtype(cache.data.dtype)}"


def _list_trial_steps(timed_len: int, granule: int) -> list[list[tuple[int, int]]]:
    """Return a whole prompt, and a mixed step whose long chunk needs every kind of call."""
    return [[(0, timed_len)], [(5, 1), (11 * granule + 3, 2 * granule + 2), (0, 2)]]


def _make_block_table(
    inputs: TrialInputs, cache: PagedCache, lengths: Sequence[tuple[int, int]]
) -> Tensor:
    longest = max(map(sum, lengths))
    return inputs.block_table(len(lengths), ceil_div(longest, cache.data.shape[2]))
