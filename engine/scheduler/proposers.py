"""Where draft tokens come from. A wrong draft costs time, and never changes an answer."""

from __future__ import annotations

from array import array
from typing import Protocol

from .request import Request

_ITEM = array("I").itemsize


class Proposer(Protocol):
    cost: float  # of one draft token, as a share of a step of the target

    def grade(self, sequence: Request) -> int:
        """How sure it would be now; 0 if it has nothing. Acceptance is learnt for each grade."""
        ...

    def propose(self, sequence: Request, count: int) -> list[int] | None:
        """Up to so many tokens to follow the sequence's. None: the ranks' drafter must be run."""
        ...


class ModelProposer:
    """A draft model or a prediction head: see `Drafter` in models/drafters.py."""

    cost = 0.1

    def grade(self, sequence: Request) -> int:
        return 1

    def propose(self, sequence: Request, count: int) -> None:
        return None


class NgramProposer:
    """What followed the sequence's last few tokens when they last occurred in it."""

    cost = 0.0
    _LENGTHS = (3, 5, 10)  # of the suffixes that are looked for. A longer one is a higher grade

    def grade(self, sequence: Request) -> int:
        return self._find(sequence)[0]

    def propose(self, sequence: Request, count: int) -> list[int]:
        following = sequence.tokens[(start := self._find(sequence)[1]) : start + count]
        return (following * count)[:count]  # if it runs into itself, the text is repeating

    def _find(self, sequence: Request) -> tuple[int, int]:
        """The grade, and the position after the match."""
        packed, found = sequence.spec.packed, (0, len(sequence.tokens))
        packed += array("I", sequence.tokens[len(packed) // _ITEM :]).tobytes()
        for grade, length in enumerate(self._LENGTHS, 1):
            suffix = packed[-length * _ITEM :]
            at = packed.rfind(suffix, 0, len(packed) - _ITEM)
            while at > 0 and at % _ITEM:  # it straddles tokens
                at = packed.rfind(suffix, 0, at + len(suffix) - 1)
            if at < 0:
                break
            found = grade, at // _ITEM + length
        return found
