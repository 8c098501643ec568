"""From what a client asked for, over either API, to a job that workers can trust."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from ...core.errors import RequestError
from ...core.messages import SamplingParams
from ...core.options import RequestOptions, check_options, check_text, check_token_ids
from ..text.chat_template import ChatTemplate
from ..text.conversation import Conversation, ResponseSyntax
from ..text.tokenizer import Tokenizer
from .defaults import ServedModel, read_generation_defaults
from .grammar_check import GrammarCheck
from .grammar_writer import write_grammar

MAX_REQUEST_BYTES = 32 << 20
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 1 << 24  # over all choices, since a worker gets a copy of the prompt for each
MAX_GRAMMAR_BYTES = 1 << 25  # likewise
MAX_PROMPT_SCORES = 1 << 22  # logprobs of prompts, alternatives included, over all choices
MAX_TOKENIZED_LENGTH = 1 << 22  # characters of a text that is only to be tokenised

_INLINE_BYTES = 2048
_Value = TypeVar("_Value")


InputPrompt = str | list[int] | Conversation


@dataclass(frozen=True)
class GenerationRequest:
    """Well typed, and otherwise unchecked."""

    id: str
    prompts: list[InputPrompt]
    options: RequestOptions
    num_bytes: int  # bytes on the wire
    default_max_tokens: int | None = None  # None: the rest of the context
    add_special_tokens: bool | None = None  # None: to a text, but not to a chat, which has its own


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: list[int]
    sampling: SamplingParams
    starts_text: bool  # whether the answer begins a text, rather than continuing the prompt's
    shown_special_ids: frozenset[int] = (
        frozenset()
    )  # special tokens that the answer's text spells out
    syntax: ResponseSyntax | None = None  # of a chat's answer


@dataclass(frozen=True)
class ProcessedRequest:
    """Each question gets n answers."""

    id: str
    prompts: list[TokenizedPrompt]
    n: int
    stop: tuple[str, ...]
    cache_salt: str = ""  # only requests with equal salts share cached prefixes


class InputProcessor:
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.tokenizer = Tokenizer(model.folder)
        self._defaults = read_generation_defaults(model, self.tokenizer.eos_token_id)
        self._template = ChatTemplate(self.tokenizer)
        self._grammars = GrammarCheck(self.tokenizer.as_json, model.vocab_size)

    async def process(self, request: GenerationRequest) -> ProcessedRequest:
        """Raises RequestError, or rarely Unavailable."""
        check_options(request.options, self.model.vocab_size)
        shape = request.options.structured_output
        if shape and shape.kind == "grammar":
            shape = structs.replace(
                shape, text=await self._grammars.to_lark(shape.field, shape.text)
            )
            request = replace(request, options=structs.replace(request.options, shape=shape))
        job = await in_thread_if_long(request.num_bytes, lambda: self._admit(request))
        field, stop_ids = shape.field if shape else "tools", self._stop_ids(request.options)
        for grammar in filter(None, {question.sampling.grammar for question in job.prompts}):
            await self._grammars.check(field, grammar, stop_ids)
        return job

    def tokenize(self, prompt: str | Conversation, add_special_tokens: bool | None) -> list[int]:
        """As `admit` would, but whether or not the model has room for it. Raises RequestError."""
        field, text = self._text(prompt)
        if len(text) > MAX_TOKENIZED_LENGTH:
            raise RequestError(field, f"must have at most {MAX_TOKENIZED_LENGTH} characters")
        return self.tokenizer.encode(text, _given(add_special_tokens, isinstance(prompt, str)))

    def _admit(self, request: GenerationRequest) -> ProcessedRequest:
        options = request.options
        if len(request.prompts) * options.n > MAX_CHOICES:
            raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        stop_ids = self._stop_ids(options)
        scores = (options.logprobs or 0) + 1 if options.prompt_logprobs else 0  # for each token
        questions: list[TokenizedPrompt] = []
        grammars: dict[int, str | None] = {}  # plain prompts share theirs
        tokens = 0
        for prompt in request.prompts:
            ids, form = self._encode(prompt, request)
            tokens += len(ids) * options.n
            if tokens > MAX_PROMPT_TOKENS:
                raise RequestError("n", f"times the prompts' tokens is over {MAX_PROMPT_TOKENS}")
            if tokens * scores > MAX_PROMPT_SCORES:
                raise RequestError("logprobs", f"the prompts would have over {MAX_PROMPT_SCORES}")
            if id(form) not in grammars:
                grammars[id(form)] = self._grammar(options, form, stop_ids)
            max_tokens = self._max_tokens(request, len(ids))
            sampling = self._sampling(options, max_tokens, stop_ids, grammars[id(form)])
            if isinstance(prompt, Conversation):
                opening = prompt.ending != "open turn"
            else:
                opening = not any(map(self.tokenizer.text_bytes, ids))
            questions.append(
                TokenizedPrompt(ids, sampling, opening, self._shown(options, form), form)
            )
        if sum(len(q.sampling.grammar or "") for q in questions) * options.n > MAX_GRAMMAR_BYTES:
            raise RequestError("n", f"times the grammar's size is over {MAX_GRAMMAR_BYTES} bytes")
        return ProcessedRequest(request.id, questions, options.n, options.stop, options.cache_salt)

    def _text(self, prompt: str | Conversation) -> tuple[str, str]:
        """The field to blame, and the text to tokenise."""
        field = "prompt"
        if isinstance(prompt, Conversation):
            if len(prompt.messages) > self.model.max_model_len:  # not worth rendering
                raise RequestError("messages", "are more than max_model_len has tokens")
            field, prompt = "messages", self._template.render(prompt)
        check_text(field, prompt)
        return field, prompt

    def _encode(
        self, prompt: InputPrompt, request: GenerationRequest
    ) -> tuple[list[int], ResponseSyntax | None]:
        field, form, limit = "prompt", None, self.model.max_model_len
        too_long = f"leaves no room for an answer: max_model_len is {limit} tokens"
        if not isinstance(prompt, list):
            field, text = self._text(prompt)
            if len(text) > limit * self.tokenizer.max_token_chars:  # not worth tokenising
                raise RequestError(field, f"a text of {len(text)} characters {too_long}")
            if isinstance(prompt, Conversation):
                form = self._template.form(
                    prompt, text, request.options.structured_output is not None
                )
            special = _given(request.add_special_tokens, form is None)
            prompt = self.tokenizer.encode(text, special) if text else []
        if not prompt:
            raise RequestError(field, "must not be empty")
        if len(prompt) >= limit:
            raise RequestError(field, f"a prompt of {len(prompt)} tokens {too_long}")
        check_token_ids(field, prompt, self.model.vocab_size)
        return prompt, form

    def _grammar(
        self, options: RequestOptions, form: ResponseSyntax | None, stop: tuple[int, ...]
    ) -> str | None:
        if not (options.structured_output or (form and form.enforced)):
            return None
        cause = "a constrained answer, which must stop when it is complete"
        if options.min_tokens:
            raise RequestError("min_tokens", f"cannot be used with {cause}")
        if options.ignore_eos and not stop:
            raise RequestError("ignore_eos", f"leaves no stop token for {cause}")
        return write_grammar(options.structured_output, form, self.tokenizer.added_tokens)

    def _shown(self, options: RequestOptions, form: ResponseSyntax | None) -> frozenset[int]:
        if not options.skip_special_tokens:
            return self.tokenizer.special_ids
        return self._template.marks(form) if form else frozenset()

    def _max_tokens(self, request: GenerationRequest, prompt_tokens: int) -> int:
        least, most = request.options.min_tokens, request.options.max_tokens
        room = self.model.max_model_len - prompt_tokens
        if most is None:
            most = min(max(request.default_max_tokens or room, least), room)
        if most > room:
            raise RequestError(
                "max_tokens",
                f"{most} is too many: the prompt has {prompt_tokens} tokens "
                f"and max_model_len is {self.model.max_model_len}, which leaves {room}",
            )
        if least > most:
            raise RequestError("min_tokens", f"{least} is more than the answer's limit of {most}")
        return most

    def _stop_ids(self, options: RequestOptions) -> tuple[int, ...]:
        eos = () if options.ignore_eos else self._defaults.eos_token_ids
        ids = {*options.stop_token_ids, *eos}
        if options.min_tokens and len(ids) == self.model.vocab_size:
            raise RequestError("stop_token_ids", "leave no token to draw before min_tokens")
        return tuple(sorted(ids))

    def _sampling(
        self,
        options: RequestOptions,
        max_tokens: int,
        stop_ids: tuple[int, ...],
        grammar: str | None,
    ) -> SamplingParams:
        defaults = self._defaults
        top_k = _given(options.top_k, defaults.top_k)
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            temperature=_given(options.temperature, defaults.temperature),
            top_p=_given(options.top_p, defaults.top_p),
            top_k=top_k if 0 < top_k < self.model.vocab_size else 0,
            seed=_given(options.seed, secrets.randbits(63)),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=_given(options.repetition_penalty, defaults.repetition_penalty),
            stop_token_ids=stop_ids,
            logprobs=(options.logprobs or 0) if options.prompt_logprobs else options.logprobs,
            min_p=_given(options.min_p, defaults.min_p),
            logit_bias=options.logit_bias,
            grammar=grammar,
            prompt_logprobs=options.prompt_logprobs,
        )


async def in_thread_if_long(size: int, work: Callable[[], _Value]) -> _Value:
    """Work on a request of `size` bytes without holding up the streams of others."""
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)


def _given(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value
