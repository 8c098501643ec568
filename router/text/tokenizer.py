"""A model's text: prompts to ids, and each id to the bytes that it stands for."""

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

from ...core.errors import RequestError
from ...core.tokenizer_files import load_tokenizer

# gpt-oss divides an answer into its reasoning and its reply with these. Without them, the two
# would run together, with the names of their channels in between.
_CHANNEL_MARKS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"}
# A template's variables travel among these. One named `chat_template` would be run as code.
_ARGUMENTS = {
    "messages",
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
}


def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves; the rest take the characters from 256 on, in order."""
    letters = sorted(ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = [byte for byte in range(256) if byte not in printable]
    return dict(zip(letters, printable + others, strict=True))


_BYTE_OF_LETTER = _byte_level_alphabet()


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path) -> None:
        self._wrapper = load_tokenizer(folder)
        self._backend = self._wrapper.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        special = {entry.content: token for token, entry in added.items() if entry.special}
        shown = _CHANNEL_MARKS if special.keys() >= _CHANNEL_MARKS else ()
        self._silent = {token for name, token in special.items() if name not in shown}
        self.special_ids = frozenset(special.values())
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        self._anchor = self.encode("a", add_special_tokens=False)
        self.eos_token_id: int | None = self._wrapper.eos_token_id
        self.max_token_chars = max(map(len, self._backend.get_vocab()))  # in characters
        self.as_json = functools.cache(self._backend.to_str)
        self.token_bytes = functools.cache(self._token_bytes)
        self.label = functools.cache(self._label)

    @property
    def template_source(self) -> str:
        template = self._wrapper.chat_template or ""
        return template if isinstance(template, str) else "\n".join(template.values())

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """Such as `eos_token`."""
        return dict(self._wrapper.special_tokens_map)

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
        variables: Mapping[str, Any],
    ) -> str:
        """`ending` is as in `Chat`. The text has its special tokens, such as BOS."""
        if not self._wrapper.chat_template:
            raise RequestError("messages", "this model has no chat template; send a plain prompt")
        if clashes := variables.keys() & _ARGUMENTS:
            raise RequestError("chat_template_kwargs", f"{min(clashes)} cannot be set here")
        try:
            text = self._wrapper.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=ending == "new turn",
                continue_final_message=ending == "open turn",
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            problem = f"the chat template refused them: {str(error)[:500]}"
            raise RequestError("messages", problem) from None
        return str(text)

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to a text. Special tokens add nothing, but for channel marks."""
        return b"" if token in self._silent else self.token_bytes(token)

    def first_token_bytes(self, token: int) -> bytes:
        """The same for a text's first token, whose leading space SentencePiece drops."""
        text = self._backend.decode([token], skip_special_tokens=False)
        return self.text_bytes(token) if "\ufffd" in text else text.encode()

    def _token_bytes(self, token: int) -> bytes:
        """Empty for an id that the model has and the tokenizer lacks."""
        before = self._backend.decode(self._anchor, skip_special_tokens=False)
        after = self._backend.decode([*self._anchor, token], skip_special_tokens=False)
        text = after[len(before) :]
        if "\ufffd" in text:  # part of a character, unless the token really holds U+FFFD
            name = self._backend.id_to_token(token)
            if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", name):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in name):
                return bytes(_BYTE_OF_LETTER[letter] for letter in name)
        return text.encode()

    def _label(self, token: int) -> str:
        """A name for logprobs, which tells apart even the tokens that are not text."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
