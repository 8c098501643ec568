"""Drafts change how many steps an answer takes, and nothing else."""

import asyncio
import collections
import copy
import functools
import itertools
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.core.errors import ConfigError
from kvspan.core.messages import PrefixSource, RoutingHints, SamplingParams
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.proposers import NgramProposer
from kvspan.engine.scheduler.request import Request
from kvspan.engine.scheduler.speculator import Speculator
from support import zoo
from support.workers import in_loop, make_config, node, pair, tokens, until

NGRAM = {"method": "ngram"}
KINDS = ["llama", "gemma3_text", "qwen3_5_text", "glm5_next", "granitemoehybrid", "llama4_text"]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.4}


def drafted_by(family, **options):
    return {"method": "draft_model", "model": str(zoo.tiny(family, **options))}


def outputs_of(call):
    """Return all that a client sees of an answer."""
    return [(m.token, m.logprob, m.top, m.finish) for m in call.messages]


class Oracle:
    """A proposer that knows the answers, and is right for a random number of tokens.

    It installs itself in the worker.
    """

    cost = 0.0

    def __init__(self, worker, *calls):
        self.texts = [call.prompt + call.tokens for call in calls]
        self.rng = random.Random(0)
        self.trials = []  # Where each proposal began, and how many of its drafts were right.
        speculator = worker.worker.scheduler.speculator
        speculator.proposer = self
        speculator.count_useful_drafts = lambda *_: speculator.max_drafts

    def propose(self, request, count):
        length = len(request.tokens)
        text = next(text for text in self.texts if text[:length] == request.tokens)
        right = self.rng.randrange(5)
        self.trials.append((length, min(right, count)))
        drafts = text[length : length + count]
        return drafts[:right] + [(token + 1) % 512 for token in drafts[right:]]


@pytest.mark.parametrize("family", KINDS)
@in_loop
async def test_rewind_at_every_accepted_length_across_every_edge(family):
    """Pages have 16 tokens, windows 24 or 40, index pools 4, and state is saved every 32."""
    folder = zoo.tiny(family)
    options = {"kernels": "c", "checkpoint_interval": 32}
    async with node(folder, **options) as worker:
        (plain,) = await worker.check([tokens(20)], 100, logprobs=2)
    async with node(folder, speculation=NGRAM, **options) as worker:
        oracle = Oracle(worker, plain)
        for shift in range(12):
            resumed = {"salt": str(shift), "output_tokens": plain.tokens[:shift]}
            call = await worker.ask(tokens(20), 100, request=resumed, logprobs=2)
            assert outputs_of(call) == outputs_of(plain)[shift:]
        crossing = {right for start, right in oracle.trials if start % 16 > 12}
        assert crossing == {0, 1, 2, 3, 4}
        assert 0 < worker.counters.accepted_tokens < worker.counters.draft_tokens

        text = plain.prompt + plain.tokens
        worker.worker.scheduler.speculator.count_useful_drafts = lambda *_: 0
        for end in (32, 64, 96, 119):
            (call,) = await worker.check([[*text[:end], 1, 1]], request={"salt": "7"})
            assert call.trace.cached_tokens == end
        await worker.idle()


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
@pytest.mark.usefixtures("either_device")
@in_loop
async def test_stop_rules_and_sampling_hold_inside_an_accepted_run(family):
    folder = zoo.tiny(family)
    prompt = tokens(30)
    async with node(folder, kernels="c") as worker:
        unstopped = (await worker.ask(prompt, 40)).tokens
        cases = [(count, {}) for count in range(2, 9)]
        cases += [(40, {"stop_token_ids": (token,)}) for token in unstopped[3:10]]
        cases += [(40, {"stop_token_ids": (unstopped[2],), "min_tokens": 6}), (40, SAMPLED)]
        cases += [(40, {"repetition_penalty": 1.4, "presence_penalty": -1.5, "logprobs": 3})]
        cases += [(40, {"temperature": 1.0, "min_p": 0.2, "logit_bias": ((7, 3.0),)})]
        plain = [await worker.ask(prompt, count, **sampling) for count, sampling in cases]
    async with node(folder, kernels="c", speculation=drafted_by(family)) as worker:
        for index, ((count, sampling), expected) in enumerate(zip(cases, plain, strict=True)):
            salt = {"salt": str(index)}
            assert outputs_of(
                await worker.ask(prompt, count, request=salt, **sampling)
            ) == outputs_of(expected)
            (turn,) = await worker.check([prompt + expected.tokens + [5]], 2, request=salt)
            assert turn.trace.cached_tokens == len(prompt + expected.tokens) - 1
        assert worker.counters.accepted_tokens > 50
        await worker.idle()


@in_loop
async def test_sampled_tokens_keep_the_targets_distribution(monkeypatch):
    """The second and third tokens are verified against drafts that are chosen at random."""
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 2)
    folder = zoo.tiny("qwen3_5_text")
    prompt = tokens(3)
    count = 960
    options = {"temperature": 1.5, "logit_bias": ((10, 40.0), (11, 40.0))}
    sampled = collections.Counter()
    async with node(folder, speculation=NGRAM) as worker:
        rng = random.Random(0)
        worker.worker.scheduler.speculator.proposer.propose = lambda *_: rng.choices((10, 11), k=2)
        for first in range(0, count, 16):
            calls = [worker.ask(prompt, 4, seed=first + n, **options) for n in range(16)]
            sampled.update([tuple((await call).tokens[:3]) for call in calls])
        assert 300 < worker.counters.accepted_tokens < worker.counters.draft_tokens - 300

    statistic = 0.0
    for answer in itertools.product((10, 11), repeat=3):
        rows = zoo.reference_logprobs(folder, [*prompt, *answer[:2]])[-3:, 10:12]
        probability = (rows / 1.5).softmax(-1)[range(3), [token - 10 for token in answer]].prod()
        statistic += (sampled.pop(answer, 0) - count * probability) ** 2 / (count * probability)
    assert not sampled
    assert statistic < 24.3  # chi-squared, 7 degrees, 0.1%


@pytest.mark.parametrize(
    ("family", "drafter", "sender", "receiver"),
    [
        ("qwen3_5_text", "qwen3_5_text", {"pp": 2}, {"tp": 2, "block_size": 32}),
        ("gemma3_text", "gemma3_text", {"tp": 2}, {"pp": 3}),
        ("kimi_linear", "kimi_linear", {}, {"tp": 2, "dcp": 2}),
    ],
)
@in_loop
async def test_the_drafters_cache_travels_in_the_span(family, drafter, sender, receiver):
    """The target drafts for itself, so one rejection would show a wrong row in that cache."""
    async with pair(zoo.tiny(family), sender, receiver, speculation=drafted_by(drafter)) as both:
        prefill, decode = both
        for length in (64, 65, 64):
            (call,) = await decode.check([tokens(length)], 30, via=prefill)
        assert call.trace.cached_tokens == 63
        await decode.check([tokens(length, 1) for length in (1, 2, 40)], 30, via=prefill)
        assert decode.counters.accepted_tokens == decode.counters.draft_tokens > 50
        assert decode.counters.transfer_failures == 0
        await decode.idle()


@pytest.mark.parametrize(
    ("family", "drafter"), [("llama", "qwen3_5_text"), ("qwen3_5_text", "llama")]
)
@pytest.mark.usefixtures("either_device")
@in_loop
async def test_wrong_drafts_survive_preemption_and_transfers(family, drafter, monkeypatch):
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 3)
    small = {"cache_size": "700KiB", "max_model_len": 200}
    drafts = drafted_by(drafter, vocab_size=400 if family == "llama" else 600)
    async with pair(zoo.tiny(family), speculation=drafts, **small) as (prefill, decode):
        await decode.check([tokens(20 + 7 * n) for n in range(8)], 110, via=prefill)
        assert decode.counters.preemptions > 0
        assert decode.counters.draft_tokens > 100
        await decode.idle()


@in_loop
async def test_a_copy_of_state_gives_way_to_the_answer_itself():
    """The cache holds one request of the greatest length, and nothing beside it."""
    folder = zoo.tiny("qwen3_5_text")
    small = {"cache_size": "260KiB", "max_model_len": None}
    async with node(folder, speculation=drafted_by("qwen3_5_text"), **small) as worker:
        await worker.check([tokens(9)], worker.worker.config.max_model_len - 9)
        assert worker.counters.draft_tokens > 0
        assert worker.counters.preemptions == 0
        await worker.idle()


@pytest.mark.usefixtures("either_device")
@in_loop
async def test_a_step_of_the_drafter_keeps_to_the_batch_size(monkeypatch):
    """Two late rejections come back together, and each leaves five tokens to compute again."""
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 4)
    drafts = drafted_by("qwen3_5_text")
    async with node(zoo.tiny("qwen3_5_text"), speculation=drafts, max_batch_tokens=8) as worker:
        speculator = worker.worker.scheduler.speculator
        on_proposed = speculator.on_proposed
        on_verified = speculator.on_verified
        behind = set()

        def spoil_last_draft(request, drafts):
            on_proposed(request, [*drafts[:-1], (drafts[-1] + 1) % 512])

        def hold_until_both_are_behind(request, num_drafts, num_accepted):
            on_verified(request, num_drafts, num_accepted)
            if len(request.tokens) - request.num_scheduled == 5 and len(behind) < 2:
                behind.add(request)
                for waiting in behind:
                    waiting.spec.base = waiting.num_scheduled if len(behind) < 2 else None

        speculator.on_proposed = spoil_last_draft
        speculator.on_verified = hold_until_both_are_behind
        await worker.check([tokens(9), tokens(30)], 40)
        assert len(behind) == 2
        await worker.idle()


@pytest.mark.parametrize("use_draft_model", [False, True])
@in_loop
async def test_a_speculating_answer_can_be_paused_and_moved(use_draft_model):
    folder = zoo.tiny("qwen3_5_text")
    drafts = drafted_by("qwen3_5_text") if use_draft_model else NGRAM
    async with pair(folder, speculation=drafts, kernels="c") as (old, new):
        whole = await old.ask(tokens(20), 120, request={"salt": "other"}, **SAMPLED)
        if not use_draft_model:
            Oracle(old, whole)
        for after in range(5, 10):
            salt = {"salt": str(after)}
            paused = asyncio.Event()
            begun = old.ask(tokens(20), 120, request=salt, **SAMPLED)
            await until(lambda: len(begun.messages) > after)  # noqa: B023
            old.worker.pause(begun.request, paused.set)
            await paused.wait()
            hints = RoutingHints(PrefixSource(old.peer, 19 + len(begun.tokens)))
            fields = salt | {"output_tokens": begun.tokens, "hints": hints}
            rest = await new.ask(tokens(20), 120, request=fields, **SAMPLED)
            assert outputs_of(begun) + outputs_of(rest) == outputs_of(whole)
        assert (new.counters.prefix_pulls, new.counters.prefill_tokens) == (5, 0)


@pytest.mark.usefixtures("either_device")
@in_loop
async def test_a_constraint_holds_inside_an_accepted_run():
    folder = zoo.tiny("gemma3_text", tokenizer=True)
    schema = {"type": "array", "items": {"enum": ["yes please", 17]}, "minItems": 9, "maxItems": 9}
    sampling = {"grammar": f"start: %json {json.dumps(schema)}", "stop_token_ids": (2,)}
    async with node(folder, kernels="c") as worker:
        plain = await worker.ask(tokens(9), 80, **sampling)
    async with node(folder, kernels="c", speculation=NGRAM) as worker:
        worker.worker.scheduler.speculator.proposer.grade = lambda _: 1
        text = plain.prompt + plain.tokens

        def propose(request, count):  # The last draft is outside the grammar.
            return [*text[len(request.tokens) :][: count - 1], 5000]

        worker.worker.scheduler.speculator.proposer.propose = propose
        assert outputs_of(await worker.ask(tokens(9), 80, **sampling)) == outputs_of(plain)
        assert worker.counters.accepted_tokens > 10


@in_loop
async def test_it_backs_off_when_drafts_fail_or_the_batch_is_large():
    folder = zoo.tiny("llama")
    async with node(folder, speculation=drafted_by("llama", seed=1)) as worker:
        await worker.check([tokens(9)], 300)
        assert 4 < worker.counters.draft_tokens < 150
    async with node(folder, speculation=drafted_by("llama")) as worker:
        await worker.check([tokens(9)], 50)
        alone = worker.counters.draft_tokens
        await worker.check([tokens(9, seed) for seed in range(1, 33)], 50)
        assert alone > 35
        assert worker.counters.draft_tokens - alone < 32 * 5


def test_the_ngram_proposer_prefers_the_longest_match_and_the_latest():
    def lookup(tokens):
        request = Request(0, tokens, SamplingParams(9), policy=DecodePolicy(), emit=print)
        return NgramProposer().grade(request), NgramProposer().propose(request, 3)

    assert lookup([1, 2, 3, 4, 5]) == (0, [])
    assert lookup([1, 2, 3, 7, 8, 1, 2, 3, 9, 6, 5, 1, 2, 3]) == (1, [9, 6, 5])
    assert lookup([4, 5, 1, 2, 3, 7, 8, 6, 1, 2, 3, 9, 4, 5, 1, 2, 3]) == (2, [7, 8, 6])
    assert lookup([5, 5, 5, 5]) == (1, [5, 5, 5])
    assert lookup([256, 256, 256, 0, 9, 1, 1, 1]) == (0, [])  # Only misaligned bytes recur.


@functools.cache
def build_mtp_checkpoint(family):
    """Return a checkpoint with an MTP head, and a function that gives that head's drafts.

    The head is stored under its published names. The function is built from transformers' own
    parts: a copy of a full-attention layer, on other weights.
    """
    folder = shutil.copytree(zoo.tiny(family), zoo.make_folder("mtp") / "model")
    donor = zoo.build(family, 1).model
    stored = load_file(zoo.tiny(family, seed=1) / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    norms = {
        name: copy.deepcopy(donor.norm) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    head = {"mtp.fc.weight": torch.randn(64, 128, generator=generator) / 11}
    for name, norm in (norms | {"norm": donor.norm}).items():
        weight = torch.randn(64, generator=generator) / 5
        norm.weight.data = weight
        head[f"mtp.{name}.weight"] = weight
    for name, tensor in stored.items():
        if "layers.1." in name:
            head["mtp.layers.0." + name.split("layers.1.")[1]] = tensor
    tensors = {k: v.clone() for k, v in (load_file(folder / "model.safetensors") | head).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    target = zoo.build(family)

    @torch.no_grad()
    def predict(ids, count):
        states = target.model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        states = torch.cat([torch.zeros(1, 1, 64), states], 1)
        ids = list(ids)
        for _ in range(count):
            embedded = norms["pre_fc_norm_embedding"](
                target.model.embed_tokens(torch.tensor([ids]))
            )
            joined = torch.cat([embedded, norms["pre_fc_norm_hidden"](states)], -1)
            final = one_layer(inputs_embeds=joined @ head["mtp.fc.weight"].T, use_cache=False)
            states = torch.cat([states, final.last_hidden_state[:, -1:]], 1)
            ids.append(int(target.lm_head(states[0, -1]).argmax()))
        return ids[-count:]

    one_layer = zoo.build(family, layer_types=[zoo.FULL]).model
    one_layer.layers[0].load_state_dict(donor.layers[1].state_dict())
    one_layer.norm = donor.norm
    return folder, predict


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_moe_text", {"tp": 2}),
        ("qwen3_next", {"pp": 2}),
        ("qwen3_next", {"tp": 2, "expert_parallel": True}),
    ],
)
@in_loop
async def test_the_mtp_head_proposes_what_its_definition_gives(family, parallel, monkeypatch):
    folder, predict = build_mtp_checkpoint(family)
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 3)
    async with pair(folder, {}, parallel, speculation={"method": "mtp"}) as (prefill, decode):
        speculator = decode.worker.scheduler.speculator
        seen = []
        on_proposed = speculator.on_proposed

        def record_drafts(request, drafts):
            seen.append((list(request.tokens), drafts))
            on_proposed(request, drafts)

        speculator.on_proposed = record_drafts
        for _ in range(2):
            (call,) = await decode.check([tokens(48)], 12, via=prefill)
        assert call.trace.cached_tokens == 47
        assert len(seen) > 10
    for text, drafts in seen[:6] + seen[-2:]:
        assert drafts == predict(text, len(drafts))


def test_a_drafter_that_cannot_work_is_refused_by_name():
    for family, speculation, parallel, cause in [
        ("llama", {"method": "mtp"}, {}, "mtp needs Qwen3.5, .* not llama"),
        ("qwen3_next", {"method": "mtp"}, {}, r"has no mtp\.\* tensors"),
        ("llama", {"method": "draft_model", "model": "./absent"}, {}, "no such folder"),
        ("llama", drafted_by("llama", num_attention_heads=2), {"tp": 4}, "4 ranks cannot share"),
    ]:
        with pytest.raises(ConfigError, match=f"speculation.*{cause}"):
            make_config(zoo.tiny(family), speculation=speculation, **parallel)
