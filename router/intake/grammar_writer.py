"""Writing the llguidance grammar of a whole answer: reasoning, then tool calls or content."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping

from ...core.errors import RequestError
from ...core.options import StructuredOutput
from ..text.conversation import ResponseSyntax, Tool
from ..text.tool_formats import HARMONY, HARMONY_FINAL_HEADER, ArgumentTags, fill_slots
from .grammar_builder import ANY_TEXT, GrammarBuilder, one_of
from .structural_tag import write_structural_tag

_OPTIONAL_NEWLINES = r"/\n{1,2}/?"


def write_grammar(
    structured_output: StructuredOutput | None,
    syntax: ResponseSyntax | None,
    added_tokens: Mapping[str, int],
    stop_ids: Collection[int] = (),
) -> str:
    """Return an answer's grammar, as llguidance's JSON. Only llguidance can tell if it is valid.

    `syntax` is None for a plain prompt. A structured output of the kind "grammar" must already
    have been converted to Lark.
    """
    writer = _GrammarWriter(added_tokens, structured_output.field if structured_output else "tools")
    content = None
    if structured_output:
        try:
            content = writer.structured_output(structured_output, stop_ids)
        except RequestError:
            raise
        except (ValueError, RecursionError) as error:
            raise RequestError(writer.field, f"cannot be read: {str(error)[:300]}") from None
    if syntax is None:
        assert content
        return writer.finish(content)
    if structured_output and structured_output.kind == "structural_tag":
        return writer.finish(f"{writer.before_structural_tag(structured_output, syntax)} {content}")
    reasoning = writer.reasoning(syntax)
    try:
        body = writer.add_rule(writer.calls_or_content(syntax, content))
    except RequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise RequestError("tools", str(error)[:300]) from None
    return writer.finish(f"{reasoning} {body}")


class _GrammarWriter(GrammarBuilder):
    """Builds the grammar of one answer."""

    def structured_output(self, output: StructuredOutput, stop_ids: Collection[int]) -> str:
        match output.kind:
            case "json_schema":
                return self.json_schema(json.loads(output.text), output.lenient)
            case "regex":
                return self.regex(output.text)
            case "choice":
                choices = json.loads(output.text)
                if not isinstance(choices, list) or set(map(type, choices)) != {str}:
                    raise ValueError("the choices must be a list of strings, and not empty")
                lark = f"start: CHOICE\nCHOICE: {one_of(choices)}"
                return self.add_subgrammar({"lark_grammar": lark})
            case "grammar":
                return self.add_subgrammar({"lark_grammar": output.text})
            case "structural_tag":
                return write_structural_tag(self, output.text, stop_ids)

    def before_structural_tag(self, output: StructuredOutput, syntax: ResponseSyntax) -> str:
        """Match a chat's reasoning, unless the structural tag describes that itself."""
        if syntax.constrains_calls:
            problem = "a structural tag cannot be combined with a forced call or a strict tool"
            raise RequestError(output.field, problem)
        reasoning = syntax.reasoning_format
        if syntax.tool_format is HARMONY or reasoning is None:
            return ""
        has_marker = reasoning.close in json.dumps(json.loads(output.text), ensure_ascii=False)
        return "" if has_marker else self.reasoning(syntax)

    def reasoning(self, syntax: ResponseSyntax) -> str:
        """Match the reasoning, which is optional unless the prompt has opened it."""
        reasoning = syntax.reasoning_format
        if reasoning is None:
            return ""
        separator = self.literal(reasoning.separator) or _OPTIONAL_NEWLINES
        rest = f"{self.text_through(reasoning.close)} {separator}"
        if syntax.opened_by_prompt:
            return rest
        lead = "" if reasoning.separator else _OPTIONAL_NEWLINES
        return f"({lead} {self.literal(reasoning.open)} {rest})?"

    def calls_or_content(self, syntax: ResponseSyntax, content: str | None) -> str:
        """Match what follows the reasoning. `content` matches the structured output, if any."""
        is_harmony = syntax.tool_format is HARMONY
        header = ""
        if is_harmony and not syntax.opened_by_prompt:
            header = self.literal(HARMONY_FINAL_HEADER)
        if not syntax.tools:
            return f"{header} {content}"
        trigger = "" if is_harmony else (syntax.tool_format.trigger or "")
        after_trigger = self._calls_after_trigger(syntax, trigger)
        only_calls = f"{self.literal(trigger)} {after_trigger}"
        if syntax.must_call:
            return only_calls
        if content or is_harmony:
            return f"{only_calls} | {header} {content or ANY_TEXT}"
        if trigger:
            return f"{self.text_without(trigger)} | {self.text_through(trigger)} {after_trigger}"
        # No marker announces these calls, so any other answer must not begin as a call does.
        return rf"{only_calls} | /\s*[^\s{{\[<](?s:.*)/"

    def _calls_after_trigger(self, syntax: ResponseSyntax, trigger: str) -> str:
        tool_format = syntax.tool_format
        tail = self.literal(fill_slots(tool_format.tail))
        arguments_by_tool = {
            name: self._arguments(tool, tool_format.tags) for name, tool in syntax.tools.items()
        }

        def one_call(head: str) -> str:
            alternatives = [
                f"{self._head(fill_slots(head, name))} {arguments}"
                for name, arguments in arguments_by_tool.items()
            ]
            return f"{self.add_rule(' | '.join(alternatives))} {tail}"

        first_call = one_call((tool_format.start + tool_format.head).removeprefix(trigger))
        later_calls = ""
        if syntax.parallel_tool_calls and tool_format.allows_parallel:
            later_calls = f"({one_call(tool_format.between + tool_format.head)})*"
        return self.add_rule(f"{first_call} {later_calls} {self.literal(tool_format.end)}")

    def _head(self, head: str) -> str:
        """Match a call's head, in which only the slot of the call's number is still open."""
        return " /[0-9]{1,4}/ ".join(map(self.literal, head.split("$index")))

    def _arguments(self, tool: Tool, tags: ArgumentTags | None) -> str:
        if tags:
            return self.tagged_arguments(tool, tags)
        return self.json_schema(tool.parameters | {"type": "object"}, lenient=not tool.strict)
