"""Which parallel layouts a model supports, and which layers and slices each rank then has."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...cache.spec import INDEX
from ...core.errors import ConfigError
from ...core.parallel import ParallelConfig, RankInfo, can_split_heads
from .blocks import Attention, LatentAttention, Mixer, Mlp
from .model import LayerSpec, ModelSpec
from .tensor_parallel import shard_block, shard_vocabulary
from .weight_map import EMPTY_LINEAR, Norm


def check_parallel_config(spec: ModelSpec, parallel: ParallelConfig) -> None:
    """Raise a ConfigError, which lists the supported layouts, if the model cannot take this one."""
    num_layers = len(spec.layers)
    assert parallel.num_layers == num_layers
    if not 1 <= parallel.pp <= num_layers:
        problem = f"pp: the model's {num_layers} layers do not make {parallel.pp} stages"
    elif reason := _find_tp_problem(spec, parallel.tp, parallel.expert_parallel):
        problem = f"tp: {parallel.tp} ranks cannot share {reason}"
    elif reason := _find_dcp_problem(spec, parallel.tp, parallel.dcp):
        problem = f"dcp: {parallel.dcp} {reason}"
    else:
        return
    supported = _describe_supported_layouts(spec, parallel.expert_parallel)
    raise ConfigError(f"{problem}. This model can take {supported}")


def weights_layout(spec: ModelSpec, parallel: ParallelConfig) -> ParallelConfig:
    """Return a layout without the options that change none of this model's weight slices."""
    splits_experts = parallel.expert_parallel and parallel.tp > 1 and spec.has_experts
    return ParallelConfig(
        parallel.num_layers, tp=parallel.tp, pp=parallel.pp, expert_parallel=splits_experts
    )


def rank_spec(spec: ModelSpec, rank_info: RankInfo) -> ModelSpec:
    """Describe one rank's share of a model, in a layout that `check_parallel_config` accepts.

    `vocab_size` stays that of the whole model. The embedding is empty except on the first stage.
    The head is empty, and the final norm has no stored gain, except on the last stage.
    """
    layers = tuple(spec.layers[index] for index in rank_info.layers)
    embedding = spec.embedding
    head = spec.head
    if rank_info.parallel.tp > 1:
        layers = tuple(_shard_layer(layer, rank_info) for layer in layers)
        embedding = shard_vocabulary(embedding, spec.vocab_size, rank_info)
        head = shard_vocabulary(head, spec.vocab_size, rank_info)
    is_first_stage = rank_info.stage == 0
    is_last_stage = rank_info.stage == rank_info.parallel.pp - 1
    return replace(
        spec,
        layers=layers,
        embedding=embedding if is_first_stage else EMPTY_LINEAR,
        norm=spec.norm if is_last_stage else Norm(spec.hidden_size, spec.norm.epsilon),
        head=head if is_last_stage else EMPTY_LINEAR,
        final_attention=spec.final_attention if is_last_stage else None,
    )


def _shard_layer(layer: LayerSpec, rank_info: RankInfo) -> LayerSpec:
    mixer = shard_block(layer.mixer.block, rank_info)
    feed_forward = shard_block(layer.feed_forward.block, rank_info)
    return LayerSpec(
        mixer=replace(layer.mixer, block=mixer),
        feed_forward=replace(layer.feed_forward, block=feed_forward),
    )


def _count_heads(mixer: Mixer) -> tuple[int, int]:
    """Return a mixer's number of heads, and its number of KV heads or recurrent key heads."""
    if isinstance(mixer, Attention):
        return mixer.num_heads, mixer.num_kv_heads
    if isinstance(mixer, LatentAttention):
        return mixer.num_heads, 1
    return mixer.recurrence.shape.num_heads, mixer.recurrence.shape.num_key_heads


def _find_tp_problem(spec: ModelSpec, tp: int, expert_parallel: bool) -> str | None:
    """Name the first thing that `tp` ranks cannot share, if there is one."""
    for layer in spec.layers:
        is_attention = isinstance(layer.mixer.block, Attention | LatentAttention)
        num_heads, num_kv_heads = _count_heads(layer.mixer.block)
        if tp < 1 or num_heads % tp:
            kind = "attention" if is_attention else "recurrent"
            return f"{num_heads} {kind} heads evenly"
        if not can_split_heads(num_kv_heads, tp):
            kind = "KV" if is_attention else "recurrent key"
            return f"{num_kv_heads} {kind} heads, since neither number divides the other"
        block = layer.feed_forward.block
        if isinstance(block, Mlp):
            sliced_mlps = [block]
        elif not expert_parallel:
            sliced_mlps = [block.experts[0], block.shared]
        elif block.num_experts < tp:
            return f"{block.num_experts} whole experts"
        else:
            sliced_mlps = [block.shared]
        if not isinstance(block, Mlp) and block.latent and block.latent.size < tp:
            return f"latent experts of width {block.latent.size}"
        for mlp in sliced_mlps:
            if mlp and mlp.intermediate_size < tp:
                return f"an MLP of width {mlp.intermediate_size}"
    return f"a vocabulary of {spec.vocab_size}" if spec.vocab_size < tp else None


def _find_dcp_problem(spec: ModelSpec, tp: int, dcp: int) -> str | None:
    """Say why this DCP size cannot work, if it cannot."""
    if dcp == 1:
        return None
    if dcp < 1 or tp % dcp:
        return f"does not divide tp, {tp}, whose ranks it uses"
    caches = {cache for layer in spec.caches("float32") for cache in layer}
    split_caches = [cache for cache in caches if cache.splits_by_token]
    if not split_caches:
        return "has nothing to split, since the model has no full or latent attention layer"
    if any(cache.kind == INDEX for cache in split_caches):
        return "cannot split the index of a sparse layer whose pools are single tokens"
    num_kv_heads = max(tensor.num_heads for cache in split_caches for tensor in cache.tensors)
    if tp % (num_kv_heads * dcp):
        return (
            f"needs as many ranks for each of the {num_kv_heads} KV heads, "
            f"so tp must be a multiple of {num_kv_heads * dcp}, not {tp}"
        )
    return None


def _describe_supported_layouts(spec: ModelSpec, expert_parallel: bool) -> str:
    max_tp, _ = _count_heads(spec.layers[0].mixer.block)
    tp_sizes = [
        tp for tp in range(1, max_tp + 1) if not _find_tp_problem(spec, tp, expert_parallel)
    ]
    min_tp_by_dcp: dict[int, int] = {}
    for tp in tp_sizes:
        for dcp in range(1, tp + 1):
            if not _find_dcp_problem(spec, tp, dcp):
                min_tp_by_dcp.setdefault(dcp, tp)
    dcp_sizes = sorted(min_tp_by_dcp)
    text = (
        f"tp {_join_with_or(tp_sizes)}; pp 1 to {len(spec.layers)}; dcp {_join_with_or(dcp_sizes)}"
    )
    max_dcp = dcp_sizes[-1]
    if max_dcp == 1:
        return text
    min_tp = min_tp_by_dcp[max_dcp]
    factor = f"{min_tp // max_dcp} * " if min_tp > max_dcp else ""
    return f"{text}, and for dcp above 1, tp is a multiple of {factor}dcp"


def _join_with_or(values: Iterable[int]) -> str:
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
