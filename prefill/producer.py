"""`kvspan.serve_producer`, which makes a Python function a deployment's prefill worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from os import PathLike

from ..core.channels import Tls
from ..core.errors import RequestError
from ..core.options import check_token_ids
from ..core.process import LoopThread
from ..engine.rate import RateMeter
from ..models.loading.source import open_model
from ..models.spec.model import ModelSpec
from ..proto import producer_pb2 as pb
from ..transfer.dense.cache import DenseCache
from ..transfer.dense.forms import CacheForm, GivenCache
from ..transfer.span.manifest import SpanError
from .producer_service import ProducerOptions, ProducerService, describe_model

log = logging.getLogger(__name__)

PrefillFunction = Callable[[list[int]], CacheForm]


def serve_producer(
    address: str,
    prefill: PrefillFunction,
    *,
    model: str | PathLike[str],
    token: str,
    host: str | None = None,
    port: int = 0,
    tls: Tls = False,
    use_transport: bool = True,
) -> None:
    """Join the deployment at a gRPC address as a prefill worker, and serve until interrupted.

    `prefill(token_ids)` returns the cache of exactly those tokens, in any form that `import_dense`
    takes. It is called on this thread, for one prompt at a time. `model` is the folder or hub name
    of its weights, and `token` is the deployment's `router.producer_token`.

    Workers call the producer at `host`, by default the IP address from which it reaches the router,
    and at `port`, by default a free one. `tls` is as for `Client`. Without `use_transport`, spans
    go through gRPC even where NIXL or UCX would work.

    The producer joins again whenever its connection breaks. This raises ConfigError if it is
    refused, and returns if an operator stops it.
    """
    options = ProducerOptions(address, token, host, port, tls, use_transport)
    source = open_model(str(model), "float32")
    provider = FunctionProvider(prefill, source.spec)
    service = ProducerService(provider, describe_model(source.folder), options)
    with contextlib.closing(LoopThread("kvspan-producer")) as loop:
        task = loop.run(_start(service, on_end=provider.stop))
        try:
            provider.run()
        finally:
            loop.run(_stop(task))


async def _start(service: ProducerService, on_end: Callable[[], None]) -> asyncio.Task[None]:
    task = asyncio.create_task(service.run())
    task.add_done_callback(lambda _: on_end())
    return task


async def _stop(task: asyncio.Task[None]) -> None:
    """End the service, and raise its error if it had already failed."""
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


@dataclass(eq=False)
class _Job:
    tokens: list[int]
    request_id: int
    future: Future[DenseCache] = field(default_factory=Future)
    # Set once nothing is to be read any more from the tensors that `prefill` returned.
    is_sent: threading.Event = field(default_factory=threading.Event)


class FunctionProvider:
    """A DenseProvider that queues prompts for a function, which `run` calls on its own thread."""

    def __init__(self, prefill: PrefillFunction, model: ModelSpec) -> None:
        self._prefill = prefill
        self._model = model
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._unfinished: dict[_Job, None] = {}  # Only the event loop uses it.
        self._rate = RateMeter()
        self._num_computed = 0

    @contextlib.asynccontextmanager
    async def compute(self, prompt: pb.SpanRequest) -> AsyncIterator[DenseCache]:
        job = _Job(list(prompt.token_ids), prompt.request_id)
        if not 0 < len(job.tokens) <= self._model.max_positions:
            problem = f"has {len(job.tokens)} tokens, expected 1 to {self._model.max_positions}"
            raise RequestError("token_ids", problem)
        check_token_ids("token_ids", job.tokens, self._model.vocab_size)
        self._unfinished[job] = None
        self._queue.put(job)
        try:
            yield await asyncio.wrap_future(job.future)  # Cancelling this drops a queued job.
        finally:
            del self._unfinished[job]
            job.is_sent.set()

    def load(self) -> pb.Load:
        jobs = [job for job in self._unfinished if not job.future.done()]
        waiting = [job.request_id for job in jobs if not job.future.running()]
        return pb.Load(
            running=len(jobs) - len(waiting),
            waiting=waiting,
            computed_tokens=self._num_computed,
            tokens_per_second=self._rate.per_second,
        )

    def run(self) -> None:
        """Compute the queued prompts until `stop` is called."""
        previous = None
        while job := self._queue.get():
            if not job.future.set_running_or_notify_cancel():
                continue
            # The function may overwrite the tensors that it returned last time.
            if previous and not previous.is_sent.is_set():
                previous.future.result().copy_tensors()
            previous = None
            try:
                job.future.set_result(self._compute(job.tokens))
                previous = job
            except Exception as error:
                is_misshapen = isinstance(error, SpanError)
                log.error("A prompt has failed: %s", error, exc_info=not is_misshapen)
                cause = str(error) if is_misshapen else f"prefill raised {error!r}"
                job.future.set_exception(SpanError(cause))

    def stop(self) -> None:
        self._queue.put(None)

    def _compute(self, tokens: list[int]) -> DenseCache:
        num_tokens = len(tokens)
        began = time.monotonic()
        kv = self._prefill(tokens)
        cache = GivenCache(kv, self._model).to_dense(num_tokens, stop=num_tokens)
        cache.tensors[-1][:1, :1].cpu()  # An accelerator may still be computing. Wait for it.
        cache.compute_seconds = time.monotonic() - began
        self._rate.add(num_tokens, cache.compute_seconds)
        self._num_computed += num_tokens
        return cache
