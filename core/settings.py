"""A deployment's settings, and their YAML file."""

from __future__ import annotations

import contextlib
import difflib
import functools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from .documents import overlay, read_assignments, read_document, read_list
from .errors import ConfigError
from .messages import Role
from .setting_types import (
    MAX_CACHE_SIZE,
    CacheSize,
    GiB,
    Integer,
    Location,
    MiB,
    Name,
    Names,
    Number,
    Origin,
    Port,
    Secret,
    Size,
    Word,
    parse_host,
    parse_traces_url,
)
from .variables import Expansion, KeyPath, UnsetVariable

MAX_REPLICAS = 1000  # of one role
_MAX_IMAGE_PIXELS = 89_000_000  # above this, Pillow takes a file for a decompression bomb
_Layer = tuple[str, Mapping[str, Any]]  # where some values came from, and the values


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RoleSettings(_Section):
    """The `prefill` or `decode` section: one role's replicas, parallelism and cache."""

    replicas: Integer = Field(default=1, ge=0)
    tp: Integer = Field(default=1, ge=1)
    pp: Integer = Field(default=1, ge=1)
    dcp: Integer = Field(default=1, ge=1)
    expert_parallel: bool = False
    kv_dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16", "fp8"], Word] = "auto"
    block_size: Integer = Field(default=16, gt=0, multiple_of=16)
    cache_size: CacheSize = None  # None means auto
    host_cache_size: Size = Field(default=0, ge=0, le=MAX_CACHE_SIZE)
    host_watermark: Number = Field(default=0.9, ge=0, le=1)
    node_labels: dict[str, str] = {}
    max_batch_tokens: Integer | None = Field(default=None, gt=0)  # None means the top-level key
    max_running: Integer | None = Field(default=None, gt=0)


class TransferSettings(_Section):
    """The `transfer` section: how KV moves between workers."""

    backend: Annotated[Literal["nixl", "ucx"], Word] = "nixl"
    require_rdma: bool = False
    staging_size: Size | None = Field(default=None, ge=64 << 10)


class RouterSettings(_Section):
    """The `router` section: its ports, placement policy and authentication."""

    replicas: Integer = Field(default=1, ge=1, le=64)
    node_labels: dict[str, str] = {}
    host: str = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 50051
    policy: Annotated[Literal["prefix", "least_loaded", "round_robin"], Word] = "prefix"
    disaggregate: Annotated[Literal["auto", "always", "never"], Word] = "auto"
    local_prefill_ms: Number = Field(default=50, gt=0)
    max_queue: Integer = Field(default=4096, ge=1)
    request_memory: Size = Field(default=4 << 30, gt=0)
    failover_seconds: Number = Field(default=60, ge=0)
    api_key: Secret = None
    admin_token: Secret = None
    producer_token: Secret = None
    check_producers: bool = False
    tls_certificate: Location | None = None
    tls_key: Location | None = None
    allow_no_key: bool = False
    public_metrics: bool = False
    allowed_origins: Annotated[tuple[Origin, ...], BeforeValidator(read_list)] = ()
    access_log: bool = True
    traces_endpoint: Annotated[str, AfterValidator(parse_traces_url)] | None = None
    cache_events: str | None = None
    cache_events_replay: Name | None = None
    cache_events_pod: Annotated[str, Field(pattern=r"^[^@\s]+$")] | None = None


class ClusterSettings(_Section):
    """The `cluster` section: which Ray cluster to use, and how long to wait for processes."""

    address: str | None = Field(default=None, min_length=1)
    mps: bool = False
    start_seconds: Number = Field(default=60, gt=0)
    hang_seconds: Number | None = Field(default=None, gt=0)  # None goes by the device
    restart_seconds: Number = Field(default=30, gt=0)
    stop_seconds: Number = Field(default=20, ge=0)


class SpeculationSettings(_Section):
    """The `speculation` section: how draft tokens are proposed."""

    method: Annotated[Literal["none", "ngram", "draft_model", "mtp", "dflash"], Word] = "none"
    model: str | None = Field(default=None, min_length=1)
    tokens: Integer | None = Field(default=None, ge=1, le=16)  # None goes by the method

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set and "method" not in self.model_fields_set:
            raise ValueError("method is required: ngram, draft_model, mtp or dflash")
        if self.method == "draft_model" and self.model is None:
            raise ValueError("model is required by the method draft_model")
        if self.method not in ("draft_model", "dflash") and self.model is not None:
            raise ValueError(f"model is for the methods draft_model and dflash, not {self.method}")
        return self


class ReplicaRange(_Section):
    """The fewest and the most workers that the autoscaler gives a role."""

    min: Integer = Field(default=1, ge=0, le=MAX_REPLICAS)
    max: Integer = Field(default=8, ge=1, le=MAX_REPLICAS)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, which is more than the max of {self.max}")
        return self

    def clamp(self, count: int) -> int:
        return min(max(count, self.min), self.max)


class AutoscaleSettings(_Section):
    """The `autoscale` section: the latency objectives, and the roles that scale to meet them."""

    first_token_ms: Number = Field(default=1000, gt=0)
    per_token_ms: Number = Field(default=50, gt=0)
    prefill: ReplicaRange | None = None
    decode: ReplicaRange | None = None
    # The share of its limits that a worker should use. The rest absorbs growth while another loads.
    utilization: Number = Field(default=0.8, gt=0, le=1)
    window_seconds: Number = Field(default=30, ge=1, le=3600)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model_fields_set and not self.ranges:
            raise ValueError("name a role to scale, as in decode: {min: 1, max: 4}")
        if self.decode and self.decode.min == 0:
            raise ValueError("decode.min must be at least 1")
        return self

    @property
    def ranges(self) -> dict[Role, ReplicaRange]:
        """The roles that scale."""
        ranges: dict[Role, ReplicaRange | None] = {"prefill": self.prefill, "decode": self.decode}
        return {role: limits for role, limits in ranges.items() if limits}


class ImageSettings(_Section):
    """The `images` section: the limits on a request's images, and where they may come from."""

    max_count: Integer = Field(default=32, ge=0)  # 0 turns images off
    max_bytes: Size = Field(default=20 * MiB, gt=0)
    max_pixels: Integer = Field(default=64_000_000, gt=0, le=_MAX_IMAGE_PIXELS)
    allowed_hosts: tuple[Annotated[str, AfterValidator(parse_host)], ...] = ()


class StoreSettings(_Section):
    """The `store` section: a folder that keeps prefixes for any worker and any deployment."""

    dir: Location | None = None
    size: Size = Field(default=64 * GiB, gt=0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "size" in self.model_fields_set and self.dir is None:
            raise ValueError("dir is required")
        return self


class Settings(_Section):
    """A deployment's settings. docs/configuration.md describes every key.

    A limit whose default depends on the device is None here. core/defaults.py resolves it.
    """

    model: str = Field(min_length=1)
    revision: Name | None = None
    served_model_name: Names = ()  # empty means `model`
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], Word] = "auto"
    weights: Annotated[Literal["checkpoint", "random"], Word] = "checkpoint"
    batch_invariant: bool = False
    max_model_len: Integer | None = Field(default=None, ge=2)
    chat_template: Location | None = None
    max_batch_tokens: Integer | None = Field(default=None, gt=0)
    prefill: RoleSettings = RoleSettings()
    decode: RoleSettings = RoleSettings()
    transfer: TransferSettings = TransferSettings()
    router: RouterSettings = RouterSettings()
    cluster: ClusterSettings = ClusterSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    images: ImageSettings = ImageSettings()
    store: StoreSettings = StoreSettings()
    autoscale: AutoscaleSettings = AutoscaleSettings()
    checkpoint_interval: Integer | None = Field(default=None, ge=0, multiple_of=16)
    checkpoint_dir: Location | None = None
    checkpoint_size: Size = Field(default=4 * GiB, gt=0)

    @property
    def roles(self) -> dict[Role, RoleSettings]:
        """The roles that get workers. Prefill gets none if no request would ever use them."""
        if self.prefill.replicas and self.router.disaggregate != "never":
            return {"prefill": self.prefill, "decode": self.decode}
        return {"decode": self.decode}

    def max_batch_tokens_of(self, role: Role) -> int | None:
        """Return the token budget that the settings give a role's steps, if they give one."""
        return getattr(self, role).max_batch_tokens or self.max_batch_tokens


def parse_settings(values: Mapping[str, Any], origin: str = "settings") -> Settings:
    """Validate nested values. `origin` tells where they came from, in error messages."""
    return _merge_and_validate([(origin, values)], expansion=None)


def load_settings(
    file: Path | None,
    overrides: Mapping[str, Any] | None = None,
    assignments: Sequence[str] = (),
    expansion: Expansion | None = None,
) -> Settings:
    """Load a settings file. `--set` assignments override it, and `overrides` override both.

    `${NAME}` is expanded in the result. Pass an `expansion` to learn which variables that took.
    """
    layers: list[_Layer] = [
        (str(file), read_document(file)) if file else ("settings", {}),
        ("--set", read_assignments(assignments)),
        ("options", overrides or {}),
    ]
    return _merge_and_validate(layers, expansion or Expansion())


def _merge_and_validate(layers: list[_Layer], expansion: Expansion | None) -> Settings:
    values: dict[str, Any] = {}
    for _, layer in layers:
        values = overlay(values, layer)
    for key, value in values.items():
        if value is None and _section_type(key):
            values[key] = {}  # a section with nothing under it is null in YAML
    try:
        settings = Settings.model_validate(expansion.expand(values) if expansion else values)
    except UnsetVariable as error:
        raise ConfigError(f"{_find_origin(layers, error.path)}: {error}") from None
    except ValidationError as error:
        written = expansion.written if expansion else {}
        problems = (
            f"{_find_origin(layers, problem['loc'])}: {_explain(problem, written)}"
            for problem in error.errors()
        )
        raise ConfigError("; ".join(problems)) from None
    if settings.autoscale.prefill and settings.router.disaggregate == "never":
        origin = _find_origin(layers, ("autoscale", "prefill"))
        raise ConfigError(f"{origin}: autoscale.prefill: router.disaggregate is never")
    settings = _start_within_ranges(settings)
    if settings.decode.replicas == 0:
        origin = _find_origin(layers, ("decode", "replicas"))
        raise ConfigError(f"{origin}: decode.replicas: at least one is needed")
    for role, role_settings in settings.roles.items():
        max_running = role_settings.max_running
        max_batch_tokens = settings.max_batch_tokens_of(role)
        if max_running and max_batch_tokens and max_running > max_batch_tokens:
            raise ConfigError(
                f"{_find_origin(layers, (role, 'max_running'))}: {role}.max_running: {max_running} "
                f"requests need a token each in every step, but max_batch_tokens is "
                f"{max_batch_tokens}; raise {role}.max_batch_tokens"
            )
    return settings


def _start_within_ranges(settings: Settings) -> Settings:
    """Bring the `replicas` of each role that scales into its range."""
    roles = {}
    for role, limits in settings.autoscale.ranges.items():
        role_settings = getattr(settings, role)
        replicas = limits.clamp(role_settings.replicas)
        roles[role] = role_settings.model_copy(update={"replicas": replicas})
    return settings.model_copy(update=roles)


def _find_origin(layers: list[_Layer], path: Sequence[Any]) -> str:
    """Return the origin of the last layer that sets a key."""
    for origin, values in reversed(layers):
        with contextlib.suppress(LookupError, TypeError):
            functools.reduce(operator.getitem, path, values)
            return origin
    return layers[0][0]


def _section_type(key: Any) -> type[_Section] | None:
    field = Settings.model_fields.get(key)
    return type(field.default) if field and isinstance(field.default, _Section) else None


def _known_keys() -> list[str]:
    keys = list(Settings.model_fields)
    for key in Settings.model_fields:
        section = _section_type(key)
        if section:
            keys += [f"{key}.{name}" for name in section.model_fields]
    return keys


def _explain(problem: Any, written: Mapping[KeyPath, str]) -> str:
    """Reword one of pydantic's errors. `written` has the values that variables went into."""
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key, _known_keys(), n=1, cutoff=0)[0]
        return f"{key}: unknown key; the nearest is {nearest}"
    if problem["type"] == "missing":
        return f"{key}: required"
    if problem["type"] == "model_type":
        return f"{key}: expected a section of keys and values"
    if problem["input"] is None:
        return f"{key}: has no value"
    cause = problem["msg"].removeprefix("Value error, ")
    if key in ("router.api_key", "router.admin_token", "router.producer_token") or _section_type(
        key
    ):
        return f"{key}: {cause}"  # the value may be, or contain, a secret
    if key == "router.traces_endpoint":
        return f"{key}: {cause}"  # it may contain a password
    for path, text in written.items():
        if all(ours == theirs for ours, theirs in zip(path, problem["loc"], strict=False)):
            return f"{key}: {cause}, got the value of {text!r}"  # which may be a secret
    return f"{key}: {cause}, got {problem['input']!r}"
