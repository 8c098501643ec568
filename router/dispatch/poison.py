"""Tells a poison request, which kills workers, from the requests that were merely beside it.

Every choice on a lost worker is moved at once. If a choice's worker dies twice before the choice
generates a few more tokens, the choice may be the cause, and becomes a suspect. Each worker runs at
most one suspect, until that suspect makes progress. Only a loss as a suspect is a strike, so one
poison request cannot make another request fail.
"""

from __future__ import annotations

from dataclasses import dataclass

MAX_STRIKES = 2  # summed over a request's choices; the request then fails

_LOSSES_UNTIL_SUSPECT = 2
_INITIAL_PROGRESS_TOKENS = 4


@dataclass(slots=True)
class Suspicion:
    """One choice's record of lost workers."""

    num_losses: int = 0  # since the choice last made progress
    _clear_at_length: int = 0  # the output length that counts as progress
    _progress_tokens: int = _INITIAL_PROGRESS_TOKENS

    @property
    def is_suspect(self) -> bool:
        return self.num_losses >= _LOSSES_UNTIL_SUSPECT

    @property
    def num_strikes(self) -> int:
        return max(0, self.num_losses - _LOSSES_UNTIL_SUSPECT)

    def clear_on_progress(self, output_length: int) -> bool:
        """Forget the losses if the output has grown enough since the last. Returns whether so."""
        cleared = output_length >= self._clear_at_length
        if cleared:
            self.num_losses = 0
        return cleared

    def record_loss(self, output_length: int) -> None:
        self.num_losses += 1
        self._clear_at_length = output_length + self._progress_tokens
        # Without the doubling, a choice that kills a worker every few tokens would never fail.
        self._progress_tokens *= 2
