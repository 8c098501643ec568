"""The DFlash drafter, which proposes a whole block of drafts in one pass.

Row `i` of its cache is computed from the target's hidden states of token `i` alone. A block's own
keys and values go into the rows after those, where the target's next step overwrites them.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..cache.storage import StorageView
from ..kernels.interface import ForwardBatch, PagedCache
from .decoder import BranchModule, Decoder
from .layers.draft_block import BlockBounds, ContextWriter, ConvolvedBlock, SelectorModule
from .layers.workspace import ForwardPass, RmsNorm, Workspace
from .spec.dflash import DFlashSpec
from .spec.model import ModelSpec


class DFlashDrafter:
    """A `Drafter` for which each sequence of a proposal is a block: a token, and then masks.

    `spec` is this rank's share. If there is a `selector`, it must score each row of the logits
    before that row is sampled.
    """

    def __init__(
        self,
        spec: DFlashSpec,
        target: Decoder,
        workspace: Workspace,
        cache: StorageView,
        max_logits: int,
    ) -> None:
        assert target.taps
        model = spec.model
        weights = workspace.weights
        caches = [cache.layer(layer) for layer in range(len(model.layers))]
        self.vocab_size = model.vocab_size
        self.selector = None
        if spec.selector:
            self.selector = SelectorModule(spec.selector, workspace, max_logits)
        self._spec = spec
        self._target = target
        self._taps = target.taps.values.flatten(1)
        self._write_context = ContextWriter(spec, workspace, caches)
        has_embedding = bool(model.embedding.parts)
        self._embedding = weights.linear(model.embedding) if has_embedding else target.embedding
        self._head = weights.linear(model.head) if model.head.parts else target.head
        num_taps = spec.convolutions[0].num_taps if spec.convolutions else 1
        self._bounds = BlockBounds(workspace, num_taps)
        self._branches = _load_branches(model, workspace, caches)
        for branch, convolution in zip(self._branches, spec.convolutions, strict=False):
            branch.block = ConvolvedBlock(branch.block, convolution, self._bounds, workspace)
        self._final_norm = RmsNorm(model.norm, workspace)

        self._hidden = workspace.buffer("hidden", model.hidden_size, dtype=torch.float32)
        self._selected = workspace.buffer("block output", model.hidden_size, dtype=torch.float32)
        self._normed = workspace.buffer("normed", model.hidden_size)

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        step = ForwardPass(self._target.ops, batch)
        self._write_context(step, step[self._taps])

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        ops = self._target.ops
        vocab_ops = self._target.vocab_ops
        causal_step = ForwardPass(ops, batch)
        self._bounds.locate(causal_step)
        visible_ends = causal_step[self._bounds.visible_ends]
        block_step = ForwardPass(ops, replace(batch, visible_ends=visible_ends))
        hidden = causal_step[self._hidden]
        vocab_ops.embed(hidden, self._embedding, ids, self._spec.model.embedding_scale)
        for position, branch in enumerate(self._branches):
            step = causal_step if self._spec.is_causal[position // 2] else block_step
            branch(step, hidden, hidden, add=True)

        selected = self._selected[: len(index)]
        normed = self._normed[: len(index)]
        ops.index_select(selected, hidden, index)
        self._final_norm(normed, selected)
        vocab_ops.matmul(logits, normed, self._head)
        self._scale_logits(logits)
        if self.selector:
            self.selector.keep_candidates(logits, normed)

    def _scale_logits(self, logits: Tensor) -> None:
        ops = self._target.ops
        scale = self._spec.logit_scale
        cap = self._spec.logit_cap
        if cap:
            ops.call("cap_logits", lambda: logits.mul_(scale / cap).tanh_().mul_(cap), launches=3)
        elif scale != 1:
            ops.call("scale_logits", lambda: logits.mul_(scale))


def _load_branches(
    model: ModelSpec, workspace: Workspace, caches: list[dict[str, PagedCache]]
) -> list[BranchModule]:
    return [
        BranchModule(branch, workspace, cache)
        for layer, cache in zip(model.layers, caches, strict=True)
        for branch in (layer.mixer, layer.feed_forward)
    ]
