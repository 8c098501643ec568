"""Config readers. They import neither torch nor Ray."""

from __future__ import annotations

from collections.abc import Callable, Container

from ..spec import ModelSpec
from . import gemma, llama
from .common import Config

# By transformers' model type. A reader is also given the names of the checkpoint's tensors.
READERS: dict[str, Callable[[Config, Container[str]], ModelSpec]] = {
    "llama": llama.read,
    "mistral": llama.read,
    "ministral": llama.read,
    "qwen2": llama.read,
    "qwen3": llama.read,
    "gemma3_text": gemma.read,
}

# Multimodal models, of which the text model is served.
WRAPPERS = ("gemma3", "mistral3")
