"""A scripted deployment whose model reasons and calls tools."""

import json
import shutil

import pytest

from support import scripted
from support.scripted import EOS, deploy, ids, read, smollm2, wait_until

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
REASONING = "Two cities, so two calls."
ANSWER = f"<think>{REASONING}</think>\nWait 🦜.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"
CHAT_TOOL = {
    "type": "function",
    "function": {"name": "weather", "description": "The forecast", "parameters": SCHEMA},
}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reasoner")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2() / name, folder)
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripted, "smollm2", lambda: folder)
        with deploy() as deployment:
            yield deployment


@pytest.fixture
def served(deployment):
    """The deployment, scripted to answer ANSWER. The test must leave no request running."""
    deployment.decode.reset()
    answer_with(deployment, ANSWER)
    yield deployment
    wait_until(lambda: not deployment.decode.running)


def answer_with(served, text):
    served.decode.script = [*ids(text), EOS]


def submitted_prompt(served):
    """Return the text of the prompt that the worker got next."""
    tokens = served.decode.submitted().prompt.tokens
    return served.call("/detokenize", {"tokens": tokens})[1]["prompt"]


def chat_prompt(served, messages, **body):
    """Return the text of the prompt that /v1/chat/completions would make."""
    tokens = served.call("/tokenize", {"messages": messages} | body)[1]["tokens"]
    return served.call("/detokenize", {"tokens": tokens})[1]["prompt"]


def chat_call(call_id, arguments):
    return {"id": call_id, "function": {"name": "weather", "arguments": arguments}}


def read_events(connection):
    """Return the data of a stream's events, each of which must be named after its type."""
    status, text = read(connection)
    assert status == 200, text
    events = []
    for event in text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
