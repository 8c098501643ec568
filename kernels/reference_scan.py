"""The gated delta rule and Mamba2's scan in plain torch, one chunk of tokens at a time.

Shapes: T tokens, H heads, K key size, D value size. For every token, both recurrences decay the
state and add `outer(k, u)` to it. In Mamba2, the update u is the scaled value. In the delta rule it
depends on the earlier updates, which within a chunk makes a triangular system of equations.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from .parameters import DecayArgs


def log_decay(forget: Tensor, decay: DecayArgs) -> Tensor:
    """Return g, as `DecayArgs` defines it."""
    shifted = forget + decay.bias
    rate = decay.rate[:, None]
    if decay.floor:
        return decay.floor * (rate * shifted).sigmoid()
    return -rate * F.softplus(shifted)


def scan(
    state: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decays: Tensor,
    strengths: Tensor,
    delta: bool,
) -> Tensor:
    """Advance state[H, K, D] in place over one sequence's tokens, and return out[T, H, D].

    strengths[T, H] scales each token's update. `delta` selects the delta rule rather than Mamba2.
    """
    heads_per_key = len(state) // keys.shape[1]
    queries = queries.repeat_interleave(heads_per_key, 1)
    keys = keys.repeat_interleave(heads_per_key, 1)
    # A decay for each row of the state takes chunk_size * chunk_size * K of memory.
    chunk_size = 64 if log_decays.shape[2] == 1 else 16
    inputs = (queries, keys, values, log_decays, strengths[..., None])
    chunks = [x.float().transpose(0, 1).split(chunk_size, 1) for x in inputs]

    outputs = []
    for q, k, v, g, strength in zip(*chunks, strict=True):
        decay_from_start = g.cumsum(1).exp()
        pairwise_decay = _pairwise_decay(g)
        updates = strength * v
        if delta:
            overlaps = strength * _decayed_products(k, k, pairwise_decay)
            updates = updates - (strength * k * decay_from_start) @ state
            updates = torch.linalg.solve_triangular(
                overlaps, updates, upper=False, unitriangular=True
            )
        from_state = (q * decay_from_start) @ state
        from_chunk = _decayed_products(q, k, pairwise_decay) @ updates
        outputs.append(from_state + from_chunk)
        state.mul_(decay_from_start[:, -1, :, None])
        state.baddbmm_((k * pairwise_decay[:, -1]).mT, updates)
    return torch.cat(outputs, 1).transpose(0, 1)


def _pairwise_decay(g: Tensor) -> Tensor:
    """Return [H, i, j, 1 or K]: how much of token j's update is left at token i, or 0 if j > i.

    Each range of g is summed separately, since a difference of long sums would lose small terms.
    """
    index = torch.arange(g.shape[1], device=g.device)
    distance = (index[:, None] - index)[..., None]
    log_decays = (g[:, :, None] * (distance > 0)).cumsum(1)
    return log_decays.exp() * (distance >= 0)


def _decayed_products(x: Tensor, keys: Tensor, pairwise_decay: Tensor) -> Tensor:
    """Return [H, i, j]: the dot product of x[i] with keys[j], decayed from token j to token i."""
    if pairwise_decay.shape[3] == 1:
        return x @ keys.mT * pairwise_decay[..., 0]
    return (x[:, :, None] * keys[:, None] * pairwise_decay).sum(-1)
