"""What a layer caches, as data, so that allocation and transfer need not know about layer kinds.

Every cached tensor is a grid of rows, indexed by head and by position. Row `i` stands for tokens
[i * stride, (i + 1) * stride). Layer kinds differ only in which rows a request needs in order to
compute its next token.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from ..core.dtypes import row_planes

# Two kinds of cache that a sparse attention layer keeps only to choose which tokens to attend to.
# Published cache sizes leave them out.
INDEX = "index"  # one pooled key for every few tokens
INDEX_TAIL = "index-tail"  # the tokens that do not yet fill a pool
# The last token's final hidden state, which is the input of a multi-token prediction head.
HIDDEN = "hidden"


@dataclass(frozen=True)
class TensorSpec:
    """One cached tensor of a layer. `axes` and `shape` are the names and sizes of a row's axes."""

    name: str
    num_heads: int
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def planes(self) -> tuple[tuple[str, int, int], ...]:
        return row_planes(self.dtype, self.width)

    @property
    def row_bytes(self) -> int:
        return sum(num_bytes for _, _, num_bytes in self.planes)


@dataclass(frozen=True)
class KVCacheSpec:
    """The tensors of a layer that are paged together, and how far back the layer needs them.

    `reach` says which rows are needed:

    full       every earlier token
    sliding    the last `extent` tokens, the current one included
    chunked    the tokens since the last multiple of `extent`
    recurrent  one row, overwritten in place, that sums up everything so far
    """

    kind: str  # a label for people, such as "full", "latent" or "gated-delta"
    tensors: tuple[TensorSpec, ...]
    reach: Literal["full", "sliding", "chunked", "recurrent"] = "full"
    extent: int = 0  # the size of the window or chunk, in tokens
    stride: int = 1  # tokens per row

    def rows_needed(self, position: int) -> range:
        """Return the rows that a request must hold to compute the token at `position`."""
        first = max(0, first_needed_position(self.reach, self.extent, position))
        return range(first // self.stride, position // self.stride)

    @property
    def splits_by_token(self) -> bool:
        """Whether DCP shards this cache by token. Otherwise every DCP rank holds all of it."""
        return self.reach == "full" and self.stride == 1

    @property
    def follows_kv_dtype(self) -> bool:
        """Whether `kv_dtype` applies. State and sparse attention's index are never quantised."""
        return self.reach != "recurrent" and self.kind not in (INDEX, INDEX_TAIL, HIDDEN)

    @property
    def row_bytes(self) -> int:
        """The size of one row of every head of every tensor."""
        return sum(tensor.num_heads * tensor.row_bytes for tensor in self.tensors)

    @property
    def bytes_per_token(self) -> int:
        """The bytes that each token adds to a full cache, or 0 for any other."""
        return self.row_bytes // self.stride if self.reach == "full" else 0

    @property
    def fixed_bytes(self) -> int:
        """The size at which a window or recurrent cache stops growing, or 0 for a full one."""
        if self.reach == "full":
            return 0
        if self.reach == "recurrent":
            return self.row_bytes
        return self.extent // self.stride * self.row_bytes


def first_needed_position(reach: str, extent: int, position: Any) -> Any:
    """Return the first token whose cache the token at `position` reads. It can be negative.

    `position` is a number or a numpy array.
    """
    if reach == "sliding":
        return position - extent + 1
    if reach == "chunked":
        return position - position % extent
    if reach == "recurrent":
        return position - 1
    return 0


# What each layer of a model caches, in layer order. A tensor's name is unique within its layer.
LayerCaches = tuple[tuple[KVCacheSpec, ...], ...]
