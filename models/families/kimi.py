"""Kimi-Linear and Kimi-K3: Kimi delta attention (KDA) between MLA layers that have no RoPE.

Kimi-K3's text model has the same model type. Its config turns on attention residuals, the situ
activation, latent experts, a gate on MLA, and a bounded decay and a full-rank gate in KDA.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from ...core.errors import ConfigError
from ..spec.blocks import (
    Clamp,
    ExpertLatent,
    Experts,
    Kda,
    LatentAttention,
    Mlp,
    Recurrence,
    StateShape,
)
from ..spec.model import LayerSpec, ModelSpec, ResidualAttention
from ..spec.weight_map import Linear, WeightSlice
from . import common, deepseek
from .common import FULL, LINEAR, Config, get_float, get_int, pick_name

_K3_A_LOG_MULTIPLE = 128  # Kimi-K3 pads A_log with zeros, from 96 heads to 128.


def read(config: Config, tensor_names: Container[str]) -> ModelSpec:
    common.require(config, "moe_router_activation_func", "sigmoid")
    common.require(config, "mla_use_nope", True)
    if config["n_group"] != 1:
        common.require(config, "use_grouped_topk", True)
    situ = None
    if config["hidden_act"] == "situ":
        up_limit = get_float(config, "activation_situ_linear_beta")
        situ = Clamp(limit=up_limit, slope=1 / get_float(config, "activation_situ_beta"))
        config = {**config, "hidden_act": "silu"}  # which KDA's convolutions keep
    mlp_types = common.get_layer_types(config, "sparse", "dense", key="mlp_layer_types")

    def read_layer(index: int, prefix: str, layer_type: str) -> LayerSpec:
        if layer_type == LINEAR:
            mixer = _read_kimi_kda(config, f"{prefix}.self_attn", tensor_names)
        else:
            mixer = _read_mla(config, f"{prefix}.self_attn")
        dense_prefix = f"{prefix}.mlp"
        moe_prefix = f"{prefix}.block_sparse_moe"
        if mlp_types[index] == "dense":
            mlp_prefix = pick_name(tensor_names, dense_prefix, moe_prefix, ".up_proj.weight")
            mlp = common.read_mlp(config, mlp_prefix, get_int(config, "intermediate_size"))
            mlp = _with_situ(mlp, situ)
        else:
            mlp_prefix = pick_name(tensor_names, moe_prefix, dense_prefix, ".gate.weight")
            mlp = _read_moe(config, mlp_prefix, tensor_names, situ)
        return common.pre_norm_layer(config, prefix, mixer, mlp)

    spec = common.read_model(config, common.get_layer_types(config, FULL, LINEAR), read_layer)
    has_blocks = config.get("attn_res_block_size") is not None
    return _with_attention_residuals(config, spec) if has_blocks else spec


def _read_mla(config: Config, prefix: str) -> LatentAttention:
    block = deepseek.read_mla(config, prefix, rope=None, epsilon=deepseek.MLA_NORM_EPSILON)
    if not config.get("mla_use_output_gate"):
        return block
    num_gates = block.num_heads * block.value_size
    gate_proj = Linear.named(f"{prefix}.g_proj", num_gates, config["hidden_size"])
    return replace(block, gate_proj=gate_proj)


def _read_kimi_kda(config: Config, prefix: str, tensor_names: Container[str]) -> Kda:
    options = config.get("linear_attn_config") or {}
    floor = options.get("gate_lower_bound")
    if floor is not None and not (isinstance(floor, int | float) and floor < 0):
        raise ConfigError(f"gate_lower_bound: expected a negative number, got {floor!r}")
    num_heads = get_int(config, "linear_num_heads")
    is_padded = config.get("attn_res_block_size") is not None
    padded_size = num_heads + -num_heads % _K3_A_LOG_MULTIPLE
    block = read_kda(
        config,
        prefix,
        tensor_names,
        a_log_shape=(padded_size,) if is_padded else (1, 1, num_heads, 1),
        decay_floor=floor or 0,
    )
    if is_padded:
        a_log = block.recurrence.a_log.rows(0, num_heads)
        block = replace(block, recurrence=replace(block.recurrence, a_log=a_log))
    if not options.get("use_full_rank_gate"):
        return block
    num_gates = num_heads * block.recurrence.shape.value_size
    beta_proj, f_a_proj, _ = map(Linear.of, block.control_proj.parts)
    return replace(
        block,
        in_proj=block.in_proj + Linear.named(f"{prefix}.g_proj", num_gates, config["hidden_size"]),
        control_proj=beta_proj + f_a_proj,
        gate_proj=None,
    )


def _read_moe(
    config: Config, prefix: str, tensor_names: Container[str], situ: Clamp | None
) -> Experts:
    latent = None
    if config.get("routed_expert_hidden_size") is not None:
        size = get_int(config, "routed_expert_hidden_size")
        hidden_size = get_int(config, "hidden_size")
        norm = common.read_norm(config, f"{prefix}.routed_expert_norm", size)
        latent = ExpertLatent(
            size=size,
            down_proj=Linear.named(f"{prefix}.routed_expert_down_proj", size, hidden_size),
            norm=norm if config.get("latent_moe_use_norm") else None,
            up_proj=Linear.named(f"{prefix}.routed_expert_up_proj", hidden_size, size),
            up_inputs=range(size),
        )
    block = deepseek.read_moe(
        config,
        prefix,
        tensor_names,
        names=("w1", "w3", "w2"),
        latent_size=latent.size if latent else 0,
    )
    return replace(
        block,
        experts=tuple(_with_situ(expert, situ) for expert in block.experts),
        shared=_with_situ(block.shared, situ) if block.shared else None,
        latent=latent,
    )


def _with_situ(mlp: Mlp, situ: Clamp | None) -> Mlp:
    return replace(mlp, activation="situ", clamp=situ) if situ else mlp


def _with_attention_residuals(config: Config, spec: ModelSpec) -> ModelSpec:
    block_size = get_int(config, "attn_res_block_size")

    def read_attention(prefix: str, num_sums: int, opens_block: bool = False) -> ResidualAttention:
        return ResidualAttention(
            gain=WeightSlice.whole(f"{prefix}_res_norm.weight", spec.hidden_size),
            query=WeightSlice.whole(f"{prefix}_res_proj.weight", 1, spec.hidden_size),
            epsilon=get_float(config, "rms_norm_eps"),
            num_sums=num_sums,
            opens_block=opens_block,
        )

    layers = []
    num_sums = 1  # the embedding
    for index, layer in enumerate(spec.layers):
        opens_block = index % block_size == 0
        before_mixer = read_attention(f"layers.{index}.self_attention", num_sums, opens_block)
        num_sums += opens_block
        before_mlp = read_attention(f"layers.{index}.mlp", num_sums)
        mixer = replace(layer.mixer, residual_attention=before_mixer)
        layers.append(LayerSpec(mixer, replace(layer.feed_forward, residual_attention=before_mlp)))
    final_attention = read_attention("output_attn", num_sums)
    return replace(spec, layers=tuple(layers), final_attention=final_attention)


def read_kda(
    config: Config,
    prefix: str,
    tensor_names: Container[str],
    a_log_shape: tuple[int, ...],
    decay_floor: float = 0,
) -> Kda:
    common.require(config, "hidden_act", "silu", "swish")
    num_heads = get_int(config, "linear_num_heads")
    head_size = get_int(config, "linear_head_dim")
    conv_size = common.get_conv_size(config, "linear_conv_kernel_dim")
    hidden_size = get_int(config, "hidden_size")
    inner_dim = num_heads * head_size

    if f"{prefix}.conv1d.weight" in tensor_names:
        fused = WeightSlice.whole(f"{prefix}.conv1d.weight", 3 * inner_dim, 1, conv_size)
        conv_weights = fused.split(inner_dim, inner_dim, inner_dim)
    else:
        conv_weights = tuple(
            WeightSlice.whole(f"{prefix}.{name}_conv1d.weight", inner_dim, 1, conv_size)
            for name in "qkv"
        )
    forget_prefix = pick_name(tensor_names, prefix, f"{prefix}.forget_gate", ".A_log")
    recurrence = Recurrence(
        shape=StateShape(
            num_key_heads=num_heads,
            num_heads=num_heads,
            key_size=head_size,
            value_size=head_size,
            conv_size=conv_size,
        ),
        conv_weights=conv_weights,
        a_log=WeightSlice.whole(f"{forget_prefix}.A_log", *a_log_shape),
        dt_bias=WeightSlice.whole(f"{forget_prefix}.dt_bias", inner_dim),
        decay_floor=decay_floor,
    )
    q, k, v = (Linear.named(f"{prefix}.{name}_proj", inner_dim, hidden_size) for name in "qkv")
    beta_proj = Linear.named(f"{prefix}.b_proj", num_heads, hidden_size)
    f_a_proj = Linear.named(f"{forget_prefix}.f_a_proj", head_size, hidden_size)
    g_a_proj = Linear.named(f"{prefix}.g_a_proj", head_size, hidden_size)
    return Kda(
        recurrence=recurrence,
        in_proj=q + k + v,
        control_proj=beta_proj + f_a_proj + g_a_proj,
        forget_proj=Linear.named(f"{forget_prefix}.f_b_proj", inner_dim, head_size),
        gate_proj=Linear.named(f"{prefix}.g_b_proj", inner_dim, head_size),
        norm=common.read_norm(config, f"{prefix}.o_norm", head_size),
        out_proj=Linear.named(f"{prefix}.o_proj", hidden_size, inner_dim),
    )
