"""The modules that only a DFlash draft has. In its passes, each sequence is one draft block.

Shapes: T tokens, W taps, G groups of C channels, N rows of logits, K candidates, R the codebooks'
rank.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import PagedCache
from ..spec.blocks import Attention, Rope
from ..spec.dflash import BlockConvolution, DFlashSpec, PathSelector
from ..spec.weight_map import EMPTY_LINEAR, Linear
from .workspace import ForwardPass, Module, RmsNorm, RotaryEmbedding, Workspace


class ContextWriter:
    """Caches every draft layer's keys and values for tokens that the target has computed."""

    def __init__(
        self, spec: DFlashSpec, workspace: Workspace, caches: list[dict[str, PagedCache]]
    ) -> None:
        self._caches = caches
        self._context_proj = workspace.weights.linear(spec.context_proj)
        self._context_norm = RmsNorm(spec.context_norm, workspace)
        self._key_norms = []
        self._ropes = []
        kv_proj = EMPTY_LINEAR  # All layers have the same input, so one matmul serves them.
        shapes = []
        for layer in spec.model.layers:
            block = layer.mixer.block
            assert isinstance(block, Attention) and block.qk_norms and isinstance(block.rope, Rope)
            kv_proj += Linear(block.qkv_proj.parts[1:], block.qkv_proj.biases[1:])
            shapes += [(block.num_kv_heads, block.head_size)] * 2
            self._key_norms.append(RmsNorm(block.qk_norms[1], workspace))
            self._ropes.append(RotaryEmbedding(block.rope, workspace))
        self._kv_proj = workspace.weights.linear(kv_proj)

        self._context = workspace.buffer("hidden", workspace.hidden_size, dtype=torch.float32)
        self._normed = workspace.buffer("normed", workspace.hidden_size)
        self._projected = workspace.buffer("context", sum(part.num_rows for part in kv_proj.parts))
        self._keys_and_values = workspace.split(self._projected, *shapes)

    def __call__(self, step: ForwardPass, taps: Tensor) -> None:
        ops = step.ops
        ops.matmul(step[self._context], taps, self._context_proj)
        self._context_norm(step[self._normed], step[self._context])
        ops.matmul(step[self._projected], step[self._normed], self._kv_proj)
        for layer, cache in enumerate(self._caches):
            keys = step[self._keys_and_values[2 * layer]]
            values = step[self._keys_and_values[2 * layer + 1]]
            self._key_norms[layer](keys, keys)
            self._ropes[layer](step, keys)
            ops.store(cache["key"], keys, step.batch)
            ops.store(cache["value"], values, step.batch)


class BlockBounds:
    """Where each token's block begins and ends. It is found on the device, to suit a graph."""

    def __init__(self, workspace: Workspace, num_taps: int) -> None:
        device = workspace.ops.device
        self._tokens = torch.arange(workspace.max_batch_tokens, dtype=torch.int32, device=device)
        self._tap_tokens = self._tokens[:, None] - torch.arange(num_taps, device=device)
        self.sources = self._tap_tokens.clamp(min=0)  # [T, W] the token that each tap reads
        self.is_outside = workspace.buffer("outside the block", num_taps, dtype=torch.bool)
        self.visible_ends = workspace.buffer("visible ends", dtype=torch.int32)

    def locate(self, step: ForwardPass) -> None:
        starts = step.batch.query_start_loc
        positions = step.batch.positions
        tokens = step[self._tokens]
        tap_tokens = step[self._tap_tokens]
        is_outside = step[self.is_outside]
        visible_ends = step[self.visible_ends]

        def locate() -> None:
            # The padding after the last sequence is counted to it. Its results are never read.
            blocks = torch.searchsorted(starts[1:-1], tokens, right=True)
            torch.lt(tap_tokens, starts[blocks][:, None], out=is_outside)
            torch.add(positions, starts[1:][blocks] - tokens, out=visible_ends)

        step.ops.call("locate_blocks", locate, launches=6)


class ConvolvedBlock:
    """A block between the two convolutions of a `BlockConvolution`."""

    def __init__(
        self, block: Module, spec: BlockConvolution, bounds: BlockBounds, workspace: Workspace
    ) -> None:
        self._block = block
        self._bounds = bounds
        hidden_size = workspace.hidden_size
        self._groups = (hidden_size // spec.group_size, spec.group_size)
        self._base_taps = workspace.weights.floats(spec.base_taps).unflatten(2, self._groups)
        self._corrections_proj = workspace.weights.linear(spec.corrections)
        self._corrections = workspace.buffer("tap corrections", 2 * spec.num_taps * self._groups[0])
        self._input = workspace.buffer("convolved input", hidden_size)
        self._output = workspace.buffer("block output", hidden_size, dtype=torch.float32)

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        step.ops.matmul(step[self._corrections], x, self._corrections_proj)
        self._convolve(step, step[self._input], x, side=0, add=False)
        self._block(step, step[self._output], step[self._input], add=False)
        self._convolve(step, out, step[self._output], side=1, add=add)

    def _convolve(self, step: ForwardPass, out: Tensor, x: Tensor, side: int, add: bool) -> None:
        base_taps = self._base_taps[side]  # [W, G, C]
        corrections = step[self._corrections].unflatten(1, (2, len(base_taps), -1, 1))[:, side]
        sources = step[self._bounds.sources]
        is_outside = step[self._bounds.is_outside][:, :, None]

        def convolve() -> None:
            inputs = x[sources].masked_fill_(is_outside, 0).unflatten(2, self._groups)
            result = ((base_taps + corrections) * inputs).sum(1).flatten(1)
            if add:
                out.add_(result)
            else:
                out.copy_(result)

        step.ops.call("block_convolution", convolve, launches=6)


class SelectorModule:
    """Runs a `PathSelector`. A pass keeps each row's candidates, which are then scored in turn."""

    def __init__(self, spec: PathSelector, workspace: Workspace, max_logits: int) -> None:
        ops = workspace.ops
        self._ops = ops
        self._gate_proj = workspace.weights.linear(spec.gate)
        self._predecessors = workspace.weights.floats(spec.predecessors).to(ops.dtype)
        self._successors = workspace.weights.floats(spec.successors).to(ops.dtype)
        rank = self._successors.shape[1]
        self._gates = torch.zeros(max_logits, rank, device=ops.device)
        self._logits = torch.zeros(max_logits, spec.top_k, device=ops.device)
        self._candidates = torch.zeros_like(self._logits, dtype=torch.int64)
        self._codes = torch.zeros(max_logits, spec.top_k, rank, device=ops.device)

    def keep_candidates(self, logits: Tensor, hidden: Tensor) -> None:
        """Move the K largest of each row of logits[N, V] aside, and leave only -inf there."""
        num_rows = len(logits)
        gates = self._gates[:num_rows]
        kept_logits = self._logits[:num_rows]
        candidates = self._candidates[:num_rows]
        codes = self._codes[:num_rows]

        def keep() -> None:
            torch.topk(logits, candidates.shape[1], out=(kept_logits, candidates))
            torch.mul(self._successors[candidates], gates[:, None], out=codes)
            logits.fill_(-torch.inf)

        self._ops.matmul(gates, hidden, self._gate_proj)
        self._ops.call("keep_candidates", keep, launches=5)

    def score(self, logits: Tensor, rows: slice, previous_tokens: Tensor) -> None:
        """Write the scores of some rows' candidates into those rows. This is not part of a pass."""
        matches = (self._codes[rows] * self._predecessors[previous_tokens][:, None]).sum(2)
        logits[rows].scatter_(1, self._candidates[rows], self._logits[rows] + matches)
