"""The decoder, which runs every model family.

A forward pass only calls ops, on buffers that were allocated once. So a back end can record a pass
and replay it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.storage import KVStorage, StorageView
from ..kernels.interface import ForwardBatch, Ops, PagedCache
from ..kernels.mesh import Mesh
from .layers.attention import AttentionModule
from .layers.attention_residuals import ResidualSums
from .layers.feed_forward import LatentMoeModule, MlpModule, MoeModule
from .layers.hyper_connections import ResidualStreams
from .layers.mla import MlaModule
from .layers.parallel import StageBoundary, TensorParallelBlock, VocabParallel
from .layers.recurrent import DeltaModule, Mamba2Module
from .layers.taps import HiddenTaps
from .layers.workspace import ForwardPass, Module, RmsNorm, SummedModule, Workspace
from .loading.source import ModelSource
from .loading.weights import WeightLoader, rank_reader, read_meta
from .spec.blocks import Attention, Block, Experts, GatedDelta, Kda, LatentAttention, Mamba2, Mlp
from .spec.model import Branch, ModelSpec
from .spec.parallel import rank_spec


class GivenEmbeddings(NamedTuple):
    """Embeddings that replace those of some of a step's tokens, such as an image's."""

    indices: Tensor  # [n] int64
    values: Tensor  # [n, hidden size] float32


class Decoder:
    """One rank's share of a model, with its weights loaded. `storage.rank_info` names the rank.

    All ranks of a worker make the same calls, except that only the last stage calls `logits`. A
    worker with a single rank needs no mesh. `on_progress` is told what fraction of the layers has
    been loaded. `logits` takes up to `max_logits` rows, by default as many as a step has tokens.

    On the last stage, `taps` holds the outputs of `tapped_layers` after each forward pass.

    If `source` is a bare ModelSpec, no weights are read. That is for a back end on the meta device.
    """

    def __init__(
        self,
        source: ModelSource | ModelSpec,
        ops: Ops,
        storage: KVStorage | StorageView,
        max_batch_tokens: int,
        max_model_len: int,
        mesh: Mesh | None = None,
        on_progress: Callable[[float], None] | None = None,
        max_logits: int | None = None,
        tapped_layers: Sequence[int] = (),
    ) -> None:
        rank_info = storage.rank_info
        mesh_fits = mesh.rank_info == rank_info if mesh else rank_info.parallel.world_size == 1
        if not mesh_fits:
            raise ValueError(f"mesh: expected the one that was joined as {rank_info}")
        if isinstance(source, ModelSource):
            weights = WeightLoader(rank_reader(source, rank_info, ops.device), ops)
            spec = rank_spec(source.spec, rank_info)
        else:
            weights = WeightLoader(read_meta, ops)
            spec = rank_spec(source, rank_info)
        workspace = Workspace(
            ops=ops,
            weights=weights,
            mesh=mesh,
            hidden_size=spec.hidden_size,
            max_batch_tokens=max_batch_tokens,
            max_model_len=max_model_len,
        )
        self.spec = spec
        self.ops = ops
        self.previous_stage = mesh.previous_stage if mesh else None
        self.next_stage = mesh.next_stage if mesh else None
        # What runs the embedding and the LM head.
        self.vocab_ops: Ops | VocabParallel = ops
        if mesh and mesh.tp:
            max_logits = 0 if self.next_stage else max_logits or max_batch_tokens
            self.vocab_ops = VocabParallel(spec.vocab_size, mesh.tp, workspace, max_logits)

        if not self.previous_stage:
            self.embedding = weights.linear(spec.embedding)
        if not self.next_stage:
            self.head = self.embedding if spec.head == spec.embedding else weights.linear(spec.head)
        self.branches: list[BranchModule] = []
        for position, layer in enumerate(spec.layers):
            index = rank_info.layers[position]
            cache = storage.layer(index)
            self.branches.append(BranchModule(layer.mixer, workspace, cache, cached_layer=index))
            self.branches.append(BranchModule(layer.feed_forward, workspace, cache))
            if on_progress:
                on_progress((position + 1) / len(spec.layers))
        self.streams = _build_streams(spec, workspace)
        self.norm = RmsNorm(spec.norm, workspace)
        self.rope_tables = workspace.rope_tables

        self.hidden = workspace.buffer("hidden", spec.hidden_size, dtype=torch.float32)
        streams = self.streams
        if self.previous_stage:
            self.inbound = StageBoundary(streams.inputs if streams else self.hidden, workspace)
        if self.next_stage:
            self.outbound = StageBoundary(streams.outputs if streams else self.hidden, workspace)
        self.taps = None
        if tapped_layers:
            residual = streams.outputs if streams else self.hidden
            self.taps = HiddenTaps(tapped_layers, rank_info.layers, residual, workspace)
        # `logits` borrows two of the branches' buffers.
        self.selected = workspace.buffer("block output", spec.hidden_size, dtype=torch.float32)
        self.normed = workspace.buffer("normed", spec.hidden_size)

    def forward(
        self,
        ids: Tensor,
        batch: ForwardBatch,
        cache_only: bool = False,
        given: GivenEmbeddings | None = None,
        on_layer_cached: Callable[[int], None] | None = None,
    ) -> None:
        """Run int32 ids[T] through this stage's layers, and write their caches.

        `cache_only` skips the model's last feed-forward block, which caches nothing. `logits` must
        not be called after such a pass. `on_layer_cached` gets each layer's index after the last op
        that writes its cache. It is no op, so a pass that is being recorded must not have one.
        """
        step = ForwardPass(self.ops, batch, on_layer_cached)
        hidden = step[self.hidden]
        if self.previous_stage:
            self.inbound.receive(step, self.previous_stage)
            if self.taps:
                self.taps.receive(step, self.previous_stage)
        else:
            self.vocab_ops.embed(hidden, self.embedding, ids, self.spec.embedding_scale)
            if given:
                self.ops.call("given_embeddings", lambda: hidden.index_copy_(0, *given))
            if self.streams:
                self.streams.copy_from(step, hidden)

        if self.streams:
            self.streams(step, hidden, self.branches, self.taps)
        else:
            skip_last = cache_only and not self.next_stage
            branches = self.branches[:-1] if skip_last else self.branches
            _add_branches(step, hidden, branches, self.taps)

        if self.next_stage:
            self.outbound.send(step, self.next_stage)
            if self.taps:
                self.taps.send(step, self.next_stage)
        elif self.streams:
            self.streams.merge_into(step, hidden)

    def logits(self, out: Tensor, index: Tensor) -> None:
        """Write float32 out[S, vocab_size] for the tokens index[S] of the last forward pass."""
        selected = self.selected[: len(index)]
        normed = self.normed[: len(index)]
        self.ops.index_select(selected, self.hidden, index)
        self.norm(normed, selected)
        self.vocab_ops.matmul(out, normed, self.head)


class BranchModule:
    """Runs a `Branch`: a block, the norms around it and, under TP, the all-reduce of its output."""

    def __init__(
        self,
        spec: Branch[Block],
        workspace: Workspace,
        cache: dict[str, PagedCache],
        cached_layer: int | None = None,
    ) -> None:
        self.cached_layer = cached_layer  # the layer whose cache the block writes, if it is a mixer
        self.pre_norm = RmsNorm(spec.pre_norm, workspace)
        self.block = _build_module(spec.block, workspace, cache)
        if workspace.mesh and workspace.mesh.tp:
            self.block = TensorParallelBlock(self.block, workspace.mesh.tp, workspace)
        self.post_norm = RmsNorm(spec.post_norm, workspace) if spec.post_norm else None
        self.normed = workspace.buffer("normed", workspace.hidden_size)
        self.output = workspace.buffer("block output", workspace.hidden_size, dtype=torch.float32)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        self.pre_norm(step[self.normed], x)
        self.run_block(step, out, add)

    def add_and_normalise(self, step: ForwardPass, residual: Tensor, norm: RmsNorm) -> None:
        """Add `run_block`'s output to the residual, and write the sum's `norm` to `normed`."""
        normed = step[self.normed]
        if isinstance(self.block, SummedModule) and not self.post_norm:
            terms, weights = self.block.compute_terms(step, normed)
            step.ops.add_rms_norm(normed, residual, terms, weights, norm.gain, norm.epsilon)
            self._report_cached(step)
        else:
            self.run_block(step, residual, add=True)
            norm(normed, residual)

    def run_block(self, step: ForwardPass, out: Tensor, add: bool) -> None:
        """Run all of the branch but its first norm, whose result must be in `normed`."""
        normed = step[self.normed]
        if self.post_norm:
            self.block(step, step[self.output], normed, add=False)
            self.post_norm(out, step[self.output], add)
        else:
            self.block(step, out, normed, add)
        self._report_cached(step)

    def _report_cached(self, step: ForwardPass) -> None:
        if step.on_layer_cached and self.cached_layer is not None:
            step.on_layer_cached(self.cached_layer)


def _add_branches(
    step: ForwardPass, residual: Tensor, branches: Sequence[BranchModule], taps: HiddenTaps | None
) -> None:
    """Add each branch to the residual in turn. All of them share the buffer `normed`."""
    branches[0].pre_norm(step[branches[0].normed], residual)
    for index, (branch, following) in enumerate(pairwise(branches)):
        branch.add_and_normalise(step, residual, following.pre_norm)
        if taps:
            taps.record(step, index)
    branches[-1].run_block(step, residual, add=True)
    if taps:
        taps.record(step, len(branches) - 1)


def _build_streams(spec: ModelSpec, workspace: Workspace) -> ResidualStreams | ResidualSums | None:
    """Build what takes the place of the single residual stream, if anything does."""
    if spec.num_streams:
        return ResidualStreams(spec, workspace)
    return ResidualSums(spec, workspace) if spec.layers[0].mixer.residual_attention else None


def _build_module(block: Block, workspace: Workspace, cache: dict[str, PagedCache]) -> Module:
    match block:
        case Attention():
            return AttentionModule(block, workspace, cache)
        case LatentAttention():
            return MlaModule(block, workspace, cache)
        case GatedDelta() | Kda():
            return DeltaModule(block, workspace, cache)
        case Mamba2():
            return Mamba2Module(block, workspace, cache)
        case Mlp():
            return MlpModule(block, workspace)
        case Experts(latent=None):
            return MoeModule(block, workspace)
        case Experts():
            return LatentMoeModule(block, workspace)
