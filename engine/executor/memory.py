"""Settles `cache_size: auto` on a GPU, from the memory that is left once all else is loaded."""

from __future__ import annotations

import logging

import torch
from torch import distributed

from ...cache.pool import max_sequence_length
from ...core.defaults import CPU_CACHE_SIZE
from ...core.errors import ConfigError
from ...core.setting_types import MAX_CACHE_SIZE, GiB, MiB
from ...kernels.device import measure_spare_memory
from ...kernels.mesh import COLLECTIVE_TIMEOUT
from ..config import WorkerConfig

log = logging.getLogger(__name__)


def agree_on_cache_size(
    config: WorkerConfig,
    device: torch.device,
    rank: int,
    store: distributed.Store | None,
    reserved: int = 0,
) -> int:
    """Return the smallest size that any rank has room for, since they all use the same page ids.

    This rank will need `reserved` more bytes for something else.
    """
    size = _measure_room(device, config.ranks_per_gpu) - reserved
    if config.parallel.world_size > 1:
        assert store is not None
        keys = [f"room-{index}" for index in range(config.parallel.world_size)]
        store.set(keys[rank], str(size))
        store.wait(keys, COLLECTIVE_TIMEOUT)
        size = min(int(store.get(key)) for key in keys)
    size = min(max(size, 0), MAX_CACHE_SIZE) // MiB * MiB
    _check_longest_request_fits(config, size)
    if rank == 0:
        log.info("cache_size is %.1f GiB for each rank", size / GiB)
    return size


def _measure_room(device: torch.device, ranks_per_gpu: int) -> int:
    if device.type != "cuda":
        return CPU_CACHE_SIZE  # KVSPAN_KERNELS has chosen the CPU on this rank's node.
    return measure_spare_memory(device, ranks_per_gpu)


def _check_longest_request_fits(config: WorkerConfig, size: int) -> None:
    length = config.min_model_len
    fitting = max_sequence_length(config.groups, size, config.max_step_tokens, limit=length)
    if fitting >= length:
        return
    sharing = ""
    if config.ranks_per_gpu > 1:
        sharing = f" on a GPU that {config.ranks_per_gpu} ranks share"
    advice = "raise tp or pp"
    if fitting > 1:
        advice = f"set max_model_len to {fitting} or less, or {advice}"
    raise ConfigError(
        f"cache_size: auto finds {size / GiB:.2f} GiB beside the weights{sharing}, which hold "
        f"a request of at most {fitting} tokens, not {length}; {advice}"
    )
