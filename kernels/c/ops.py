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
from ..interface import Activation, PackedWeight, SamplingMetadata, StagedRows, WeightStack
from ..parameters import HyperConnectionArgs, RoutingArgs
from .arguments import ABSENT, expect, expect_floats, expect_indices, expect_rows, optional, staged
from .build import load_library
from .cached import CachedOps
from .commands import FLOATS, Commands
from .weights import Packer, PanelMatrix, PanelStack

_GELU = math.sqrt(8 / math.pi)
# Each activation's `linear`, `cubic` and `bare`, as tokenwise.c takes them.
_CURVES = {"gelu_tanh": (_GELU, 0.044715 * _GELU, False), "sigmoid": (1.0, 0.0, True)}


class COps(CachedOps):
    """A token's result is the same, bit for bit, in any batch and on any number of threads."""

    name = "c"
    device = torch.device("cpu")
    activation_dtype = torch.float32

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
        return self.cores.busy() if self.cores else contextlib.nullcontext(self.num_threads)

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], Any]:
        return self._commands.capture(run_ops)

    def eager(self, code: Callable[[], Any]) -> None:
        self._commands.eager(code)

    def read_memory(self, buffer: Tensor) -> int:
        """Read a contiguous buffer as fast as one thread can. Returns its words' sum, mod 2**32."""
        total = torch.empty(1, dtype=torch.uint32)
        assert buffer.is_contiguous()
        self._commands.call_now("read_memory", total, buffer.view(-1).view(torch.uint8))
        return int(total.item())

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        return PackedWeight(self._packer.pack(matrix, bias))

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        packed, tokens = cast(PanelMatrix, weight), out.shape[0]
        expect_floats((tokens, packed.inputs), out)
        expect_indices((tokens,), ids)
        self._call("embed", out, packed.panels, ids, packed.outputs, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        packed, tokens = cast(PanelMatrix, weight), x.shape[0]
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

    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        (tokens, _, size), (count, _, pairs) = x.shape, cos_sin.shape
        assert 2 * pairs <= size
        expect_floats(x.shape, x)
        expect_floats((count, 2, pairs), cos_sin)
        expect_indices((tokens,), positions)
        self._call("rope", x, cos_sin, positions, bool(interleaved))

    def act_and_mul(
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

    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        (count, size), (rows, _) = out.shape, x.shape
        expect_rows(x.dtype, (count, size), out)
        expect_rows(x.dtype, (rows, size), x)
        expect_indices((count,), index)
        self._call("take", out, x, index)

    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        return WeightStack(PanelStack(cast(Sequence[PanelMatrix], weights)))

    def grouped_matmul(
        self, out: Tensor, x: Tensor, stack: WeightStack, topk_ids: Tensor | None
    ) -> None:
        stacked, (tokens, chosen, _) = cast(PanelStack, stack), out.shape
        expect_floats((tokens, chosen, stacked.inputs), x)
        expect_floats((tokens, chosen, stacked.outputs), out)
        if topk_ids is None:
            assert chosen == len(stacked.members)
        else:
            expect_indices((tokens, chosen), topk_ids)
        self._commands.keep(stacked)
        self._call("matmul_stack", out, x, stacked.table, ABSENT if topk_ids is None else topk_ids)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        (tokens, experts), chosen = logits.shape, topk_ids.shape[1]
        groups, kept = routing.num_groups, min(routing.topk_groups, routing.num_groups)
        assert experts % groups == 0 and 0 < chosen <= experts // groups * kept
        assert kept == groups or experts // groups >= 2
        expect_floats((tokens, experts), logits)
        expect_floats((tokens, chosen), topk_weights)
        expect_indices((tokens, chosen), topk_ids)
        ranking = (optional((experts,), routing.bias), routing.score == "softmax", groups, kept)
        scaling = (bool(routing.renormalise), float(routing.scale))
        self._call("route", topk_ids, topk_weights, logits, *ranking, *scaling)

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        (tokens, outputs, inputs), size = weights.shape, out.shape[2]
        expect_floats(weights.shape, weights)
        expect_floats((tokens, inputs, size), x)
        expect_floats((tokens, outputs, size), out)
        self._call("mix", out, x, weights, bool(add))

    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        tokens, streams = read.shape
        expect_floats(read.shape, read)
        expect_floats((tokens, streams, streams + 1), carry)
        expect_floats((tokens, (2 + streams) * streams), logits)
        expect_floats(logits.shape[1:], params.scale, params.bias)
        settings = (params.scale, params.bias, params.iterations, float(params.epsilon))
        self._call("weigh_streams", read, carry, logits, *settings)

    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        count, vocabulary = logits.shape
        expect_floats((count, vocabulary), logits)
        expect(torch.float32, (count,), metadata.temperature, metadata.top_p)
        expect_indices((count,), out, metadata.top_k)
        expect_indices((count, 2), metadata.noise_keys)
        self._call(
            "draw",
            out,
            logits,
            metadata.temperature,
            metadata.top_k,
            metadata.top_p,
            metadata.noise_keys,
        )

    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        self._call("gather", *staged(staging, rows), rows.data)

    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        expect_indices((rows.layers.shape[0],), num_damaged)
        self._call("verify", *staged(staging, rows), num_damaged)

    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        self._call("scatter", *staged(staging, rows), rows.data)
