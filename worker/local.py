"""A worker inside the caller's process, which `kvspan.Engine` wraps. It needs no Ray or NIXL."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator
from dataclasses import replace

import torch

from ..core.messages import Failure, SamplingParams, Submit, Token
from ..core.process import LoopThread
from ..core.prompt import Prompt
from ..core.settings import Settings
from ..decode.admit import submit
from ..engine.config import build_worker_configs, fit_to_measured_cache
from ..engine.executor.executor import Executor
from ..engine.executor.rank import Rank
from ..engine.imports.importer import KVSource
from ..engine.worker import Worker
from ..kernels.select import select_ops
from ..models.loading.source import open_model


class LocalWorker:
    """A decode worker of one rank, whose loop runs on a thread of its own."""

    def __init__(self, settings: Settings) -> None:
        source = open_model(
            settings.model,
            settings.dtype,
            precheck=lambda source: build_worker_configs(settings, source, on_gpu=True),
        )
        ops = select_ops(source.dtype)
        ops.num_threads = torch.get_num_threads()
        config = build_worker_configs(settings, source, ops.device.type == "cuda")["decode"]
        rank = Rank(config, ops)
        config = replace(config, max_model_len=fit_to_measured_cache(config, rank.cache_tokens))
        self.worker = Worker(config, Executor(rank))
        self.loop = LoopThread("kvspan-loop")
        self._request_ids = itertools.count()
        self._run_task = self.loop.run(self._start())

    async def generate(
        self, prompt: Prompt, sampling: SamplingParams, kv_source: KVSource | None
    ) -> AsyncGenerator[Token]:
        """Yield an answer's tokens. Run it on `loop`, and close it to end the request."""
        outputs: asyncio.Queue[Token | Failure] = asyncio.Queue()
        message = Submit(next(self._request_ids), prompt, sampling)
        request = submit(self.worker, message, outputs.put_nowait, [kv_source] if kv_source else [])
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, Failure):
                    raise RuntimeError(output.message)
                yield output
                if output.finish:
                    return
        finally:
            self.worker.remove(request)

    def close(self) -> None:
        if not self._run_task.cancelled():
            self.loop.run(self._stop())
            self.worker.executor.rank.close()
            self.loop.close()

    async def _start(self) -> asyncio.Task[None]:
        return asyncio.create_task(self.worker.run())

    async def _stop(self) -> None:
        if self.worker.store:
            await self.worker.store.flush()
        self._run_task.cancel()
        await asyncio.wait([self._run_task])
