"""Models that have only tekken.json or tiktoken.model, judged by the libraries that read those."""

import asyncio
import base64
import json

import pytest
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from kvspan.core.errors import ConfigError
from kvspan.core.grammar import GrammarCompiler
from kvspan.core.options import RequestOptions
from kvspan.core.tokenizer_files import KIMI_PATTERN, read_tokenizer_json
from kvspan.router.intake.defaults import ServedModel
from kvspan.router.intake.processor import GenerationRequest, InputProcessor
from kvspan.router.text.conversation import Conversation
from kvspan.router.text.tokenizer import Tokenizer
from support.grammars import allows_tokens

# Several of these merges cross a place where a pattern may split words.
MERGED = ["he", " t", " the", "aB", "12", "123", "1234", "a\xe4", "'s", "t's", "\n\n"]
PIECES = [bytes([byte]) for byte in range(256)] + [piece.encode("latin-1") for piece in MERGED]
TEXT = "It's the aB 12345 a你好,\n\n é🦜 the"
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": TEXT}]


def process(folder, prompt):
    processor = InputProcessor(ServedModel("tiny", folder, vocab_size=400, max_model_len=256))
    request = GenerationRequest("id", [prompt], RequestOptions())
    return asyncio.run(processor.process(request)).prompts[0]


def check_grammar(folder, eos):
    compiler = GrammarCompiler(lambda: read_tokenizer_json(folder), 400)
    constraint = compiler.start("start: /[a-z é]+/", [eos])
    encode = Tokenizer(folder).encode
    assert allows_tokens(constraint, [*encode("é the", add_special_tokens=False), eos])
    assert not allows_tokens(constraint, encode("12", add_special_tokens=False))


def test_a_model_with_only_tekken_json(tmp_path):
    config = {
        "pattern": r"\p{Lu}?\p{Ll}+| ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
        "num_vocab_tokens": len(PIECES),
        "default_vocab_size": len(PIECES) + 100,
        "default_num_special_tokens": 100,
        "version": "v7",
    }
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(PIECES)
    ]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    reference = MistralTokenizer.from_file(tmp_path / "tekken.json")
    tekken = reference.instruct_tokenizer.tokenizer
    assert process(tmp_path, TEXT).token_ids == tekken.encode(TEXT, bos=True, eos=False)
    chat = process(tmp_path, Conversation(CHAT))
    expected = reference.encode_chat_completion(ChatCompletionRequest.from_openai(CHAT))
    assert chat.token_ids == expected.tokens
    assert chat.sampling.stop_token_ids == (tekken.eos_id,)
    check_grammar(tmp_path, tekken.eos_id)


def test_a_model_with_only_tiktoken_model(tmp_path):
    ranks = {piece: rank for rank, piece in enumerate(PIECES)}
    lines = [b"%b %d" % (base64.b64encode(piece), rank) for piece, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"\n".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('this must never run')")
    (tmp_path / "chat_template.jinja").write_text(
        "{{ bos_token }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    special = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 9}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            token: {"content": text, "special": True} for text, token in special.items()
        },
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    reference = tiktoken.Encoding(
        "tiny", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    assert process(tmp_path, TEXT).token_ids == reference.encode(TEXT)
    chat = process(tmp_path, Conversation(CHAT))
    prompt = f"[BOS]Be brief<|im_end|>{TEXT}<|im_end|>"
    assert chat.token_ids == reference.encode(prompt, allowed_special="all")
    assert chat.sampling.stop_token_ids == (special["[EOS]"],)
    check_grammar(tmp_path, special["[EOS]"])

    config["tokenizer_class"] = "OtherTokenizer"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="only its own code can split words"):
        Tokenizer(tmp_path)
