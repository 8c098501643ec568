"""The safetensors files of a model: where each tensor lies, and whether they fit a description.

Headers are parsed here because the safetensors library does not give out byte offsets.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from ..core.dtypes import ITEM_SIZE
from ..core.errors import ConfigError
from .stored import Stored

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}

# Wrappers nest the text model under these, in an order that depends on who saved it.
_TEXT_TENSOR = re.compile(
    r"(?:model\.|language_model\.)*((?:layers|embed_tokens|norm|lm_head)\..*)"
)
_LAYER = re.compile(r"layers\.\d+\.")
_SAMPLES, _SAMPLE_BYTES = 4, 1024
# These say how a config was saved, and nothing about the model.
_INCIDENTAL = {"transformers_version", "_name_or_path", "dtype", "torch_dtype"}


@dataclass(frozen=True)
class Entry:
    file: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    start: int
    size: int

    def read(self, offsets: Iterable[int], size: int) -> Iterator[bytes]:
        with self.file.open("rb", buffering=0) as stream:
            for offset in offsets:
                stream.seek(self.start + offset)
                yield stream.read(min(size, self.size - offset))

    def same_values(self, other: Entry) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        offsets = range(0, self.size, 1 << 20)
        pairs = zip(self.read(offsets, 1 << 20), other.read(offsets, 1 << 20), strict=True)
        return all(mine == theirs for mine, theirs in pairs)


Checkpoint = Mapping[str, Entry]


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


def weight_files(folder: Path) -> list[str]:
    """The files that hold the text model. As in transformers, a single file beats an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{folder / INDEX}: expected a weight_map from tensors to files")
    return sorted({file for name, file in files.items() if _TEXT_TENSOR.fullmatch(name)})


def read_checkpoint(folder: Path) -> Checkpoint:
    """The text model's tensors, by their names without a wrapper's prefix."""
    if not (folder / SINGLE).exists() and not (folder / INDEX).exists():
        raise ConfigError(
            f"{folder}: has neither {SINGLE} nor {INDEX}; "
            "weights in other formats (.bin, .pt, .gguf) are not supported"
        )
    entries: dict[str, Entry] = {}
    for file in weight_files(folder):
        for name, entry in _read_header(folder / file).items():
            if match := _TEXT_TENSOR.fullmatch(name):
                first = entries.setdefault(match[1], entry)
                if first is not entry and not first.same_values(entry):
                    raise ConfigError(f"{folder}: holds two different tensors for {match[1]}")
    return entries


def _read_header(file: Path) -> dict[str, Entry]:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if 8 + length > size:
                raise ValueError("it ends before its header does")
            header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        entries = {}
        for name, tensor in header.items():
            start, stop = (8 + length + offset for offset in tensor["data_offsets"])
            if not 8 + length <= start <= stop <= size:
                raise ValueError(f"it has {size} bytes, but {name} ends at byte {stop}")
            shape = tuple(tensor["shape"])
            entries[name] = Entry(file, tensor["dtype"], shape, start, stop - start)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"{file}: truncated, or not a safetensors file: {error}") from None
    return entries


def check_tensors(checkpoint: Checkpoint, needed: Iterable[Stored], origin: str) -> None:
    shapes = {tensor.name: tensor.shape for tensor in needed}
    for name, shape in shapes.items():
        entry = checkpoint.get(name)
        if entry is None:
            raise ConfigError(f"{origin}: the tensor {name} is missing")
        where = f"{entry.file}: the tensor {name}"
        if entry.dtype not in DTYPES:
            raise ConfigError(f"{where} has dtype {entry.dtype}; supported: {', '.join(DTYPES)}")
        if entry.shape != shape:
            raise ConfigError(f"{where} has shape {entry.shape}, but the config implies {shape}")
        if entry.size != math.prod(shape) * ITEM_SIZE[DTYPES[entry.dtype]]:
            raise ConfigError(f"{where} has {entry.size} bytes, which does not fit its shape")
    # A bias or a scale that the config does not announce would otherwise be dropped unnoticed.
    # Further layers are no such sign: that is where multi-token predictors are kept.
    layers = {match[0] for name in shapes if (match := _LAYER.match(name))}
    for name in sorted(checkpoint.keys() - shapes.keys()):
        match = _LAYER.match(name)
        in_model = match[0] in layers if match else name != "lm_head.weight"
        if in_model and checkpoint[name].size and not name.endswith("rotary_emb.inv_freq"):
            raise ConfigError(f"{origin}: the config has no use for the tensor {name}")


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
