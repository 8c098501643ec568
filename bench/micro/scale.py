"""A decode step and its memory, at ten times the streams and at ten times the context."""

from __future__ import annotations

import torch

from ...core.process import count_usable_cores
from ...kernels.c.ops import COps
from ...models.loading.source import open_model
from .harness import EngineHarness
from .suite import Figure

_BATCH, _CONTEXT, _STEPS = 8, 512, 20


def measure(model: str) -> list[Figure]:
    torch.set_num_threads(1)
    source = open_model(model)
    ops = COps(getattr(torch, source.dtype))
    ops.num_threads = count_usable_cores()
    stand = EngineHarness(source, ops, max_model_len=12 * _CONTEXT, decode={"cache_size": "2GiB"})
    (group,), pool = stand.worker.config.groups, stand.worker.pool

    def run(batch: int, context: int) -> tuple[float, float]:
        held = []
        step = stand.step(batch, context, _STEPS, watch=lambda: held.append(pool.num_in_use[0]))
        return step, max(held) * group.page_bytes / 2**20

    (step, memory), usual = run(_BATCH, _CONTEXT), f"{_BATCH} at {_CONTEXT}"
    figures = []
    for batch, context in ((10 * _BATCH, _CONTEXT), (_BATCH, 10 * _CONTEXT)):
        larger, what = run(batch, context), f"{batch} streams at context {context:,}"
        figures.append(Figure(f"step, {what}", larger[0], usual, step, at_most=10))
        figures.append(Figure("its cache", larger[1], usual, memory, "MiB", at_most=10.5))
    stand.close()
    return figures
