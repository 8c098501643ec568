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
# Until a step has been measured, a device is taken to be slower than any real one, and the step
# gets several times the shortest deadline, since it also warms everything up.
SLOWEST_FLOPS = {"cpu": 5e9, "cuda": 5e12}
_WARM_UP_FACTOR = 4
_FLOPS_PER_IMAGE_TOKEN = 8e9
# A token is taken to cost as much again for each so many tokens of context. Real models have
# cheaper attention, so a long context lengthens the deadline by more than it needs.
_CONTEXT_TOKENS = 1024


class StepHangError(RuntimeError):
    """The ranks have not finished their oldest job in time. The worker cannot go on."""


class StepWatchdog:
    """Gives the oldest queued job a deadline that follows from the worker's measured speed.

    `free_tokens` is the fixed cost of a step, in tokens. `token_flops` is roughly a token's
    arithmetic, and with `slowest_flops` it gives a deadline before any step has been measured.
    """

    def __init__(
        self, min_seconds: float, free_tokens: float, token_flops: float, slowest_flops: float
    ) -> None:
        self._max_token_seconds = token_flops / slowest_flops
        self._max_image_token_seconds = _FLOPS_PER_IMAGE_TOKEN / slowest_flops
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

    def deadline(self, step: SchedulerOutput) -> float:
        """Return the seconds after which a step counts as hung."""
        works = self._measure_work(step)
        plain_rate, attention_rate = (rate.per_second for rate in self._rates)
        if plain_rate and attention_rate:
            predicted = max(works[0] / plain_rate, works[1] / attention_rate)
            seconds = self._min_seconds + _MARGIN * predicted
        else:
            seconds = _WARM_UP_FACTOR * self._min_seconds + works[1] * self._max_token_seconds
        image_work = _measure_image_work(step.images)
        if self._image_rate.per_second:
            return seconds + _MARGIN * image_work / self._image_rate.per_second
        return seconds + image_work * self._max_image_token_seconds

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
        if not job.done() and self._waited_seconds > deadline:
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
