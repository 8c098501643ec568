"""The scheduling rules for a request that generates an answer."""

from __future__ import annotations

from ..cache.keys import UNIT
from ..engine.scheduler.request import Request


class DecodePolicy:
    """The RolePolicy of a request that samples.

    `prompt_seconds` is the time that a step may spend on prompts while the answer streams. It keeps
    the gaps between tokens short on a worker that also computes some prompts itself.
    """

    samples = True
    reserved_blocks = 1  # Without it, a new request would soon be preempted for a running one.

    def __init__(self, prompt_seconds: float | None = None) -> None:
        self._prompt_seconds = prompt_seconds

    def admits(self, request: Request) -> bool:
        if request.output.awaits_mask:
            return False
        # After a preemption, its last sampled tokens must come back first, and may finish it.
        return not (request.num_pending_tokens or request.output.on_close)

    def limit_chunk(self, start: int, num_tokens: int) -> int:
        return num_tokens

    def prompt_budget(self, tokens_per_second: float | None) -> int | None:
        if self._prompt_seconds is None:
            return None
        return max(UNIT, int(self._prompt_seconds * (tokens_per_second or 0)))
