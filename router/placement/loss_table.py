"""A quick estimate, for all workers at once, of what their evictions would lose.

The exact figure takes a walk through one worker's prompts (occupancy.py), which only a few workers
can get. This estimate picks those few, so that a worker with room is found among a thousand.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from .occupancy import NUM_PIECES, REUSE_TURNOVERS, LossPiece

_NO_PIECE = (math.inf, 0.0, 0.0)


class LossTable:
    """Each worker's loss, as a function of the tokens that are added to it, in linear pieces."""

    def __init__(self) -> None:
        self._table = np.zeros((3 * NUM_PIECES, 0))  # a row for each number of each piece
        self._pieces: list[tuple[NDArray[np.float64], ...]] = []  # views of those rows
        self._fading = np.zeros(0)  # by how much the chances of reuse have fallen since `set`

    def append_slot(self) -> None:
        self._table = np.column_stack([self._table, _NO_PIECE * NUM_PIECES])
        self._pieces = [tuple(rows) for rows in np.split(self._table, NUM_PIECES)]
        self._fading = np.append(self._fading, 1)

    def set(self, slot: int, pieces: list[LossPiece]) -> None:
        self._table[:, slot] = sum(pieces, ()) + _NO_PIECE * (NUM_PIECES - len(pieces))
        self._fading[slot] = 1.0

    def advance(self, turnovers: float) -> None:
        self._fading *= math.exp(-turnovers / REUSE_TURNOVERS)

    def estimate(self, num_new_tokens: NDArray[np.float64] | float) -> NDArray[np.float64]:
        """Return the tokens that each worker would lose, at a reuse rate of 1."""
        loss = 0.0
        for start, intercept, slope in self._pieces:
            loss = np.where(num_new_tokens > start, intercept + slope * num_new_tokens, loss)
        return loss * self._fading
