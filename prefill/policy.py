"""The scheduling rules for a prompt that is computed only to be exported.

Both policies keep the tail short: the part of a transfer that is left when the prompt's last step
ends. They choose where that step begins, and where the span's chunks end.
"""

from __future__ import annotations

from ..core.parallel import STRIPE
from ..engine.scheduler.request import Request

# How many tokens before the end of a long prompt its last chunks end, under PrefillPolicy.
_TAPER = (96, 384, 960)


class PrefillPolicy:
    """The RolePolicy of a prefill-only request that exports tokens [start, stop), in small steps.

    The request never grows, so it reserves no room, and it takes whatever tokens a step has left.
    It holds its pages until the export removes it.

    Only what the last step computes has to wait for the end of a prompt. So a long prompt ends with
    a short step, and its span's chunks get smaller towards the end.
    """

    samples = False
    reserved_blocks = 0
    by_layer = False  # Whether the span is cut by layers first, and not by tokens.

    def __init__(self, start: int, stop: int) -> None:
        end = _round_down(stop)
        self.chunk_ends: list[int] = []  # Positions that no chunk of the span crosses.
        if end - start >= 2 * _TAPER[-1]:
            self.chunk_ends = [end - num_tokens for num_tokens in _TAPER]

    def admits(self, request: Request) -> bool:
        return True

    def limit_chunk(self, start: int, num_tokens: int) -> int:
        if self.chunk_ends and start < self.chunk_ends[0]:
            return min(num_tokens, self.chunk_ends[0] - start)
        return num_tokens

    def prompt_budget(self, tokens_per_second: float | None) -> None:
        return None


class LayerwisePolicy(PrefillPolicy):
    """The policy on a worker with large steps, from which each layer leaves while the next runs.

    A step of fewer than `min_step_tokens` is one graph, from which nothing leaves early. So a long
    prompt ends with a large step. Chunks end where the steps would if the prompt, of which
    `num_cached` tokens need no computing, had the worker to itself.
    """

    by_layer = True

    def __init__(
        self, num_cached: int, stop: int, min_step_tokens: int, max_step_tokens: int
    ) -> None:
        self._stop = stop
        self._latest_start = _round_down(stop - min_step_tokens)  # Of the last step.
        self.chunk_ends = []
        position = num_cached
        while position < stop:
            self.chunk_ends.append(_round_down(position))
            position += self.limit_chunk(position, min(max_step_tokens, stop - position))

    def limit_chunk(self, start: int, num_tokens: int) -> int:
        if start < self._latest_start < start + num_tokens < self._stop:
            return self._latest_start - start
        return num_tokens


def _round_down(position: int) -> int:
    return position // STRIPE * STRIPE
