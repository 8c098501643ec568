"""A 64 MiB span, from one process's pages to another's."""

from __future__ import annotations

import ctypes

import torch

from ...core.parallel import ParallelConfig
from .harness import medians, milliseconds
from .kv_transfer import LAYERS, SPAN_BYTES, transfer_harness
from .suite import Figure


def measure(_: str) -> list[Figure]:
    source, target = torch.ones(2, SPAN_BYTES, dtype=torch.uint8)
    addresses = target.data_ptr(), source.data_ptr()
    with transfer_harness(ParallelConfig(LAYERS), ParallelConfig(LAYERS), block_size=32) as span:
        ours, by_libc, by_torch = medians(
            31,
            span.wall_time,
            lambda: milliseconds(lambda: ctypes.memmove(*addresses, SPAN_BYTES)),
            lambda: milliseconds(lambda: target.copy_(source)),
        )
    return [
        Figure("64 MiB, pages to pages", ours, "one copy by libc", by_libc, at_most=5),
        Figure("the same", ours, "one copy by torch", by_torch, at_most=5),
    ]
