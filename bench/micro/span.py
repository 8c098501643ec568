"""Times the transfer of a 64 MiB span, from one process's pages to another's."""

from __future__ import annotations

import ctypes

import torch

from ...core.parallel import ParallelConfig
from ..harness import interleaved_medians, time_ms
from .kv_transfer import LAYERS, SPAN_BYTES, transfer_harness
from .suite import Figure


def measure(_: str) -> list[Figure]:
    source, target = torch.ones(2, SPAN_BYTES, dtype=torch.uint8)
    source_address = source.data_ptr()
    target_address = target.data_ptr()
    with transfer_harness(
        ParallelConfig(LAYERS), ParallelConfig(LAYERS), block_size=32
    ) as transfer:
        transfer_ms, libc_ms, torch_ms = interleaved_medians(
            31,
            transfer.wall_time,
            lambda: time_ms(lambda: ctypes.memmove(target_address, source_address, SPAN_BYTES)),
            lambda: time_ms(lambda: target.copy_(source)),
        )
    return [
        Figure("64 MiB, pages to pages", transfer_ms, "one copy by libc", libc_ms, at_most=5),
        Figure("the same", transfer_ms, "one copy by torch", torch_ms, at_most=5),
    ]
