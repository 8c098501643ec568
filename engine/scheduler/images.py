"""The scheduler's rules for prompts that hold images."""

from __future__ import annotations

from collections.abc import Callable

from ...models.spec.vision import VisionSpec
from ..step import ImageChunk, SchedulerOutput
from .batch import ScheduledBatch
from .request import Request


class ImagePolicy:
    """Decides where a chunk may end, and tells the ranks where a step's images are.

    `require_tower(request)` returns whether the vision tower is loaded, and loads it if not.
    """

    def __init__(self, spec: VisionSpec, require_tower: Callable[[Request], bool]) -> None:
        self.spec = spec
        self._require_tower = require_tower

    def admits(self, request: Request, start: int) -> bool:
        """Return whether a request with images can be computed here, from `start` on."""
        return request.images[-1].stop <= start or self._require_tower(request)

    def fit_chunk(
        self, request: Request, start: int, num_tokens: int, batch: ScheduledBatch
    ) -> int:
        """Move a chunk's end out of an image whose tokens attend to one another.

        One request in each step may overrun the budget to finish its image, so no budget is too
        small for one. The others stop before theirs, which may leave them no token.

        A chunk may begin inside an image: the cached rows before it were computed with all of it.
        """
        stop = start + num_tokens
        if self.spec.bidirectional and num_tokens:
            for image in request.images:
                if not image.offset < stop < image.stop:
                    continue
                if batch.overrunning not in (None, request):
                    return max(0, image.offset - start)
                batch.overrunning = request
                return image.stop - start
        return num_tokens

    def describe_images(self, batch: ScheduledBatch) -> None:
        """Add the images of a finished plan to its step, and their effect on RoPE's positions."""
        step = batch.step
        first_index = 0
        for index, request in enumerate(batch.requests):
            num_tokens = step.num_scheduled[index]
            if request.images:
                start = step.num_computed[index]
                self._describe_chunk(step, request, range(start, start + num_tokens), first_index)
            first_index += num_tokens

    def _describe_chunk(
        self, step: SchedulerOutput, request: Request, chunk: range, first_index: int
    ) -> None:
        to_index = first_index - chunk.start  # from a position to an index into `token_ids`
        shift = 0
        text_start = chunk.start
        for image in request.images:
            if image.offset >= chunk.stop:
                break
            if image.stop > chunk.start:
                start = max(image.offset, chunk.start)
                if shift and text_start < start:
                    step.rope_shifts.append((text_start + to_index, start + to_index, shift))
                text_start = min(image.stop, chunk.stop)
                image_chunk = ImageChunk(
                    image=image,
                    req_slot=request.req_slot,
                    first_index=start + to_index,
                    start=start - image.offset,
                    stop=text_start - image.offset,
                    rope_position=image.offset + shift,
                )
                step.images.append(image_chunk)
            shift += self.spec.rope_shift(image)
        if shift and text_start < chunk.stop:
            step.rope_shifts.append((text_start + to_index, chunk.stop + to_index, shift))
