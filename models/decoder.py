"""The one decoder that every family shares.

Its passes do nothing but call ops on buffers that were allocated once, so a back end can record
a pass and replay it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..cache.storage import KVStorage, StorageView
from ..kernels.interface import ForwardBatch, Ops, PagedCache
from ..kernels.mesh import Mesh
from .layers.attention import AttentionModule
from .layers.feed_forward import ExpertsModule, MlpModule
from .layers.hyper_connections import Streams
from .layers.mla import LatentModule
from .layers.parallel import TensorParallelBlock, VocabParallel
from .layers.recurrent import DeltaModule, Mamba2Module
from .layers.workspace import ForwardPass, Module, RmsNorm, Workspace
from .loading.source import ModelSource
from .loading.weights import Weights, rank_reader, shape_reader
from .spec.blocks import Attention, Block, Experts, GatedDelta, Kda, LatentAttention, Mamba2, Mlp
from .spec.model import Branch, ModelSpec
from .spec.parallel import rank_spec


class Decoder:
    """A step has at most `max_tokens` tokens, at positions below `max_length`.

    It is the share of the rank at `storage.place`. All ranks of a layout make the same calls, but
    only those of the last stage call `logits`. A single rank needs no mesh.

    Given a bare ModelSpec, it is built without weights, for a back end on the meta device.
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
    ) -> None:
        place = storage.rank_info
        if not (mesh.rank_info == place if mesh else place.parallel.world_size == 1):
            raise ValueError(f"mesh: expected the one that was joined as {place}")
        if isinstance(source, ModelSource):
            spec, weights = source.spec, Weights(rank_reader(source, place), ops)
        else:
            spec, weights = source, Weights(shape_reader, ops)
        spec = rank_spec(spec, place)
        space = Workspace(ops, weights, mesh, spec.hidden_size, max_batch_tokens, max_model_len)
        self.spec, self.ops = spec, ops
        self.previous_stage, self.next_stage = (
            (mesh.previous_stage, mesh.next_stage) if mesh else (None, None)
        )
        self.vocabulary = (
            VocabParallel(spec.vocab_size, mesh.tp, space) if mesh and mesh.tp else ops
        )
        if not self.previous_stage:
            self.embedding = weights.linear(spec.embedding)
        if not self.next_stage:
            self.head = self.embedding if spec.head == spec.embedding else weights.linear(spec.head)
        self.branches: list[BranchModule] = []
        for done, (index, layer) in enumerate(zip(place.layers, spec.layers, strict=True), 1):
            for branch in (layer.mixer, layer.feed_forward):
                self.branches.append(BranchModule(branch, space, storage.layer(index)))
            if on_progress:
                on_progress(done / len(place.layers))
        self.streams = Streams(spec, space) if spec.streams else None
        self.norm = RmsNorm(spec.norm, space)
        self.hidden = space.buffer("hidden", spec.hidden_size, dtype=torch.float32)
        self.chosen = space.buffer("result", spec.hidden_size, dtype=torch.float32)
        self.normed = space.buffer("normed", spec.hidden_size)

    def forward(self, ids: Tensor, batch: ForwardBatch, cache_only: bool = False) -> None:
        """Run int32 ids[T] through this stage's layers, and write what they cache.

        With `cache_only`, no logits may follow: the last feed-forward, which caches nothing, is
        left out.
        """
        step = ForwardPass(self.ops, batch)
        hidden = step[self.hidden]
        residual = step[self.streams.between_layers] if self.streams else hidden
        if self.previous_stage:
            self.ops.eager(partial(self.previous_stage.receive, residual))
        else:
            self.vocabulary.embed(hidden, self.embedding, ids, self.spec.embedding_scale)
            if self.streams:
                self.streams.spread(step, hidden)
        if self.streams:
            self.streams(step, hidden, self.branches)
        else:
            for branch in self.branches[: -1 if cache_only and not self.next_stage else None]:
                branch(step, hidden, hidden, add=True)
        if self.next_stage:
            self.ops.eager(partial(self.next_stage.send, residual))
        elif self.streams:
            self.streams.average(step, hidden)

    def logits(self, out: Tensor, index: Tensor) -> None:
        """Write float32 out[S, vocab_size] for the tokens index[S] of the last forward pass."""
        chosen, normed = self.chosen[: len(index)], self.normed[: len(index)]
        self.ops.index_select(chosen, self.hidden, index)
        self.norm(normed, chosen)
        self.vocabulary.matmul(out, normed, self.head)


class BranchModule:
    def __init__(self, spec: Branch[Block], space: Workspace, cache: dict[str, PagedCache]) -> None:
        self.before = RmsNorm(spec.before, space)
        self.block = _load(spec.block, space, cache)
        if space.mesh and space.mesh.tp:
            self.block = TensorParallelBlock(self.block, space.mesh.tp)
        self.after = spec.after and RmsNorm(spec.after, space)
        self.normed = space.buffer("normed", space.hidden_size)
        self.result = space.buffer("result", space.hidden_size, dtype=torch.float32)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        normed = step[self.normed]
        self.before(normed, x)
        if self.after:
            self.block(step, step[self.result], normed, add=False)
            self.after(out, step[self.result], add)
        else:
            self.block(step, out, normed, add)


def _load(block: Block, space: Workspace, cache: dict[str, PagedCache]) -> Module:
    match block:
        case Attention():
            return AttentionModule(block, space, cache)
        case LatentAttention():
            return LatentModule(block, space, cache)
        case GatedDelta() | Kda():
            return DeltaModule(block, space, cache)
        case Mamba2():
            return Mamba2Module(block, space, cache)
        case Mlp():
            return MlpModule(block, space)
        case Experts():
            return ExpertsModule(block, space)
