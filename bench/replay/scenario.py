"""The deployment that a replay simulates, and its workers' configs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from ...cache.groups import build_groups, round_up
from ...cache.retention import default_state_interval
from ...cache.spec import KVCacheSpec, LayerCaches, TensorSpec
from ...core.defaults import BatchLimits
from ...core.errors import ConfigError
from ...core.messages import Role
from ...core.settings import Settings
from ...engine.cost.profiles import DeviceProfile
from ...engine.cost.worker import WorkerEstimate, WorkerEstimator
from .timing import ConstantSpeeds, ModelledSteps
from .worker import SimulatedWorkerConfig

# attention_only is the prefix policy with a router that does not know about saved states.
ReplayPolicy = Literal["prefix", "least_loaded", "round_robin", "attention_only"]

# Without a model, a token takes 128 KiB of cache, as it does in Llama-3.1-8B.
_ANY_ATTENTION = ((KVCacheSpec("full", (TensorSpec("kv", 1, ("d",), (1 << 15,), "float32"),)),),)
_LIMITS = BatchLimits(max_batch_tokens=8192, max_running=512)  # Without a device.
_DEFAULT_CACHE_TOKENS = 320_000
_DEFAULT_LINK = 12.5e9


@dataclass(frozen=True)
class Hardware:
    """A device, and the settings that give each role its layout and limits on it."""

    estimator: WorkerEstimator
    settings: Settings


@dataclass(frozen=True)
class Scenario:
    """The deployment to simulate.

    Without `caches`, the model has full attention, and answers take no time. Without `hardware`,
    steps take their time from `prompt_speed` and `answer_speed`.
    """

    workers: int = 16
    cache_tokens: int | None = None  # By default 320,000, or what the hardware has room for.
    cache_size: int | None = None  # in bytes, in place of cache_tokens
    host_cache_size: int = 0
    store_size: int = 0
    store_speed: float = 2e9  # each worker's bytes a second
    caches: LayerCaches | None = None
    policy: ReplayPolicy = "prefix"
    routers: int = 1
    prefill_workers: int = 0  # in addition to `workers`
    disaggregate: Literal["auto", "always", "never"] = "auto"
    local_prefill_ms: float = 50
    pulls: bool = True  # whether workers pull each other's prefixes
    checkpoint_interval: int | None = None  # None chooses it from the model's sizes
    prompt_speed: float = 10_000  # each worker's prompt tokens a second
    answer_speed: float = 50  # each answer's tokens a second
    link: float | None = None  # each rank's bytes a second; by default the hardware's, or 100 Gb/s
    hardware: Hardware | None = None
    first_token_ms: float | None = None  # The objectives of a good request.
    per_token_ms: float | None = None

    @classmethod
    def of(cls, settings: Settings, estimator: WorkerEstimator) -> Scenario:
        """Describe the deployment of some settings on a device."""
        autoscale = settings.autoscale
        return cls(
            workers=settings.decode.replicas,
            caches=estimator.model.caches,
            policy=settings.router.policy,
            routers=settings.router.replicas,
            prefill_workers=settings.prefill.replicas if "prefill" in settings.roles else 0,
            disaggregate=settings.router.disaggregate,
            local_prefill_ms=settings.router.local_prefill_ms,
            checkpoint_interval=settings.checkpoint_interval,
            store_size=settings.store.size if settings.store.dir else 0,
            hardware=Hardware(estimator, settings),
            first_token_ms=autoscale.first_token_ms if autoscale.ranges else None,
            per_token_ms=autoscale.per_token_ms if autoscale.ranges else None,
        )

    @property
    def device(self) -> DeviceProfile | None:
        return self.hardware.estimator.device if self.hardware else None

    def build_config(self, role: Role, unit: int) -> SimulatedWorkerConfig:
        """Configure a role's workers, with the trace's block as both page and prefix unit."""
        groups = build_groups(self.caches or _ANY_ATTENTION, block_size=unit)
        interval = self.checkpoint_interval
        if interval is None:
            interval = default_state_interval(groups)
        config = SimulatedWorkerConfig(
            groups=groups,
            unit=unit,
            cache_size=0,
            timing=ConstantSpeeds(self.prompt_speed, self.answer_speed),
            limits=_LIMITS,
            host_size=self.host_cache_size,
            checkpoint_interval=round_up(interval, unit),
            bytes_per_second=self.link or _DEFAULT_LINK,
        )
        if self.hardware is None:
            return replace(config, cache_size=self._size_cache(config))

        estimator = self.hardware.estimator
        own = getattr(self.hardware.settings, role)
        estimate = estimator.estimate(self.hardware.settings, role)
        link = self.link or estimator.device.network_bytes_per_second
        config = replace(
            config,
            groups=build_groups(estimator.model.caches, unit, estimate.parallel, own.kv_dtype),
            cache_size=estimate.cache_size,
            timing=ModelledSteps(estimate.cost, estimate.limits.max_batch_tokens),
            limits=estimate.limits,
            host_size=self.host_cache_size or own.host_cache_size,
            bytes_per_second=link * estimate.parallel.world_size,
            transfer_seconds=estimator.device.transfer_seconds,
        )
        if self.cache_size or self.cache_tokens:
            config = replace(config, cache_size=self._size_cache(config))
        _check_fit(role, replace(estimate, cache_size=config.cache_size))
        return config

    def _size_cache(self, config: SimulatedWorkerConfig) -> int:
        if self.cache_size:
            return self.cache_size
        num_tokens = self.cache_tokens or _DEFAULT_CACHE_TOKENS
        full_groups = [group for group in config.groups if group.spec.reach == "full"]
        if not full_groups:
            raise ConfigError("this model's cache does not grow by the token, so give --cache-size")
        return sum(num_tokens // group.block_size * group.page_bytes for group in full_groups)


def _check_fit(role: Role, estimate: WorkerEstimate) -> None:
    if not estimate.fits:
        memory = estimate.memory
        raise ConfigError(
            f"a {role} worker does not fit on the {estimate.cost.device.name}: each rank has "
            f"{memory.weights / 1e9:,.1f} GB of weights, {memory.working / 1e9:,.1f} GB of working "
            f"memory and {estimate.cache_size / 1e9:,.1f} GB of cache; raise tp or pp"
        )
