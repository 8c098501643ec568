"""Loads a model's tokenizer, in the same way for the router's text and the workers' grammars.

No code from the model's folder is ever run. transformers is imported only on use, since it is slow
to import and most workers never need it.
"""

from __future__ import annotations

import base64
import functools
import json
from pathlib import Path
from typing import Any

from .errors import ConfigError

# Kimi's models split text into words by this pattern. A tiktoken.model holds no pattern.
_CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    r"[\p{Han}]+"
    rf"|{_WORD_START}{_CAPITAL}*{_SMALL}+{_CONTRACTION}"
    rf"|{_WORD_START}{_CAPITAL}+{_SMALL}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_TOKENIZER_CLASS = "TikTokenTokenizer"


def load_tokenizer(folder: Path) -> Any:
    """Return a transformers tokenizer whose `backend_tokenizer` neither pads nor truncates."""
    # Without one of these files, transformers may build an empty tokenizer from config.json alone.
    loaders = {
        "tokenizer.json": _load_with_transformers,
        "tekken.json": _load_tekken,
        "tiktoken.model": _load_tiktoken,
        "tokenizer.model": _load_with_transformers,
        "vocab.json": _load_with_transformers,
    }
    load = next((load for name, load in loaders.items() if (folder / name).is_file()), None)
    if load is None:
        raise ConfigError(f"model: {folder} has no tokenizer (tokenizer.json is missing)")
    try:
        tokenizer = load(folder)
        tokenizer.chat_template = tokenizer.chat_template or _find_chat_template(folder)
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


def read_chat_template(file: Path | None) -> str | None:
    """Return the Jinja source in the file that the setting `chat_template` names, if it is set."""
    try:
        return file.read_text(encoding="utf-8-sig") if file else None
    except (OSError, ValueError) as error:
        raise ConfigError(f"chat_template: cannot read {file}: {error}") from None


def _load_with_transformers(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Some of Mistral's tokenizer.json files split words differently from the tekken.json beside
    # them, which the model was trained with. transformers corrects that only when asked.
    options = {"fix_mistral_regex": True} if (folder / "tekken.json").is_file() else {}
    return AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, **options
    )


def _load_tekken(folder: Path) -> Any:
    """Convert Mistral's tokenizer. If the folder has no template, mistral-common writes one."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"), _find_chat_template(folder))
    tokenizer.add_bos_token = True
    return tokenizer


def _load_tiktoken(folder: Path) -> Any:
    """Convert a tiktoken vocabulary, whose special tokens are in tokenizer_config.json."""
    from tokenizers import AddedToken
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import TikTokenConverter

    config = _read_json(folder / "tokenizer_config.json")
    converter: Any = TikTokenConverter(str(folder / "tiktoken.model"))
    # tiktoken's own reader keeps a copy by path, and would not see a model that was replaced.
    converter.load_tiktoken_bpe = _read_ranks
    if config.get("tokenizer_class") == _KIMI_TOKENIZER_CLASS:
        converter.pattern = KIMI_PATTERN
    elif config.get("auto_map"):
        raise ValueError("only its own code can split words for it; add a tokenizer.json")
    backend = converter.converted()
    added = {int(token): entry for token, entry in config.get("added_tokens_decoder", {}).items()}
    tokens = []
    for token in range(backend.get_vocab_size(), max(added, default=0) + 1):
        entry = added.get(token, {"content": f"<|reserved_token_{token}|>", "special": True})
        is_special = entry.get("special", False)
        tokens.append(AddedToken(entry["content"], special=is_special, normalized=False))
    backend.add_tokens(tokens)
    if any(backend.token_to_id(entry["content"]) != token for token, entry in added.items()):
        raise ValueError("the ids in added_tokens_decoder do not follow those of tiktoken.model")
    names = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        value = config.get(name)
        text = value["content"] if isinstance(value, dict) else value
        if text and backend.token_to_id(text) is not None:
            names[name] = text
    tokenizer = TokenizersBackend(tokenizer_object=backend, **names)
    tokenizer.add_bos_token = bool(config.get("add_bos_token"))
    return tokenizer


def _read_ranks(file: str) -> dict[bytes, int]:
    lines = [line.split() for line in Path(file).read_bytes().splitlines() if line]
    return {base64.b64decode(token): int(rank) for token, rank in lines}


def _find_chat_template(folder: Path) -> str | None:
    """Return the folder's template. A multimodal checkpoint may have only chat_template.json."""
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    for name in ("tokenizer_config.json", "chat_template.json"):
        template = _read_json(folder / name).get("chat_template")
        if isinstance(template, str) and template:
            return template
    return None


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}
