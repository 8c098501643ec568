"""The drafters that run on a worker's last stage, and keep a cache beside the target's.

Row `i` of that cache depends on tokens [0, i] alone, with no look-ahead. So it is stored, moved and
resumed at the same positions as the target's, as some more layers of the same span.
"""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from ..cache.spec import HIDDEN
from ..cache.storage import StorageView
from ..kernels.interface import ForwardBatch, Ops
from ..kernels.mesh import Mesh
from .decoder import BranchModule, Decoder
from .layers.workspace import ForwardPass, RmsNorm, Workspace
from .loading.mtp import MtpSpec, predictor_tensors
from .loading.source import ModelSource
from .loading.weights import Weights, checkpoint_reader, file_reader
from .spec.parallel import rank_spec


class Drafter(Protocol):
    """Like a decoder's passes, these do nothing but call ops."""

    vocab_size: int

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        """Cache the tokens that the target has just computed."""
        ...

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        """Compute tokens that the target has not, and write logits after those at `index`."""
        ...


class DraftModel:
    """A smaller model. Its vocabulary may be padded to another size than the target's."""

    def __init__(self, decoder: Decoder, max_batch_tokens: int) -> None:
        self._decoder, self.vocab_size = decoder, decoder.spec.vocab_size
        self._ids = torch.zeros(max_batch_tokens, dtype=torch.int32, device=decoder.ops.device)

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        known = self._ids[: len(ids)]
        self._decoder.ops.eager(lambda: torch.clamp(ids, max=self.vocab_size - 1, out=known))
        self._decoder.forward(known, batch)

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        self.extend(ids, batch)
        self._decoder.logits(logits, index)


class MtpDrafter:
    """Token `i` goes in with the hidden state of token `i - 1`: the target's, or else its own."""

    def __init__(
        self,
        mtp: MtpSpec,
        source: ModelSource,
        target: Decoder,
        cache: StorageView,
        sizes: tuple[int, int],
        mesh: Mesh | None,
    ) -> None:
        ops: Ops = target.ops
        spec, size = rank_spec(mtp.spec, cache.rank_info), mtp.spec.hidden_size
        weights = Weights(checkpoint_reader(*predictor_tensors(source)), ops)
        space = Workspace(ops, weights, mesh, size, *sizes)
        self._target, self._states, self.vocab_size = (
            target,
            cache.layer(0)[HIDDEN],
            spec.vocab_size,
        )
        if target.previous_stage:
            self._embedding = Weights(file_reader(source.folder), ops).linear(spec.embedding)
        else:
            self._embedding = target.embedding
        (layer,) = spec.layers
        self._mixer = BranchModule(layer.mixer, space, cache.layer(0))
        self._feed_forward = BranchModule(layer.feed_forward, space, {})
        self._join = weights.linear(mtp.join)
        norms = mtp.embedding_norm, mtp.hidden_norm, spec.norm
        self._embedding_norm, self._hidden_norm, self._norm = (RmsNorm(n, space) for n in norms)
        self._hidden = space.buffer("hidden", size, dtype=torch.float32)
        self._final, self._chosen = space.buffer("final", size), space.buffer("chosen", size)
        self._joined = space.buffer("joined", 2 * size)
        self._halves = space.split(self._joined, size, size)

    def extend(self, ids: Tensor, batch: ForwardBatch) -> None:
        step = ForwardPass(self._target.ops, batch)
        self._target.norm(step[self._final], step[self._target.hidden])
        step.ops.store(self._states, step[self._final][:, None], batch)
        self._mix(step, ids)

    def propose(self, logits: Tensor, ids: Tensor, batch: ForwardBatch, index: Tensor) -> None:
        step, chosen = ForwardPass(self._target.ops, batch), self._chosen[: len(index)]
        hidden, final = step[self._hidden], step[self._final]
        self._mix(step, ids)
        self._feed_forward(step, hidden, hidden, add=True)
        self._norm(final, hidden)
        step.ops.store(self._states, final[:, None], batch)
        step.ops.index_select(chosen, final, index)
        self._target.vocabulary.matmul(logits, chosen, self._target.head)

    def _mix(self, step: ForwardPass, ids: Tensor) -> None:
        hidden, (embedded, earlier) = step[self._hidden], (step[half] for half in self._halves)
        self._target.vocabulary.embed(hidden, self._embedding, ids, 1.0)
        self._embedding_norm(embedded, hidden)
        step.ops.eager(lambda: self._read_earlier(hidden, step.batch))
        self._hidden_norm(earlier, hidden)
        step.ops.matmul(hidden, step[self._joined], self._join)
        self._mixer(step, hidden, hidden, add=True)

    def _read_earlier(self, out: Tensor, batch: ForwardBatch) -> None:
        """The first token has none before it, and gets zeros."""
        data, table = self._states.data, self._states.block_table
        rows = (batch.positions - 1).clamp(min=0)
        out.copy_(
            data[table[batch.token_req_slots, rows // data.shape[2]], 0, rows % data.shape[2]]
        )
        out.masked_fill_((batch.positions == 0)[:, None], 0)
