"""`Ops.sample` in one launch, with no sort and no scratch memory. A program takes one row.

The top-k threshold is found by bisection on the logits' sort keys. Top-p is rejection sampling: if
the token sampled from a larger set is one that top-p keeps, it is also the sample from the kept
set. If not, that token and all less likely ones are dropped, and the row is sampled again with the
same noise. That happens with a probability of at most 1 - top_p.

In the helpers, `row` is (pointer to the logits, vocabulary size), and `scaling` is (largest logit,
temperature).
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false
# pyright: reportOperatorIssue=false, reportCallIssue=false

from __future__ import annotations

from torch import Tensor

import triton
import triton.language as tl

from ..interface import SamplingMetadata
from .device import TritonDevice, next_power_of_2, require_contiguous, with_strides
from .formats import to_sort_key
from .spans import mix_bits

_MAX_BLOCK = 4096  # logits that are read at a time
_INFINITY = tl.constexpr(float("inf"))


def sample(device: TritonDevice, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
    num_rows, vocab_size = logits.shape
    block = min(_MAX_BLOCK, next_power_of_2(vocab_size, minimum=32))
    device.launch(
        _sample,
        (num_rows,),
        out=require_contiguous(out),
        logits=with_strides(logits),
        vocab_size=vocab_size,
        temperatures=require_contiguous(metadata.temperature),
        top_ks=require_contiguous(metadata.top_k),
        top_ps=require_contiguous(metadata.top_p),
        noise_keys=require_contiguous(metadata.noise_keys),
        BLOCK=block,
        num_warps=max(1, block // 256),
    )


@triton.jit
def _load_logits(
    row: tl.tuple, first_token: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a block of token ids and their logits, which are -inf beyond the vocabulary."""
    logits_ptr, vocab_size = row
    tokens = first_token + tl.arange(0, BLOCK)
    return tokens, tl.load(logits_ptr + tokens, tokens < vocab_size, -_INFINITY)


@triton.jit
def _reduce_argmax(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest score, and the lowest token that has it."""
    max_score = tl.max(scores)
    return max_score, tl.min(tl.where(scores == max_score, tokens, 2**31 - 1))


@triton.jit
def _greedy(row: tl.tuple, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the largest logit, with NaN as +inf, and the first token that has it."""
    _, vocab_size = row
    best = tl.full((BLOCK,), -_INFINITY, tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for first_token in range(0, vocab_size, BLOCK):
        tokens, logits = _load_logits(row, first_token, BLOCK)
        logits = tl.where(logits != logits, _INFINITY, logits)
        new_best = tl.maximum(best, logits)
        best_tokens = tl.where(logits > best, tokens, best_tokens)
        best = new_best
    return _reduce_argmax(best, best_tokens)


@triton.jit
def _top_k_threshold(row: tl.tuple, top_k: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return a sort key that is reached by exactly the logits at or above the k-th largest."""
    _, vocab_size = row
    min_key = tl.zeros((), tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    num_kept = vocab_size
    while (bit != 0) & (num_kept > top_k):
        counts = tl.zeros((BLOCK,), tl.int32)
        for first_token in range(0, vocab_size, BLOCK):
            tokens, logits = _load_logits(row, first_token, BLOCK)
            is_kept = (to_sort_key(logits) >= (min_key | bit)) & (tokens < vocab_size)
            counts += is_kept.to(tl.int32)
        count = tl.sum(counts)
        min_key = tl.where(count >= top_k, min_key | bit, min_key)
        num_kept = tl.where(count >= top_k, count, num_kept)
        bit = bit >> 1
    return min_key


@triton.jit
def _apply_temperature(logits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    # With the largest logit moved to 0, no temperature is small enough to overflow.
    max_logit, temperature = scaling
    return tl.div_rn(logits - max_logit, tl.broadcast_to(temperature, logits.shape))


@triton.jit
def _gumbel_max(
    row: tl.tuple, scaling: tl.tuple, noise_keys: tl.tensor, min_key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Sample one of the tokens whose sort key is at least `min_key`."""
    _, vocab_size = row
    first_seed = tl.load(noise_keys).to(tl.uint32)
    second_seed = tl.load(noise_keys + 1).to(tl.uint32)
    best = tl.full((BLOCK,), -_INFINITY, tl.float32)
    best_tokens = tl.zeros((BLOCK,), tl.int32)
    for first_token in range(0, vocab_size, BLOCK):
        tokens, logits = _load_logits(row, first_token, BLOCK)
        bits = mix_bits(mix_bits(tokens.to(tl.uint32) + first_seed) + second_seed)
        uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
        noisy = _apply_temperature(logits, scaling) - tl.log(-tl.log(uniform))
        noisy = tl.where(to_sort_key(logits) >= min_key, noisy, -_INFINITY)
        new_best = tl.maximum(best, noisy)
        best_tokens = tl.where(noisy > best, tokens, best_tokens)
        best = new_best
    return _reduce_argmax(best, best_tokens)[1]


@triton.jit
def _sum_mass(
    row: tl.tuple, scaling: tl.tuple, min_key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Sum the probabilities of the tokens from `min_key` up, relative to the likeliest token's."""
    _, vocab_size = row
    mass = tl.zeros((BLOCK,), tl.float32)
    for first_token in range(0, vocab_size, BLOCK):
        logits = _load_logits(row, first_token, BLOCK)[1]
        is_kept = to_sort_key(logits) >= min_key
        mass += tl.where(is_kept, tl.exp(_apply_temperature(logits, scaling)), 0.0)
    return tl.sum(mass)


@triton.jit(do_not_specialize=["out", "temperatures", "top_ks", "top_ps", "noise_keys"])
def _sample(
    out: tl.tensor,
    logits: tl.tuple,
    vocab_size: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    seq = tl.program_id(0).to(tl.int64)
    row_ptr = logits[0] + seq * logits[1]
    row_len = tl.cast(vocab_size, tl.int32)
    row = (row_ptr, row_len)
    max_logit, token = _greedy(row, BLOCK)
    temperature = tl.load(temperatures + seq)
    if tl.abs(max_logit) == _INFINITY:
        token = tl.full((), -1, tl.int32)
    elif temperature != 0.0:
        top_k = tl.load(top_ks + seq)
        top_p = tl.load(top_ps + seq)
        scaling = (max_logit, temperature)
        row_noise_keys = noise_keys + 2 * seq
        min_key = _top_k_threshold(row, tl.where(top_k > 0, top_k, row_len), BLOCK)
        token = _gumbel_max(row, scaling, row_noise_keys, min_key, BLOCK)
        if top_p < 1.0:
            top_p_mass = top_p * _sum_mass(row, scaling, min_key, BLOCK)
            # Reject the token while the likelier ones alone reach top_p. `min_key` rises on every
            # turn, so the loop ends at the largest logit at the latest.
            min_key = to_sort_key(tl.load(row_ptr + token)) + 1
            while (min_key <= to_sort_key(max_logit)) & (
                _sum_mass(row, scaling, min_key, BLOCK) >= top_p_mass
            ):
                token = _gumbel_max(row, scaling, row_noise_keys, min_key, BLOCK)
                min_key = tl.maximum(min_key, to_sort_key(tl.load(row_ptr + token))) + 1
    tl.store(out + seq, token)
