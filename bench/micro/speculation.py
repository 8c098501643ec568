"""One stream with n-gram drafts, against the same stream without."""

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
from .harness import EngineHarness
from .suite import Figure

_ANSWER_TOKENS = 128
_PASSAGE = (
    "The ferry leaves the north pier at a quarter past seven, unless the wind is above force six. "
    "Passengers with bicycles board first, by the side ramp, and leave them on the lower deck. "
    "The crossing takes fifty minutes. Tea and sandwiches are sold in the forward lounge until the "
    "lighthouse is in sight. On the island, a bus meets every boat and calls at the school, the "
    "post office and the old mill. The last boat back leaves at half past five in winter."
)
_COPIES = [
    f"Repeat this text exactly:\n\n{_PASSAGE}",
    f"Rewrite this text, changing only the word 'boat' to 'ferry':\n\n{_PASSAGE}",
    f"Add type hints to this function:\n\n```python\n{inspect.getsource(textwrap.indent)}```",
]
_CHATS = [
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "Explain to a child why the seasons change.",
    "What should I think about before moving to another country?",
    "Give me a recipe that uses lentils, and say how long it takes.",
]


def measure(model: str, questions: Path | None = None) -> list[Figure]:
    from transformers import AutoTokenizer

    chats = _first_turns(questions) if questions else _CHATS
    torch.set_num_threads(1)
    source = open_model(model)
    ops, tokenizer = (
        COps(getattr(torch, source.dtype)),
        AutoTokenizer.from_pretrained(source.folder),
    )
    ops.num_threads = count_usable_cores()
    stands = EngineHarness(source, ops, speculation={"method": "ngram"}), EngineHarness(source, ops)

    def per_token(texts: list[str]) -> list[float]:
        """Milliseconds, after each answer's first token. The two take turns."""
        spent, count = [0.0, 0.0], 0
        for text in texts:
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            answers = [s.answer(prompt, _ANSWER_TOKENS, tokenizer.eos_token_id) for s in stands]
            assert answers[0][0] == answers[1][0], "drafts have changed an answer"
            spent = [sum(pair) for pair in zip(spent, (ms for _, ms in answers), strict=True)]
            count += len(answers[0][0]) - 1
        return [total / count for total in spent]

    per_token(_CHATS[:1])
    copying, chatting = per_token(_COPIES), per_token(chats)
    for stand in stands:
        stand.close()
    return [
        Figure("a token, copying or editing", copying[0], "no drafts", copying[1], at_most=1 / 1.5),
        Figure(f"a token, {len(chats)} chats", chatting[0], "no drafts", chatting[1], at_most=1.05),
    ]


def _first_turns(file: Path) -> list[str]:
    try:
        return [json.loads(line)["turns"][0] for line in file.read_bytes().splitlines() if line]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{file}: expected JSON lines with `turns`: {error!r}") from None
