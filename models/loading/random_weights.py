"""Random weights, which let a config be served or measured at full size without its checkpoint.

They stand in for a checkpoint's stored tensors, codes and scales included, so they reach a back end
by the same path as real ones. A value depends only on the model, its tensor's name and its index in
the whole tensor. So every rank and layout agrees, and a rank computes only its own slices.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from ...kernels.quantised import Quantised
from ..spec.weight_map import WeightSlice
from .quant_layout import QuantLayout
from .quant_plan import QuantPlan
from .quant_read import read_quantised

_NUM_KEYS = 1 << 22  # more than any axis has indices
# The root mean squares of a random int8, FP8 code (see `_FP8_MASK`) and 4-bit code.
_INT8_RMS = 73.9
_FP8_RMS = 0.6
_FP4_RMS = 2.9
_INT4_RMS = 4.6
_WORD_MIXER = 0x2F1B4D67  # spreads a random byte over the eight codes of an int32
_CENTRED_ZEROS = 0x78787878  # eight zero points whose mean is that of the codes
_FP8_MASK = 0b1011_1111  # without the exponent's top bit, a code is below 2 and never NaN
_FP8_ONE = 0b0011_1000
_E8M0_BIAS = 127
# A random mixer averages over tokens. At full strength it would make all tokens' hidden states
# alike, and they would all choose the same experts.
_MIXER_OUTPUT = re.compile(r"\.(o|out)_proj\.")
_MIXER_GAIN = 0.1


class RandomReader:
    """A weight reader that computes each slice on `device`, which may be the meta device."""

    def __init__(self, seed: str, raw_config: Mapping[str, Any], device: torch.device) -> None:
        self._seed = seed
        self._plan = QuantPlan(raw_config)
        self._device = device

    def __call__(self, part: WeightSlice) -> Tensor | Quantised:
        layout = self._plan.find_layout(part)
        if layout:
            return read_quantised(part, layout, functools.partial(self._stored, layout, part))
        values = self._plain(part)
        return values.T if part.transposed else values

    def _plain(self, part: WeightSlice) -> Tensor:
        if "bias" in part.name:
            return self._uniform(part, deviation=0.02)
        if len(part.shape) == 1 or part.name.endswith("A_log"):  # gains, and rates of decay
            return self._uniform(part, deviation=0.05).add_(1)
        return self._uniform(part, _matrix_deviation(part))

    def _stored(self, layout: QuantLayout, matrix: WeightSlice, part: WeightSlice) -> Tensor:
        """Return a slice of the codes or scales of a quantised matrix."""
        kind = layout.format.kind
        if kind == "int4":
            return self._stored_int4(layout, matrix, part)
        if part.name == layout.codes.name:
            codes = self._bytes(part).view(torch.uint8)
            return codes & _FP8_MASK if kind == "fp8" else codes
        scale = _matrix_deviation(matrix) / (_FP8_RMS if kind == "fp8" else _FP4_RMS)
        if kind == "fp8" or part.name != layout.scales.name:
            return self._uniform(part, deviation=0.1).float().add_(1).mul_(scale)
        lowest = _FP8_ONE if kind == "nvfp4" else _E8M0_BIAS + math.floor(math.log2(scale))
        return (self._bytes(part).view(torch.uint8) & 1).add_(lowest)

    def _stored_int4(self, layout: QuantLayout, matrix: WeightSlice, part: WeightSlice) -> Tensor:
        if part.name == layout.scales.name:
            scale = _matrix_deviation(matrix) / _INT4_RMS
            return self._uniform(part, deviation=0.1).add_(1).mul_(scale)
        words = self._bytes(part).int()
        is_codes = part.name == layout.codes.name
        return words.mul_(_WORD_MIXER) if is_codes else words.fill_(_CENTRED_ZEROS)

    def _uniform(self, part: WeightSlice, deviation: float) -> Tensor:
        symmetric = self._bytes(part) | 1  # the odd numbers from -127 to 127
        return symmetric.to(torch.bfloat16).mul_(deviation / _INT8_RMS)

    def _bytes(self, part: WeightSlice) -> Tensor:
        """Return an int8 for each element of a slice.

        Each index of each axis has a random odd 32-bit key. An element's byte is the top byte of
        the product of its keys, so a matrix takes one pass of integer multiplication.
        """
        shape = [len(indices) for indices in part.selection if isinstance(indices, range)]
        if self._device.type == "meta":
            return torch.empty(shape, dtype=torch.int8, device=self._device)
        keys = _keys_on(self._device)
        product = keys[self._first_key(part.name, axis=-1, size=1)]
        for axis, (size, indices) in enumerate(zip(part.shape, part.selection, strict=True)):
            axis_keys = keys[self._first_key(part.name, axis, size) :]
            if isinstance(indices, int):
                product = product * axis_keys[indices]
            else:
                kept = slice(indices.start, indices.stop, indices.step)
                product = product[..., None] * axis_keys[kept]
        return product.reshape(-1).view(torch.int8)[3::4].view(shape)

    def _first_key(self, name: str, axis: int, size: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{self._seed} {name} {axis}".encode()) % (_NUM_KEYS - size)


@functools.cache
def _keys_on(device: torch.device) -> Tensor:
    """Return the keys. numpy guarantees that PCG64's raw output is the same in every version."""
    keys = np.random.PCG64(0).random_raw(_NUM_KEYS // 2).view(np.int32) | 1
    return torch.from_numpy(keys).to(device)


def _matrix_deviation(part: WeightSlice) -> float:
    """Return the standard deviation at which a matrix's outputs are as large as its inputs."""
    inputs_come_first = len(part.shape) == 3 and part.transposed  # as in some fused experts
    num_inputs = part.shape[-2 if inputs_come_first else -1]
    gain = _MIXER_GAIN if _MIXER_OUTPUT.search(part.name) else 1.0
    return gain / math.sqrt(num_inputs)
