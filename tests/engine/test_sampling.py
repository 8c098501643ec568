"""What shapes a draw beside temperature and penalties, and the scores of a prompt."""

import pytest
import torch

from kvspan.core.messages import Failure
from support import zoo
from support.workers import in_loop, node, pair, tokens


@in_loop
async def test_a_bias_moves_the_choice_and_leaves_logprobs_raw():
    folder, prompt = zoo.tiny("llama"), tokens(20)
    raw = zoo.reference_logprobs(folder, prompt)[-1]
    best, second = raw.topk(2).indices.tolist()
    async with node(folder) as worker:
        calls = [
            worker.ask(prompt, 1, logit_bias=bias) for bias in [((best, -100.0),), ((5, 99.0),), ()]
        ]
        for call, token in zip(calls, (second, 5, best), strict=True):
            assert (await call).tokens == [token]
            assert call.logprobs[0] == pytest.approx(float(raw[token]), abs=1e-4)


@in_loop
async def test_min_p_keeps_exactly_the_tokens_that_are_likely_enough():
    folder, prompt = zoo.tiny("llama"), tokens(4)
    shares = (zoo.reference_logprobs(folder, prompt)[-1] / 0.8).softmax(-1)
    kept = set((shares >= 0.4 * shares.max()).nonzero().flatten().tolist())
    async with node(folder) as worker:
        calls = [worker.ask(prompt, 1, temperature=0.8, min_p=0.4, seed=n) for n in range(300)]
        assert {(await call).tokens[0] for call in calls} == kept
    assert 1 < len(kept) < 30


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "pp": 2}])
@in_loop
async def test_a_prompt_is_scored_whole_even_if_it_is_cached(layout):
    folder, prompt = zoo.tiny("qwen3_5_text"), tokens(150)
    expected = zoo.reference_logprobs(folder, prompt)[:-1]
    async with pair(folder, {}, layout) as (prefill, decode):
        await decode.ask(prompt)
        short = decode.ask(prompt[:1], prompt_logprobs=True)
        call = await decode.ask(prompt, via=prefill, prompt_logprobs=True, logprobs=2)
        assert (await short).messages[0].prompt == []
    scores = call.messages[0].prompt
    found = torch.tensor([[score.logprob, *(value for _, value in score.top)] for score in scores])
    wanted = torch.cat([expected[range(149), prompt[1:], None], expected.topk(2).values], 1)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)
    assert call.messages[1].prompt is None
    zoo.judge(folder, prompt, call.tokens, call.logprobs)


@in_loop
async def test_a_grammar_that_does_not_compile_fails_its_request_alone():
    async with node(zoo.tiny("llama", tokenizer=True)) as worker:
        bad = worker.ask(tokens(9), grammar="start: (", stop_token_ids=(2,))
        await worker.check([tokens(9)])
        assert [type(message) for message in (await bad).messages] == [Failure]
        await worker.idle()
