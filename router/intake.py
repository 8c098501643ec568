"""From what a client asked for, over either API, to a job that workers can trust."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ..core.errors import RequestError
from ..core.messages import Sampling
from .model import ServedModel, read_defaults
from .options import Options, check_ids, check_options, check_text
from .tokenizer import Tokenizer

MAX_REQUEST_BYTES = 32 << 20
MAX_CHOICES = 1024  # prompts times n
MAX_PROMPT_TOKENS = 1 << 24  # over all choices, since a worker gets a copy of the prompt for each

_INLINE_BYTES = 2048
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]  # each has a role, a content and maybe a name


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    """Well typed, and otherwise unchecked."""

    id: str
    prompts: list[Prompt]
    options: Options
    size: int  # bytes on the wire
    default_max_tokens: int | None = None  # None: the rest of the context


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    sampling: Sampling
    opening: bool  # whether the answer begins a text, rather than continuing the prompt's
    shown: frozenset[int] = frozenset()  # special tokens that the answer's text spells out


@dataclass(frozen=True)
class Job:
    """Each question gets n answers."""

    id: str
    questions: list[Question]
    n: int
    stop: tuple[str, ...]
    salt: str = ""  # only requests with equal salts share cached prefixes


class Intake:
    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.tokenizer = Tokenizer(model.folder)
        self._defaults = read_defaults(model, self.tokenizer.eos_token_id)

    async def admit(self, request: Request) -> Job:
        """Raises RequestError."""
        return await in_thread_if_long(request.size, lambda: self._admit(request))

    def _admit(self, request: Request) -> Job:
        options = request.options
        check_options(options, self.model.vocab_size)
        if len(request.prompts) * options.n > MAX_CHOICES:
            raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        stop_ids = self._stop_ids(options)
        questions, tokens = [], 0
        for prompt in request.prompts:
            ids = self._encode(prompt)
            tokens += len(ids) * options.n
            if tokens > MAX_PROMPT_TOKENS:
                raise RequestError("n", f"times the prompts' tokens is over {MAX_PROMPT_TOKENS}")
            sampling = self._sampling(options, self._max_tokens(request, len(ids)), stop_ids)
            opening = isinstance(prompt, Chat) or not any(map(self.tokenizer.text_bytes, ids))
            questions.append(Question(ids, sampling, opening))
        return Job(request.id, questions, options.n, options.stop, options.cache_salt)

    def _encode(self, prompt: Prompt) -> list[int]:
        is_chat = isinstance(prompt, Chat)
        field, limit = "messages" if is_chat else "prompt", self.model.max_model_len
        too_long = f"leaves no room for an answer: max_model_len is {limit} tokens"
        if isinstance(prompt, Chat):
            prompt = self.tokenizer.render_chat(_checked_messages(prompt))
        if isinstance(prompt, str):
            check_text(field, prompt)
            if len(prompt) > limit * self.tokenizer.longest_token:  # not worth tokenising
                raise RequestError(field, f"a text of {len(prompt)} characters {too_long}")
            # A chat template writes its own BOS.
            prompt = self.tokenizer.encode(prompt, add_special_tokens=not is_chat) if prompt else []
        if not prompt:
            raise RequestError(field, "must not be empty")
        if len(prompt) >= limit:
            raise RequestError(field, f"a prompt of {len(prompt)} tokens {too_long}")
        check_ids(field, prompt, self.model.vocab_size)
        return prompt

    def _max_tokens(self, request: Request, prompt_tokens: int) -> int:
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

    def _stop_ids(self, options: Options) -> tuple[int, ...]:
        eos = () if options.ignore_eos else self._defaults.eos_token_ids
        ids = {*options.stop_token_ids, *eos}
        if options.min_tokens and len(ids) == self.model.vocab_size:
            raise RequestError("stop_token_ids", "leave no token to draw before min_tokens")
        return tuple(sorted(ids))

    def _sampling(self, options: Options, max_tokens: int, stop_ids: tuple[int, ...]) -> Sampling:
        defaults = self._defaults
        top_k = _given(options.top_k, defaults.top_k)
        return Sampling(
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
            prompt_logprobs=options.prompt_logprobs,
        )


async def in_thread_if_long(size: int, work: Callable[[], _Value]) -> _Value:
    """Work on a request of `size` bytes without holding up the streams of others."""
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)


def _given(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def _checked_messages(chat: Chat) -> list[dict[str, str]]:
    if not chat.messages:
        raise RequestError("messages", "must not be empty")
    for index, message in enumerate(chat.messages):
        if message["role"] not in _ROLES:
            raise RequestError(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
    return [message | {"role": _ROLES[message["role"]]} for message in chat.messages]
