"""A recurrent hybrid against transformers, both on all cores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from ...core.process import count_usable_cores
from ...kernels.c.ops import COps
from ...models.layers.recurrent import DeltaModule
from .harness import EngineHarness, Reference, medians, milliseconds
from .seeded import seeded_hybrid
from .suite import Figure

_PROMPT, _CONTEXT, _SHORT = 512, 128, 400
_ROUNDS = 3


def measure(_: str) -> list[Figure]:
    ops = COps(torch.bfloat16)
    ops.num_threads = count_usable_cores()
    torch.set_num_threads(ops.num_threads)
    with seeded_hybrid() as source:
        stand, reference = EngineHarness(source, ops), Reference(source)
        cache = reference.run(8, _CONTEXT)
        stand.prefill(_PROMPT)
        prefill, their_prefill, step, their_step = medians(
            _ROUNDS,
            lambda: _alone(lambda: stand.prefill(_PROMPT)),
            lambda: milliseconds(lambda: reference.run(1, _PROMPT)),
            lambda: _alone(lambda: stand.step(8, _CONTEXT, 40, prefill=True)),
            lambda: reference.step(8, cache, steps=10),
        )
        short, long = medians(
            _ROUNDS, lambda: _recurrent(stand, _SHORT), lambda: _recurrent(stand, 10 * _SHORT)
        )
        stand.close()
    theirs = f"transformers, float32, {reference.model.num_parameters() / 1e6:.0f}M parameters"
    return [
        Figure(f"prefill of {_PROMPT}", prefill, theirs, their_prefill, at_most=1 / 1.2),
        Figure("step at batch 8", step, theirs, their_step, at_most=1 / 2.5),
        Figure(
            f"recurrent layers, {10 * _SHORT} tokens", long, f"{_SHORT} tokens", short, at_most=12
        ),
    ]


def _alone(job: Callable[[], float]) -> float:
    """As in a worker's process, where torch has one thread and leaves the cores to the kernels."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return job()
    finally:
        torch.set_num_threads(threads)


def _recurrent(stand: EngineHarness, tokens: int) -> float:
    """Milliseconds that a prefill spends in the recurrent mixers, projections included."""
    spent, call = [], DeltaModule.__call__

    def timed(*arguments: Any) -> None:
        spent.append(milliseconds(lambda: call(*arguments)))

    with mock.patch.object(DeltaModule, "__call__", timed):
        _alone(lambda: stand.prefill(tokens))
    return sum(spent)
