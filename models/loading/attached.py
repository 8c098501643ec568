"""What MTP heads and DFlash drafts have in common: both are attached to a target's last stage.

This module does not import torch.
"""

from __future__ import annotations

from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig, RankInfo
from ...core.settings import SpeculationSettings
from ..spec.parallel import check_parallel_config, weights_layout
from ..spec.tensor_parallel import shard_vocabulary
from ..spec.weight_map import Linear
from .dflash import DFlashSource, open_dflash
from .mtp import MtpSource, open_mtp
from .shards import read_manifest
from .source import ModelSource

AttachedDrafter = MtpSource | DFlashSource


def open_attached(speculation: SpeculationSettings, source: ModelSource) -> AttachedDrafter | None:
    """Open the MTP head or the DFlash draft that the settings ask for, if they ask for one."""
    try:
        if speculation.method == "dflash":
            return open_dflash(speculation.model, source)
        return open_mtp(source) if speculation.method == "mtp" else None
    except ConfigError as error:
        raise ConfigError(f"speculation: {error}") from None


def drafter_layout(drafter: AttachedDrafter, target: ParallelConfig) -> ParallelConfig:
    """Return a drafter's layout on the target's last stage. DCP splits no sliding window."""
    caches = [cache for layer in drafter.model.caches("float32") for cache in layer]
    return ParallelConfig(
        len(drafter.model.layers),
        tp=target.tp,
        dcp=target.dcp if any(cache.splits_by_token for cache in caches) else 1,
        expert_parallel=target.expert_parallel,
    )


def borrowed_embedding(source: ModelSource, rank_info: RankInfo) -> Linear:
    """Describe a rank's share of the target's embedding, which otherwise only stage 0 reads."""
    return shard_vocabulary(source.spec.embedding, source.spec.vocab_size, rank_info)


def check_attached(drafter: AttachedDrafter, source: ModelSource, target: ParallelConfig) -> None:
    """Refuse a layout that cannot split the drafter, or whose shards lack what it must read."""
    check_parallel_config(drafter.model, drafter_layout(drafter, target))
    if not source.sharded:
        return
    manifest = read_manifest(source.folder)
    layout = weights_layout(source.spec, target)
    if any(shards.has_drafter for shards in manifest.sets if shards.is_for(layout)):
        return
    is_tied = source.spec.head == source.spec.embedding
    has_embedding = target.pp == 1 or is_tied or drafter.model.embedding.parts
    if not (drafter.weights.folder and has_embedding):
        raise ConfigError(
            f"{source.folder}: the shards of this layout were written without a drafter; "
            "write them again with `kvspan shard --drafter`"
        )
