"""RoPE's tables of cosines and sines.

They are computed in float32, as they were in training. At long positions, more exact angles would
differ from transformers' by more than a rounding error.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..spec.blocks import Rope, Temperature


def build_cos_sin(rope: Rope | Temperature, num_positions: int) -> Tensor:
    """Return a [num_positions, 2, pairs] table that holds the cosines and then the sines."""
    positions = torch.arange(num_positions, dtype=torch.float32)[:, None]
    if isinstance(rope, Temperature):  # expressed as a scaled rotation by an angle of zero
        magnitudes = 1 + rope.scale * ((positions + 1) / rope.period).floor().log1p()
        no_rotation = torch.tensor([[1.0], [0.0]]).repeat(1, rope.head_size // 2)
        return magnitudes[:, None] * no_rotation
    angles = positions * _compute_frequencies(rope)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude


def _compute_frequencies(rope: Rope) -> Tensor:
    pairs = torch.arange(rope.rotary_dim // 2, dtype=torch.float32)
    unscaled = 1.0 / rope.theta ** (2 * pairs / rope.rotary_dim)
    match rope.scaling:
        case "default":
            return unscaled
        case "linear":
            return unscaled / rope.factor
        case "llama3":
            rotations = rope.original_length / (2 * math.pi / unscaled)
            blend_width = rope.fast_rotations - rope.slow_rotations
            if blend_width > 0:
                unscaled_weight = (rotations - rope.slow_rotations) / blend_width
            else:  # Llama 4 sets both bounds to the same value, which makes the blend a step
                unscaled_weight = (rotations >= rope.fast_rotations).float()
        case "yarn":
            first = _find_pair_index(rope, rope.fast_rotations)
            last = _find_pair_index(rope, rope.slow_rotations)
            if rope.truncate:
                first = math.floor(first)
                last = math.ceil(last)
            first = max(first, 0)
            last = min(last, rope.rotary_dim - 1)
            unscaled_weight = 1 - (pairs - first) / ((last - first) or 1e-3)
    unscaled_weight = unscaled_weight.clamp(0, 1)
    return unscaled / rope.factor * (1 - unscaled_weight) + unscaled * unscaled_weight


def _find_pair_index(rope: Rope, rotations: float) -> float:
    """Return the fractional index of the pair that rotates so often in the original length."""
    inverse_frequency = rope.original_length / (2 * math.pi * rotations)
    return rope.rotary_dim / 2 * math.log(inverse_frequency, rope.theta)
