"""A worker's resolved configuration, which is checked before any worker starts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ..cache.groups import KVCacheGroup, build_groups
from ..cache.keys import join_identity
from ..cache.pool import max_sequence_length
from ..cache.span_size import describe_group, span_bytes
from ..cache.spec import LayerCaches
from ..core.defaults import CPU_CACHE_SIZE, resolve_batch_limits, resolve_staging_size
from ..core.errors import ConfigError
from ..core.messages import Role
from ..core.parallel import ParallelConfig
from ..core.settings import RoleSettings, Settings, SpeculationSettings, StoreSettings
from ..models.loading.attached import AttachedDrafter, check_attached, open_attached
from ..models.loading.dflash import DFlashSource
from ..models.loading.source import ModelSource, open_model
from ..models.loading.vision import VisionSource
from ..models.spec.dflash import DFlashSpec
from ..models.spec.parallel import check_parallel_config
from ..transfer.staging.allocator import check_staging_size
from .step import MAX_CAPTURED_TOKENS

_LENGTH_MARGIN = 0.05
_DEFAULT_MAX_DRAFTS = 4


@dataclass(frozen=True)
class EngineOptions:
    """The settings that all workers of a deployment share."""

    # The tokens between two periodic saved states. None chooses it from the model's sizes.
    state_interval: int | None = 0
    # The time that a step may spend on prompts while answers are streaming.
    prompt_seconds: float | None = None
    hang_seconds: float | None = None  # The shortest deadline of a step. None goes by the device.
    batch_invariant: bool = False  # If set, a GPU uses no library kernels.
    events_with_tokens: bool = False
    snapshot_dir: Path | None = None
    snapshot_size: int = 0  # The largest snapshot file of one rank.
    store: StoreSettings = field(default_factory=StoreSettings)
    speculation: SpeculationSettings = field(default_factory=SpeculationSettings)
    worker_names: tuple[str, ...] = ()  # All the workers that the deployment starts with.
    kv_dtypes: tuple[str, ...] = ()  # The `kv_dtype` of each role.
    takes_images: bool = False
    # A worker whose steps can be this large sends spans layer by layer. Only tests lower it.
    min_layerwise_tokens: int = MAX_CAPTURED_TOKENS + 1
    producer_token: str | None = field(default=None, repr=False)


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
    attached: AttachedDrafter | None = None  # An MTP head or a DFlash draft.
    # Whether the vision tower is loaded at start-up, and not when a prompt first needs it.
    preloads_tower: bool = False
    min_model_len: int = 2  # How far `max_model_len` may be lowered to fit the cache.
    ranks_per_gpu: int = 1  # Set for each rank when it is placed: how many ranks share its GPU.
    # The tokenizer for grammars. With it, a worker has no need to import transformers.
    tokenizer_json: str | None = field(default=None, repr=False)

    @property
    def identity(self) -> str:
        """A name for all that decides a cache's contents, apart from its layout and `kv_dtype`."""
        drafter = self.attached.weights if self.attached else self.draft
        drafters = [drafter] if drafter else []
        vision = self.source.vision
        # The tower is left out of the sampled part, from which the keys of text begin too.
        vision_digests = [vision.digest] if isinstance(vision, VisionSource) else []
        return join_identity(
            sampled=[
                self.source.fingerprint,
                self.source.dtype,
                *(d.fingerprint for d in drafters),
            ],
            digests=[self.source.digest, *(d.digest for d in drafters), *vision_digests],
        )

    @property
    def roundings(self) -> tuple[str, ...]:
        """The lossy dtypes of cached rows. Those of every role count, as rows move between them."""
        kv_dtypes = {self.settings.kv_dtype, *self.options.kv_dtypes}
        return tuple(sorted(kv_dtypes - {"auto", "float32", self.source.dtype}))

    @property
    def vision(self) -> VisionSource | None:
        """The model's image input, unless it has none or the settings turn it off."""
        vision = self.source.vision
        return vision if self.options.takes_images and isinstance(vision, VisionSource) else None

    @property
    def max_step_tokens(self) -> int:
        """The most tokens in one step, which may overrun its budget to finish an image."""
        return self.max_batch_tokens + (self.vision.spec.max_overrun if self.vision else 0)

    @property
    def dflash(self) -> DFlashSpec | None:
        return self.attached.spec if isinstance(self.attached, DFlashSource) else None

    @property
    def max_drafts(self) -> int:
        """The most drafts for one request in one step. A block has one for each of its masks."""
        wanted = self.options.speculation.tokens
        if self.dflash:
            num_masks = self.dflash.block_size - 1
            return min(wanted or num_masks, num_masks)
        return wanted or _DEFAULT_MAX_DRAFTS

    @property
    def draft_caches(self) -> LayerCaches:
        """The caches of the drafter's layers, which follow the target's in every span."""
        if self.attached:
            return self.attached.caches(self.source.dtype)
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
            expert_parallel=self.settings.expert_parallel,
        )


def build_worker_configs(
    settings: Settings, source: ModelSource, on_gpu: bool = False
) -> dict[Role, WorkerConfig]:
    """Build each role's config, so that any request that the router accepts fits each role's cache.

    On a GPU, a `cache_size` of auto stays open. The ranks settle it (engine/executor/memory.py),
    and whoever started them then lowers `max_model_len` with `fit_to_measured_cache`.
    """
    model_limit = source.spec.max_positions
    max_model_len = settings.max_model_len or model_limit
    if max_model_len > model_limit:
        raise ConfigError(
            f"max_model_len: {max_model_len} is above the {model_limit} that the model allows"
        )
    options = _build_options(settings)
    draft = _open_draft_model(settings.speculation, source)
    attached = open_attached(settings.speculation, source)
    configs: dict[Role, WorkerConfig] = {}
    for role, role_settings in settings.roles.items():
        if not (role_settings.cache_size or on_gpu):
            role_settings = role_settings.model_copy(update={"cache_size": CPU_CACHE_SIZE})
        limits = resolve_batch_limits(settings, role, on_gpu)
        config = WorkerConfig(
            source=source,
            settings=role_settings,
            max_model_len=max_model_len,
            max_batch_tokens=limits.max_batch_tokens,
            max_running=limits.max_running,
            staging_size=0,  # It follows from both roles' configs.
            options=options,
            draft=draft,
            attached=attached,
            preloads_tower=role == "prefill" or "prefill" not in settings.roles,
            min_model_len=settings.max_model_len or 2,
        )
        if role_settings.expert_parallel and not source.spec.has_experts:
            raise ConfigError(f"{role}.expert_parallel: {source.name} has no experts")
        _check_parallel(role, source, config.parallel.target)
        if draft:
            _check_parallel(f"{role}: speculation.model", draft, config.parallel.drafter)
        _check_attached(role, config)
        max_model_len = _fit_max_model_len(role, config)
        configs[role] = config

    staging_size = resolve_staging_size(settings, _step_span_bytes(configs), on_gpu)
    for config in configs.values():
        check_staging_size(staging_size, config.groups)
    return {
        role: replace(config, max_model_len=max_model_len, staging_size=staging_size)
        for role, config in configs.items()
    }


def fit_to_measured_cache(config: WorkerConfig, cache_tokens: int) -> int:
    """Return the `max_model_len` for a started worker whose cache holds `cache_tokens` at most.

    The result leaves a margin, because a worker that starts later may find a little less memory.
    """
    if config.settings.cache_size:
        return config.max_model_len
    fitting = int(cache_tokens * (1 - _LENGTH_MARGIN))
    return min(config.max_model_len, max(fitting, config.min_model_len))


def _step_span_bytes(configs: dict[Role, WorkerConfig]) -> int:
    """Return the most cache that a prefill rank computes in one step, or 0 without that role."""
    if "prefill" not in configs:
        return 0
    config = configs["prefill"]
    span_groups = [describe_group(group) for group in config.groups]
    num_tokens = min(config.max_batch_tokens, config.max_model_len)
    even_share = int(span_bytes(span_groups, 0, num_tokens)) // config.parallel.world_size
    # A rank holds more than its even share where heads are replicated, as MLA's latent is.
    bytes_per_token = max(
        sum(group.bytes_per_token(rank_info) for group in config.groups)
        for rank_info in config.parallel.rank_infos()
    )
    return max(even_share, bytes_per_token * num_tokens)


def _build_options(settings: Settings) -> EngineOptions:
    router = settings.router
    # Without prefill workers, every prompt is decode's own work, and slowing it would gain nothing.
    has_prefill = "prefill" in settings.roles or settings.autoscale.prefill is not None
    throttled = has_prefill and router.disaggregate == "auto"
    worker_names = []
    for role, role_settings in settings.roles.items():
        worker_names += [f"{role}-{replica}" for replica in range(role_settings.replicas)]
    return EngineOptions(
        state_interval=settings.checkpoint_interval,
        prompt_seconds=router.local_prefill_ms / 1000 if throttled else None,
        hang_seconds=settings.cluster.hang_seconds,
        batch_invariant=settings.batch_invariant,
        events_with_tokens=router.cache_events is not None,
        snapshot_dir=settings.checkpoint_dir,
        snapshot_size=settings.checkpoint_size,
        store=settings.store,
        speculation=settings.speculation,
        worker_names=tuple(worker_names),
        kv_dtypes=tuple(role.kv_dtype for role in settings.roles.values()),
        takes_images=settings.images.max_count > 0,
        producer_token=router.producer_token.get_secret_value() if router.producer_token else None,
    )


def _open_draft_model(speculation: SpeculationSettings, source: ModelSource) -> ModelSource | None:
    if speculation.method != "draft_model":
        return None
    assert speculation.model
    try:
        return open_model(speculation.model, source.dtype, source.weights)
    except ConfigError as error:
        raise ConfigError(f"speculation: {error}") from None


def _check_attached(role: Role, config: WorkerConfig) -> None:
    if not config.attached:
        return
    try:
        check_attached(config.attached, config.source, config.parallel.target)
    except ConfigError as error:
        raise ConfigError(f"{role}: speculation: {error}") from None


def _check_parallel(where: str, source: ModelSource, parallel: ParallelConfig) -> None:
    try:
        check_parallel_config(source.spec, parallel)
        source.check_weights(parallel)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _fit_max_model_len(role: Role, config: WorkerConfig) -> int:
    """Lower `max_model_len` to the longest request that the role's cache holds."""
    size = config.settings.cache_size
    length = config.max_model_len
    if size is None:
        return length
    fitting = max_sequence_length(config.groups, size, config.max_step_tokens, limit=length)
    if fitting < config.min_model_len:
        raise ConfigError(
            f"{role}.cache_size: {size:,} bytes hold a request of at most "
            f"{fitting} tokens, not {length}; raise it, or lower max_model_len"
        )
    return fitting
