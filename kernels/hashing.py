"""The 32-bit hashes of interface.py, in torch. Values are held in int64."""

from __future__ import annotations

import torch
from torch import Tensor

MASK = 0xFFFFFFFF


def mix(x: Tensor) -> Tensor:
    x = x & MASK
    x = (x ^ (x >> 16)) * 0x85EBCA6B & MASK
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & MASK
    return x ^ (x >> 16)


def checksums(rows: Tensor, salt: Tensor | int, first_head: int, indices: Tensor) -> Tensor:
    """The checksums of dense rows[H, n, width], as the bits of an int32 [H, n]."""
    words = rows.contiguous().view(torch.int32).long() & MASK
    odd = (2 * torch.arange(words.shape[-1], device=rows.device) + 1) * 0x9E3779B1 & MASK
    heads = first_head + torch.arange(len(rows), device=rows.device)
    identity = mix(mix(salt + heads)[:, None] + indices.long())
    return (((words ^ (words >> 16)) * odd & MASK).sum(-1) + identity).to(torch.int32)


def gumbel(keys: Tensor, vocabulary: int) -> Tensor:
    """float32 noise [S, V] for keys[S, 2]."""
    tokens = torch.arange(vocabulary, device=keys.device)
    bits = mix(mix(tokens + keys[:, :1].long()) + keys[:, 1:].long())
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))
