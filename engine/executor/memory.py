"""`cache_size: auto` on a GPU: what is left once a worker's ranks have loaded all else."""

from __future__ import annotations

import logging

import torch
from torch import distributed

from ...cache.pool import max_sequence_length
from ...core.errors import ConfigError
from ...core.settings import MAX_CACHE_SIZE, GiB, MiB
from ...kernels.device import measure_spare_memory
from ...kernels.mesh import COLLECTIVE_TIMEOUT
from ..config import CPU_CACHE_SIZE, WorkerConfig

log = logging.getLogger(__name__)


def agree_on_cache_size(
    config: WorkerConfig, device: torch.device, rank: int, store: distributed.Store | None
) -> int:
    """The least that any rank has room for: one scheduler hands out page ids for them all."""
    size = _room(device, config.ranks_per_gpu)
    if (ranks := config.parallel.world_size) > 1:
        assert store is not None
        keys = [f"room-{index}" for index in range(ranks)]
        store.set(keys[rank], str(size))
        store.wait(keys, COLLECTIVE_TIMEOUT)
        size = min(int(store.get(key)) for key in keys)
    size = min(max(size, 0), MAX_CACHE_SIZE) // MiB * MiB
    length = config.max_model_len
    fitting = max_sequence_length(config.groups, size, config.max_batch_tokens, length)
    if fitting < length:
        shared = f" on a GPU that {config.ranks_per_gpu} ranks share" * (config.ranks_per_gpu > 1)
        advice = f"set max_model_len to {fitting} or less, or " * (fitting > 1)
        raise ConfigError(
            f"cache_size: auto finds {size / GiB:.2f} GiB beside the weights{shared}, which hold "
            f"a request of at most {fitting} tokens, not {length}; {advice}raise tp or pp"
        )
    if rank == 0:
        log.info("cache_size is %.1f GiB for each rank", size / GiB)
    return size


def _room(device: torch.device, tenants: int) -> int:
    """Ray may count a GPU that torch then cannot use."""
    return measure_spare_memory(device, tenants) if device.type == "cuda" else CPU_CACHE_SIZE
