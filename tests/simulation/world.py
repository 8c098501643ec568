"""Builds a simulated deployment, and sends it requests whose answers it checks."""

import asyncio
import contextlib
import itertools
import logging
import random
from pathlib import Path

from msgspec.structs import replace

from kvspan.core.errors import Unavailable
from kvspan.core.settings import RoleSettings, RouterSettings
from kvspan.engine.config import EngineOptions, WorkerConfig
from kvspan.router.intake.processor import ProcessedRequest, TokenizedPrompt

from . import model
from .deployment import Deployment
from .loop import Violation, VirtualLoop, current_process
from .network import Network
from .ranks import Hardware, count_cache_tokens

MAX_MODEL_LEN = 256
_SETTLE_SECONDS = 150  # longer than any fault and any deadline
_MIN_LOSSES_TO_GIVE_UP = 3  # see router/dispatch/poison.py


def build_config(
    family="dense", num_sequences=8, max_running=4, max_batch_tokens=32, options=None, **role
):
    """Build a worker's config, with a cache for about `num_sequences` of the longest requests."""

    def with_cache(size):
        return WorkerConfig(
            source=model.describe_model(family),
            settings=RoleSettings.model_construct(cache_size=size, **role),
            max_model_len=MAX_MODEL_LEN,
            max_batch_tokens=max_batch_tokens,
            max_running=max_running,
            staging_size=64 << 10,
            options=options or EngineOptions(),
        )

    def grow_to_fit(size):
        while count_cache_tokens(with_cache(size)) < MAX_MODEL_LEN:
            size += 8 << 10
        return size

    return with_cache(grow_to_fit(num_sequences * grow_to_fit(32 << 10)))


class _Journal(logging.Handler):
    """Keeps kvspan's log, and takes any logged traceback for a failure."""

    def __init__(self, loop):
        super().__init__()
        self.lines = []
        self._loop = loop

    def emit(self, record):
        if self._loop.is_ending:
            return
        process = current_process()
        source = process.name if process else Path(record.pathname).stem
        self.lines.append(f"{self._loop.time():9.3f} {source}: {record.getMessage()}")
        if record.exc_info:
            self._loop.fail(record.exc_info[1])

    @contextlib.contextmanager
    def capturing(self):
        logger = logging.getLogger("kvspan")
        previous = (logger.level, logger.handlers, logger.propagate)
        logger.setLevel(logging.INFO)
        logger.handlers = [self]
        logger.propagate = False
        try:
            yield
        finally:
            level, logger.handlers, logger.propagate = previous
            logger.setLevel(level)


class World:
    """One run's clock, network, hardware and deployment. `rng` is its only source of chance."""

    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.loop = VirtualLoop()
        self.journal = _Journal(self.loop)
        self.network = Network(self.rng, latency=self.rng.choice([0.0005, 0.005, 0.03]))
        self.hardware = Hardware(self.rng, step_seconds=self.rng.choice([0.005, 0.03, 0.1]))
        self.counts = self.hardware.counts
        self.deployment = None
        self._request_ids = itertools.count()

    def run(self, coroutine):
        with self.network.replacing_grpc(), self.journal.capturing():
            return self.loop.run(coroutine)

    async def deploy(self, configs, num_workers, **router_settings):
        settings = RouterSettings(failover_seconds=_SETTLE_SECONDS, **router_settings)
        self.deployment = Deployment(configs, settings, self.network, self.hardware)
        for role, count in num_workers.items():
            for _ in range(count):
                await self.deployment.add_worker(role)
        return self.deployment

    def ask(self, prompt, sampling, n=1, stop=(), salt=""):
        """Start a client, whose task returns the choices. Cancel it to hang up."""
        request = ProcessedRequest(
            id=f"request-{next(self._request_ids)}",
            prompts=[TokenizedPrompt(prompt, replace(sampling, logprobs=0), starts_text=False)],
            n=n,
            stop=stop,
            cache_salt=salt,
        )
        return self.deployment.router.spawn(self._read_answers(request))

    async def finish(self, clients):
        """Wait for the clients, and then for the deployment to hold nothing."""
        _, pending = await asyncio.wait(clients, timeout=2 * _SETTLE_SECONDS)
        if pending:
            raise Violation(f"lost answer: {len(pending)} requests never ended")
        deadline = self.loop.time() + _SETTLE_SECONDS
        deployment = self.deployment
        while not deployment.is_healthy() or deployment.find_leak():
            if self.loop.time() > deadline:
                raise Violation(f"leak: {deployment.find_leak() or 'a worker never came back'}")
            await asyncio.sleep(1)
        await deployment.check_prefix_index()

    async def _read_answers(self, request):
        dispatcher = self.deployment.dispatcher
        received = [[] for _ in range(request.n)]
        try:
            with dispatcher.run(request) as generation:
                async for deltas in generation.deltas():
                    for delta in deltas:
                        tokens = received[delta.choice.index]
                        tokens += [(token.token, token.logprob) for token in delta.tokens]
            for choice in generation.choices:
                _check_answer(request, choice, received[choice.index])
                self.counts["answer"] += 1
            return generation.choices
        except Unavailable as error:
            # The router cannot tell such bad luck from a request that kills its workers.
            is_unlucky = dispatcher.recoveries["worker_lost"] >= _MIN_LOSSES_TO_GIVE_UP
            if not (is_unlucky and "workers keep failing" in str(error)):
                self.loop.fail(Violation(f"lost answer: {request.id}: {error}"))
        except Exception as error:
            self.loop.fail(error)
        return []


def _check_answer(request, choice, received):
    prompt = choice.prompt.token_ids
    sampling = replace(choice.prompt.sampling, choice=choice.index)
    if received != model.expected_answer(prompt, sampling, request.stop):
        raise Violation(f"wrong answer: {request.id}, choice {choice.index}")
    if sampling.prompt_logprobs:
        expected = [model.logprob(digest) for digest in model.digest_prefixes(prompt[:-1])]
        if [entry.logprob for entry in choice.prompt_logprobs] != expected:
            raise Violation(f"wrong answer: the prompt logprobs of {request.id}")
