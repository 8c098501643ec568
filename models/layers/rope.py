"""Tables of rotary angles.

They are computed in float32, as the models were trained: at long positions, more exact angles
would differ from transformers' by more than rounding.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..spec.blocks import Rope, Temperature


def angle_table(rope: Rope | Temperature, length: int) -> Tensor:
    """[length, 2, pairs]: cosines, then sines."""
    positions = torch.arange(length, dtype=torch.float32)[:, None]
    if isinstance(rope, Temperature):  # a turn by no angle, with a magnitude
        magnitudes = 1 + rope.scale * ((positions + 1) / rope.period).floor().log1p()
        return magnitudes[:, None] * torch.tensor([[1.0], [0.0]]).repeat(1, rope.size // 2)
    angles = positions * _frequencies(rope)
    return torch.stack([angles.cos(), angles.sin()], 1) * rope.magnitude


def _frequencies(rope: Rope) -> Tensor:
    pairs = torch.arange(rope.size // 2, dtype=torch.float32)
    plain = 1.0 / rope.theta ** (2 * pairs / rope.size)
    few, many = rope.turns
    match rope.scaling:
        case "default":
            return plain
        case "linear":
            return plain / rope.factor
        case "llama3":
            turns = rope.original_length / (2 * math.pi / plain)
            # Llama 4 has few == many, which is a step.
            fast = (turns - few) / (many - few) if many > few else (turns >= many).float()
        case "yarn":
            first, last = _pair_that_turns(rope, many), _pair_that_turns(rope, few)
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.size - 1)
            fast = 1 - (pairs - first) / ((last - first) or 1e-3)
    fast = fast.clamp(0, 1)
    return plain / rope.factor * (1 - fast) + plain * fast


def _pair_that_turns(rope: Rope, turns: float) -> float:
    return rope.size / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
