"""Notices a step that hangs, in a kernel or a collective, while the worker's process lives on."""

from __future__ import annotations

import asyncio
import operator
from typing import Any

from .rate import RateMeter
from .step import ImageChunk, SchedulerOutput

# The shortest deadline, by device type. On a GPU a step may first have to compile a kernel.
DEFAULT_HANG_SECONDS = {"cpu": 15.0, "cuda": 90.0}
_MARGIN = 10  # How many times its predicted time a step may take on top of that.
_TICK_SECONDS = 0.5
# A token is taken to cost as much again for each so many tokens of context. Real models have
# cheaper attention, so a long context lengthens the deadline by more than it needs.
_CONTEXT_TOKENS = 1024


class StepHangError(RuntimeError):
    """The ranks have not finished their oldest job in time. The worker cannot go on."""


class StepWatchdog:
    """Gives the oldest queued job a deadline that follows from the worker's measured speed.

    `free_tokens` is the fixed cost of a step, in tokens. Nothing has a deadline until one step has
    been measured, and no step with images until one of those has.
    """

    def __init__(self, min_seconds: float, free_tokens: float) -> None:
        self._min_seconds = min_seconds
        self._free_tokens = free_tokens
        # Speed is measured twice: as if attention were free, and as if it were very costly.
        self._rates = (RateMeter(), RateMeter())
        self._image_rate = RateMeter()  # The vision tower's speed has nothing to do with those.
        self._job: asyncio.Future[Any] | None = None
        self._waited_seconds = 0.0

    def record(self, step: SchedulerOutput, seconds: float) -> None:
        """Learn from a step that has finished."""
        if step.images:
            # A later chunk of an image usually finds it encoded.
            first_chunks = [chunk for chunk in step.images if not chunk.start]
            if first_chunks:
                self._image_rate.add(_measure_image_work(first_chunks), seconds)
            return
        for rate, work in zip(self._rates, self._measure_work(step), strict=True):
            rate.add(work, seconds)

    def deadline(self, step: SchedulerOutput) -> float | None:
        """Return the seconds after which a step counts as hung."""
        predictions = []
        for rate, work in zip(self._rates, self._measure_work(step), strict=True):
            if rate.per_second is None:
                return None
            predictions.append(work / rate.per_second)
        seconds = max(predictions)
        if step.images:
            if self._image_rate.per_second is None:
                return None
            seconds += _measure_image_work(step.images) / self._image_rate.per_second
        return self._min_seconds + _MARGIN * seconds

    async def tick(self, job: asyncio.Future[Any], step: SchedulerOutput) -> None:
        """Wait a moment, and raise StepHangError if `job` has now been the oldest for too long.

        Time is counted in ticks, so a pause of the whole process or machine is no hang.
        """
        if job is not self._job:
            self._job = job
            self._waited_seconds = 0.0
        await asyncio.sleep(_TICK_SECONDS)
        self._waited_seconds += _TICK_SECONDS
        deadline = self.deadline(step)
        if not job.done() and deadline is not None and self._waited_seconds > deadline:
            raise StepHangError(
                f"a step of {len(step.token_ids)} tokens has not finished in {deadline:.0f} s; "
                "if it was only slow, raise cluster.hang_seconds"
            )

    def _measure_work(self, step: SchedulerOutput) -> tuple[float, float]:
        num_passes = max(step.num_proposals, default=1)
        plain = self._free_tokens * num_passes + len(step.token_ids)
        num_attended = sum(map(operator.mul, step.num_scheduled, step.num_computed))
        num_attended += len(step.token_ids) * max(step.num_scheduled, default=0) // 2
        return plain, plain + num_attended / _CONTEXT_TOKENS


def _measure_image_work(chunks: list[ImageChunk]) -> float:
    """Measure the encoding of whole images, whose tokens all attend to one another."""
    sizes = (chunk.image.rows * chunk.image.columns for chunk in chunks)
    return sum(size * (1 + size / _CONTEXT_TOKENS) for size in sizes)
