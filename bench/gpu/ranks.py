"""Checks a worker of two ranks, each a process, against transformers. They share one GPU."""

from __future__ import annotations

import asyncio
import multiprocessing
import os
import tempfile
from multiprocessing.connection import Connection, wait

from torch import distributed

from ...engine.config import WorkerConfig
from ...engine.executor.rank import Rank
from ...kernels.select import select_ops
from ...models.loading.source import open_model
from ...worker.bootstrap import start_driver, start_follower
from .engine import EngineCase, ReferenceModel, configure_worker, generate
from .kernels import ToleranceCheck

_TIMEOUT_SECONDS = 240
_SECRET = "gpu-check"  # The ranks listen only on loopback.


def check_two_ranks(case: EngineCase, on_gpu: bool, **layout: int) -> ToleranceCheck:
    """Check a batch of requests in a layout such as `tp=2`. A rank that fails or hangs fails it."""
    sizes = ", ".join(f"{axis} {size}" for axis, size in layout.items())
    name = f"{case.family}, {case.dtype}: {'NCCL' if on_gpu else 'gloo'} at {sizes}"
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, reader, writer:
        reference = ReferenceModel(case, folder)
        source = open_model(folder, case.dtype)
        config = configure_worker(source, case, on_gpu, cache_size=case.cache_size, **layout)
        processes = [
            context.Process(target=_run_rank, args=(config, case, index, writer))
            for index in range(2)
        ]
        for process in processes:
            process.start()
        try:
            wait([reader, *(process.sentinel for process in processes)], _TIMEOUT_SECONDS)
            outputs = reader.recv() if reader.poll() else None
        finally:
            for process in processes:
                process.kill()
                process.join()
    if outputs is None:
        return ToleranceCheck(f"{name}: no answer", error=float("inf"), tolerance=0)
    return reference.compare(name, case.make_prompts(), outputs)


def _run_rank(config: WorkerConfig, case: EngineCase, index: int, results: Connection) -> None:
    # NCCL refuses two ranks on one GPU of one host. As two hosts, they use loopback sockets.
    os.environ |= {
        "NCCL_HOSTID": f"rank{index}",
        "NCCL_SOCKET_IFNAME": "=lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
    }
    store = distributed.FileStore(str(config.source.folder / "store"), 2)
    rank = Rank(config, select_ops(case.dtype), index=index, store=store)

    async def drive() -> None:
        worker = await start_driver(config, rank, store, _SECRET)
        task = asyncio.create_task(worker.run())
        requests = [generate(worker, prompt, case.max_tokens) for prompt in case.make_prompts()]
        results.send(await asyncio.gather(*requests))
        await task  # until the parent ends both ranks

    asyncio.run(start_follower(rank, store, _SECRET) if index else drive())
