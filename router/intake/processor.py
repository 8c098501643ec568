"""Validating and tokenising a request from HTTP or gRPC, so that workers need check nothing."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from msgspec import structs

from ...core.errors import ContextLengthError, RequestError
from ...core.messages import SamplingParams
from ...core.options import RequestOptions, check_options, check_text, check_token_ids
from ...core.prompt import Image, Prompt
from ...models.loading.vision import NoVision
from ..text.chat_template import ChatTemplate
from ..text.conversation import Conversation, ResponseSyntax
from ..text.detokenizer import IncrementalDetokenizer
from ..text.tokenizer import Tokenizer
from .defaults import ServedModel, read_generation_defaults
from .grammar_check import GrammarChecker
from .grammar_writer import write_grammar
from .images import ImageIntake, Reserve, open_image_intake
from .threads import in_thread_if_long

MAX_REQUEST_BYTES = 32 << 20
MAX_CHOICES = 1024  # prompts times n
MAX_TOKENIZED_LENGTH = 1 << 22  # characters for /tokenize, and ids for /detokenize
# These four are totals over all choices, since a worker gets each choice as a request of its own.
MAX_PROMPT_TOKENS = 1 << 24
MAX_GRAMMAR_BYTES = 1 << 25
MAX_PIXEL_BYTES = 384 << 20
MAX_PROMPT_LOGPROBS = 1 << 22  # top logprobs included

_TEXT_SLICE_LENGTH = 1 << 18
_Value = TypeVar("_Value")

InputPrompt = str | list[int] | Conversation


@dataclass(frozen=True)
class GenerationRequest:
    """A request as a client sent it. Its fields have the right types, but are not yet validated."""

    id: str
    prompts: list[InputPrompt]
    options: RequestOptions
    num_bytes: int = 0  # on the wire
    default_max_tokens: int | None = None  # None means the rest of the context
    # None adds them to a text but not to a conversation, whose template writes its own.
    add_special_tokens: bool | None = None
    keep_cached: bool = False  # the client's hint that it will come back after a pause


@dataclass(frozen=True)
class TokenizedPrompt:
    """One prompt of a request, with what is needed to sample and detokenise its answers."""

    token_ids: list[int]
    sampling: SamplingParams
    starts_text: bool  # whether the answer begins a new text, rather than continuing the prompt's
    shown_special_ids: frozenset[int] = frozenset()  # special tokens that the answer's text keeps
    syntax: ResponseSyntax | None = None  # only for a conversation
    images: tuple[Image, ...] = ()

    def build_detokenizer(
        self, tokenizer: Tokenizer, stop: tuple[str, ...]
    ) -> IncrementalDetokenizer:
        """Build the detokenizer of one of its answers."""
        return IncrementalDetokenizer(
            tokenizer,
            stop=stop,
            starts_text=self.starts_text,
            shown_special_ids=self.shown_special_ids,
            syntax=self.syntax,
        )


@dataclass(frozen=True)
class ResumedChoice:
    """An unfinished choice's tokens from an earlier call, and a detokenizer that has seen them."""

    token_ids: list[int]
    detokenizer: IncrementalDetokenizer


@dataclass(frozen=True)
class Resumption:
    """How far a request had come when its client lost the call."""

    key: bytes  # the `resume_key` that the client was given, if any
    choices: list[ResumedChoice | None]  # None for a finished one


@dataclass(frozen=True)
class ProcessedRequest:
    """A validated request, ready to dispatch. Each prompt gets `n` choices."""

    id: str
    prompts: list[TokenizedPrompt]
    n: int
    stop: tuple[str, ...]
    cache_salt: str = ""  # only requests with equal salts share cached prefixes
    num_bytes: int = 0  # on the wire
    keep_cached: bool = False
    resumption: Resumption | None = None


class InputProcessor:
    """Turns a `GenerationRequest` into a `ProcessedRequest`, or refuses it."""

    def __init__(self, model: ServedModel) -> None:
        self.model = model
        self.tokenizer = Tokenizer(model.folder, model.chat_template)
        self._defaults = read_generation_defaults(model, self.tokenizer.eos_token_id)
        model.check_files()
        self._template = ChatTemplate(self.tokenizer)
        self._image_intake = open_image_intake(model, self.tokenizer)
        self._grammar_checker = GrammarChecker(self.tokenizer.as_json, model.vocab_size)

    async def process(
        self, request: GenerationRequest, reserve: Reserve = lambda num_bytes: None
    ) -> ProcessedRequest:
        """Validate and tokenise a request. `reserve` is told of the memory that its images take.

        Raises RequestError, or Unavailable if the process that checks grammars has failed.
        """
        check_options(request.options, self.model.vocab_size)
        output = request.options.structured_output
        if output and output.kind == "grammar":
            lark = await self._grammar_checker.to_lark(output.field, output.text)
            output = structs.replace(output, text=lark)
            options = structs.replace(request.options, structured_output=output)
            request = replace(request, options=options)
        # A request with a conversation has no other prompt.
        images = await self.read_images(request.prompts[0], reserve, self.model.max_model_len)
        if sum(len(image.pixels) for image in images) * request.options.n > MAX_PIXEL_BYTES:
            raise RequestError("n", f"times the resized images is over {MAX_PIXEL_BYTES >> 20} MiB")
        processed = await in_thread_if_long(
            request.num_bytes, lambda: self._process_prompts(request, images)
        )
        field = output.field if output else "tools"
        stop_ids = self._resolve_stop_ids(request.options)
        for grammar in {prompt.sampling.grammar for prompt in processed.prompts}:
            if grammar:
                await self._grammar_checker.check(field, grammar, stop_ids)
        return processed

    async def read_images(
        self, prompt: InputPrompt, reserve: Reserve, max_model_len: int | None = None
    ) -> list[Image]:
        """Fetch and decode a prompt's images, as `ImageIntake.read` does."""
        if not (isinstance(prompt, Conversation) and prompt.images):
            return []
        sources = prompt.images.sources
        if isinstance(self._image_intake, NoVision):
            problem = f"this model takes no images: {self._image_intake.reason}"
            raise RequestError(sources[0].field, problem)
        return await self._image_intake.read(sources, reserve, max_model_len)

    def tokenize(
        self,
        prompt: str | Conversation,
        add_special_tokens: bool | None,
        images: Sequence[Image] = (),
    ) -> list[int]:
        """Tokenise a prompt as `process` would, even if it is too long for the model.

        `images` are those that `read_images` gave for it. Raises RequestError.
        """
        field, text = self._render(prompt)
        if len(text) > MAX_TOKENIZED_LENGTH:
            raise RequestError(field, f"must have at most {MAX_TOKENIZED_LENGTH} characters")
        add_special_tokens = _or_default(add_special_tokens, isinstance(prompt, str))
        return self._encode_text(prompt, text, add_special_tokens, images).tokens

    def _process_prompts(
        self, request: GenerationRequest, images: Sequence[Image]
    ) -> ProcessedRequest:
        options = request.options
        if len(request.prompts) * options.n > MAX_CHOICES:
            raise RequestError("prompt", f"prompts times n must be at most {MAX_CHOICES}")
        stop_ids = self._resolve_stop_ids(options)
        logprobs_per_token = (options.logprobs or 0) + 1 if options.prompt_logprobs else 0
        prompts: list[TokenizedPrompt] = []
        grammars: dict[int, str | None] = {}  # by id(syntax), so that plain prompts share one
        num_tokens = 0
        for prompt in request.prompts:
            encoded, syntax = self._encode(prompt, request, images)
            token_ids = encoded.tokens
            num_tokens += len(token_ids) * options.n
            if num_tokens > MAX_PROMPT_TOKENS:
                raise RequestError("n", f"times the prompts' tokens is over {MAX_PROMPT_TOKENS}")
            if num_tokens * logprobs_per_token > MAX_PROMPT_LOGPROBS:
                raise RequestError("logprobs", f"the prompts would have over {MAX_PROMPT_LOGPROBS}")
            if id(syntax) not in grammars:
                grammars[id(syntax)] = self._build_grammar(options, syntax, stop_ids)
            sampling = self._build_sampling_params(
                options,
                max_tokens=self._resolve_max_tokens(request, len(token_ids)),
                stop_ids=stop_ids,
                grammar=grammars[id(syntax)],
            )
            tokenized = TokenizedPrompt(
                token_ids=token_ids,
                sampling=sampling,
                starts_text=self._answer_starts_text(prompt, token_ids),
                shown_special_ids=self._shown_special_ids(options, syntax),
                syntax=syntax,
                images=encoded.images,
            )
            prompts.append(tokenized)
        grammar_bytes = sum(len(prompt.sampling.grammar or "") for prompt in prompts)
        if grammar_bytes * options.n > MAX_GRAMMAR_BYTES:
            raise RequestError("n", f"times the grammar's size is over {MAX_GRAMMAR_BYTES} bytes")
        return ProcessedRequest(
            id=request.id,
            prompts=prompts,
            n=options.n,
            stop=options.stop,
            cache_salt=options.cache_salt,
            num_bytes=request.num_bytes,
            keep_cached=request.keep_cached,
        )

    def _render(self, prompt: str | Conversation) -> tuple[str, str]:
        """Return the field that an error should name, and the text to tokenise."""
        if isinstance(prompt, Conversation):
            if len(prompt.messages) > self.model.max_model_len:  # not worth rendering
                raise ContextLengthError("messages", self.model.max_model_len)
            field = "messages"
            text = self._template.render(prompt)
        else:
            field = "prompt"
            text = prompt
        check_text(field, text)
        return field, text

    def _encode(
        self, prompt: InputPrompt, request: GenerationRequest, images: Sequence[Image]
    ) -> tuple[Prompt, ResponseSyntax | None]:
        """Return a prompt's validated tokens and, for a conversation, its answer's syntax."""
        max_model_len = self.model.max_model_len
        syntax = None
        if isinstance(prompt, list):
            field = "prompt"
            encoded = Prompt(prompt)
        else:
            field, text = self._render(prompt)
            if self._is_far_too_long(text):
                raise ContextLengthError(field, max_model_len)
            if isinstance(prompt, Conversation):
                # A structural tag describes the calls too, so its answer is parsed like a free one.
                output = request.options.structured_output
                has_structured_output = output is not None and output.kind != "structural_tag"
                syntax = self._template.response_syntax(prompt, text, has_structured_output)
            add_special_tokens = _or_default(request.add_special_tokens, syntax is None)
            encoded = (
                self._encode_text(prompt, text, add_special_tokens, images) if text else Prompt([])
            )
        token_ids = encoded.tokens
        if not token_ids:
            raise RequestError(field, "must not be empty")
        if len(token_ids) >= max_model_len:
            raise ContextLengthError(field, max_model_len, len(token_ids))
        check_token_ids(field, token_ids, self.model.vocab_size)
        return encoded, syntax

    def _encode_text(
        self,
        prompt: str | Conversation,
        text: str,
        add_special_tokens: bool,
        images: Sequence[Image],
    ) -> Prompt:
        """Tokenise the text that `_render` gave for a prompt, and put its images in place."""
        if not (isinstance(prompt, Conversation) and prompt.images):
            return Prompt(self.tokenizer.encode(text, add_special_tokens))
        assert isinstance(self._image_intake, ImageIntake)
        image_tokens = self._image_intake.tokens
        text, placeholders = image_tokens.locate(text, prompt.images)
        token_ids = self.tokenizer.encode(text, add_special_tokens)
        return image_tokens.expand(token_ids, placeholders, images)

    def _is_far_too_long(self, text: str) -> bool:
        """Whether a text is not worth tokenising whole, which takes 100 bytes for a character."""
        max_model_len = self.model.max_model_len
        if len(text) > max_model_len * self.tokenizer.max_token_chars:
            return True
        if len(text) <= max(8 * max_model_len, _TEXT_SLICE_LENGTH):
            return False
        num_tokens = 0
        for start in range(0, len(text), _TEXT_SLICE_LENGTH):
            piece = text[start : start + _TEXT_SLICE_LENGTH]
            num_tokens += len(self.tokenizer.encode(piece, add_special_tokens=False))
            if num_tokens > 2 * max_model_len:  # a cut adds only a few tokens
                return True
        return False

    def _build_grammar(
        self, options: RequestOptions, syntax: ResponseSyntax | None, stop_ids: tuple[int, ...]
    ) -> str | None:
        constrains_calls = syntax is not None and syntax.constrains_calls
        if not options.structured_output and not constrains_calls:
            return None
        cause = "a constrained answer, which must stop when it is complete"
        if options.min_tokens:
            raise RequestError("min_tokens", f"cannot be used with {cause}")
        if options.ignore_eos and not stop_ids:
            raise RequestError("ignore_eos", f"leaves no stop token for {cause}")
        added_tokens = self.tokenizer.added_tokens
        return write_grammar(options.structured_output, syntax, added_tokens, stop_ids)

    def _answer_starts_text(self, prompt: InputPrompt, token_ids: list[int]) -> bool:
        if isinstance(prompt, Conversation):
            return prompt.ending != "open turn"
        return not any(map(self.tokenizer.text_bytes, token_ids))

    def _shown_special_ids(
        self, options: RequestOptions, syntax: ResponseSyntax | None
    ) -> frozenset[int]:
        if not options.skip_special_tokens:
            return self.tokenizer.special_ids
        return self._template.marker_ids(syntax) if syntax else frozenset()

    def _resolve_max_tokens(self, request: GenerationRequest, num_prompt_tokens: int) -> int:
        min_tokens = request.options.min_tokens
        max_tokens = request.options.max_tokens
        room = self.model.max_model_len - num_prompt_tokens
        if max_tokens is None:
            max_tokens = max(request.default_max_tokens or room, min_tokens)
        max_tokens = min(max_tokens, room)
        if min_tokens > max_tokens:
            raise RequestError(
                "min_tokens", f"{min_tokens} is more than the answer's limit of {max_tokens}"
            )
        return max_tokens

    def _resolve_stop_ids(self, options: RequestOptions) -> tuple[int, ...]:
        eos_ids = () if options.ignore_eos else self._defaults.eos_token_ids
        stop_ids = {*options.stop_token_ids, *eos_ids}
        if options.min_tokens and len(stop_ids) == self.model.vocab_size:
            raise RequestError("stop_token_ids", "leave no token to sample before min_tokens")
        return tuple(sorted(stop_ids))

    def _build_sampling_params(
        self,
        options: RequestOptions,
        max_tokens: int,
        stop_ids: tuple[int, ...],
        grammar: str | None,
    ) -> SamplingParams:
        defaults = self._defaults
        top_k = _or_default(options.top_k, defaults.top_k)
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=options.min_tokens,
            temperature=_or_default(options.temperature, defaults.temperature),
            top_p=_or_default(options.top_p, defaults.top_p),
            top_k=top_k if 0 < top_k < self.model.vocab_size else 0,
            seed=_or_default(options.seed, secrets.randbits(63)),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=_or_default(options.repetition_penalty, defaults.repetition_penalty),
            stop_token_ids=stop_ids,
            logprobs=(options.logprobs or 0) if options.prompt_logprobs else options.logprobs,
            min_p=_or_default(options.min_p, defaults.min_p),
            logit_bias=options.logit_bias,
            grammar=grammar,
            prompt_logprobs=options.prompt_logprobs,
        )


def _or_default(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value
