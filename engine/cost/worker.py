"""Estimates a worker from its settings and a device profile: its memory and its steps' cost."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...cache.groups import KVCacheGroup, build_groups
from ...cache.pool import max_sequence_length
from ...core.defaults import (
    CPU_CACHE_SIZE,
    BatchLimits,
    resolve_batch_limits,
    resolve_staging_size,
)
from ...core.errors import ConfigError
from ...core.gpu_memory import CONTEXT_BYTES, HOST_FRACTION, working_margin
from ...core.messages import Role
from ...core.parallel import ParallelConfig
from ...core.setting_types import MAX_CACHE_SIZE
from ...core.settings import Settings
from ...models.loading.survey import ModelSurvey
from .profiles import DeviceProfile
from .step import StepCost
from .work import ModelWork

# For each running request, a rank keeps float32 logits and the sampler's two rows.
_BYTES_PER_LOGIT = 12


class RankMemory(NamedTuple):
    """How the fullest rank of a worker uses its device, in bytes."""

    weights: int
    working: int  # buffers, staging, and the margin that `cache_size: auto` leaves
    room: int  # what is left for the cache. It is negative if the other two do not fit.


@dataclass(frozen=True)
class WorkerEstimate:
    """One role's worker, as it would start on a device."""

    parallel: ParallelConfig
    groups: tuple[KVCacheGroup, ...]
    limits: BatchLimits
    memory: RankMemory
    cache_size: int  # of each rank: the setting, or what `auto` would find
    max_model_len: int
    cost: StepCost

    @property
    def fits(self) -> bool:
        """Whether the device holds the worker, with a cache that some request fits in."""
        return self.cache_size <= self.memory.room and self.max_model_len >= 2


class WorkerEstimator:
    """Estimates workers of one model on one kind of device."""

    def __init__(self, model: ModelSurvey, device: DeviceProfile) -> None:
        if model.spec is None or model.refusal:
            raise ConfigError(
                f"the cost model is only for models that can be served: {model.refusal}"
            )
        self.model = model
        self.device = device
        self._work = ModelWork(model.spec, model.raw_config, model.dtype)

    def estimate(self, settings: Settings, role: Role) -> WorkerEstimate:
        """Estimate a role's worker. A ConfigError says if the model cannot take its layout."""
        model = self.model
        own = getattr(settings, role)
        parallel = model.parallel_config(own.tp, own.pp, own.dcp, own.expert_parallel)
        groups = build_groups(model.caches, own.block_size, parallel, own.kv_dtype)
        limits = resolve_batch_limits(settings, role, self.device.is_gpu)
        cost = StepCost(self._work, parallel, self.device, own.kv_dtype)
        memory = self._estimate_memory(settings, cost, groups, limits)
        cache_size = own.cache_size or CPU_CACHE_SIZE
        if self.device.is_gpu and not own.cache_size:
            cache_size = min(max(memory.room, 0), MAX_CACHE_SIZE)
        longest = model.limit_length(settings.max_model_len)
        return WorkerEstimate(
            parallel=parallel,
            groups=groups,
            limits=limits,
            memory=memory,
            cache_size=cache_size,
            max_model_len=max_sequence_length(groups, cache_size, limits.max_batch_tokens, longest),
            cost=cost,
        )

    def _estimate_memory(
        self,
        settings: Settings,
        cost: StepCost,
        groups: tuple[KVCacheGroup, ...],
        limits: BatchLimits,
    ) -> RankMemory:
        device = self.device
        step_span_bytes = 0
        if "prefill" in settings.roles:
            prefill_limits = resolve_batch_limits(settings, "prefill", device.is_gpu)
            rank_info = cost.parallel.rank_info(0)
            bytes_per_token = sum(group.bytes_per_token(rank_info) for group in groups)
            step_span_bytes = bytes_per_token * prefill_limits.max_batch_tokens
        working = resolve_staging_size(settings, step_span_bytes, device.is_gpu)
        working += limits.max_batch_tokens * max(s.buffer_bytes_per_token for s in cost.stages)
        working += limits.max_running * self._work.spec.vocab_size * _BYTES_PER_LOGIT
        budget = device.memory_bytes
        if device.shares_host_memory:
            budget = int(budget * (1 - HOST_FRACTION))
        if device.is_gpu:
            working += CONTEXT_BYTES + int(working_margin(budget))
        weights = max(stage.weight_bytes for stage in cost.stages)
        return RankMemory(weights, working, room=budget - weights - working)
