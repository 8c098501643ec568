"""What the scheduler asks of a role. prefill/policy.py and decode/policy.py give the answers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from .request import Request


class RolePolicy(Protocol):
    """The scheduling rules of one role.

    Each request carries its own policy, because any worker can stand in for the other role.
    """

    samples: bool  # Whether a token is sampled after the request's last one.
    reserved_blocks: int  # In each paged group: the room that admission leaves for it to grow.

    def admits(self, request: Request) -> bool:
        """Return whether a waiting request may start, if there is room for it."""
        ...

    def limit_chunk(self, start: int, num_tokens: int) -> int:
        """Return how many of the `num_tokens` tokens from `start` on one step may compute."""
        ...

    def prompt_budget(self, tokens_per_second: float | None) -> int | None:
        """Return the most prompt tokens that a step may compute while this request streams.

        `tokens_per_second` is the worker's measured speed on prompts. None sets no limit.
        """
        ...
