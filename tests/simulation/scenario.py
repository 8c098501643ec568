"""Draws a deployment, its traffic and its faults from a seed, and runs them."""

import asyncio
import logging

from msgspec.structs import asdict

from kvspan.core.messages import SamplingParams
from kvspan.core.settings import SpeculationSettings
from kvspan.engine.config import EngineOptions

from . import model
from .loop import Violation
from .world import MAX_MODEL_LEN, World, build_config

log = logging.getLogger("kvspan.simulation")

FAULTS = (
    "kill",
    "crash loop",
    "lost rank",
    "freeze",
    "frozen rank",
    "hung step",
    "frozen router",
    "broken call",
    "drain",
    "scale up",
    "scale down",
)
_LAYOUTS = ({}, {}, {"tp": 2}, {"pp": 2}, {"tp": 2, "pp": 2}, {"tp": 4, "dcp": 2})
_NUM_REQUESTS = 24
_JOURNAL_LINES = 40


class SimulationFailure(AssertionError):
    """A run has failed. The message tells how to repeat it."""


def simulate(seed):
    """Run one seed, and return its World."""
    world = World(seed)
    try:
        world.run(_Scenario(world).play())
    except Exception as error:
        journal = "\n".join(world.journal.lines[-_JOURNAL_LINES:])
        raise SimulationFailure(
            f"seed {seed}: {type(error).__name__}: {error}\n{journal}\n"
            f"Repeat it with: PYTHONPATH=tests python -m simulation {seed}"
        ) from error
    return world


class _Scenario:
    def __init__(self, world):
        self._world = world
        self._rng = world.rng
        self._texts = [self._draw_tokens(self._rng.randint(20, 180)) for _ in range(3)]
        self._faults = []  # their tasks

    async def play(self):
        world = self._world
        rng = self._rng
        await self._deploy()
        # Each run has only some kinds of fault, so that rare combinations are not drowned out.
        kinds = rng.sample(FAULTS, rng.choice([0, 1, 2, 4, len(FAULTS)]))
        if kinds:
            world.hardware.read_fault_rate = rng.choice([0, 0.03, 0.2])
        mean_gap = world.hardware.step_seconds * rng.choice([0.5, 4, 20])
        clients = []
        for _ in range(_NUM_REQUESTS):
            clients.append(self._ask())
            if rng.random() < 0.15:
                world.loop.call_later(self._draw_seconds(0.001, 5), self._hang_up, clients[-1])
            if kinds and rng.random() < 0.25:
                self._faults.append(asyncio.create_task(self._inject(rng.choice(kinds))))
            await asyncio.sleep(rng.expovariate(1 / mean_gap))
        await asyncio.gather(*self._faults)
        await world.finish(clients)
        if not kinds:
            self._check_undisturbed()
        world.counts.update(world.deployment.dispatcher.recoveries)
        for replica in world.deployment.history:
            world.counts.update(asdict(replica.service.worker.counters))

    async def _deploy(self):
        rng = self._rng
        family = rng.choice(model.FAMILIES)
        options = EngineOptions(
            state_interval=rng.choice([0, 32]),
            prompt_seconds=rng.choice([None, 0.05]),
            speculation=SpeculationSettings(method=rng.choice(["none", "none", "ngram"])),
            min_layerwise_tokens=rng.choice([17, 1000]),
        )
        configs = {}
        for role in ("prefill", "decode"):
            choices = {
                "num_sequences": rng.choice([1, 1, 2, 6]),
                "max_running": rng.choice([2, 4, 8]),
                "max_batch_tokens": rng.choice([16, 48, 128]),
                "block_size": rng.choice([16, 32]),
                "host_cache_size": rng.choice([0, 256 << 10]),
                **rng.choice(_LAYOUTS),
            }
            if options.speculation.method != "none":
                choices.pop("pp", None)
            log.info("%s, %s: %s", family, role, choices)
            configs[role] = build_config(family, options=options, **choices)
        await self._world.deploy(
            configs,
            num_workers={"prefill": rng.choice([0, 1, 2, 2]), "decode": rng.randint(1, 3)},
            policy=rng.choice(["prefix", "prefix", "least_loaded", "round_robin"]),
            disaggregate=rng.choice(["auto", "always", "always", "never"]),
        )

    def _ask(self):
        """Send a prompt that may share a prefix with earlier prompts and their answers."""
        rng = self._rng
        text = rng.choice([rng.choice(self._texts), self._draw_tokens(rng.randint(1, 120))])
        prompt = text[: rng.choice([len(text), len(text), rng.randint(0, len(text))])]
        prompt += self._draw_tokens(rng.choice([0, 1, 10, 60]) if prompt else 1)
        max_tokens = rng.randint(1, rng.choice([8, 24, 100]))
        prompt = prompt[: MAX_MODEL_LEN - max_tokens]
        sampling = SamplingParams(
            max_tokens=max_tokens,
            seed=rng.randrange(3),
            stop_token_ids=rng.choice([(), (model.STOP,)]),
            prompt_logprobs=rng.random() < 0.08,
        )
        answer = model.expected_answer(prompt, sampling, stop_strings=())
        self._texts.append(prompt + [token for token, _ in answer])
        return self._world.ask(
            prompt,
            sampling,
            n=rng.choice([1, 1, 1, 3]),
            stop=rng.choice([(), (), ("abc",)]),
            salt=rng.choice(["", "", "", "tenant"]),
        )

    def _hang_up(self, client):
        self._world.counts["hang-up"] += client.cancel()

    async def _inject(self, kind):
        world = self._world
        deployment = world.deployment
        rng = self._rng
        await asyncio.sleep(self._draw_seconds(0.001, 10))
        name, replica = rng.choice(list(deployment.replicas.items()))
        # Half of the faults last just long enough for the router to give the worker up.
        seconds = rng.choice([self._draw_seconds(0.2, 100), rng.uniform(5, 14)])
        log.info("fault: %s (%s, %.1f s)", kind, name, seconds)
        world.counts[kind] += 1
        match kind:
            case "kill":
                deployment.kill(replica)
            case "crash loop":
                for _ in range(6):
                    deployment.kill(deployment.replicas.get(name, replica))
                    await asyncio.sleep(rng.uniform(0.5, 4))
            case "lost rank":
                replica.executor.lose_rank()
            case "freeze":
                await replica.process.freeze(seconds)
            case "frozen rank":
                replica.executor.hung_until = world.loop.time() + seconds
                replica.executor.silent_until = world.loop.time() + seconds
                await asyncio.sleep(seconds)
            case "hung step":
                replica.executor.hung_until = world.loop.time() + seconds
                await asyncio.sleep(seconds)
            case "frozen router":
                await deployment.router.freeze(seconds)
            case "broken call":
                calls = [call for call in world.network.calls if not call.method.endswith("Report")]
                if calls:
                    rng.choice(calls).reset()
            case "drain":
                await deployment.drain(name, rng.choice([0, 0.2, 60]))
                await asyncio.sleep(seconds / 10)
                await deployment.restore(name)
            case "scale up":
                await deployment.add_worker(rng.choice(["prefill", "decode"]))
            case "scale down":
                await deployment.remove_worker(name, rng.choice([0, 0.2, 60]))

    def _check_undisturbed(self):
        """Check that a run without faults never needed a deadline to get on."""
        for line in self._world.journal.lines:
            if any(word in line for word in ("expired", "silent", "was not read", "lost worker")):
                raise Violation(f"stall without any fault: {line}")

    def _draw_tokens(self, count):
        return self._rng.choices(range(model.STOP), k=count)

    def _draw_seconds(self, shortest, longest):
        return shortest * (longest / shortest) ** self._rng.random()
