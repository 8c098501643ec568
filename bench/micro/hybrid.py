"""Times a recurrent hybrid against transformers, both on all cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ...core.process import count_usable_cores
from ...kernels.c.ops import COps
from ...models.layers.recurrent import DeltaModule
from ..harness import EngineHarness, TransformersHarness, interleaved_medians, time_ms
from .seeded import seeded_hybrid
from .suite import Figure

_PROMPT_TOKENS = 512
_CONTEXT = 128
_SHORT_TOKENS = 400
_ROUNDS = 3


def measure(_: str) -> list[Figure]:
    ops = COps(torch.bfloat16)
    ops.num_threads = count_usable_cores()
    torch.set_num_threads(ops.num_threads)
    with seeded_hybrid() as source:
        engine = EngineHarness(source, ops)
        reference = TransformersHarness(source)
        cache = reference.run(8, _CONTEXT)
        engine.time_prefill(_PROMPT_TOKENS)
        prefill_ms, reference_prefill_ms, step_ms, reference_step_ms = interleaved_medians(
            _ROUNDS,
            lambda: _with_one_torch_thread(lambda: engine.time_prefill(_PROMPT_TOKENS)),
            lambda: time_ms(lambda: reference.run(1, _PROMPT_TOKENS)),
            lambda: _with_one_torch_thread(
                lambda: engine.time_step(8, _CONTEXT, num_steps=40, prefill=True)
            ),
            lambda: reference.time_step(8, cache, num_steps=10),
        )
        short_ms, long_ms = interleaved_medians(
            _ROUNDS,
            lambda: _time_recurrent_layers(engine, _SHORT_TOKENS),
            lambda: _time_recurrent_layers(engine, 10 * _SHORT_TOKENS),
        )
        engine.close()
    baseline = f"transformers, float32, {reference.model.num_parameters() / 1e6:.0f}M parameters"
    return [
        Figure(
            f"prefill of {_PROMPT_TOKENS}",
            prefill_ms,
            baseline,
            reference_prefill_ms,
            at_most=1 / 1.2,
        ),
        Figure("step at batch 8", step_ms, baseline, reference_step_ms, at_most=1 / 2.5),
        Figure(
            f"recurrent layers, {10 * _SHORT_TOKENS} tokens",
            long_ms,
            f"{_SHORT_TOKENS} tokens",
            short_ms,
            at_most=12,
        ),
    ]


def _with_one_torch_thread(job: Callable[[], float]) -> float:
    """Run a job as a worker does, where torch has one thread and the kernels have the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return job()
    finally:
        torch.set_num_threads(threads)


def _time_recurrent_layers(engine: EngineHarness, num_tokens: int) -> float:
    """Return the milliseconds that a prefill spends in recurrent mixers, projections included."""
    times_ms = []
    original_call = DeltaModule.__call__

    def timed(*arguments: Any) -> None:
        times_ms.append(time_ms(lambda: original_call(*arguments)))

    with mock.patch.object(DeltaModule, "__call__", timed):
        _with_one_torch_thread(lambda: engine.time_prefill(num_tokens))
    return sum(times_ms)
