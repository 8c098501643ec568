"""Computes spans by sending prompts to the vLLM server in whose scheduler process it runs.

A connector cannot add requests, so each prompt goes in through the server's own HTTP API, marked
with a job's id. When it has finished, every rank writes its share of the cache to a file in shared
memory. That needs only the oldest parts of the connector API, which is what plug-ins implement.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ...engine.rate import RateMeter
from ...proto import producer_pb2 as pb
from ...transfer.dense.cache import DenseCache
from ...transfer.span.manifest import SpanError

JOB_KEY = "kvspan_job"  # in a request's `kv_transfer_params`

_SHARED_MEMORY = "/dev/shm"
_EXPORT_SECONDS = 60


@dataclass(eq=False)
class VllmJob:
    """One prompt. The scheduler's thread ends `written` once every rank has written its file."""

    tokens: list[int]
    request_id: int
    folder: str
    is_started: bool = False
    cached_tokens: int = 0
    written: Future[None] = field(default_factory=Future)


@dataclass(frozen=True)
class VllmLayout:
    """How a vLLM server's ranks divide the KV heads and the layers."""

    num_kv_heads: int
    tp: int = 1
    pp: int = 1


def write_share(folder: str, stage: int, tp_rank: int, layers: dict[int, Tensor]) -> None:
    """Write one rank's share of a span: [2, heads, the last tokens, head size] for each layer."""
    tensors = {str(layer): tensor.contiguous() for layer, tensor in layers.items()}
    save_file(tensors, _share_file(folder, stage, tp_rank))


def _share_file(folder: str, stage: int, tp_rank: int) -> Path:
    return Path(folder, f"{stage}-{tp_rank}.safetensors")


def read_shares(folder: str, layout: VllmLayout, num_tokens: int) -> DenseCache:
    """Join the ranks' shares. With more ranks than heads, neighbours hold the same head."""
    tp_ranks = range(0, layout.tp, max(1, layout.tp // layout.num_kv_heads))
    cache = DenseCache()
    for stage in range(layout.pp):
        try:
            shares = [load_file(_share_file(folder, stage, tp_rank)) for tp_rank in tp_ranks]
        except (OSError, SafetensorError):
            raise SpanError("a rank of vLLM could not write its share; see vLLM's log") from None
        for layer in shares[0]:
            parts = [share[layer] for share in shares]
            whole = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
            for name, tensor in zip(("key", "value"), whole, strict=True):
                cache.add(int(layer), name, ("dim",), tensor, num_tokens - tensor.shape[1])
    return cache


class VllmProvider:
    """A DenseProvider on a vLLM server. The connector finds each request's job in `jobs`."""

    def __init__(self, url: str, api_key: str | None, layout: VllmLayout) -> None:
        self.jobs: dict[str, VllmJob] = {}  # By id.
        self._url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._layout = layout
        self._rate = RateMeter()
        self._num_computed = 0
        self._last_finished = 0.0

    async def wait_until_serving(self) -> None:
        """Wait for the HTTP server, which starts well after the scheduler does."""
        while True:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with aiohttp.request("GET", f"{self._url}/health") as reply:
                    if reply.ok:
                        return
            await asyncio.sleep(1)

    @contextlib.asynccontextmanager
    async def compute(self, prompt: pb.SpanRequest) -> AsyncIterator[DenseCache]:
        began = time.monotonic()
        job_id = secrets.token_hex(16)
        with tempfile.TemporaryDirectory(
            prefix="kvspan-", dir=_SHARED_MEMORY, ignore_cleanup_errors=True
        ) as folder:
            job = VllmJob(list(prompt.token_ids), prompt.request_id, folder)
            job.written.set_running_or_notify_cancel()  # Only the scheduler's thread ends it.
            self.jobs[job_id] = job
            try:
                await self._complete(job_id, job, prompt.cache_salt)
                await asyncio.wait_for(asyncio.wrap_future(job.written), _EXPORT_SECONDS)
            except TimeoutError:
                raise SpanError("vLLM answered, but its ranks did not export the cache") from None
            finally:
                del self.jobs[job_id]
            cache = await asyncio.to_thread(read_shares, folder, self._layout, len(job.tokens))
        now = time.monotonic()
        cache.compute_seconds = now - began
        cache.cached_tokens = job.cached_tokens
        num_computed = len(job.tokens) - job.cached_tokens
        # vLLM computes prompts together, so count only the time since the previous one ended.
        self._rate.add(num_computed, now - max(began, self._last_finished))
        self._last_finished = now
        self._num_computed += num_computed
        yield cache

    def load(self) -> pb.Load:
        waiting = [job.request_id for job in self.jobs.values() if not job.is_started]
        return pb.Load(
            running=len(self.jobs) - len(waiting),
            waiting=waiting,
            computed_tokens=self._num_computed,
            tokens_per_second=self._rate.per_second,
        )

    async def _complete(self, job_id: str, job: VllmJob, salt: str) -> None:
        """Have vLLM compute the prompt. If this is cancelled, vLLM aborts the request."""
        body = {
            "prompt": job.tokens,
            "max_tokens": 1,
            "temperature": 0,
            "kv_transfer_params": {JOB_KEY: job_id},
        }
        if salt:  # vLLM limits a salt's length and its characters.
            body["cache_salt"] = hashlib.sha256(salt.encode()).hexdigest()
        url = f"{self._url}/v1/completions"
        no_limit = aiohttp.ClientTimeout()
        try:
            async with aiohttp.request(
                "POST", url, json=body, headers=self._headers, timeout=no_limit
            ) as reply:
                if not reply.ok:
                    raise SpanError(f"vLLM answered {reply.status}: {await reply.text()}")
        except aiohttp.ClientError as error:
            raise SpanError(f"vLLM did not answer at {url}: {error}") from None
        if not job.is_started:
            raise SpanError(f"vllm_url: {self._url} is not the server that has this connector")
