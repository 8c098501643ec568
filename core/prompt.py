"""A prompt: all that decides the cache of a request, from the router to the ranks."""

from __future__ import annotations

import hashlib

from msgspec import Struct
from msgspec.structs import replace


class Image(Struct, frozen=True):
    """An image in a prompt. The vision tower's output replaces the embeddings of its tokens.

    Only this marks tokens as an image. Their ids mean nothing, so a placeholder token that a user
    typed or the model sampled is an ordinary token.
    """

    offset: int  # the position of its first token
    rows: int  # its tokens form a grid, row by row
    columns: int
    digest: bytes  # the SHA-256 of the pixels
    # 8-bit RGB, as [3, height, width] and at the size that the vision tower takes. It is left out
    # of a message whose receiver has nothing to compute.
    pixels: bytes = b""

    @classmethod
    def of(cls, offset: int, rows: int, columns: int, pixels: bytes) -> Image:
        return cls(offset, rows, columns, hashlib.sha256(pixels).digest(), pixels)

    @property
    def stop(self) -> int:
        """The position after its last token."""
        return self.offset + self.rows * self.columns

    def without_pixels(self) -> Image:
        return replace(self, pixels=b"")

    def __repr__(self) -> str:
        return f"Image({self.rows} x {self.columns} tokens at {self.offset})"


class Prompt(Struct, frozen=True):
    """Tokens, the images among them, and the namespace in which their cache is kept."""

    tokens: list[int]
    salt: str = ""  # only prompts with equal salts share cached prefixes
    images: tuple[Image, ...] = ()  # in order, and apart from one another

    def followed_by(self, tokens: list[int]) -> Prompt:
        """Return a copy with more tokens at its end, such as those of an answer."""
        return Prompt(self.tokens + tokens, self.salt, self.images)

    def prefix(self, length: int) -> Prompt:
        """Return the first `length` tokens, with every image that begins among them."""
        images = tuple(image for image in self.images if image.offset < length)
        return Prompt(self.tokens[:length], self.salt, images)

    def without_pixels(self) -> Prompt:
        """Return a copy that names the same cache, but from which none can be computed."""
        return replace(self, images=tuple(image.without_pixels() for image in self.images))
