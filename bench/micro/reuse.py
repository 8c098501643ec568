"""Sends a long prompt twice through a deployment, to time its transfer and its cache hit."""

from __future__ import annotations

import random
import statistics
import time

from ...router.client import Client
from .served import served
from .suite import Figure

_PROMPT_TOKENS = 4096
_ROUNDS = 3


def measure(model: str) -> list[Figure]:
    with served(model, disaggregate="always") as (client, _):
        return measure_on(client)


def measure_on(client: Client) -> list[Figure]:
    def time_request(prompt: list[int]) -> tuple[float, float, float]:
        """Return the seconds in all, of prefill, and of transfer after prefill."""
        start = time.perf_counter()
        *_, last = client.generate(prompt, max_tokens=1, temperature=0)
        return time.perf_counter() - start, last.trace.prefill_seconds, last.trace.transfer_seconds

    time_request(random.choices(range(100, 1000), k=_PROMPT_TOKENS // 4))  # to connect
    rounds = []
    for _ in range(_ROUNDS):
        prompt = random.choices(range(100, 1000), k=_PROMPT_TOKENS)
        cold, prefill, transfer = time_request(prompt)
        warm, _, _ = time_request(prompt)
        rounds.append((cold, prefill, transfer, warm))
    medians_ms = [1000 * statistics.median(column) for column in zip(*rounds, strict=True)]
    cold_ms, prefill_ms, transfer_ms, warm_ms = medians_ms
    return [
        Figure(
            f"first token of {_PROMPT_TOKENS:,}, replayed", warm_ms, "cold", cold_ms, at_most=1 / 30
        ),
        Figure(
            "from the end of prefill to decode", transfer_ms, "prefill", prefill_ms, at_most=0.03
        ),
    ]
