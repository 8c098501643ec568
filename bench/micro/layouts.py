"""Measures copying and planning between unequal layouts, and a rank's weights under TP."""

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
from ...core.defaults import MIN_STAGING_SIZE
from ...core.parallel import ParallelConfig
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
from ..harness import interleaved_medians, time_ms
from .kv_transfer import LAYERS, transfer_harness
from .seeded import seeded_hybrid
from .suite import Figure

_PLAN_BUDGET_MS = 2.0  # per rank


def measure(_: str) -> list[Figure]:
    return [*_measure_copying(), *_measure_planning(), _measure_weights()]


def _measure_copying() -> list[Figure]:
    tp = ParallelConfig(LAYERS, tp=2)
    pp = ParallelConfig(LAYERS, pp=2)
    with (
        transfer_harness(tp, tp, block_size=16) as equal,
        transfer_harness(tp, pp, block_size=32) as unequal,
    ):
        equal_ms, unequal_ms = interleaved_medians(31, equal.cpu_time, unequal.cpu_time)
    return [
        Figure("CPU for 64 MiB, TP 2 to PP 2", unequal_ms, "TP 2 to TP 2", equal_ms, at_most=1.25)
    ]


def _measure_planning() -> list[Figure]:
    """Plan 128k tokens of Kimi-K3's cache, from TP 8 PP 2 to TP 8 DCP 8, at block size 1,536."""
    shape = StateShape(num_key_heads=96, num_heads=96, key_size=128, value_size=128, conv_size=4)
    kda = shape.cache_spec("kda", "bfloat16")
    latent_tensor = TensorSpec("latent", num_heads=1, axes=("dim",), shape=(576,), dtype="bfloat16")
    latent = KVCacheSpec("latent", (latent_tensor,))
    caches = tuple((latent if layer % 4 == 0 or layer == 93 else kda,) for layer in range(1, 94))
    sender = ParallelConfig(93, tp=8, pp=2)
    receiver = ParallelConfig(93, tp=8, dcp=8)
    num_tokens = 128 << 10
    groups = build_groups(caches, 1536, receiver)
    staging_allocator = StagingAllocator(MIN_STAGING_SIZE)
    req_blocks = RequestBlocks(PagePool(groups, 8 << 30))
    req_blocks.allocate(num_tokens, num_tokens + 1)
    sent = Span(build_groups(caches, 1536, sender), "benchmark", "tokens", num_tokens)
    manifest = ExportPlan(sent, receiver, staging_allocator.chunk_bytes).manifest

    def time_plan() -> float:
        def check_and_plan() -> None:
            span = Span(groups, "benchmark", "tokens", num_tokens)
            plan_import(manifest, sender.world_size, span, req_blocks, staging_allocator.quota)

        return time_ms(check_and_plan) / receiver.world_size

    def time_first_plan() -> float:
        get_routes.cache_clear()
        return time_plan()

    first_ms, later_ms = interleaved_medians(21, time_first_plan, time_plan)
    return [
        Figure("planning 128k tokens, per rank", later_ms, "budget", _PLAN_BUDGET_MS, at_most=1),
        Figure("the first time for two layouts", first_ms, "budget", _PLAN_BUDGET_MS),
    ]


def _measure_weights() -> Figure:
    with seeded_hybrid() as source:
        rank_mib = []
        for tp in (1, 2):
            with ProcessPoolExecutor(tp, multiprocessing.get_context("spawn")) as pool:
                jobs = [pool.submit(_measure_load, source, tp, rank) for rank in range(tp)]
                rank_mib.append(max(job.result() for job in jobs))
    return Figure(
        "a rank's weights at TP 2", rank_mib[1], "TP 1", rank_mib[0], unit="MiB", at_most=0.6
    )


def _measure_load(source: ModelSource, tp: int, rank: int) -> float:
    """Return the MiB by which a rank's process grows when it loads its weights."""
    ops = COps(torch.bfloat16)
    parallel = ParallelConfig(len(source.caches), tp)
    groups = build_groups(source.caches, 16, parallel)
    size = max(group.page_bytes for group in groups)
    storage = KVStorage(groups, size, max_running=1, max_length=16, ops=ops, rank=rank)
    store = torch.distributed.FileStore(str(Path(source.folder, "rendezvous")))
    mesh = join_mesh(storage.rank_info, store, ops.device) if tp > 1 else None
    before = psutil.Process().memory_info().rss
    model = Decoder(source, ops, storage, max_batch_tokens=1, max_model_len=16, mesh=mesh)
    grown = psutil.Process().memory_info().rss - before
    del model
    return grown / 2**20
