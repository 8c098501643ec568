"""A model's safetensors files, and where each tensor is in them."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...core import safetensors_io
from ...core.errors import ConfigError
from ...core.file_digests import FileStamp, open_unchanged
from .quant_config import MODELOPT_FILE

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# By the names that safetensors gives to dtypes.
FLOAT_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
ITEM_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}

# Multimodal wrappers nest the text model under these prefixes, in an order that depends on which
# program saved it. Each pattern's group is a tensor's name without them.
_TEXT_TENSOR = re.compile(
    r"(?:model\.|language_model\.)*"
    r"((?:layers|embed_tokens|norm|lm_head|output_attn_res_norm|output_attn_res_proj)\..*)"
)
MTP_TENSOR = re.compile(r"(?:model\.|language_model\.)*(mtp\..*)")

_COMPARE_BYTES = 1 << 20


@dataclass(frozen=True)
class TensorForm:
    """The dtype and shape of a stored tensor."""

    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class CheckpointTensor(TensorForm):
    """A stored tensor, and where its bytes are."""

    file: Path
    stamp: FileStamp  # the version of the file that the other fields describe
    start: int
    num_bytes: int

    def read(self, offsets: Iterable[int], max_bytes: int) -> Iterator[bytes]:
        """Yield the bytes at each offset into the tensor, stopping at the tensor's end."""
        with open_unchanged(self.file, self.stamp) as stream:
            for offset in offsets:
                stream.seek(self.start + offset)
                yield stream.read(min(max_bytes, self.num_bytes - offset))

    def is_all_zeros(self) -> bool:
        (data,) = self.read([0], self.num_bytes)
        return data == bytes(self.num_bytes)

    def same_values(self, other: CheckpointTensor) -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        offsets = range(0, self.num_bytes, _COMPARE_BYTES)
        chunks = self.read(offsets, _COMPARE_BYTES)
        other_chunks = other.read(offsets, _COMPARE_BYTES)
        return all(left == right for left, right in zip(chunks, other_chunks, strict=True))


class CheckpointHeader(NamedTuple):
    """The header of one weight file."""

    tensors: dict[str, CheckpointTensor]
    metadata: dict[str, str]
    digest: str  # see `digest_header`


Checkpoint = Mapping[str, CheckpointTensor]


def read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object, and raise a ConfigError that names the file if that fails."""
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{file}: not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{file}: expected a JSON object")
    return values


def read_raw_config(folder: Path, file_name: str = CONFIG_FILE) -> dict[str, Any]:
    """Read a config as it is written, and add ModelOpt's config under that file's name."""
    raw_config = read_json(folder / file_name)
    # ModelOpt's file applies only to the config.json beside it.
    if file_name == CONFIG_FILE and (folder / MODELOPT_FILE).exists():
        raw_config[MODELOPT_FILE] = read_json(folder / MODELOPT_FILE)
    return raw_config


def list_weight_files(folder: Path, pattern: re.Pattern[str] = _TEXT_TENSOR) -> list[str]:
    """Name the files that hold the matching tensors, which by default are the text model's.

    As in transformers, a single file takes precedence over an index.
    """
    index_file = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index_file.exists():
        return [SINGLE_FILE]
    files = read_json(index_file).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise ConfigError(f"{index_file}: expected a weight_map from tensors to files")
    return sorted({file for name, file in files.items() if pattern.fullmatch(name)})


def read_checkpoint(folder: Path, pattern: re.Pattern[str] = _TEXT_TENSOR) -> Checkpoint:
    """Locate the matching tensors, and key them by their names without a wrapper's prefix."""
    if not (folder / SINGLE_FILE).exists() and not (folder / INDEX_FILE).exists():
        raise ConfigError(
            f"{folder}: has neither {SINGLE_FILE} nor {INDEX_FILE}; "
            "weights in other formats (.bin, .pt, .gguf) are not supported"
        )
    checkpoint: dict[str, CheckpointTensor] = {}
    for file in list_weight_files(folder, pattern):
        for full_name, tensor in read_header(folder / file).tensors.items():
            match = pattern.fullmatch(full_name)
            if not match:
                continue
            name = match[1]
            first = checkpoint.setdefault(name, tensor)
            if first is not tensor and not first.same_values(tensor):
                raise ConfigError(f"{folder}: holds two different tensors for {name}")
    return checkpoint


def select_tensors(
    forms: Mapping[str, TensorForm], pattern: re.Pattern[str] = _TEXT_TENSOR
) -> dict[str, TensorForm]:
    """Keep the matching tensors, keyed as `read_checkpoint` keys them."""
    matches = map(pattern.fullmatch, forms)
    return {match[1]: forms[match[0]] for match in matches if match}


def read_header(file: Path) -> CheckpointHeader:
    """Read a weight file's header, and check each tensor's size and position in the file."""
    tensors = {}
    try:
        stamp = FileStamp.of(file)
        header = safetensors_io.read_header(file)
        for name, (info, start) in header.locate_tensors().items():
            item_bytes = ITEM_BYTES.get(info.dtype)
            if item_bytes and info.num_bytes != math.prod(info.shape) * item_bytes:
                raise ValueError(f"{name} has {info.num_bytes} bytes, which does not fit its shape")
            tensors[name] = CheckpointTensor(
                info.dtype,
                info.shape,
                file=file,
                stamp=stamp,
                start=start,
                num_bytes=info.num_bytes,
            )
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file}: truncated, or not a safetensors file: {error}") from None
    return CheckpointHeader(tensors, header.metadata, digest_header(header.encoded))


def digest_header(encoded: bytes) -> str:
    """Return the SHA-256 of a safetensors header's JSON, without the length before it."""
    return hashlib.sha256(encoded[safetensors_io.LENGTH_BYTES :]).hexdigest()
