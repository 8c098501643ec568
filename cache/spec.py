"""What a layer caches, as data. Allocation and transfer read this and never ask for a kind.

Every cached tensor is a grid of rows, indexed by head and by place in the sequence. Row `i`
stands for tokens [i * stride, (i + 1) * stride). Layer kinds differ only in which rows a
sequence needs in order to go on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from ..core.dtypes import row_planes


@dataclass(frozen=True)
class TensorSpec:
    """One cached tensor of a layer. `axes` names the dimensions of a row, `shape` sizes them."""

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
        return sum(size for _, _, size in self.planes)


@dataclass(frozen=True)
class KVCacheSpec:
    """The tensors of a layer that are paged together, and how far back they are needed.

    full       every earlier token
    sliding    the last `extent` tokens, the current one included
    chunked    the tokens since the last multiple of `extent`
    recurrent  one row, overwritten in place, that sums up everything so far
    """

    kind: str  # a label for people: "full", "latent", "gated-delta"
    tensors: tuple[TensorSpec, ...]
    reach: Literal["full", "sliding", "chunked", "recurrent"] = "full"
    extent: int = 0
    stride: int = 1

    def rows_needed(self, position: int) -> range:
        """The rows that a sequence must hold to compute the token at `position`."""
        match self.reach:
            case "full":
                first = 0
            case "sliding":
                first = max(0, position - self.extent + 1)
            case "chunked":
                first = position - position % self.extent
            case "recurrent":
                first = max(0, position - 1)
        return range(first // self.stride, position // self.stride)

    @property
    def splits_by_token(self) -> bool:
        """Whether DCP deals its tokens to several ranks. Otherwise each of them holds it all."""
        return self.reach == "full" and self.stride == 1

    @property
    def follows_kv_dtype(self) -> bool:
        """State is never rounded, nor is what decides which tokens a layer attends to."""
        return self.reach != "recurrent" and self.kind not in (INDEX, INDEX_TAIL, HIDDEN)

    @property
    def row_bytes(self) -> int:
        """One row of every head of every tensor."""
        return sum(tensor.num_heads * tensor.row_bytes for tensor in self.tensors)

    @property
    def bytes_per_token(self) -> int:
        """Growth without bound. A layer's cache is this per token, plus `fixed_bytes`."""
        return self.row_bytes // self.stride if self.reach == "full" else 0

    @property
    def fixed_bytes(self) -> int:
        """The size at which a bounded cache stops growing."""
        rows = {"full": 0, "recurrent": 1}.get(self.reach, self.extent // self.stride)
        return rows * self.row_bytes


# The kinds that a sparse layer keeps only to choose what to attend to: one pooled key for every
# few tokens, and the tokens of the unfinished pool. Published cache sizes leave them out.
INDEX, INDEX_TAIL = "index", "index-tail"
HIDDEN = "hidden"  # the final hidden state of the last token, which a prediction head goes on from

# For each layer of a model, in order, what it caches. A tensor's name is unique in its layer.
LayerCaches = tuple[tuple[KVCacheSpec, ...], ...]
