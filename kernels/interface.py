"""The ops that models, the sampler and transfer are built from. reference.py defines their values.

Shapes: T tokens in the step, S sequences, H heads, D head size, K inputs, N outputs, V vocabulary.

Every back end keeps these rules:

- An op writes into tensors that the caller owns, and never waits for the host: whatever differs
  between two steps of one shape is read from tensors.
- A token's result does not depend on the other sequences in the batch.
- Sums are float32. An activation is float32 or `Ops.activation`, and may be a slice of a wider
  buffer: its last dimension is contiguous, the others have any stride.
- Cache rows that a token may not see can hold any bits, NaN included, and stale table entries may
  point anywhere. Neither may reach a result.
- Padding is a token or sequence whose seat is negative. It touches no page, and its output is
  unspecified.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NewType

import torch
from torch import Tensor

# A matrix and its bias, in whatever form the back end that packed them likes.
Weight = NewType("Weight", object)
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, sequence after sequence. All tensors are int32."""

    positions: Tensor  # [T] consecutive within a sequence
    token_seats: Tensor  # [T] each token's row in the block tables
    starts: Tensor  # [S + 1] sequence s owns tokens [starts[s], starts[s + 1]), at least one
    seats: Tensor  # [S]
    longest: int  # the most tokens that one sequence owns


@dataclass(frozen=True)
class Paged:
    """One cached tensor of a layer. A seat's row `i` is `data[table[seat, i // R], :, i % R]`."""

    data: Tensor  # [pages, H, R, D], strided; offsets into it need 64 bits
    table: Tensor  # [seats, blocks] int32


@dataclass(frozen=True)
class Sight:
    """Which earlier tokens a query attends to, besides itself."""

    window: int = 0  # if set, the last `window` tokens, itself included
    chunk: int = 0  # if set, those since the last multiple of `chunk`


@dataclass(frozen=True)
class Rows:
    """The same n rows of one tensor, in L layers and H heads, and where they lie in staging.

    In staging, a layer's rows are dense [H, n, width], and its checksums dense [H, n] uint32.
    A row's checksum, modulo 2**32, over its little-endian 32-bit words w[0], w[1], ...:

        sum((w[i] ^ (w[i] >> 16)) * (2 * i + 1) * 0x9E3779B1)
            + mix(mix(salt + head) + row index)

    `mix` is MurmurHash3's 32-bit finaliser. Any change to a single word changes the sum, and
    a sound row from another span, layer, head or position does not pass for this one.
    """

    data: Tensor  # [pages, L, H, R, width], strided; a row is a whole number of words
    places: Tensor  # [n, 3] int32: page, row within the page, row index in the sequence
    layers: Tensor  # [L, 3] int64: byte offset of the rows, of the checksums (multiples of 4), salt
    first_head: int = 0  # the model's index of head 0


@dataclass(frozen=True)
class Draws:
    """How to draw one token from each of S rows of logits."""

    temperature: Tensor  # [S] float32; 0 takes the largest logit, the first of equals
    top_k: Tensor  # [S] int32; 0 keeps all
    top_p: Tensor  # [S] float32; 1 keeps all
    keys: Tensor  # [S, 2] int32, the source of a row's noise


class Ops(ABC):
    """One back end, for one model dtype on one device."""

    name: str
    device: torch.device
    dtype: torch.dtype  # weights are rounded to this
    activation: torch.dtype
    threads: int = 1  # CPU threads that the next op may use
    token_minor: frozenset[str] = frozenset()  # cached tensors to store as [width][row] in a page

    def capture(self, ops: Callable[[], Any]) -> Callable[[], Any]:
        """Return a call that has the effect of `ops()`, at less cost if the back end can.

        `ops` must do nothing but call this back end, with the same tensors each time.
        It may be called once now, with no effect on any tensor.
        """
        return ops

    def eager(self, code: Callable[[], Any]) -> None:
        """Run plain torch code as one op, so that it keeps its place in a capture."""
        code()

    # Models

    @abstractmethod
    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        """Take a [N, K] matrix and a [N] bias, on the host and of any float dtype."""

    @abstractmethod
    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
        """out[T, K] = matrix[ids] * scale, for int32 ids."""

    @abstractmethod
    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        """out[T, N] = x[T, K] @ matrix.T + bias, or `+=` with `add`."""

    @abstractmethod
    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        """Normalise [T, D] or [T, H, D] over D, times a float32 gain[D]. `out` may be `x`."""

    @abstractmethod
    def rope(self, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool = False) -> None:
        """Rotate the first 2 * P values of each head of x[T, H, D], in place.

        `angles` is float32 [positions, 2, P]: cosines, then sines. Value `i` is paired with
        `i + P`, or if interleaved, `2 * i` with `2 * i + 1`.
        """

    @abstractmethod
    def gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        """out[T, N] = activation(gate) * up. `out` may be `gate` or `up`."""

    @abstractmethod
    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        """out[S, K] = x[index], for an int32 index and tensors of one dtype."""

    @abstractmethod
    def store(self, cache: Paged, x: Tensor, batch: Batch) -> None:
        """Write x[T, H, D] to each token's row, rounding to nearest even."""

    @abstractmethod
    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        batch: Batch,
        scale: float,
        sight: Sight,
    ) -> None:
        """Causal attention of queries[T, H, D] over the cache, which already holds this step.

        Consecutive query heads share a KV head. Keys and values share a table, and a page has a
        multiple of 16 rows.
        """

    # Sampling

    @abstractmethod
    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        """out[S] int32 = one token from each row of float32 logits[S, V], which may hold -inf.

        After temperature, top_k keeps the logits that reach the k-th largest. Of those, top_p
        keeps each one whose strictly larger ones have less than that share of the mass. The
        winner has the largest logit plus Gumbel noise `-log(-log(u))`, where

            u = ((mix(mix(token + keys[0]) + keys[1]) >> 9) + 0.5) / 2**23

        A row that holds NaN or +inf, or nothing finite, gives -1: there is no right token.
        """

    # Transfer. These may be called from a second thread, beside the ops above.

    @abstractmethod
    def gather(self, staging: Tensor, rows: Rows) -> None:
        """Copy rows from their pages into uint8 `staging`, and write their checksums."""

    @abstractmethod
    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        """Add to int32 damaged[L] each layer's count of rows that fail their checksum.

        No page is read: `rows.data` gives only the shape and dtype.
        """

    @abstractmethod
    def scatter(self, staging: Tensor, rows: Rows) -> None:
        """Copy rows from `staging` into their pages, bit for bit."""
