"""The model variants and helpers that the tests of models/ share."""

import json
from unittest import mock

from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from support import zoo

SINGLE = "model.safetensors"
# A schedule for `largest_error`: two steps of two sequences.
SHORT_SCHEDULE = [(30, 1), (1, 3)]

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"sliding_window": 8, "max_window_layers": 1}
# Each variant is a family, and options that change its tiny config.
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn-untruncated": (
        "qwen3",
        {"rope_parameters": YARN | {"truncate": False, "attention_factor": 1.3, "beta_fast": 8}},
    ),
    "no-window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {"head_dim": 16, "layer_types": [zoo.FULL, zoo.SLIDING]} | WINDOW),
    "window-switched-off": ("qwen2", WINDOW),
    "window-in-upper-layers": ("qwen3", WINDOW | {"use_sliding_window": True}),
    "granite-dense": (
        "granitemoehybrid",
        {
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "mamba_proj_bias": True,
            "mamba_conv_bias": False,
            "mamba_n_groups": 1,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3-moe-normalised": (
        "qwen3_moe",
        {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 8},
    ),
    "qwen3-next-partly-dense": (
        "qwen3_next",
        {
            "decoder_sparse_step": 2,
            "attention_bias": True,
            "norm_topk_prob": False,
            "linear_conv_kernel_dim": 2,
        },
    ),
    "deepseek-plain": (
        "deepseek_v3",
        {
            "q_lora_rank": None,
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "n_shared_experts": 2,
        },
    ),
    "glm-without-floor": (
        "glm5_next",
        {"linear_lower_bound": None, "hc_mult": 2, "index_kpool": 8},
    ),
    "llama4-two-experts": ("llama4_text", {"num_experts_per_tok": 2, "rope_parameters": YARN}),
    "llama4-plain": (
        "llama4_text",
        {
            "use_qk_norm": False,
            "attn_temperature_tuning": False,
            "rope_parameters": LLAMA3 | {"high_freq_factor": 1.0},
        },
    ),
    "gemma-scaled-full-layers": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": True},
    ),
}
CASES = {family: (family, {}) for family in zoo.FAMILIES | zoo.WRAPPERS} | VARIANTS


class OnlyViews(TorchDispatchMode):
    """Fails on any torch call that computes something, rather than only making a view."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view, f"{function} would be left out of a capture"
        return function(*args, **kwargs or {})


def recording_ops(real_ops):
    """Return a mock back end that records its calls and computes nothing."""
    return mock.Mock(real_ops, device=real_ops.device, activation_dtype=real_ops.activation_dtype)


def default_spec(family, folder):
    """Describe a family at the size of transformers' default config, which is a published model."""
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(folder)
    return zoo.read_spec(folder)


def edit_config(folder, **changes):
    """Change keys of the text model's config."""
    file = folder / "config.json"
    config = json.loads(file.read_text())
    config.get("text_config", config).update(changes)
    file.write_text(json.dumps(config))


def edit_tensors(folder, change):
    """Replace a checkpoint's tensors with `change(tensors)`."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    save_file(change(tensors), folder / SINGLE, metadata={"format": "pt"})
