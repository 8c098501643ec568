"""Random conversations of the kind that OpenAI's API accepts, and a check of their prompts."""

import itertools
import re

from hypothesis import strategies as st

from kvspan.router.text.conversation import Conversation, Tool

# Each text is one of these, around a word that stands nowhere else.
_TEXTS = ["{}", " {}\n", 'é "{}"\\\n\t🦜', "{{{{ {} }}}}", "{} </think> is a tag", ""]
_WORD = re.compile(r"word\d+x")
_LEAVES = [
    True,
    {},
    {"type": "string", "description": "Text", "default": None},
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": ["string", "null"], "enum": ["a", None], "default": None},
    {"const": 3},
    {"type": "array"},
    {"$ref": "#"},
]
_schemas = st.recursive(
    st.sampled_from(_LEAVES),
    lambda inner: st.one_of(
        inner.map(lambda schema: {"type": "array", "items": schema}),
        inner.map(lambda schema: {"type": "object", "properties": {"items": schema}}),
        inner.map(lambda schema: {"oneOf": [schema, {"type": "null"}], "default": 0}),
        inner.map(lambda schema: {"anyOf": [schema, {"type": "null"}], "default": None}),
    ),
    max_leaves=3,
)


@st.composite
def conversations(draw):
    """Any roles in any order, but every call is followed by its result."""
    words = (f"word{number}x" for number in itertools.count())

    def text():
        return draw(st.sampled_from(_TEXTS)).format(next(words))

    messages = []
    roles = st.sampled_from(["user", "assistant", "calls", "system", "developer"])
    for role in draw(st.lists(roles, min_size=1, max_size=7)):
        message = {"role": "assistant" if role == "calls" else role, "content": text()}
        if message["role"] == "assistant" and draw(st.booleans()):
            message["reasoning_content"] = "Hm"
        messages.append(message)
        if role == "calls":
            call_ids = [next(words) for _ in range(draw(st.integers(1, 3)))]
            message["tool_calls"] = [call(call_id, key=next(words)) for call_id in call_ids]
            for call_id in draw(st.permutations(call_ids)):
                messages.append({"role": "tool", "content": text(), "tool_call_id": call_id})
    tools = ()
    if draw(st.booleans()):
        parameters = {"type": "object", "properties": {"the_key": draw(_schemas)}}
        tools = (Tool("note", "Keep a note", parameters),)
    return Conversation(messages, tools)


def call(call_id, name="note", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def check_nothing_is_lost(conversation, prompt):
    """Check that the prompt has each message's text once and in order, and every call and tool."""
    words = _WORD.findall(" ".join(message["content"] for message in conversation.messages))
    assert [word for word in _WORD.findall(prompt) if word in words] == words
    for message in conversation.messages:
        for item in message.get("tool_calls", ()):
            assert item["function"]["arguments"]["key"] in prompt
    for tool in conversation.tools:
        assert tool.description in prompt and "the_key" in prompt
