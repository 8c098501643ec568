"""Prefix hashes. Two prefixes of a model share a key only if salt, tokens and images are equal."""

from __future__ import annotations

import bisect
import hashlib
import struct
from collections.abc import Sequence
from typing import Protocol

from ..core.messages import STORE_MARK_TOKENS, Key, StoredPrefix
from ..core.prompt import Image, Prompt

# Prefixes are matched in units of this many tokens, whatever the block size.
UNIT = 16
_UNIT_BYTES = 4 * UNIT  # a token is hashed as a 32-bit integer


def join_identity(sampled: Sequence[str], digests: Sequence[str]) -> str:
    """Return a model's identity: its fingerprints and dtype, a `+`, and its digests."""
    return f"{'/'.join(sampled)}+{'/'.join(digests)}"


def sampled_identity(identity: str) -> str:
    """Return an identity without its digests, which is all that the oldest snapshots have.

    Keys begin from this part, because those snapshots hold keys and no tokens to compute others
    from. So whatever keeps or sends cached rows must compare the whole identity as well as keys.
    """
    return identity.partition("+")[0]


class KeyChain(Protocol):
    """The keys of all prefixes of one token sequence."""

    @property
    def unit(self) -> int: ...

    @property
    def keys(self) -> Sequence[Key]:
        """`keys[i]` is the key of the first `i * unit` tokens. `keys[0]` hashes model and salt."""
        ...

    def __len__(self) -> int:
        """Return the number of tokens."""
        ...

    def key(self, position: int) -> Key:
        """Return the key of the first `position` tokens, which may end inside a unit."""
        ...


class TokenChain:
    """A KeyChain in which each key is the SHA-256 of the previous key and the tokens since then.

    An image is hashed in with its first token, so it names every prefix that holds any of it.

    Cache snapshots on disk depend on these exact keys. The tokens are not copied, and may grow.
    """

    unit = UNIT

    def __init__(self, identity: str, prompt: Prompt) -> None:
        self.prompt = prompt
        self.tokens = prompt.tokens
        parts = (sampled_identity(identity), prompt.salt)
        digests = (hashlib.sha256(part.encode()).digest() for part in parts)
        self._keys = [hashlib.sha256(b"kvspan prefix 1" + b"".join(digests)).digest()]

    @property
    def keys(self) -> list[Key]:
        keys = self._keys
        if len(keys) * UNIT <= len(self.tokens):
            sha256 = hashlib.sha256
            unhashed = _pack(self.tokens[(len(keys) - 1) * UNIT :])
            key = keys[-1]
            images = self.prompt.images
            for end in range(_UNIT_BYTES, len(unhashed) + 1, _UNIT_BYTES):
                key = sha256(key + unhashed[end - _UNIT_BYTES : end]).digest()
                if images:
                    key = _mix_images(key, images, (len(keys) - 1) * UNIT, len(keys) * UNIT)
                keys.append(key)
        return keys

    def __len__(self) -> int:
        return len(self.tokens)

    def key(self, position: int) -> Key:
        assert position <= len(self.tokens)
        num_units, remainder = divmod(position, UNIT)
        unit_key = self.keys[num_units]
        if not remainder:
            return unit_key
        tail = self.tokens[position - remainder : position]
        key = hashlib.sha256(unit_key + _pack(tail)).digest()
        if self.prompt.images:
            return _mix_images(key, self.prompt.images, position - remainder, position)
        return key

    def frozen_prefix(self, length: int) -> TokenChain:
        """Return a chain of the first `length` tokens that never changes, for other threads."""
        chain = TokenChain("", self.prompt.prefix(length).without_pixels())
        chain._keys = self.keys[: length // UNIT + 1]
        return chain


def units_per_mark(unit: int) -> int:
    """Return the units from one mark of a StoredPrefix to the next."""
    return max(1, STORE_MARK_TOKENS // unit)


def describe_stored_prefix(
    chain: KeyChain, length: int, ends: Sequence[int], used_at: int, evicted_until: int
) -> StoredPrefix:
    """Describe for the router a chain's first `length` tokens, which can resume at `ends`."""
    return StoredPrefix(
        marks=list(chain.keys[: length // chain.unit + 1 : units_per_mark(chain.unit)]),
        ends=[(position, chain.key(position)) for position in ends],
        used_at=used_at,
        evicted_until=evicted_until,
    )


def _mix_images(key: Key, images: Sequence[Image], start: int, stop: int) -> Key:
    """Hash the images that begin in [start, stop) into a key.

    What is hashed here is no whole number of tokens long, so no text can have the same key.
    """
    first = bisect.bisect_left(images, start, key=lambda image: image.offset)
    for image in images[first:]:
        if image.offset >= stop:
            break
        place = _pack([image.offset, image.rows, image.columns])
        key = hashlib.sha256(b"kvspan image 1" + key + place + image.digest).digest()
    return key


def _pack(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)
