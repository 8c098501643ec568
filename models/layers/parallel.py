"""The parts of a forward pass that need collectives, under TP and decode context parallelism (DCP).

Shapes: T tokens, S sequences, H heads of this rank, R ranks, D head size.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import PackedWeight
from ...kernels.mesh import CommGroup, sum_in_order
from ..spec.tensor_parallel import split_dimension
from ..spec.weight_map import Norm
from .workspace import ForwardPass, Module, RmsNorm, Workspace


class TensorParallelBlock:
    """One rank's share of a block, followed by an all-reduce of the output."""

    def __init__(self, block: Module, tp_group: CommGroup) -> None:
        self.block = block
        self.tp_group = tp_group

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        # Every rank starts with the same residual in `out`. Only rank 0 adds to it, so that the
        # all-reduce counts it once.
        self.block(step, out, x, add and self.tp_group.rank == 0)
        step.ops.eager(partial(self.tp_group.all_reduce, out))


class VocabParallel:
    """Replaces `Ops.embed` and `Ops.matmul` for an embedding and LM head split by vocabulary."""

    def __init__(self, vocab_size: int, tp_group: CommGroup, workspace: Workspace) -> None:
        self.tp_group = tp_group
        self.ops = workspace.ops
        self.vocab_ranges = split_dimension(vocab_size, tp_group.size)
        self.local_range = self.vocab_ranges[tp_group.rank]
        self.max_local_size = max(map(len, self.vocab_ranges))
        self.local_ids = workspace.buffer("local token ids", dtype=torch.int32)

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        local = self.local_range
        local_ids = self.local_ids[: len(ids)]

        def all_reduce() -> None:
            on_other_rank = (ids < local.start) | (ids >= local.stop)
            self.tp_group.all_reduce(out.masked_fill_(on_other_rank[:, None], 0))

        self.ops.eager(lambda: torch.clamp(ids - local.start, 0, len(local) - 1, out=local_ids))
        self.ops.embed(out, weight, local_ids, scale)
        self.ops.eager(all_reduce)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Compute logits. Every rank gets the whole of out[S, vocab_size]."""
        local = self.local_range
        local_logits = out[:, local.start : local.stop]

        def all_gather() -> None:
            padded = F.pad(local_logits, (0, self.max_local_size - len(local)))
            parts = self.tp_group.all_gather(padded)
            for tokens, part in zip(self.vocab_ranges, parts, strict=True):
                out[:, tokens.start : tokens.stop] = part[:, : len(tokens)]

        self.ops.matmul(local_logits, x, weight)
        self.ops.eager(all_gather)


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
        group_heads = num_heads * self.dcp_group.size
        self.queries = workspace.buffer("dcp queries", group_heads, query_size)
        self.partial_out = workspace.buffer("dcp out", group_heads, value_size, dtype=torch.float32)
        self.lse = workspace.buffer("dcp lse", group_heads, dtype=torch.float32)

    def gather_queries(self, step: ForwardPass, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All-gather queries[T, H, D], which are given as consecutive parts of D.

        Returns the `out`, `queries` and `lse` arguments for the attention op.
        """
        queries = step[self.queries]
        by_rank = self._view_by_rank(queries)
        step.ops.eager(lambda: by_rank.copy_(self.dcp_group.all_gather(torch.cat(parts, -1))))
        return step[self.partial_out], queries, step[self.lse]

    def merge(self, step: ForwardPass, out: Tensor, sinks: Tensor | None = None) -> None:
        """Merge the ranks' partial results into out[T, H, D].

        Sinks are counted here, so the attention op must not be given them as well.
        """
        local_out = self._view_by_rank(step[self.partial_out])
        local_lse = self._view_by_rank(step[self.lse][..., None])

        def exchange_and_merge() -> None:
            received = self.dcp_group.all_to_all(torch.cat([local_out, local_lse], -1))
            partials = received[..., :-1]
            lse = received[..., -1:]
            if sinks is not None:
                lse = torch.cat([lse, sinks[:, None].expand_as(lse[:1])])
            # With the two clamps, a query that saw no token on any rank gives zeros and not NaN.
            max_lse = lse.amax(0).clamp(min=torch.finfo(lse.dtype).min)
            weights = (lse - max_lse).exp()
            weighted_sum = sum_in_order(weights[: len(partials)] * partials)
            out.copy_(weighted_sum / sum_in_order(weights).clamp(min=1))

        step.ops.eager(exchange_and_merge)

    def _view_by_rank(self, x: Tensor) -> Tensor:
        """View [T, R * H, D] as [R, T, H, D]."""
        return x.unflatten(1, (self.dcp_group.size, -1)).transpose(0, 1)


class TensorParallelNorm(RmsNorm):
    """An RMS norm whose values and gains are split over `num_ranks` consecutive TP ranks."""

    def __init__(self, spec: Norm, workspace: Workspace, num_ranks: int) -> None:
        super().__init__(spec, workspace)
        assert workspace.mesh and workspace.mesh.tp
        self.tp_group = workspace.mesh.tp
        first_rank = self.tp_group.rank // num_ranks * num_ranks
        self.ranks = slice(first_rank, first_rank + num_ranks)
        self.full_size = num_ranks * len(self.gain)

    def __call__(self, out: Tensor, x: Tensor, add: bool = False) -> None:
        assert not add

        def normalise() -> None:
            sums_of_squares = self.tp_group.all_gather(x.float().square().sum(-1, keepdim=True))
            mean_square = sum_in_order(sums_of_squares[self.ranks]) / self.full_size
            out.copy_(x / (mean_square + self.epsilon).sqrt() * self.gain)

        self.ops.eager(normalise)
