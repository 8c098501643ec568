"""How each kind of block is sliced under tensor parallelism (TP).

A rank's block is a smaller block of the same kind, and the ranks' outputs add up to the output of
the whole block.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

from ...core.parallel import RankInfo
from .blocks import (
    Attention,
    Block,
    Experts,
    GatedDelta,
    Kda,
    LatentAttention,
    Mamba2,
    Mlp,
    Recurrence,
)
from .weight_map import EMPTY_LINEAR, Linear, WeightSlice

# Quantised matrices have a scale for every 128, 32 or 16 inputs, so it is best to split them there.
_WIDE_ALIGNMENT = 128
_ALIGNMENTS = (_WIDE_ALIGNMENT, 32, 16, 1)
# The wide alignment is used only if no rank gets more than this multiple of an even share.
_MAX_IMBALANCE = 1.1


def split_dimension(size: int, num_ranks: int) -> list[range]:
    """Return each rank's share of a dimension that may be split anywhere, like an MLP's width."""
    for alignment in _ALIGNMENTS:
        starts = [
            round(size * rank / num_ranks / alignment) * alignment for rank in range(num_ranks)
        ]
        shares = [range(*ends) for ends in pairwise([*starts, size])]
        is_balanced = max(map(len, shares)) * num_ranks <= _MAX_IMBALANCE * size
        if all(shares) and (is_balanced or alignment != _WIDE_ALIGNMENT):
            return shares
    raise AssertionError(f"{num_ranks} ranks cannot share {size}")


def shard_vocabulary(linear: Linear, vocab_size: int, rank_info: RankInfo) -> Linear:
    """Keep one rank's rows of the embedding or the LM head, which a drafter may lack."""
    if not linear.parts:
        return linear
    return _column_parallel(linear, _share_of_dimension(vocab_size, rank_info))


def shard_block(block: Block, rank_info: RankInfo) -> Block:
    """Describe one rank's share of a block."""
    match block:
        case Attention():
            return _shard_attention(block, rank_info)
        case LatentAttention():
            return _shard_mla(block, rank_info)
        case GatedDelta() | Kda() | Mamba2():
            return _shard_recurrent(block, rank_info)
        case Mlp():
            return _shard_mlp(block, rank_info)
        case Experts():
            return _shard_experts(block, rank_info)


@dataclass(frozen=True)
class _Share:
    """The part of an axis that a rank keeps. The axis is made of equal units, such as heads."""

    num_units: int
    unit_size: int
    kept: range  # in units

    @property
    def indices(self) -> range:
        return range(self.kept.start * self.unit_size, self.kept.stop * self.unit_size)


def _share_of_heads(num_heads: int, head_size: int, rank_info: RankInfo) -> _Share:
    return _Share(num_heads, head_size, rank_info.heads(num_heads))


def _share_of_dimension(size: int, rank_info: RankInfo) -> _Share:
    kept = split_dimension(size, rank_info.parallel.tp)[rank_info.tp_rank]
    return _Share(num_units=size, unit_size=1, kept=kept)


def _replicated(size: int) -> _Share:
    return _Share(num_units=1, unit_size=size, kept=range(1))


def _column_parallel(linear: Linear, *sections: _Share) -> Linear:
    """Keep a share of each of the consecutive sections that a layer's outputs consist of."""
    kept = EMPTY_LINEAR
    section_start = 0
    for section in sections:
        offset = section_start  # where the section starts, counted from the start of `part`
        for part, bias in zip(linear.parts, linear.biases, strict=True):
            start = max(section.indices.start + offset, 0)
            stop = min(section.indices.stop + offset, part.num_rows)
            if start < stop:
                kept += Linear.of(part, bias).rows(start, stop)
            offset -= part.num_rows
        section_start += section.num_units * section.unit_size
    assert section_start == sum(part.num_rows for part in linear.parts)
    return kept


def _row_parallel(linear: Linear, share: _Share, rank_info: RankInfo) -> Linear:
    """Keep a share of a layer's inputs. The outputs are summed, so only rank 0 keeps the bias."""
    (part,) = linear.parts
    (bias,) = linear.biases
    matrix = part.columns(share.indices.start, share.indices.stop)
    return Linear.of(matrix, bias if rank_info.tp_rank == 0 else None)


def _shard_by_head(tensor: WeightSlice, num_heads: int, rank_info: RankInfo) -> WeightSlice:
    while tensor.num_rows < num_heads:  # Kimi's A_log has leading axes of size 1
        tensor = tensor.select(0)
    rows = _share_of_heads(num_heads, tensor.num_rows // num_heads, rank_info).indices
    return tensor.rows(rows.start, rows.stop)


def _shard_mlp(block: Mlp, rank_info: RankInfo) -> Mlp:
    return _slice_mlp(block, _share_of_dimension(block.intermediate_size, rank_info), rank_info)


def _slice_mlp(block: Mlp, share: _Share, rank_info: RankInfo) -> Mlp:
    return replace(
        block,
        intermediate_size=len(share.kept),
        gate_up_proj=_column_parallel(block.gate_up_proj, share, share),
        down_proj=_row_parallel(block.down_proj, share, rank_info),
    )


def _shard_experts(block: Experts, rank_info: RankInfo) -> Experts:
    """Keep a slice of every expert, or some whole experts. The shared expert is always sliced."""
    if block.shared:
        block = replace(block, shared=_shard_mlp(block.shared, rank_info))
    if block.latent:
        inputs = _share_of_dimension(block.latent.size, rank_info)
        up_proj = _row_parallel(block.latent.up_proj, inputs, rank_info)
        block = replace(block, latent=replace(block.latent, up_proj=up_proj, up_inputs=inputs.kept))
    if rank_info.parallel.expert_parallel:
        kept = rank_info.experts(block.num_experts)
        return replace(
            block, experts=block.experts[kept.start : kept.stop], first_expert=kept.start
        )
    share = _share_of_dimension(block.experts[0].intermediate_size, rank_info)
    experts = tuple(_slice_mlp(expert, share, rank_info) for expert in block.experts)
    return replace(block, experts=experts)


def _shard_attention(block: Attention, rank_info: RankInfo) -> Attention:
    heads = _share_of_heads(block.num_heads, block.head_size, rank_info)
    kv_heads = _share_of_heads(block.num_kv_heads, block.head_size, rank_info)
    sections = [heads, kv_heads, kv_heads]
    if block.gated:
        sections.append(heads)
    return replace(
        block,
        num_heads=len(heads.kept),
        num_kv_heads=len(kv_heads.kept),
        qkv_proj=_column_parallel(block.qkv_proj, *sections),
        out_proj=_row_parallel(block.out_proj, heads, rank_info),
        sinks=_shard_by_head(block.sinks, block.num_heads, rank_info) if block.sinks else None,
    )


def _shard_mla(block: LatentAttention, rank_info: RankInfo) -> LatentAttention:
    """Split MLA by head. The latent and the indexer are replicated on every rank."""
    queries = _share_of_heads(block.num_heads, block.nope_size + block.rope_size, rank_info)
    values = _share_of_heads(block.num_heads, block.value_size, rank_info)
    if block.q_expand:
        norm, q_proj = block.q_expand
        block = replace(block, q_expand=(norm, _column_parallel(q_proj, queries)))
    else:
        cache_row = _replicated(block.latent_size + block.rope_size)
        block = replace(block, in_proj=_column_parallel(block.in_proj, queries, cache_row))
    return replace(
        block,
        num_heads=len(queries.kept),
        to_latent=tuple(block.to_latent[head] for head in queries.kept),
        from_latent=tuple(block.from_latent[head] for head in queries.kept),
        out_proj=_row_parallel(block.out_proj, values, rank_info),
        gate_proj=_column_parallel(block.gate_proj, values) if block.gate_proj else None,
    )


def _shard_recurrent(
    block: GatedDelta | Kda | Mamba2, rank_info: RankInfo
) -> GatedDelta | Kda | Mamba2:
    shape = block.recurrence.shape
    keys = _share_of_heads(shape.num_key_heads, shape.key_size, rank_info)
    values = _share_of_heads(shape.num_heads, shape.value_size, rank_info)
    scalars = _share_of_heads(shape.num_heads, 1, rank_info)  # one value for each head
    block = replace(
        block,
        recurrence=_shard_recurrence(block.recurrence, rank_info),
        out_proj=_row_parallel(block.out_proj, values, rank_info),
    )
    match block:
        case GatedDelta():
            return replace(
                block,
                in_proj=_column_parallel(block.in_proj, keys, keys, values, values),
                control_proj=_column_parallel(block.control_proj, scalars, scalars),
            )
        case Kda():
            low_rank = _replicated((2 if block.gate_proj else 1) * shape.key_size)
            outputs = [keys, keys, values] if block.gate_proj else [keys, keys, values, values]
            forget = _share_of_heads(shape.num_heads, shape.key_size, rank_info)
            return replace(
                block,
                in_proj=_column_parallel(block.in_proj, *outputs),
                control_proj=_column_parallel(block.control_proj, scalars, low_rank),
                forget_proj=_column_parallel(block.forget_proj, forget),
                gate_proj=_column_parallel(block.gate_proj, values) if block.gate_proj else None,
            )
        case Mamba2():
            norms = tuple(block.norms[key_head] for key_head in keys.kept)
            ranks_per_norm = max(1, rank_info.parallel.tp // shape.num_key_heads)
            if ranks_per_norm > 1:
                (norm,) = norms
                assert isinstance(norm.gain, WeightSlice)
                gains = norm.gain.split(*[len(values.indices)] * ranks_per_norm)
                norms = (replace(norm, gain=gains[rank_info.tp_rank % ranks_per_norm]),)
            return replace(
                block,
                in_proj=_column_parallel(block.in_proj, values, values, keys, keys, scalars),
                skip=_shard_by_head(block.skip, shape.num_heads, rank_info),
                norms=norms,
                ranks_per_norm=ranks_per_norm,
            )


def _shard_recurrence(recurrence: Recurrence, rank_info: RankInfo) -> Recurrence:
    shape = recurrence.shape

    def shard_channels(tensors: tuple[WeightSlice, ...]) -> tuple[WeightSlice, ...]:
        pairs = zip(tensors, shape.conv_inputs.values(), strict=False)  # there may be no biases
        return tuple(_shard_by_head(tensor, heads, rank_info) for tensor, (heads, _) in pairs)

    local_shape = replace(
        shape,
        num_key_heads=len(rank_info.heads(shape.num_key_heads)),
        num_heads=len(rank_info.heads(shape.num_heads)),
    )
    return replace(
        recurrence,
        shape=local_shape,
        conv_weights=shard_channels(recurrence.conv_weights),
        conv_biases=shard_channels(recurrence.conv_biases),
        a_log=_shard_by_head(recurrence.a_log, shape.num_heads, rank_info),
        dt_bias=_shard_by_head(recurrence.dt_bias, shape.num_heads, rank_info),
    )
