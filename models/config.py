"""From a config.json to a ModelSpec. Nothing else in models/ uses transformers."""

from __future__ import annotations

from collections.abc import Container
from pathlib import Path

from ..core.errors import ConfigError
from .checkpoint import read_json
from .families import READERS, WRAPPERS
from .families.common import Config
from .spec import ModelSpec

QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")


def read_spec(path: str | Path) -> ModelSpec:
    """Describe a model from its config file or its folder. Its weights play no part."""
    path = Path(path)
    return describe(read_config(path / "config.json" if path.is_dir() else path), str(path))


def read_config(file: Path) -> Config:
    """The text model's settings, with transformers' defaults filled in and old keys renamed."""
    written = read_json(file)
    _check_model_type(written.get("model_type"), [*READERS, *WRAPPERS], str(file))
    names = written.get("architectures") or []
    for name in names if isinstance(names, list) else [names]:
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise ConfigError(f"{file}: the architecture {name} is not a causal language model")

    from transformers import AutoConfig  # takes seconds, and workers never need it

    try:
        outer = AutoConfig.from_pretrained(file, trust_remote_code=False)
    except Exception as error:  # its validators raise many unrelated types
        raise ConfigError(f"{file}: {' '.join(str(error).split())}") from None
    text = outer.text_config if outer.model_type in WRAPPERS else outer
    # With its aliases, a setting has the same name in nearly every family.
    config = text.to_dict() | {alias: getattr(text, alias, None) for alias in text.attribute_map}
    inherited = ("dtype", "tie_word_embeddings", *QUANTISATION_KEYS)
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


def _check_model_type(name: object, known: list[str], origin: str) -> None:
    if name not in known:
        supported = ", ".join(sorted(known))
        raise ConfigError(f"{origin}: model_type {name!r} is not supported; these are: {supported}")
