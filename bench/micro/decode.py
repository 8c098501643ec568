"""Times a decode step at context 512, with the whole process confined to one core."""

from __future__ import annotations

import os
import statistics

import torch

from ...kernels.c.ops import COps
from ...kernels.device import allocate_bytes
from ...kernels.reference import TorchOps
from ...models.loading.source import open_model
from ..harness import EngineHarness, TransformersHarness, interleaved_medians, time_ms
from .suite import Figure

_CONTEXT = 512
_ROUNDS = 5


def measure(model: str) -> list[Figure]:
    from transformers import DynamicCache

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    source = open_model(model)
    ops = COps(getattr(torch, source.dtype))
    engine = EngineHarness(source, ops)
    reference = TransformersHarness(source)
    torch_engine = EngineHarness(open_model(model, "float32"), TorchOps(torch.float32))
    (group,) = engine.worker.config.groups
    key = group.spec.tensors[0]
    kv = torch.randn(len(group.layers), 2, key.num_heads, _CONTEXT, key.width).to(ops.dtype)

    # A step must read at least this much memory: every weight, and the cache.
    weight_bytes = reference.model.num_parameters() * ops.dtype.itemsize
    memory = allocate_bytes(weight_bytes + kv.nbytes).fill_(1)

    def time_read() -> float:
        return statistics.median(time_ms(lambda: ops.read_memory(memory)) for _ in range(15))

    def time_transformers() -> float:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(kv.float()):
            cache.update(keys.repeat(8, 1, 1, 1), values.repeat(8, 1, 1, 1), layer)
        return reference.time_step(batch_size=8, cache=cache, num_steps=5)

    batch1_ms, read_ms, batch8_ms, transformers_ms, torch_ms = interleaved_medians(
        _ROUNDS,
        lambda: engine.time_step(batch_size=1, context=_CONTEXT, num_steps=40),
        time_read,
        lambda: engine.time_step(batch_size=8, context=_CONTEXT, num_steps=30),
        time_transformers,
        lambda: torch_engine.time_step(batch_size=8, context=_CONTEXT, num_steps=12),
    )
    engine.close()
    torch_engine.close()
    reading = f"reading its {len(memory) >> 20} MiB"
    return [
        Figure("step at batch 1", batch1_ms, reading, read_ms, at_most=1.3),
        Figure(
            "step at batch 8", batch8_ms, "eager torch kernels, float32", torch_ms, at_most=1 / 4
        ),
        Figure("the same", batch8_ms, "transformers, float32", transformers_ms, at_most=1 / 4),
    ]
