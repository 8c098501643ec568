"""Grammar masks are computed off the event loop, and a costly grammar delays only itself."""

import threading

import pytest

from kvspan.core.grammar import Constraint, GrammarCompiler, compute_masks
from kvspan.core.tokenizer_files import read_tokenizer_json
from kvspan.engine import grammar_masks
from support import zoo
from support.workers import in_loop, node, tokens, until

DIGITS = {"grammar": "start: /[0-9]{60}/", "stop_token_ids": (2,)}
LETTERS = {"grammar": "start: /(ab ){40}/", "stop_token_ids": (2,)}


@pytest.fixture(scope="module")
def folder():
    return zoo.tiny("llama", tokenizer=True)


def test_masks_that_are_computed_together_equal_those_computed_alone(folder):
    compiler = GrammarCompiler(lambda: read_tokenizer_json(folder), 49152)
    grammars = [DIGITS["grammar"], LETTERS["grammar"], 'start: "a"?']
    constraints = [compiler.start(grammar, (2,)) for grammar in grammars]
    expected = [constraint.fork().allowed_mask() for constraint in constraints]
    assert compute_masks(constraints) == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("speculation", [{}, {"method": "ngram"}])
@in_loop
async def test_no_mask_is_computed_on_the_event_loop(folder, speculation, monkeypatch):
    threads = set()
    finish_mask = Constraint._finish_mask

    def watched(self, mask):
        threads.add(threading.current_thread().name.partition("_")[0])
        return finish_mask(self, mask)

    monkeypatch.setattr(Constraint, "_finish_mask", watched)
    monkeypatch.setattr(grammar_masks, "_CHEAP_SECONDS", 100)
    async with node(folder, kernels="c", speculation=speculation) as worker:
        alone = await worker.ask(tokens(9), 30, **LETTERS)
        calls = [worker.ask(tokens(9), 30, **options) for options in (LETTERS, DIGITS, {}, LETTERS)]
        for call in calls:
            await call
        assert (calls[0].tokens, calls[0].logprobs) == (alone.tokens, alone.logprobs)
        assert calls[3].tokens == alone.tokens
        assert bool(worker.counters.draft_tokens) == bool(speculation)
    assert threads == {"kvspan-grammar", "kvspan-masks"}


@in_loop
async def test_other_requests_go_on_while_one_grammar_is_stuck(folder, monkeypatch):
    gate = threading.Event()
    compute_alone = grammar_masks._compute_alone

    def stuck(task, constraint):
        if task.request.sampling.grammar == LETTERS["grammar"]:
            gate.wait()
        compute_alone(task, constraint)

    monkeypatch.setattr(grammar_masks, "_compute_alone", stuck)
    async with node(folder) as worker:
        try:
            costly = [worker.ask(tokens(9), 5, choice=n, **LETTERS) for n in range(8)]
            assert len((await worker.ask(tokens(9), 10, **DIGITS)).tokens) == 10
            await worker.check([tokens(12)])
            assert not any(call.messages for call in costly)
        finally:
            gate.set()
        await until(lambda: all(call.ended.is_set() for call in costly))
        assert all(len(call.tokens) == 5 for call in costly)
        await worker.idle()
