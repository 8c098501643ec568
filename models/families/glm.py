"""GLM-5.3-Flash: KDA, sparse latent attention, and several residual streams."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import Clamp, Experts, Indexer, Mlp
from ..spec.model import HyperConnection, LayerSpec, ModelSpec
from ..spec.weight_map import Linear, Norm, WeightSlice
from . import common, deepseek, kimi
from .common import LINEAR, Config, count, number, stored_as


def read(config: Config, tensors: Container[str]) -> ModelSpec:
    for key in ("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"):
        common.require(config, key, True)
    floor = config["linear_lower_bound"]
    if floor is not None and floor >= 0:
        raise ConfigError(f"linear_lower_bound: expected a negative number, got {floor}")
    mlp_kinds = common.layer_kinds(config, "sparse", "dense", key="mlp_layer_types")
    indexers = common.layer_kinds(config, "full", "shared", key="indexer_types")

    def read_layer(index: int, at: str, kind: str) -> LayerSpec:
        name = f"{at}.self_attn"
        if kind == LINEAR:
            mixer = kimi.kda(
                config, name, tensors, (count(config, "linear_num_heads"),), floor or 0
            )
        elif indexers[index] == "full":
            mixer = deepseek.latent_attention(config, name, None, number(config, "rms_norm_eps"))
            mixer = replace(mixer, indexer=_indexer(config, f"{name}.indexer"))
        else:
            raise ConfigError(f"indexer_types: 'shared', in layer {index}, is not supported")
        layer = common.layer(
            config, at, mixer, _mlp(config, f"{at}.mlp", mlp_kinds[index], tensors)
        )
        return LayerSpec(
            replace(layer.mixer, connection=_connection(config, at, "attn", tensors)),
            replace(layer.feed_forward, connection=_connection(config, at, "ffn", tensors)),
        )

    spec = common.model(config, common.layer_kinds(config, "indexed_attention", LINEAR), read_layer)
    return replace(spec, streams=count(config, "hc_mult"))


def _indexer(config: Config, at: str) -> Indexer:
    heads, size = count(config, "index_n_heads"), count(config, "index_head_dim")
    hidden, pool_size = count(config, "hidden_size"), count(config, "index_kpool")
    gate = Linear.of(WeightSlice.whole(f"{at}.index_kpool_compress_gate", size, hidden))
    weights = Linear.named(f"{at}.weights_proj", heads, hidden)
    gain, bias = (WeightSlice.whole(f"{at}.k_norm.{name}", size) for name in ("weight", "bias"))
    # The model also scales the scores by two positive constants, which cannot change a ranking.
    return Indexer(
        heads,
        size,
        pool_size,
        pools=count(config, "index_topk") // pool_size,
        project=Linear.named(f"{at}.wk", size, hidden) + gate + weights,
        queries=Linear.named(f"{at}.wq_b", heads * size, count(config, "q_lora_rank")),
        key_norm=(gain, bias),
        epsilon=1e-6,
        offsets=WeightSlice.whole(f"{at}.index_kpool_compress_ape", pool_size, size),
    )


def _mlp(config: Config, at: str, kind: str, tensors: Container[str]) -> Mlp | Experts:
    clamp = Clamp(number(config, "swiglu_limit"))
    if kind == "dense":
        return replace(common.mlp(config, at, count(config, "intermediate_size")), clamp=clamp)
    common.require(config, "hidden_act", "silu", "swish")
    block = deepseek.routed(config, at, tensors)
    members = tuple(replace(expert, clamp=clamp) for expert in block.experts)
    return Experts(block.router, members, block.shared and replace(block.shared, clamp=clamp))


def _connection(config: Config, at: str, branch: str, tensors: Container[str]) -> HyperConnection:
    streams = count(config, "hc_mult")
    inputs, outputs = streams * count(config, "hidden_size"), (2 + streams) * streams
    prefix = stored_as(tensors, f"{at}.hc_{branch}_", f"{at}.{branch}_hc.", "fn")
    return HyperConnection(
        Norm(inputs, number(config, "rms_norm_eps")),
        Linear.of(WeightSlice.whole(f"{prefix}fn", outputs, inputs)),
        WeightSlice.whole(f"{prefix}scale", 3),
        WeightSlice.whole(f"{prefix}base", outputs),
        count(config, "hc_sinkhorn_iters"),
        number(config, "hc_eps"),
    )
