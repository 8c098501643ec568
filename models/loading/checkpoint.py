"""The safetensors files of a model: where each tensor lies, and the model's fingerprint.

Headers are parsed here because the safetensors library does not give out byte offsets.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ...core.errors import ConfigError
from .quant_config import MODELOPT_FILE

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
ITEM_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}

# Wrappers nest the text model under these, in an order that depends on who saved it.
_TEXT_TENSOR = re.compile(
    r"(?:model\.|language_model\.)*((?:layers|embed_tokens|norm|lm_head)\..*)"
)
PREDICTOR_TENSOR = re.compile(r"(?:model\.|language_model\.)*(mtp\..*)")
_SAMPLES, _SAMPLE_BYTES = 4, 1024
# These say how a config was saved, and nothing about the model.
_INCIDENTAL = {"transformers_version", "_name_or_path", "dtype", "torch_dtype"}


@dataclass(frozen=True)
class TensorForm:
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class CheckpointTensor(TensorForm):
    file: Path
    start: int
    size: int

    def read(self, offsets: Iterable[int], size: int) -> Iterator[bytes]:
        with self.file.open("rb") as stream:
            for offset in offsets:
                stream.seek(self.start + offset)
                yield stream.read(min(size, self.size - offset))

    def same_values(self, other: CheckpointTensor) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        offsets = range(0, self.size, 1 << 20)
        pairs = zip(self.read(offsets, 1 << 20), other.read(offsets, 1 << 20), strict=True)
        return all(mine == theirs for mine, theirs in pairs)


class Header(NamedTuple):
    entries: dict[str, CheckpointTensor]
    metadata: dict[str, str]
    digest: str  # SHA-256


Checkpoint = Mapping[str, CheckpointTensor]
Cut = tuple[int | range, ...]


def read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{file}: expected a JSON object")
    return values


def read_settings(folder: Path) -> dict[str, Any]:
    """All that a folder says of its model outside the weights, as it is written."""
    settings = read_json(folder / "config.json")
    if (folder / MODELOPT_FILE).exists():
        settings[MODELOPT_FILE] = read_json(folder / MODELOPT_FILE)
    return settings


def weight_files(folder: Path, tensors: re.Pattern[str] = _TEXT_TENSOR) -> list[str]:
    """The files that hold the text model. As in transformers, a single file beats an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{folder / INDEX}: expected a weight_map from tensors to files")
    return sorted({file for name, file in files.items() if tensors.fullmatch(name)})


def read_checkpoint(folder: Path, tensors: re.Pattern[str] = _TEXT_TENSOR) -> Checkpoint:
    """The text model's tensors, by their names without a wrapper's prefix."""
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        raise ConfigError(
            f"{folder}: has neither {SINGLE} nor {INDEX}; "
            "weights in other formats (.bin, .pt, .gguf) are not supported"
        )
    entries: dict[str, CheckpointTensor] = {}
    for file in weight_files(folder, tensors):
        for name, entry in read_header(folder / file).entries.items():
            if match := tensors.fullmatch(name):
                first = entries.setdefault(match[1], entry)
                if first is not entry and not first.same_values(entry):
                    raise ConfigError(f"{folder}: holds two different tensors for {match[1]}")
    return entries


def read_header(file: Path) -> Header:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if 8 + length > size:
                raise ValueError("it ends before its header does")
            text = stream.read(length)
        header = json.loads(text)
        metadata, entries = dict(header.pop("__metadata__", None) or {}), {}
        for name, tensor in header.items():
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            if not 8 + length <= start <= stop <= size:
                raise ValueError(f"it has {size} bytes, but {name} ends at byte {stop}")
            dtype, shape = tensor["dtype"], tuple(tensor["shape"])
            if dtype in ITEM_BYTES and stop - start != math.prod(shape) * ITEM_BYTES[dtype]:
                raise ValueError(f"{name} has {stop - start} bytes, which does not fit its shape")
            entries[name] = CheckpointTensor(dtype, shape, file, start, stop - start)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{file}: truncated, or not a safetensors file: {error}") from None
    return Header(entries, metadata, hashlib.sha256(text).hexdigest())


def fingerprint(config: Mapping[str, Any], checkpoint: Checkpoint) -> str:
    """Hash the config as its file has it, and each tensor's name, form and a few byte ranges."""
    digest = xxhash.xxh3_128(json.dumps(_essential(config), sort_keys=True).encode())
    for name, entry in sorted(checkpoint.items()):
        digest.update(json.dumps([name, entry.dtype, entry.shape]).encode())
        last = max(0, entry.size - _SAMPLE_BYTES)
        offsets = sorted({last * index // (_SAMPLES - 1) for index in range(_SAMPLES)})
        for sample in entry.read(offsets, _SAMPLE_BYTES):
            digest.update(sample)
    return digest.hexdigest()


def _essential(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _essential(item) for key, item in value.items() if key not in _INCIDENTAL}
