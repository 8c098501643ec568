"""The parts of a pass that several ranks compute together.

Shapes: T tokens, S sequences, H heads of this rank, R ranks, D head size.
"""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import PackedWeight
from ...kernels.mesh import CommGroup, sum_in_order
from ..spec.parallel import split_dimension
from ..spec.weight_map import Norm
from .workspace import ForwardPass, Module, RmsNorm, Workspace


class TensorParallelBlock:
    """A block whose TP ranks each compute one term of its result."""

    def __init__(self, block: Module, team: CommGroup) -> None:
        self.block, self.team = block, team

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        # Every rank has the same `out` to begin with, and one alone keeps it in its term.
        self.block(step, out, x, add and self.team.rank == 0)
        step.ops.eager(partial(self.team.all_reduce, out))


class VocabParallel:
    """Stands in for two ops, when each TP rank has the embedding and the head of some tokens."""

    def __init__(self, size: int, team: CommGroup, space: Workspace) -> None:
        self.team, self.ops, self.shares = team, space.ops, split_dimension(size, team.size)
        self.own = self.shares[team.rank]
        self.rows = space.buffer("embedding rows", dtype=torch.int32)

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        own, rows = self.own, self.rows[: len(ids)]

        def join() -> None:
            foreign = (ids < own.start) | (ids >= own.stop)
            self.team.all_reduce(out.masked_fill_(foreign[:, None], 0))

        self.ops.eager(lambda: torch.clamp(ids - own.start, 0, len(own) - 1, out=rows))
        self.ops.embed(out, weight, rows, scale)
        self.ops.eager(join)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight) -> None:
        """Every rank gets all of out[S, vocabulary]."""
        own, widest = out[:, self.own.start : self.own.stop], max(map(len, self.shares))

        def join() -> None:
            parts = self.team.all_gather(F.pad(own, (0, widest - len(self.own))))
            for share, part in zip(self.shares, parts, strict=True):
                out[:, share.start : share.stop] = part[:, : len(share)]

        self.ops.matmul(own, x, weight)
        self.ops.eager(join)


class DcpAttention:
    """DCP. Each rank attends to its own tokens, with the heads of all its neighbours."""

    def __init__(self, space: Workspace, heads: int, query_size: int, value_size: int) -> None:
        assert space.mesh and space.mesh.dcp
        self.team = space.mesh.dcp
        heads *= self.team.size
        self.queries = space.buffer("dcp queries", heads, query_size)
        self.results = space.buffer("dcp results", heads, value_size, dtype=torch.float32)
        self.totals = space.buffer("dcp totals", heads, dtype=torch.float32)

    def gather(self, step: ForwardPass, *pieces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the pieces of queries[T, H, D], attention's `out`, `queries` and `totals`."""
        queries = step[self.queries]
        by_rank = self._by_rank(queries)
        step.ops.eager(lambda: by_rank.copy_(self.team.all_gather(torch.cat(pieces, -1))))
        return step[self.results], queries, step[self.totals]

    def merge(self, step: ForwardPass, out: Tensor, sinks: Tensor | None = None) -> None:
        """Write out[T, H, D] for all tokens. Sinks count here, so attention must not have them."""
        pieces = self._by_rank(step[self.results]), self._by_rank(step[self.totals][..., None])

        def merge() -> None:
            parts = self.team.all_to_all(torch.cat(pieces, -1))
            results, totals = parts[..., :-1], parts[..., -1:]
            if sinks is not None:
                totals = torch.cat([totals, sinks[:, None].expand_as(totals[:1])])
            # The clamps make zeros of a query that saw nothing on any rank.
            weights = (totals - totals.amax(0).clamp(min=torch.finfo(totals.dtype).min)).exp()
            out.copy_(
                sum_in_order(weights[: len(results)] * results) / sum_in_order(weights).clamp(min=1)
            )

        step.ops.eager(merge)

    def _by_rank(self, x: Tensor) -> Tensor:
        """View [T, R * H, D] as [R, T, H, D]."""
        return x.unflatten(1, (self.team.size, -1)).transpose(0, 1)


class TensorParallelNorm(RmsNorm):
    """An RMS norm over the values of `ranks` neighbouring TP ranks, each with its own gains."""

    def __init__(self, spec: Norm, space: Workspace, ranks: int) -> None:
        super().__init__(spec, space)
        assert space.mesh and space.mesh.tp
        self.team = space.mesh.tp
        first = self.team.rank // ranks * ranks
        self.neighbours, self.width = slice(first, first + ranks), ranks * len(self.gain)

    def __call__(self, out: Tensor, x: Tensor, add: bool = False) -> None:
        assert not add

        def normalise() -> None:
            squares = self.team.all_gather(x.float().square().sum(-1, keepdim=True))
            mean = sum_in_order(squares[self.neighbours]) / self.width
            out.copy_(x / (mean + self.epsilon).sqrt() * self.gain)

        self.ops.eager(normalise)
