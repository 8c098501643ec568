"""One reader for each model family, which turns a config into a ModelSpec.

Nothing here imports torch or Ray.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from ..spec.model import ModelSpec
from . import deepseek, gemma, glm, gpt_oss, granite, kimi, llama, llama4, qwen_hybrid
from .common import Config

# By transformers' model type. A reader is also given the names of the checkpoint's tensors.
READERS: dict[str, Callable[[Config, Container[str]], ModelSpec]] = {
    "llama": llama.read,
    "mistral": llama.read,
    "ministral": llama.read,
    "qwen2": llama.read,
    "qwen3": llama.read,
    "qwen3_moe": llama.read,
    "gemma3_text": gemma.read,
    "qwen3_next": qwen_hybrid.read,
    "qwen3_5_text": qwen_hybrid.read,
    "qwen3_5_moe_text": qwen_hybrid.read,
    "deepseek_v3": deepseek.read,
    "kimi_linear": kimi.read,
    "glm5_next_text": glm.read,
    "granitemoehybrid": granite.read,
    "gpt_oss": gpt_oss.read,
    "llama4_text": llama4.read,
}

# Multimodal model types. Only the text model inside is served.
WRAPPERS = ("gemma3", "mistral3", "qwen3_5", "qwen3_5_moe", "glm5_next", "llama4", "kimi_k3")

# Model types that are another architecture under a name of their own.
ALIASES = {"kimi_k2": "deepseek_v3"}
