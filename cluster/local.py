"""`kvspan.Engine`: a worker and the router's handling of text, both in the caller's process.

It lies above both in the order of imports, and needs no Ray or NIXL.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, overload

from msgspec import structs

from ..core.errors import RequestError
from ..core.messages import Token
from ..core.prompt import Prompt
from ..core.settings import parse_settings
from ..core.tokenizer_files import read_chat_template
from ..decode.dense import DenseSource
from ..engine.imports.importer import KVSource
from ..models.loading.vision import NoVision
from ..router.http.options import new_id
from ..router.intake.defaults import ServedModel
from ..router.intake.processor import GenerationRequest, InputProcessor, ProcessedRequest
from ..router.text.conversation import ResponseSyntax
from ..router.text.detokenizer import IncrementalDetokenizer
from ..router.text.tool_parser import ResponseParser
from ..transfer.dense.forms import CacheForm
from ..worker.local import LocalWorker
from .local_requests import needs_tokenizer, process_without_tokenizer, read_chat, read_completion

_Prompt = str | Sequence[int]
_Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Answer:
    """What an `Engine` generated for one prompt."""

    token_ids: list[int]
    logprobs: list[float]
    imported_bytes: dict[str, int]  # by cache group; empty if nothing was imported
    text: str | None = None  # a chat's content; None if the request needed no tokenizer
    finish_reason: str = ""  # "stop", "length" or "tool_calls"
    message: dict[str, Any] | None = None  # a chat's answer, ready to append to its messages
    prompt_token_ids: list[int] = field(default_factory=list)
    # The likeliest (token, logprob) pairs at each position, if they were asked for.
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    prompt_logprobs: list[float] | None = None  # of every token but the first, if asked for


class Engine:
    """An in-process engine for texts, chats and token ids.

    The prompts of one call, and calls from several threads, are batched together.
    """

    def __init__(
        self,
        model: str,
        *,
        dtype: str = "auto",
        max_model_len: int | None = None,
        block_size: int = 16,
        cache_size: int | str = "auto",
        chat_template: str | Path | None = None,
    ) -> None:
        settings = parse_settings(
            {
                "model": str(model),
                "dtype": dtype,
                "max_model_len": max_model_len,
                "chat_template": chat_template and str(chat_template),
                "prefill": {"replicas": 0},
                "images": {"max_count": 0},
                "decode": {"block_size": block_size, "cache_size": cache_size},
            }
        )
        template = read_chat_template(settings.chat_template)
        self._local = LocalWorker(settings)
        self._worker = self._local.worker
        source = self._worker.config.source
        self._model = ServedModel(
            name=source.name,
            folder=source.folder,
            files=source.small_files,
            vision=NoVision("an Engine takes only text; use kvspan serve"),
            vocab_size=source.spec.vocab_size,
            max_model_len=self._worker.config.max_model_len,
            chat_template=template,
        )

    @overload
    def generate(self, prompt: _Prompt, *, n: None = None, **options: Any) -> Answer: ...  # pyright: ignore[reportOverlappingOverload]

    @overload
    def generate(self, prompt: _Prompt | Sequence[_Prompt], **options: Any) -> list[Answer]: ...

    def generate(self, prompt: Any, **options: Any) -> Answer | list[Answer]:
        """Continue a text, a list of token ids, or each in a list of either.

        The options are those of /v1/completions, but the default is greedy. The result is a list
        for a list of prompts or if `n` is given, with each prompt's answers together.
        """
        items = [] if isinstance(prompt, str) else list(prompt)
        is_batch = bool(items) and isinstance(items[0], Sequence)
        prompts = items if is_batch else [items or prompt]
        answers = self._run([read_completion(item, options, self._model) for item in prompts])
        return answers if is_batch or options.get("n") is not None else answers[0]

    @overload
    def chat(self, messages: _Chat, *, n: None = None, **options: Any) -> Answer: ...  # pyright: ignore[reportOverlappingOverload]

    @overload
    def chat(self, messages: _Chat | Sequence[_Chat], **options: Any) -> list[Answer]: ...

    def chat(self, messages: Any, **options: Any) -> Answer | list[Answer]:
        """Answer a list of messages in OpenAI's form, or each in a list of such lists.

        The options are those of /v1/chat/completions, and the result is as for `generate`.
        """
        is_batch = bool(messages) and isinstance(messages[0], list | tuple)
        chats = messages if is_batch else [messages]
        answers = self._run([read_chat(chat, options, self._model) for chat in chats])
        return answers if is_batch or options.get("n") is not None else answers[0]

    def close(self) -> None:
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _processor(self) -> InputProcessor:
        """Loaded on first use, so that token ids work with a model that has no tokenizer."""
        return InputProcessor(self._model)

    def _run(
        self, requests: list[GenerationRequest], kv_source: KVSource | None = None
    ) -> list[Answer]:
        """Check every request, so that a bad one wastes no work, and then answer them together."""
        prepared: list[tuple[ProcessedRequest, InputProcessor | None]] = []
        for request in requests:
            if needs_tokenizer(request):
                processor = self._processor
                prepared.append((self._local.loop.run(processor.process(request)), processor))
            else:
                prepared.append((process_without_tokenizer(request, self._model.vocab_size), None))

        async def answer_all() -> list[Answer]:
            tasks = [
                asyncio.create_task(self._answer(request, choice, processor, kv_source))
                for request, processor in prepared
                for choice in range(request.n)
            ]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

        return self._local.loop.run(answer_all())

    async def _answer(
        self,
        request: ProcessedRequest,
        choice: int,
        processor: InputProcessor | None,
        kv_source: KVSource | None,
    ) -> Answer:
        (prompt,) = request.prompts
        sampling = structs.replace(prompt.sampling, choice=choice)
        detokenizer = processor and IncrementalDetokenizer(
            processor.tokenizer,
            stop=request.stop,
            starts_text=prompt.starts_text,
            shown_special_ids=prompt.shown_special_ids,
            syntax=prompt.syntax,
        )
        tokens: list[Token] = []
        pieces: list[str] = []
        stream = self._local.generate(
            Prompt(prompt.token_ids, request.cache_salt), sampling, kv_source
        )
        async with contextlib.aclosing(stream):
            async for token in stream:
                tokens.append(token)
                if detokenizer and token.finish != "stop":
                    pieces.append(detokenizer.add(token.token, len(tokens) > sampling.min_tokens))
                    if detokenizer.stopped:
                        break
        answer = _collect(tokens, prompt.token_ids)
        if detokenizer is None:
            return answer
        finish_reason = "stop" if detokenizer.stopped else answer.finish_reason
        text = "".join(pieces) + detokenizer.flush()
        answer = replace(answer, text=text, finish_reason=finish_reason)
        if prompt.syntax is None:
            return answer
        return _parse_message(answer, prompt.syntax, was_cut=tokens[-1].finish != "stop")


def import_dense(engine: Engine, prompt: Sequence[int], kv: CacheForm, **options: Any) -> Answer:
    """Continue a prompt from a KV cache that another program computed.

    `kv` is the cache of the prompt's first tokens: a tensor [layers, 2, KV heads, tokens, head
    size], a list with an entry for each layer, or a transformers Cache. docs/importing.md describes
    each. The engine computes any tokens that `kv` lacks, and always the prompt's last token.
    `options` are those of `Engine.generate`.

    A cache that cannot be this model's raises SpanError before any page changes. Nothing checks
    that it was computed from these tokens with these weights.
    """
    kv_source = DenseSource.of(engine._worker, kv, len(prompt))
    request = read_completion(prompt, options, engine._model)
    if request.options.n > 1 or request.options.prompt_logprobs:
        option = "n" if request.options.n > 1 else "prompt_logprobs"
        raise RequestError(option, "cannot be used with an imported cache")
    return engine._run([request], kv_source)[0]


def _collect(tokens: list[Token], prompt_token_ids: list[int]) -> Answer:
    first = tokens[0]
    return Answer(
        token_ids=[token.token for token in tokens],
        logprobs=[token.logprob or 0.0 for token in tokens],
        imported_bytes=dict(first.trace.group_bytes) if first.trace else {},
        finish_reason=tokens[-1].finish or "stop",
        prompt_token_ids=prompt_token_ids,
        top_logprobs=[token.top for token in tokens if token.top],
        prompt_logprobs=None if first.prompt is None else [item.logprob for item in first.prompt],
    )


def _parse_message(answer: Answer, syntax: ResponseSyntax, was_cut: bool) -> Answer:
    """Divide a chat's answer into reasoning, content and tool calls."""
    parser = ResponseParser(syntax)
    parsed = parser.feed(answer.text or "", is_last=True, was_cut=was_cut)
    message: dict[str, Any] = {"role": "assistant", "content": parsed.content}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    for call in parsed.calls:
        function = {"name": call.name, "arguments": call.arguments}
        entry = {"id": new_id("call_"), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(entry)
    has_called = answer.finish_reason == "stop" and parser.has_complete_calls
    finish_reason = "tool_calls" if has_called else answer.finish_reason
    return replace(answer, text=parsed.content, message=message, finish_reason=finish_reason)
