"""What a fast device would wait for: the worker's and the router's own work, on a null model."""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import AsyncIterator
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import uvloop
from pydantic import SecretStr

from ...core import wire
from ...core.messages import Peer, SamplingParams, Submit
from ...core.process import block_torch_import
from ...core.settings import RouterSettings, parse_settings
from ...engine.config import WorkerConfig, build_worker_configs
from ...models.loading.source import open_model
from ...router.intake.defaults import ServedModel
from ..load import generator as load
from .suite import Figure

_BATCH, _STEPS, _ROUNDS, _SECRET = 64, 500, 5, "benchmark"
_PACE_SECONDS = 0.005  # of a step while the router is measured: up to 12,800 tokens a second


def measure(model: str) -> list[Figure]:
    values = {"model": model, "max_model_len": 1024, "prefill": {"replicas": 0}}
    config = build_worker_configs(parse_settings(values), open_model(model))["decode"]
    step = statistics.median(uvloop.run(_steps(config)) for _ in range(_ROUNDS))
    token = statistics.median(uvloop.run(_streams(config)) for _ in range(_ROUNDS))
    return [
        Figure(f"a worker's step at batch {_BATCH}, on one core", step, "budget", 1, at_most=1),
        Figure("the router's CPU for a streamed token", token, "budget", 100, "µs", at_most=1),
    ]


@contextlib.asynccontextmanager
async def _null_worker(config: WorkerConfig, seconds: float) -> AsyncIterator[str]:
    """A whole worker, but for what the device does: its passes and its draw. Gives the address."""
    import torch

    from ...engine.executor.executor import Executor
    from ...engine.executor.rank import Rank
    from ...engine.worker import Worker
    from ...kernels.c.ops import COps
    from ...models.decoder import Decoder
    from ...worker.server import WorkerService

    torch.set_num_threads(1)
    ops = COps(getattr(torch, config.source.dtype))

    def draw(out: torch.Tensor, *_: object) -> None:
        out.fill_(1000)
        if seconds:
            time.sleep(seconds)

    with (
        mock.patch.multiple(Decoder, forward=lambda *_: None, logits=lambda *_: None),
        mock.patch.object(ops, "draw", draw),
    ):
        service = WorkerService("decode-0", Worker(config, Executor(Rank(config, ops))), _SECRET)
        try:
            yield await service.start("127.0.0.1")
        finally:
            await service.stop()


async def _steps(config: WorkerConfig) -> float:
    """Milliseconds a step, from planning it until its tokens are read from the worker's stream."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    async with _null_worker(config, 0) as address:
        channel = wire.WorkerChannel(address, _SECRET)
        stream, received, began, warm = channel.exchange(), 0, 0.0, 0
        await stream.write([Submit(n, [n] * 64, SamplingParams(_STEPS)) for n in range(_BATCH)])
        while received < _BATCH * _STEPS:
            update: Any = await stream.read()
            received += len(update.tokens)
            if received < _BATCH * 50:
                began, warm = time.perf_counter(), received
        seconds = time.perf_counter() - began
        await stream.done_writing()
        await stream.code()
        await channel.close()
    os.sched_setaffinity(0, cores)
    return 1000 * seconds / ((received - warm) / _BATCH)


async def _streams(config: WorkerConfig) -> float:
    """Microseconds of the router's process for each piece that it streams over HTTP."""
    source, context = config.source, multiprocessing.get_context("spawn")
    model = ServedModel(source.name, source.folder, source.spec.vocab_size, config.max_model_len)
    async with _null_worker(config, _PACE_SECONDS) as address:
        ours, theirs = context.Pipe()
        router = context.Process(target=_route, args=(model, address, theirs), daemon=True)
        router.start()
        endpoint = load.OpenAIEndpoint(f"http://127.0.0.1:{await _number(ours):.0f}")
        before = await _number(ours)
        shots = load.synthetic_requests(_BATCH, 64, _STEPS, None, 0)
        outcomes = await load.run_load(endpoint, shots, None, lambda: None)
        spent = await _number(ours) - before
        router.kill()
    assert not any(outcome.error for outcome in outcomes)
    return 1e6 * spent / sum(len(outcome.arrivals) for outcome in outcomes)


async def _number(router: Connection) -> float:
    router.send_bytes(b"")
    return float(await asyncio.to_thread(router.recv_bytes))


def _route(model: ServedModel, worker: str, parent: Connection) -> None:
    """The router's process. It answers its parent with its port, and from then on its CPU time."""
    block_torch_import()
    from ...router.server import RouterServer

    async def serve() -> None:
        settings = RouterSettings(http_port=0, grpc_port=0, admin_token=SecretStr(_SECRET))
        server = RouterServer(model, settings, _SECRET)
        port, _ = await server.start()
        await server.attach([Peer("decode", 0, worker)])
        while True:
            await asyncio.to_thread(parent.recv_bytes)
            parent.send_bytes(repr(port or time.process_time()).encode())
            port = 0

    uvloop.run(serve())
