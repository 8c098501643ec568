"""A small tokenizer and chat template in each family's format, and an answer as it writes one."""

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

_A = json.dumps(ARGUMENTS, ensure_ascii=False)
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_EACH = "{% for k, v in c.function.arguments.items() %}"
_LISTED = f'[{{"name": "get_weather", "arguments": {_A}}}, {{"name": "get", "arguments": {{}}}}]'
_HERMES = (
    f'<tool_call>\n{{"name": "get_weather", "arguments": {_A}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
)
_DEEPSEEK = "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> <｜tool▁calls▁end｜>"  # noqa: E501
_GLM = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"


@dataclass(frozen=True)
class Family:
    call: str | None  # how its template writes an earlier call `c`; None if it drops them
    answer: str  # of CALLS, or only of the first
    special: str = ""  # its marks that are special tokens
    plain: str = ""  # and those that are other added tokens
    thought: str = ""  # how it reasons "Hm" before that
    opening: str = ""  # what its prompts end with
    lists_tools: bool = True


FAMILIES = {
    "smollm2": Family(None, _HERMES, lists_tools=False),
    "qwen3": Family(
        f'<tool_call>\n{{"name": "{_NAME}", "arguments": {_JSON} }}\n</tool_call>',
        _HERMES,
        plain="<think> </think> <tool_call> </tool_call>",
        thought="<think>\nHm\n</think>\n\n",
    ),
    "qwen3.5": Family(
        f"<tool_call>\n<function={_NAME}>{_EACH}<parameter={{{{ k }}}}>{{{{ v }}}}{{% endfor %}}",
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n[1, 2]\n</parameter>\n<parameter=unit>\nC\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=get>\n</function>\n</tool_call>",
        plain="<think> </think> <tool_call> </tool_call>",
        thought="Hm\n</think>\n\n",
        opening="<think>\n",
    ),
    "glm-4.5": Family(
        f"{_NAME}{_EACH}<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{{{{ v }}}}{{% endfor %}}",
        f"<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>[1, 2]</arg_value>\n<arg_key>unit</arg_key>\n"
        "<arg_value>C</arg_value>\n</tool_call>\n<tool_call>get\n</tool_call>",
        plain=_GLM,
        thought="\n<think>Hm</think>\n",
    ),
    "glm-5": Family(
        f"{_NAME}{_EACH}<arg_key>{{{{ k }}}}</arg_key><arg_value>{{{{ v }}}}{{% endfor %}}",
        f"<tool_call>get_weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
        "<arg_key>days</arg_key><arg_value>[1, 2]</arg_value><arg_key>unit</arg_key>"
        "<arg_value>C</arg_value></tool_call><tool_call>get</tool_call>",
        special=_GLM,
        thought="Hm</think>",
        opening="<think>",
    ),
    "deepseek-v3": Family(
        "<｜tool▁call▁begin｜>{{ c.function.name + '```json' + c.function.arguments }}",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
        f"```json\n{_A}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        plain=_DEEPSEEK,
        lists_tools=False,
    ),
    "deepseek-v3.1": Family(
        "<｜tool▁call▁begin｜>{{ c.function.name + c.function.arguments }}",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>{_A}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>get<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        plain=f"{_DEEPSEEK} <think> </think>",
        opening="</think>",
        lists_tools=False,
    ),
    "kimi": Family(
        f"<|tool_calls_section_begin|>{{{{ c.id }}}}{_JSON}",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
        f"<|tool_call_argument_begin|>{_A}<|tool_call_end|><|tool_call_begin|>functions.get:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
        special="<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|> <|tool_calls_section_end|>",
    ),
    "mistral": Family(
        f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}",
        f"[TOOL_CALLS]get_weather[ARGS]{_A}[TOOL_CALLS]get[ARGS]{{}}",
        special="[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        thought="[THINK]Hm[/THINK]",
    ),
    "mistral-nemo": Family(
        "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
        f"[TOOL_CALLS]{_NAME}{_JSON}",
        f"[TOOL_CALLS]{_LISTED}",
        special="[TOOL_CALLS]",
    ),
    "granite-preview": Family(
        "{# <|tool_call|> #}", f"<|tool_call|>{_LISTED}", special="<|tool_call|>"
    ),
    "llama": Family(
        '{# "parameters": dictionary #}'
        f"{{% if loop.index > 1 %}}{{{{ raise_exception('one') }}}}{{% endif %}}{_NAME}{_JSON}",
        f'{{"name": "get_weather", "parameters": {_A}}}',
        special="<|python_tag|>",
        plain="<|python_start|> <|python_end|>",
    ),
    "gpt-oss": Family(
        f"{{% if loop.first %}}{_NAME}<|channel|><|message|>{_JSON}{{% endif %}}",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_A}",
        special="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        thought="<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
    ),
}


@dataclass(frozen=True)
class Model:
    folder: Path
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: GrammarCompiler
    size: int

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


def _template(family):
    tools = "{% if tools %}{{ tools | tojson }}{% endif %}" if family.lists_tools else ""
    calls = f"{{% for c in m.tool_calls or [] %}}{family.call}{{% endfor %}}" if family.call else ""
    turn = "({{ m.role }} {{ m.tool_call_id }}){{ m.content }}"
    return (
        f"{tools}{{% for m in messages %}}{turn}{calls}{END}{{% endfor %}}"
        "{% if add_generation_prompt %}(assistant {{ mood }})"
        f"{{{{ {json.dumps(family.opening)} }}}}{{% endif %}}"
    )


@functools.cache
def model(name):
    family, folder = FAMILIES[name], Path(tempfile.mkdtemp(prefix="kvspan-chat-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    merges = [("<", "/"), (">", "Ċ"), ('"', "}"), ("}", "}"), ("Ċ", "Ċ"), ("Ġ", "{")]
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, *family.special.split()])
    backend.add_tokens(family.plain.split())
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=_template(family)
    ).save_pretrained(folder)
    tokenizer, size = Tokenizer(folder), backend.get_vocab_size()
    return Model(folder, tokenizer, ChatTemplate(tokenizer), GrammarCompiler(folder, size), size)
