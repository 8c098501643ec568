"""`kvspan.Engine` with texts, chats and lists of prompts, judged by transformers."""

import json

import pytest
from transformers import AutoTokenizer

import kvspan
from support import zoo

TEXT = "The capital of France is"
CHAT = [{"role": "user", "content": "Hello"}]
EOS = 2


@pytest.fixture(scope="module")
def folder():
    return zoo.tiny("qwen3_5_text", tokenizer=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def engine(folder):
    with kvspan.Engine(folder, cache_size="16MiB", max_model_len=512) as engine:
        yield engine


def test_a_list_of_texts_and_ids_gets_each_ones_own_answer(engine, folder, tokenizer):
    prompts = [TEXT, [5, 6, 7], "é🦜"]
    answers = engine.generate(prompts, max_tokens=5)
    for prompt, answer in zip(prompts, answers, strict=True):
        is_text = isinstance(prompt, str)
        assert answer.prompt_token_ids == (tokenizer.encode(prompt) if is_text else prompt)
        assert answer.text == (tokenizer.decode(answer.token_ids) if is_text else None)
        assert answer.finish_reason == "length"
        zoo.judge(folder, answer.prompt_token_ids, answer.token_ids, answer.logprobs)


def test_a_text_ends_at_eos_or_a_stop_string_and_ids_only_if_asked(engine, tokenizer):
    bias = {"logit_bias": {EOS: 100}, "max_tokens": 4}
    assert engine.generate(TEXT, **bias).token_ids == [EOS]
    assert engine.generate([5], **bias).token_ids == [EOS] * 4
    assert engine.generate([5], ignore_eos=False, min_tokens=2, **bias).token_ids[2:] == [EOS]
    whole = engine.generate(TEXT)
    stop = tokenizer.decode(whole.token_ids[3])
    cut = engine.generate(TEXT, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert len(cut.token_ids) <= 4


@pytest.mark.parametrize("prompt", [TEXT, [5, 6, 7]])
def test_sampled_answers_differ_repeat_and_have_logprobs(engine, folder, prompt):
    options = dict(n=2, temperature=1.0, max_tokens=4, logprobs=2, prompt_logprobs=True)
    first, second = engine.generate(prompt, **options)
    assert first.token_ids != second.token_ids
    assert engine.generate(prompt, **options)[1].token_ids == second.token_ids
    tokens = second.prompt_token_ids + second.token_ids
    rows = zoo.reference_logprobs(folder, tokens[:-1])
    expected = [float(row[token]) for row, token in zip(rows, tokens[1:], strict=True)]
    assert second.prompt_logprobs + second.logprobs == pytest.approx(expected, abs=2e-3)
    assert [token for token, _ in second.top_logprobs[-1]] == rows[-1].topk(2).indices.tolist()


def test_a_chat_with_a_tool_loop(engine, folder, tokenizer):
    (answer,) = engine.chat([CHAT], max_tokens=3)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    zoo.judge(folder, prompt, answer.token_ids, answer.logprobs)
    assert answer.message == {"role": "assistant", "content": answer.text}

    schema = {"properties": {"n": {"const": 7}}, "required": ["n"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema}}]
    answer = engine.chat(CHAT, tools=tools, tool_choice="required", parallel_tool_calls=False)
    (call,) = answer.message["tool_calls"]
    assert answer.finish_reason == "tool_calls"
    assert json.loads(call["function"]["arguments"]) == {"n": 7}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Counted"}
    answer = engine.chat([*CHAT, answer.message, result], structured_outputs={"choice": ["Done"]})
    assert answer.text == "Done" and "Counted" in tokenizer.decode(answer.prompt_token_ids)


def test_bad_arguments_name_their_cause(engine):
    with pytest.raises(TypeError, match="no option stream"):
        engine.generate(TEXT, stream=True)
    with pytest.raises(kvspan.RequestError, match="prompt: must not be empty"):
        engine.generate([TEXT, ""])
    with pytest.raises(kvspan.RequestError, match=r"messages\[0\].role"):
        engine.chat([{"role": "robot", "content": "Hello"}])
    with pytest.raises(kvspan.RequestError, match="temperature"):
        engine.generate([5], temperature=float("nan"))
