"""The parts of a forward pass that need collectives: TP, decode context parallelism (DCP) and PP.

Each collective is an `Ops.call` on buffers that were allocated with the model, so it is part of the
step's graph. Activations travel in the activation dtype. Logits and the statistics of a softmax or
a norm travel in float32.

Shapes: T tokens, S sequences, H heads of this rank, R ranks, D head size.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.interface import PackedWeight
from ...kernels.mesh import CommGroup, PipelineLink, sum_in_order
from ..spec.tensor_parallel import split_dimension
from ..spec.weight_map import Norm
from .workspace import ForwardPass, Module, RmsNorm, SummedModule, Workspace

# The columns after a partial result that hold its log-sum-exp. So many keep the rows aligned.
_LSE_COLUMNS = 16


class TensorParallelBlock(SummedModule):
    """One rank's share of a block, followed by an all-reduce, whose result is the only term."""

    def __init__(self, block: Module, tp_group: CommGroup, workspace: Workspace) -> None:
        self.block = block
        self.tp_group = tp_group
        self.output = workspace.buffer("all-reduce", workspace.hidden_size)
        self.ones = workspace.constant(1, shape=(1,))

    def compute_terms(self, step: ForwardPass, x: Tensor) -> tuple[Tensor, Tensor]:
        output = step[self.output]
        self.block(step, output, x, add=False)
        step.ops.call("all_reduce", lambda: self.tp_group.all_reduce(output))
        return output[:, None], step[self.ones]


class StageBoundary:
    """Passes the residual from one pipeline stage to the next."""

    def __init__(self, residual: Tensor, workspace: Workspace) -> None:
        self.residual = residual
        # A residual can outgrow float16 where no block's output does, as Gemma 3's does.
        dtype = torch.float32 if workspace.ops.activation_dtype == torch.float16 else None
        self.message = workspace.buffer("stage boundary", *residual.shape[1:], dtype=dtype)

    def send(self, step: ForwardPass, link: PipelineLink) -> None:
        residual = step[self.residual]
        message = step[self.message]
        step.ops.call("send", lambda: link.send(message.copy_(residual)), launches=2)

    def receive(self, step: ForwardPass, link: PipelineLink) -> None:
        residual = step[self.residual]
        message = step[self.message]

        def receive() -> None:
            link.receive(message)
            residual.copy_(message)

        step.ops.call("receive", receive, launches=2)


class VocabParallel:
    """Replaces `Ops.embed` and `Ops.matmul` for an embedding and LM head split by vocabulary."""

    def __init__(
        self, vocab_size: int, tp_group: CommGroup, workspace: Workspace, max_logits: int
    ) -> None:
        self.tp_group = tp_group
        self.ops = workspace.ops
        self.vocab_ranges = split_dimension(vocab_size, tp_group.size)
        self.local_range = self.vocab_ranges[tp_group.rank]
        self.local_ids = workspace.buffer("local token ids", dtype=torch.int32)
        self.embedded = workspace.buffer("all-reduce", workspace.hidden_size)
        self.gathered_logits = torch.zeros(
            min(max_logits, workspace.max_batch_tokens),
            tp_group.size * max(map(len, self.vocab_ranges)),
            device=self.ops.device,
        )

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        local = self.local_range
        local_ids = self.local_ids[: len(ids)]
        embedded = self.embedded[: len(ids)]

        def localise_ids() -> None:
            torch.sub(ids, local.start, out=local_ids).clamp_(0, len(local) - 1)

        def all_reduce() -> None:
            on_other_rank = ids - local_ids != local.start
            self.tp_group.all_reduce(embedded.masked_fill_(on_other_rank[:, None], 0))
            out.copy_(embedded).mul_(scale)  # Scaling comes last, so that nothing is rounded.

        self.ops.call("localise_ids", localise_ids, launches=2)
        self.ops.embed(embedded, weight, local_ids, scale=1.0)
        self.ops.call("all_reduce_embedding", all_reduce, launches=6)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Compute logits. Every rank gets the whole of out[S, vocab_size]."""
        parts = self.gathered_logits[: len(x)].view(self.tp_group.size, len(x), -1)
        local_part = parts[self.tp_group.rank]

        def all_gather() -> None:
            self.tp_group.all_gather(parts, local_part)
            for tokens, part in zip(self.vocab_ranges, parts, strict=True):
                out[:, tokens.start : tokens.stop] = part[:, : len(tokens)]

        self.ops.matmul(local_part[:, : len(self.local_range)], x, weight)
        self.ops.call("all_gather_logits", all_gather, launches=1 + self.tp_group.size)


class DcpAttention:
    """The collectives around attention under DCP, where each rank caches only some tokens.

    A rank attends to its own tokens with the query heads of its whole DCP group. Each head's
    partial results then return to the head's own rank, which merges them by their log-sum-exp.
    """

    def __init__(
        self, workspace: Workspace, num_heads: int, query_size: int, value_size: int
    ) -> None:
        assert workspace.mesh and workspace.mesh.dcp
        self.dcp_group = workspace.mesh.dcp
        num_ranks = self.dcp_group.size
        group_heads = num_heads * num_ranks
        self.gathered_queries = workspace.buffer("dcp gathered", num_ranks, num_heads, query_size)
        self.queries = workspace.buffer("dcp queries", group_heads, query_size)
        self.partial_out = workspace.buffer("dcp out", group_heads, value_size)
        self.lse = workspace.buffer("dcp lse", group_heads, dtype=torch.float32)
        message_shape = (num_ranks, num_heads, value_size + _LSE_COLUMNS)
        self.sent = workspace.buffer("dcp sent", *message_shape)
        self.received = workspace.buffer("dcp received", *message_shape)
        # The last column is for the sink.
        self.scores = workspace.buffer("dcp scores", num_heads, num_ranks + 1, dtype=torch.float32)
        self.weights = workspace.buffer("dcp weights", *self.scores.shape[1:], dtype=torch.float32)

    def gather_queries(self, step: ForwardPass, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All-gather queries[T, H, D], which are given as consecutive parts of D.

        Returns the `out`, `queries` and `lse` arguments for the attention op.
        """
        queries = step[self.queries]
        gathered = _as_message(step[self.gathered_queries])
        local = gathered[self.dcp_group.rank]

        def all_gather() -> None:
            torch.cat(parts, -1, out=local)
            self.dcp_group.all_gather(gathered, local)
            self._view_by_rank(queries).copy_(gathered)

        step.ops.call("all_gather_queries", all_gather, launches=2 + len(parts))
        return step[self.partial_out], queries, step[self.lse]

    def merge(self, step: ForwardPass, out: Tensor, sinks: Tensor | None = None) -> None:
        """Merge the ranks' partial results into contiguous out[T, H, D].

        Sinks are counted here, so the attention op must not be given them as well.
        """
        sent = _as_message(step[self.sent])
        received = _as_message(step[self.received])
        sent_out, sent_lse = _split_message(sent)
        received_out, received_lse = _split_message(received)
        local_out = self._view_by_rank(step[self.partial_out])
        local_lse = self._view_by_rank(step[self.lse])
        scores = step[self.scores]
        weights = step[self.weights]

        def exchange() -> None:
            sent_out.copy_(local_out)
            sent_lse.copy_(local_lse)
            self.dcp_group.all_to_all(received, sent)
            scores[..., :-1] = received_lse.permute(1, 2, 0)
            if sinks is None:
                scores[..., -1].fill_(-torch.inf)
            else:
                scores[..., -1] = sinks
            # A query that saw no token on any rank gives zeros, and not NaN.
            torch.softmax(scores, -1, out=weights).nan_to_num_(0.0)

        step.ops.call("all_to_all", exchange, launches=7)
        step.ops.weighted_sum(
            out.view(-1, 1, out.shape[2]),
            received_out.flatten(1, 2).transpose(0, 1),
            weights.flatten(0, 1)[:, None, :-1],
        )

    def _view_by_rank(self, x: Tensor) -> Tensor:
        """View [T, R * H, ...] as [R, T, H, ...]."""
        return x.unflatten(1, (self.dcp_group.size, -1)).transpose(0, 1)


def _as_message(rows: Tensor) -> Tensor:
    """Use the memory of a buffer's rows[T, R, ...] as a contiguous [R, T, ...]."""
    num_tokens, num_ranks, *rest = rows.shape
    return rows.view(num_ranks, num_tokens, *rest)


def _split_message(message: Tensor) -> tuple[Tensor, Tensor]:
    """View the partial results [R, T, H, D] in a message, and their float32 lse [R, T, H]."""
    return message[..., :-_LSE_COLUMNS], message[..., -_LSE_COLUMNS:].view(torch.float32)[..., 0]


class TensorParallelNorm(RmsNorm):
    """An RMS norm of [T, D], whose values and gains are split over `num_ranks` adjacent ranks."""

    def __init__(self, spec: Norm, workspace: Workspace, num_ranks: int) -> None:
        super().__init__(spec, workspace)
        assert workspace.mesh and workspace.mesh.tp
        self.tp_group = workspace.mesh.tp
        first_rank = self.tp_group.rank // num_ranks * num_ranks
        self.ranks = slice(first_rank, first_rank + num_ranks)
        self.full_size = num_ranks * len(self.gain)
        self.sums = workspace.buffer("sums of squares", self.tp_group.size, 1, dtype=torch.float32)

    def __call__(self, out: Tensor, x: Tensor, add: bool = False) -> None:
        assert not add
        sums = _as_message(self.sums[: len(x)])
        local_sums = sums[self.tp_group.rank]

        def normalise() -> None:
            torch.sum(x.float().square(), -1, keepdim=True, out=local_sums)
            self.tp_group.all_gather(sums, local_sums)
            mean_square = sum_in_order(sums[self.ranks]) / self.full_size
            out.copy_(x / (mean_square + self.epsilon).sqrt() * self.gain)

        self.ops.call("all_gather_norm", normalise, launches=9 + len(sums[self.ranks]))
