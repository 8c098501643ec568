"""Decodes an image file, and brings it to the size that the model's vision tower takes.

Workers get only the resulting pixels, so no client's file is ever parsed beside a model.
"""

from __future__ import annotations

import contextlib
import copy
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image
from PIL.ExifTags import Base as ExifTag
from PIL.Image import Transpose

from ...core.errors import RequestError
from ...core.prompt import Image
from ...core.settings import ImageSettings
from ...models.spec.vision import VisionSpec

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
_MAX_SIDE = 65535  # JPEG's own limit. Resizing takes memory for each pixel of a side.
# A scan of 31 bytes makes the decoder pass over all the pixels again. Encoders write about ten.
_MAX_SCANS = 100
_SCAN_MARKER = b"\xff\xda\x00"  # with the first byte of its length, which is always short
_SLICE_BYTES = 1 << 20  # searching holds the GIL
# Pillow parses chunks and padding in Python. A file gets so many reads, and more by its size.
_BASE_READS = 20_000
_BYTES_PER_READ = 256
# What turns an image upright, by its EXIF orientation. `ImageOps.exif_transpose` also writes the
# tags back, and fails on the odd ones that some cameras write.
_UPRIGHT = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageFile:
    """A file whose header is within the limits. Its pixels have not been decoded."""

    field: str  # where it is in the request
    data: bytes
    num_tokens: int  # a rotation may yet change this slightly


class ImageReader:
    """Reads images for one model. Its methods take long, and may run on any thread."""

    def __init__(self, spec: VisionSpec, settings: ImageSettings) -> None:
        import transformers

        self._spec = spec
        self._settings = settings
        processor_class = getattr(transformers, spec.processor_class)
        self._processor: Any = processor_class.from_dict(copy.deepcopy(spec.processor))

    def inspect(self, field: str, data: bytes) -> ImageFile:
        """Check a file without decoding it. Raises RequestError."""
        max_pixels = self._settings.max_pixels
        too_many = f"has more than the {max_pixels} pixels of images.max_pixels"
        try:
            with _opened(field, data) as picture:
                width, height = picture.size
                is_jpeg = picture.format in ("JPEG", "MPO")
        except PIL.Image.DecompressionBombError:
            raise RequestError(field, too_many) from None
        if width * height > max_pixels:
            raise RequestError(field, f"an image of {width} x {height} {too_many}")
        if max(width, height) > _MAX_SIDE:
            raise RequestError(field, f"an image's sides must be at most {_MAX_SIDE} pixels")
        if is_jpeg and _count_scans(data) > _MAX_SCANS:
            raise RequestError(field, f"a JPEG must have at most {_MAX_SCANS} scans")
        with _as_request_error(field, "the model cannot take the image"):
            return ImageFile(field, data, self._count_tokens(height, width))

    def read(self, file: ImageFile) -> Image:
        """Decode and resize an image, of an animation the first frame. Its offset is 0.

        Raises RequestError.
        """
        with _opened(file.field, file.data) as picture:
            pixels = _decode(picture)
        with _as_request_error(file.field, "the model cannot take the image"):
            pixels = self._resize(pixels.transpose(2, 0, 1))
        _, height, width = pixels.shape
        side = self._spec.token_pixels
        assert pixels.dtype == np.uint8 and not (height % side or width % side)
        # `tobytes` would reorder the values too, but hold the GIL meanwhile.
        return Image.of(0, height // side, width // side, np.ascontiguousarray(pixels).tobytes())

    def _count_tokens(self, height: int, width: int) -> int:
        if self._spec.model_type == "gemma3":
            return self._spec.max_tokens
        num_patches = self._processor.get_number_of_image_patches(height, width, {})
        return num_patches // self._processor.merge_size**2

    def _resize(self, pixels: np.ndarray) -> np.ndarray:
        """Run the image processor's first stage on pixels[3, H, W]. A rank does the rest."""
        processor = self._processor
        side = self._spec.token_pixels
        if self._spec.model_type == "gemma3":
            return processor.resize(pixels, size=processor.size, resample=processor.resample)
        if self._spec.model_type == "glm5_next":
            return processor.resize(
                pixels,
                resample=processor.resample,
                factor=side,
                temporal_factor=processor.temporal_patch_size,
                min_image_tokens=processor.min_image_tokens,
                max_image_tokens=processor.max_image_tokens,
            )
        return processor.resize(
            pixels, size=processor.size, resample=processor.resample, factor=side
        )


def _decode(picture: PIL.Image.Image) -> np.ndarray:
    """Return an image as [H, W, 3] bytes, upright, and with white behind what is transparent."""
    from transformers.image_transforms import convert_to_rgb

    picture.load()
    transpose = None
    with contextlib.suppress(Exception):  # damaged tags do not make the picture unusable
        transpose = _UPRIGHT.get(picture.getexif().get(ExifTag.Orientation, 1))
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if transpose is not None:
        picture = picture.transpose(transpose)
    return np.asarray(convert_to_rgb(picture, return_numpy=True))


def _count_scans(data: bytes) -> int:
    """Count a JPEG's scan markers. Its compressed data never has those bytes."""
    overlap = len(_SCAN_MARKER) - 1
    starts = range(0, len(data), _SLICE_BYTES)
    return sum(data.count(_SCAN_MARKER, at, at + _SLICE_BYTES + overlap) for at in starts)


class _CountedFile(io.BytesIO):
    """A file that can be read only so often, lest millions of empty chunks hold up other images."""

    def __init__(self, field: str, data: bytes) -> None:
        super().__init__(data)
        self._field = field
        self._reads_left = _BASE_READS + len(data) // _BYTES_PER_READ

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise RequestError(self._field, "the image's file has too many parts; save it again")
        return super().read(size)


@contextlib.contextmanager
def _opened(field: str, data: bytes) -> Iterator[PIL.Image.Image]:
    with _as_request_error(field, "the image is damaged"):
        try:
            picture = PIL.Image.open(_CountedFile(field, data), formats=_FORMATS)
        except PIL.UnidentifiedImageError:
            raise RequestError(field, "is not a JPEG, PNG, WebP or GIF image") from None
        with picture:
            yield picture


@contextlib.contextmanager
def _as_request_error(field: str, what: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, PIL.Image.DecompressionBombError):
        raise
    except Exception as error:  # Pillow's decoders raise many unrelated types
        raise RequestError(field, f"{what}: {error}") from None
