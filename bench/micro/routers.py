"""Measures each router's CPU time for a token, with one router and with two."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
import uvloop

from ...core.settings import parse_settings
from ...engine.config import WorkerConfig, build_worker_configs
from ...models.loading.source import open_model
from ..load.generator import random_words
from .host import PACED_STEP_SECONDS, null_worker
from .router_process import RouterProcess
from .suite import Figure

_STREAMS = 64  # on each router that serves
_PROMPT_TOKENS = 1024
_ANSWER_TOKENS = 256
_REQUESTS_PER_STREAM = 3


def measure(model: str) -> list[Figure]:
    values = {
        "model": model,
        "max_model_len": 2048,
        "max_batch_tokens": 2048,
        "prefill": {"replicas": 0},
        "decode": {"cache_size": "4GiB"},  # which is never written
    }
    config = build_worker_configs(parse_settings(values), open_model(model))["decode"]
    alone, both, bystander = uvloop.run(_time_routers(config))
    baseline = {"baseline": "one router", "baseline_value": alone, "unit": "µs"}
    return [
        Figure("each of two routers' CPU for a token of its own", both, **baseline),
        Figure("a router's CPU for a token that the other streams", bystander, **baseline),
    ]


async def _time_routers(config: WorkerConfig) -> tuple[float, float, float]:
    """Return the microseconds for a token: alone, as one of two, and as one that only watches."""
    async with null_worker(config, PACED_STEP_SECONDS) as worker:
        async with _start_routers(config, worker, 1) as routers:
            await _time_tokens(routers, routers, "warm-up")  # which also fills the cache
            (alone,) = await _time_tokens(routers, routers, "one")
        async with _start_routers(config, worker, 2) as routers:
            _, bystander = await _time_tokens(routers, routers[:1], "first of two")
            both = await _time_tokens(routers, routers, "two")
    return alone, sum(both) / 2, bystander


@contextlib.asynccontextmanager
async def _start_routers(
    config: WorkerConfig, worker: str, count: int
) -> AsyncIterator[list[RouterProcess]]:
    """Start routers on ports of their own, so that each gets exactly its share of the streams."""
    routers = [RouterProcess(config, replica, count) for replica in range(count)]
    try:
        for router in routers:
            await router.start(worker)
        if count > 1:
            addresses = [await router.call("open_to_siblings", "127.0.0.1") for router in routers]
            for router in routers:
                await router.call("set_siblings", dict(enumerate(addresses)))
        yield routers
    finally:
        for router in routers:
            router.process.kill()


async def _time_tokens(
    routers: list[RouterProcess], serving: list[RouterProcess], seed: str
) -> list[float]:
    """Return each router's microseconds of CPU, over the tokens that one serving router streams."""
    before = [await router.call("cpu_seconds") for router in routers]
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(
            *(
                _stream_answers(session, router.port, (seed, router.port, index))
                for router in serving
                for index in range(_STREAMS)
            )
        )
    after = [await router.call("cpu_seconds") for router in routers]
    num_tokens = _STREAMS * _REQUESTS_PER_STREAM * _ANSWER_TOKENS
    return [1e6 * (stop - start) / num_tokens for start, stop in zip(before, after, strict=True)]


async def _stream_answers(session: aiohttp.ClientSession, port: int, seed: object) -> None:
    for index in range(_REQUESTS_PER_STREAM):
        body = {
            "prompt": random_words((seed, index), _PROMPT_TOKENS),
            "max_tokens": _ANSWER_TOKENS,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        url = f"http://127.0.0.1:{port}/v1/completions"
        async with session.post(url, json=body, raise_for_status=True) as reply:
            assert b'"finish_reason":"length"' in await reply.read()
