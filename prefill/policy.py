"""The scheduling rules for a prompt that is computed only to be exported."""

from __future__ import annotations

from ..core.parallel import STRIPE
from ..engine.scheduler.request import Request

# Only what the last step computes has to wait for the end of a prompt. So a long prompt ends with a
# short step, and its span's chunks get smaller: they end this many tokens before the prompt does.
_TAPER = (96, 384, 960)


class PrefillPolicy:
    """The RolePolicy of a prefill-only request that exports tokens [start, stop).

    The request never grows, so it reserves no room, and it takes whatever tokens a step has left.
    It holds its pages until the export removes it.
    """

    samples = False
    reserved_blocks = 0

    def __init__(self, start: int, stop: int) -> None:
        end = stop // STRIPE * STRIPE
        self.chunk_ends: list[int] = []  # Where the span's last chunks end, latest first.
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
