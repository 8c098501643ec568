"""Fitting conversations to chat templates, with nothing lost."""

import functools

import pytest
from hypothesis import given, settings

from kvspan.core.errors import ConfigError, RequestError
from kvspan.core.tokenizer_files import read_chat_template
from kvspan.router.text import call_limit
from kvspan.router.text.conversation import Conversation, Tool
from support.chat_families import FAMILIES, PICKY_TEMPLATES, build_model, load_template
from support.conversations import call, check_nothing_is_lost, conversations


@functools.cache
def template_of(name):
    return build_model(name).template if name in FAMILIES else load_template(PICKY_TEMPLATES[name])


def render(name, *messages, **options):
    return template_of(name).render(Conversation(list(messages), **options))


def say(role, content, **more):
    return {"role": role, "content": content} | more


ASK = say("user", "Ask")
CALL = say("assistant", "", tool_calls=[call("1")])
RESULT = say("tool", "Saved", tool_call_id="1")
CALLED = "[TOOL_CALLS]note[ARGS]{}(tool)Saved"


@settings(max_examples=60)
@given(conversations())
def test_any_conversation_is_rendered_whole_and_in_order_by_every_template(conversation):
    for name in [*FAMILIES, *PICKY_TEMPLATES]:
        check_nothing_is_lost(conversation, template_of(name).render(conversation))


def test_a_template_that_takes_a_conversation_gets_it_unchanged():
    roles = ["system", "system", "assistant", "user", "user", "system", "assistant", "assistant"]
    messages = [say(role, f"Text {index}") for index, role in enumerate(roles)]
    tokenizer = build_model("qwen3").tokenizer
    assert render("qwen3", *messages) == tokenizer.render_chat(messages, [], "new turn", {})


@pytest.mark.parametrize(
    ("name", "messages", "prompt"),
    [
        (
            "one system message",
            [say("system", "A"), say("developer", "B"), ASK],
            "(system)A\n\nB(user)Ask",
        ),
        ("one system message", [ASK, say("system", "A")], "(user)Ask(user)A"),
        ("one system message", [say("system", "A")], "(system)A(user)"),
        ("no system role", [say("system", "A"), ASK, ASK], "(user)A\n\nAsk\n\nAsk"),
        ("no system role", [say("assistant", "A"), ASK], "(user)(assistant)A(user)Ask"),
        (
            "thinks in parts",
            [ASK, CALL, RESULT, ASK],
            f"(user)Ask(assistant){CALLED}(assistant)...(user)Ask",
        ),
        (
            "thinks in parts",
            [ASK, CALL | {"reasoning_content": "Hm"}, RESULT],
            f"(user)Ask(assistant)[THINK]Hm[/THINK]{CALLED}",
        ),
        (
            "drops a call's text",
            [ASK, CALL | {"content": "A"}, RESULT],
            f"(user)Ask(assistant)A(assistant){CALLED}",
        ),
    ],
)
def test_only_what_a_template_refuses_is_changed(name, messages, prompt):
    assert render(name, *messages) == prompt


def test_an_answer_after_inline_reasoning_may_quote_the_marker():
    answer = say("assistant", "<think>Hm</think>\nWrite </think> last")
    assert "(assistant)Write </think> last" in render("cuts reasoning from content", ASK, answer)


def test_a_late_system_message_leaves_the_earlier_prompt_as_a_prefix():
    earlier = [say("system", "Be brief"), ASK, say("assistant", "Done")]
    for name in ("moves system messages", "drops later system messages", "no system role"):
        assert render(name, *earlier, say("system", "Now"), ASK).startswith(render(name, *earlier))


def test_results_that_come_in_another_order_stay_with_their_calls():
    turn = say("assistant", "", tool_calls=[call("1", "first"), call("2", "second")])
    results = [say("tool", "Two", tool_call_id="2"), say("tool", "One", tool_call_id="1")]
    for name, order in [("qwen3", "second first Two One"), ("gpt-oss", "second Two first One")]:
        prompt = render(name, ASK, turn, *results)
        assert sorted(order.split(), key=prompt.index) == order.split()


def test_a_schema_on_which_the_template_fails_keeps_its_default():
    schema = {"type": "object", "properties": {"unit": {"enum": [1, 2], "default": 1}}}
    prompt = render("adds a default to a text", ASK, tools=(Tool("f", "", schema),))
    assert prompt.startswith('[{"type": "function"') and '"description": "(default: 1)"' in prompt


def test_a_message_that_would_be_dropped_is_refused_but_one_that_is_edited_is_not():
    template = load_template(
        "{% for m in messages[-6:] %}{{ m.content.replace('/quiet ', '') }} {% endfor %}"
    )
    assert template.render(Conversation([say("user", "/quiet Ask")])) == "Ask "
    messages = [say(role, f"Text {n}") for n, role in enumerate(["user", "assistant"] * 4)]
    with pytest.raises(RequestError, match=r"messages\[0\]: .* would leave it out"):
        template.render(Conversation(messages))


def test_a_template_from_a_file_is_checked_at_start(tmp_path):
    file = tmp_path / "template.jinja"
    with pytest.raises(ConfigError, match="chat_template: cannot read"):
        read_chat_template(file)
    file.write_text("\ufeff<{{ messages[0].content }}>")
    assert load_template(read_chat_template(file)).render(Conversation([ASK])) == "<Ask>"
    for source, problem in [("{% for %}", "fails on a single question"), ("Hi", "leaves the user")]:
        with pytest.raises(ConfigError, match=f"chat_template: {problem}"):
            load_template(source)


def test_a_template_whose_time_is_quadratic_is_stopped(monkeypatch):
    monkeypatch.setattr(call_limit, "_BASE_CALLS", 1000)
    template = load_template(
        "{% for m in messages %}{% for other in messages %}{% if other.role %}{% endif %}"
        "{% endfor %}({{ m.role }}){{ m.content }}{% endfor %}"
    )
    turn = [ASK, say("assistant", "Answer")]
    assert template.render(Conversation(turn * 10 + [ASK])).count("Ask") == 11
    with pytest.raises(RequestError, match="too many for this model's chat template"):
        template.render(Conversation(turn * 600 + [ASK]))
    assert render("qwen3", *turn * 600, ASK).count("Ask") == 601
