"""The router's recent activity, for /status. No prompt or answer outlives its request here."""

from __future__ import annotations

import itertools
import time
from collections import Counter, deque
from typing import Any

from .generation import ActiveGeneration, Choice

QUANTITIES = ("prompt_tokens", "cached_tokens", "completion_tokens", "transfer_bytes")
RECENT_REQUESTS = 24
HISTORY_SECONDS = 120
RATE_SECONDS = 10


class Activity:
    """Token and byte counts, in total and by the second, and a log of the latest requests."""

    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.totals: dict[str, int] = dict.fromkeys(QUANTITIES, 0)
        self.live: dict[ActiveGeneration, None] = {}  # the requests in flight, oldest first
        self._ended: deque[dict[str, Any]] = deque(maxlen=RECENT_REQUESTS)
        # (second, its counts), for the seconds in which something was counted
        self._buckets: deque[tuple[int, dict[str, int]]] = deque(maxlen=HISTORY_SECONDS + 1)

    def count(self, quantity: str, amount: int, now: float) -> None:
        if not self._buckets or self._buckets[-1][0] != int(now):
            self._buckets.append((int(now), dict.fromkeys(QUANTITIES, 0)))
        self._buckets[-1][1][quantity] += amount
        self.totals[quantity] += amount

    def begin(self, generation: ActiveGeneration) -> None:
        self.live[generation] = None

    def end(self, generation: ActiveGeneration, outcome: str) -> None:
        del self.live[generation]
        self._ended.append(_describe(generation, outcome))

    def count_running_and_waiting(self) -> tuple[int, int]:
        """Count the unfinished choices that have their first token, and those that await it."""
        num_unfinished = 0
        num_running = 0
        for generation in self.live:
            num_unfinished += generation.num_unfinished
            for choice in generation.choices:
                if choice.num_new_tokens and not choice.finish_reason:
                    num_running += 1
        return num_running, num_unfinished - num_running

    def recent_requests(self) -> list[dict[str, Any]]:
        """Describe the latest requests, newest first."""
        live = [
            _describe(generation, "running" if generation.completion_tokens else "waiting")
            for generation in itertools.islice(reversed(self.live), RECENT_REQUESTS)
        ]
        latest = sorted([*live, *self._ended], key=lambda request: -request["started"])
        return latest[:RECENT_REQUESTS]

    def history(self) -> dict[str, list[int]]:
        """Return each quantity's amount in each of the last whole seconds, oldest first."""
        now = int(time.monotonic())
        by_second = dict(self._buckets)
        buckets = [by_second.get(second, Counter()) for second in range(now - HISTORY_SECONDS, now)]
        return {quantity: [bucket[quantity] for bucket in buckets] for quantity in QUANTITIES}


def trace_fields(choice: Choice) -> dict[str, Any]:
    """Return a choice's `trace`, with the fields of the protobuf message Trace."""
    placement = {
        "decode_worker": choice.worker_name,
        "reason": choice.placement_reason,
        "moves": choice.num_moves,
    }
    trace = choice.trace
    if trace is None:
        return placement
    return placement | {
        "prefill_worker": trace.prefill,
        "transport": trace.transport,
        "group_bytes": trace.group_bytes,
        "queue_seconds": trace.queue_seconds,
        "prefill_seconds": trace.prefill_seconds,
        "transfer_seconds": trace.transfer_seconds,
        "decode_seconds": choice.decode_seconds,
    }


def _describe(generation: ActiveGeneration, state: str) -> dict[str, Any]:
    seconds = time.monotonic() - generation.started_at
    first_choice = generation.choices[0] if generation.choices else None
    first_token_seconds = None
    if first_choice and first_choice.num_new_tokens:
        first_token_seconds = first_choice.first_token_at - generation.started_at
    return {
        "id": generation.request.id,
        "state": state,
        "started": time.time() - seconds,
        "seconds": seconds,
        "first_token_seconds": first_token_seconds,
        "usage": {
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "completion_tokens": generation.completion_tokens,
        },
        "trace": trace_fields(first_choice) if first_choice else {},
    }
