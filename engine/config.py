"""A worker's resolved configuration, which is checked before any worker starts."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..cache.groups import KVCacheGroup, build_groups
from ..cache.keys import join_identity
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

CPU_CACHE_SIZE = GiB  # What `cache_size: auto` means without a GPU.


@dataclass(frozen=True)
class EngineOptions:
    """The settings that all workers of a deployment share."""

    state_interval: int = 0  # The tokens between two saved window or recurrent states.
    # The time that a step may spend on prompts while answers are streaming.
    prompt_seconds: float | None = None
    events_with_tokens: bool = False
    snapshot_dir: Path | None = None
    snapshot_size: int = 0  # The largest snapshot file of one rank.
    speculation: SpeculationSettings = field(default_factory=SpeculationSettings)
    worker_names: tuple[str, ...] = ()  # All the workers that the deployment starts with.
    kv_dtypes: tuple[str, ...] = ()  # The `kv_dtype` of each role.


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that the workers of one role are built from."""

    source: ModelSource
    settings: RoleSettings
    max_model_len: int
    max_batch_tokens: int
    max_running: int
    staging_size: int
    options: EngineOptions = field(default_factory=EngineOptions)
    draft: ModelSource | None = None
    mtp: MtpSpec | None = None
    ranks_per_gpu: int = 1  # The largest number of ranks that share one GPU.

    @property
    def identity(self) -> str:
        """A name for all that decides a cache's contents, apart from its layout and `kv_dtype`."""
        drafter = self.draft or self.mtp
        drafters = [drafter] if drafter else []
        return join_identity(
            sampled=[
                self.source.fingerprint,
                self.source.dtype,
                *(d.fingerprint for d in drafters),
            ],
            digests=[self.source.digest, *(d.digest for d in drafters)],
        )

    @property
    def draft_caches(self) -> LayerCaches:
        """The caches of the drafter's layers, which follow the target's in every span."""
        if self.mtp:
            return self.mtp.caches(self.source.dtype)
        return self.draft.caches if self.draft else ()

    @cached_property
    def groups(self) -> tuple[KVCacheGroup, ...]:
        caches = self.source.caches + self.draft_caches
        return build_groups(caches, self.settings.block_size, self.parallel, self.settings.kv_dtype)

    @property
    def parallel(self) -> ParallelConfig:
        num_draft_layers = len(self.draft_caches)
        return ParallelConfig(
            num_layers=len(self.source.spec.layers) + num_draft_layers,
            tp=self.settings.tp,
            pp=self.settings.pp,
            dcp=self.settings.dcp,
            num_draft_layers=num_draft_layers,
        )


def build_worker_configs(
    settings: Settings, source: ModelSource, gpus: int = 0
) -> dict[Role, WorkerConfig]:
    """Build each role's config, so that any request that the router accepts fits each role's cache.

    With `gpus`, a `cache_size` of auto stays open. The ranks then settle and check it, in
    engine/executor/memory.py.
    """
    model_limit = source.spec.max_positions
    max_model_len = settings.max_model_len or model_limit
    if max_model_len > model_limit:
        raise ConfigError(
            f"max_model_len: {max_model_len} is above the {model_limit} that the model allows"
        )
    options = _build_options(settings)
    draft, mtp = _open_drafter(settings.speculation, source)
    num_ranks = sum(role.replicas * role.tp * role.pp for role in settings.roles.values())
    configs: dict[Role, WorkerConfig] = {}
    for role, role_settings in settings.roles.items():
        if not (role_settings.cache_size or gpus):
            role_settings = role_settings.model_copy(update={"cache_size": CPU_CACHE_SIZE})
        config = WorkerConfig(
            source=source,
            settings=role_settings,
            max_model_len=max_model_len,
            max_batch_tokens=settings.max_batch_tokens_of(role),
            max_running=settings.max_running_of(role),
            staging_size=settings.transfer.staging_size,
            options=options,
            draft=draft,
            mtp=mtp,
            ranks_per_gpu=-(-num_ranks // gpus) if gpus else 1,
        )
        _check_parallel(role, source, config.parallel.target)
        if draft:
            _check_parallel(f"{role}: speculation.model", draft, config.parallel.drafter)
        max_model_len = _fit_max_model_len(role, config, min_length=settings.max_model_len or 2)
        check_staging_size(config.staging_size, config.groups)
        configs[role] = config
    return {role: replace(config, max_model_len=max_model_len) for role, config in configs.items()}


def _build_options(settings: Settings) -> EngineOptions:
    router = settings.router
    # Without prefill workers, every prompt is decode's own work, and slowing it would gain nothing.
    throttled = "prefill" in settings.roles and router.disaggregate == "auto"
    worker_names = []
    for role, role_settings in settings.roles.items():
        worker_names += [f"{role}-{replica}" for replica in range(role_settings.replicas)]
    return EngineOptions(
        state_interval=settings.checkpoint_interval,
        prompt_seconds=router.local_prefill_ms / 1000 if throttled else None,
        events_with_tokens=router.cache_events is not None,
        snapshot_dir=settings.checkpoint_dir,
        snapshot_size=settings.checkpoint_size,
        speculation=settings.speculation,
        worker_names=tuple(worker_names),
        kv_dtypes=tuple(role.kv_dtype for role in settings.roles.values()),
    )


def _open_drafter(
    speculation: SpeculationSettings, source: ModelSource
) -> tuple[ModelSource | None, MtpSpec | None]:
    try:
        draft = None
        if speculation.model:
            draft = open_model(speculation.model, source.dtype, source.weights)
        mtp = open_mtp(source) if speculation.method == "mtp" else None
    except ConfigError as error:
        raise ConfigError(f"speculation: {error}") from None
    return draft, mtp


def _check_parallel(where: str, source: ModelSource, parallel: ParallelConfig) -> None:
    try:
        check_parallel_config(source.spec, parallel)
        source.check_weights(parallel)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _fit_max_model_len(role: Role, config: WorkerConfig, min_length: int) -> int:
    """Lower `max_model_len` to the longest request that the role's cache holds."""
    size = config.settings.cache_size
    length = config.max_model_len
    if size is None:
        return length
    fitting = max_sequence_length(config.groups, size, config.max_batch_tokens, limit=length)
    if fitting < min_length:
        raise ConfigError(
            f"{role}.cache_size: {size:,} bytes hold a request of at most "
            f"{fitting} tokens, not {length}; raise it, or lower max_model_len"
        )
    if fitting < length:
        log.info("max_model_len is %d, the most that %s.cache_size holds", fitting, role)
    return fitting
