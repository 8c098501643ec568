"""What the router has been doing lately, for people to look at. It keeps no prompt or answer."""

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
    def __init__(self) -> None:
        self.started_at = time.monotonic()
        self.totals: dict[str, int] = dict.fromkeys(QUANTITIES, 0)
        self.live: dict[ActiveGeneration, None] = {}  # oldest first
        self._ended: deque[dict[str, Any]] = deque(maxlen=RECENT_REQUESTS)
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=HISTORY_SECONDS + 1)

    def count(self, quantity: str, amount: int, now: float) -> None:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append((int(now), Counter()))
        self._seconds[-1][1][quantity] += amount
        self.totals[quantity] += amount

    def begin(self, generation: ActiveGeneration) -> None:
        self.live[generation] = None

    def end(self, generation: ActiveGeneration, outcome: str) -> None:
        del self.live[generation]
        self._ended.append(_describe(generation, outcome))

    def load(self) -> tuple[int, int]:
        """How many unfinished answers have their first token, and how many await it."""
        choices = (choice for generation in self.live for choice in generation.choices)
        running = sum(bool(choice.token_ids) and not choice.finish_reason for choice in choices)
        return running, sum(generation.num_unfinished for generation in self.live) - running

    def requests(self) -> list[dict[str, Any]]:
        """The latest, newest first."""
        live = [
            _describe(generation, "running" if generation.completion_tokens else "waiting")
            for generation in itertools.islice(reversed(self.live), RECENT_REQUESTS)
        ]
        latest = sorted([*live, *self._ended], key=lambda request: -request["started"])
        return latest[:RECENT_REQUESTS]

    def history(self) -> dict[str, list[int]]:
        """Each quantity in each of the last whole seconds, oldest first."""
        now, counted = int(time.monotonic()), dict(self._seconds)
        seconds = [counted.get(at, Counter()) for at in range(now - HISTORY_SECONDS, now)]
        return {quantity: [second[quantity] for second in seconds] for quantity in QUANTITIES}

    def rates(self) -> dict[str, float]:
        history = self.history().items()
        return {name: sum(amounts[-RATE_SECONDS:]) / RATE_SECONDS for name, amounts in history}


def trace_fields(choice: Choice) -> dict[str, Any]:
    """The fields of the message Trace."""
    placed = {
        "decode_worker": choice.worker_name,
        "reason": choice.placement_reason,
        "moves": choice.num_moves,
    }
    if (trace := choice.trace) is None:
        return placed
    return placed | {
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
    first = generation.choices[0] if generation.choices else None
    wait = first.first_token_at - generation.started_at if first and first.token_ids else None
    return {
        "id": generation.job.id,
        "state": state,
        "started": time.time() - seconds,
        "seconds": seconds,
        "first_token_seconds": wait,
        "usage": {
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "completion_tokens": generation.completion_tokens,
        },
        "trace": trace_fields(first) if first else {},
    }
