"""Which layouts a model can take, and what each rank then computes. This does not import torch.

Under TP, a rank's block is a smaller block of the same kind, and the ranks' results add up to the
whole block's.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from ...cache.spec import INDEX
from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig, RankInfo, can_split_heads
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
from .model import Branch, LayerSpec, ModelSpec
from .weight_map import Linear, Norm, WeightSlice

# The embedding or the head, on a stage that does not have it.
_ABSENT = Linear((), ())
# Quantised matrices have a scale for each 128, 32 or 16 inputs. The widest of these grains may
# leave a rank this much more than an even share.
_WIDE_GRAIN, _GRAINS, _EXCESS = 128, (32, 16, 1), 1.1


def check_parallel_config(spec: ModelSpec, parallel: ParallelConfig) -> None:
    """Refuse a layout that the model cannot take, and name the ones that it can."""
    layers, tp, dcp = len(spec.layers), parallel.tp, parallel.dcp
    assert parallel.num_layers == layers
    if not 1 <= parallel.pp <= layers:
        problem = f"pp: the model's {layers} layers do not make {parallel.pp} stages"
    elif reason := _against_tp(spec, tp):
        problem = f"tp: {tp} ranks cannot share {reason}"
    elif reason := _against_dcp(spec, tp, dcp):
        problem = f"dcp: {dcp} {reason}"
    else:
        return
    raise ConfigError(f"{problem}. This model can take {_choices(spec)}")


def rank_spec(spec: ModelSpec, rank_info: RankInfo) -> ModelSpec:
    """One rank's layers and slices, in a layout that `check_layout` accepts.

    `vocab_size` stays the model's. Only the first stage has an embedding with any parts, and only
    the last a head and a stored final norm.
    """
    layers = tuple(spec.layers[index] for index in rank_info.layers)
    embedding, head = spec.embedding, spec.head
    if rank_info.parallel.tp > 1:
        layers = tuple(
            LayerSpec(_branch(layer.mixer, rank_info), _branch(layer.feed_forward, rank_info))
            for layer in layers
        )
        tokens = _free(spec.vocab_size, rank_info)
        embedding, head = _outputs(embedding, tokens), _outputs(head, tokens)
    first, last = rank_info.stage == 0, rank_info.stage == rank_info.parallel.pp - 1
    return replace(
        spec,
        layers=layers,
        embedding=embedding if first else _ABSENT,
        norm=spec.norm if last else Norm(spec.hidden_size, spec.norm.epsilon),
        head=head if last else _ABSENT,
    )


def split_dimension(size: int, ranks: int) -> list[range]:
    """Each rank's share of a dimension that may be cut anywhere, such as an MLP's width."""
    for grain in (_WIDE_GRAIN, *_GRAINS):
        cuts = [round(size * rank / ranks / grain) * grain for rank in range(ranks)]
        shares = [range(*ends) for ends in pairwise([*cuts, size])]
        even = max(map(len, shares)) * ranks <= _EXCESS * size
        if all(shares) and (even or grain != _WIDE_GRAIN):
            return shares
    raise AssertionError(f"{ranks} ranks cannot share {size}")


def _against_tp(spec: ModelSpec, tp: int) -> str | None:
    for layer in spec.layers:
        block = layer.mixer.block
        if isinstance(block, Attention | LatentAttention):
            heads, kind = block.heads, "attention"
            shared, name = block.kv_heads if isinstance(block, Attention) else 1, "KV heads"
        else:
            heads, kind = block.recurrence.state.num_heads, "recurrent"
            shared, name = block.recurrence.state.num_key_heads, "recurrent key heads"
        if tp < 1 or heads % tp:
            return f"{heads} {kind} heads evenly"
        if not can_split_heads(shared, tp):
            return f"{shared} {name}, since neither number divides the other"
        block = layer.feed_forward.block
        for mlp in (block,) if isinstance(block, Mlp) else (block.experts[0], block.shared):
            if mlp and mlp.width < tp:
                return f"an MLP of width {mlp.width}"
    return f"a vocabulary of {spec.vocab_size}" if spec.vocab_size < tp else None


def _against_dcp(spec: ModelSpec, tp: int, dcp: int) -> str | None:
    if dcp == 1:
        return None
    if dcp < 1 or tp % dcp:
        return f"does not divide tp, {tp}, whose ranks it uses"
    split = {g for layer in spec.caches("float32") for g in layer if g.splits_by_token}
    if not split:
        return "has nothing to split, since the model has no full or latent attention layer"
    if any(geometry.kind == INDEX for geometry in split):
        return "cannot split the index of a sparse layer whose pools are single tokens"
    heads = max(tensor.num_heads for geometry in split for tensor in geometry.tensors)
    if tp % (heads * dcp):
        return (
            f"needs as many ranks for each of the {heads} KV heads, "
            f"so tp must be a multiple of {heads * dcp}, not {tp}"
        )
    return None


def _choices(spec: ModelSpec) -> str:
    mixer = spec.layers[0].mixer.block
    attends = isinstance(mixer, Attention | LatentAttention)
    most = mixer.heads if attends else mixer.recurrence.state.num_heads
    tps = [tp for tp in range(1, most + 1) if not _against_tp(spec, tp)]
    pairs = ((tp, dcp) for tp in reversed(tps) for dcp in range(1, tp + 1))
    least = {dcp: tp for tp, dcp in pairs if not _against_dcp(spec, tp, dcp)}
    text = f"tp {_either(tps)}; pp 1 to {len(spec.layers)}; dcp {_either(sorted(least))}"
    if (dcp := max(least)) == 1:
        return text
    factor = f"{least[dcp] // dcp} * " if least[dcp] > dcp else ""
    return f"{text}, and for dcp above 1, tp is a multiple of {factor}dcp"


def _either(values: Iterable[int]) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last


@dataclass(frozen=True)
class _Share:
    """Along an axis lie `count` things, such as heads, each `size` long. A rank has some."""

    count: int
    size: int
    kept: range

    @property
    def span(self) -> range:
        return range(self.kept.start * self.size, self.kept.stop * self.size)


def _heads(count: int, size: int, place: RankInfo) -> _Share:
    return _Share(count, size, place.heads(count))


def _free(size: int, place: RankInfo) -> _Share:
    return _Share(size, 1, split_dimension(size, place.parallel.tp)[place.tp_rank])


def _whole(size: int) -> _Share:
    return _Share(1, size, range(1))


def _outputs(linear: Linear, *sections: _Share) -> Linear:
    """Keep a share of each of the consecutive sections that its outputs consist of."""
    kept, start = _ABSENT, 0
    for section in sections:
        offset, span = start, section.span
        for part, bias in zip(linear.parts, linear.biases, strict=True):
            first, stop = max(span.start + offset, 0), min(span.stop + offset, part.height)
            if first < stop:
                kept += Linear.of(part, bias).rows(first, stop)
            offset -= part.height
        start += section.count * section.size
    assert start == sum(part.height for part in linear.parts)
    return kept


def _inputs(linear: Linear, share: _Share, place: RankInfo) -> Linear:
    """Keep a share of its inputs. The results add up, so one rank alone has the bias."""
    (part,), (bias,), span = linear.parts, linear.biases, share.span
    return Linear.of(part.columns(span.start, span.stop), bias if place.tp_rank == 0 else None)


def _by_head(tensor: WeightSlice, count: int, place: RankInfo) -> WeightSlice:
    while tensor.height < count:  # Kimi's rates have leading axes of size 1
        tensor = tensor.at(0)
    span = _heads(count, tensor.height // count, place).span
    return tensor.rows(span.start, span.stop)


def _branch(branch: Branch[Any], place: RankInfo) -> Branch[Any]:
    return replace(branch, block=_block(branch.block, place))


def _block(block: Block, place: RankInfo) -> Block:
    match block:
        case Attention():
            return _attention(block, place)
        case LatentAttention():
            return _latent(block, place)
        case GatedDelta() | Kda() | Mamba2():
            return _recurrent(block, place)
        case Mlp():
            return _mlp(block, _free(block.width, place), place)
        case Experts():
            share, shared = _free(block.experts[0].width, place), block.shared
            experts = tuple(_mlp(expert, share, place) for expert in block.experts)
            shared = shared and _mlp(shared, _free(shared.width, place), place)
            return replace(block, experts=experts, shared=shared)


def _mlp(block: Mlp, share: _Share, place: RankInfo) -> Mlp:
    gate_up, down = _outputs(block.gate_up, share, share), _inputs(block.down, share, place)
    return replace(block, width=len(share.kept), gate_up=gate_up, down=down)


def _attention(block: Attention, place: RankInfo) -> Attention:
    queries, keys = (_heads(n, block.head_size, place) for n in (block.heads, block.kv_heads))
    return replace(
        block,
        heads=len(queries.kept),
        kv_heads=len(keys.kept),
        qkv=_outputs(block.qkv, queries, keys, keys, *[queries] * block.gated),
        out=_inputs(block.out, queries, place),
        sinks=block.sinks and _by_head(block.sinks, block.heads, place),
    )


def _latent(block: LatentAttention, place: RankInfo) -> LatentAttention:
    """Every rank computes the latent, and the choice of a sparse layer, for itself."""
    queries = _heads(block.heads, block.key_size + block.extra_size, place)
    if block.queries:
        block = replace(block, queries=(block.queries[0], _outputs(block.queries[1], queries)))
    else:
        row = _whole(block.latent_size + block.extra_size)
        block = replace(block, project=_outputs(block.project, queries, row))
    return replace(
        block,
        heads=len(queries.kept),
        to_latent=tuple(block.to_latent[head] for head in queries.kept),
        from_latent=tuple(block.from_latent[head] for head in queries.kept),
        out=_inputs(block.out, _heads(block.heads, block.value_size, place), place),
    )


def _recurrent(block: GatedDelta | Kda | Mamba2, place: RankInfo) -> GatedDelta | Kda | Mamba2:
    state = block.recurrence.state
    keys, heads = (
        _heads(state.num_key_heads, state.key_size, place),
        _heads(state.num_heads, 1, place),
    )
    values = replace(heads, size=state.value_size)
    recurrence, out = _recurrence(block.recurrence, place), _inputs(block.out, values, place)
    block = replace(block, recurrence=recurrence, out=out)
    match block:
        case GatedDelta():
            project = _outputs(block.project, keys, keys, values, values)
            return replace(block, project=project, controls=_outputs(block.controls, heads, heads))
        case Kda():
            return replace(
                block,
                project=_outputs(block.project, keys, keys, values),
                controls=_outputs(block.controls, heads, _whole(2 * state.key_size)),
                forget=_outputs(block.forget, replace(heads, size=state.key_size)),
                gate=_outputs(block.gate, values),
            )
        case Mamba2():
            norms = tuple(block.norms[group] for group in keys.kept)
            ranks = max(1, place.parallel.tp // state.num_key_heads)
            if ranks > 1:
                (norm,), width = norms, len(values.span)
                assert isinstance(norm.gain, WeightSlice)
                gain = norm.gain.split(*[width] * ranks)[place.tp_rank % ranks]
                norms = (replace(norm, gain=gain),)
            return replace(
                block,
                project=_outputs(block.project, values, values, keys, keys, heads),
                skip=_by_head(block.skip, state.num_heads, place),
                norms=norms,
                norm_ranks=ranks,
            )


def _recurrence(whole: Recurrence, place: RankInfo) -> Recurrence:
    state = whole.state

    def channels(tensors: tuple[WeightSlice, ...]) -> tuple[WeightSlice, ...]:
        pairs = zip(tensors, state.inputs.values(), strict=False)
        return tuple(_by_head(tensor, heads, place) for tensor, (heads, _) in pairs)

    key_heads, heads = (len(place.heads(count)) for count in (state.num_key_heads, state.num_heads))
    return replace(
        whole,
        state=replace(state, key_heads=key_heads, heads=heads),
        taps=channels(whole.taps),
        tap_biases=channels(whole.tap_biases),
        log_rate=_by_head(whole.log_rate, state.num_heads, place),
        forget_bias=_by_head(whole.forget_bias, state.num_heads, place),
    )
