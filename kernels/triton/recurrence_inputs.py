"""The inputs of the recurrent kernels, and the helpers that load them.

In these helpers, `tile` is (tokens [n], head, the tokens' mask [n]), and `columns` is [1, m].
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false
# pyright: reportAssignmentType=false, reportReturnType=false, reportCallIssue=false

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

L2_NORM_EPSILON = tl.constexpr(1e-6)


class ScanInputs(NamedTuple):
    """The inputs of one recurrent layer, as one kernel argument. Activations come with strides."""

    query: Any
    key: Any
    value: Any  # singular, since a tuple in a kernel has `values` of its own
    forget: Any
    beta: Any  # None for Mamba2
    skip: Any  # None for the delta rule
    rate: Any
    bias: Any
    floor: Any  # None if the decay has no floor
    HEADS_PER_KEY: Any
    KEY_DIM: Any
    BLOCK_KEY_DIM: Any
    NUM_DECAYS: Any  # for each head: 1, or KEY_DIM
    VALUE_DIM: Any
    BLOCK_VALUE_DIM: Any  # columns of the state that one program owns


@triton.jit
def load_tile(x: tl.tuple, tile: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load float32 [n, m]. Tokens and columns that do not exist are zeros."""
    tokens, head, token_mask = tile
    rows = x[0] + tokens[:, None] * x[1] + head * x[2]
    return tl.load(rows + columns, token_mask[:, None] & (columns < WIDTH), 0.0).to(tl.float32)


@triton.jit
def store_tile(
    x: tl.tuple, tile: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor
) -> None:
    tokens, head, token_mask = tile
    rows = x[0] + tokens[:, None] * x[1] + head * x[2]
    tl.store(rows + columns, values, token_mask[:, None] & (columns < WIDTH))


@triton.jit
def load_qk_columns(
    inputs: ScanInputs, x: tl.tuple, tile: tl.tuple, columns: tl.tensor
) -> tl.tensor:
    """Load some columns of the queries or keys, which several heads may share."""
    tokens, head, token_mask = tile
    key_tile = (tokens, head // inputs.HEADS_PER_KEY, token_mask)
    return load_tile(x, key_tile, columns, inputs.KEY_DIM)


@triton.jit
def load_qk(inputs: ScanInputs, x: tl.tuple, tile: tl.tuple) -> tl.tensor:
    """Load whole queries or keys. For the delta rule, they are L2-normalised."""
    vectors = load_qk_columns(inputs, x, tile, tl.arange(0, inputs.BLOCK_KEY_DIM)[None, :])
    if inputs.beta is not None:
        vectors *= tl.rsqrt(tl.sum(vectors * vectors, 1) + L2_NORM_EPSILON)[:, None]
    return vectors


@triton.jit
def decay_columns(inputs: ScanInputs) -> tl.tensor:
    """Return the columns that cover all decays of a head."""
    return tl.arange(0, inputs.BLOCK_KEY_DIM if inputs.NUM_DECAYS > 1 else 1)[None, :]


@triton.jit
def load_log_decay(inputs: ScanInputs, tile: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Return g, the logarithm of the decay. It is 0 for a token that does not exist."""
    _, head, token_mask = tile
    forget = _load_biased_forget(inputs, tile, columns)
    rate = tl.load(inputs.rate + head)
    if inputs.floor is None:
        g = -rate * _softplus(forget)
    else:
        g = inputs.floor * tl.sigmoid(rate * forget)
    # Clamping keeps g finite, so that it can be multiplied by a mask. exp(-200) is 0 already.
    return tl.where(token_mask[:, None], tl.where(g < -200.0, -200.0, g), 0.0)


@triton.jit
def load_strength(inputs: ScanInputs, tile: tl.tuple) -> tl.tensor:
    """Return [n, 1]: how strongly each token writes to the state. In Mamba2 this is dt."""
    column = tl.zeros((1, 1), tl.int32)
    if inputs.beta is None:
        strength = _softplus(_load_biased_forget(inputs, tile, column))
    else:
        strength = tl.sigmoid(load_tile(inputs.beta, tile, column, 1))
    return strength


@triton.jit
def _load_biased_forget(inputs: ScanInputs, tile: tl.tuple, columns: tl.tensor) -> tl.tensor:
    bias_ptrs = inputs.bias + tile[1] * inputs.NUM_DECAYS + columns
    bias = tl.load(bias_ptrs, columns < inputs.NUM_DECAYS, 0.0)
    return load_tile(inputs.forget, tile, columns, inputs.NUM_DECAYS) + bias


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # This is log1p(small). The quotient undoes the rounding of the sum, which loses most of it.
    total = 1.0 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1.0, small, tl.log(total) * small / (total - 1.0))
