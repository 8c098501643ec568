"""Grammars as a worker follows them."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from kvspan.core.grammar import GrammarCompiler, GrammarError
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
def grammars():
    return GrammarCompiler(smollm2(), VOCAB_SIZE, [EOS])


def allowed(constraint):
    bits = np.unpackbits(np.frombuffer(constraint.allowed(), np.uint8), bitorder="little")
    return bits.nonzero()[0].tolist()


@pytest.mark.parametrize("seed", range(4))
def test_any_walk_is_valid_and_can_be_replayed_or_forked(grammars, seed):
    draw, constraint = random.Random(seed), grammars.start(GRAMMAR, [EOS])
    tokens, masks = [], []
    while EOS not in tokens:
        masks.append(constraint.allowed())
        choices = allowed(constraint)
        assert max(choices) < TOKENIZER_SIZE
        tokens.append(draw.choice(choices))
        constraint.accept(tokens[-1])
    text = Tokenizer.from_file(str(smollm2() / "tokenizer.json")).decode(tokens[:-1], False)
    jsonschema.validate(json.loads(text), SCHEMA)

    resumed = grammars.start(GRAMMAR, [EOS])
    for place, token in enumerate(tokens):
        assert resumed.valid_prefix([*tokens[place:], 5]) == len(tokens) - place
        resumed.fork().accept(token)
        assert resumed.allowed() == masks[place]
        resumed.accept(token)


def test_stop_tokens_come_exactly_where_the_grammar_may_end(grammars):
    (seven,), (one,) = ids("7"), ids("1")
    constraint = grammars.start("start: /[0-9]{2,3}/", [seven])
    for may_end in (False, False, True):
        assert (seven in allowed(constraint)) == may_end == bool(constraint.valid_prefix([seven]))
        assert EOS not in allowed(constraint)
        constraint.accept(one)
    assert allowed(constraint) == [seven]


def test_a_refused_token_changes_nothing(grammars):
    constraint = grammars.start(GRAMMAR, [EOS])
    before = constraint.allowed()
    for token in (ids("no")[0], EOS, 1, TOKENIZER_SIZE, VOCAB_SIZE):
        with pytest.raises(GrammarError, match=f"does not allow token {token}"):
            constraint.accept(token)
    assert constraint.allowed() == before


def test_dead_ends_and_bad_grammars_are_errors(grammars, tmp_path):
    with pytest.raises(GrammarError, match="allows no further token"):
        grammars.start('start: "7"', ids("7")).allowed()
    with pytest.raises(GrammarError, match="nowhere"):
        grammars.start("start: nowhere", [EOS])
    with pytest.raises(GrammarError, match="has no tokenizer"):
        GrammarCompiler(tmp_path, 8).start(GRAMMAR, [EOS])


def test_a_tokenizer_may_be_larger_than_its_model():
    assert max(allowed(GrammarCompiler(smollm2(), 1001).start("start: /.*/", [EOS]))) == 1000
