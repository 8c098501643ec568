"""How the sequences of a mixed batch are dealt to programs, with no read by the host.

An op has two forms, and a sequence's own length picks one: decode for one token, prefill for more.
Each form is launched over the whole batch, and leaves the other's sequences alone. A token counts
as SHARING pairs, such as its query heads, and a program takes a tile of one sequence's pairs.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportReturnType=false

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

import triton
import triton.language as tl

from ..interface import ForwardBatch
from .device import Device, dense

# The kernels' names for `sequence_arguments`. They are slices, whose alignment varies.
SEQUENCE_ARGUMENTS = ("positions", "starts", "seats", "sequences")


def sequence_arguments(batch: ForwardBatch) -> tuple[Tensor, Tensor, Tensor, int]:
    tensors = dense(batch.positions), dense(batch.query_start_loc), dense(batch.req_slots)
    return *tensors, len(batch.req_slots)


def forms(device: Device, batch: ForwardBatch, *layer: Hashable) -> tuple[bool, ...]:
    """DECODE for each launch. The first call for a kind of layer has both, to compile them."""
    kinds = ((x.dtype, x.shape[1:], x.stride()) if isinstance(x, Tensor) else x for x in layer)
    return (True, False) if device.first_use(*kinds) or batch.max_query_len > 1 else (True,)


def tile_count(batch: ForwardBatch, sharing: int, pairs: int, decode: bool) -> int:
    """The first dimension of a grid whose programs call `find_tile`."""
    if decode:
        return len(batch.req_slots) * -(-sharing // pairs)
    return len(batch.positions) * sharing // pairs + len(batch.req_slots)


@triton.jit
def decoded_sequence(SHARING: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0) // ((SHARING + PAIRS - 1) // PAIRS)


@triton.jit
def find_tile(
    starts: tl.tensor,
    seats: tl.tensor,
    sequences: tl.tensor,
    SHARING: tl.constexpr,
    PAIRS: tl.constexpr,
    DECODE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Its sequence's first token, length and seat; its first pair there; and whether it is idle."""
    if DECODE:
        sequence = decoded_sequence(SHARING, PAIRS)
        tile = tl.program_id(0) % ((SHARING + PAIRS - 1) // PAIRS)
    else:
        # Sequence s has the programs from starts[s] * SHARING // PAIRS + s on, of which at most
        # one is spare. Late tiles of attention read the most keys, so they start first.
        program = tl.num_programs(0) - 1 - tl.program_id(0)
        sequence, beyond = 0, sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            reached = tl.load(starts + middle) * SHARING // PAIRS + middle <= program
            sequence = tl.where(reached, middle, sequence)
            beyond = tl.where(reached, beyond, middle)
        tile = program - tl.load(starts + sequence) * SHARING // PAIRS - sequence
    start, seat = tl.load(starts + sequence), tl.load(seats + sequence)
    length = tl.load(starts + sequence + 1) - start
    idle = (seat < 0) | ((length == 1) != DECODE) | (tile * PAIRS >= length * SHARING)
    return start.to(tl.int64), length, seat.to(tl.int64), tile * PAIRS, idle
