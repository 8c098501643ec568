"""Matrix products in which a token's sum has one order, whatever the batch.

The weights are the left operand and the tokens the right. Tensor cores want 64 rows on the left
but only a few columns on the right, so one token and thousands get the same kind of instruction.
It is also the left operand that may come from registers, where a packed format would be widened.
K is never split between programs, and every tile walks it in the same steps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from .device import ALL_REGISTERS, Device, outer_strides

_STEP_BYTES = 128  # of each weight row, per step along K
_BAND = tl.constexpr(8)  # token tiles that sweep the weights together, sharing them in L2


@dataclass(frozen=True)
class Dense:
    """A weight in the model's dtype."""

    matrix: Tensor  # [N, K], contiguous
    bias: Tensor | None  # [N]


class Tile(NamedTuple):
    outputs: int
    tokens: int
    warps: int
    stages: int  # steps whose loads are in flight, where shared memory allows

    def count(self, out: Tensor) -> int:
        return -(-len(out) // self.tokens) * -(-out.shape[1] // self.outputs)


# Few tokens are bound by reading the weights, so their tiles keep many loads in flight.
_TENSOR_CORE_TILES = (Tile(64, 16, 4, 8), Tile(64, 64, 4, 6), Tile(128, 128, 8, 4))
_FLOAT32_TILES = (Tile(32, 16, 4, 4), Tile(64, 64, 8, 3))


def matmul(device: Device, out: Tensor, x: Tensor, weight: Dense, add: bool) -> None:
    matrix, bias = weight.matrix, weight.bias
    assert x.shape == (len(out), matrix.shape[1]) and out.shape[1] == len(matrix)
    tiles = _FLOAT32_TILES if matrix.dtype == torch.float32 else _TENSOR_CORE_TILES
    chosen = _choose(tiles, out, device.processors)
    first = device.first_use(matmul, matrix.shape, bias is None, x.dtype, out.dtype, add)
    step = _STEP_BYTES // matrix.element_size()
    for tile in tiles if first else (chosen,):
        stage_bytes = tile.outputs * _STEP_BYTES + tile.tokens * step * x.element_size()
        device.launch(
            _matmul,
            (tile.count(out) if tile is chosen else 0,),
            *(out, x, matrix, bias),
            *outer_strides(out),
            *outer_strides(x),
            *(len(x), *matrix.shape),
            ADD=add,
            OUTPUTS=tile.outputs,
            TOKENS=tile.tokens,
            STEP=step,
            num_warps=tile.warps,
            num_stages=min(tile.stages, device.shared_memory // stage_bytes),
            maxnreg=ALL_REGISTERS,
        )


def _choose(tiles: tuple[Tile, ...], out: Tensor, processors: int) -> Tile:
    """The smallest tile that holds every token, unless it would leave half the GPU idle."""
    chosen = tiles[0]
    for larger in tiles[1:]:
        if len(out) > chosen.tokens and 2 * larger.count(out) >= processors:
            chosen = larger
    return chosen


@triton.jit(do_not_specialize=["token_count"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tensor,
    bias: tl.tensor | None,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    token_count: tl.tensor,
    output_count: tl.tensor,
    input_count: tl.tensor,
    ADD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    band_tiles = _BAND * tl.cdiv(output_count, OUTPUTS)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    height = tl.minimum(tl.cdiv(token_count, TOKENS) - band * _BAND, _BAND)
    tokens = (band * _BAND + place % height) * TOKENS + tl.arange(0, TOKENS)
    outputs = place // height * OUTPUTS + tl.arange(0, OUTPUTS)
    is_token, is_output = tokens[None, :] < token_count, outputs[:, None] < output_count

    inputs = tl.arange(0, STEP)
    left = matrix + outputs[:, None].to(tl.int64) * input_count + inputs[None, :]
    right = x + tokens[None, :].to(tl.int64) * x_stride + inputs[:, None]
    sums = tl.zeros((OUTPUTS, TOKENS), tl.float32)
    for done in range(0, input_count, STEP):  # pyright: ignore[reportArgumentType]
        is_input = inputs < input_count - done
        weights = tl.load(left + done, is_output & is_input[None, :], 0.0)
        values = tl.load(right + done, is_token & is_input[:, None], 0.0)
        sums = tl.dot(weights, values.to(weights.dtype), sums, input_precision="ieee")

    if bias is not None:
        sums += tl.load(bias + outputs[:, None], is_output, 0.0).to(tl.float32)
    target = out + tokens[None, :].to(tl.int64) * out_stride + outputs[:, None]
    if ADD:
        sums += tl.load(target, is_output & is_token, 0.0).to(tl.float32)
    tl.store(target, sums, is_output & is_token)
