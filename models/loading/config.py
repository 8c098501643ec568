"""Turn a config.json into a ModelSpec. transformers fills in the defaults."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ..families import ALIASES, READERS, WRAPPERS
from ..families.common import Config
from ..spec.model import ModelSpec
from .checkpoint import read_json

# A multimodal wrapper's values for these keys override its text model's.
_INHERITED_KEYS = ("dtype", "tie_word_embeddings")


def read_config(file: Path, extra_model_types: Iterable[str] = ()) -> Config:
    """Read the text model's config, with transformers' defaults filled in and old keys renamed.

    `extra_model_types` are accepted although they cannot be served.
    """
    raw_config = read_json(file)
    if raw_config.get("model_type") not in list(extra_model_types):
        _check_model_type(raw_config.get("model_type"), [*READERS, *WRAPPERS, *ALIASES], str(file))
    architectures = raw_config.get("architectures") or []
    if not isinstance(architectures, list):
        architectures = [architectures]
    for name in architectures:
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ConfigError(f"{file}: the architecture {name} is not a causal language model")

    try:
        outer = _load_with_transformers(file, raw_config)
    except Exception as error:  # transformers' validators raise many unrelated types
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from None
    text = outer.text_config if "text_config" in outer.sub_configs else outer
    # With transformers' aliases added, a setting has the same name in nearly every family.
    aliases = {alias: getattr(text, alias, None) for alias in text.attribute_map}
    outer_values = outer.to_dict()
    inherited = {key: outer_values[key] for key in _INHERITED_KEYS if outer_values.get(key)}
    return text.to_dict() | aliases | inherited


def build_spec(config: Config, origin: str, tensor_names: Container[str] = ()) -> ModelSpec:
    """Describe the model of a config. Error messages begin with `origin`.

    For a family that can be stored in several ways, the checkpoint's `tensor_names` tell which.
    """
    _check_model_type(config.get("model_type"), list(READERS), origin)
    try:
        return READERS[config["model_type"]](config, tensor_names)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def fill_defaults(raw_config: Config, origin: str) -> Config:
    """Return a text model's config as transformers reads it, whatever its `architectures` are."""
    from transformers import CONFIG_MAPPING

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            config_class = CONFIG_MAPPING[raw_config["model_type"]]
            return config_class.from_dict(copy.deepcopy(dict(raw_config))).to_dict()
    except Exception as error:  # as in `read_config`
        raise ConfigError(f"{origin}: {' '.join(str(error).split())}") from None


def fill_vision_defaults(
    raw_config: Config, processor_class: str, settings: Config
) -> tuple[Config, Config]:
    """Return a multimodal config and its image processor's settings, as transformers reads them."""
    import transformers

    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            config_class = transformers.CONFIG_MAPPING[raw_config["model_type"]]
            config = config_class.from_dict(copy.deepcopy(dict(raw_config)))
            processor = getattr(transformers, processor_class).from_dict(copy.deepcopy(settings))
        return config.to_dict(), json.loads(processor.to_json_string())
    except Exception as error:  # as in `read_config`
        raise ConfigError(f"its image processor: {' '.join(str(error).split())}") from None


def _load_with_transformers(file: Path, raw_config: Config) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig  # takes seconds; workers never need it

    # Published configs use keys that transformers calls deprecated, which the user cannot help.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if original := ALIASES.get(raw_config["model_type"]):
            return CONFIG_MAPPING[original].from_dict({**raw_config, "model_type": original})
        if raw_config["model_type"] in CONFIG_MAPPING:
            return AutoConfig.from_pretrained(file, trust_remote_code=False)
        # This is a wrapper that transformers does not know, so load only the text model's config.
        text_config = raw_config.get("text_config")
        if not isinstance(text_config, dict) or "model_type" not in text_config:
            raise ConfigError("text_config: expected an object with a model_type")
        return AutoConfig.for_model(**text_config)


def _check_model_type(name: object, known_types: list[str], origin: str) -> None:
    if name not in known_types:
        supported = ", ".join(sorted(known_types))
        raise ConfigError(f"{origin}: model_type {name!r} is not supported; these are: {supported}")
