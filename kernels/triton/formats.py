"""Conversions between floating-point formats, done with bit operations.

An A100 has no instructions for 8-bit and 4-bit floats, and the interpreter's casts round wrongly.
With bit operations, every GPU runs the code that the interpreter tested.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportCallIssue=false
# pyright: reportAttributeAccessIssue=false, reportOperatorIssue=false

from __future__ import annotations

import triton
import triton.language as tl

from .. import fp8

_E4M3_MAX = tl.constexpr(fp8.E4M3_MAX)
_MIN_SCALE = tl.constexpr(fp8.MIN_SCALE)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Decode fp8 codes to float32."""
    # Placed in a float16, a code reads as its value / 2**8, even if it is subnormal.
    wide = codes.to(tl.uint16)
    magnitude = (wide & 0x7F) << 7
    is_nan = magnitude == 0x3F80
    bits = tl.where(is_nan, 0x7E00, magnitude | ((wide & 0x80) << 8))
    return (bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0).to(tl.float32)


@triton.jit
def place_e2m1(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Turn bytes [n, m], each of two fp4 codes, into the bits [n, 2 * m] of a 16-bit float type.

    There, a code reads as its value / 2**(exponent bias - 1), even if it is subnormal. Both codes
    of a byte are placed at once, in the halves of one 32-bit register.
    """
    SHIFT: tl.constexpr = DTYPE.fp_mantissa_width - 1
    spread = codes.to(tl.uint32) * 0x1001  # One code is now at bit 0, and the other at bit 16.
    pair = ((spread << SHIFT) & (0x70007 << SHIFT)) | ((spread << 12) & 0x80008000)
    return tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16))


@triton.jit
def from_e2m1(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Decode bytes [n, m], each of two fp4 codes, to [n, 2 * m] of a 16-bit float type."""
    placed = place_e2m1(codes, DTYPE).to(DTYPE, bitcast=True)
    return placed * tl.full((), 2.0 ** (DTYPE.exponent_bias - 1), DTYPE)


@triton.jit
def place_int4(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Decode bytes [n, m], each of two 4-bit integers, to [n, 2 * m] of a 16-bit float type.

    The result is exact, but too large by 2**(mantissa bits), the number whose last bit is worth 1.
    """
    OFFSET: tl.constexpr = (
        DTYPE.exponent_bias + DTYPE.fp_mantissa_width
    ) << DTYPE.fp_mantissa_width
    pair = ((codes.to(tl.uint32) * 0x1001) & 0xF000F) | (OFFSET * 0x10001)
    return tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def from_e8m0(codes: tl.tensor) -> tl.tensor:
    """Decode exponents to 2 ** (code - 127), which for code 0 is a subnormal float32."""
    return tl.maximum(codes.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)


@triton.jit
def quantise(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quantise float32 [n, m] as `fp8.quantise` does. Returns the codes, and scales [n, 1]."""
    # Magnitudes have the order of their bits. Compared that way, NaN wins instead of being ignored.
    max_bits = tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None]
    scales = tl.div_rn(max_bits.to(tl.float32, bitcast=True), _E4M3_MAX)
    scales = tl.where(scales < _MIN_SCALE, _MIN_SCALE, scales)
    scaled = tl.div_rn(rows, tl.broadcast_to(scales, rows.shape))

    magnitude = tl.minimum(tl.abs(scaled), _E4M3_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Drop 20 bits, rounding to nearest even, and move the exponent's bias from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2**14 is worth 2**-9, the step between subnormals, so this addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    is_nan = scaled != scaled
    codes = tl.where(is_nan, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    sign = (scaled.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (codes | sign).to(tl.uint8), scales


@triton.jit
def to_sort_key(scores: tl.tensor) -> tl.tensor:
    """Map float32 scores to uint32 keys of the same order. Both zeros get the same key."""
    bits = tl.where(scores == 0.0, 0, scores.to(tl.int32, bitcast=True))
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)
