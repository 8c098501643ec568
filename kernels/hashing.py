"""The 32-bit hashes that the op interface defines, in torch. Values are held in int64."""

from __future__ import annotations

import torch
from torch import Tensor

MASK = 0xFFFFFFFF


def mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = x & MASK
    x = (x ^ (x >> 16)) * 0x85EBCA6B & MASK
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & MASK
    return x ^ (x >> 16)


def checksums(rows: Tensor, salt: Tensor | int, first_head: int, indices: Tensor) -> Tensor:
    """The `StagedRows` checksums of dense rows[H, n, width], as the bits of an int32 [H, n]."""
    words = rows.contiguous().view(torch.int32).long() & MASK
    multipliers = (2 * torch.arange(words.shape[-1], device=rows.device) + 1) * 0x9E3779B1 & MASK
    heads = first_head + torch.arange(len(rows), device=rows.device)
    location_hash = mix(mix(salt + heads)[:, None] + indices.long())
    content_hash = ((words ^ (words >> 16)) * multipliers & MASK).sum(-1)
    return (content_hash + location_hash).to(torch.int32)


def gumbel(noise_keys: Tensor, vocab_size: int) -> Tensor:
    """The float32 Gumbel noise [S, V] that `Ops.sample` derives from noise_keys[S, 2]."""
    tokens = torch.arange(vocab_size, device=noise_keys.device)
    bits = mix(mix(tokens + noise_keys[:, :1].long()) + noise_keys[:, 1:].long())
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))
