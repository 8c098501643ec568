"""Hold each kernel against the reference, and its time against the device's own limits."""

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
from .cases import Case, Matrix, Sizes


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # never with NaN


@dataclass(frozen=True)
class Limits:
    """As torch reaches them, with a copy and with a square matmul."""

    bytes_per_second: float
    flops_per_second: float

    @staticmethod
    def measure(ops: Ops, sizes: Sizes, repeats: int) -> Limits:
        side = 2 * sizes.hidden
        a, b, out = torch.randn(3, side, side, device=ops.device).to(ops.dtype)
        source, target = torch.ones(2, 4, side, side, device=ops.device)
        copy = _seconds(lambda: target.copy_(source), ops.device, repeats)
        product = _seconds(lambda: torch.matmul(a, b, out=out), ops.device, repeats)
        return Limits(2 * source.nbytes / copy, 2 * side**3 / product)

    def share(self, case: Case, seconds: float) -> tuple[float, str]:
        """Of whichever limit allows the case less speed, and that limit's name."""
        traffic = case.traffic or _size(case.arguments)
        by_memory = traffic / self.bytes_per_second / seconds, "bandwidth"
        return max(by_memory, (case.flops / self.flops_per_second / seconds, "matmul rate"))


def try_kernel(ops: Ops, case: Case, repeats: int) -> tuple[Verdict, float]:
    """Its largest error, as a share of the largest value, and its seconds within a graph."""
    reference = TorchOps(ops.dtype)
    expected, found = (_placed(case.arguments, using) for using in (reference, ops))
    getattr(reference, case.op)(*expected)
    getattr(ops, case.op)(*found)
    errors = torch.tensor([_error(found[index], expected[index]) for index in case.written])
    allowed = max(1e-4, 2 * torch.finfo(ops.dtype).eps)
    verdict = Verdict(f"{case.op} {case.name}".strip(), float(errors.max()), allowed)
    replay = ops.capture(lambda: [getattr(ops, case.op)(*found) for _ in range(repeats)])
    return verdict, _seconds(replay, ops.device, 1) / repeats


def _seconds(job: Callable[[], Any], device: torch.device, repeats: int) -> float:
    """The best of some rounds. On a GPU the first are slow, since they record and upload."""
    best = math.inf
    for _ in range(5 if device.type == "cuda" else 1):
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            job()
        torch.get_device_module(device).synchronize()
        best = min(best, (time.perf_counter() - began) / repeats)
    return best


def _placed(value: Any, ops: Ops) -> Any:
    """A copy on the back end's device."""
    if isinstance(value, Matrix):
        packed = [ops.pack_quantised([member], None) for member in value.members]
        return ops.stack(packed) if packed[1:] else packed[0]
    if isinstance(value, tuple):
        return [_placed(item, ops) for item in value]
    if isinstance(value, Tensor):
        return value.to(ops.device, copy=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **{k: _placed(v, ops) for k, v in vars(value).items()})
    return value


def _size(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    return sum(map(_size, value)) if isinstance(value, tuple | list) else 0


def _error(found: Any, expected: Any) -> float:
    """Of two tensors, or of two caches' `data`. Integers must be equal."""
    found, expected = found.data.cpu(), expected.data
    if not expected.is_floating_point():
        return 0.0 if torch.equal(found, expected) else math.inf
    return float((found.float() - expected.float()).abs().max() / expected.abs().max())
