"""Find a model, and refuse it now if it cannot be served. Importing this does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ...cache.spec import LayerCaches
from ...core.dtypes import ITEM_SIZE
from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig
from ..spec.model import ModelSpec
from ..spec.weight_map import iter_weight_slices
from .checkpoint import (
    DTYPES,
    INDEX,
    SINGLE,
    Checkpoint,
    fingerprint,
    read_checkpoint,
    read_settings,
    weight_files,
)
from .config import describe, read_config
from .hub import download
from .quant_config import MODELOPT_FILE, read_formats
from .quant_layout import Catalogue
from .shards import MANIFEST, open_shard, read_manifest

# What a model needs beside its weights. No wider than this: offline, the hub's client refuses a
# cache that lacks any file that matches.
SMALL_FILES = [
    *("config.json", "generation_config.json", MODELOPT_FILE, "chat_template.j*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json"),
]


@dataclass(frozen=True)
class ModelSource:
    """A model that is on disk and has been checked."""

    name: str
    folder: Path
    spec: ModelSpec
    dtype: str
    fingerprint: str
    sharded: bool = False  # whether `kvspan shard` wrote the folder

    @property
    def caches(self) -> LayerCaches:
        return self.spec.caches(self.dtype)

    def check_weights(self, parallel: ParallelConfig) -> None:
        """From headers alone, refuse a folder of shards that lacks a good file for any rank."""
        if self.sharded:
            manifest = read_manifest(self.folder)
            for place in parallel.rank_infos():
                open_shard(self.folder, manifest, place)


def open_model(name: str, dtype: str = "auto") -> ModelSource:
    """Open a folder or a hub repository. Its config is checked before weights are downloaded."""
    local = Path(name).expanduser()
    on_hub = not local.is_dir()
    if on_hub and (local.exists() or name.startswith(("/", ".", "~"))):
        raise ConfigError(f"{name}: no such folder")
    folder = download(name, [*SMALL_FILES, INDEX]) if on_hub else local.resolve()

    sharded = (folder / MANIFEST).exists()
    read_formats(read_settings(folder), name)  # refuses the ones that do not load
    config = read_config(folder / "config.json")
    describe(config, name)
    wanted = config.get("dtype") if dtype == "auto" else dtype
    if wanted is not None and wanted not in ITEM_SIZE:
        raise ConfigError(f"{name}: dtype {wanted} is not supported; use {', '.join(ITEM_SIZE)}")

    if on_hub:
        # A repository whose shards were merged into one file may still have their index.
        for files in (weight_files(folder), [SINGLE]):
            if not all((folder / file).exists() for file in weight_files(folder)):
                download(name, files, revision=folder.name, progress=True)
    read = _read_shards if sharded else _read_original
    catalogue, mark, may_tie = read(folder, name)
    if not may_tie:
        config = {**config, "tie_word_embeddings": False}
    spec = describe(config, name, catalogue.names())
    catalogue.check(iter_weight_slices(spec), name)
    embedding = catalogue.pieces(spec.embedding.parts[0])[0]
    dtype = wanted or DTYPES.get(catalogue.forms[embedding.name].dtype, "bfloat16")
    check_rows(spec.caches(dtype), name)
    return ModelSource(name, folder, spec, dtype, mark, sharded)


def _read_original(folder: Path, origin: str) -> tuple[Catalogue, str, bool]:
    """The tensors, the fingerprint, and whether the head may be the embedding."""
    settings, checkpoint = read_settings(folder), read_checkpoint(folder)
    catalogue = Catalogue(checkpoint, read_formats(settings, origin))
    return catalogue, fingerprint(settings, checkpoint), not _has_own_head(checkpoint)


def _read_shards(folder: Path, origin: str) -> tuple[Catalogue, str, bool]:
    """The same of the model that the shards were cut from."""
    manifest = read_manifest(folder)
    if fingerprint(read_settings(folder), {}) != fingerprint(manifest.settings, {}):
        raise ConfigError(
            f"{folder}: config.json or {MODELOPT_FILE} has changed since the shards were written; "
            "edit the original model and split it again"
        )
    return manifest.catalogue(origin), manifest.fingerprint, manifest.tied


def check_rows(caches: LayerCaches, origin: str) -> None:
    """Checksums are sums of 32-bit words."""
    for tensor in (t for layer in caches for geometry in layer for t in geometry.tensors):
        if tensor.row_bytes % 4:
            raise ConfigError(
                f"{origin}: the cached {tensor.name} has an odd size, {tensor.width}, "
                f"which {tensor.dtype} does not support; use float32"
            )


def _has_own_head(checkpoint: Checkpoint) -> bool:
    """Like transformers, believe a stored head that differs over a config that says "tied"."""
    if "lm_head.weight_packed" in checkpoint:
        return True
    head, embedding = checkpoint.get("lm_head.weight"), checkpoint.get("embed_tokens.weight")
    return head is not None and embedding is not None and not head.same_values(embedding)
