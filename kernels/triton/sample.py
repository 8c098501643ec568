"""`Ops.sample` in two launches, with no sort.

The first launch gives each row many programs. They summarise each group of consecutive logits: its
largest logit, its probability mass, and the token that it would give if it were the whole row. The
second launch has one program for each row, and needs only the summaries unless the row is cut.

For top-k or top-p, it reads a shortlist: the groups whose largest logit may be kept. The k largest
logits lie in the k best groups, and their threshold is found by bisection on sort keys. Top-p is
rejection sampling: if the token sampled from a larger set is one that top-p keeps, it is also the
sample from the kept set. If not, that token and all less likely ones are dropped, and the rest are
sampled again with the same noise. That happens with a probability of at most 1 - top_p.

In the helpers, `row` is (pointer to the logits, vocabulary size), `shortlist` is (pointer to the
groups' indices, their number), and `scaling` is (largest logit, temperature).
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportGeneralTypeIssues=false, reportReturnType=false
# pyright: reportOperatorIssue=false, reportCallIssue=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from ..interface import SamplingMetadata
from .device import TritonDevice, ceil_div, next_power_of_2, require_contiguous, with_strides
from .formats import to_sort_key
from .spans import mix_bits

_MAX_BLOCK = 4096  # logits that are read at a time, and groups in a row
_MIN_GROUP_SIZE = 8
_INFINITY = tl.constexpr(float("inf"))


class GroupSummaries(NamedTuple):
    """Scratch memory for the groups of S rows, as one kernel argument. Each is [S, NUM_GROUPS]."""

    maxima: Any  # with NaN as +inf
    masses: Any  # relative to the group's own maximum. Like `winners`, not for top-k or greedy rows
    winners: Any
    shortlists: Any
    NUM_GROUPS: Any  # a power of 2; those beyond the vocabulary are never written
    GROUP_SIZE: Any
    BLOCK_GROUPS: Any  # groups that are read at a time


def sample(device: TritonDevice, out: Tensor, logits: Tensor, metadata: SamplingMetadata) -> None:
    num_rows, vocab_size = logits.shape
    block = min(_MAX_BLOCK, next_power_of_2(vocab_size, minimum=32))
    group_size = next_power_of_2(ceil_div(vocab_size, block), _MIN_GROUP_SIZE)
    num_groups = next_power_of_2(ceil_div(vocab_size, group_size))
    summaries = GroupSummaries(
        maxima=device.scratch("group maxima", torch.float32, num_rows, num_groups),
        masses=device.scratch("group masses", torch.float32, num_rows, num_groups),
        winners=device.scratch("group winners", torch.int32, num_rows, num_groups),
        shortlists=device.scratch("shortlists", torch.int32, num_rows, num_groups),
        NUM_GROUPS=tl.constexpr(num_groups),
        GROUP_SIZE=tl.constexpr(group_size),
        BLOCK_GROUPS=tl.constexpr(block // group_size),
    )
    arguments = {
        "summaries": summaries,
        "logits": with_strides(logits),
        "vocab_size": vocab_size,
        "temperatures": require_contiguous(metadata.temperature),
        "top_ks": require_contiguous(metadata.top_k),
        "noise_keys": require_contiguous(metadata.noise_keys),
        "num_warps": max(1, block // 256),
    }
    device.launch(_summarise_groups, (num_rows, ceil_div(vocab_size, block)), **arguments)
    top_ps = require_contiguous(metadata.top_p)
    device.launch(_sample, (num_rows,), out=require_contiguous(out), top_ps=top_ps, **arguments)


@triton.jit
def _load_groups(
    row: tl.tuple, groups: tl.tensor, mask: tl.tensor, GROUP_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tokens [n, GROUP_SIZE] of groups [n, 1], and their logits or, if masked, -inf."""
    logits_ptr, vocab_size = row
    tokens = groups * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
    return tokens, tl.load(logits_ptr + tokens, (tokens < vocab_size) & mask, -_INFINITY)


@triton.jit
def _apply_temperature(logits: tl.tensor, scaling: tl.tuple) -> tl.tensor:
    # With the largest logit moved to 0, no temperature is small enough to overflow.
    max_logit, temperature = scaling
    return tl.div_rn(logits - max_logit, tl.broadcast_to(temperature, logits.shape))


@triton.jit
def _gumbel_noise(tokens: tl.tensor, noise_keys: tl.tensor) -> tl.tensor:
    first_seed = tl.load(noise_keys).to(tl.uint32)
    second_seed = tl.load(noise_keys + 1).to(tl.uint32)
    bits = mix_bits(mix_bits(tokens.to(tl.uint32) + first_seed) + second_seed)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit
def _argmax(scores: tl.tensor, tokens: tl.tensor, AXIS: tl.constexpr = None) -> tl.tensor:
    """Return the lowest of the tokens that have the highest score."""
    is_best = scores == tl.max(scores, AXIS, keep_dims=True)
    return tl.min(tl.where(is_best, tokens, 2**31 - 1), AXIS)


@triton.jit
def _has_top_k(top_k: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return (top_k > 0) & (top_k < vocab_size)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "noise_keys"])
def _summarise_groups(
    summaries: GroupSummaries,
    logits: tl.tuple,
    vocab_size: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    noise_keys: tl.tensor,
) -> None:
    seq = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * summaries.BLOCK_GROUPS + tl.arange(0, summaries.BLOCK_GROUPS)
    mask = groups * summaries.GROUP_SIZE < vocab_size
    row = (logits[0] + seq * logits[1], vocab_size)
    tokens, values = _load_groups(row, groups[:, None], mask[:, None], summaries.GROUP_SIZE)
    maxima = tl.max(tl.where(values != values, _INFINITY, values), 1)
    offsets = seq * summaries.NUM_GROUPS + groups
    tl.store(summaries.maxima + offsets, maxima, mask)
    temperature = tl.load(temperatures + seq)
    if (temperature == 0.0) | _has_top_k(tl.load(top_ks + seq), vocab_size):
        return
    origins = tl.where(maxima == -_INFINITY, 0.0, maxima)
    scaled = _apply_temperature(values, (origins[:, None], temperature))
    winners = _argmax(scaled + _gumbel_noise(tokens, noise_keys + 2 * seq), tokens, 1)
    tl.store(summaries.masses + offsets, tl.sum(tl.exp(scaled), 1), mask)
    tl.store(summaries.winners + offsets, winners, mask)


@triton.jit
def _write_shortlist(shortlist_ptr: tl.tensor, maxima: tl.tensor, min_key: tl.tensor) -> tl.tensor:
    """List the groups that have a finite logit from `min_key` up, and return their number."""
    is_listed = (to_sort_key(maxima) >= min_key) & (maxima > -_INFINITY)
    offsets = tl.cumsum(is_listed.to(tl.int32), 0) - 1
    tl.store(shortlist_ptr + offsets, tl.arange(0, maxima.shape[0]), is_listed)
    tl.debug_barrier()  # Other threads read what this one wrote.
    return tl.sum(is_listed.to(tl.int32))


@triton.jit
def _load_listed(
    summaries: GroupSummaries, row: tl.tuple, shortlist: tl.tuple, first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tokens and the logits of one block of the shortlist's groups."""
    shortlist_ptr, num_listed = shortlist
    entries = first + tl.arange(0, summaries.BLOCK_GROUPS)[:, None]
    groups = tl.load(shortlist_ptr + entries, entries < num_listed, 0)
    return _load_groups(row, groups, entries < num_listed, summaries.GROUP_SIZE)


@triton.jit
def _top_k_threshold(
    summaries: GroupSummaries,
    row: tl.tuple,
    shortlist: tl.tuple | None,
    maxima: tl.tensor,
    top_k: tl.tensor,
) -> tl.tensor:
    """Return a sort key that is reached by exactly the values at or above the k-th largest.

    The values are the shortlist's logits, or if there is no shortlist, the groups' maxima.
    """
    min_key = tl.zeros((), tl.uint32)
    bit = tl.full((), 1 << 31, tl.uint32)
    count = top_k + 1
    while (bit != 0) & (count != top_k):
        if shortlist is None:
            counts = (to_sort_key(maxima) >= (min_key | bit)).to(tl.int32)
        else:
            counts = tl.zeros((summaries.BLOCK_GROUPS, summaries.GROUP_SIZE), tl.int32)
            for first in range(0, shortlist[1], summaries.BLOCK_GROUPS):
                logits = _load_listed(summaries, row, shortlist, first)[1]
                counts += (to_sort_key(logits) >= (min_key | bit)).to(tl.int32)
        count = tl.sum(counts)
        min_key = tl.where(count >= top_k, min_key | bit, min_key)
        bit = bit >> 1
    return min_key


@triton.jit
def _gumbel_max(
    summaries: GroupSummaries,
    row: tl.tuple,
    shortlist: tl.tuple,
    scaling: tl.tuple,
    noise_keys: tl.tensor,
    min_key: tl.tensor,
) -> tl.tensor:
    """Sample one of the shortlist's tokens whose sort key is at least `min_key`."""
    best = tl.full((summaries.BLOCK_GROUPS, summaries.GROUP_SIZE), -_INFINITY, tl.float32)
    best_tokens = tl.zeros(best.shape, tl.int32)
    for first in range(0, shortlist[1], summaries.BLOCK_GROUPS):
        tokens, logits = _load_listed(summaries, row, shortlist, first)
        noisy = _apply_temperature(logits, scaling) + _gumbel_noise(tokens, noise_keys)
        noisy = tl.where(to_sort_key(logits) >= min_key, noisy, -_INFINITY)
        new_best = tl.maximum(best, noisy)
        best_tokens = tl.where(noisy > best, tokens, best_tokens)
        best = new_best
    return _argmax(best, best_tokens)


@triton.jit
def _sum_mass(
    summaries: GroupSummaries,
    row: tl.tuple,
    shortlist: tl.tuple,
    scaling: tl.tuple,
    min_key: tl.tensor,
) -> tl.tensor:
    """Sum the shortlist's probabilities from `min_key` up, relative to the likeliest token's."""
    mass = tl.zeros((summaries.BLOCK_GROUPS, summaries.GROUP_SIZE), tl.float32)
    for first in range(0, shortlist[1], summaries.BLOCK_GROUPS):
        logits = _load_listed(summaries, row, shortlist, first)[1]
        is_kept = to_sort_key(logits) >= min_key
        mass += tl.where(is_kept, tl.exp(_apply_temperature(logits, scaling)), 0.0)
    return tl.sum(mass)


@triton.jit
def _sample_row(
    summaries: GroupSummaries,
    row: tl.tuple,
    maxima: tl.tensor,
    scaling: tl.tuple,
    noise_keys: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
) -> tl.tensor:
    """Sample from a valid row whose temperature is not 0."""
    logits_ptr, vocab_size = row
    first_group = tl.program_id(0).to(tl.int64) * summaries.NUM_GROUPS
    shortlist_ptr = summaries.shortlists + first_group
    if _has_top_k(top_k, vocab_size):
        min_key = _top_k_threshold(summaries, row, None, maxima, top_k)
        num_listed = _write_shortlist(shortlist_ptr, maxima, min_key)
        min_key = _top_k_threshold(summaries, row, (shortlist_ptr, num_listed), maxima, top_k)
        token = _gumbel_max(
            summaries, row, (shortlist_ptr, num_listed), scaling, noise_keys, min_key
        )
        mass = _sum_mass(summaries, row, (shortlist_ptr, num_listed), scaling, min_key)
    else:
        offsets = first_group + tl.arange(0, summaries.NUM_GROUPS)
        is_live = maxima > -_INFINITY
        winners = tl.load(summaries.winners + offsets, is_live, 0)
        scaled = _apply_temperature(tl.load(logits_ptr + winners, is_live, -_INFINITY), scaling)
        token = _argmax(scaled + _gumbel_noise(winners, noise_keys), winners)
        masses = tl.load(summaries.masses + offsets, is_live, 0.0)
        mass = tl.sum(masses * tl.exp(_apply_temperature(maxima, scaling)))
        min_key = to_sort_key(tl.load(logits_ptr + token)) + 1
        num_listed = _write_shortlist(shortlist_ptr, maxima, min_key)
    if top_p < 1.0:
        # Reject the token while the likelier ones alone reach top_p. `min_key` rises on every
        # turn, so the loop ends at the largest logit at the latest.
        shortlist = (shortlist_ptr, num_listed)
        min_key = to_sort_key(tl.load(logits_ptr + token)) + 1
        while (min_key <= to_sort_key(scaling[0])) & (
            _sum_mass(summaries, row, shortlist, scaling, min_key) >= top_p * mass
        ):
            token = _gumbel_max(summaries, row, shortlist, scaling, noise_keys, min_key)
            min_key = tl.maximum(min_key, to_sort_key(tl.load(logits_ptr + token))) + 1
    return token


@triton.jit(do_not_specialize=["out", "temperatures", "top_ks", "top_ps", "noise_keys"])
def _sample(
    out: tl.tensor,
    summaries: GroupSummaries,
    logits: tl.tuple,
    vocab_size: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    noise_keys: tl.tensor,
) -> None:
    seq = tl.program_id(0).to(tl.int64)
    row = (logits[0] + seq * logits[1], tl.cast(vocab_size, tl.int32))
    groups = tl.arange(0, summaries.NUM_GROUPS)
    mask = groups * summaries.GROUP_SIZE < vocab_size
    maxima = tl.load(summaries.maxima + seq * summaries.NUM_GROUPS + groups, mask, -_INFINITY)
    max_logit = tl.max(maxima)
    temperature = tl.load(temperatures + seq)
    if tl.abs(max_logit) == _INFINITY:
        token = tl.full((), -1, tl.int32)
    elif temperature == 0.0:
        tokens, values = _load_groups(row, _argmax(maxima, groups), True, summaries.GROUP_SIZE)
        token = _argmax(values, tokens)
    else:
        token = _sample_row(
            summaries,
            row,
            maxima,
            scaling=(max_logit, temperature),
            noise_keys=noise_keys + 2 * seq,
            top_k=tl.load(top_ks + seq),
            top_p=tl.load(top_ps + seq),
        )
    tl.store(out + seq, token)
