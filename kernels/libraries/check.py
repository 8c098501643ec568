"""The start-up check: each library call against our own kernel, for its values and its speed."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, MutableMapping, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from ...core.messages import LibraryCheck
from ..interface import HostLengths, Ops
from .trials import Problem, Trial, UnsupportedCall

# Rounding in bfloat16 makes two right kernels differ by less than half of this.
TOLERANCE = 0.02
_REPEATS = 10
_ROUNDS = 3
_HOPPER = (9, 0)
_ADA = (8, 9)
_ANY_SHAPE = "any shape"  # of a result that holds for every use of its call

# While this context lasts, the ops use the given library call, or with None our own kernels.
Forcing = Callable[[str | None], contextlib.AbstractContextManager[None]]
Results = MutableMapping[tuple[str, str], LibraryCheck]  # by shape and call


def find_capability(device: torch.device) -> tuple[int, int]:
    """Return a GPU's compute capability. The interpreter and the meta device count as an H100."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else _HOPPER


def find_result(results: Results, shape: str, call: str) -> LibraryCheck | None:
    """Return what an earlier trial has found about a call at a shape."""
    if (_ANY_SHAPE, call) in results:
        return replace(results[_ANY_SHAPE, call], shape=shape)
    return results.get((shape, call))


class LibraryChecker:
    """Runs trials through a back end's own ops, so that they take the path that a step takes."""

    def __init__(self, ops: Ops, forcing: Forcing) -> None:
        self._ops = ops
        self._forcing = forcing

    def check(self, trial: Trial, results: Results) -> list[LibraryCheck]:
        """Try a trial's calls, and add to `results` all that another try would find again."""
        checks = []
        reference = None
        for call in trial.calls:
            check = self._refuse(trial, call)
            if check is None:
                try:
                    reference = reference or self._run_own_kernel(trial)
                    check = self._try(trial, call, reference)
                except (
                    Exception
                ) as error:  # such as a lack of memory, which is not the call's fault
                    _synchronise(self._ops)
                    detail = f"its trial could not run: {_describe_error(error)}"
                    checks.append(LibraryCheck(call, trial.shape, "raises", detail))
                    continue
                self._confirm_context(check, results)
            results[trial.shape, call] = check
            checks.append(check)
        return checks

    def warm_up(self, trial: Trial, check: LibraryCheck) -> LibraryCheck:
        """Run a call that passed in an earlier process, so that it compiles and tunes itself.

        Otherwise that would happen while serving, or in a capture, whose steps are all padding.
        """
        if check.outcome != "passed":
            return check
        try:
            with self._forcing(check.call):
                for problem in trial.make_problems():
                    self._prepare(problem)
                    problem.run()
        except Exception as error:
            return LibraryCheck(check.call, check.shape, "raises", _describe_error(error))
        return check

    def _confirm_context(self, check: LibraryCheck, results: Results) -> None:
        """End this start if a call has broken the CUDA context, and bar the call from the next."""
        try:
            _synchronise(self._ops)
        except RuntimeError as error:
            detail = f"broke the CUDA context at {check.shape}: {_describe_error(error)}"
            results[_ANY_SHAPE, check.call] = LibraryCheck(check.call, _ANY_SHAPE, "raises", detail)
            raise RuntimeError(f"{check.call} {detail}. Start again to go on without it") from error

    def _refuse(self, trial: Trial, call: str) -> LibraryCheck | None:
        capability = find_capability(self._ops.device)
        if call == "fp8_matmul" and capability < _ADA:
            return LibraryCheck(call, trial.shape, "unsupported", detail="no fp8 tensor cores")
        if call == "scaled_mm" and capability != _HOPPER:
            return LibraryCheck(call, trial.shape, "unsupported", detail="only for Hopper")
        return None

    def _run_own_kernel(self, trial: Trial) -> _Reference:
        problems = trial.make_problems()
        initial = [_clone(problem.outputs) for problem in problems]
        with self._forcing(None):
            for problem in problems:
                self._prepare(problem)
                problem.run()
            expected = [_clone(problem.outputs) for problem in problems]
            microseconds = self._time(trial, problems[0])
        return _Reference(problems, initial, expected, microseconds)

    def _try(self, trial: Trial, call: str, reference: _Reference) -> LibraryCheck:
        try:
            with self._forcing(call):
                error = self._measure_error(trial, reference)
                if error > TOLERANCE:
                    detail = f"differs from our kernel by {error:.1%}"
                    return LibraryCheck(call, trial.shape, "disagrees", detail)
                microseconds = self._time(trial, reference.problems[0])
        except torch.OutOfMemoryError:
            raise
        except UnsupportedCall as reason:
            return LibraryCheck(call, trial.shape, "unsupported", detail=str(reason))
        except Exception as reason:
            return LibraryCheck(call, trial.shape, "raises", _describe_error(reason))
        return LibraryCheck(
            call=call,
            shape=trial.shape,
            outcome="slower" if microseconds > reference.microseconds else "passed",
            detail=f"takes {microseconds:,.0f} us, and our kernel {reference.microseconds:,.0f}",
            error=error,
            microseconds=microseconds,
        )

    def _measure_error(self, trial: Trial, reference: _Reference) -> float:
        """Return the largest error, of direct calls and of graphs that were captured on padding."""
        errors = []
        for problem, initial, expected in zip(
            reference.problems, reference.initial, reference.expected, strict=True
        ):
            replay = self._ops.capture(problem.run)
            for run in (problem.run, replay) if trial.is_captured else (problem.run,):
                if run is replay:
                    self._prepare(problem, as_padding=True)
                    replay()
                for output, values in zip(problem.outputs, initial, strict=True):
                    output.copy_(values)
                self._prepare(problem)
                run()
                errors += map(_largest_row_error, problem.outputs, expected)
        return max(errors)

    def _time(self, trial: Trial, problem: Problem) -> float:
        self._prepare(problem)
        return round(1e6 * measure_seconds(self._ops, problem.run, trial.is_captured), 1)

    def _prepare(self, problem: Problem, as_padding: bool = False) -> None:
        if problem.batch and as_padding:
            self._ops.prepare(problem.batch, HostLengths([], [], []))
        elif problem.batch:
            assert problem.batch.host
            self._ops.prepare(problem.batch, problem.batch.host)


@dataclasses.dataclass(frozen=True)
class _Reference:
    """A trial's problems, with each one's outputs before and after our own kernel ran."""

    problems: list[Problem]
    initial: list[list[Tensor]]
    expected: list[list[Tensor]]
    microseconds: float


def measure_seconds(ops: Ops, run: Callable[[], None], is_captured: bool) -> float:
    """Time one call as a step would make it: in a graph, or from Python."""

    def repeat() -> None:
        for _ in range(_REPEATS):
            run()

    job = ops.capture(repeat) if is_captured else repeat
    job()
    best = math.inf
    for _ in range(_ROUNDS):
        _synchronise(ops)
        start = time.perf_counter()
        job()
        _synchronise(ops)
        best = min(best, time.perf_counter() - start)
    return best / _REPEATS


def _largest_row_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest error of a row, relative to its norm, or to the typical norm if larger.

    One wrong token among thousands is then as visible as many. NaN gives infinity.
    """
    expected = expected.flatten(1).float()
    norms = expected.norm(dim=1)
    typical = norms.square().mean().sqrt().clamp(min=1e-30)
    errors = (actual.flatten(1).float() - expected).norm(dim=1) / norms.maximum(typical)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def _clone(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.clone() for tensor in tensors]


def _synchronise(ops: Ops) -> None:
    torch.get_device_module(ops.device).synchronize()
