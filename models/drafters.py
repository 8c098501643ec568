"""The drafters for speculative decoding that have weights, apart from DFlash (dflash.py).

A drafter runs on a worker's last stage, and keeps a cache beside the target model's. Row `i` of
that cache depends only on tokens [0, i], with no look-ahead. So it is stored, transferred and
resumed at the same positions as the target's cache, as extra layers of the same span.
"""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ..cache.spec import HIDDEN
from ..cache.storage import StorageView
from ..kernels.interface import ForwardBatch
from .decoder import BranchModule, Decoder
from .layers.workspace import ForwardPass, RmsNorm, Workspace
from .loading.mtp import MtpSpec


class Drafter(Protocol):
    """A model that proposes draft tokens. Like a decoder's, its passes only call ops."""

    vocab_size: int

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        """Extend the drafter's cache with the tokens that the target has just computed."""
        ...

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        """Run tokens that the target has not seen, and write logits for the tokens at `index`."""
        ...


class DraftModel:
    """A drafter that is a separate, smaller model.

    Its vocabulary may be padded to a different size than the target's, so token ids are clamped.
    """

    def __init__(self, decoder: Decoder, max_batch_tokens: int) -> None:
        self.vocab_size = decoder.spec.vocab_size
        self._decoder = decoder
        self._ids = torch.zeros(max_batch_tokens, dtype=torch.int32, device=decoder.ops.device)

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        clamped = self._ids[: len(ids)]
        max_id = self.vocab_size - 1
        self._decoder.ops.call("clamp_ids", lambda: torch.clamp(ids, max=max_id, out=clamped))
        self._decoder.forward(clamped, batch)

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        self.extend(ids, batch)
        self._decoder.logits(logits, index)


class MtpDrafter:
    """A drafter that is the target's multi-token prediction (MTP) head.

    Its input for token `i` includes the final hidden state of token `i - 1`. That state is the
    target's if the target has computed the token, and otherwise the head's own.
    """

    def __init__(
        self, mtp: MtpSpec, target: Decoder, workspace: Workspace, cache: StorageView
    ) -> None:
        spec = mtp.model
        hidden_size = spec.hidden_size
        self.vocab_size = spec.vocab_size
        self._target = target
        self._hidden_cache = cache.layer(0)[HIDDEN]
        (layer,) = spec.layers
        self._mixer = BranchModule(layer.mixer, workspace, cache.layer(0))
        self._feed_forward = BranchModule(layer.feed_forward, workspace, cache={})
        self._fc = workspace.weights.linear(mtp.fc)
        self._embedding_norm = RmsNorm(mtp.embedding_norm, workspace)
        self._hidden_norm = RmsNorm(mtp.hidden_norm, workspace)
        self._final_norm = RmsNorm(spec.norm, workspace)

        self._hidden = workspace.buffer("hidden", hidden_size, dtype=torch.float32)
        self._final_hidden = workspace.buffer("final hidden", hidden_size)
        self._selected = workspace.buffer("selected", hidden_size)
        self._fc_input = workspace.buffer("fc input", 2 * hidden_size)
        self._embedding_half, self._hidden_half = workspace.split(
            self._fc_input, hidden_size, hidden_size
        )

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        step = ForwardPass(self._target.ops, batch)
        final_hidden = step[self._final_hidden]
        self._target.norm(final_hidden, step[self._target.hidden])
        step.ops.store(self._hidden_cache, final_hidden[:, None], batch)
        self._run_through_mixer(step, ids)

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        step = ForwardPass(self._target.ops, batch)
        hidden = step[self._hidden]
        final_hidden = step[self._final_hidden]
        selected = self._selected[: len(index)]
        self._run_through_mixer(step, ids)
        self._feed_forward(step, hidden, hidden, add=True)
        self._final_norm(final_hidden, hidden)
        step.ops.store(self._hidden_cache, final_hidden[:, None], batch)
        step.ops.index_select(selected, final_hidden, index)
        self._target.vocab_ops.matmul(logits, selected, self._target.head)

    def _run_through_mixer(self, step: ForwardPass, ids: Tensor) -> None:
        """Run the head as far as its attention, which is enough to write its keys and values."""
        hidden = step[self._hidden]
        self._target.vocab_ops.embed(hidden, self._target.embedding, ids, scale=1.0)
        self._embedding_norm(step[self._embedding_half], hidden)
        step.ops.call(
            "previous_hidden", lambda: self._read_previous_hidden(hidden, step.batch), launches=12
        )
        self._hidden_norm(step[self._hidden_half], hidden)
        step.ops.matmul(hidden, step[self._fc_input], self._fc)
        self._mixer(step, hidden, hidden, add=True)

    def _read_previous_hidden(self, out: Tensor, batch: ForwardBatch) -> None:
        """Read the cached hidden state of each token's predecessor, or zeros at position 0."""
        cache = self._hidden_cache
        rows_per_page = cache.data.shape[2]
        rows = (batch.positions - 1).clamp(min=0)
        pages = cache.block_table[batch.token_req_slots, rows // rows_per_page]
        out.copy_(cache.data[pages, 0, rows % rows_per_page])
        out.masked_fill_((batch.positions == 0)[:, None], 0)
