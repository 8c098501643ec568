"""From a config.json to a ModelSpec. Nothing else in models/ uses transformers."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from ..families import READERS, WRAPPERS
from ..families.common import Config
from ..spec.model import ModelSpec
from .checkpoint import read_json


def read_spec(path: str | Path) -> ModelSpec:
    """Describe a model from its config file or its folder. Its weights play no part."""
    path = Path(path)
    return describe(read_config(path / "config.json" if path.is_dir() else path), str(path))


def read_config(file: Path, other_types: Iterable[str] = ()) -> Config:
    """The text model's settings, with transformers' defaults filled in and old keys renamed.

    `other_types` are model types to read although they cannot be served.
    """
    written = read_json(file)
    _check_model_type(written.get("model_type"), [*READERS, *WRAPPERS, *other_types], str(file))
    names = written.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ConfigError(f"{file}: the architecture {name} is not a causal language model")

    try:
        outer = _load(file, written)
    except Exception as error:  # transformers' validators raise many unrelated types
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from None
    text = outer.text_config if "text_config" in outer.sub_configs else outer
    # With its aliases, a setting has the same name in nearly every family.
    config = text.to_dict() | {alias: getattr(text, alias, None) for alias in text.attribute_map}
    inherited = ("dtype", "tie_word_embeddings")
    return config | {
        key: value for key, value in outer.to_dict().items() if key in inherited and value
    }


def describe(config: Config, origin: str, tensors: Container[str] = ()) -> ModelSpec:
    """`tensors` names those of the checkpoint, for families that are stored in several ways."""
    _check_model_type(config.get("model_type"), list(READERS), origin)
    try:
        return READERS[config["model_type"]](config, tensors)
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def _load(file: Path, written: Config) -> Any:
    from transformers import CONFIG_MAPPING, AutoConfig  # takes seconds; workers never need it

    # Published configs use keys that it calls deprecated, which is no fault of the user's.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        if written["model_type"] in CONFIG_MAPPING:
            return AutoConfig.from_pretrained(file, trust_remote_code=False)
        text = written.get("text_config")  # a wrapper that it does not know
        if not isinstance(text, dict) or "model_type" not in text:
            raise ConfigError("text_config: expected an object with a model_type")
        return AutoConfig.for_model(**text)


def _check_model_type(name: object, known: list[str], origin: str) -> None:
    if name not in known:
        supported = ", ".join(sorted(known))
        raise ConfigError(f"{origin}: model_type {name!r} is not supported; these are: {supported}")
