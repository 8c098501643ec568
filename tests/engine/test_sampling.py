"""Logit bias, min_p, prompt logprobs and bad grammars, through the whole engine."""

import pytest
import torch

from kvspan.core.messages import Failure
from support import zoo
from support.workers import in_loop, node, pair, tokens

pytestmark = pytest.mark.usefixtures("either_device")


@in_loop
async def test_a_bias_moves_the_choice_and_leaves_logprobs_raw():
    folder = zoo.tiny("llama")
    prompt = tokens(20)
    raw = zoo.reference_logprobs(folder, prompt)[-1]
    best, second = raw.topk(2).indices.tolist()
    async with node(folder) as worker:
        biases = [((best, -100.0),), ((5, 99.0),), ()]
        calls = [worker.ask(prompt, 1, logit_bias=bias) for bias in biases]
        for call, token in zip(calls, (second, 5, best), strict=True):
            assert (await call).tokens == [token]
            assert call.logprobs[0] == pytest.approx(float(raw[token]), abs=1e-4)


@in_loop
async def test_min_p_keeps_exactly_the_tokens_that_are_likely_enough():
    folder = zoo.tiny("llama")
    prompt = tokens(4)
    probs = (zoo.reference_logprobs(folder, prompt)[-1] / 0.8).softmax(-1)
    kept = set((probs >= 0.4 * probs.max()).nonzero().flatten().tolist())
    async with node(folder) as worker:
        calls = [worker.ask(prompt, 1, temperature=0.8, min_p=0.4, seed=n) for n in range(300)]
        assert {(await call).tokens[0] for call in calls} == kept
    assert 1 < len(kept) < 30


@pytest.mark.parametrize("parallel", [{}, {"tp": 2, "pp": 2}])
@in_loop
async def test_prompt_logprobs_are_complete_even_if_the_prompt_is_cached(parallel):
    folder = zoo.tiny("qwen3_5_text")
    prompt = tokens(150)
    reference = zoo.reference_logprobs(folder, prompt)[:-1]
    async with pair(folder, {}, parallel) as (prefill, decode):
        await decode.ask(prompt)
        short = decode.ask(prompt[:1], prompt_logprobs=True)
        call = await decode.ask(prompt, via=prefill, prompt_logprobs=True, logprobs=2)
        assert (await short).messages[0].prompt == []
    scores = call.messages[0].prompt
    actual = torch.tensor([[score.logprob, *(value for _, value in score.top)] for score in scores])
    expected = torch.cat([reference[range(149), prompt[1:], None], reference.topk(2).values], 1)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert call.messages[1].prompt is None
    zoo.judge(folder, prompt, call.tokens, call.logprobs)


@in_loop
async def test_a_grammar_that_does_not_compile_fails_its_request_alone():
    async with node(zoo.tiny("llama", tokenizer=True)) as worker:
        bad = worker.ask(tokens(9), grammar="start: (", stop_token_ids=(2,))
        await worker.check([tokens(9)])
        assert [type(message) for message in (await bad).messages] == [Failure]
        await worker.idle()


@pytest.mark.parametrize("num_prompts", [3, 5])
@in_loop
async def test_prompt_logprobs_of_a_step_that_is_padded_and_samples_nothing(num_prompts):
    """A recurrent model saves state after tokens 16 and 17, so token 17 is a step of its own."""
    folder = zoo.tiny("qwen3_5_text")
    async with node(folder, max_batch_tokens=128) as worker:
        prompts = [tokens(18, seed) for seed in range(num_prompts)]
        calls = [worker.ask(prompt, 1, prompt_logprobs=True) for prompt in prompts]
        for call in calls:
            found = [entry.logprob for entry in (await call).messages[0].prompt]
            expected = zoo.reference_logprobs(folder, call.prompt)[range(17), call.prompt[1:]]
            assert found == pytest.approx(expected.tolist(), abs=1e-4)
