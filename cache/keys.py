"""The names of prefixes. Two prefixes have one name only if model, salt and tokens are the same."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from typing import Protocol

from ..core.messages import Key

# Prefixes are matched in units of this many tokens, whatever the size of a page.
UNIT = 16


class KeyChain(Protocol):
    """The keys along one sequence of tokens."""

    @property
    def unit(self) -> int: ...

    @property
    def keys(self) -> Sequence[Key]:
        """`keys[i]` names the first `i * unit` tokens, so `keys[0]` names the model and salt."""
        ...

    def __len__(self) -> int:
        """In tokens."""
        ...

    def key(self, position: int) -> Key:
        """The name of the first `position` tokens, which may end inside a unit."""
        ...


class TokenChain:
    """Each key is the SHA-256 of the key before it and the tokens since. Stored files rely on it.

    `tokens` is not copied, and may grow.
    """

    unit = UNIT

    def __init__(self, identity: str, salt: str, tokens: list[int]) -> None:
        self.salt, self.tokens = salt, tokens
        parts = (hashlib.sha256(part.encode()).digest() for part in (identity, salt))
        self._keys = [hashlib.sha256(b"kvspan prefix 1" + b"".join(parts)).digest()]

    @property
    def keys(self) -> list[Key]:
        keys, sha256 = self._keys, hashlib.sha256
        if len(keys) * UNIT <= len(self.tokens):
            data, key = _packed(self.tokens[(len(keys) - 1) * UNIT :]), keys[-1]
            for end in range(4 * UNIT, len(data) + 1, 4 * UNIT):
                keys.append(key := sha256(key + data[end - 4 * UNIT : end]).digest())
        return keys

    def __len__(self) -> int:
        return len(self.tokens)

    def key(self, position: int) -> Key:
        assert position <= len(self.tokens)
        units, rest = divmod(position, UNIT)
        whole = self.keys[units]
        if not rest:
            return whole
        return hashlib.sha256(whole + _packed(self.tokens[position - rest : position])).digest()


def _packed(tokens: list[int]) -> bytes:
    return struct.pack(f"<{len(tokens)}I", *tokens)
