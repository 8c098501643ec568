"""Where a conversation's images are: in its messages, in the rendered prompt and in its tokens.

A message's content stays one text, in which each image is a mark that no client can guess. So the
images are found without looking for the model's placeholder, which a user may also type.
"""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ...core.errors import RequestError
from ...core.prompt import Image, Prompt
from ...models.spec.vision import VisionSpec


@dataclass(frozen=True)
class ImageSource:
    """An image as a client gave it."""

    field: str  # where it is in the request
    content: str | bytes = dataclasses.field(repr=False)  # a URL, or a file


class ChatImages:
    """The images of one conversation, in the order in which they were added."""

    def __init__(self) -> None:
        self.sources: list[ImageSource] = []
        self._nonce = ""

    def __bool__(self) -> bool:
        return bool(self.sources)

    def add(self, path: str, content: str | bytes) -> str:
        """Add an image, and return the mark that stands for it in a message's text."""
        self._nonce = self._nonce or secrets.token_hex(16)
        self.sources.append(ImageSource(path, content))
        return self._mark(len(self.sources) - 1)

    def join(self, parts: Iterable[str]) -> str:
        """Join a message's texts and marks. Newlines come between texts, and not beside a mark."""
        pieces = []
        after_text = False
        for part in parts:
            is_text = not (self._nonce and part.startswith(self._nonce))
            pieces.append("\n" + part if is_text and after_text else part)
            after_text = is_text
        return "".join(pieces)

    def as_parts(self, message: dict[str, Any]) -> dict[str, Any]:
        """Return a message as chat templates take one with images. Each is between two marks."""
        content = message["content"]
        if not content or self._nonce not in content:
            return message
        parts: list[dict[str, str]] = []
        for count, piece in enumerate(self._split(content)):
            if count % 2:
                mark = {"type": "text", "text": self._mark(int(piece))}
                parts += [mark, {"type": "image"}, mark]
            elif piece:
                parts.append({"type": "text", "text": piece})
        return message | {"content": parts}

    def split_prompt(self, prompt: str) -> tuple[list[str], list[int]]:
        """Split a prompt that was rendered from `as_parts`, and drop the marks.

        The odd pieces are what the template wrote for an image. Their indices in `sources` are
        returned too, since a template may reorder messages. Raises RequestError if it lost one.
        """
        pieces = self._split(prompt)
        opening = list(map(int, pieces[1::4]))
        closing = list(map(int, pieces[3::4]))
        if opening != closing or sorted(opening) != list(range(len(self.sources))):
            lost = next((i for i in range(len(self.sources)) if closing.count(i) != 1), 0)
            raise _unrendered(self.sources[lost])
        return pieces[::2], opening

    def _mark(self, index: int) -> str:
        return f"{self._nonce}-{index}."

    def _split(self, text: str) -> list[str]:
        """Return the texts around the marks, with each mark's index between them."""
        first, *rest = text.split(f"{self._nonce}-")
        return [first, *(piece for tail in rest for piece in tail.split(".", 1))]


@dataclass(frozen=True)
class Placeholders:
    """Which of a prompt's placeholder tokens stand for images."""

    count: int  # of all of them, typed ones included
    images: dict[int, int]  # by a placeholder's number: the index of its image


class ImageTokens:
    """Writes images into a prompt as the model's own processor does."""

    def __init__(self, spec: VisionSpec, added_tokens: dict[str, int]) -> None:
        """Raises KeyError if the tokenizer lacks one of the model's image tokens."""
        texts = {token: text for text, token in added_tokens.items()}
        self._spec = spec
        self._placeholder_id = spec.enclosing_ids[0] if spec.enclosing_ids else spec.token_id
        self._placeholder = texts[self._placeholder_id]
        self._expanded = self._placeholder
        if spec.enclosing_ids:
            self._expanded = f"\n\n{self._placeholder}{texts[spec.enclosing_ids[1]]}\n\n"

    def locate(self, prompt: str, images: ChatImages) -> tuple[str, Placeholders]:
        """Return the text to tokenise, with one placeholder for each image. Raises RequestError."""
        pieces, order = images.split_prompt(prompt)
        found = {}
        count = 0
        for number, index in enumerate(order):
            count += pieces[2 * number].count(self._placeholder)
            written = pieces[2 * number + 1]
            if written.count(self._placeholder) != 1:
                raise _unrendered(images.sources[index])
            pieces[2 * number + 1] = written.replace(self._placeholder, self._expanded)
            found[count] = index
            count += 1
        return "".join(pieces), Placeholders(count + pieces[-1].count(self._placeholder), found)

    def expand(
        self, token_ids: list[int], placeholders: Placeholders, images: Sequence[Image]
    ) -> Prompt:
        """Give each image its tokens and its offset. Raises RequestError."""
        positions = [at for at, token in enumerate(token_ids) if token == self._placeholder_id]
        if len(positions) != placeholders.count:
            problem = f"their images cannot be told from the text around {self._placeholder}"
            raise RequestError("messages", problem)
        keeps_placeholder = self._spec.enclosing_ids is not None
        expanded: list[int] = []
        placed = []
        start = 0
        for number, index in placeholders.images.items():
            expanded += token_ids[start : positions[number] + keeps_placeholder]
            image = replace(images[index], offset=len(expanded))
            expanded += [self._spec.token_id] * (image.stop - image.offset)
            placed.append(image)
            start = positions[number] + 1
        return Prompt(expanded + token_ids[start:], images=tuple(placed))


def _unrendered(source: ImageSource) -> RequestError:
    return RequestError(source.field, "this model's chat template shows no image in this message")
