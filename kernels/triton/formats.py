"""Floats, by bit operations.

An A100 has no instruction for 8-bit and 4-bit ones and the interpreter's casts round wrongly, so
this way every GPU runs the code that was tested.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false

from __future__ import annotations

import triton
import triton.language as tl

from .. import fp8

_LARGEST = tl.constexpr(fp8.E4M3_MAX)
_SMALLEST_SCALE = tl.constexpr(fp8.MIN_SCALE)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Placed in a float16, a code reads as its value / 2**8, subnormal or not."""
    wide = codes.to(tl.uint16)
    magnitude = (wide & 0x7F) << 7
    bits = tl.where(magnitude == 0x3F80, 0x7E00, magnitude | ((wide & 0x80) << 8))
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float32)


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    """[n, 2 * m] from bytes [n, m]. Placed in a float16, a code reads as its value / 2**14."""
    halves = tl.interleave(codes & 15, codes >> 4).to(tl.uint16)
    bits = ((halves & 7) << 9) | ((halves & 8) << 12)
    return (bits.to(tl.float16, bitcast=True) * 16384.0).to(tl.float32)


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    """2 ** (code - 127), which for code 0 is a subnormal float32."""
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def quantise(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `fp8.quantise`, for float32 [n, m]: the codes, and scales [n, 1]."""
    # Magnitudes order as their bits do, and then NaN is the largest rather than ignored.
    largest = tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None]
    scales = tl.div_rn(largest.to(tl.float32, bitcast=True), _LARGEST)
    scales = tl.where(scales < _SMALLEST_SCALE, _SMALLEST_SCALE, scales)
    scaled = tl.div_rn(rows, tl.broadcast_to(scales, rows.shape))

    magnitude = tl.minimum(tl.abs(scaled), _LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drop 20 bits, to nearest even, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last place of 2**14 is 2**-9, the step between subnormals, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    codes = tl.where(scaled != scaled, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (codes | sign).to(tl.uint8), scales


@triton.jit
def rank_of(scores: tl.tensor) -> tl.tensor:
    """Unsigned integers in the order of the scores. Both zeros get the same one."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)
