"""Dense and expert matmuls: which library calls can compute one, and their trials."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..interface import Ops, PackedWeight, WeightStack
from ..triton.weights import WeightPart, WeightParts
from .fp8_matmul import GROUP_SIZE, can_multiply_in_fp8
from .trials import Problem, Thresholds, TokenRange, Trial, TrialInputs, name_dtype


@dataclass(frozen=True)
class DenseProduct:
    """The arguments of `Ops.matmul`, for one part of a weight."""

    out: Tensor
    x: Tensor
    part: WeightPart
    add: bool
    has_block_scales: bool  # whether `extract_block_scales` found any
    thresholds: Thresholds

    @property
    def shape(self) -> str | None:
        sizes = self.thresholds.range_of(len(self.x))
        return self._describe(sizes) if self._list_calls(sizes) else None

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        for sizes in self.thresholds.ranges_up_to(len(self.x)):
            if calls := self._list_calls(sizes):
                make_problems = functools.partial(self._make_problems, ops, sizes.trial_tokens)
                yield Trial(self._describe(sizes), calls, make_problems)

    def _list_calls(self, sizes: TokenRange) -> tuple[str, ...]:
        part = self.part
        if can_multiply_in_fp8(part):
            return ("scaled_mm", "fp8_matmul") if self.has_block_scales else ("fp8_matmul",)
        # With few tokens, our kernel reads the weights as fast as cuBLAS does.
        is_large = sizes.min_tokens > 1
        is_16_bit = self.x.dtype == part.dtype and part.dtype.itemsize == 2
        return ("cublas",) if part.format == "plain" and is_16_bit and is_large else ()

    def _describe(self, sizes: TokenRange) -> str:
        out = self.out
        num_outputs = out.shape[1]
        words = [f"matmul {num_outputs} x {self.x.shape[1]}", _describe_weight(self.part)]
        if self.has_block_scales:
            words.append("block scales")
        words.append(f"{'added to' if self.add else 'to'} {name_dtype(out.dtype)}")
        if out.stride(0) != num_outputs:
            words.append(f"row stride {out.stride(0)}")
        return ", ".join([*words, sizes.name])

    def _make_problems(self, ops: Ops, num_tokens: int) -> list[Problem]:
        inputs = TrialInputs(ops)
        x = inputs.like(self.x, num_tokens)
        if self.part.format == "fp8":
            x.copy_(inputs.exact_in_fp8(*x.shape, group_size=GROUP_SIZE))
        problems = []
        for count in (num_tokens, num_tokens - 1):  # `scaled_mm` pads the second.
            out = inputs.like(self.out, count).mul_(2**-6)  # so that it does not drown the product
            run = functools.partial(
                ops.matmul, out, x[:count], PackedWeight((self.part,)), self.add
            )
            problems.append(Problem(run, [out]))
        return problems


@dataclass(frozen=True)
class ExpertProduct:
    """The arguments of `Ops.grouped_matmul`, for experts that tokens have chosen."""

    out: Tensor
    x: Tensor
    runs: tuple[WeightParts, ...]
    local_share: float
    thresholds: Thresholds

    @property
    def shape(self) -> str | None:
        return self._describe(self.thresholds.range_of(len(self.x))) if self._is_fp8 else None

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        if self._is_fp8:
            for sizes in self.thresholds.ranges_up_to(len(self.x)):
                make_problems = functools.partial(self._make_problems, ops, sizes.trial_tokens)
                yield Trial(self._describe(sizes), ("fp8_matmul",), make_problems)

    @property
    def _is_fp8(self) -> bool:
        return any(can_multiply_in_fp8(part) for run in self.runs for part in run)

    @property
    def _num_experts(self) -> int:
        return sum(len(run[0].codes) for run in self.runs)

    def _describe(self, sizes: TokenRange) -> str:
        _, top_k, num_outputs = self.out.shape
        matrices = f"{top_k} of {self._num_experts} experts {num_outputs} x {self.x.shape[2]}"
        formats = [_describe_weight(part) for run in self.runs for part in run]
        return ", ".join([matrices, *dict.fromkeys(formats), sizes.name])

    def _make_problems(self, ops: Ops, num_tokens: int) -> list[Problem]:
        inputs = TrialInputs(ops)
        _, top_k, num_inputs = self.x.shape
        num_choices = max(top_k, round(self._num_experts / self.local_share))
        topk_ids = inputs.uniform(num_tokens, num_choices).topk(top_k).indices.int()
        topk_ids.masked_fill_(topk_ids >= self._num_experts, -1)
        inputs_per_token = top_k if self.x.stride(1) else 1
        x = inputs.exact_in_fp8(num_tokens, inputs_per_token, num_inputs, group_size=GROUP_SIZE)
        out = torch.zeros(num_tokens, *self.out.shape[1:], dtype=self.out.dtype, device=ops.device)
        run = functools.partial(
            ops.grouped_matmul,
            out,
            x.expand(-1, top_k, -1),
            stack=WeightStack(self.runs),
            topk_ids=topk_ids,
            local_share=self.local_share,
        )
        return [Problem(run, [out.flatten(0, 1)])]


def _describe_weight(part: WeightPart) -> str:
    words = name_dtype(part.dtype)
    if part.format != "plain":
        words = f"{part.format} in groups of {part.group_size} for {words}"
    return words if part.bias is None else f"{words} with bias"
