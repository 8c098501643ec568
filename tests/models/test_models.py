"""Every family against transformers, and what the engine relies on in each."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvspan.cache.groups import build_groups
from kvspan.cache.spec import INDEX, INDEX_TAIL
from kvspan.cache.storage import KVStorage
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
from kvspan.models.loading.config import read_spec
from kvspan.models.loading.source import open_model
from support import zoo
from support.driver import (
    MAX_LENGTH,
    Driver,
    largest_error,
    make_batch,
    scattered_storage,
    token_ids,
)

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


@pytest.mark.parametrize("case", CASES)
def test_equals_transformers(case):
    family, options = CASES[case]
    folder = zoo.tiny(family, **options)
    assert largest_error(Driver(folder), folder) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_where_a_step_ends_makes_no_difference_in_bfloat16(family):
    driver, ids = Driver(zoo.tiny(family), "bfloat16"), token_ids(12)
    (whole,) = driver.step((0, 0, ids))
    single = torch.cat([driver.step((1, at, [token]))[0] for at, token in enumerate(ids)])
    assert (whole - single).abs().max() < 2e-3


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_the_judge_notices_any_zeroed_cache(family):
    folder, prompt = zoo.tiny(family), token_ids(67)
    driver = Driver(folder)
    driver.step((0, 0, prompt[:-1]))
    handed_over = driver.storage.pool.clone()

    def answer(count=12):
        tokens, logprobs = [prompt[-1]], []
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            logprob, token = driver.step((0, position, tokens[-1:]))[0][0].max(0)
            tokens.append(int(token))
            logprobs.append(float(logprob))
        return tokens[1:], logprobs

    zoo.judge(folder, prompt, *answer())
    for layer in range(len(driver.source.caches)):
        for name, cache in driver.storage.layer(layer).items():
            driver.storage.pool.copy_(handed_over)
            cache.data[cache.block_table[0]] = 0
            with pytest.raises(AssertionError, match="after a prompt"):
                zoo.judge(folder, prompt, *answer(12 if name.startswith("index") else 2))
                pytest.fail(f"{name} of layer {layer} does not matter")


class OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.is_view, f"{function} would be left out of a capture"
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_pass_only_calls_ops(family):
    source, real = open_model(str(zoo.tiny(family))), TorchOps(torch.float32)
    ops = mock.Mock(real, device=real.device, activation=real.activation_dtype)
    storage = scattered_storage(build_groups(source.caches, 16), real)
    decoder = Decoder(source, ops, storage, 8, MAX_LENGTH)
    batch, logits = make_batch([(0, 0, 3), (1, 5, 1)]), torch.empty(2, source.spec.vocab_size)
    ops.reset_mock()
    with OnlyViews():
        decoder.forward(batch.positions, batch)
        decoder.logits(logits, batch.req_slots)
    called = {name for name, _, _ in ops.method_calls}
    assert "matmul" in called and not called & {"eager", "pack", "stack"}


def test_tied_embeddings_are_packed_once():
    decoder = Driver(zoo.tiny("llama", tie_word_embeddings=True)).decoder
    assert decoder.head is decoder.embedding


# transformers' defaults are published models. KiB per token and MiB per request, in bfloat16.
FULL_SIZE = {
    "mistral": (0, 512),
    "llama4": (48, 1152),
    "gpt_oss": (36, 4.5),
    "deepseek_v3": (68.625, 0),
    "qwen3_next": (24, 73.6875),
    "qwen3_5_moe": (20, 61.40625),
    "glm5_next": (11, 140.78125),
}


def default_spec(family, folder):
    from transformers import AutoConfig

    AutoConfig.for_model(family).save_pretrained(folder)
    return read_spec(folder)


@pytest.mark.parametrize("family", FULL_SIZE)
def test_cache_sizes_at_full_size(family, tmp_path):
    caches = default_spec(family, tmp_path).caches("bfloat16")
    counted = [g for layer in caches for g in layer if g.kind not in (INDEX, INDEX_TAIL)]
    sizes = sum(g.bytes_per_token for g in counted), sum(g.fixed_bytes for g in counted)
    assert (sizes[0] / 2**10, sizes[1] / 2**20) == FULL_SIZE[family]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "llama4", "granitemoehybrid"])
def test_builds_at_full_size_without_weights(family, tmp_path):
    spec, ops = default_spec(family, tmp_path), TorchOps(torch.bfloat16, "meta")
    storage = KVStorage(build_groups(spec.caches("bfloat16"), 16), 1 << 33, 8, 4096, ops)
    decoder = Decoder(spec, ops, storage, 512, 4096)
    assert len(decoder.branches) == 2 * len(spec.layers) > 40
    assert decoder.head[0].is_meta and decoder.head[0].shape == (spec.vocab_size, spec.hidden_size)
