"""Everything that a worker is built from, checked before any worker starts."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..cache.groups import KVCacheGroup, build_groups
from ..cache.pool import max_sequence_length
from ..cache.spec import LayerCaches
from ..core.errors import ConfigError
from ..core.messages import Role
from ..core.parallel import ParallelConfig
from ..core.settings import GiB, RoleSettings, Settings, SpeculationSettings
from ..models.loading.mtp import MtpSpec, open_mtp
from ..models.loading.source import ModelSource, open_model
from ..models.spec.parallel import check_parallel_config
from ..transfer.staging.allocator import check_staging_size

log = logging.getLogger(__name__)

MAX_SEATS = 256
CPU_CACHE_SIZE = GiB  # what `cache_size: auto` means without a GPU


@dataclass(frozen=True)
class EngineOptions:
    state_interval: int = 0
    prompt_seconds: float | None = None  # that a step may spend on prompts beside running answers
    events_with_tokens: bool = False
    snapshot_dir: Path | None = None
    snapshot_size: int = 0  # of each rank's file
    speculation: SpeculationSettings = field(default_factory=SpeculationSettings)
    worker_names: tuple[str, ...] = ()  # the names of all that the deployment starts with
    kv_dtypes: tuple[str, ...] = ()  # of all its roles


@dataclass(frozen=True)
class WorkerConfig:
    source: ModelSource
    settings: RoleSettings
    max_model_len: int
    max_batch_tokens: int
    staging_size: int
    options: EngineOptions = field(default_factory=EngineOptions)
    draft: ModelSource | None = None
    mtp: MtpSpec | None = None
    ranks_per_gpu: int = 1  # the most ranks that share one GPU

    @property
    def identity(self) -> str:
        """Of all that decides what a cache holds, but for its layout and its rounding."""
        drafter = self.draft or self.mtp
        own = f"{self.source.fingerprint}/{self.source.dtype}"
        return f"{own}/{drafter.fingerprint}" if drafter else own

    @property
    def draft_caches(self) -> LayerCaches:
        if self.mtp:
            return self.mtp.caches(self.source.dtype)
        return self.draft.caches if self.draft else ()

    @cached_property
    def groups(self) -> tuple[KVCacheGroup, ...]:
        own, caches = self.settings, self.source.caches + self.draft_caches
        return build_groups(caches, own.block_size, self.parallel, own.kv_dtype)

    @property
    def parallel(self) -> ParallelConfig:
        own, drafted = self.settings, len(self.draft_caches)
        return ParallelConfig(
            len(self.source.spec.layers) + drafted, own.tp, own.pp, own.dcp, drafted
        )

    @property
    def max_running(self) -> int:
        """How many sequences can run at once."""
        return min(MAX_SEATS, self.max_batch_tokens)


def build_worker_configs(
    settings: Settings, source: ModelSource, gpus: int = 0
) -> dict[Role, WorkerConfig]:
    """One per role. Any request that the router accepts fits each role's cache on its own.

    With `gpus`, a `cache_size` of auto stays open, for the ranks to settle and check (budget.py).
    """
    limit = source.spec.max_positions
    length = settings.max_model_len or limit
    if length > limit:
        raise ConfigError(f"max_model_len: {length} is above the {limit} that the model allows")
    sizes = length, settings.max_batch_tokens, settings.transfer.staging_size
    policy, drafters = _policy(settings), _drafters(settings.speculation, source)
    configs: dict[Role, WorkerConfig] = {}
    ranks = sum(own.replicas * own.tp * own.pp for own in settings.roles.values())
    tenants = -(-ranks // gpus) if gpus else 1
    for role, own in settings.roles.items():
        if not (own.cache_size or gpus):
            own = own.model_copy(update={"cache_size": CPU_CACHE_SIZE})
        configs[role] = config = WorkerConfig(source, own, *sizes, policy, *drafters, tenants)
        _check_layout(role, source, config.parallel.target)
        if config.draft:
            _check_layout(f"{role}: speculation.model", config.draft, config.parallel.drafter)
        length = _fitting_length(role, config, length, settings.max_model_len or 2)
        check_staging_size(config.staging_size, config.groups)
    return {role: replace(own, max_model_len=length) for role, own in configs.items()}


def _policy(settings: Settings) -> EngineOptions:
    router = settings.router
    # Without prefill workers, all prompts are decode's own work, and hurrying them pays.
    guarded = "prefill" in settings.roles and router.disaggregate == "auto"
    return EngineOptions(
        settings.checkpoint_interval,
        router.local_prefill_ms / 1000 if guarded else None,
        router.cache_events is not None,
        settings.checkpoint_dir,
        settings.checkpoint_size,
        settings.speculation,
        tuple(f"{role}-{n}" for role, own in settings.roles.items() for n in range(own.replicas)),
        tuple(own.kv_dtype for own in settings.roles.values()),
    )


def _drafters(
    wish: SpeculationSettings, source: ModelSource
) -> tuple[ModelSource | None, MtpSpec | None]:
    try:
        draft = open_model(wish.model, source.dtype) if wish.model else None
        return draft, open_mtp(source) if wish.method == "mtp" else None
    except ConfigError as error:
        raise ConfigError(f"speculation: {error}") from None


def _check_layout(where: str, source: ModelSource, layout: ParallelConfig) -> None:
    try:
        check_parallel_config(source.spec, layout)
        source.check_weights(layout)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _fitting_length(role: Role, config: WorkerConfig, length: int, least: int) -> int:
    if (size := config.settings.cache_size) is None:
        return length
    fitting = max_sequence_length(config.groups, size, config.max_batch_tokens, length)
    if fitting < least:
        raise ConfigError(
            f"{role}.cache_size: {size:,} bytes hold a request of at most "
            f"{fitting} tokens, not {length}; raise it, or lower max_model_len"
        )
    if fitting < length:
        log.info("max_model_len is %d, the most that %s.cache_size holds", fitting, role)
    return fitting
