"""Measures a decode step and its memory at ten times the batch, and at ten times the context."""

from __future__ import annotations

import torch

from ...core.process import count_usable_cores
from ...kernels.c.ops import COps
from ...models.loading.source import open_model
from ..harness import EngineHarness
from .suite import Figure

_BATCH = 8
_CONTEXT = 512
_STEPS = 20


def measure(model: str) -> list[Figure]:
    torch.set_num_threads(1)
    source = open_model(model)
    ops = COps(getattr(torch, source.dtype))
    ops.num_threads = count_usable_cores()
    engine = EngineHarness(source, ops, max_model_len=12 * _CONTEXT, decode={"cache_size": "2GiB"})
    (group,) = engine.worker.config.groups
    pool = engine.worker.pool

    def run(batch_size: int, context: int) -> tuple[float, float]:
        """Return the milliseconds per step, and the peak MiB of cache in use."""
        pages_in_use = []
        step_ms = engine.time_step(
            batch_size, context, _STEPS, on_token=lambda: pages_in_use.append(pool.num_in_use[0])
        )
        return step_ms, max(pages_in_use) * group.page_bytes / 2**20

    base_ms, base_mib = run(_BATCH, _CONTEXT)
    baseline = f"{_BATCH} at {_CONTEXT}"
    figures = []
    for batch_size, context in ((10 * _BATCH, _CONTEXT), (_BATCH, 10 * _CONTEXT)):
        step_ms, cache_mib = run(batch_size, context)
        what = f"step, {batch_size} streams at context {context:,}"
        figures.append(Figure(what, step_ms, baseline, base_ms, at_most=10))
        figures.append(Figure("its cache", cache_mib, baseline, base_mib, unit="MiB", at_most=10.5))
    engine.close()
    return figures
