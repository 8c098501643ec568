"""The sources of draft tokens. A wrong draft costs time, and never changes an answer."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import Protocol

from ..config import WorkerConfig
from .request import Request

_TOKEN_BYTES = array("I").itemsize


class Proposer(Protocol):
    """Proposes the draft tokens that the speculator then verifies."""

    cost: float  # The time of one draft token, as a share of one step of the target model.

    def grade(self, request: Request) -> int:
        """Rate the confidence in a proposal made now, or return 0 if there would be none.

        The speculator learns an acceptance rate for each grade.
        """
        ...

    def propose(self, request: Request, count: int) -> list[int] | None:
        """Return up to `count` drafts, or None if the drafter on the ranks must run first."""
        ...


class ModelProposer:
    """Proposes with a draft model or an MTP head, which run on the ranks (models/drafters.py)."""

    cost = 0.1

    def grade(self, request: Request) -> int:
        return 1

    def propose(self, request: Request, count: int) -> None:
        return None


@dataclass
class BlockProposer(ModelProposer):
    """Proposes with a DFlash draft, which fills in a block's masks in one pass (models/dflash.py).

    Its tokens see each other, so a block has the size that the draft was trained with, however few
    of its drafts are verified. Only the limits on a sequence and on a step can shorten it.
    """

    block_size: int
    mask_token: int
    max_model_len: int
    max_step_tokens: int
    cost: float = 0.02

    def build_block(self, request: Request) -> list[int]:
        room = self.max_model_len - len(request.tokens) + 1
        size = min(self.block_size, self.max_step_tokens, room)
        return [request.tokens[-1]] + [self.mask_token] * (size - 1)


class NgramProposer:
    """Proposes what followed the request's last few tokens when they last occurred in it."""

    cost = 0.0
    _NGRAM_LENGTHS = (3, 5, 10)  # A longer match is a higher grade.

    def grade(self, request: Request) -> int:
        grade, _ = self._find_match(request)
        return grade

    def propose(self, request: Request, count: int) -> list[int]:
        _, start = self._find_match(request)
        following = request.tokens[start : start + count]
        # A match that runs into the end of the text means that the text is repeating.
        return (following * count)[:count]

    def _find_match(self, request: Request) -> tuple[int, int]:
        """Return the grade of the longest match, and the position after it."""
        packed = request.spec.packed_tokens
        packed += array("I", request.tokens[len(packed) // _TOKEN_BYTES :]).tobytes()
        best = (0, len(request.tokens))
        for grade, length in enumerate(self._NGRAM_LENGTHS, 1):
            suffix = packed[-length * _TOKEN_BYTES :]
            offset = packed.rfind(suffix, 0, len(packed) - _TOKEN_BYTES)
            while offset > 0 and offset % _TOKEN_BYTES:  # Those bytes straddle tokens.
                offset = packed.rfind(suffix, 0, offset + len(suffix) - 1)
            if offset < 0:
                break
            best = (grade, offset // _TOKEN_BYTES + length)
        return best


def build_proposer(config: WorkerConfig) -> Proposer:
    if config.dflash:
        return BlockProposer(
            block_size=config.dflash.block_size,
            mask_token=config.dflash.mask_token,
            max_model_len=config.max_model_len,
            max_step_tokens=config.max_batch_tokens,
        )
    return ModelProposer() if config.draft_caches else NgramProposer()
