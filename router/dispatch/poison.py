"""Telling a request that kills workers from those that were merely on them.

Every answer on a lost worker is moved at once. One that is lost twice without getting on is a
suspect: it runs on a worker with no other suspect, until it gets on. Only losses there count
against it, so one bad request cannot make another fail.
"""

from __future__ import annotations

from dataclasses import dataclass

MAX_STRIKES = 2  # over all of a request's answers

_FREE_LOSSES = 2
_FIRST_PROOF_TOKENS = 4


@dataclass(slots=True)
class Suspicion:
    losses: int = 0  # since the answer last got on
    _cleared_at: int = 0  # the length at which it has
    _proof_tokens: int = _FIRST_PROOF_TOKENS

    @property
    def suspect(self) -> bool:
        return self.losses >= _FREE_LOSSES

    @property
    def strikes(self) -> int:
        return max(0, self.losses - _FREE_LOSSES)

    def clear(self, length: int) -> bool:
        """Forget the losses, if an answer of this length has got far enough since the last."""
        cleared = length >= self._cleared_at
        if cleared:
            self.losses = 0
        return cleared

    def lose(self, length: int) -> None:
        """The proof doubles, or an answer that kills a worker every few tokens would never fail."""
        self.losses += 1
        self._cleared_at = length + self._proof_tokens
        self._proof_tokens *= 2
