"""A tiny tokenizer, a chat template and a sample answer in each model family's tool format."""

import atexit
import functools
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from transformers import PreTrainedTokenizerFast

from kvspan.core.grammar import GrammarCompiler
from kvspan.router.text.chat_template import ChatTemplate
from kvspan.router.text.conversation import Tool
from kvspan.router.text.tokenizer import Tokenizer

TOOLS = (
    Tool(
        "get_weather",
        "The forecast",
        {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where"},
                "days": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
                "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
                "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            },
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"Unit": {"enum": ["C", "Celsius"]}},
        },
    ),
    Tool("get", "The time", {"type": "object", "properties": {}, "additionalProperties": False}),
)
CITY = 'Où "}\\ 🦜'
ARGUMENTS = {"city": CITY, "days": [1, 2], "unit": "C"}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
END = "<|stop|>"

_ARGS = json.dumps(ARGUMENTS, ensure_ascii=False)
_NAME = "{{ c.function.name }}"
_JSON = "{{ c.function.arguments | tojson }}"
_FOR_ARGS = "{% for k, v in c.function.arguments.items() %}"
_JSON_LIST = (
    f'[{{"name": "get_weather", "arguments": {_ARGS}}}, {{"name": "get", "arguments": {{}}}}]'
)
_HERMES = (
    f'<tool_call>\n{{"name": "get_weather", "arguments": {_ARGS}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
)
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"  # noqa: E501
_GLM = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"


@dataclass(frozen=True)
class Family:
    """How one model family writes tool calls and reasoning."""

    call_template: str | None  # Jinja for an earlier call `c`; None if the template drops calls
    answer: str  # the model's text for CALLS, or for only the first if it makes one call a turn
    special_tokens: str = ""  # the markers that are special tokens
    added_tokens: str = ""  # the markers that are added tokens, but not special
    reasoning: str = ""  # the model's text for the reasoning "Hm", which comes before the answer
    prompt_suffix: str = ""  # what the generation prompt ends with
    lists_tools: bool = True


FAMILIES = {
    "smollm2": Family(None, _HERMES, lists_tools=False),
    "qwen3": Family(
        f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON} }}\n</tool_call>',
        _HERMES,
        added_tokens="<think> </think> <tool_call> </tool_call>",
        reasoning="<think>\nHm\n</think>\n\n",
    ),
    "qwen3.5": Family(
        f"<tool_call>\n<function={_NAME}>{_FOR_ARGS}"
        "<parameter={{ k }}>{{ v }}{% endfor %}",
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n<parameter=unit>\nC\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
        added_tokens="<think> </think> <tool_call> </tool_call>",
        reasoning="Hm\n</think>\n\n",
        prompt_suffix="<think>\n",
    ),
    "glm-4.5": Family(
        f"{_NAME}{_FOR_ARGS}<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{{{{ v }}}}{{% endfor %}}",
        f"<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>[1, 2]</arg_value>\n<arg_key>unit</arg_key>\n"
        "<arg_value>C</arg_value>\n</tool_call>\n<tool_call>get\n</tool_call>",
        added_tokens=_GLM,
        reasoning="\n<think>Hm</think>\n",
    ),
    "glm-5": Family(
        f"{_NAME}{_FOR_ARGS}<arg_key>{{{{ k }}}}</arg_key><arg_value>{{{{ v }}}}{{% endfor %}}",
        f"<tool_call>get_weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
        "<arg_key>days</arg_key><arg_value>[1, 2]</arg_value><arg_key>unit</arg_key>"
        "<arg_value>C</arg_value></tool_call><tool_call>get</tool_call>",
        special_tokens=_GLM,
        reasoning="Hm</think>",
        prompt_suffix="<think>",
    ),
    "deepseek-v3": Family(
        "<｜tool▁call▁begin｜>{{ c.function.name + '```json' + c.function.arguments }}",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
        f"```json\n{_ARGS}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        added_tokens=_DEEPSEEK,
        lists_tools=False,
    ),
    "deepseek-v3.1": Family(
        "<｜tool▁call▁begin｜>{{ c.function.name + c.function.arguments }}",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{_ARGS}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        added_tokens=f"{_DEEPSEEK} <think> </think>",
        prompt_suffix="</think>",
        lists_tools=False,
    ),
    "kimi": Family(
        f"<|tool_calls_section_begin|>{{{{ c.id }}}}{_JSON}",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
        f"<|tool_call_argument_begin|>{_ARGS}<|tool_call_end|><|tool_call_begin|>functions.get:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        special_tokens="<|tool_calls_section_begin|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>",
    ),
    "mistral": Family(
        f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}",
        f"[TOOL_CALLS]get_weather[ARGS]{_ARGS}[TOOL_CALLS]get[ARGS]{{}}",
        special_tokens="[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        reasoning="[THINK]Hm[/THINK]",
    ),
    "mistral-nemo": Family(
        "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
        f"[TOOL_CALLS]{_NAME}{_JSON}",
        f"[TOOL_CALLS]{_JSON_LIST}",
        special_tokens="[TOOL_CALLS]",
    ),
    "granite-preview": Family(
        "{# <|tool_call|> #}", f"<|tool_call|>{_JSON_LIST}", special_tokens="<|tool_call|>"
    ),
    "llama": Family(
        '{# "parameters": dictionary #}'
        f"{{% if loop.index > 1 %}}{{{{ raise_exception('one') }}}}{{% endif %}}{_NAME}{_JSON}",
        f'{{"name": "get_weather", "parameters": {_ARGS}}}',
        special_tokens="<|python_tag|>",
        added_tokens="<|python_start|> <|python_end|>",
    ),
    "gpt-oss": Family(
        f"{{% if loop.first %}}{_NAME}<|channel|><|message|>{_JSON}{{% endif %}}",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_ARGS}",
        special_tokens="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        reasoning="<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
    ),
}


def _refuse_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('not like this') }}}}{{% endif %}}"


def _picky_template(checks="", each_turn="", content="{{ m.content }}", tools="tools | tojson"):
    calls = f"{{% for c in m.tool_calls or [] %}}[TOOL_CALLS]{_NAME}[ARGS]{_JSON}{{% endfor %}}"
    return (
        f"{checks}{{% if tools %}}{{{{ {tools} }}}}{{% endif %}}{{% for m in messages %}}"
        f"{each_turn}({{{{ m.role }}}}){content}{calls}{{% endfor %}}"
    )


_SPOKEN = "messages | rejectattr('tool_calls') | selectattr('role', 'in', ['user', 'assistant'])"
_REFUSE_REPEAT = _refuse_if("(m.role == 'user') != (loop.index is odd)")
_ALTERNATES = f"{{% for m in {_SPOKEN} %}}{_REFUSE_REPEAT}{{% endfor %}}"
_LATER_ANSWER = "messages[loop.index:] | rejectattr('tool_calls') | map(attribute='role') | list"
_PROPERTY = "tools[0].function.parameters.properties.values() | first | default({})"
# Each has one or two of the habits with which published templates refuse or lose a message.
PICKY_TEMPLATES = {
    "no system role": _picky_template(_ALTERNATES, _refuse_if("m.role == 'system'")),
    "one system message": _picky_template(
        _refuse_if("'user' not in messages | map(attribute='role')"),
        _refuse_if("m.role == 'system' and not loop.first"),
    ),
    "drops later system messages": _picky_template(
        content="{% if m.role != 'system' or loop.first %}{{ m.content }}{% endif %}"
    ),
    "moves system messages": _picky_template(
        "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | join }}",
        content="{% if m.role != 'system' %}{{ m.content }}{% endif %}",
    ),
    "drops the system message after a result": _picky_template(
        content="{% if m.role != 'system' or messages[-1].role != 'tool' %}{{ m.content }}{% endif %}"  # noqa: E501
    ),
    "thinks in parts": _picky_template(
        _ALTERNATES,
        _refuse_if("m.role == 'assistant' and not m.content and not m.tool_calls"),
        content="{% if m.content is string %}{{ m.content }}{% else %}"
        "[THINK]{{ m.content[0].thinking }}[/THINK]{{ m.content[1].text }}{% endif %}",
    ),
    "drops a call's text": _picky_template(content="{{ '' if m.tool_calls else m.content }}"),
    "refuses a call's text": _picky_template(_ALTERNATES, _refuse_if("m.tool_calls and m.content")),
    "drops an old call's text": _picky_template(
        each_turn=_refuse_if("m.tool_calls and m.content and m.reasoning_content"),
        content=f"{{% if not m.tool_calls or 'assistant' not in {_LATER_ANSWER} %}}"
        "{{ m.reasoning_content }}{{ m.content | tojson }}{% endif %}",
    ),
    "cuts reasoning from content": _picky_template(
        content="{% if m.role != 'assistant' or m.reasoning_content is string %}{{ m.content }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
    ),
    "adds a default to a text": _picky_template(
        tools=f"tools | tojson + ({_PROPERTY}).default | default('')"
    ),
    "needs a type": _picky_template(tools=f"tools | tojson + ({_PROPERTY} or {{'type': ''}}).type"),
}


def load_template(source):
    """Return a chat template over a tokenizer that has no markers."""
    return ChatTemplate(Tokenizer(build_model("smollm2").folder, source))


@dataclass(frozen=True)
class FamilyModel:
    """What the router and a worker would load from the model folder of one family."""

    folder: Path
    tokenizer: Tokenizer
    template: ChatTemplate
    compiler: GrammarCompiler
    vocab_size: int

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


def _write_chat_template(family):
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}" if family.lists_tools else ""
    calls = ""
    if family.call_template:
        calls = f"{{% for c in m.tool_calls or [] %}}{family.call_template}{{% endfor %}}"
    turn = "({{ m.role }} {{ m.tool_call_id }}){{ m.content }}"
    return (
        f"{tools}{{% for m in messages %}}{turn}{calls}{END}{{% endfor %}}"
        "{% if add_generation_prompt %}(assistant {{ mood }})"
        f"{{{{ {json.dumps(family.prompt_suffix)} }}}}{{% endif %}}"
    )


@functools.cache
def build_model(name):
    family = FAMILIES[name]
    folder = Path(tempfile.mkdtemp(prefix="kvspan-chat-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    merges = [("<", "/"), (">", "Ċ"), ('"', "}"), ("}", "}"), ("Ċ", "Ċ"), ("Ġ", "{")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, *family.special_tokens.split()])
    backend.add_tokens(family.added_tokens.split())
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=_write_chat_template(family)
    ).save_pretrained(folder)
    tokenizer = Tokenizer(folder)
    vocab_size = backend.get_vocab_size()
    return FamilyModel(
        folder=folder,
        tokenizer=tokenizer,
        template=ChatTemplate(tokenizer),
        compiler=GrammarCompiler(folder, vocab_size),
        vocab_size=vocab_size,
    )
