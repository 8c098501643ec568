"""Checks a large step's KV transfer over NIXL, between two processes that share one GPU."""

from __future__ import annotations

import asyncio
import contextlib
import math
import multiprocessing
import os
import random
import time
from collections.abc import AsyncIterator, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from unittest import mock

import torch

from ...core.messages import Peer, Token
from ...core.setting_types import MiB
from ...core.settings import TransferSettings, parse_settings
from ...engine.config import WorkerConfig, build_worker_configs
from ...engine.executor.executor import Executor
from ...engine.executor.rank import Rank
from ...engine.imports.peers import PeerSource
from ...engine.worker import Worker
from ...kernels.device import release_cached_memory
from ...kernels.select import select_ops
from ...models.loading.source import ModelSource
from ...transfer.transport.fabric import SHARED_MEMORY
from ...transfer.transport.select import select_transport
from ...worker.server import WorkerService
from .engine import generate
from .kernels import ToleranceCheck

_HOST = "127.0.0.1"
_SECRET = "gpu-check"  # The workers listen only on loopback.
_TIMEOUT_SECONDS = 300  # This includes two starts, which compile kernels and check the libraries.
_RELEASE_SECONDS = 15
_MAX_TOKENS = 4
_NUM_PROMPTS = 4  # The first compiles the kernels and connects, so it is not timed.
# CUDA IPC cannot share the memory that torch allocates under this setting.
_SENDER_ENVIRONMENT = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def configure_roles(
    source: ModelSource, prompt_len: int, cache_size: str, on_gpu: bool
) -> dict[str, WorkerConfig]:
    """Return a prefill worker that takes a prompt in one step, and a decode worker for it."""
    role = {"max_running": 1, "cache_size": cache_size}
    settings = {
        "model": source.name,
        "max_model_len": prompt_len + _MAX_TOKENS,
        "prefill": {"max_batch_tokens": prompt_len, **role},
        "decode": {"max_batch_tokens": 16, **role},
    }
    return dict(build_worker_configs(parse_settings(settings), source, on_gpu).items())


async def check_transfer(configs: dict[str, WorkerConfig]) -> list[ToleranceCheck]:
    """Check the path, the bytes, and the memory after the sender's death. Print the tail."""
    async with asyncio.timeout(_TIMEOUT_SECONDS), _serve("decode", configs["decode"]) as receiver:
        worker = receiver.worker
        assert receiver.transport
        used_before = _measure_used_bytes(worker)
        with _start_sender(configs["prefill"]) as (process, addresses):
            await asyncio.to_thread(wait, [addresses, process.sentinel])
            if not addresses.poll():
                raise RuntimeError("the sender did not start")
            sender = Peer("prefill", 0, addresses.recv())
            answers = [await _ask(receiver, sender, seed) for seed in range(_NUM_PROMPTS)]
            # The sender has the last prompt cached now, so its span leaves after the step.
            from_cache = await _ask(receiver, sender, seed=_NUM_PROMPTS - 1)
        fabric = receiver.transport.fabric
        allowed_bytes = configs["prefill"].staging_size / 2
        deadline = time.monotonic() + _RELEASE_SECONDS
        while (kept_bytes := _measure_used_bytes(worker) - used_before) > allowed_bytes:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)

    for answer in answers[1:]:
        print(_describe_tail(answer))
    pairs = zip(answers[-1], from_cache, strict=True)
    difference = sum(a.token != b.token or a.logprob != b.logprob for a, b in pairs)
    path = "CUDA IPC" if worker.executor.rank.staging.memory.is_cuda else SHARED_MEMORY
    return [
        ToleranceCheck("NIXL: no transfer fails", worker.counters.transfer_failures, tolerance=0),
        ToleranceCheck(
            f"NIXL: spans go by {path} (measured: {fabric})", fabric != SHARED_MEMORY, tolerance=0
        ),
        ToleranceCheck("NIXL: layer by layer equals the cached span", difference, tolerance=0),
        ToleranceCheck(
            "NIXL: MiB still in use after the sender's death",
            error=max(0, kept_bytes) / MiB,
            tolerance=allowed_bytes / MiB,
        ),
    ]


async def _ask(receiver: WorkerService, sender: Peer, seed: int) -> list[Token]:
    config = receiver.worker.config
    length = config.max_model_len - _MAX_TOKENS
    prompt = random.Random(seed).choices(range(config.source.spec.vocab_size), k=length)
    receiver.worker.cache.clear()
    source = PeerSource(receiver.peers, sender, limit=length - 1, compute=True)
    return await generate(receiver.worker, prompt, _MAX_TOKENS, [source])


def _describe_tail(answer: list[Token]) -> str:
    trace = answer[0].trace
    if not (trace and trace.transport):
        return "A prompt was computed by its receiver."
    prefill = trace.prefill_seconds
    tail = trace.transfer_seconds
    return (
        f"A span of {sum(trace.group_bytes.values()) / MiB:,.0f} MiB: prefill took "
        f"{prefill * 1e3:.0f} ms, and the tail {tail * 1e3:.1f} ms, which is "
        f"{tail / prefill if prefill else math.inf:.1%} of it. The aim is under 5%."
    )


def _measure_used_bytes(worker: Worker) -> int:
    """Return the memory of the worker's GPU that any process uses. A CPU has none."""
    device = worker.executor.rank.ops.device
    if device.type != "cuda" or torch.cuda.get_device_properties(device).is_integrated:
        return 0
    release_cached_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    return total - free


@contextlib.asynccontextmanager
async def _serve(name: str, config: WorkerConfig) -> AsyncIterator[WorkerService]:
    ops = select_ops(config.source.dtype)
    rank = Rank(config, ops, select_transport(TransferSettings(), ops.device, _HOST))
    service = WorkerService(name, Worker(config, Executor(rank)), _SECRET)
    await service.start(_HOST)
    try:
        await service.warm_up()
        yield service
    finally:
        await service.stop()
        rank.close()


@contextlib.contextmanager
def _start_sender(config: WorkerConfig) -> Iterator[tuple[BaseProcess, Connection]]:
    """Start the sender, which writes its address to the pipe. Kill it at the end of the block."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_run_sender, args=(config, writer))
    with mock.patch.dict(os.environ, _SENDER_ENVIRONMENT):
        process.start()
    try:
        yield process, reader
    finally:
        process.kill()
        process.join()


def _run_sender(config: WorkerConfig, addresses: Connection) -> None:
    async def run() -> None:
        async with _serve("prefill", config) as service:
            addresses.send(service.peers.address)
            await service.run_task  # until the parent kills this process

    asyncio.run(run())
