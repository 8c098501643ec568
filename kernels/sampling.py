"""`Ops.draw` in torch, on any device and without waiting for the host."""

from __future__ import annotations

import torch
from torch import Tensor

from .hashing import gumbel
from .interface import SamplingMetadata

# A pass takes up to 44 bytes of scratch memory for each logit.
_LOGITS_AT_ONCE = 4 << 20


def sample(out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
    largest, tokens = logits.max(-1)
    if not metadata.all_greedy:
        greedy = metadata.temperature == 0
        temperature = torch.where(greedy, 1.0, metadata.temperature)[:, None]
        count = max(1, _LOGITS_AT_ONCE // logits.shape[1])
        for rows in (slice(first, first + count) for first in range(0, len(logits), count)):
            # With the largest logit at 0, no temperature is small enough to overflow.
            scaled = (logits[rows] - largest[rows, None]) / temperature[rows]
            noisy = scaled + gumbel(metadata.noise_keys[rows], logits.shape[1])
            if not metadata.no_top_k_top_p:
                cutoff = _cutoff(scaled, metadata.top_k[rows], metadata.top_p[rows])
                noisy.masked_fill_(scaled < cutoff, -torch.inf)
            tokens[rows] = torch.where(greedy[rows], tokens[rows], noisy.argmax(-1))
    out.copy_(torch.where(largest.isfinite(), tokens, -1))


def _cutoff(scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[S, 1]: the smallest logit that is kept."""
    vocabulary = scaled.shape[1]
    ordered = scaled.sort(-1, descending=True).values
    last = torch.where(top_k > 0, top_k, vocabulary).clamp(max=vocabulary).long()[:, None] - 1
    ordered = ordered.masked_fill(ordered < ordered.gather(1, last), -torch.inf)
    mass = ordered.double().softmax(-1)
    share = torch.where(top_p < 1, top_p, torch.inf)[:, None]
    kept = (mass.cumsum(-1) - mass < share) & (ordered > -torch.inf)
    return ordered.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))
