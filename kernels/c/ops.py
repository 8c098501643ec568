"""The C back end.

Each method asserts what its C function assumes, and then passes the fields of that function's
argument struct, in order. To add an op, write its struct and function in any .c file here (op.h
says how), and add a method.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from ...core.errors import ConfigError
from ..interface import (
    Activation,
    PackedWeight,
    SamplingMetadata,
    SortedTokens,
    StagedRows,
    WeightStack,
)
from ..parameters import HyperConnectionArgs, RoutingArgs
from .arguments import (
    ABSENT,
    expect,
    expect_floats,
    expect_indices,
    expect_rows,
    optional_floats,
    staging_fields,
)
from .build import load_library
from .cached import CachedOps
from .commands import FLOAT_TYPES, Commands
from .weights import Packer, PanelMatrix, PanelStack

_GELU_SCALE = math.sqrt(8 / math.pi)


class COps(CachedOps):
    """The ops in C, for CPUs.

    A token's result is the same, bit for bit, in any batch and on any number of threads.
    """

    name = "c"
    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype) -> None:
        if dtype not in FLOAT_TYPES:
            raise ConfigError(
                f"dtype: the C kernels take float32, bfloat16 or float16, not {dtype}"
            )
        self.dtype = dtype
        library = load_library()
        self._commands = Commands(library, self._use_threads)
        self._call = self._commands.call
        self._packer = Packer(library, self._commands, dtype)

    def _use_threads(self) -> contextlib.AbstractContextManager[int]:
        return self.cores.busy() if self.cores else contextlib.nullcontext(self.num_threads)

    def capture(self, run_ops: Callable[[], Any]) -> Callable[[], Any]:
        return self._commands.capture(run_ops)

    def eager(self, code: Callable[[], Any]) -> None:
        self._commands.eager(code)

    def read_memory(self, buffer: Tensor) -> int:
        """Read a contiguous buffer as fast as one thread can, to measure memory bandwidth.

        Returns the sum of its 32-bit words, modulo 2**32.
        """
        total = torch.empty(1, dtype=torch.uint32)
        assert buffer.is_contiguous()
        self._commands.call_now("read_memory", total, buffer.view(-1).view(torch.uint8))
        return int(total.item())

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> PackedWeight:
        return PackedWeight(self._packer.pack(matrix, bias))

    def embed(self, out: Tensor, weight: PackedWeight, ids: Tensor, scale: float) -> None:
        matrix = cast(PanelMatrix, weight)
        num_tokens = out.shape[0]
        expect_floats((num_tokens, matrix.in_features), out)
        expect_indices((num_tokens,), ids)
        self._call("embed", out, matrix.panels, ids, matrix.out_features, float(scale))

    def matmul(self, out: Tensor, x: Tensor, weight: PackedWeight, add: bool = False) -> None:
        matrix = cast(PanelMatrix, weight)
        num_tokens = x.shape[0]
        expect_floats((num_tokens, matrix.in_features), x)
        expect_floats((num_tokens, matrix.out_features), out)
        self._call("matmul", out, x, matrix.panels, matrix.bias, bool(add))

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        shape = x.shape
        assert len(shape) in (2, 3)
        expect_floats(shape, out, x)
        expect_floats((shape[-1],), gain)
        num_heads = shape[1] if len(shape) == 3 else 1
        self._call("rms_norm", out, x, gain, num_heads, float(epsilon), bool(add))

    def rope(
        self, x: Tensor, cos_sin: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        num_tokens, _, head_size = x.shape
        num_positions, _, num_pairs = cos_sin.shape
        assert 2 * num_pairs <= head_size
        expect_floats(x.shape, x)
        expect_floats((num_positions, 2, num_pairs), cos_sin)
        expect_indices((num_tokens,), positions)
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
        num_tokens, size = out.shape
        expect_floats((num_tokens, size), out, gate, up)
        if activation == "situ":
            self._call("situ_and_mul", out, gate, up, 1 / slope, float(limit))
            return
        linear, cubic, sigmoid_only = _activation_terms(activation, slope)
        self._call(
            "act_and_mul", out, gate, up, linear, cubic, sigmoid_only, float(limit), float(shift)
        )

    def index_select(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        num_selected, size = out.shape
        num_rows, _ = x.shape
        expect_rows(x.dtype, (num_selected, size), out)
        expect_rows(x.dtype, (num_rows, size), x)
        expect_indices((num_selected,), index)
        self._call("index_select", out, x, index)

    def stack(self, weights: Sequence[PackedWeight]) -> WeightStack:
        return WeightStack(PanelStack(cast(Sequence[PanelMatrix], weights)))

    def grouped_matmul(
        self,
        out: Tensor,
        x: Tensor,
        stack: WeightStack,
        topk_ids: Tensor | None,
        local_share: float = 1.0,
        sorted_tokens: SortedTokens | None = None,
    ) -> None:
        experts = cast(PanelStack, stack)
        num_tokens, top_k, _ = out.shape
        expect_floats((num_tokens, top_k, experts.in_features), x)
        expect_floats((num_tokens, top_k, experts.out_features), out)
        if topk_ids is None:
            assert top_k == len(experts.matrices)
            topk_ids = ABSENT
        else:
            expect_indices((num_tokens, top_k), topk_ids)
        self._commands.keep_alive(experts)
        self._call("grouped_matmul", out, x, experts.table, topk_ids)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, routing: RoutingArgs
    ) -> None:
        num_tokens = len(logits)
        top_k, num_experts = routing.count_routed(topk_weights, logits)
        topk_groups = min(routing.topk_groups, routing.num_groups)
        group_size, remainder = divmod(num_experts, routing.num_groups)
        assert remainder == 0 and 0 < top_k <= group_size * topk_groups
        assert topk_groups == routing.num_groups or group_size >= 2
        assert topk_ids.shape[1] in (top_k, topk_weights.shape[1])
        expect_floats(logits.shape, logits)
        expect_floats((num_tokens, topk_weights.shape[1]), topk_weights)
        expect_indices((num_tokens, topk_ids.shape[1]), topk_ids)
        local = routing.local_range(num_experts)
        self._call(
            "route",
            topk_ids,
            topk_weights,
            logits,
            optional_floats((num_experts,), routing.bias),
            routing.score == "softmax",
            routing.num_groups,
            topk_groups,
            bool(routing.renormalise),
            float(routing.scale),
            local.start,
            len(local),
            num_experts,
            top_k,
        )

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, add: bool = False) -> None:
        num_tokens, num_outputs, num_inputs = weights.shape
        size = out.shape[2]
        expect_floats(weights.shape, weights)
        expect_floats((num_tokens, num_inputs, size), x)
        expect_floats((num_tokens, num_outputs, size), out)
        self._call("weighted_sum", out, x, weights, bool(add))

    def attend_residuals(self, out: Tensor, sums: Tensor, query: Tensor, epsilon: float) -> None:
        num_tokens, _, size = sums.shape
        expect_floats(sums.shape, sums)
        expect_floats((num_tokens, size), out)
        expect_floats((size,), query)
        self._call("attend_residuals", out, sums, query, float(epsilon))

    def hyper_connection_weights(
        self, read: Tensor, carry: Tensor, logits: Tensor, params: HyperConnectionArgs
    ) -> None:
        num_tokens, num_streams = read.shape
        expect_floats(read.shape, read)
        expect_floats((num_tokens, num_streams, num_streams + 1), carry)
        expect_floats((num_tokens, (2 + num_streams) * num_streams), logits)
        expect_floats(logits.shape[1:], params.scale, params.bias)
        self._call(
            "hyper_connection_weights",
            read,
            carry,
            logits,
            params.scale,
            params.bias,
            params.iterations,
            float(params.epsilon),
        )

    def sample(self, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
        num_rows, vocab_size = logits.shape
        expect_floats((num_rows, vocab_size), logits)
        expect(torch.float32, (num_rows,), metadata.temperature, metadata.top_p)
        expect_indices((num_rows,), out, metadata.top_k)
        expect_indices((num_rows, 2), metadata.noise_keys)
        self._call(
            "sample",
            out,
            logits,
            metadata.temperature,
            metadata.top_k,
            metadata.top_p,
            metadata.noise_keys,
        )

    def gather(self, staging: Tensor, rows: StagedRows) -> None:
        self._call("gather", *staging_fields(staging, rows), rows.data)

    def verify(self, num_damaged: Tensor, staging: Tensor, rows: StagedRows) -> None:
        expect_indices((rows.layers.shape[0],), num_damaged)
        self._call("verify", *staging_fields(staging, rows), num_damaged)

    def scatter(self, staging: Tensor, rows: StagedRows) -> None:
        self._call("scatter", *staging_fields(staging, rows), rows.data)


def _activation_terms(
    activation: Literal["silu", "gelu_tanh", "sigmoid"], slope: float
) -> tuple[float, float, bool]:
    """Return the `linear`, `cubic` and `sigmoid_only` fields of `ActAndMul` in tokenwise.c."""
    match activation:
        case "silu":
            return float(slope), 0.0, False
        case "gelu_tanh":
            return _GELU_SCALE, 0.044715 * _GELU_SCALE, False
        case "sigmoid":
            return 1.0, 0.0, True
