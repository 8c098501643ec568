"""The ops in C. Each method asserts what its C function assumes, then passes the arguments on.

To add an op, write its struct and function in any .c file here (op.h says how), and a method.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ..interface import Activation, Draws, Rows, Stack, Weight
from ..parameters import Balance, Routing
from .arguments import ABSENT, expect, expect_floats, expect_indices, expect_rows, optional, staged
from .build import load_library
from .cached import CachedOps
from .commands import FLOATS, Commands
from .weights import Packed, Packer, Stacked

_GELU = math.sqrt(8 / math.pi)
# Each activation's `linear`, `cubic` and `bare`, as tokenwise.c takes them.
_CURVES = {"gelu_tanh": (_GELU, 0.044715 * _GELU, False), "sigmoid": (1.0, 0.0, True)}


class COps(CachedOps):
    """A token's result is the same, bit for bit, in any batch and on any number of threads."""

    name = "c"
    device = torch.device("cpu")
    activation = torch.float32

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype not in FLOATS:
            raise ConfigError(
                f"dtype: the C kernels take float32, bfloat16 or float16, not {dtype}"
            )
        self.dtype = dtype
        library = load_library()
        self._commands = Commands(library, self._at_work)
        self._call = self._commands.call
        self._packer = Packer(library, self._commands, dtype)

    def _at_work(self) -> contextlib.AbstractContextManager[int]:
        return self.cores.at_work() if self.cores else contextlib.nullcontext(self.threads)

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
        expect_floats((tokens, packed.inputs), out)
        expect_indices((tokens,), ids)
        self._call("embed", out, packed.panels, ids, packed.outputs, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        packed, tokens = cast(Packed, weight), x.shape[0]
        expect_floats((tokens, packed.inputs), x)
        expect_floats((tokens, packed.outputs), out)
        self._call("matmul", out, x, packed.panels, packed.bias, bool(add))

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        shape = x.shape
        assert len(shape) in (2, 3)
        expect_floats(shape, out, x)
        expect_floats((shape[-1],), gain)
        heads = shape[1] if len(shape) == 3 else 1
        self._call("rms_norm", out, x, gain, heads, float(epsilon), bool(add))

    def rope(self, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool = False) -> None:
        (tokens, _, size), (count, _, pairs) = x.shape, angles.shape
        assert 2 * pairs <= size
        expect_floats(x.shape, x)
        expect_floats((count, 2, pairs), angles)
        expect_indices((tokens,), positions)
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
        expect_floats((tokens, size), out, gate, up)
        curve = (float(slope), 0.0, False) if activation == "silu" else _CURVES[activation]
        self._call("gate", out, gate, up, *curve, float(limit), float(shift))

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        (count, size), (rows, _) = out.shape, x.shape
        expect_rows(x.dtype, (count, size), out)
        expect_rows(x.dtype, (rows, size), x)
        expect_indices((count,), index)
        self._call("take", out, x, index)

    def stack(self, weights: Sequence[Weight]) -> Stack:
        return Stack(Stacked(cast(Sequence[Packed], weights)))

    def matmul_stack(self, out: Tensor, x: Tensor, stack: Stack, choices: Tensor | None) -> None:
        stacked, (tokens, chosen, _) = cast(Stacked, stack), out.shape
        expect_floats((tokens, chosen, stacked.inputs), x)
        expect_floats((tokens, chosen, stacked.outputs), out)
        if choices is None:
            assert chosen == len(stacked.members)
        else:
            expect_indices((tokens, chosen), choices)
        self._commands.keep(stacked)
        self._call("matmul_stack", out, x, stacked.table, ABSENT if choices is None else choices)

    def route(self, choices: Tensor, shares: Tensor, logits: Tensor, routing: Routing) -> None:
        (tokens, experts), chosen = logits.shape, choices.shape[1]
        groups, kept = routing.groups, min(routing.kept_groups, routing.groups)
        assert experts % groups == 0 and 0 < chosen <= experts // groups * kept
        assert kept == groups or experts // groups >= 2
        expect_floats((tokens, experts), logits)
        expect_floats((tokens, chosen), shares)
        expect_indices((tokens, chosen), choices)
        ranking = (optional((experts,), routing.bias), routing.score == "softmax", groups, kept)
        scaling = (bool(routing.normalise), float(routing.scale))
        self._call("route", choices, shares, logits, *ranking, *scaling)

    def mix(self, out: Tensor, x: Tensor, shares: Tensor, add: bool = False) -> None:
        (tokens, outputs, inputs), size = shares.shape, out.shape[2]
        expect_floats(shares.shape, shares)
        expect_floats((tokens, inputs, size), x)
        expect_floats((tokens, outputs, size), out)
        self._call("mix", out, x, shares, bool(add))

    def weigh_streams(self, read: Tensor, carry: Tensor, logits: Tensor, balance: Balance) -> None:
        tokens, streams = read.shape
        expect_floats(read.shape, read)
        expect_floats((tokens, streams, streams + 1), carry)
        expect_floats((tokens, (2 + streams) * streams), logits)
        expect_floats(logits.shape[1:], balance.scale, balance.bias)
        settings = (balance.scale, balance.bias, balance.iterations, float(balance.epsilon))
        self._call("weigh_streams", read, carry, logits, *settings)

    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        count, vocabulary = logits.shape
        expect_floats((count, vocabulary), logits)
        expect(torch.float32, (count,), draws.temperature, draws.top_p)
        expect_indices((count,), out, draws.top_k)
        expect_indices((count, 2), draws.keys)
        self._call("draw", out, logits, draws.temperature, draws.top_k, draws.top_p, draws.keys)

    def gather(self, staging: Tensor, rows: Rows) -> None:
        self._call("gather", *staged(staging, rows), rows.data)

    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        expect_indices((rows.layers.shape[0],), damaged)
        self._call("verify", *staged(staging, rows), damaged)

    def scatter(self, staging: Tensor, rows: Rows) -> None:
        self._call("scatter", *staged(staging, rows), rows.data)
