"""`cache_size: auto` on a GPU: what is left once a worker's ranks have loaded all else."""

from __future__ import annotations

import logging

import torch
from torch import distributed

from ...cache.pool import longest_sequence
from ...core.errors import ConfigError
from ...core.settings import LARGEST_CACHE, GiB, MiB
from ...kernels.device import spare_memory
from ...kernels.mesh import PATIENCE
from ..config import CPU_CACHE, Blueprint

log = logging.getLogger(__name__)


def agree_on_cache_size(
    blueprint: Blueprint, device: torch.device, rank: int, store: distributed.Store | None
) -> int:
    """The least that any rank has room for: one scheduler hands out page ids for them all."""
    size = _room(device, blueprint.tenants)
    if (ranks := blueprint.layout.ranks) > 1:
        assert store is not None
        keys = [f"room-{index}" for index in range(ranks)]
        store.set(keys[rank], str(size))
        store.wait(keys, PATIENCE)
        size = min(int(store.get(key)) for key in keys)
    size = min(max(size, 0), LARGEST_CACHE) // MiB * MiB
    length = blueprint.max_model_len
    fitting = longest_sequence(blueprint.groups, size, blueprint.max_batch_tokens, length)
    if fitting < length:
        shared = f" on a GPU that {blueprint.tenants} ranks share" * (blueprint.tenants > 1)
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
    return spare_memory(device, tenants) if device.type == "cuda" else CPU_CACHE
