"""The description of a DFlash draft, which proposes a whole block of tokens in one pass."""

from __future__ import annotations

from dataclasses import dataclass

from .model import ModelSpec
from .weight_map import Linear, Norm, WeightSlice


@dataclass(frozen=True)
class BlockConvolution:
    """DFlash 2's two causal convolutions around a branch's block, which stay within a draft block.

    A tap is its base value plus a correction that is computed from the branch's input. The channels
    of a group share their correction.
    """

    base_taps: WeightSlice  # [before or after the block, taps, hidden size]
    corrections: Linear  # outputs [before or after the block, taps, groups]
    group_size: int

    @property
    def num_taps(self) -> int:
        return self.base_taps.shape[1]


@dataclass(frozen=True)
class PathSelector:
    """DFlash 2's selector, which chooses among a position's `top_k` tokens by the token before.

    After token a, token b scores logit[b] + sum(predecessors[a] * gate(hidden) * successors[b]).
    """

    top_k: int
    gate: Linear
    predecessors: WeightSlice  # [vocabulary, rank]
    successors: WeightSlice


@dataclass(frozen=True)
class DFlashSpec:
    """A DFlash draft: a few attention layers, whose context is the target's hidden states.

    A block is an answer's last token followed by mask tokens, and each mask's logits predict the
    token in its place. Every layer computes the context's keys and values from the same input:
    `context_norm(context_proj(the outputs of the tapped layers))`.
    """

    model: ModelSpec  # its embedding and LM head are empty if it uses the target's
    tapped_layers: tuple[int, ...]  # of the target, ascending
    context_proj: Linear
    context_norm: Norm
    block_size: int
    mask_token: int
    is_causal: tuple[bool, ...]  # for each layer; if not, a token sees all of its block
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # if set, logits become cap * tanh(logits / cap)
    convolutions: tuple[BlockConvolution, ...] = ()  # one for each branch
    selector: PathSelector | None = None
