"""How the programs of a grouped matmul find their expert and its tokens.

A pair is an index into the flattened `topk_ids`: token * top_k + slot. In a step with many tokens,
one launch lists each expert's pairs, and both of the layer's matmuls walk those lists. A step with
few tokens needs no lists, because each program can read all of `topk_ids` itself.
"""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false, reportOperatorIssue=false, reportGeneralTypeIssues=false
# pyright: reportReturnType=false

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

import triton
import triton.language as tl

from .device import TritonDevice, ceil_div, next_power_of_2, require_contiguous

_MAX_UNSORTED_TOKENS = tl.constexpr(16)  # No tile of tokens may be smaller.
_BLOCK_IDS = tl.constexpr(1024)  # entries of `topk_ids` that are scanned at a time


class TokenLists(NamedTuple):
    """The tokens that chose each of E experts, as one kernel argument."""

    topk_ids: Any
    counts: Any  # [E]
    pairs: Any  # [E, T]. A token chooses an expert at most once, so no list is longer.
    TOP_K: Any
    BLOCK_TOP_K: Any
    BLOCK_EXPERTS: Any
    FIRST_EXPERT: Any  # the id of a launch's expert 0


class Assignment(NamedTuple):
    """Which tokens each expert multiplies: those that chose it, or without lists, all of them."""

    num_tokens: int
    num_experts: int
    top_k: int
    token_lists: TokenLists | None = None
    local_share: float = 1.0  # the expected fraction of choices that go to these experts

    def max_token_tiles(self, block_tokens: int) -> int:
        """Return an upper bound on the tiles of tokens, over all experts."""
        all_tiles = self.num_experts * ceil_div(self.num_tokens, block_tokens)
        if self.token_lists is None:
            return all_tiles
        num_pairs = self.num_tokens * self.top_k
        if self.num_tokens <= _MAX_UNSORTED_TOKENS.value:
            assert self.num_tokens <= block_tokens
            return num_pairs
        max_padding = self.num_experts * (block_tokens - 1)
        return min(all_tiles, num_pairs, (num_pairs + max_padding) // block_tokens)


def sort_tokens(device: TritonDevice, topk_ids: Tensor, num_experts: int) -> TokenLists:
    """List each expert's pairs in scratch memory, unless the step has so few that none is read."""
    num_tokens, top_k = topk_ids.shape
    lists = TokenLists(
        topk_ids=require_contiguous(topk_ids),
        counts=device.scratch("expert counts", torch.int32, num_experts),
        pairs=device.scratch("expert pairs", torch.int32, num_experts, num_tokens),
        TOP_K=tl.constexpr(top_k),
        BLOCK_TOP_K=tl.constexpr(next_power_of_2(top_k)),
        BLOCK_EXPERTS=tl.constexpr(next_power_of_2(num_experts)),
        FIRST_EXPERT=tl.constexpr(0),
    )
    is_needed = num_tokens > _MAX_UNSORTED_TOKENS.value
    if device.is_first_use(sort_tokens, top_k, num_experts) or is_needed:
        grid = (num_experts if is_needed else 0,)
        device.launch(_list_expert_tokens, grid, lists=lists, num_tokens=num_tokens)
    return lists


@triton.jit(do_not_specialize=["num_tokens"])
def _list_expert_tokens(lists: TokenLists, num_tokens: tl.tensor) -> None:
    """List the pairs that chose one expert. Each expert has its own program."""
    expert = tl.program_id(0)
    expert_list = lists.pairs + expert.to(tl.int64) * num_tokens
    num_pairs = num_tokens * lists.TOP_K
    count = 0
    for first_pair in range(0, num_pairs, _BLOCK_IDS):
        pairs = first_pair + tl.arange(0, _BLOCK_IDS)
        is_match = tl.load(lists.topk_ids + pairs, pairs < num_pairs, -1) == expert
        offsets = count + tl.cumsum(is_match.to(tl.int32), 0) - 1
        tl.store(expert_list + offsets, pairs, is_match & (offsets < num_tokens))
        count += tl.sum(is_match.to(tl.int32))
    tl.store(lists.counts + expert, tl.minimum(count, num_tokens))


@triton.jit
def _search_ids(
    pair: tl.tensor, lists: TokenLists, num_tokens: tl.tensor, BLOCK_TOKENS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return a pair's expert, each token's pair that chose it or -1, and whether it is first."""
    tokens = tl.arange(0, BLOCK_TOKENS)[:, None]
    slots = tl.arange(0, lists.BLOCK_TOP_K)[None, :]
    pairs = tokens * lists.TOP_K + slots
    mask = (tokens < num_tokens) & (slots < lists.TOP_K)
    expert_id = tl.load(lists.topk_ids + pair)
    is_match = mask & (tl.load(lists.topk_ids + pairs, mask, -1) == expert_id)
    is_first = tl.min(tl.where(is_match, pairs, pair)) == pair
    expert = expert_id - lists.FIRST_EXPERT
    return expert, tl.max(tl.where(is_match, pairs, -1), 1), is_first & (expert >= 0)


@triton.jit
def _walk_lists(
    tile: tl.tensor,
    lists: TokenLists,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a tile's expert, its pairs filled up with -1, and whether it has any."""
    counts = lists.counts + lists.FIRST_EXPERT
    experts = tl.arange(0, lists.BLOCK_EXPERTS)
    tile_counts = tl.cdiv(tl.load(counts + experts, experts < NUM_EXPERTS, 0), BLOCK_TOKENS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    first = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0))) * BLOCK_TOKENS
    count = tl.load(counts + expert, expert < NUM_EXPERTS, 0)
    offsets = first + tl.arange(0, BLOCK_TOKENS)
    expert_list = lists.pairs + (expert + lists.FIRST_EXPERT).to(tl.int64) * num_tokens
    return expert, tl.load(expert_list + offsets, offsets < count, -1), first < count


@triton.jit
def find_tokens(
    tile: tl.tensor,
    lists: TokenLists | None,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a tile's expert, its tokens, their top-k slots, their mask, and whether it is idle."""
    if lists is None:
        tiles_per_expert = tl.cdiv(num_tokens, BLOCK_TOKENS)
        expert = tile // tiles_per_expert
        first = tile % tiles_per_expert * BLOCK_TOKENS
        tokens = first + tl.arange(0, BLOCK_TOKENS)
        slots = expert
        mask = tokens < num_tokens
        is_idle = first >= num_tokens
    else:
        if num_tokens <= _MAX_UNSORTED_TOKENS:
            expert, pairs, has_work = _search_ids(tile, lists, num_tokens, BLOCK_TOKENS)
        else:
            expert, pairs, has_work = _walk_lists(
                tile, lists, num_tokens, NUM_EXPERTS, BLOCK_TOKENS
            )
        tokens = pairs // lists.TOP_K
        slots = pairs % lists.TOP_K
        mask = pairs >= 0
        is_idle = (has_work == 0) | (expert >= NUM_EXPERTS)
    return expert.to(tl.int64), tokens.to(tl.int64), slots.to(tl.int64), mask, is_idle
