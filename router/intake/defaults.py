"""The served model as the router knows it, and the generation defaults in the model's folder."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ...core.errors import ConfigError, RequestError
from ...core.file_digests import FolderContents
from ...core.options import RequestOptions, check_options
from ...core.settings import ImageSettings
from ...models.loading.vision import NoVision, VisionSource

_NO_VISION = NoVision("it has no vision tower")


@dataclass(frozen=True)
class ServedModel:
    """What the router needs to know about the model. It never loads the weights."""

    name: str
    folder: Path  # holds config.json, the tokenizer's files and maybe generation_config.json
    vocab_size: int
    max_model_len: int
    files: FolderContents | None = None  # those files, as they were when the deployment started
    # What a producer's model is compared with. See `ModelSource`.
    digest: str = ""
    weight_digests: frozenset[str] = frozenset()
    drafter_has_cache: bool = False
    vision: VisionSource | NoVision = _NO_VISION
    image_settings: ImageSettings = field(default_factory=ImageSettings)
    aliases: tuple[str, ...] = ()  # other names that clients may ask for
    path: str | None = None  # the hub name or folder that it was loaded from
    chat_template: str | None = None  # Jinja source that replaces the model's own

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that clients may ask for. Replies and metrics carry the first."""
        return (self.name, *self.aliases)

    def check_files(self) -> None:
        """Raise a ConfigError if what was just read from the folder may be another model's."""
        if self.files:
            self.files.check()


@dataclass(frozen=True)
class GenerationDefaults:
    """The sampling options that apply where a request gives none."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    eos_token_ids: frozenset[int]


class _Config(Struct):
    eos_token_id: int | list[int] | None = None
    text_config: _Config | None = None


class _GenerationConfig(_Config):
    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


_ConfigT = TypeVar("_ConfigT", bound=_Config)


def read_generation_defaults(model: ServedModel, tokenizer_eos: int | None) -> GenerationDefaults:
    """Read the defaults from generation_config.json. Raises ConfigError.

    The EOS ids are those of that file, config.json and the tokenizer together.
    """
    file = model.folder / "generation_config.json"
    generation = _read_config(file, _GenerationConfig)
    config = _read_config(model.folder / "config.json", _Config)
    options = RequestOptions(
        temperature=0.0 if generation.do_sample is False else generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        min_p=generation.min_p,
        repetition_penalty=generation.repetition_penalty,
    )
    try:
        check_options(options, model.vocab_size)
    except RequestError as error:
        raise ConfigError(f"{file}: {error}") from None

    eos_ids = [tokenizer_eos]
    for source in (generation, config, config.text_config or config):
        ids = source.eos_token_id
        eos_ids += ids if isinstance(ids, list) else [ids]
    valid_eos_ids = (eos for eos in eos_ids if eos is not None and 0 <= eos < model.vocab_size)
    return GenerationDefaults(
        temperature=1.0 if options.temperature is None else options.temperature,
        top_p=options.top_p or 1.0,
        top_k=options.top_k or 0,
        min_p=options.min_p or 0.0,
        repetition_penalty=options.repetition_penalty or 1.0,
        eos_token_ids=frozenset(valid_eos_ids),
    )


def _read_config(file: Path, config_type: type[_ConfigT]) -> _ConfigT:
    try:
        # Some configs hold Infinity, which only the standard library's parser accepts.
        return msgspec.convert(json.loads(file.read_bytes()), config_type)
    except FileNotFoundError:
        return config_type()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{file}: {error}") from None
