"""The grammar constraints that a worker samples under."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvspan.core.grammar import GrammarCompiler, GrammarError
from support.grammars import allows_tokens, count_allowed
from support.scripted import EOS, TOKENIZER_SIZE, ids, smollm2

VOCAB_SIZE = TOKENIZER_SIZE + 45
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "marks": {"type": "array", "items": {"enum": ["é🦜", 7, None]}, "maxItems": 3},
    },
    "required": ["name", "marks"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(smollm2(), VOCAB_SIZE, [EOS])


def allowed_ids(constraint):
    bits = np.unpackbits(np.frombuffer(constraint.allowed_mask(), np.uint8), bitorder="little")
    return bits.nonzero()[0].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_any_walk_is_valid_and_can_be_replayed_or_forked(compiler, seed):
    rng = random.Random(seed)
    constraint = compiler.start(GRAMMAR, [EOS])
    tokens = []
    masks = []
    while EOS not in tokens:
        masks.append(constraint.allowed_mask())
        choices = allowed_ids(constraint)
        assert max(choices) < TOKENIZER_SIZE
        tokens.append(rng.choice(choices))
        constraint.accept(tokens[-1])
    text = Tokenizer.from_file(str(smollm2() / "tokenizer.json")).decode(
        tokens[:-1], skip_special_tokens=False
    )
    jsonschema.validate(json.loads(text), SCHEMA)

    resumed = compiler.start(GRAMMAR, [EOS])
    for position, token in enumerate(tokens):
        assert count_allowed(resumed, [*tokens[position:], 5]) == len(tokens) - position
        resumed.fork().accept(token)
        assert resumed.allowed_mask() == masks[position]
        resumed.accept(token)


def test_stop_tokens_come_exactly_where_the_grammar_may_end(compiler):
    (seven,) = ids("7")
    (one,) = ids("1")
    constraint = compiler.start("start: /[0-9]{2,3}/", [seven])
    for may_end in (False, False, True):
        assert allows_tokens(constraint, [seven]) == may_end
        if not may_end:
            with pytest.raises(GrammarError, match="does not allow"):
                constraint.accept(seven)
        assert EOS not in allowed_ids(constraint)
        constraint.accept(one)
    assert allowed_ids(constraint) == [seven]


def test_a_refused_token_changes_nothing(compiler):
    constraint = compiler.start(GRAMMAR, [EOS])
    before = constraint.allowed_mask()
    for token in (ids("no")[0], EOS, 1, TOKENIZER_SIZE, VOCAB_SIZE):
        with pytest.raises(GrammarError, match=f"does not allow token {token}"):
            constraint.accept(token)
    assert constraint.allowed_mask() == before


def test_dead_ends_and_bad_grammars_are_errors(compiler, tmp_path):
    with pytest.raises(GrammarError, match="allows no further token"):
        compiler.start('start: "7"', ids("7")).allowed_mask()
    with pytest.raises(GrammarError, match="nowhere"):
        compiler.start("start: nowhere", [EOS])
    with pytest.raises(GrammarError, match="has no tokenizer"):
        GrammarCompiler(tmp_path, 8).start(GRAMMAR, [EOS])


def test_a_tokenizer_may_be_larger_than_its_model():
    assert max(allowed_ids(GrammarCompiler(smollm2(), 1001).start("start: /.*/", [EOS]))) == 1000
