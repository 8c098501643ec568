"""Compares each kernel's result with the reference, and its time with the device's limits."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import Ops
from ...kernels.reference import TorchOps
from .cases import CaseSizes, KernelCase, UnpackedWeight


@dataclass(frozen=True)
class ToleranceCheck:
    """The result of one check: a measured error, and how large it may be."""

    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


@dataclass(frozen=True)
class Roofline:
    """A device's bandwidth and matmul rate, as torch reaches them in a copy and a square matmul."""

    bytes_per_second: float
    flops_per_second: float

    @staticmethod
    def measure(ops: Ops, sizes: CaseSizes, repeats: int) -> Roofline:
        side = 2 * sizes.hidden_size
        a, b, out = torch.randn(3, side, side, device=ops.device).to(ops.activation_dtype)
        source, target = torch.ones(2, 4, side, side, device=ops.device)
        copy_seconds = _measure_seconds(lambda: target.copy_(source), ops.device, repeats)
        matmul_seconds = _measure_seconds(lambda: torch.matmul(a, b, out=out), ops.device, repeats)
        return Roofline(2 * source.nbytes / copy_seconds, 2 * side**3 / matmul_seconds)

    def utilisation(self, case: KernelCase, seconds: float) -> tuple[float, str]:
        """Return the fraction that a case reached of the limit that binds it, and its name."""
        traffic = case.traffic or _count_bytes(case.arguments)
        of_bandwidth = traffic / self.bytes_per_second / seconds
        of_matmul_rate = case.flops / self.flops_per_second / seconds
        return max((of_bandwidth, "bandwidth"), (of_matmul_rate, "matmul rate"))


def check_kernel(ops: Ops, case: KernelCase, repeats: int) -> tuple[ToleranceCheck, float]:
    """Compare a case with the reference. Also returns the seconds of one call within a graph."""
    reference = TorchOps(ops.dtype)
    expected = _copy_for(reference, case.arguments)
    actual = _copy_for(ops, case.arguments)
    op = getattr(ops, case.op)
    getattr(reference, case.op)(*expected)
    op(*actual)
    errors = torch.tensor([_relative_error(actual[i], expected[i]) for i in case.outputs])
    result = ToleranceCheck(
        name=f"{case.op} {case.label}".strip(),
        error=float(errors.max()),
        tolerance=max(1e-4, 2 * torch.finfo(ops.dtype).eps),
    )
    replay = ops.capture(lambda: [op(*actual) for _ in range(repeats)])
    return result, _measure_seconds(replay, ops.device, repeats=1) / repeats


def _measure_seconds(job: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """Time a job. A GPU gets the best of five rounds, since the first ones record and upload."""
    best = math.inf
    for _ in range(5 if device.type == "cuda" else 1):
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            job()
        torch.get_device_module(device).synchronize()
        best = min(best, (time.perf_counter() - start) / repeats)
    return best


def _copy_for(ops: Ops, value: Any) -> Any:
    """Copy an argument to a back end's device, and pack it if it is a weight."""
    if isinstance(value, UnpackedWeight):
        packed = [ops.pack_quantised([matrix], bias=None) for matrix in value.matrices]
        return ops.stack(packed) if len(packed) > 1 else packed[0]
    if isinstance(value, tuple):
        return [_copy_for(ops, item) for item in value]
    if isinstance(value, Tensor):
        return value.to(ops.device, copy=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _copy_for(ops, field) for name, field in vars(value).items()}
        return dataclasses.replace(value, **fields)
    return value


def _count_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return sum(map(_count_bytes, value)) if isinstance(value, tuple | list) else 0


def _relative_error(actual: Any, expected: Any) -> float:
    """Return the largest error over the largest value, of two tensors or two caches' `data`.

    Integers must be equal.
    """
    actual = actual.data.cpu()
    expected = expected.data
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    return float((actual.float() - expected.float()).abs().max() / expected.abs().max())
