"""Measures the host overhead of the worker and the router, with a model that computes nothing."""

from __future__ import annotations

import asyncio
import contextlib
import os
import statistics
import time
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import aiohttp
import uvloop

from ...core import wire
from ...core.messages import SamplingParams, Submit
from ...core.prompt import Prompt
from ...core.settings import parse_settings
from ...engine.config import WorkerConfig, build_worker_configs
from ...models.loading.source import open_model
from ..load.generator import random_words
from .router_process import SECRET, RouterProcess
from .suite import Figure

_BATCH = 64
_STEPS = 500
_ROUNDS = 5
# While the router is measured, a step takes this long, which allows 12,800 tokens a second.
PACED_STEP_SECONDS = 0.005
# For each route, the key of its prompt, and what only the data of an event with a token holds.
_ROUTES = {
    "/v1/completions": ("prompt", b'"text":'),
    "/v1/chat/completions": ("messages", b'"delta":'),
    "/v1/responses": ("input", b'"delta":'),
    "/v1/messages": ("messages", b'"text_delta"'),
}


def measure(model: str) -> list[Figure]:
    values = {"model": model, "max_model_len": 1024, "prefill": {"replicas": 0}}
    config = build_worker_configs(parse_settings(values), open_model(model))["decode"]
    step_ms = statistics.median(uvloop.run(_time_worker_step(config)) for _ in range(_ROUNDS))
    figures = [
        Figure(f"a worker's step at batch {_BATCH}, on one core", step_ms, "budget", 1, at_most=1)
    ]
    rounds = [uvloop.run(_time_router_tokens(config)) for _ in range(_ROUNDS)]
    for path in _ROUTES:
        name = f"the router's CPU for a token streamed from {path}"
        token_us = statistics.median(each[path] for each in rounds)
        figures.append(Figure(name, token_us, "budget", 100, unit="µs", at_most=1))
    return figures


@contextlib.asynccontextmanager
async def null_worker(config: WorkerConfig, seconds: float) -> AsyncIterator[str]:
    """Start a worker whose forward pass and sampling only sleep. Yield its address."""
    import torch

    from ...engine.executor.executor import Executor
    from ...engine.executor.rank import Rank
    from ...engine.worker import Worker
    from ...kernels.c.ops import COps
    from ...models.decoder import Decoder
    from ...worker.server import WorkerService

    torch.set_num_threads(1)
    ops = COps(getattr(torch, config.source.dtype))

    def sample(out: torch.Tensor, *_: object) -> None:
        out.fill_(1000)
        if seconds:
            time.sleep(seconds)

    with (
        mock.patch.multiple(Decoder, forward=lambda *_: None, logits=lambda *_: None),
        mock.patch.object(ops, "sample", sample),
    ):
        service = WorkerService("decode-0", Worker(config, Executor(Rank(config, ops))), SECRET)
        try:
            yield await service.start("127.0.0.1")
        finally:
            await service.stop()


async def _time_worker_step(config: WorkerConfig) -> float:
    """Return the milliseconds per step, from scheduling until its tokens are read from gRPC."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    async with null_worker(config, seconds=0) as address:
        channel = wire.WorkerChannel(address, SECRET)
        stream = channel.exchange()
        num_received = 0
        start = 0.0
        num_warm_up = 0
        sampling = SamplingParams(_STEPS)
        await stream.write([Submit(n, Prompt([n] * 64), sampling) for n in range(_BATCH)])
        while num_received < _BATCH * _STEPS:
            update: Any = await stream.read()
            num_received += len(update.tokens)
            if num_received < _BATCH * 50:
                start = time.perf_counter()
                num_warm_up = num_received
        seconds = time.perf_counter() - start
        await stream.done_writing()
        await stream.code()
        await channel.close()
    os.sched_setaffinity(0, cores)
    return 1000 * seconds / ((num_received - num_warm_up) / _BATCH)


async def _time_router_tokens(config: WorkerConfig) -> dict[str, float]:
    """Return, by route, the microseconds of router CPU for each piece that is streamed."""
    async with null_worker(config, PACED_STEP_SECONDS) as address:
        router = RouterProcess(config)
        await router.start(address)
        microseconds = {}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{router.port}") as session:
            for path in _ROUTES:
                before = await router.call("cpu_seconds")
                streams = (_count_pieces(session, path, seed) for seed in range(_BATCH))
                num_pieces = sum(await asyncio.gather(*streams))
                seconds = await router.call("cpu_seconds") - before
                microseconds[path] = 1e6 * seconds / num_pieces
        router.process.kill()
    return microseconds


async def _count_pieces(session: aiohttp.ClientSession, path: str, seed: int) -> int:
    key, marker = _ROUTES[path]
    text = random_words((path, seed), 64)
    body = {
        key: [{"role": "user", "content": text}] if key == "messages" else text,
        "max_tokens": _STEPS,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
    }
    async with session.post(path, json=body, raise_for_status=True) as reply:
        events = await reply.read()
    assert b'"error":{' not in events
    return events.count(marker)
