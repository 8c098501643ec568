"""The router's tokenizer: text to token ids, and each id to the bytes that it stands for."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from ...core.errors import ConfigError, RequestError
from ...core.tokenizer_files import load_tokenizer

# gpt-oss divides an answer into its reasoning and its reply with these. Without them, the two
# would run together, with the names of their channels in between.
_CHANNEL_MARKERS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
# transformers takes a template's variables as keyword arguments, beside its own parameters. A
# client must not set those: a variable named `chat_template` would be run as code.
_RESERVED_KWARGS = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
}


def _build_byte_decoder() -> dict[str, int]:
    """Map each character of byte-level BPE's alphabet to its byte.

    Printable bytes stand for themselves. The rest take the characters from 256 on, in order.
    """
    chars = sorted(ByteLevel.alphabet())
    printable = [ord(char) for char in chars if ord(char) < 256]
    unprintable = [byte for byte in range(256) if byte not in printable]
    return dict(zip(chars, printable + unprintable, strict=True))


_BYTE_DECODER = _build_byte_decoder()


class Tokenizer:
    """A model's Hugging Face tokenizer and chat template. Safe to use from several threads."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        """`chat_template` is Jinja source that replaces the model's own. Raises ConfigError."""
        self._hf_tokenizer = load_tokenizer(folder)
        if chat_template is not None:
            self._replace_template(chat_template)
        self._backend = self._hf_tokenizer.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        special = {entry.content: token for token, entry in added.items() if entry.special}
        shown = _CHANNEL_MARKERS if special.keys() >= _CHANNEL_MARKERS else ()
        self._hidden_ids = {token for name, token in special.items() if name not in shown}
        # A token is decoded after these, so that it keeps its leading space.
        self._anchor_ids = self.encode("a", add_special_tokens=False)
        self.special_ids = frozenset(special.values())
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        self.eos_token_id: int | None = self._hf_tokenizer.eos_token_id
        self.max_token_chars = max(map(len, self._backend.get_vocab()))
        self.as_json = functools.cache(self._backend.to_str)
        self.token_bytes = functools.cache(self._token_bytes)
        self.label = functools.cache(self._label)

    @property
    def template_source(self) -> str:
        """The chat template's Jinja source. Several named templates are joined."""
        template = self._hf_tokenizer.chat_template or ""
        return template if isinstance(template, str) else "\n".join(template.values())

    @property
    def sole_template(self) -> str | None:
        """The chat template's Jinja source, unless there is none or there are several."""
        template = self._hf_tokenizer.chat_template
        return template if isinstance(template, str) else None

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The special tokens by name, such as `eos_token`."""
        return dict(self._hf_tokenizer.special_tokens_map)

    def decode(self, ids: list[int]) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=False)[0]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]],
        ending: str,
        template_kwargs: Mapping[str, Any],
    ) -> str:
        """Apply the chat template. The result includes its special tokens, such as BOS.

        `ending` is a `PromptEnding`. Raises RequestError.
        """
        if not self._hf_tokenizer.chat_template:
            problem = "this model has no chat template; send a plain prompt, or set chat_template"
            raise RequestError("messages", problem)
        reserved = template_kwargs.keys() & _RESERVED_KWARGS
        if reserved:
            raise RequestError("chat_template_kwargs", f"{min(reserved)} cannot be set here")
        try:
            text = self._hf_tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=ending == "new turn",
                continue_final_message=ending == "open turn",
                tokenize=False,
                **template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {str(error)[:500]}"
            raise RequestError("messages", problem) from None
        return str(text)

    def text_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text. Of special tokens, only channel markers add any."""
        return b"" if token in self._hidden_ids else self.token_bytes(token)

    def first_token_bytes(self, token: int) -> bytes:
        """Return what a token adds at the start of a text, where SentencePiece drops a space."""
        text = self._backend.decode([token], skip_special_tokens=False)
        return self.text_bytes(token) if "\ufffd" in text else text.encode()

    def _replace_template(self, source: str) -> None:
        self._hf_tokenizer.chat_template = source
        question = {"role": "user", "content": "probe question"}
        try:
            prompt = self.render_chat([question], tools=[], ending="new turn", template_kwargs={})
        except RequestError as error:
            raise ConfigError(f"chat_template: fails on a single question ({error})") from None
        if question["content"] not in prompt:
            raise ConfigError("chat_template: leaves the user's message out of the prompt")

    def _token_bytes(self, token: int) -> bytes:
        """Return a token's bytes. An id that the model has and the tokenizer lacks has none."""
        before = self._backend.decode(self._anchor_ids, skip_special_tokens=False)
        after = self._backend.decode([*self._anchor_ids, token], skip_special_tokens=False)
        text = after[len(before) :]
        if "\ufffd" in text:  # part of a character, unless the token really holds U+FFFD
            name = self._backend.id_to_token(token)
            byte_fallback = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name)
            if byte_fallback:
                return bytes.fromhex(byte_fallback[1])
            if all(char in _BYTE_DECODER for char in name):
                return bytes(_BYTE_DECODER[char] for char in name)
        return text.encode()

    def _label(self, token: int) -> str:
        """Return a token's name in logprobs, which is distinct even if the token is not text."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
