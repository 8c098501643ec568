"""Every family against transformers."""

import pytest
import zoo
from driver import Driver, largest_error

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOW = {"sliding_window": 8, "max_window_layers": 1}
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
    "gemma-scaled-full-layers": (
        "gemma3_text",
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": True},
    ),
}
CASES = {family: (family, {}) for family in zoo.FAMILIES} | VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_equals_transformers(case):
    family, options = CASES[case]
    folder = zoo.tiny(family, **options)
    assert largest_error(Driver(folder), folder) < 1e-4
