"""Find a model, and refuse it now if it cannot be served. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..cache.geometry import LayerCaches
from ..core.dtypes import ITEM_SIZE
from ..core.errors import ConfigError
from .checkpoint import (
    DTYPES,
    INDEX,
    SINGLE,
    Checkpoint,
    check_tensors,
    fingerprint,
    read_checkpoint,
    read_json,
    weight_files,
)
from .config import QUANTISATION_KEYS, describe, read_config
from .families.common import Config
from .spec import ModelSpec
from .stored import tensors_of

# No wider than this: offline, the hub's client refuses a cache that lacks any file that matches.
_SMALL_FILES = [
    *("config.json", "generation_config.json", INDEX, "chat_template.j*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json"),
]


@dataclass(frozen=True)
class Source:
    """A model that is on disk and has been checked."""

    name: str
    folder: Path
    spec: ModelSpec
    dtype: str
    fingerprint: str

    @property
    def caches(self) -> LayerCaches:
        return self.spec.caches(self.dtype)


def open_model(name: str, dtype: str = "auto") -> Source:
    """Open a folder or a hub repository. Its config is checked before weights are downloaded."""
    local = Path(name).expanduser()
    on_hub = not local.is_dir()
    if on_hub and (local.exists() or name.startswith(("/", ".", "~"))):
        raise ConfigError(f"{name}: no such folder")
    folder = _download(name, _SMALL_FILES) if on_hub else local.resolve()

    config = read_config(folder / "config.json")
    describe(config, name)
    _refuse_quantised(config, name)
    wanted = config.get("dtype") if dtype == "auto" else dtype
    if wanted is not None and wanted not in ITEM_SIZE:
        raise ConfigError(f"{name}: dtype {wanted} is not supported; use {', '.join(ITEM_SIZE)}")

    if on_hub:
        # A repository whose shards were merged into one file may still have their index.
        for files in (weight_files(folder), [SINGLE]):
            if not all((folder / file).exists() for file in weight_files(folder)):
                _download(name, files, revision=folder.name)
    checkpoint = read_checkpoint(folder)
    if _has_own_head(checkpoint):
        config = {**config, "tie_word_embeddings": False}
    spec = describe(config, name, checkpoint)
    check_tensors(checkpoint, tensors_of(spec), name)
    dtype = wanted or DTYPES[checkpoint[spec.embedding.parts[0].name].dtype]
    _check_rows(spec.caches(dtype), name)
    mark = fingerprint(read_json(folder / "config.json"), checkpoint)
    return Source(name, folder, spec, dtype, mark)


def _download(name: str, files: list[str], revision: str | None = None) -> Path:
    """Fetch top-level files into the hub cache. If the hub is out of reach, use what is there."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=files, ignore_patterns="*/*"
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{name}: not a folder, and not available from the hub: {cause}"
        ) from None
    return Path(folder)


def _refuse_quantised(config: Config, origin: str) -> None:
    for key in QUANTISATION_KEYS:
        if settings := config.get(key):
            method = settings.get("quant_method", key) if isinstance(settings, dict) else settings
            raise ConfigError(f"{origin}: quantised weights ({method}) are not supported")


def _check_rows(caches: LayerCaches, origin: str) -> None:
    """Checksums are sums of 32-bit words."""
    for tensor in (t for layer in caches for geometry in layer for t in geometry.tensors):
        if tensor.row_bytes % 4:
            raise ConfigError(
                f"{origin}: the cached {tensor.name} has an odd size, {tensor.width}, "
                f"which {tensor.dtype} does not support; use float32"
            )


def _has_own_head(checkpoint: Checkpoint) -> bool:
    """Like transformers, believe a stored head that differs over a config that says "tied"."""
    head, embedding = checkpoint.get("lm_head.weight"), checkpoint.get("embed_tokens.weight")
    return head is not None and embedding is not None and not head.same_values(embedding)
