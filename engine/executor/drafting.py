"""Loads a rank's drafter, and samples the drafts of one that proposes whole blocks."""

from __future__ import annotations

import itertools

import numpy as np
import torch
from torch import Tensor

from ...cache.storage import KVStorage, StorageView
from ...kernels.device import upload
from ...kernels.mesh import Mesh
from ...models.decoder import Decoder
from ...models.dflash import DFlashDrafter
from ...models.drafters import Drafter, DraftModel, MtpDrafter
from ...models.layers.draft_block import SelectorModule
from ...models.layers.workspace import Workspace
from ...models.loading.attached import borrowed_embedding
from ...models.loading.mtp import MtpSource
from ...models.loading.weights import WeightLoader, drafter_reader, rank_reader
from ..config import WorkerConfig
from ..step import MAX_DRAFTS_PER_STEP, SchedulerOutput
from .sampler import Sampler, SampleRow


def load_drafter(
    config: WorkerConfig, target: Decoder, storage: KVStorage, mesh: Mesh | None
) -> Drafter | None:
    """Load the drafter, which lives on the last pipeline stage."""
    parallel = config.parallel
    if target.next_stage or not parallel.num_draft_layers:
        return None
    ops = target.ops
    rank_info = parallel.drafter.rank_info(storage.rank_info.tp_rank)
    cache = StorageView(storage, rank_info, first_layer=parallel.target.num_layers)
    mesh = mesh.with_rank_info(rank_info) if mesh else None
    if config.draft:
        decoder = Decoder(
            config.draft,
            ops,
            cache,
            max_batch_tokens=config.max_step_tokens,
            max_model_len=config.max_model_len,
            mesh=mesh,
            max_logits=config.max_running,
        )
        return DraftModel(decoder, config.max_step_tokens)

    drafter = config.attached
    assert drafter
    source = config.source
    target_rank = parallel.target.rank_info(storage.rank_info.rank)
    if target.previous_stage and not drafter.model.embedding.parts:
        reader = rank_reader(source, target_rank, ops.device)
        target.embedding = WeightLoader(reader, ops).linear(borrowed_embedding(source, target_rank))
    workspace = Workspace(
        ops=ops,
        weights=WeightLoader(drafter_reader(drafter.weights, source, target_rank, ops.device), ops),
        mesh=mesh,
        hidden_size=drafter.model.hidden_size,
        max_batch_tokens=config.max_step_tokens,
        max_model_len=config.max_model_len,
    )
    if isinstance(drafter, MtpSource):
        return MtpDrafter(drafter.share(rank_info), target, workspace, cache)
    max_logits = config.max_running + MAX_DRAFTS_PER_STEP
    return DFlashDrafter(drafter.share(rank_info), target, workspace, cache, max_logits)


class BlockDrafts:
    """The drafts of a step of blocks, in the order in which `SchedulerOutput` wants them back."""

    def __init__(self, step: SchedulerOutput) -> None:
        starts = [0, *itertools.accumulate(step.num_scheduled)][:-1]
        self.logits_indices: list[int] = []
        self._first_tokens = [step.token_ids[start] for start in starts]
        self._requests: list[int] = []
        self._rows: list[SampleRow] = []
        self._rows_by_offset: list[slice] = []
        for offset in range(1, max(step.num_proposals) + 1):
            first_row = len(self._rows)
            for index, count in enumerate(step.num_proposals):
                if offset <= count:
                    self.logits_indices.append(starts[index] + offset)
                    self._requests.append(index)
                    position = step.num_computed[index] + offset
                    self._rows.append(SampleRow(step.req_slots[index], position))
            self._rows_by_offset.append(slice(first_row, len(self._rows)))

    def sample(self, logits: Tensor, sampler: Sampler, selector: SelectorModule | None) -> Tensor:
        """Sample all drafts at once, or if there is a selector, each after the one before it."""
        if not selector:
            return sampler.sample_drafts(logits[: len(self._rows)], self._rows)
        last_tokens = upload(np.array(self._first_tokens, np.int32), logits.device)
        requests = upload(np.array(self._requests, np.int64), logits.device)
        drafts = []
        for rows in self._rows_by_offset:
            selector.score(logits, rows, last_tokens[requests[rows]])
            drafts.append(sampler.sample_drafts(logits[rows], self._rows[rows]))
            last_tokens[requests[rows]] = drafts[-1]
        return torch.cat(drafts)
