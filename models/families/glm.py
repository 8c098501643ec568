"""GLM-5.3-Flash: KDA, sparse MLA, and hyper-connections between several residual streams."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Clamp, Experts, Indexer, Mlp
from ..spec.model import HyperConnection, LayerSpec, ModelSpec
from ..spec.weight_map import Linear, Norm, WeightSlice
from . import common, deepseek, kimi
from .common import LINEAR, Config, get_float, get_int, pick_name


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    for key in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        common.require(config, key, True)
    floor = config["linear_lower_bound"]
    if floor is not None and floor >= 0:
        raise ConfigError(f"linear_lower_bound: expected a negative number, got {floor}")
    mlp_types = common.get_layer_types(config, "sparse", "dense", key="mlp_layer_types")
    indexer_types = common.get_layer_types(config, "full", "shared", key="indexer_types")

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        mixer_prefix = f"{prefix}.self_attn"
        if layer_type == LINEAR:
            shape = (get_int(config, "linear_num_heads"),)
            mixer = kimi.read_kda(
                config, mixer_prefix, tensor_names, a_log_shape=shape, decay_floor=floor or 0
            )
        elif indexer_types[index] == "full":
            epsilon = get_float(config, "rms_norm_eps")
            mixer = deepseek.read_mla(config, mixer_prefix, rope=None, epsilon=epsilon)
            mixer = replace(mixer, indexer=_read_indexer(config, f"{mixer_prefix}.indexer"))
        else:
            raise ConfigError(f"indexer_types: 'shared', in layer {index}, is not supported")
        mlp = _read_feed_forward(config, f"{prefix}.mlp", mlp_types[index], tensor_names)
        layer = common.pre_norm_layer(config, prefix, mixer, mlp)
        mixer_connection = _read_hyper_connection(config, prefix, "attn", tensor_names)
        mlp_connection = _read_hyper_connection(config, prefix, "ffn", tensor_names)
        return LayerSpec(
            mixer=replace(layer.mixer, connection=mixer_connection),
            feed_forward=replace(layer.feed_forward, connection=mlp_connection),
        )

    layer_types = common.get_layer_types(config, "indexed_attention", LINEAR)
    spec = common.read_model(config, layer_types, read_layer)
    return replace(spec, num_streams=get_int(config, "hc_mult"))


def _read_indexer(config: Config, prefix: str) -> Indexer:
    num_heads = get_int(config, "index_n_heads")
    head_size = get_int(config, "index_head_dim")
    hidden_size = get_int(config, "hidden_size")
    pool_size = get_int(config, "index_kpool")
    k_proj = Linear.named(f"{prefix}.wk", head_size, hidden_size)
    gate = WeightSlice.whole(f"{prefix}.index_kpool_compress_gate", head_size, hidden_size)
    weights_proj = Linear.named(f"{prefix}.weights_proj", num_heads, hidden_size)
    # The model also scales the scores by two positive constants, which cannot change a ranking.
    return Indexer(
        num_heads=num_heads,
        head_size=head_size,
        pool_size=pool_size,
        topk_pools=get_int(config, "index_topk") // pool_size,
        in_proj=k_proj + Linear.of(gate) + weights_proj,
        q_proj=Linear.named(
            f"{prefix}.wq_b", num_heads * head_size, get_int(config, "q_lora_rank")
        ),
        key_norm=(
            WeightSlice.whole(f"{prefix}.k_norm.weight", head_size),
            WeightSlice.whole(f"{prefix}.k_norm.bias", head_size),
        ),
        epsilon=1e-6,
        offsets=WeightSlice.whole(f"{prefix}.index_kpool_compress_ape", pool_size, head_size),
    )


def _read_feed_forward(
    config: Config, prefix: str, mlp_type: str, tensor_names: Container[str]
) -> Mlp | Experts:
    clamp = Clamp(limit=get_float(config, "swiglu_limit"))
    if mlp_type == "dense":
        mlp = common.read_mlp(config, prefix, get_int(config, "intermediate_size"))
        return replace(mlp, clamp=clamp)
    common.require(config, "hidden_act", "silu", "swish")
    block = deepseek.read_moe(config, prefix, tensor_names)
    routed = tuple(replace(expert, clamp=clamp) for expert in block.experts)
    shared = replace(block.shared, clamp=clamp) if block.shared else None
    return Experts(block.router, routed, shared)


def _read_hyper_connection(
    config: Config, prefix: str, branch: str, tensor_names: Container[str]
) -> HyperConnection:
    num_streams = get_int(config, "hc_mult")
    in_features = num_streams * get_int(config, "hidden_size")
    num_logits = (2 + num_streams) * num_streams
    stem = pick_name(tensor_names, f"{prefix}.hc_{branch}_", f"{prefix}.{branch}_hc.", "fn")
    return HyperConnection(
        norm=Norm(in_features, get_float(config, "rms_norm_eps")),
        logits=Linear.of(WeightSlice.whole(f"{stem}fn", num_logits, in_features)),
        scales=WeightSlice.whole(f"{stem}scale", 3),
        bias=WeightSlice.whole(f"{stem}base", num_logits),
        sinkhorn_iterations=get_int(config, "hc_sinkhorn_iters"),
        epsilon=get_float(config, "hc_eps"),
    )
