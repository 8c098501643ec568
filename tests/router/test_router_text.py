"""Tokenising and detokenising with both kinds of tokenizer, and a model's generation defaults."""

import asyncio
import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from kvspan.core.errors import ConfigError, RequestError
from kvspan.core.grammar import GrammarCompiler
from kvspan.core.options import RequestOptions
from kvspan.router.intake.defaults import ServedModel
from kvspan.router.intake.processor import GenerationRequest, InputProcessor
from kvspan.router.text.conversation import Conversation
from kvspan.router.text.detokenizer import IncrementalDetokenizer
from kvspan.router.text.tokenizer import Tokenizer
from support.scripted import smollm2

PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
PIECES += ["▁", "a", "b", "é", "\ufffd", "▁a", "ab", "▁▁"]
TEMPLATE = """{{ bos_token }}{% for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}{{ m.content }}
{%- endfor %}"""
HELLO = Conversation([{"role": "user", "content": "a"}])
texts = st.text("ab é\ufffd🦜你好𓀀я.,'<>\n\t\x00\x7f\xad", max_size=30)


def write_sentencepiece(folder, template=TEMPLATE, **files):
    """A tokenizer of Llama 2's kind: ▁ for spaces, one more in front, and bytes as a fallback."""
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    merges = [("▁", "a"), ("a", "b"), ("▁", "▁")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_byte_level(folder, merges=(), padding=0, special=()):
    """A byte-level BPE tokenizer that splits words only at spaces."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    pieces += [f"unused{number}" for number in range(padding)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(" ", "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return folder


def process(folder, prompt, max_model_len=64, **options):
    processor = InputProcessor(ServedModel("tiny", folder, len(PIECES), max_model_len))
    request = GenerationRequest("id", [prompt], RequestOptions(**options), num_bytes=0)
    return asyncio.run(processor.process(request)).prompts[0]


def detokenize(tokenizer, ids, stop=(), starts_text=True):
    detokenizer = IncrementalDetokenizer(tokenizer, stop, starts_text)
    chunks = []
    for token in ids:
        if not detokenizer.stopped:
            chunks.append(detokenizer.add(token, may_stop=True))
    return "".join(chunks) + detokenizer.flush()


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer(smollm2()), AutoTokenizer.from_pretrained(smollm2())


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = write_sentencepiece(tmp_path_factory.mktemp("sentencepiece"))
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(text=texts, cut=st.integers(0, 30))
def test_text_matches_transformers(byte_level, sentencepiece, text, cut):
    for tokenizer, reference in (byte_level, sentencepiece):
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == reference(text)["input_ids"]
        whole = reference.decode(ids, skip_special_tokens=True)
        assert detokenize(tokenizer, ids) == whole
        prompt = reference.decode(ids[:cut], skip_special_tokens=True)
        if prompt and not prompt.endswith("\ufffd"):
            assert prompt + detokenize(tokenizer, ids[cut:], starts_text=False) == whole


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151), max_size=20))
def test_any_byte_level_ids_match_transformers(byte_level, ids):
    tokenizer, reference = byte_level
    assert detokenize(tokenizer, ids) == reference.decode(ids, skip_special_tokens=True)


def test_a_stray_byte_spoils_only_itself(sentencepiece):
    ids = [3 + byte for byte in "🦜".encode() + b"\xff" + "🦜".encode()[:2]]
    assert detokenize(sentencepiece[0], ids) == "🦜\ufffd\ufffd"


@given(
    text=st.text("ab 🦜", max_size=20),
    stop=st.lists(st.text("ab 🦜", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_stop_strings_match_a_search_of_the_whole_text(byte_level, text, stop):
    tokenizer, reference = byte_level
    ids = tokenizer.encode(text, add_special_tokens=False)
    expected = text
    for count in range(len(ids) + 1):
        so_far = reference.decode(ids[:count])
        starts = [so_far.find(string) for string in stop if string in so_far]
        if starts:
            expected = so_far[: min(starts)]
            break
    assert detokenize(tokenizer, ids, tuple(stop)) == expected


def test_one_bos_and_who_keeps_a_leading_space(tmp_path):
    write_sentencepiece(tmp_path)
    plain = process(tmp_path, "a")
    chat = process(tmp_path, HELLO)
    assert plain.token_ids == chat.token_ids == [1, PIECES.index("▁a")]
    assert not plain.starts_text
    assert chat.starts_text
    assert process(tmp_path, [1]).starts_text
    with pytest.raises(RequestError, match="prompt: must not be empty"):
        process(tmp_path, "")


def test_a_grammar_knows_sentencepieces_spaces_and_bytes(sentencepiece):
    tokenizer = sentencepiece[0]
    constraint = GrammarCompiler(tokenizer.as_json, len(PIECES)).start('start: "ab a🦜" /b?/', [2])
    tokens = []
    while 2 not in tokens:
        mask = int.from_bytes(constraint.allowed_mask(), "little")
        lowest_allowed = (mask & -mask).bit_length() - 1
        tokens.append(lowest_allowed)
        constraint.accept(tokens[-1])
    assert detokenize(tokenizer, tokens) == "ab a🦜"


def test_chat_templates_that_raise_or_are_missing(tmp_path):
    with pytest.raises(RequestError, match=r"messages: .*not today"):
        process(write_sentencepiece(tmp_path / "a", "{{ raise_exception('not today') }}"), HELLO)
    with pytest.raises(RequestError, match=r"messages: .*no chat template"):
        process(write_sentencepiece(tmp_path / "b", template=None), HELLO)


def test_a_template_that_only_the_processor_has(tmp_path):
    write_sentencepiece(tmp_path, template=None, chat_template={"chat_template": TEMPLATE})
    assert process(tmp_path, HELLO).token_ids == [1, PIECES.index("▁a")]


def test_only_mistrals_own_tokenizers_get_its_way_to_split_words(tmp_path):
    write_byte_level(tmp_path, merges=[("a", "B")], padding=100_000)
    config = {"model_type": "mistral3", "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(Tokenizer(tmp_path).encode("aB", add_special_tokens=False)) == 1
    (tmp_path / "tekken.json").write_text("{}")
    assert len(Tokenizer(tmp_path).encode("aB", add_special_tokens=False)) == 2


def test_reasoning_and_reply_do_not_run_together(tmp_path):
    markers = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
    tokenizer = Tokenizer(write_byte_level(tmp_path / "a", special=[*markers, "<|return|>"]))
    answer = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>4"
    assert (
        detokenize(tokenizer, tokenizer.encode(f"{answer}<|return|>", add_special_tokens=False))
        == answer
    )
    other = Tokenizer(write_byte_level(tmp_path / "b", special=["<|end|>"]))
    assert detokenize(other, other.encode("4<|end|>", add_special_tokens=False)) == "4"


def test_what_would_swamp_a_worker_is_refused(tmp_path):
    prompt = [5] * (2**17 + 1)
    assert (
        process(write_sentencepiece(tmp_path), prompt, max_model_len=2**18, n=127).token_ids
        == prompt
    )
    with pytest.raises(RequestError, match="n: times the prompts' tokens"):
        process(tmp_path, prompt, max_model_len=2**18, n=128)
    write_sentencepiece(tmp_path, config={"eos_token_id": [*range(256, len(PIECES))]})
    assert len(process(tmp_path, "a", stop_token_ids=(*range(256),)).sampling.stop_token_ids) > 256
    with pytest.raises(RequestError, match="stop_token_ids: leave no token"):
        process(tmp_path, "a", stop_token_ids=(*range(256),), min_tokens=1)


def test_the_models_defaults(tmp_path):
    defaults = dict(temperature=0.5, top_p=0.75, top_k=20, repetition_penalty=1.25)
    config = {"eos_token_id": 7, "text_config": {"eos_token_id": [8, 10**6]}}
    write_sentencepiece(
        tmp_path, config=config, generation_config=defaults | {"eos_token_id": [5, 6]}
    )
    sampling = process(tmp_path, "a").sampling
    assert {name: getattr(sampling, name) for name in defaults} == defaults
    assert sampling.stop_token_ids == (2, 5, 6, 7, 8)
    sampling = process(tmp_path, "a", temperature=0, top_k=0, ignore_eos=True).sampling
    assert (sampling.temperature, sampling.top_k, sampling.stop_token_ids) == (0, 0, ())

    write_sentencepiece(tmp_path, generation_config=defaults | {"do_sample": False})
    assert process(tmp_path, "a").sampling.temperature == 0
    assert process(tmp_path, "a", temperature=2.0).sampling.temperature == 2


@pytest.mark.parametrize("wrong", [{"top_p": 7}, {"temperature": "hot"}])
def test_bad_defaults_are_refused_at_start(tmp_path, wrong):
    with pytest.raises(ConfigError, match=rf"generation_config.json: .*{next(iter(wrong))}"):
        process(write_sentencepiece(tmp_path, generation_config=wrong), "a")


def test_a_missing_or_broken_tokenizer_is_refused_at_start(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(ConfigError, match="no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot load the tokenizer"):
        Tokenizer(tmp_path)
