"""How a model takes images: their size, their tokens, and their place in attention."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...core.prompt import Image


@dataclass(frozen=True)
class VisionSpec:
    """A model's image input. It holds no tensors."""

    model_type: str  # of the multimodal wrapper
    token_id: int  # what the tokens of an image are filled with
    token_pixels: int  # the side of the square of pixels that one token stands for
    max_tokens: int  # of one image
    working_values: int  # about how many values the tower holds at once, for each token
    processor_class: str  # transformers' image processor
    processor: dict[str, Any] = field(compare=False, repr=False)  # its settings
    # A pixel's channel reaches the tower as (value * rescale - mean) / std.
    rescale: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    # For M-RoPE, the axis that each rotated pair follows: 0 for time, 1 for rows, 2 for columns.
    rope_axes: tuple[int, ...] = ()
    # Whether an image's tokens all attend to one another, so that no step can end among them.
    bidirectional: bool = False
    # For a chat template that writes one token for an image, and leaves the rest to the processor:
    # that token, and the one that ends the image.
    enclosing_ids: tuple[int, int] | None = None

    @property
    def max_overrun(self) -> int:
        """The most tokens by which a step exceeds its budget, to finish an image."""
        return self.max_tokens - 1 if self.bidirectional else 0

    def pixel_shape(self, image: Image) -> tuple[int, int, int]:
        return 3, image.rows * self.token_pixels, image.columns * self.token_pixels

    def rope_shift(self, image: Image) -> int:
        """Return what an image adds to the RoPE positions of all tokens after it.

        Under M-RoPE, an image takes only as many positions as its longer side has tokens.
        """
        if not self.rope_axes:
            return 0
        return max(image.rows, image.columns) - image.rows * image.columns
