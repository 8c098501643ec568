"""Queued work moves to a worker that has room. These run on the simulation's virtual clock."""

import asyncio
from collections import Counter

import pytest

from kvspan.core.messages import SamplingParams
from simulation.world import World, build_config


def run(test, step_seconds=0.05):
    world = World()
    world.hardware.step_seconds = step_seconds
    world.run(test(world))


def draw_prompt(world, length):
    return world.rng.choices(range(3), k=length)


def count_moves(world):
    return world.deployment.dispatcher.recoveries["answer_rebalanced"]


async def finish(world, clients):
    await world.finish(clients)
    return [client.result()[0] for client in clients]


@pytest.mark.parametrize("how", ["added", "restored", "thawed"])
def test_a_worker_that_joins_takes_its_share_of_200_queued_answers(how):
    async def test(world):
        config = build_config(max_running=8)
        deployment = await world.deploy({"decode": config}, {"decode": 1 if how == "added" else 2})
        if how == "restored":
            await deployment.drain("decode-1", 0)
        elif how == "thawed":
            thawed = asyncio.create_task(deployment.replicas["decode-1"].process.freeze(9))
            await asyncio.sleep(8)
        clients = [world.ask(draw_prompt(world, 4), SamplingParams(12)) for _ in range(200)]
        await asyncio.sleep(0.1)
        if how == "added":
            await deployment.add_worker("decode")
        elif how == "restored":
            await deployment.restore("decode-1")
        else:
            await thawed
        choices = await finish(world, clients)
        assert Counter(choice.worker_name for choice in choices)["decode-1"] >= 80
        assert count_moves(world) <= 110
        choices.sort(key=lambda choice: choice.last_token_at)
        ends = {choice.worker_name: choice.last_token_at for choice in choices}
        assert abs(ends["decode-0"] - ends["decode-1"]) < 3

    # A thawed worker needs 3 s to prove itself, which must be a small part of the run.
    run(test, step_seconds=0.15)


@pytest.mark.parametrize(("num_prefills", "decode_slots"), [(1, 64), (1, 16), (0, 64)])
def test_a_new_prefill_worker_takes_queued_prompts(num_prefills, decode_slots):
    async def test(world):
        configs = {
            "prefill": build_config(max_batch_tokens=64),
            "decode": build_config(num_sequences=64, max_running=decode_slots, max_batch_tokens=64),
        }
        num_workers = {"prefill": num_prefills, "decode": 1}
        deployment = await world.deploy(configs, num_workers, disaggregate="always")
        clients = [world.ask(draw_prompt(world, 128), SamplingParams(1)) for _ in range(60)]
        await asyncio.sleep(0.1)
        added = await deployment.add_worker("prefill")
        choices = await finish(world, clients)
        assert 22 <= sum(choice.trace.prefill == added.peer.name for choice in choices) <= 38
        assert count_moves(world) <= 45
        computed = sum(life.service.worker.counters.prefill_tokens for life in deployment.history)
        assert computed <= 1.1 * 60 * 128

    run(test)


def test_nothing_moves_between_workers_that_are_equally_busy():
    async def test(world):
        await world.deploy({"decode": build_config()}, {"decode": 2}, policy="least_loaded")
        clients = [world.ask(draw_prompt(world, 4), SamplingParams(12)) for _ in range(64)]
        await finish(world, clients)
        assert count_moves(world) == 0

    run(test)


@pytest.mark.parametrize(("answer_tokens", "moves"), [(3, False), (40, True)])
def test_a_cache_hit_is_given_up_only_after_a_wait_as_long_as_computing_it(answer_tokens, moves):
    async def test(world):
        config = build_config(max_running=1)
        deployment = await world.deploy({"decode": config}, {"decode": 1})
        document = draw_prompt(world, 208)  # It takes 4 s to compute.
        await world.ask(document, SamplingParams(1))
        clients = [
            world.ask([*document, token], SamplingParams(answer_tokens)) for token in range(3)
        ]
        await asyncio.sleep(0.01)
        added = await deployment.add_worker("decode")
        # Without a transport, the new worker cannot pull the prefix.
        deployment.placement._load.has_transport[:] = False
        await finish(world, clients)
        assert (added.service.worker.counters.prefill_tokens > 0) == moves

    run(test, step_seconds=0.22)


def test_a_request_that_moves_pulls_its_prefix():
    async def test(world):
        deployment = await world.deploy({"decode": build_config(max_running=1)}, {"decode": 1})
        document = draw_prompt(world, 208)
        await world.ask(document, SamplingParams(1))
        clients = [world.ask([*document, token], SamplingParams(40)) for token in range(3)]
        await asyncio.sleep(0.01)
        added = await deployment.add_worker("decode")
        choices = await finish(world, clients)
        assert added.service.worker.counters.prefix_pulls == 1
        assert [choice.cached_tokens for choice in choices] == [208] * 3
        assert any("Moved from the queue of decode-0" in c.placement_reason for c in choices)

    run(test)


def test_a_request_that_waits_for_pages_moves_to_a_worker_with_more_answers():
    async def test(world):
        config = build_config(num_sequences=3, max_running=8)
        deployment = await world.deploy({"decode": config}, {"decode": 2})
        await deployment.drain("decode-1", 0)
        clients = [world.ask(draw_prompt(world, 200), SamplingParams(50)) for _ in range(4)]
        await asyncio.sleep(0.01)
        await deployment.restore("decode-1")
        deployment.placement._load.num_running[1] += 100  # as if it had many tiny answers
        await asyncio.wait(clients)
        assert [client.result()[0].worker_name for client in clients][-1] == "decode-1"

    run(test, step_seconds=0.2)
