"""Find a model, and refuse it early if it cannot be served. This module does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...cache.spec import LayerCaches
from ...core.dtypes import ITEM_SIZE
from ...core.errors import ConfigError
from ...core.file_digests import FileStamp, FolderContents, digest_files
from ...core.parallel import ParallelConfig
from ..families.common import Config
from ..spec.model import ModelSpec
from ..spec.parallel import weights_layout
from ..spec.weight_map import iter_weight_slices
from .checkpoint import (
    CONFIG_FILE,
    FLOAT_DTYPES,
    INDEX_FILE,
    SINGLE_FILE,
    Checkpoint,
    list_weight_files,
    read_checkpoint,
    read_raw_config,
    select_tensors,
)
from .config import build_spec, read_config
from .hub import download, fetch_tensor_forms
from .identity import compute_digest, compute_fingerprint, digest_weight_files
from .quant_config import MODELOPT_FILE, read_quant_formats
from .quant_layout import TensorCatalogue
from .shards import MANIFEST_FILE, open_shard, read_manifest
from .vision import NoVision, VisionSource, open_vision

# Patterns for the files that a model needs besides its weights. Keep them narrow: when offline, the
# hub's client refuses a cache that lacks any matching file.
SMALL_FILES = [
    CONFIG_FILE,
    "generation_config.json",
    MODELOPT_FILE,
    "chat_template.j*",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
    "tekken.json",
]

_NO_RANDOM_TOWER = NoVision("random weights have no vision tower")

Weights = Literal["checkpoint", "random"]


@dataclass(frozen=True)
class ModelSource:
    """A model that is on disk and has been checked."""

    name: str
    folder: Path
    spec: ModelSpec
    dtype: str
    fingerprint: str  # of samples of the weights; compare `digest` to tell two models apart
    digest: str
    # The digests of the weight files. A manifest of version 2 lists those of its shards itself.
    weight_digests: frozenset[str] = field(repr=False)
    small_files: FolderContents = field(compare=False, repr=False)
    revision: str | None = None  # the commit, if the model is from the hub
    sharded: bool = False  # whether `kvspan shard` wrote the folder
    weights: Weights = "checkpoint"
    # Whether random weights stand in for the hub's, whose headers can be read. See `open_model`.
    awaits_download: bool = False
    # The config as it is written, and the text model's as transformers reads it.
    raw_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    config: Config = field(default_factory=dict, compare=False, repr=False)
    vision: VisionSource | NoVision = field(default=_NO_RANDOM_TOWER, compare=False, repr=False)

    @property
    def caches(self) -> LayerCaches:
        return self.spec.caches(self.dtype)

    def check_weights(self, parallel: ParallelConfig) -> None:
        """Refuse a folder of shards that lacks a valid file for some rank. Reads only headers."""
        if self.sharded:
            manifest = read_manifest(self.folder)
            for rank_info in weights_layout(self.spec, parallel).rank_infos():
                open_shard(self.folder, manifest, rank_info)


class _WeightsSummary(NamedTuple):
    catalogue: TensorCatalogue
    fingerprint: str
    digest: str
    weight_digests: frozenset[str]
    may_tie_head: bool  # false if the checkpoint has an LM head that differs from the embedding
    checkpoint: Checkpoint | None = None  # unless the weights are shards


def open_model(
    name: str,
    dtype: str = "auto",
    weights: Weights = "checkpoint",
    revision: str | None = None,
    precheck: Callable[[ModelSource], object] | None = None,
) -> ModelSource:
    """Open a folder or a hub repository.

    Before any weights are downloaded, the config and the tensors' names and shapes are checked, and
    `precheck` is called on the same model with random weights, so that it may refuse it too.

    With random weights no weight file is read or downloaded, and `name` may also be a config file.
    """
    path = Path(name).expanduser()
    on_hub = not path.is_dir() and not (weights == "random" and path.is_file())
    if on_hub and (path.exists() or name.startswith(("/", ".", "~"))):
        raise ConfigError(f"{name}: no such folder")
    if revision and not on_hub:
        raise ConfigError(f"revision: is for a model on the hub, and {name} is on this machine")
    if on_hub:
        config_file = download(name, [*SMALL_FILES, INDEX_FILE], revision) / CONFIG_FILE
    else:
        config_file = path.resolve() / CONFIG_FILE if path.is_dir() else path.absolute()
    folder = config_file.parent
    small_files = FolderContents.record(folder, SMALL_FILES)

    raw_config = read_raw_config(folder, config_file.name)
    read_quant_formats(raw_config, name)  # to refuse unsupported ones early
    config = read_config(config_file)
    small_files.check()
    spec = build_spec(config, name)
    chosen_dtype = config.get("dtype") if dtype == "auto" else dtype
    if chosen_dtype is not None:
        check_dtype(chosen_dtype, name)

    source = ModelSource(
        name=name,
        folder=folder,
        spec=spec,
        dtype=chosen_dtype or "bfloat16",
        fingerprint=f"random-{compute_fingerprint(raw_config, {})}",
        digest=compute_digest(raw_config, ["random"]),
        weight_digests=frozenset(),
        small_files=small_files,
        revision=folder.name if on_hub else None,
        weights="random",
        raw_config=raw_config,
        config=config,
    )
    if weights == "checkpoint":
        if on_hub and not _has_weight_files(folder):
            _check_before_download(source, chosen_dtype, precheck)
            _download_weights(name, folder)
        source = _with_checkpoint(source, chosen_dtype)
    check_row_sizes(source.caches, name)
    return source


def _check_before_download(
    source: ModelSource, dtype: str | None, precheck: Callable[[ModelSource], object] | None
) -> None:
    """Refuse a hub model for whatever its small files and its weight files' headers show."""
    forms = fetch_tensor_forms(source.name, list_weight_files(source.folder), source.folder.name)
    if forms is not None:
        forms = select_tensors(forms)
        catalogue = TensorCatalogue(forms, read_quant_formats(source.raw_config, source.name))
        may_tie_head = not any(name.startswith("lm_head.") for name in forms)
        _, stored_dtype = _match_weights(source.config, catalogue, may_tie_head, source.name)
        source = replace(source, dtype=dtype or stored_dtype, awaits_download=True)
    check_row_sizes(source.caches, source.name)
    if precheck:
        precheck(source)


def _with_checkpoint(source: ModelSource, dtype: str | None) -> ModelSource:
    """Give a model the weights in its folder, in place of random ones."""
    name = source.name
    folder = source.folder
    sharded = (folder / MANIFEST_FILE).exists()
    summarise = _summarise_shards if sharded else _summarise_checkpoint
    summary = summarise(folder, source.raw_config, name)
    spec, stored_dtype = _match_weights(
        source.config, summary.catalogue, summary.may_tie_head, name, summary.checkpoint
    )
    on_hub = source.revision is not None
    return replace(
        source,
        spec=spec,
        dtype=dtype or stored_dtype,
        fingerprint=summary.fingerprint,
        digest=summary.digest,
        weight_digests=summary.weight_digests,
        sharded=sharded,
        weights="checkpoint",
        vision=open_vision(name, folder, source.raw_config, spec, on_hub=on_hub, sharded=sharded),
    )


def find_local_copy(source: ModelSource) -> ModelSource:
    """Open this node's copy of a model that was opened on another node, and refuse any other."""
    if source.weights == "random":
        return source
    name = str(source.folder) if source.folder.is_dir() else source.name
    revision = None if Path(name).expanduser().is_dir() else source.revision
    local = open_model(name, source.dtype, revision=revision)
    # A node needs only its own shards, so of version 1 it may have fewer, and another digest.
    has_same_shards = local.sharded and local.weight_digests & source.weight_digests
    if local.fingerprint != source.fingerprint or not (
        local.digest == source.digest or has_same_shards
    ):
        raise ConfigError(
            f"{local.folder} holds other weights or another config than "
            f"{source.folder} does where kvspan was started"
        )
    weight_digests = source.weight_digests if has_same_shards else local.weight_digests
    return replace(
        source,
        folder=local.folder,
        sharded=local.sharded,
        weight_digests=weight_digests,
        vision=_match_vision(source, local),
    )


def _match_vision(source: ModelSource, local: ModelSource) -> VisionSource | NoVision:
    """Return the local copy's image input, if the deployment has one, and refuse any other."""
    if isinstance(source.vision, NoVision):
        return source.vision
    if isinstance(local.vision, NoVision):
        raise ConfigError(f"{local.folder} takes no images: {local.vision.reason}")
    if local.vision.digest != source.vision.digest:
        raise ConfigError(
            f"{local.folder} holds another vision tower or image processor than "
            f"{source.folder} does where kvspan was started"
        )
    return local.vision


def _match_weights(
    config: Config,
    catalogue: TensorCatalogue,
    may_tie_head: bool,
    origin: str,
    checkpoint: Checkpoint | None = None,
) -> tuple[ModelSpec, str]:
    """Describe the model as its weights are stored, and return that and the embedding's dtype."""
    if not may_tie_head:
        config = {**config, "tie_word_embeddings": False}
    spec = build_spec(config, origin, catalogue.logical_names())
    spare_biases = catalogue.check(iter_weight_slices(spec), origin)
    for name in spare_biases:
        if checkpoint and not checkpoint[name].is_all_zeros():
            raise ConfigError(f"{origin}: the config has no use for the tensor {name}")
    embedding = catalogue.stored_slices(spec.embedding.parts[0])[0]
    return spec, FLOAT_DTYPES.get(catalogue.forms[embedding.name].dtype, "bfloat16")


def check_dtype(dtype: str, origin: str) -> None:
    if dtype not in ITEM_SIZE:
        raise ConfigError(f"{origin}: dtype {dtype} is not supported; use {', '.join(ITEM_SIZE)}")


def check_row_sizes(caches: LayerCaches, origin: str) -> None:
    """Refuse cached rows that are not whole 32-bit words, which is what checksums add up."""
    tensors = (tensor for layer in caches for cache in layer for tensor in cache.tensors)
    for tensor in tensors:
        if tensor.row_bytes % 4:
            raise ConfigError(
                f"{origin}: the cached {tensor.name} has an odd size, {tensor.width}, "
                f"which {tensor.dtype} does not support; use float32"
            )


def _has_weight_files(folder: Path) -> bool:
    return all((folder / file).exists() for file in list_weight_files(folder))


def _download_weights(name: str, folder: Path) -> None:
    # A repository whose weight files were merged into one may still have their old index. So if the
    # files that the index lists do not arrive, try the single file.
    for files in (list_weight_files(folder), [SINGLE_FILE]):
        if not _has_weight_files(folder):
            download(name, files, revision=folder.name, show_progress=True)


def _summarise_checkpoint(folder: Path, raw_config: Config, origin: str) -> _WeightsSummary:
    checkpoint = read_checkpoint(folder)
    weight_digests = frozenset(digest_weight_files(checkpoint.values()).values())
    return _WeightsSummary(
        catalogue=TensorCatalogue(checkpoint, read_quant_formats(raw_config, origin)),
        fingerprint=compute_fingerprint(raw_config, checkpoint),
        digest=compute_digest(raw_config, weight_digests),
        weight_digests=weight_digests,
        may_tie_head=not _has_separate_head(checkpoint),
        checkpoint=checkpoint,
    )


def _summarise_shards(folder: Path, raw_config: Config, origin: str) -> _WeightsSummary:
    """Summarise the original model that a folder of shards was made from."""
    manifest = read_manifest(folder)
    config_fingerprint = compute_fingerprint(raw_config, {})
    if config_fingerprint != compute_fingerprint(manifest.settings, {}):
        raise ConfigError(
            f"{folder}: config.json or {MODELOPT_FILE} has changed since the shards were written; "
            "edit the original model and split it again"
        )
    weight_digests = frozenset()
    if not manifest.digest:  # version 1 does not know the original's digest, so hash the shards
        files = (folder / str(name) for shards in manifest.sets for name in shards.file_names())
        stamps = {file: FileStamp.of(file) for file in files if file.exists()}
        weight_digests = frozenset(digest_files(stamps).values())
    return _WeightsSummary(
        catalogue=manifest.catalogue(origin),
        fingerprint=manifest.fingerprint,
        digest=manifest.digest or compute_digest(raw_config, weight_digests),
        weight_digests=weight_digests,
        may_tie_head=manifest.tied,
    )


def _has_separate_head(checkpoint: Checkpoint) -> bool:
    """Tell whether the stored LM head differs from the embedding.

    As in transformers, such a head is used even if the config says that the two are tied.
    """
    if "lm_head.weight_packed" in checkpoint or "lm_head.qweight" in checkpoint:
        return True
    head = checkpoint.get("lm_head.weight")
    embedding = checkpoint.get("embed_tokens.weight")
    return head is not None and embedding is not None and not head.same_values(embedding)
