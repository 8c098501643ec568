"""A Qwen3.5 with random weights, since no trained one is small enough."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

import torch

from ...models.loading.source import ModelSource, open_model


@contextlib.contextmanager
def seeded_hybrid() -> Iterator[ModelSource]:
    """Yield a bfloat16 checkpoint in which three of every four layers are recurrent."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=32768,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
        yield open_model(folder)
