"""The work that was placed lately. It fades as new tokens replace what the caches hold."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from ...core.messages import Role

# The time constant with which recent work fades, in turnovers of all the caches.
_RECENT_TURNOVERS = 1.0


class RecentWork:
    """The new tokens that each worker was sent lately, and how much of all prompts was cached."""

    def __init__(self) -> None:
        self.tokens = np.zeros(0)  # by slot
        self.now = 0.0  # in turnovers of all the caches
        # The workers in rotation, and the sum of their tokens. Each is by role.
        self._slots: dict[Role, set[int]] = {"prefill": set(), "decode": set()}
        self._totals: dict[Role, float] = {"prefill": 0.0, "decode": 0.0}
        # The prompt tokens of all workers. Hot prefixes are not counted.
        self._num_reused = 0.0
        self._num_computed = 0.0

    @property
    def reuse_rate(self) -> float:
        """The share of recent prompt tokens that were cached."""
        return self._num_reused / max(1.0, self._num_reused + self._num_computed)

    def mean_tokens(self, role: Role) -> float:
        """Return the mean `tokens` of a role's workers in rotation."""
        return self._totals[role] / max(1, len(self._slots[role]))

    def append_slot(self) -> None:
        self.tokens = np.append(self.tokens, 0)

    def set_in_rotation(self, slot: int, role: Role, in_rotation: bool) -> None:
        slots = self._slots[role]
        # A worker starts level with its role, or it would be sent everything until it caught up.
        self.tokens[slot] = self._tokens_of(role).min() if slots else 0
        if in_rotation:
            slots.add(slot)
        else:
            slots.discard(slot)
        self._totals[role] = float(self._tokens_of(role).sum())

    def add_tokens(self, slot: int, role: Role, num_tokens: float) -> None:
        self.tokens[slot] = self.tokens.item(slot) + num_tokens
        if slot in self._slots[role]:
            self._totals[role] += num_tokens

    def add_prompt(self, num_reused: int, num_computed: int, turnovers: float) -> None:
        """Count a prompt, and advance time by the `turnovers` of its new tokens."""
        self.now += turnovers
        decay = math.exp(-turnovers / _RECENT_TURNOVERS)
        self.tokens *= decay
        for role in self._totals:
            self._totals[role] *= decay
        self._num_reused = decay * self._num_reused + num_reused
        self._num_computed = decay * self._num_computed + num_computed

    def _tokens_of(self, role: Role) -> NDArray[np.float64]:
        return self.tokens[list(self._slots[role])]
