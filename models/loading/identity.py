"""The two hashes that identify a model. See "Identity" in docs/models.md.

The digest covers every byte, and decides whether two models are the same. The fingerprint only
samples the weights. Files on users' disks carry it, so its definition must never change.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from ...core.file_digests import changed_since_start, digest_files
from .checkpoint import Checkpoint, CheckpointTensor

_NUM_SAMPLES = 4
_SAMPLE_BYTES = 1024
# These keys say how a config was saved, and nothing about the model.
_INCIDENTAL_KEYS = {"transformers_version", "_name_or_path", "dtype", "torch_dtype"}


def compute_digest(raw_config: Mapping[str, Any], file_digests: Iterable[str]) -> str:
    """Hash the raw config and the digests of the weight files, whatever their names and order."""
    text = " ".join([_encode_config(raw_config), *sorted(file_digests)])
    return hashlib.sha256(text.encode()).hexdigest()


def digest_weight_files(tensors: Iterable[CheckpointTensor]) -> dict[Path, str]:
    """Return the digest of each file that holds one of these tensors."""
    return digest_files({tensor.file: tensor.stamp for tensor in tensors})


def check_weight_files(folder: Path, checkpoint: Checkpoint, expected: frozenset[str]) -> None:
    """Refuse a checkpoint unless its files have exactly the expected digests."""
    digests = digest_weight_files(checkpoint.values())
    if set(digests.values()) != expected:
        changed = (file for file, digest in digests.items() if digest not in expected)
        raise changed_since_start(next(changed, folder))


def compute_fingerprint(raw_config: Mapping[str, Any], checkpoint: Checkpoint) -> str:
    """Hash the raw config, and each tensor's name, dtype, shape and a few samples of its bytes."""
    digest = xxhash.xxh3_128(_encode_config(raw_config).encode())
    for name, tensor in sorted(checkpoint.items()):
        digest.update(json.dumps([name, tensor.dtype, tensor.shape]).encode())
        last_offset = max(0, tensor.num_bytes - _SAMPLE_BYTES)
        offsets = {last_offset * index // (_NUM_SAMPLES - 1) for index in range(_NUM_SAMPLES)}
        for sample in tensor.read(sorted(offsets), _SAMPLE_BYTES):
            digest.update(sample)
    return digest.hexdigest()


def _encode_config(raw_config: Mapping[str, Any]) -> str:
    return json.dumps(_without_incidental_keys(raw_config), sort_keys=True)


def _without_incidental_keys(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {
        key: _without_incidental_keys(item)
        for key, item in value.items()
        if key not in _INCIDENTAL_KEYS
    }
