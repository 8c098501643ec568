"""Find the weights of an MTP head or a DFlash draft. This module does not import torch.

Both drafters borrow the target's embedding and LM head, so neither is a model in its own right.
Their tensors are in a checkpoint, or in the weight shards of the target's last stage.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from .checkpoint import (
    INDEX_FILE,
    SINGLE_FILE,
    Checkpoint,
    TensorForm,
    list_weight_files,
    read_checkpoint,
    select_tensors,
)
from .hub import download, fetch_tensor_forms
from .identity import compute_digest, compute_fingerprint, digest_weight_files
from .quant_config import read_quant_formats
from .quant_layout import TensorCatalogue
from .shards import DrafterCopy, DrafterMethod, read_manifest
from .source import ModelSource


@dataclass(frozen=True)
class DrafterWeights:
    """Where a drafter's tensors are, and the hashes that identify them."""

    method: DrafterMethod
    name: str
    pattern: re.Pattern[str]  # matches its tensors, as in `read_checkpoint`
    # A DFlash draft has a folder and a config of its own. An MTP head has the target's.
    folder: Path | None = None
    raw_config: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    fingerprint: str = ""
    weight_digests: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def digest(self) -> str:
        return compute_digest(self.raw_config, self.weight_digests)

    def is_copied_as(self, copy: DrafterCopy | None) -> bool:
        """Tell whether weight shards that describe their drafter as `copy` hold this one."""
        return copy is not None and compute_digest(copy.settings, copy.digests) == self.digest

    def catalogue(
        self, source: ModelSource, forms: Mapping[str, TensorForm] | DrafterCopy
    ) -> TensorCatalogue:
        formats = read_quant_formats(self.raw_config or source.raw_config, self.name)
        if isinstance(forms, DrafterCopy):
            tensors = {name: TensorForm(*form) for name, form in forms.tensors.items()}
            return TensorCatalogue(tensors, formats)
        return TensorCatalogue(forms, formats)

    def locate(self, source: ModelSource) -> Checkpoint:
        """Locate the tensors in their checkpoint. Files that the hub cache lacks are downloaded."""
        folder = self.folder or source.folder
        if _is_in_hub_cache(folder):
            if not folder.is_dir():  # another node opened it, and has its cache elsewhere
                folder = download(self.name, [INDEX_FILE, SINGLE_FILE], folder.name)
            files = list_weight_files(folder, self.pattern)
            if not all((folder / file).exists() for file in files):
                download(self.name, files, revision=folder.name, show_progress=True)
        return read_checkpoint(folder, self.pattern)

    def preview(self, source: ModelSource) -> TensorCatalogue | None:
        """List the tensors without downloading them, or return None if the hub gives no headers."""
        folder = self.folder or source.folder
        files = list_weight_files(folder, self.pattern)
        if not _is_in_hub_cache(folder) or all((folder / file).exists() for file in files):
            return self.catalogue(source, read_checkpoint(folder, self.pattern))
        forms = fetch_tensor_forms(self.name, files, revision=folder.name)
        if forms is None:
            return None
        return self.catalogue(source, select_tensors(forms, self.pattern))


def find_carried_drafter(source: ModelSource, method: DrafterMethod) -> DrafterCopy | None:
    """Return the drafter of this method that a model's weight shards carry, if they carry one."""
    copy = read_manifest(source.folder).drafter if source.sharded else None
    return copy if copy and copy.method == method else None


def identify_drafter(
    weights: DrafterWeights, source: ModelSource
) -> tuple[DrafterWeights, TensorCatalogue | None]:
    """Fill in a drafter's hashes, and list its tensors unless the weights will stay random."""
    if source.weights == "random":
        catalogue = weights.preview(source) if source.awaits_download else None
        return replace(weights, fingerprint=compute_fingerprint(weights.raw_config, {})), catalogue
    if source.sharded and not weights.folder:
        copy = find_carried_drafter(source, weights.method)
        if not copy:
            raise ConfigError(
                f"{source.folder}: these weight shards carry no drafter for {weights.method}; "
                "`kvspan shard --drafter` writes shards that do"
            )
        digests = frozenset(copy.digests)
        weights = replace(weights, fingerprint=copy.fingerprint, weight_digests=digests)
        return weights, weights.catalogue(source, copy)
    checkpoint = weights.locate(source)
    weights = replace(
        weights,
        fingerprint=compute_fingerprint(weights.raw_config, checkpoint),
        weight_digests=frozenset(digest_weight_files(checkpoint.values()).values()),
    )
    return weights, weights.catalogue(source, checkpoint)


def _is_in_hub_cache(folder: Path) -> bool:
    return folder.parent.name == "snapshots"
