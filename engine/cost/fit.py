"""Fits a profile's kernel efficiencies to steps that were timed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from ...core.parallel import ParallelConfig
from .profiles import DeviceProfile, KernelProfile
from .step import StepCost, StepLoad
from .work import ModelWork

# Every efficiency that a timing can tell. One that no step depends on keeps its value.
_FITTED = tuple(
    name
    for name in KernelProfile.__struct_fields__
    if name.endswith(("_bandwidth", "_arithmetic", "_seconds"))
)
# Changing a value by a factor of e weighs as much as missing a timing by this share.
_PRIOR_WEIGHT = 0.03
_NUM_ROUNDS = 25
_MAX_CHANGE = 0.5  # of a value's logarithm, in one round
_DIFFERENCE = 1e-3


class TimedStep(NamedTuple):
    """A decode step, or all the steps of one prompt, as timed on one device."""

    model: ModelWork
    work: Literal["decode", "prompt"]
    size: int  # the batch size, or the prompt's length
    seconds: float
    context: int = 1024  # of each request in a decode step
    max_batch_tokens: int = 8192

    def predict(self, device: DeviceProfile) -> float:
        """Return the seconds that the cost model gives this work."""
        cost = StepCost(self.model, ParallelConfig(len(self.model.spec.layers)), device)
        if self.work == "decode":
            return cost.seconds(StepLoad.decode(self.size, self.context))
        return cost.prompt_seconds(self.size, self.max_batch_tokens)


def fit_profile(
    device: DeviceProfile, steps: Sequence[TimedStep], names: Sequence[str] = _FITTED
) -> DeviceProfile:
    """Return a profile whose named kernel values explain the timings, and change least for it.

    This is Gauss-Newton on the logarithms of the values and of the times, with a ridge.
    """
    measured = np.log([step.seconds for step in steps])

    def scaled(changes: np.ndarray) -> DeviceProfile:
        values = {
            name: getattr(device.kernels, name) * float(factor)
            for name, factor in zip(names, np.exp(changes), strict=True)
        }
        return replace(device, kernels=replace(device.kernels, **values))

    def residuals(changes: np.ndarray) -> np.ndarray:
        candidate = scaled(changes)
        predicted = np.log([step.predict(candidate) for step in steps])
        return np.concatenate([predicted - measured, _PRIOR_WEIGHT * changes])

    changes = np.zeros(len(names))
    max_change = _MAX_CHANGE
    for _ in range(_NUM_ROUNDS):
        current = residuals(changes)
        nudged = [residuals(changes + nudge) for nudge in _DIFFERENCE * np.eye(len(names))]
        jacobian = (np.array(nudged) - current).T / _DIFFERENCE
        update = np.linalg.lstsq(jacobian, -current, rcond=None)[0]
        largest = np.abs(update).max()
        if largest < _DIFFERENCE:
            break
        update *= min(1, max_change / largest)
        if np.linalg.norm(residuals(changes + update)) < np.linalg.norm(current):
            changes += update
        else:
            max_change = min(max_change, largest) / 2
    return scaled(changes)


def fit_core_scaling(
    device: DeviceProfile, steps: Sequence[TimedStep], num_busy: int
) -> DeviceProfile:
    """Fit a CPU's two powers of scaling to steps timed while `num_busy` ranks computed."""

    def error(candidate: DeviceProfile) -> float:
        shared = candidate.shared_by(num_busy)
        return sum(math.log(step.predict(shared) / step.seconds) ** 2 for step in steps)

    powers = [tenths / 10 for tenths in range(14)]
    candidates = (
        replace(device, bandwidth_scaling=bandwidth, arithmetic_scaling=arithmetic)
        for bandwidth, arithmetic in itertools.product(powers, powers)
    )
    return min(candidates, key=error)
