"""The traffic that a deployment is planned for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_NUM_PROMPT_BINS = 20
GOOD_SHARE = 0.9  # The share of the requests that are to meet each objective.


@dataclass(frozen=True)
class Traffic:
    """Requests that arrive as a Poisson process, and their latency objectives in seconds."""

    prompts: tuple[int, ...]  # Lengths that are equally likely, shortest first.
    output_tokens: float  # The mean.
    context: float  # The mean length of a running request, its answer so far included.
    longest: int  # The longest request, answer included.
    hit_rate: float = 0.0  # The share of each prompt that is cached.
    first_token: float | None = None
    per_token: float | None = None

    @classmethod
    def of(cls, prompt_tokens: Sequence[int], output_tokens: Sequence[int]) -> Traffic:
        """Summarise requests, given the prompt's and the answer's length of each."""
        prompts = np.array(prompt_tokens, float)
        outputs = np.maximum(np.array(output_tokens, float), 1)
        bins = np.array_split(np.sort(prompts), min(_NUM_PROMPT_BINS, len(prompts)))
        return cls(
            prompts=tuple(round(lengths.mean()) for lengths in bins),
            output_tokens=float(outputs.mean()),
            context=float(np.average(prompts + outputs / 2, weights=outputs)),
            longest=int((prompts + outputs).max()),
        )

    @property
    def long_prompt(self) -> int:
        """The length that `GOOD_SHARE` of the prompts stay within."""
        return self.prompts[int(GOOD_SHARE * len(self.prompts))]

    def cached_tokens(self, prompt: int) -> int:
        return min(int(self.hit_rate * prompt), prompt - 1)
