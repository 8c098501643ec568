"""`kvspan.import_dense`, which imports a KV cache that another program computed."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache

import kvspan
from support import zoo
from support.producers import transformers_cache
from support.workers import tokens

PROMPT = tokens(100)


@torch.no_grad()
def dense_kv(folder, prompt):
    """Return transformers' cache as [layers, 2, heads, tokens, head size]."""
    cache = DynamicCache()
    zoo._reference(str(folder))(torch.tensor([prompt]), cache=cache)
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


@pytest.fixture(scope="module")
def folder():
    return zoo.tiny("gemma3_text")


@pytest.fixture(scope="module")
def engine(folder):
    with kvspan.Engine(folder, block_size=48, cache_size="8MiB", max_model_len=256) as engine:
        yield engine


@pytest.mark.parametrize(("given", "used"), [(100, 99), (99, 99), (60, 60), (1, 1)])
def test_the_answer_continues_from_the_given_tokens(engine, folder, given, used):
    answer = kvspan.import_dense(engine, PROMPT, dense_kv(folder, PROMPT[:given]), max_tokens=30)
    zoo.judge(folder, PROMPT, answer.token_ids, answer.logprobs)
    assert answer.imported_bytes == {"sliding": 2 * min(used, 23) * 512, "full": used * 512}


def test_the_tensor_is_really_used_and_only_within_the_window(engine, folder):
    def logprobs(layer, token):
        kv = dense_kv(folder, PROMPT)
        kv[layer, 1, :, token] += 5
        return kvspan.import_dense(engine, PROMPT, kv).logprobs

    intact = logprobs(0, 99)
    assert logprobs(0, 75) == intact
    assert logprobs(0, 76) != intact != logprobs(1, 0)


def test_a_list_and_a_transformers_cache_give_the_same_answer(engine, folder):
    kv = dense_kv(folder, PROMPT[:-1])
    expected = kvspan.import_dense(engine, PROMPT, kv)
    trimmed = [kv[0, :, :, -23:], (kv[1, 0], kv[1, 1]), {"key": kv[2, 0], "value": kv[2, 1]}]
    assert kvspan.import_dense(engine, PROMPT, trimmed) == expected
    answer = kvspan.import_dense(engine, PROMPT, transformers_cache(folder, PROMPT[:-1]))
    assert answer.imported_bytes == expected.imported_bytes
    zoo.judge(folder, PROMPT, answer.token_ids, answer.logprobs)
    with pytest.raises(kvspan.SpanError, match=r"layer 0 key: .* without its last token"):
        kvspan.import_dense(engine, PROMPT, transformers_cache(folder, PROMPT))


def test_another_float_type_is_converted(engine, folder):
    kv = dense_kv(folder, PROMPT).bfloat16()
    narrow = kvspan.import_dense(engine, PROMPT, kv)
    wide = kvspan.import_dense(engine, PROMPT, kv.float())
    assert narrow.logprobs == wide.logprobs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kv: kv[:2], "layer 2: missing"),
        (lambda kv: torch.cat([kv, kv]), "layer 3: extra"),
        (lambda kv: kv[:, 0], r"expected \[layers, 2"),
        (lambda kv: kv[:, :, :1], "layer 0 key: 1 heads of size 32"),
        (lambda kv: kv[..., :16], "layer 0 key: 2 heads of size 16"),
        (lambda kv: kv.transpose(2, 3), "layer 0 key: 100 heads"),
        (lambda kv: torch.cat([kv, kv], 3), "has 200 tokens"),
        (lambda kv: [kv[0, :, :, :99], kv[1], kv[2]], "layer 0 key: has 99 rows"),
        (lambda kv: [kv[0], {"latent": kv[1]}, kv[2]], "layer 1: a full cache is a dict of"),
        (lambda kv: kv.numpy(), "got ndarray"),
        (lambda kv: kv.long(), "dtype is torch.int64"),
        (lambda kv: kv.index_fill(0, torch.tensor(1), torch.nan), "layer 1: .* finite"),
    ],
)
def test_a_tensor_that_does_not_fit_changes_no_page(engine, folder, change, message):
    pool = engine._worker.executor.rank.storage.pool
    before = pool.clone()
    with pytest.raises(kvspan.SpanError, match=message):
        kvspan.import_dense(engine, PROMPT, change(dense_kv(folder, PROMPT)))
    assert torch.equal(pool, before)


@pytest.mark.parametrize(
    ("prompt", "options", "field"),
    [
        ([], {}, "prompt"),
        ([512], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ([5], {"max_tokens": 256}, "prompt"),
        ([5], {"temperature": -1}, "temperature"),
        ([5], {"top_k": 0.5}, "top_k"),
        ([5], {"max_tokens": "many"}, "max_tokens"),
    ],
)
def test_a_bad_request_leaves_the_engine_working(engine, folder, prompt, options, field):
    with pytest.raises(kvspan.RequestError, match=field):
        engine.generate(prompt, **options)
    answer = engine.generate(PROMPT)
    zoo.judge(folder, PROMPT, answer.token_ids, answer.logprobs)


def test_the_example():
    example = Path(__file__).parents[2] / "examples" / "import_from_transformers.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert "{'sliding': 158720, 'full': 203776}" in output
