"""A deployment's settings, and their YAML file."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
)

from .errors import ConfigError
from .messages import Role

MiB, GiB = 1 << 20, 1 << 30


def parse_size(value: Any) -> Any:
    """Bytes from `8GiB`, `8 GB` or `8g`. Only kB, MB, GB and TB count in thousands."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib|i|b)?|b)?", value.strip().lower())
    if not match:
        raise ValueError("expected a size such as 512MiB or 8GB")
    number, prefix, suffix = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1000 if suffix == "b" else 1024) ** power)


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `yes` and `off` so, and Python would count them
        raise ValueError("expected a number")
    return value


Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean), Field(allow_inf_nan=False)]
Size = Annotated[Integer, BeforeValidator(parse_size)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class RoleSettings(_Section):
    replicas: Integer = Field(default=1, ge=0)
    tp: Integer = Field(default=1, ge=1)
    pp: Integer = Field(default=1, ge=1)
    dcp: Integer = Field(default=1, ge=1)
    kv_dtype: Literal["auto", "float32", "bfloat16", "float16", "fp8"] = "auto"
    block_size: Integer = Field(default=16, gt=0, multiple_of=16)
    cache_size: Size = Field(default=GiB, gt=0, le=512 * GiB)
    host_cache_size: Size = Field(default=0, ge=0, le=512 * GiB)
    host_watermark: Number = Field(default=0.9, ge=0, le=1)
    node_labels: dict[str, str] = {}


class TransferSettings(_Section):
    backend: Literal["nixl", "ucx"] = "nixl"
    require_rdma: bool = False
    staging_size: Size = Field(default=256 * MiB, ge=64 << 10)


class RouterSettings(_Section):
    host: str = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 50051
    policy: Literal["prefix", "least_loaded", "round_robin"] = "prefix"
    disaggregate: Literal["auto", "always", "never"] = "auto"
    local_prefill_ms: Number = Field(default=50, gt=0)
    max_queue: Integer = Field(default=4096, ge=1)
    api_key: SecretStr | None = None
    admin_token: SecretStr | None = None
    tls_certificate: Location | None = None
    tls_key: Location | None = None
    allow_no_key: bool = False
    cache_events: str | None = None


class ClusterSettings(_Section):
    address: str | None = None
    mps: bool = False
    start_seconds: Number = Field(default=60, gt=0)
    stop_seconds: Number = Field(default=20, ge=0)


class SpeculationSettings(_Section):
    method: Literal["none", "ngram", "draft_model", "mtp"] = "none"
    model: str | None = Field(default=None, min_length=1)
    tokens: Integer = Field(default=4, ge=1, le=16)


class Settings(_Section):
    model: str = Field(min_length=1)
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    max_model_len: Integer | None = Field(default=None, ge=2)
    max_batch_tokens: Integer = Field(default=512, gt=0)
    prefill: RoleSettings = RoleSettings()
    decode: RoleSettings = RoleSettings()
    transfer: TransferSettings = TransferSettings()
    router: RouterSettings = RouterSettings()
    cluster: ClusterSettings = ClusterSettings()
    speculation: SpeculationSettings = SpeculationSettings()
    checkpoint_interval: Integer = Field(default=4096, ge=0, multiple_of=16)
    checkpoint_dir: Location | None = None
    checkpoint_size: Size = Field(default=4 * GiB, gt=0)

    @property
    def roles(self) -> dict[Role, RoleSettings]:
        """The roles that get workers. Prefill gets none if no request would ever use them."""
        if self.prefill.replicas and self.router.disaggregate != "never":
            return {"prefill": self.prefill, "decode": self.decode}
        return {"decode": self.decode}


def parse_settings(values: Mapping[str, Any], origin: str = "settings") -> Settings:
    # A section with nothing under it is null in YAML.
    values = {k: {} if v is None and _section(k) else v for k, v in values.items()}
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(_explain(problem) for problem in error.errors())
        raise ConfigError(f"{origin}: {problems}") from None
    if settings.decode.replicas == 0:
        raise ConfigError(f"{origin}: decode.replicas: at least one is needed")
    return settings


def load_settings(file: Path, overrides: Mapping[str, Any] | None = None) -> Settings:
    try:
        values = yaml.load(file.read_bytes(), _UniqueKeyLoader)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{file}: {error}") from None
    if not isinstance(values, dict | None):
        raise ConfigError(f"{file}: expected keys and values, such as `model: NAME`")
    return parse_settings({**(values or {}), **(overrides or {})}, str(file))


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    line = key.start_mark.line + 1
                    raise yaml.YAMLError(f"line {line}: {key.value} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _section(key: Any) -> type[_Section] | None:
    field = Settings.model_fields.get(key)
    return type(field.default) if field and isinstance(field.default, _Section) else None


def _known_keys() -> list[str]:
    keys = list(Settings.model_fields)
    return keys + [f"{k}.{inner}" for k in keys if (s := _section(k)) for inner in s.model_fields]


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key, _known_keys(), n=1, cutoff=0)[0]
        return f"{key}: unknown key; the nearest is {nearest}"
    if problem["type"] == "missing":
        return f"{key}: required"
    return f"{key}: {problem['msg'].removeprefix('Value error, ')}, got {problem['input']!r}"
