"""The OpenAI API over real sockets: what a request sends to a worker, and what comes back."""

import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from kvspan.core.messages import SamplingParams
from support import openai_fixture
from support.openai_fixture import HELLO, TEXT, chat, complete
from support.scripted import EOS, MAX_MODEL_LEN, TOKENIZER_SIZE, VOCAB_SIZE, ids, logprob, smollm2

deployment = openai_fixture.deployment
served = openai_fixture.served


def test_a_completion_is_the_same_whole_and_streamed(served):
    script = served.decode.script
    options = dict(logprobs=2, extra={"return_token_ids": True})
    reply = complete(served, **options)
    (whole,) = reply.choices
    assert (whole.text, whole.finish_reason) == (TEXT, "stop")
    assert (whole.token_ids, whole.prompt_token_ids) == (script, ids("Hi"))
    assert whole.logprobs.token_logprobs == [logprob(token) for token in script]
    assert whole.logprobs.tokens[-1] == "<|im_end|>"
    assert whole.logprobs.text_offset[-2:] == [len(TEXT) - 1, len(TEXT)]
    for name, top, token in zip(
        whole.logprobs.tokens, whole.logprobs.top_logprobs, script, strict=True
    ):
        assert len(top) == 2 and top[name] == logprob(token)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (1, len(script))
    assert reply.usage.prompt_tokens_details.cached_tokens == 0

    *chunks, last = complete(served, stream=True, stream_options={"include_usage": True}, **options)
    parts = [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == TEXT
    assert [token for part in parts for token in part.token_ids] == script
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], reply.usage)


def test_a_chat_is_the_same_whole_and_streamed(served):
    options = dict(logprobs=True, top_logprobs=3, extra={"return_token_ids": True})
    reply = chat(served, **options)
    prompt = AutoTokenizer.from_pretrained(smollm2()).apply_chat_template(
        HELLO, add_generation_prompt=True
    )["input_ids"]
    submit = served.decode.submitted()
    assert submit.prompt.tokens == reply.prompt_token_ids == prompt
    assert submit.sampling.max_tokens == MAX_MODEL_LEN - len(prompt)
    (whole,) = reply.choices
    assert (whole.message.role, whole.message.content) == ("assistant", TEXT)
    entries = whole.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == TEXT + "<|im_end|>"
    assert any(entry.token.startswith("bytes:\\x") for entry in entries)
    assert [top.logprob for top in entries[-1].top_logprobs] == [logprob(t) for t in (2, 3, 4)]

    parts = [chunk.choices[0] for chunk in chat(served, stream=True, **options)]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert "".join(part.delta.content for part in parts) == TEXT
    assert [entry for part in parts for entry in part.logprobs.content] == entries


def test_text_parts_and_the_developer_role(served):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    chat(served, [{"role": "developer", "content": "Hm"}, {"role": "user", "content": parts}])
    chat(served, [{"role": "system", "content": "Hm"}, {"role": "user", "content": "one\ntwo"}])
    assert served.decode.submitted().prompt.tokens == served.decode.submitted().prompt.tokens


def test_every_option_reaches_the_worker(served):
    options = dict(
        max_tokens=9, min_tokens=2, temperature=0.5, top_p=0.25, top_k=7, seed=-5,
        presence_penalty=-1.0, frequency_penalty=2.0, repetition_penalty=1.5, logprobs=0,
    )  # fmt: skip
    extras = dict(stop_token_ids=[9, 8, 9], ignore_eos=True, cache_salt="s")
    complete(served, [5, 6], extra=options | extras, user="someone")
    list(served.client.generate([5, 6], **options, **extras))
    for submit in (served.decode.submitted(), served.decode.submitted()):
        assert (submit.prompt.tokens, submit.prefill) == ([5, 6], served.prefills[0].peer)
        assert submit.sampling == SamplingParams(**options, stop_token_ids=(8, 9))


def test_biases_min_p_and_the_salt_reach_the_worker(served):
    chat(served, logit_bias={"7": -100, "9": 2.5}, extra={"min_p": 0.125, "cache_salt": "mine"})
    submit = served.decode.submitted()
    assert (submit.sampling.logit_bias, submit.sampling.min_p) == (((7, -100), (9, 2.5)), 0.125)
    assert submit.prompt.salt == "mine"


def test_a_reply_says_what_was_cached_and_where_it_went(served):
    served.decode.cached_tokens = 3
    reply = complete(served, [[5] * 8, [6] * 8], n=2, extra={"return_trace": True})
    assert reply.usage.prompt_tokens_details.cached_tokens == 6
    trace = reply.choices[0].trace
    assert (trace["prefill_worker"], trace["decode_worker"]) == ("prefill-0", "decode-0")
    assert "decode-0" in trace["reason"] and trace["group_bytes"] == {"full": 4096}
    *earlier, last = chat(served, stream=True, extra={"return_trace": True})
    assert last.choices[0].trace["cached_tokens"] == 3
    assert not any(hasattr(chunk.choices[0], "trace") for chunk in earlier)


def test_continuous_usage_counts_what_has_been_sent(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = chat(served, stream=True, stream_options=options, extra={"return_token_ids": True})
    num_sent = 0
    for chunk in chunks:
        num_sent += sum(len(choice.token_ids) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == num_sent
    assert num_sent == len(served.decode.script)


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_returns_the_prompts_logprobs(served, as_ids):
    text = "<|im_start|>Où est 🦜?"
    prompt = ids(text)
    script = served.decode.script
    options = dict(prompt=prompt if as_ids else text, echo=True, logprobs=1)
    (whole,) = complete(served, **options).choices
    assert served.decode.submitted().sampling.prompt_logprobs
    logprobs = whole.logprobs
    assert whole.text == text + TEXT
    assert logprobs.token_logprobs == [None, *map(logprob, prompt[1:] + script)]
    has_no_logprob = [value is None for value in logprobs.token_logprobs]
    assert [top is None for top in logprobs.top_logprobs] == has_no_logprob
    for label, offset in zip(logprobs.tokens[:-1], logprobs.text_offset, strict=False):
        assert label.startswith("bytes:") or whole.text.startswith(label, offset)

    parts = [chunk.choices[0] for chunk in complete(served, stream=True, **options)]
    assert "".join(part.text for part in parts) == whole.text
    offsets = [offset for part in parts for offset in part.logprobs.text_offset]
    assert offsets == logprobs.text_offset

    reply = complete(served, max_tokens=0, **options)
    (only,) = reply.choices
    assert (only.text, only.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert only.logprobs.token_logprobs == logprobs.token_logprobs[: len(prompt)]


def test_echo_without_logprobs_leaves_the_cache_in_use(served):
    reply = complete(served, ["a", "b"], n=2, echo=True)
    assert [choice.text for choice in reply.choices] == [start + TEXT for start in "aabb"]
    assert not served.decode.submitted().sampling.prompt_logprobs


def test_special_tokens_can_be_kept(served):
    served.decode.script = [*ids("a<|im_start|>b"), EOS]
    assert complete(served).choices[0].text == "ab"
    kept = complete(served, extra={"skip_special_tokens": False})
    assert kept.choices[0].text == "a<|im_start|>b"


def test_tokenize_agrees_with_what_workers_get(served):
    tool = {"type": "function", "function": {"name": "f"}}
    for path, body in [
        ("/v1/completions", {"prompt": TEXT}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [tool]}),
    ]:
        served.call(path, body)
        prompt = served.decode.submitted().prompt.tokens
        reply = served.call("/tokenize", body)[1]
        assert (reply["tokens"], reply["count"]) == (prompt, len(prompt))
    body = {"prompt": " a" * 5000 + "<|im_end|>" + TEXT, "return_token_strs": True}
    reply = served.call("/tokenize", body)[1]
    assert (reply["token_strs"][0], reply["max_model_len"]) == (" a", MAX_MODEL_LEN)
    assert served.call("/detokenize", {"tokens": reply["tokens"]})[1] == {"prompt": body["prompt"]}
    assert served.call("/tokenizer_info")[1]["eos_token"] == "<|im_end|>"
    for path, field, body in [
        ("/tokenize", "prompt", {"prompt": "a" * (2**22 + 1)}),
        ("/tokenize", "messages", {}),
        ("/detokenize", "tokens", {"tokens": [-1]}),
        ("/detokenize", "tokens", {"tokens": "a"}),
    ]:
        status, reply = served.call(path, body)
        assert (status, reply["error"]["param"]) == (400, field)


def test_omitted_options_get_their_defaults(served):
    served.call("/v1/completions", {"prompt": "Hi", "top_k": -1})
    served.call("/v1/completions", {"prompt": [5] * (MAX_MODEL_LEN - 3), "top_k": 2**31 - 1})
    list(served.client.generate("Hi"))
    first, second, third = (served.decode.submitted().sampling for _ in range(3))
    assert first == SamplingParams(16, temperature=1.0, seed=first.seed, stop_token_ids=(EOS,))
    assert (second.max_tokens, second.top_k, third.max_tokens) == (3, 0, MAX_MODEL_LEN - 1)
    assert len({first.seed, second.seed, third.seed}) == 3


@pytest.mark.parametrize("prompts", [["a", "b"], [ids("a"), ids("b")]])
def test_prompts_times_n(served, prompts):
    served.decode.script = lambda submit: [
        *submit.prompt.tokens,
        *ids(str(submit.sampling.choice)),
        EOS,
    ]
    expected = ["a0", "a1", "a2", "b0", "b1", "b2"]
    reply = complete(served, prompts, n=3)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (2, 18)
    texts = [""] * 6
    for chunk in complete(served, prompts, n=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_ids_that_the_tokenizer_lacks(served):
    served.decode.script = [*ids("a"), TOKENIZER_SIZE + 1, *ids("b"), EOS]
    (choice,) = complete(served, [VOCAB_SIZE - 1], logprobs=2).choices
    assert choice.text == "ab"
    assert list(choice.logprobs.top_logprobs[1]) == ["token_id:49153", "token_id:49154"]


def test_the_client_and_placement_are_light_to_import():
    program = """
import sys
import kvspan.router.placement.policy
assert not {"grpc", "ray", "torch"} & set(sys.modules)
import kvspan.router.client
assert not {"fastapi", "ray", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
