"""The GPU back end: our Triton kernels, and a library's wherever it passed the start-up check."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from ...core.messages import LibraryCheck
from ..interface import (
    AttentionMask,
    ForwardBatch,
    HostLengths,
    LatentMaps,
    PackedWeight,
    PagedCache,
    SortedTokens,
    WeightStack,
)
from ..parameters import DecayArgs, SparseSelection
from ..triton.assignment import Assignment, TokenLists
from ..triton.device import TritonDevice, find_device
from ..triton.matmul import grouped_matmul, multiply
from ..triton.ops import TritonOps
from ..triton.weights import WeightParts
from . import cublas, fp8_matmul
from .attention import ExpandedAttention, PromptAttention
from .check import LibraryChecker, find_result
from .delta_rule import DeltaRule
from .products import DenseProduct, ExpertProduct
from .results import locate_results, open_results
from .segments import FlaPlanner
from .trials import Candidate, Thresholds, Trial

log = logging.getLogger(__name__)


class LibraryOps(TritonOps):
    """The Triton back end, with library calls at the shapes that `use_libraries` has named.

    Until then it uses none, and so is batch-invariant. Library calls are not: a token's sums
    depend on the size of its step.
    """

    has_libraries = True

    def __init__(
        self, dtype: torch.dtype, meta: bool = False, thresholds: Thresholds | None = None
    ) -> None:
        super().__init__(dtype, meta)
        self._thresholds = thresholds or Thresholds()
        self._choose: Callable[[Candidate], str | None] = lambda _: None
        self._is_tracing = False
        self._block_scales: dict[Tensor, Tensor | None] = {}  # by the codes of a dense weight
        self._fla_planner = FlaPlanner(self.device, self._thresholds)

    def try_libraries(self, run_ops: Callable[[], Any], cached: bool = True) -> list[LibraryCheck]:
        trials = self._list_trials(run_ops)
        if self.device.type == "meta":  # Count the launches of a GPU on which every call passes.
            return [LibraryCheck(trial.calls[0], trial.shape, "passed") for trial in trials]
        if not trials:
            return []
        cublas.keep_sums_in_float32()
        checker = LibraryChecker(self, lambda call: self._choosing(lambda _: call))
        path = locate_results(self.device)
        if cached:
            log.info("Checking library kernels at %d shapes; results are in %s", len(trials), path)
        checks = []
        known = []
        with open_results(path) if cached else contextlib.nullcontext({}) as results:
            for trial in trials:
                stored = {call: find_result(results, trial.shape, call) for call in trial.calls}
                known += [(trial, check) for check in stored.values() if check]
                untried = tuple(call for call in trial.calls if stored[call] is None)
                checks += checker.check(dataclasses.replace(trial, calls=untried), results)
        return checks + [checker.warm_up(trial, check) for trial, check in known]

    def use_libraries(self, calls: Mapping[str, str]) -> None:
        self._choose = lambda candidate: calls.get(candidate.shape or "")

    def prepare(self, batch: ForwardBatch, host: HostLengths) -> None:
        self._fla_planner.prepare(batch, host)

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        parts = cast(WeightParts, weight)
        targets = out.split([part.codes.shape[1] for part in parts], 1) if parts[1:] else [out]
        for part, target in zip(parts, targets, strict=True):
            if self._is_tracing and part.codes not in self._block_scales:
                self._block_scales[part.codes] = cublas.extract_block_scales(part)
            scales = self._block_scales.get(part.codes)
            product = DenseProduct(target, x, part, add, scales is not None, self._thresholds)
            match self._choose(product):
                case "cublas":
                    cublas.matmul(self._device, target, x, part, add)
                case "scaled_mm":
                    assert scales is not None
                    cublas.scaled_matmul(self._device, target, x, part, scales, add)
                case "fp8_matmul":
                    dense = Assignment(len(x), num_experts=1, top_k=1)
                    fp8_matmul.multiply(self._device, target[:, None], x[:, None], part, dense, add)
                case _:
                    super().matmul(target, x, PackedWeight((part,)), add)

    def grouped_matmul(
        self,
        out: Tensor,
        x: Tensor,
        stack: WeightStack,
        topk_ids: Tensor | None,
        local_share: float = 1.0,
        sorted_tokens: SortedTokens | None = None,
    ) -> None:
        runs = cast(tuple[WeightParts, ...], stack)
        product = ExpertProduct(out, x, runs, local_share, self._thresholds)
        if topk_ids is not None and self._choose(product):
            lists = cast(TokenLists | None, sorted_tokens)
            grouped_matmul(self._device, out, x, runs, topk_ids, local_share, lists, _multiply_run)
        else:
            super().grouped_matmul(out, x, stack, topk_ids, local_share, sorted_tokens)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: PagedCache,
        values: PagedCache,
        batch: ForwardBatch,
        scale: float,
        mask: AttentionMask,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        granule = self._thresholds.granule
        attention = PromptAttention(out, queries, keys, values, batch, scale, sinks, granule)
        if mask == AttentionMask() and lse is None and self._choose(attention):
            attention.run(self, self._device)
        else:
            super().attend(out, queries, keys, values, batch, scale, mask, sinks, lse)

    def attend_mla(
        self,
        out: Tensor,
        queries: Tensor,
        maps: LatentMaps,
        latents: PagedCache,
        batch: ForwardBatch,
        scale: float,
        selection: SparseSelection | None = None,
    ) -> None:
        granule = self._thresholds.granule
        attention = ExpandedAttention(out, queries, maps, latents, batch, scale, granule)
        if selection is None and self._choose(attention):
            attention.run(self, self._device)
        else:
            super().attend_mla(out, queries, maps, latents, batch, scale, selection)

    def gated_delta(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        forget: Tensor,
        beta: Tensor,
        decay: DecayArgs,
        state: PagedCache,
        batch: ForwardBatch,
    ) -> None:
        arguments = (out, queries, keys, values, forget, beta, decay, state, batch)
        rule = DeltaRule(*arguments, self._thresholds)
        if self._choose(rule):
            rule.run(self._device, self._fla_planner.plan(batch))
        else:
            super().gated_delta(*arguments)

    def _list_trials(self, run_ops: Callable[[], Any]) -> list[Trial]:
        """Collect the trials of every op that `run_ops` calls. The meta device runs none."""
        trials: dict[str, Trial] = {}

        def collect(candidate: Candidate) -> None:
            for trial in candidate.list_trials(self):
                trials.setdefault(trial.shape, trial)

        device = self._device
        self._device = find_device(meta=True)
        self._is_tracing = True
        try:
            with self._choosing(collect):
                run_ops()
        finally:
            self._device = device
            self._is_tracing = False
        return list(trials.values())

    @contextlib.contextmanager
    def _choosing(self, choose: Callable[[Candidate], str | None]) -> Iterator[None]:
        previous = self._choose
        self._choose = choose
        try:
            yield
        finally:
            self._choose = previous


def _multiply_run(
    device: TritonDevice,
    out: Tensor,
    x: Tensor,
    run: WeightParts,
    assignment: Assignment,
    add: bool,
) -> None:
    """Multiply by some experts of a stack: in fp8, or by our kernel for parts in another format."""
    targets = out.split([part.codes.shape[1] for part in run], -1)
    for part, target in zip(run, targets, strict=True):
        if fp8_matmul.can_multiply_in_fp8(part):
            fp8_matmul.multiply(device, target, x, part, assignment, add)
        else:
            multiply(device, target, x, (part,), assignment, add)
