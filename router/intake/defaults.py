"""The model as the router knows it, and the generation defaults in its folder."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ...core.errors import ConfigError, RequestError
from ...core.options import RequestOptions, check_options


@dataclass(frozen=True)
class ServedModel:
    name: str
    folder: Path  # holds config.json, the tokenizer's files and maybe generation_config.json
    vocab_size: int
    max_model_len: int


@dataclass(frozen=True)
class GenerationDefaults:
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


_File = TypeVar("_File", bound=_Config)


def read_generation_defaults(model: ServedModel, tokenizer_eos: int | None) -> GenerationDefaults:
    file = model.folder / "generation_config.json"
    generation = _read(file, _GenerationConfig)
    config = _read(model.folder / "config.json", _Config)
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

    eos = [tokenizer_eos]
    for source in (generation, config, config.text_config or config):
        ids = source.eos_token_id
        eos += ids if isinstance(ids, list) else [ids]
    return GenerationDefaults(
        temperature=1.0 if options.temperature is None else options.temperature,
        top_p=options.top_p or 1.0,
        top_k=options.top_k or 0,
        min_p=options.min_p or 0.0,
        repetition_penalty=options.repetition_penalty or 1.0,
        eos_token_ids=frozenset(i for i in eos if i is not None and 0 <= i < model.vocab_size),
    )


def _read(file: Path, shape: type[_File]) -> _File:
    try:
        # The standard parser, because some configs hold Infinity.
        return msgspec.convert(json.loads(file.read_bytes()), shape)
    except FileNotFoundError:
        return shape()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise ConfigError(f"{file}: {error}") from None
