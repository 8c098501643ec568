"""Times one stream with n-gram drafts, against the same stream without."""

from __future__ import annotations

import inspect
import json
import textwrap
from pathlib import Path

import torch

from ...core.errors import ConfigError
from ...core.process import count_usable_cores
from ...kernels.c.ops import COps
from ...models.loading.source import open_model
from ..harness import EngineHarness
from .suite import Figure

_ANSWER_TOKENS = 128
_PASSAGE = (
    "The ferry leaves the north pier at a quarter past seven, unless the wind is above force six. "
    "Passengers with bicycles board first, by the side ramp, and leave them on the lower deck. "
    "The crossing takes fifty minutes. Tea and sandwiches are sold in the forward lounge until the "
    "lighthouse is in sight. On the island, a bus meets every boat and calls at the school, the "
    "post office and the old mill. The last boat back leaves at half past five in winter."
)
_COPY_PROMPTS = [
    f"Repeat this text exactly:\n\n{_PASSAGE}",
    f"Rewrite this text, changing only the word 'boat' to 'ferry':\n\n{_PASSAGE}",
    f"Add type hints to this function:\n\n```python\n{inspect.getsource(textwrap.indent)}```",
]
_CHAT_PROMPTS = [
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "Explain to a child why the seasons change.",
    "What should I think about before moving to another country?",
    "Give me a recipe that uses lentils, and say how long it takes.",
]


def measure(model: str, questions: Path | None = None) -> list[Figure]:
    from transformers import AutoTokenizer

    chats = _read_first_turns(questions) if questions else _CHAT_PROMPTS
    torch.set_num_threads(1)
    source = open_model(model)
    tokenizer = AutoTokenizer.from_pretrained(source.folder)
    ops = COps(getattr(torch, source.dtype))
    ops.num_threads = count_usable_cores()
    ngram_engine = EngineHarness(source, ops, speculation={"method": "ngram"})
    plain_engine = EngineHarness(source, ops)

    def time_per_token(texts: list[str]) -> tuple[float, float]:
        """Return the milliseconds per token after the first, with drafts and without."""
        ngram_total = 0.0
        plain_total = 0.0
        num_tokens = 0
        stop_id = tokenizer.eos_token_id
        for text in texts:
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            ngram_answer, ngram_ms = ngram_engine.generate(prompt, _ANSWER_TOKENS, stop_id)
            plain_answer, plain_ms = plain_engine.generate(prompt, _ANSWER_TOKENS, stop_id)
            assert ngram_answer == plain_answer, "drafts have changed an answer"
            ngram_total += ngram_ms
            plain_total += plain_ms
            num_tokens += len(plain_answer) - 1
        return ngram_total / num_tokens, plain_total / num_tokens

    time_per_token(_CHAT_PROMPTS[:1])  # warm up
    copy_ms, plain_copy_ms = time_per_token(_COPY_PROMPTS)
    chat_ms, plain_chat_ms = time_per_token(chats)
    ngram_engine.close()
    plain_engine.close()
    return [
        Figure("a token, copying or editing", copy_ms, "no drafts", plain_copy_ms, at_most=1 / 1.5),
        Figure(f"a token, {len(chats)} chats", chat_ms, "no drafts", plain_chat_ms, at_most=1.05),
    ]


def _read_first_turns(file: Path) -> list[str]:
    try:
        return [json.loads(line)["turns"][0] for line in file.read_bytes().splitlines() if line]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{file}: expected JSON lines with `turns`: {error!r}") from None
