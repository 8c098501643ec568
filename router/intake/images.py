"""Turns a conversation's images into pixels. Every limit is checked before any is decoded."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ...core.aio import together
from ...core.errors import ContextLengthError, RequestError
from ...core.prompt import Image
from ...core.settings import ImageSettings
from ...models.loading.vision import NoVision
from ...models.spec.vision import VisionSpec
from ..text.images import ImageSource, ImageTokens
from ..text.tokenizer import Tokenizer
from . import image_urls
from .defaults import ServedModel
from .image_reader import ImageFile, ImageReader

# Both are totals for one request. The resized pixels must fit in one message to a worker.
MAX_FETCHED_BYTES = 64 << 20
MAX_RESIZED_BYTES = 192 << 20

# Decoding one large photo takes hundreds of megabytes, so few are decoded at once. Headers have a
# thread of their own, so that a refusal never waits for other requests' photos.
_DECODING_POOL = ThreadPoolExecutor(2, "image-decode")
_HEADER_POOL = ThreadPoolExecutor(1, "image-header")

_Value = TypeVar("_Value")
# Charges a request for so many more bytes of the router's memory, or raises Overloaded.
Reserve = Callable[[int], None]


class ImageIntake:
    """Fetches, checks and decodes the images of requests to one model, off the event loop."""

    def __init__(self, spec: VisionSpec, settings: ImageSettings, tokens: ImageTokens) -> None:
        self.tokens = tokens
        self._settings = settings
        self._reader = ImageReader(spec, settings)
        self._token_bytes = 3 * spec.token_pixels**2

    async def read(
        self, sources: Sequence[ImageSource], reserve: Reserve, max_model_len: int | None
    ) -> list[Image]:
        """Return the images in order, each with an offset of 0. Raises RequestError.

        With `max_model_len`, images that alone would fill the context are refused.
        """
        max_count = self._settings.max_count
        if len(sources) > max_count:
            problem = f"the request has {len(sources)} images, and images.max_count is {max_count}"
            raise RequestError(sources[max_count].field, problem)
        sources = await self._fetch_all(sources, reserve)
        files = await _run_in(_HEADER_POOL, lambda: [self._inspect(item) for item in sources])
        num_tokens = sum(file.num_tokens for file in files)
        if max_model_len and num_tokens >= max_model_len:
            raise ContextLengthError("messages", max_model_len)
        self._check_total(num_tokens)
        reserve(num_tokens * self._token_bytes)
        images = []
        # Two at a time, so that the requests take turns at the threads.
        for start in range(0, len(files), 2):
            jobs = (functools.partial(self._reader.read, file) for file in files[start : start + 2])
            images += await asyncio.gather(*(_run_in(_DECODING_POOL, job) for job in jobs))
        return images

    async def _fetch_all(
        self, sources: Sequence[ImageSource], reserve: Reserve
    ) -> list[ImageSource]:
        """Replace each address by its file. Nothing is fetched unless all of them are allowed."""
        urls = {
            index: image_urls.check_address(source.field, source.content, self._settings)
            for index, source in enumerate(sources)
            if isinstance(source.content, str) and not image_urls.is_data_url(source.content)
        }
        fetched = list(sources)
        total = 0

        def count(num_bytes: int) -> None:
            nonlocal total
            total += num_bytes
            if total > MAX_FETCHED_BYTES:
                problem = f"their images' addresses hold more than {MAX_FETCHED_BYTES >> 20} MiB"
                raise RequestError("messages", problem)
            reserve(num_bytes)

        async def fetch(index: int) -> None:
            field = sources[index].field
            data = await image_urls.fetch(field, urls[index], self._settings, count)
            fetched[index] = ImageSource(field, data)

        async with together() as tasks:
            for index in urls:
                tasks.create_task(fetch(index))
        return fetched

    def _inspect(self, source: ImageSource) -> ImageFile:
        data = source.content
        if isinstance(data, str):
            data = image_urls.decode_data_url(source.field, data, self._settings)
        image_urls.check_file_size(source.field, len(data), self._settings)
        return self._reader.inspect(source.field, data)

    def _check_total(self, num_tokens: int) -> None:
        max_tokens = MAX_RESIZED_BYTES // self._token_bytes
        if num_tokens > max_tokens:
            problem = f"their images take {num_tokens} tokens, of at most {max_tokens} together"
            raise RequestError("messages", f"{problem}; send fewer or smaller ones")


def open_image_intake(model: ServedModel, tokenizer: Tokenizer) -> ImageIntake | NoVision:
    """Prepare to take a model's images, or return the reason why it takes none."""
    if isinstance(model.vision, NoVision):
        return model.vision
    if not model.image_settings.max_count:
        return NoVision("images.max_count is 0")
    try:
        tokens = ImageTokens(model.vision.spec, tokenizer.added_tokens)
    except KeyError as error:
        return NoVision(f"its tokenizer lacks the image token {error}")
    return ImageIntake(model.vision.spec, model.image_settings, tokens)


def _run_in(pool: ThreadPoolExecutor, work: Callable[[], _Value]) -> asyncio.Future[_Value]:
    return asyncio.get_running_loop().run_in_executor(pool, work)
