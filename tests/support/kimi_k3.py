"""A tiny seeded Kimi-K3 in its published format, and an outside reference's logprobs for it.

transformers has no Kimi-K3. record_kimi_k3.py says how the reference's outputs were recorded.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

RECORDING = Path(__file__).with_name("kimi_k3_logprobs.safetensors")
TOKEN_STRIDE = 16  # The recording has the logprob of every 16th token of the vocabulary.

_MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
# The text model's options in the published config.json.
PUBLISHED = {
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "num_hidden_layers": 93,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12,
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93],
        "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
    "first_k_dense_replace": 1,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 3072,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.0,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4}},
        "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    },
}
# Of its five layers, 0, 2 and 4 open a block. So two stages meet inside a block, and three also
# where one opens. The activation's bounds are low enough to matter.
TINY = PUBLISHED | {
    "dtype": "float32",
    "vocab_size": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 5,
    "max_position_embeddings": 4096,
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "attn_res_block_size": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "linear_attn_config": PUBLISHED["linear_attn_config"]
    | {"full_attn_layers": [2, 5], "kda_layers": [1, 3, 4], "num_heads": 4, "head_dim": 16},
    "num_experts": 6,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 128,
    "routed_expert_hidden_size": 32,
}


def wrap(text_config):
    return {
        "model_type": "kimi_k3",
        "architectures": ["KimiK3ForConditionalGeneration"],
        "text_config": text_config,
    }


def list_tensors(config):
    """Return the shape of each of the text model's tensors, by its name in the checkpoint."""
    hidden = config["hidden_size"]
    shapes = {
        "lm_head.weight": (config["vocab_size"], hidden),
        "model.embed_tokens.weight": (config["vocab_size"], hidden),
        "model.norm.weight": (hidden,),
        "model.output_attn_res_norm.weight": (hidden,),
        "model.output_attn_res_proj.weight": (1, hidden),
    }
    moe = _nest("block_sparse_moe", _moe(config))
    for index in range(config["num_hidden_layers"]):
        is_kda = index + 1 in config["linear_attn_config"]["kda_layers"]
        layer = _nest("self_attn", _kda(config) if is_kda else _mla(config))
        layer |= moe if index else _nest("mlp", _mlp(hidden, config["intermediate_size"]))
        for name in ("input_layernorm", "post_attention_layernorm"):
            layer[f"{name}.weight"] = (hidden,)
        for name in ("self_attention", "mlp"):
            layer[f"{name}_res_norm.weight"] = (hidden,)
            layer[f"{name}_res_proj.weight"] = (1, hidden)
        shapes |= _nest(f"model.layers.{index}", layer)
    return _nest("language_model", shapes)


def _nest(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _kda(config):
    hidden = config["hidden_size"]
    heads = config["linear_attn_config"]["num_heads"]
    size = config["linear_attn_config"]["head_dim"]
    return {
        **{f"{name}_proj.weight": (heads * size, hidden) for name in "qkvg"},
        **{f"{name}_conv1d.weight": (heads * size, 1, 4) for name in "qkv"},
        "A_log": (128,),
        "dt_bias": (heads * size,),
        "b_proj.weight": (heads, hidden),
        "f_a_proj.weight": (size, hidden),
        "f_b_proj.weight": (heads * size, size),
        "o_norm.weight": (size,),
        "o_proj.weight": (hidden, heads * size),
    }


def _mla(config):
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    q_rank = config["q_lora_rank"]
    latent = config["kv_lora_rank"]
    nope = config["qk_nope_head_dim"]
    rope = config["qk_rope_head_dim"]
    value = config["v_head_dim"]
    return {
        "q_a_proj.weight": (q_rank, hidden),
        "q_a_layernorm.weight": (q_rank,),
        "q_b_proj.weight": (heads * (nope + rope), q_rank),
        "kv_a_proj_with_mqa.weight": (latent + rope, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (nope + value), latent),
        "g_proj.weight": (heads * value, hidden),
        "o_proj.weight": (hidden, heads * value),
    }


def _mlp(hidden, width):
    return {
        "gate_proj.weight": (width, hidden),
        "up_proj.weight": (width, hidden),
        "down_proj.weight": (hidden, width),
    }


def _moe(config):
    hidden = config["hidden_size"]
    latent = config["routed_expert_hidden_size"]
    width = config["moe_intermediate_size"]
    shapes = {
        "gate.weight": (config["num_experts"], hidden),
        "gate.e_score_correction_bias": (config["num_experts"],),
        "routed_expert_down_proj.weight": (latent, hidden),
        "routed_expert_norm.weight": (latent,),
        "routed_expert_up_proj.weight": (hidden, latent),
        **_nest("shared_experts", _mlp(hidden, config["num_shared_experts"] * width)),
    }
    matrices = {"w1": (width, latent), "w3": (width, latent), "w2": (latent, width)}
    for expert in range(config["num_experts"]):
        for name, (rows, columns) in matrices.items():
            shapes[f"experts.{expert}.{name}.weight_packed"] = (rows, columns // 2)
            shapes[f"experts.{expert}.{name}.weight_scale"] = (rows, columns // 32)
    return shapes


def _seeded_tensor(name, shape):
    random = np.random.RandomState(zlib.crc32(name.encode()))  # whose stream numpy never changes
    if name.endswith(("_packed", "_scale")):
        bounds = (0, 256) if name.endswith("_packed") else (122, 125)
        return torch.from_numpy(random.randint(*bounds, shape).astype(np.uint8))
    noise = torch.from_numpy(random.standard_normal(shape)).float()
    if name.endswith("A_log"):
        return noise * 0.3
    if name.endswith("dt_bias"):  # so that the state decays slowly
        return noise * 0.5 - 5
    if name.endswith("bias"):
        return noise * 0.05
    return noise * shape[-1] ** -0.5 if len(shape) > 1 else 1 + noise * 0.2


def write(folder):
    """Save the tiny model, with one tensor of the vision tower that must be ignored."""
    tensors = {name: _seeded_tensor(name, shape) for name, shape in list_tensors(TINY).items()}
    tensors["vision_tower.encoder.final_layernorm.weight"] = torch.ones(8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(wrap(TINY)))
    return folder
