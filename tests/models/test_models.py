"""Compares every family with transformers, and checks what the engine relies on in each."""

import pytest
import torch

from kvspan.cache.groups import build_groups
from kvspan.cache.spec import INDEX, INDEX_TAIL
from kvspan.cache.storage import KVStorage
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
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
from support.model_cases import CASES, OnlyViews, default_spec, recording_ops


@pytest.mark.parametrize("case", CASES)
def test_equals_transformers(case):
    family, options = CASES[case]
    folder = zoo.tiny(family, **options)
    assert largest_error(Driver(folder), folder) < 1e-4


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_chunking_makes_no_difference_in_bfloat16(family):
    driver = Driver(zoo.tiny(family), "bfloat16")
    ids = token_ids(12)
    (one_chunk,) = driver.step((0, 0, ids))
    one_by_one = [driver.step((1, position, [token]))[0] for position, token in enumerate(ids)]
    assert (one_chunk - torch.cat(one_by_one)).abs().max() < 2e-3


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_the_judge_notices_any_zeroed_cache(family):
    folder = zoo.tiny(family)
    prompt = token_ids(67)
    driver = Driver(folder)
    driver.step((0, 0, prompt[:-1]))
    pool_after_prefill = driver.storage.pool.clone()

    def generate(num_tokens=12):
        tokens = [prompt[-1]]
        logprobs = []
        for position in range(len(prompt) - 1, len(prompt) - 1 + num_tokens):
            logprob, token = driver.step((0, position, tokens[-1:]))[0][0].max(0)
            tokens.append(int(token))
            logprobs.append(float(logprob))
        return tokens[1:], logprobs

    zoo.judge(folder, prompt, *generate())
    for layer in range(len(driver.source.caches)):
        for name, cache in driver.storage.layer(layer).items():
            driver.storage.pool.copy_(pool_after_prefill)
            cache.data[cache.block_table[0]] = 0
            with pytest.raises(AssertionError, match="after a prompt"):
                zoo.judge(folder, prompt, *generate(12 if name.startswith("index") else 2))
                pytest.fail(f"{name} of layer {layer} does not matter")


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_pass_only_calls_ops(family):
    source = open_model(str(zoo.tiny(family)))
    real_ops = TorchOps(torch.float32)
    ops = recording_ops(real_ops)
    storage = scattered_storage(build_groups(source.caches, 16), real_ops)
    decoder = Decoder(source, ops, storage, max_batch_tokens=8, max_model_len=MAX_LENGTH)
    batch = make_batch([(0, 0, 3), (1, 5, 1)])
    logits = torch.empty(2, source.spec.vocab_size)
    ops.reset_mock()
    with OnlyViews():
        decoder.forward(batch.positions, batch)
        decoder.logits(logits, batch.req_slots)
    called = {name for name, _, _ in ops.method_calls}
    assert "matmul" in called and not called & {"eager", "pack", "stack"}


def test_tied_embeddings_are_packed_once():
    decoder = Driver(zoo.tiny("llama", tie_word_embeddings=True)).decoder
    assert decoder.head is decoder.embedding


# The cache sizes of published models in bfloat16, as (KiB per token, MiB per request).
FULL_SIZE = {
    "mistral": (0, 512),
    "llama4": (48, 1152),
    "gpt_oss": (36, 4.5),
    "deepseek_v3": (68.625, 0),
    "qwen3_next": (24, 73.6875),
    "qwen3_5_moe": (20, 61.40625),
    "glm5_next": (11, 140.78125),
}


@pytest.mark.parametrize("family", FULL_SIZE)
def test_cache_sizes_at_full_size(family, tmp_path):
    layers = default_spec(family, tmp_path).caches("bfloat16")
    caches = [cache for layer in layers for cache in layer if cache.kind not in (INDEX, INDEX_TAIL)]
    bytes_per_token = sum(cache.bytes_per_token for cache in caches)
    fixed_bytes = sum(cache.fixed_bytes for cache in caches)
    assert (bytes_per_token / 2**10, fixed_bytes / 2**20) == FULL_SIZE[family]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "llama4", "granitemoehybrid"])
def test_builds_at_full_size_without_weights(family, tmp_path):
    spec = default_spec(family, tmp_path)
    ops = TorchOps(torch.bfloat16, "meta")
    storage = KVStorage(build_groups(spec.caches("bfloat16"), 16), 1 << 33, 8, 4096, ops)
    decoder = Decoder(spec, ops, storage, max_batch_tokens=512, max_model_len=4096)
    assert len(decoder.branches) == 2 * len(spec.layers) > 40
    assert decoder.head[0].is_meta and decoder.head[0].shape == (spec.vocab_size, spec.hidden_size)
