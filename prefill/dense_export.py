"""Computes a prompt's dense span on a worker, for a client that is to decode elsewhere."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..cache.keys import TokenChain
from ..core.dtypes import FP8
from ..core.errors import RequestError
from ..core.options import MAX_SALT_LENGTH, check_token_ids
from ..core.parallel import STRIPE, RankInfo
from ..core.prompt import Prompt
from ..engine.imports.peers import Peers
from ..proto import producer_pb2 as pb
from ..transfer.dense.cache import DenseCache
from ..transfer.protocol import Pull
from ..transfer.span.dense import DensePlan, RankTile
from ..transfer.span.span import Span, cache_dtypes
from ..transfer.staging.commands import GatherTiles
from .exporter import CachedExport, PrefillExport

_MAX_SPANS = 2  # Each lies whole in host memory until its client has read it.


class DenseExporter:
    """A worker as a DenseProvider."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._room = asyncio.Semaphore(_MAX_SPANS)

    @contextlib.asynccontextmanager
    async def compute(self, prompt: pb.SpanRequest) -> AsyncIterator[DenseCache]:
        config = self._peers.worker.config
        tokens = list(prompt.token_ids)
        if not 0 < len(tokens) < config.max_model_len:
            problem = f"has {len(tokens)} tokens, expected 1 to {config.max_model_len - 1}"
            raise RequestError("token_ids", problem)
        check_token_ids("token_ids", tokens, config.source.spec.vocab_size)
        if len(prompt.cache_salt) > MAX_SALT_LENGTH:
            raise RequestError("cache_salt", f"must have at most {MAX_SALT_LENGTH} characters")
        async with self._room:
            yield await compute_dense(self._peers, Prompt(tokens, prompt.cache_salt))

    def load(self) -> pb.Load:
        return pb.Load(running=len(self._peers.worker.scheduler.running))


async def compute_dense(peers: Peers, prompt: Prompt) -> DenseCache:
    """Compute whatever of a prompt is not cached, and return its span on the host.

    A drafter's layers are left out, and an fp8 cache is given in the model's dtype.
    """
    worker = peers.worker
    config = worker.config
    chain = TokenChain(config.identity, prompt)
    span = worker.describe_span(chain, len(chain))
    dtypes = tuple(
        tuple(config.source.dtype if dtype == FP8 else dtype for dtype in group_dtypes)
        for group_dtypes in cache_dtypes(span.groups)
    )
    chunk_bytes = worker.staging_allocator.chunk_bytes
    plan = DensePlan(span.entries(dtypes), span, chunk_bytes)
    rank_infos = config.parallel.rank_infos()
    source = CachedExport.of(worker, chain, retention_priority=0.0, counted=True)
    pull = Pull(peers.name, prompt, config.parallel, chunk_bytes)
    source = source or PrefillExport(peers, pull, chain)
    try:
        while not source.is_computed(len(chain)):
            await source.wait_for_progress()
        # Queue every gather at once, so that no preemption can come between two of them.
        commands = [
            [GatherTiles(plan.share(tiles, rank, source.req_blocks).tiles) for rank in rank_infos]
            for tiles in plan.chunks
        ]
        jobs = [worker.execute_transfer(by_rank) for by_rank in commands]
        results = await asyncio.shield(asyncio.gather(*jobs))
        compute_seconds, _, cached_tokens = source.compute_stats()
    finally:
        source.release()

    def assemble() -> DenseCache:
        tensors = {
            (entry.layer, entry.name): torch.empty(entry.shape, dtype=getattr(torch, entry.dtype))
            for entry in span.entries(dtypes)
        }
        for by_rank, data_by_rank in zip(commands, results, strict=True):
            for rank_info, command, data in zip(rank_infos, by_rank, data_by_rank, strict=True):
                _place_tiles(tensors, span, rank_info, command.tiles, data)
        cache = DenseCache()
        for entry in span.entries(dtypes):
            if entry.layer < config.parallel.target.num_layers:
                tensor = tensors[entry.layer, entry.name]
                cache.add(entry.layer, entry.name, entry.axes[2:], tensor, entry.first_row)
        return cache

    cache = await asyncio.to_thread(assemble)
    return replace(cache, compute_seconds=compute_seconds, cached_tokens=cached_tokens)


def _place_tiles(
    tensors: dict[tuple[int, str], Tensor],
    span: Span,
    rank_info: RankInfo,
    rank_tiles: list[RankTile],
    data: bytes,
) -> None:
    """Copy what one rank has gathered into the whole tensors, which are by layer and name."""
    offset = 0
    for rank_tile in rank_tiles:
        tile = rank_tile.tile
        group = span.groups[tile.group]
        spec = group.spec.tensors[tile.tensor]
        heads = rank_info.heads(spec.num_heads)
        positions = np.arange(tile.start, tile.stop)
        is_own = positions // STRIPE % group.dcp_size == rank_info.dcp_rank % group.dcp_size
        rows = positions[is_own] - span.rows[tile.group].start
        for layer in tile.layers:
            whole = tensors[layer, spec.name].flatten(2).view(torch.uint8).numpy()
            shape = (len(heads), len(rows), whole.shape[2])
            size = int(np.prod(shape))
            values = np.frombuffer(data, np.uint8, size, offset).reshape(shape)
            whole[heads.start : heads.stop, rows] = values
            offset += size
