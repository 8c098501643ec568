"""A long prompt through a real deployment: how well its transfer hides, and then its replay."""

from __future__ import annotations

import random
import statistics
import time

from ...router.client import Client
from .served import served
from .suite import Figure

_PROMPT, _ROUNDS = 4096, 3


def measure(model: str) -> list[Figure]:
    with served(model, disaggregate="always") as (client, _):
        return measure_on(client)


def measure_on(client: Client) -> list[Figure]:
    def ask(prompt: list[int]) -> tuple[float, float, float]:
        began = time.perf_counter()
        *_, last = client.generate(prompt, max_tokens=1, temperature=0)
        return time.perf_counter() - began, last.trace.prefill_seconds, last.trace.transfer_seconds

    ask(random.choices(range(100, 1000), k=_PROMPT // 4))  # to connect
    rounds = []
    for _ in range(_ROUNDS):
        prompt = random.choices(range(100, 1000), k=_PROMPT)
        rounds.append((*ask(prompt), ask(prompt)[0]))
    cold, prefill, transfer, warm = (1000 * statistics.median(c) for c in zip(*rounds, strict=True))
    return [
        Figure(f"first token of {_PROMPT:,}, replayed", warm, "cold", cold, at_most=1 / 30),
        Figure("from the end of prefill to decode", transfer, "prefill", prefill, at_most=0.03),
    ]
