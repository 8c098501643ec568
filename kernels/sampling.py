"""`Ops.draw` in torch, on any device and without waiting for the host."""

from __future__ import annotations

import torch
from torch import Tensor

from .hashing import gumbel
from .interface import Draws


def draw(out: Tensor, logits: Tensor, draws: Draws) -> None:
    vocabulary = logits.shape[1]
    greedy = draws.temperature == 0
    largest = logits.amax(-1, keepdim=True)
    # With the largest logit at 0, no temperature is small enough to overflow.
    scaled = (logits - largest) / torch.where(greedy, 1.0, draws.temperature)[:, None]

    ordered = scaled.sort(-1, descending=True).values
    top_k = torch.where(draws.top_k > 0, draws.top_k, vocabulary).clamp(max=vocabulary)
    ordered = ordered.masked_fill(
        ordered < ordered.gather(1, top_k.long()[:, None] - 1), -torch.inf
    )
    mass = ordered.double().softmax(-1)
    top_p = torch.where(draws.top_p < 1, draws.top_p, torch.inf)[:, None]
    kept = (mass.cumsum(-1) - mass < top_p) & (ordered > -torch.inf)
    cutoff = ordered.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))

    noisy = (scaled + gumbel(draws.keys, vocabulary)).masked_fill(scaled < cutoff, -torch.inf)
    tokens = torch.where(greedy, logits.argmax(-1), noisy.argmax(-1))
    out.copy_(torch.where(largest[:, 0].isfinite(), tokens, -1))
