"""A decode step at context 512, with the whole process confined to one core."""

from __future__ import annotations

import os
import statistics

import torch

from ...kernels.c.ops import COps
from ...kernels.device import allocate_bytes
from ...kernels.reference import TorchOps
from ...models.loading.source import open_model
from .harness import EngineHarness, Reference, medians, milliseconds
from .suite import Figure

_CONTEXT = 512
_ROUNDS = 5


def measure(model: str) -> list[Figure]:
    from transformers import DynamicCache

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    source = open_model(model)
    ops = COps(getattr(torch, source.dtype))
    stand, reference = EngineHarness(source, ops), Reference(source)
    fallback = EngineHarness(open_model(model, "float32"), TorchOps(torch.float32))
    (group,) = stand.worker.config.groups
    key = group.spec.tensors[0]
    kv = torch.randn(len(group.layers), 2, key.num_heads, _CONTEXT, key.width).to(ops.dtype)

    # What a step cannot avoid reading: every weight, and the cache.
    weights = reference.model.num_parameters() * ops.dtype.itemsize
    memory = allocate_bytes(weights + kv.nbytes).fill_(1)

    def floor() -> float:
        return statistics.median(milliseconds(lambda: ops.read_memory(memory)) for _ in range(15))

    def by_transformers() -> float:
        cache = DynamicCache()
        for layer, halves in enumerate(kv.float()):
            keys, values = (half.repeat(8, 1, 1, 1) for half in halves)
            cache.update(keys, values, layer)
        return reference.step(8, cache, steps=5)

    one, least, eight, theirs, plain = medians(
        _ROUNDS,
        lambda: stand.step(1, _CONTEXT, 40),
        floor,
        lambda: stand.step(8, _CONTEXT, 30),
        by_transformers,
        lambda: fallback.step(8, _CONTEXT, 12),
    )
    stand.close()
    fallback.close()
    return [
        Figure("step at batch 1", one, f"reading its {len(memory) >> 20} MiB", least, at_most=1.3),
        Figure("step at batch 8", eight, "eager torch kernels, float32", plain, at_most=1 / 4),
        Figure("the same", eight, "transformers, float32", theirs, at_most=1 / 4),
    ]
