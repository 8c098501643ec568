"""What unequal layouts cost: in copying, in planning, and in each rank's weights."""

from __future__ import annotations

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from ...cache.groups import build_groups
from ...cache.pool import PagePool
from ...cache.request_blocks import RequestBlocks
from ...cache.spec import KVCacheSpec, TensorSpec
from ...cache.storage import KVStorage
from ...core.parallel import ParallelConfig
from ...core.settings import TransferSettings
from ...kernels.c.ops import COps
from ...kernels.mesh import join_mesh
from ...models.decoder import Decoder
from ...models.loading.source import ModelSource
from ...models.spec.blocks import StateShape
from ...transfer.span.export_plan import ExportPlan
from ...transfer.span.import_plan import plan_import
from ...transfer.span.routes import get_routes
from ...transfer.span.span import Span
from ...transfer.staging.allocator import StagingAllocator
from .harness import medians, milliseconds
from .kv_transfer import LAYERS, transfer_harness
from .seeded import seeded_hybrid
from .suite import Figure

_PLAN_BUDGET = 2.0  # milliseconds a rank


def measure(_: str) -> list[Figure]:
    return [*_copying(), *_planning(), _weights()]


def _copying() -> list[Figure]:
    tp, pp = ParallelConfig(LAYERS, tp=2), ParallelConfig(LAYERS, pp=2)
    with transfer_harness(tp, tp, 16) as equal, transfer_harness(tp, pp, 32) as unequal:
        same, different = medians(31, equal.cpu_time, unequal.cpu_time)
    return [Figure("CPU for 64 MiB, TP 2 to PP 2", different, "TP 2 to TP 2", same, at_most=1.25)]


def _planning() -> list[Figure]:
    """Kimi-K3's geometry and 128k tokens, from TP 8 PP 2 to TP 8 DCP 8, at block 1,536."""
    kda = StateShape(96, 96, 128, 128, 4).cache_spec("kda", "bfloat16")
    latent = KVCacheSpec("latent", (TensorSpec("latent", 1, ("dim",), (576,), "bfloat16"),))
    caches = tuple((latent if n % 4 == 0 or n == 93 else kda,) for n in range(1, 94))
    sender, receiver = ParallelConfig(93, tp=8, pp=2), ParallelConfig(93, tp=8, dcp=8)
    tokens, groups = list(range(128 << 10)), build_groups(caches, 1536, receiver)
    staging_allocator, req_blocks = (
        StagingAllocator(TransferSettings().staging_size),
        RequestBlocks(PagePool(groups, 8 << 30)),
    )
    req_blocks.allocate(len(tokens), len(tokens) + 1)
    sent = Span(build_groups(caches, 1536, sender), "benchmark", "tokens", len(tokens))
    manifest = ExportPlan(sent, receiver, staging_allocator.chunk_bytes).manifest

    def plan() -> float:
        def check_and_plan() -> None:
            span = Span(groups, "benchmark", "tokens", len(tokens))
            plan_import(manifest, sender.world_size, span, req_blocks, staging_allocator.quota)

        return milliseconds(check_and_plan) / receiver.world_size

    def first_plan() -> float:
        get_routes.cache_clear()
        return plan()

    first, later = medians(21, first_plan, plan)
    return [
        Figure("planning 128k tokens, per rank", later, "budget", _PLAN_BUDGET, at_most=1),
        Figure("the first time for two layouts", first, "budget", _PLAN_BUDGET),
    ]


def _weights() -> Figure:
    with seeded_hybrid() as source:
        memory = []
        for tp in (1, 2):
            with ProcessPoolExecutor(tp, multiprocessing.get_context("spawn")) as pool:
                jobs = [pool.submit(_load, source, tp, rank) for rank in range(tp)]
                memory.append(max(job.result() for job in jobs))
    return Figure("a rank's weights at TP 2", memory[1], "TP 1", memory[0], "MiB", at_most=0.6)


def _load(source: ModelSource, tp: int, rank: int) -> float:
    """By how many MiB loading its share makes a rank's process grow."""
    ops, layout = COps(torch.bfloat16), ParallelConfig(len(source.caches), tp)
    groups = build_groups(source.caches, 16, layout)
    storage = KVStorage(groups, max(group.page_bytes for group in groups), 1, 16, ops, rank)
    store = torch.distributed.FileStore(str(Path(source.folder, "meeting")))
    mesh = join_mesh(storage.rank_info, store, ops.device) if tp > 1 else None
    before = psutil.Process().memory_info().rss
    model = Decoder(source, ops, storage, 1, 16, mesh)
    grown = psutil.Process().memory_info().rss - before
    del model
    return grown / 2**20
