"""The ops in C. Each method asserts what its C function assumes, then passes the arguments on.

To add an op, write its struct and function in any .c file here (op.h says how), and a method.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ..interface import Activation, Batch, Draws, Ops, Paged, Rows, Sight, Weight
from .build import load_library
from .commands import FLOATS, Commands
from .weights import Packed, Packer

_GELU = math.sqrt(8 / math.pi)
# Each activation's `linear`, `cubic` and `bare`, as tokenwise.c takes them.
_CURVES = {"gelu_tanh": (_GELU, 0.044715 * _GELU, False), "sigmoid": (1.0, 0.0, True)}
_ABSENT = torch.empty(0)
# Attention keeps a block of queries and their sums on the stack.
_LARGEST_HEAD = 1024


class COps(Ops):
    """A token's result is the same, bit for bit, in any batch and on any number of threads."""

    name = "c"
    device = torch.device("cpu")
    activation = torch.float32
    token_minor = frozenset({"key"})

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise ConfigError(
                f"dtype: the C kernels take float32, bfloat16 or float16, not {dtype}"
            )
        self.dtype = dtype
        library = load_library()
        self._commands = Commands(library, lambda: self.threads)
        self._call = self._commands.call
        self._packer = Packer(library, self._commands, dtype)

    def capture(self, ops: Callable[[], Any]) -> Callable[[], Any]:
        return self._commands.capture(ops)

    def eager(self, code: Callable[[], Any]) -> None:
        self._commands.eager(code)

    def read_memory(self, buffer: Tensor) -> int:
        """Read a contiguous buffer as fast as one thread can. Returns its words' sum, mod 2**32."""
        total = torch.empty(1, dtype=torch.uint32)
        assert buffer.is_contiguous()
        self._commands.call_now("read_memory", total, buffer.view(-1).view(torch.uint8))
        return int(total.item())

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        return Weight(self._packer.pack(matrix, bias))

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
        packed, tokens = cast(Packed, weight), out.shape[0]
        _floats((tokens, packed.inputs), out)
        _indices((tokens,), ids)
        self._call("embed", out, packed.panels, ids, packed.outputs, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        packed, tokens = cast(Packed, weight), x.shape[0]
        _floats((tokens, packed.inputs), x)
        _floats((tokens, packed.outputs), out)
        self._call("matmul", out, x, packed.panels, packed.bias, bool(add))

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        shape = x.shape
        assert len(shape) in (2, 3)
        _floats(shape, out, x)
        _floats((shape[-1],), gain)
        heads = shape[1] if len(shape) == 3 else 1
        self._call("rms_norm", out, x, gain, heads, float(epsilon), bool(add))

    def rope(self, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool = False) -> None:
        (tokens, _, size), (count, _, pairs) = x.shape, angles.shape
        assert 2 * pairs <= size
        _floats(x.shape, x)
        _floats((count, 2, pairs), angles)
        _indices((tokens,), positions)
        self._call("rope", x, angles, positions, bool(interleaved))

    def gate(
        self,
        out: Tensor,
        gate: Tensor,
        up: Tensor,
        activation: Activation,
        limit: float = math.inf,
        slope: float = 1.0,
        shift: float = 0.0,
    ) -> None:
        tokens, size = out.shape
        _floats((tokens, size), out, gate, up)
        curve = (float(slope), 0.0, False) if activation == "silu" else _CURVES[activation]
        self._call("gate", out, gate, up, *curve, float(limit), float(shift))

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        (count, size), (rows, _) = out.shape, x.shape
        _rows_of(x.dtype, (count, size), out)
        _rows_of(x.dtype, (rows, size), x)
        _indices((count,), index)
        self._call("take", out, x, index)

    def store(self, cache: Paged, x: Tensor, batch: Batch) -> None:
        (_, heads, _, size), tokens = cache.data.shape, x.shape[0]
        _floats((tokens, heads, size), x)
        _indices((tokens,), batch.positions, batch.token_seats)
        self._call("store", *_paged(cache), x, batch.positions, batch.token_seats)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        batch: Batch,
        scale: float,
        sight: Sight,
        sinks: Tensor | None = None,
        totals: Tensor | None = None,
    ) -> None:
        (tokens, heads, _), sequences = queries.shape, batch.seats.shape[0]
        (_, kv_heads, rows, key_size), value_size = keys.data.shape, values.data.shape[3]
        for size in (key_size, value_size):
            if size % 8 or size > _LARGEST_HEAD:
                raise ConfigError(
                    f"the C kernels need a head size that is a multiple of 8, up to "
                    f"{_LARGEST_HEAD}, not {size}; KVSPAN_KERNELS=torch takes any"
                )
        assert values.data.shape[1:3] == (kv_heads, rows) and values.data.dtype == keys.data.dtype
        assert heads % kv_heads == 0 and rows % 16 == 0
        assert keys.data.stride(2) == 1, "keys must be token-minor"
        assert values.data.stride(3) == 1, "values must be token-major"
        _floats((tokens, heads, key_size), queries)
        _floats((tokens, heads, value_size), out)
        _indices((tokens,), batch.positions)
        _indices((sequences,), batch.seats)
        _indices((sequences + 1,), batch.starts)
        if sinks is not None:
            _floats((heads,), sinks)
        if totals is not None:
            _floats((tokens, heads), totals)
        caches = (*_paged(keys), *_paged(values))
        places = (batch.positions, batch.starts, batch.seats)
        settings = (float(scale), sight.window, sight.chunk)
        optional = (_ABSENT if tensor is None else tensor for tensor in (sinks, totals))
        self._call("attend", out, queries, *caches, *places, *settings, *optional)

    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        count, vocabulary = logits.shape
        _floats((count, vocabulary), logits)
        _typed(torch.float32, (count,), draws.temperature, draws.top_p)
        _indices((count,), out, draws.top_k)
        _indices((count, 2), draws.keys)
        self._call("draw", out, logits, draws.temperature, draws.top_k, draws.top_p, draws.keys)

    def gather(self, staging: Tensor, rows: Rows) -> None:
        self._call("gather", *_staged(staging, rows), rows.data)

    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        _indices((rows.layers.shape[0],), damaged)
        self._call("verify", *_staged(staging, rows), damaged)

    def scatter(self, staging: Tensor, rows: Rows) -> None:
        self._call("scatter", *_staged(staging, rows), rows.data)


def _typed(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    for tensor in tensors:
        assert tensor.dtype is dtype, f"expected {dtype}, got {tensor.dtype}"
        assert tensor.shape == shape, f"expected shape {tuple(shape)}, got {tuple(tensor.shape)}"


def _rows_of(dtype: torch.dtype, shape: tuple[int, ...], *tensors: Tensor) -> None:
    _typed(dtype, shape, *tensors)
    for tensor in tensors:
        assert tensor.stride()[-1] == 1 or shape[-1] == 1, "the last dimension must be contiguous"


def _floats(shape: tuple[int, ...], *tensors: Tensor) -> None:
    _rows_of(torch.float32, shape, *tensors)


def _indices(shape: tuple[int, ...], *tensors: Tensor) -> None:
    _typed(torch.int32, shape, *tensors)


def _paged(cache: Paged) -> tuple[Tensor, Tensor]:
    if cache.hands != 1 or cache.data.dtype not in FLOATS:
        raise NotImplementedError("the C kernels take no fp8 cache, and none split by tokens")
    assert cache.table.dtype is torch.int32 and cache.table.ndim == 2
    return cache.data, cache.table


def _staged(staging: Tensor, rows: Rows) -> tuple[Tensor | int, ...]:
    """The fields of `Staged` in transfer.c."""
    _, layers, heads, _, width = rows.data.shape
    item = rows.data.element_size()
    assert item <= 4 and width * item % 4 == 0
    _rows_of(torch.uint8, (staging.shape[0],), staging)
    _indices((rows.places.shape[0], 3), rows.places)
    _typed(torch.int64, (layers, 3), rows.layers)
    return staging, rows.places, rows.layers, heads, width * item, rows.first_head
