"""Loads a model's tokenizer, in the same way for the router's text and the workers' grammars."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from .errors import ConfigError

# Without one of these, transformers may build an empty tokenizer from config.json alone.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def load_tokenizer(folder: Path) -> Any:
    """Return a transformers tokenizer whose `backend_tokenizer` neither pads nor truncates."""
    from transformers import AutoTokenizer  # slow to import, and most workers never need it

    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise ConfigError(f"model: {folder} has no tokenizer (tokenizer.json is missing)")
    # Some of Mistral's tokenizer.json files split words differently from the tekken.json beside
    # them, which the model was trained with. transformers corrects that only when asked.
    options = {"fix_mistral_regex": True} if (folder / "tekken.json").is_file() else {}
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, **options
        )
        # A multimodal checkpoint may have its template only here, where its processor would look.
        template_file = folder / "chat_template.json"
        if not tokenizer.chat_template and template_file.is_file():
            tokenizer.chat_template = json.loads(template_file.read_bytes())["chat_template"]
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # tokenizers raises plain Exception
        raise ConfigError(f"model: cannot load the tokenizer in {folder}: {error}") from error
    return tokenizer


@functools.cache
def read_tokenizer_json(folder: Path) -> str | None:
    """Return a model's tokenizer as the `tokenizers` library reads it, or None if it has none.

    The folder is read once, so a worker that restarts gets the tokenizer of the first start.
    """
    try:
        return load_tokenizer(folder).backend_tokenizer.to_str()
    except ConfigError:
        return None
