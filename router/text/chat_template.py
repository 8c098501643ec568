"""Rendering a conversation as a prompt, with the model's chat template.

The conversation is first fitted to what the template accepts. The prompt is then checked, so that
a template which drops a message in a way that no probe showed causes a refusal, and no silent loss.
"""

from __future__ import annotations

import contextlib
import re
from dataclasses import replace

from ...core.errors import RequestError
from .call_limit import TooManyCalls, limit_calls
from .conversation import ChatMessage, Conversation, ResponseSyntax, Tool, describe_tool
from .fitting import fit_messages, simplify_schema
from .template_traits import TemplateTraits, TurnOrder, probe_template
from .tokenizer import Tokenizer
from .tool_formats import (
    HARMONY,
    HARMONY_REASONING,
    HERMES,
    MARKER,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)

# A client's role, and the role that the template sees for it.
_ROLES = {
    "system": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "developer": "system",
}
# The start of a text, up to the first character that a template would escape by writing JSON.
_EXCERPT = re.compile(r'[^\s"\\\x00-\x1f][^"\\\x00-\x1f]{0,63}')


class ChatTemplate:
    """A model's chat template, whose traits are found by rendering probe messages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._traits = probe_template(tokenizer)
        template_text = tokenizer.template_source + self._traits.sample_prompt
        self.tool_format = _detect_tool_format(template_text)
        self._reasoning_format = self._detect_reasoning_format(template_text)

    def render(self, conversation: Conversation) -> str:
        """Return the prompt, including special tokens such as BOS. Raises RequestError."""
        try:
            return self._render_in_any_form(conversation)
        except TooManyCalls:
            problem = "are too many for this model's chat template; shorten the conversation"
            raise RequestError("messages", problem) from None

    def response_syntax(
        self, conversation: Conversation, prompt: str, has_structured_output: bool
    ) -> ResponseSyntax:
        """Return the syntax of the answer that follows `prompt`, the rendered conversation."""
        reasoning = self._reasoning_format
        opened_by_prompt = conversation.ending == "open turn"
        if reasoning and opened_by_prompt:
            open_turn = conversation.messages[-1]["content"]
            if open_turn.rfind(reasoning.open) <= open_turn.rfind(reasoning.close):
                reasoning = None
        elif reasoning and reasoning is not HARMONY_REASONING:
            prompt_end = prompt[-100:].rstrip()
            opened_by_prompt = prompt_end.endswith(reasoning.open)
            if prompt_end.endswith(reasoning.close):
                reasoning = None
        callable_tools = conversation.forced_tools or conversation.tools
        return ResponseSyntax(
            tool_format=self.tool_format,
            reasoning_format=reasoning,
            opened_by_prompt=opened_by_prompt,
            tools={tool.name: tool for tool in callable_tools},
            must_call=bool(conversation.forced_tools),
            parallel_tool_calls=conversation.parallel_tool_calls,
            has_structured_output=has_structured_output,
        )

    def marker_ids(self, syntax: ResponseSyntax) -> frozenset[int]:
        """Return the ids of the markers that the parser needs to see in an answer's text."""
        texts = []
        if syntax.reasoning_format:
            texts += [syntax.reasoning_format.open, syntax.reasoning_format.close]
        if syntax.tools:
            texts.append(syntax.tool_format.write([("f", {"key": 0})]))
            texts.append(syntax.tool_format.extra_pattern.replace("\\", ""))
        added = self._tokenizer.added_tokens
        markers = MARKER.findall(" ".join(texts))
        return frozenset(added[marker] for marker in markers if marker in added)

    def _detect_reasoning_format(self, template_text: str) -> ReasoningFormat | None:
        if self.tool_format is HARMONY:
            return HARMONY_REASONING
        for reasoning in REASONING_FORMATS:
            if reasoning.close in template_text or reasoning.close in self._tokenizer.added_tokens:
                return reasoning
        return None

    def _render_in_any_form(self, conversation: Conversation) -> str:
        """Render a conversation, in ever plainer forms if the template refuses it."""
        messages = list(map(self._keep_quoted_marker, _normalize_roles(conversation.messages)))
        conversation = replace(conversation, messages=messages)
        traits = self._traits
        try:
            return self._render_whole(conversation, traits)
        except RequestError as error:
            problem = error
        tools = conversation.tools
        if tools and traits.renders_tools and not self._can_render(tools):
            with contextlib.suppress(RecursionError):
                tools = tuple(replace(t, parameters=simplify_schema(t.parameters)) for t in tools)
            if self._can_render(tools):
                conversation = replace(conversation, tools=tools)
            else:
                traits = replace(traits, renders_tools=False)
            try:
                return self._render_whole(conversation, traits)
            except RequestError as error:
                problem = error
        try:  # nearly every template takes turns that alternate
            return self._render_whole(conversation, replace(traits, order=TurnOrder()))
        except RequestError:
            raise problem from None

    def _render_whole(self, conversation: Conversation, traits: TemplateTraits) -> str:
        """Render a conversation, and raise RequestError if the prompt lacks one of its messages."""
        prompt = self._render_fitted(conversation, traits)
        excerpts = list(map(self._excerpt, conversation.messages))
        if _find_lost(conversation.messages, excerpts, prompt) is None:
            return prompt
        # The template may only have edited a text, such as by taking a switch out of it. It cannot
        # have a reason to edit a label.
        labels = [f"label {index} end" if text else "" for index, text in enumerate(excerpts)]
        labelled = [
            message | {"content": label or message["content"]}
            for message, label in zip(conversation.messages, labels, strict=True)
        ]
        labelled_prompt = self._render_fitted(replace(conversation, messages=labelled), traits)
        lost = _find_lost(labelled, labels, labelled_prompt)
        if lost is not None:
            problem = "this model's chat template would leave it out of the prompt"
            raise RequestError(f"messages[{lost}]", problem)
        return prompt

    def _render_fitted(self, conversation: Conversation, traits: TemplateTraits) -> str:
        tools = [describe_tool(tool) for tool in conversation.tools]
        messages = fit_messages(
            conversation.messages,
            traits=traits,
            tool_format=self.tool_format,
            unrendered_tools=[] if traits.renders_tools else tools,
            has_open_turn=conversation.ending == "open turn",
        )
        if conversation.images:
            messages = list(map(conversation.images.as_parts, messages))
        with limit_calls(len(messages)):
            return self._tokenizer.render_chat(
                messages,
                tools=tools if traits.renders_tools else [],
                ending=conversation.ending,
                template_kwargs=conversation.template_kwargs,
            )

    def _can_render(self, tools: tuple[Tool, ...]) -> bool:
        try:
            self._render_fitted(
                Conversation([{"role": "user", "content": "?"}], tools), self._traits
            )
        except RequestError:
            return False
        return True

    def _keep_quoted_marker(self, message: ChatMessage) -> ChatMessage:
        """Keep a template from taking an answer's start for reasoning, at a marker that it quotes.

        Templates look for reasoning in the content only if the message has none of its own.
        """
        reasoning = self._reasoning_format
        content = message["content"]
        if message["role"] != "assistant" or not reasoning or reasoning.close not in content:
            return message
        if not content.lstrip().startswith(reasoning.open):
            return {"reasoning_content": ""} | message
        thought, _, answer = content.partition(reasoning.close)
        if reasoning.close not in answer or message.get("reasoning_content"):
            return message
        thought = thought.replace(reasoning.open, "", 1).strip()
        return message | {"reasoning_content": thought, "content": answer.lstrip("\n")}

    def _excerpt(self, message: ChatMessage) -> str:
        """Return a piece of a message that the prompt must have. Old reasoning may be dropped."""
        text = message["content"]
        if message["role"] == "assistant" and self._reasoning_format:
            text = text.rpartition(self._reasoning_format.close)[2]
        match = _EXCERPT.search(text)
        return match[0].rstrip() if match else ""


def _find_lost(messages: list[ChatMessage], excerpts: list[str], prompt: str) -> int | None:
    """Return the index of the first message whose excerpt is not in its place in the prompt.

    The leading system messages may be anywhere: Mistral's older models expect them near the end.
    """
    position = 0
    is_leading = True
    for index, (message, excerpt) in enumerate(zip(messages, excerpts, strict=True)):
        is_leading = is_leading and message["role"] == "system"
        found = prompt.find(excerpt, position)
        if found < 0:
            return index
        position = found + len(excerpt)
        if is_leading and index + 1 < len(messages) and messages[index + 1]["role"] != "system":
            position = 0
    return None


def _detect_tool_format(template_text: str) -> ToolCallFormat:
    for tool_format in TOOL_FORMATS.values():
        if all(marker in template_text for marker in tool_format.template_markers):
            return tool_format
    return HERMES


def _normalize_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    if not messages:
        raise RequestError("messages", "must not be empty")
    for index, message in enumerate(messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
    return [message | {"role": _ROLES[message["role"]]} for message in messages]
