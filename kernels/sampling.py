"""`Ops.sample` in plain torch, on any device and without synchronising with the host."""

from __future__ import annotations

import torch
from torch import Tensor

from .hashing import gumbel
from .interface import SamplingMetadata

# Rows are sampled a few at a time, because a pass takes up to 44 bytes of scratch for each logit.
_LOGITS_AT_ONCE = 4 << 20


def sample(out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
    max_logits, tokens = logits.max(-1)
    if not metadata.all_greedy:
        num_rows, vocab_size = logits.shape
        greedy = metadata.temperature == 0
        temperature = torch.where(greedy, 1.0, metadata.temperature)[:, None]
        rows_per_pass = max(1, _LOGITS_AT_ONCE // vocab_size)
        for start in range(0, num_rows, rows_per_pass):
            rows = slice(start, start + rows_per_pass)
            # With the largest logit at 0, no temperature is small enough to overflow.
            scaled = (logits[rows] - max_logits[rows, None]) / temperature[rows]
            noisy = scaled + gumbel(metadata.noise_keys[rows], vocab_size)
            if not metadata.no_top_k_top_p:
                cutoff = _find_cutoff(scaled, metadata.top_k[rows], metadata.top_p[rows])
                noisy.masked_fill_(scaled < cutoff, -torch.inf)
            tokens[rows] = torch.where(greedy[rows], tokens[rows], noisy.argmax(-1))
    out.copy_(torch.where(max_logits.isfinite(), tokens, -1))


def _find_cutoff(scaled: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Return each row's smallest logit that top_k and top_p keep, as [S, 1]."""
    vocab_size = scaled.shape[1]
    ordered = scaled.sort(-1, descending=True).values

    k = torch.where(top_k > 0, top_k, vocab_size).clamp(max=vocab_size).long()
    kth_largest = ordered.gather(1, k[:, None] - 1)
    ordered = ordered.masked_fill(ordered < kth_largest, -torch.inf)

    mass = ordered.double().softmax(-1)
    mass_before = mass.cumsum(-1) - mass
    max_mass = torch.where(top_p < 1, top_p, torch.inf)[:, None]
    kept = (mass_before < max_mass) & (ordered > -torch.inf)
    last_kept = (kept.sum(-1, keepdim=True) - 1).clamp(min=0)
    return ordered.gather(1, last_kept)
