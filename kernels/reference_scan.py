"""The recurrences in plain torch, a chunk of tokens at a time.

Shapes: T tokens, H heads, K key size, D value size. Both recurrences add `outer(k, u)` to a decayed
state for every token. Mamba2's u is the value; the delta rule's depends on the earlier ones, which
within a chunk is a triangular system of equations.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .parameters import DecayArgs


def log_decay(forget: Tensor, decay: DecayArgs) -> Tensor:
    shifted, rate = forget + decay.bias, decay.rate[:, None]
    return decay.floor * (rate * shifted).sigmoid() if decay.floor else -rate * F.softplus(shifted)


def scan(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    decays: Tensor,
    strengths: Tensor,
    delta: bool,
) -> Tensor:
    """Advance state[H, K, D] in place over one sequence's tokens, and return [T, H, D]."""
    queries, keys = (x.repeat_interleave(len(state) // x.shape[1], 1) for x in (queries, keys))
    chunk = 64 if decays.shape[2] == 1 else 16  # a decay for each row costs chunk * chunk * K
    chunks = (
        x.float().transpose(0, 1).split(chunk, 1)
        for x in (queries, keys, values, decays, strengths[..., None])
    )
    results = []
    for q, k, v, g, strength in zip(*chunks, strict=True):
        since_start, between = g.cumsum(1).exp(), _between(g)
        updates = strength * v
        if delta:
            overlaps = strength * _decayed_products(k, k, between)
            updates = updates - (strength * k * since_start) @ state
            updates = torch.linalg.solve_triangular(
                overlaps, updates, upper=False, unitriangular=True
            )
        results.append((q * since_start) @ state + _decayed_products(q, k, between) @ updates)
        state.mul_(since_start[:, -1, :, None]).baddbmm_((k * between[:, -1]).mT, updates)
    return torch.cat(results, 1).transpose(0, 1)


def _between(g: Tensor) -> Tensor:
    """[H, i, j, 1 or K]: how much of what token j wrote is left at token i; 0 if j is later.

    Each stretch is summed by itself, since a difference of long sums would lose the small terms.
    """
    order = torch.arange(g.shape[1], device=g.device)
    gaps = (order[:, None] - order)[..., None]
    return (g[:, :, None] * (gaps > 0)).cumsum(1).exp() * (gaps >= 0)


def _decayed_products(x: Tensor, keys: Tensor, between: Tensor) -> Tensor:
    if between.shape[3] == 1:
        return x @ keys.mT * between[..., 0]
    return (x[:, :, None] * keys[:, None] * between).sum(-1)
