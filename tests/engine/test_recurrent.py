"""The known ways in which recurrent state goes wrong, through the whole engine.

test_scheduler.py covers those that concern only state slots, and test_spans.py a transposed state.
"""

import pytest
import torch

from kvspan.cache.keys import TokenChain
from kvspan.core.messages import RoutingHints
from kvspan.core.prompt import Prompt
from kvspan.kernels.interface import Ops
from support import zoo
from support.workers import in_loop, node, pair, tokens, until

pytestmark = pytest.mark.usefixtures("either_device")

FAMILIES = ["qwen3_5_text", "kimi_linear", "granitemoehybrid"]
each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
@in_loop
async def test_a_batch_of_fresh_and_resumed_requests_wipes_only_the_fresh(family, monkeypatch):
    async with pair(zoo.tiny(family), max_batch_tokens=16) as (prefill, decode):
        run = decode.rank.runner.run
        mixed = []

        def spy_on_run(step):
            mixed.append(0 in step.num_computed and max(step.num_computed) > 0)
            return run(step)

        monkeypatch.setattr(decode.rank.runner, "run", spy_on_run)
        resumed = decode.ask(tokens(40), 400, via=prefill)
        await until(lambda: resumed.messages)
        fresh = [decode.ask(tokens(length)) for length in (1, 25, 7)]
        for call in (*fresh, resumed):
            await call
            zoo.judge(decode.folder, call.prompt, call.tokens[:100], call.logprobs[:100])
        assert any(mixed)


@each_family
@in_loop
async def test_one_token_does_not_read_the_slots_previous_owner(family):
    # With a budget of one, there is one request slot and one state slot. Every chunk is one token.
    async with node(zoo.tiny(family), max_batch_tokens=1) as worker:
        for length in (20, 1, 2, 1):
            await worker.check([tokens(length)], 4)


@each_family
@in_loop
async def test_the_last_prompt_token_advances_the_state_once(family):
    async with pair(zoo.tiny(family)) as (prefill, decode):
        for length in (2, 3, 64, 65, 66):
            before = prefill.counters.prefill_tokens + decode.counters.prefill_tokens
            await decode.check([tokens(length)], 3, via=prefill)
            after = prefill.counters.prefill_tokens + decode.counters.prefill_tokens
            assert after == before + length


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", {"kernels": "torch"}),
        ("qwen3_5_text", {"padded": True, "tp": 2, "pp": 2}),
        ("granitemoehybrid", {"padded": True}),
        ("glm5_next", {}),  # It also has the tail of a sparse index.
        ("llama", {"drafter": "qwen3_5_text"}),  # Only the drafter has a state.
    ],
    ids=str,
)
@in_loop
async def test_a_prompt_is_one_step_that_saves_the_states_of_shorter_prompts(
    family, options, monkeypatch
):
    options = {"kernels": "c", "max_batch_tokens": 128, "checkpoint_interval": 64} | options
    monkeypatch.setattr(Ops, "uses_buckets", options.pop("padded", False))
    if drafter := options.pop("drafter", None):
        options["speculation"] = {"method": "draft_model", "model": str(zoo.tiny(drafter))}
    prompt = tokens(90)
    async with node(zoo.tiny(family), **options) as worker:
        run = worker.rank.runner.run
        steps = []
        monkeypatch.setattr(worker.rank.runner, "run", lambda step: steps.append(step) or run(step))
        await worker.check([prompt], 1, request={"hints": RoutingHints(fork=20)})
        assert [step.num_scheduled for step in steps] == [[90]]
        for end in (89, 80, 64, 16):
            (resumed,) = await worker.check([[*prompt[:end], 1, 2]], 3)
            assert resumed.trace.cached_tokens == end
            # A prompt that fills whole units has its last state copied after its step.
            length = end if end % 16 == 0 else end + 1
            await worker.ask(prompt[:length], 1, request={"salt": str(end)})
            if options["kernels"] == "c":  # Its results do not depend on where a step ends.
                cut_there = await saved_state_of(worker, str(end), prompt, end)
                assert all(
                    map(torch.equal, await saved_state_of(worker, "", prompt, end), cut_there)
                )


async def saved_state_of(worker, salt, prompt, position):
    """Return the tensors of the recurrent state that the first rank has saved at a position."""
    await worker.pages()
    key = TokenChain(worker.worker.config.identity, Prompt(prompt, salt)).key(position)
    saved_state = worker.worker.cache.device.nodes[key].saved_state
    storage = worker.rank.storage
    groups = [index for index, group in enumerate(storage.groups) if group.is_recurrent]
    return [planes[0][saved_state[g][0]] for g in groups for planes in storage.planes[g]]


@in_loop
async def test_the_check_would_notice_a_transposed_square_state(monkeypatch):
    async with pair(zoo.tiny("kimi_linear")) as (prefill, decode):
        await decode.check([tokens(50, 1)], via=prefill)
        scatter = decode.rank.ops.scatter

        def scatter_transposed(staging, rows):
            scatter(staging, rows)
            if rows.data.shape[3:] == (1, 16 * 16):
                state = rows.data[int(rows.locations[0, 0])].unflatten(-1, (16, 16))
                state.copy_(torch.clone(state.mT))

        monkeypatch.setattr(decode.rank.ops, "scatter", scatter_transposed)
        with pytest.raises(AssertionError, match="after a prompt of 50"):
            await decode.check([tokens(50)], via=prefill)


@in_loop
async def test_state_that_outgrows_a_chunk_crosses_layer_by_layer():
    folder = zoo.tiny("qwen3_5_text", num_hidden_layers=9)
    async with pair(folder, staging="64KiB") as (prefill, decode):
        (call,) = await decode.check([tokens(70)], via=prefill)
        assert max(call.trace.group_bytes.values()) > decode.worker.staging_allocator.quota


@in_loop
async def test_a_sparse_index_crosses_with_its_unfinished_tail():
    async with pair(zoo.tiny("glm5_next"), decode={"block_size": 32}) as (prefill, decode):
        calls = await decode.check([tokens(length) for length in range(97, 101)], 12, via=prefill)
        tails = [call.trace.group_bytes["index-tail"] for call in calls]
        assert tails[1] > 0
        assert tails == [tails[1] * count for count in range(4)]
