"""A stand-in for a worker's Executor, with its ranks and their transport.

It sees only what real ranks see: steps, page copies and transfer commands.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from kvspan.cache.pool import max_sequence_length
from kvspan.core.aio import when_all
from kvspan.engine.step import PENDING_TOKEN, CopyPages, Logprobs, SamplerOutput
from kvspan.transfer.span.manifest import SpanError
from kvspan.transfer.staging.commands import Fetch, Gather, Scatter
from kvspan.transfer.staging.progress import StepProgress
from kvspan.transfer.transport.base import StagingEndpoint

from . import model
from .memory import WORD_BYTES, RankMemory

_READ_FAULTS = ("damaged read", "failed read", "late read")


def count_cache_tokens(config):
    size = config.settings.cache_size
    return max_sequence_length(config.groups, size, config.max_batch_tokens, limit=1 << 20)


@dataclass
class Hardware:
    """What the ranks of all the workers share."""

    rng: object
    step_seconds: float
    read_fault_rate: float = 0.0
    counts: Counter = field(default_factory=Counter)
    prefixes: dict = field(default_factory=dict)  # by digest: the digests of all its prefixes
    endpoints: dict = field(default_factory=dict)  # by name: the executor and the rank


class SimulatedExecutor:
    """Runs jobs in order, each after a delay. So a job reads its pages long after it is queued.

    A step writes its layers one by one, and a gather that names it runs beside the other jobs.
    """

    def __init__(self, config, process, hardware):
        self.process = process
        self.memory = RankMemory(config)
        self.failure = None
        self.on_failure = lambda: None
        self.rank = SimpleNamespace(
            cache_size=config.settings.cache_size,
            cache_tokens=count_cache_tokens(config),
            libraries=[],
            ops=SimpleNamespace(device=torch.device("cpu"), name="simulated"),
            staging=SimpleNamespace(transport=SimpleNamespace(name="simulated", fabric="tcp")),
        )
        self.pids = []
        self.endpoints = []
        for rank in range(config.parallel.world_size):
            pid = len(hardware.endpoints)
            self.pids.append(pid)
            self.endpoints.append(StagingEndpoint(f"rank-{pid}", b"", 0, config.staging_size, None))
            hardware.endpoints[f"rank-{pid}"] = (self, rank)
        self.hung_until = 0.0  # the device runs no job before this
        self.silent_until = 0.0  # and a rank answers no ping before this
        self._hardware = hardware
        self._is_recurrent = any(group.is_recurrent for group in config.groups)
        self._num_layers = config.parallel.num_layers
        self._progress = StepProgress()
        self._jobs = asyncio.Queue()
        self._sampling = {}  # by request slot
        self._last_sampled = {}  # by request slot; None makes the next step skip the request
        self._verified = {}  # by rank and offset
        self._device_task = asyncio.create_task(self._run_jobs())

    def execute(self, command):
        if isinstance(command, CopyPages):
            return self._queue(partial(self.memory.copy_pages, command.pages), cost=0.01)
        self._progress.begin(command.id)
        return self._queue(partial(self._run_step, command), cost=0.01, step_id=command.id)

    def execute_transfer(self, commands):
        return when_all([self._start_transfer(*pair) for pair in enumerate(commands)])

    async def ping(self):
        await asyncio.sleep(max(0, self.silent_until - asyncio.get_running_loop().time()))
        if self.failure:
            raise self.failure

    def close(self):
        self._device_task.cancel()

    def lose_rank(self):
        self.failure = self.failure or ConnectionError("rank 1 is gone")
        self.on_failure()

    def _queue(self, job, cost, step_id=None):
        future = asyncio.get_running_loop().create_future()
        self._jobs.put_nowait((job, cost, step_id, future))
        return future

    async def _run_jobs(self):
        loop = asyncio.get_running_loop()
        while True:
            job, cost, step_id, future = await self._jobs.get()
            await self._spend(cost)
            failure = self.failure
            if failure:
                future.set_exception(failure)
            else:
                try:
                    result = job()
                    future.set_result([await result if asyncio.iscoroutine(result) else result])
                except Exception as error:
                    loop.fail(error)
            if step_id is not None:
                self._progress.end(step_id, failure)

    async def _spend(self, cost):
        loop = asyncio.get_running_loop()
        hardware = self._hardware
        await asyncio.sleep(cost * hardware.step_seconds * hardware.rng.uniform(0.5, 1.5))
        while loop.time() < self.hung_until:
            await asyncio.sleep(self.hung_until - loop.time())

    async def _run_step(self, step):
        writes = [np.zeros((4, 0), int)]
        output = self._compute_step(step, writes)
        writes = np.concatenate(writes, axis=1)
        for layer in range(self._num_layers):
            if layer == 0 or max(step.num_scheduled) > 1:  # no gather waits for a decode step
                await self._spend((1 + len(step.token_ids) / 16) / self._num_layers)
            self.memory.write_layer(writes, layer)
            self._progress.advance(step.id, stop_layer=layer + 1)
        return output

    def _compute_step(self, step, writes):
        self.memory.update_block_tables(step.table_updates)
        for request in step.new_requests:
            self._sampling[request.req_slot] = request.sampling
        token_ids = iter(step.token_ids)
        contexts = []  # by request: the digests up to its last token, or None if it is skipped
        for req_slot, start, count in zip(
            step.req_slots, step.num_computed, step.num_scheduled, strict=True
        ):
            tokens = [next(token_ids) for _ in range(count)]
            if tokens == [PENDING_TOKEN]:
                tokens = [self._last_sampled[req_slot]]
            is_skipped = tokens == [None]
            contexts.append(None if is_skipped else self._compute(req_slot, start, tokens, writes))
        for index, offsets in step.save_offsets.items():
            for block, offset in enumerate(offsets, 1):
                digest = contexts[index][offset - 1]
                writes += self.memory.plan_saved_state(step.req_slots[index], block, digest)

        sampled = []
        logprobs = []
        for index, num_drafts in zip(step.sampling_indices, step.num_drafts, strict=True):
            req_slot = step.req_slots[index]
            sampling = self._sampling[req_slot]
            for digest in (contexts[index] or [0])[-1 - num_drafts :]:
                sampled.append(model.sample(digest, sampling))
                logprobs.append(model.logprob(digest))
            stops = self._is_recurrent and sampled[-1] in sampling.stop_token_ids
            self._last_sampled[req_slot] = None if stops else sampled[-1]
        prompt_logprobs = []
        for index, targets in step.prompt_targets:
            prompt_logprobs += map(model.logprob, contexts[index][: len(targets)])
        return SamplerOutput(sampled, Logprobs(logprobs), Logprobs(prompt_logprobs))

    def _compute(self, req_slot, start, tokens, writes):
        """Check a request's cached rows, add its new ones to `writes`, and return their digests."""
        prefixes = self._hardware.prefixes
        context = self.memory.read_context(req_slot, start, prefixes) if start else np.zeros(0, int)
        digest = int(context[-1]) if start else 0
        new_digests = []
        for token in tokens:
            digest = model.extend_digest(digest, token)
            new_digests.append(digest)
        digests = np.append(context, new_digests)
        for length, digest in enumerate(new_digests, start + 1):
            prefixes[digest] = digests[:length]
        writes += self.memory.plan_writes(req_slot, start, digests)
        return new_digests

    def _start_transfer(self, rank, command):
        if isinstance(command, Scatter):
            located = self._verified.pop((rank, command.offset))
            return self._queue(partial(self.memory.scatter, rank, located), cost=0.05)
        located = self.memory.locate_chunk(rank, command.rank_chunk, command.offset)
        if isinstance(command, Gather) and command.after_step is not None:
            gathered = asyncio.create_task(self._gather_early(rank, command, located))
            place = self._queue(partial(asyncio.wait, [gathered]), cost=0)
            place.add_done_callback(asyncio.Future.exception)
            return gathered
        if isinstance(command, Gather):
            return self._queue(partial(self.memory.gather, rank, located), cost=0.05)
        assert isinstance(command, Fetch), command
        self._verified[rank, command.offset] = located
        return asyncio.create_task(self._fetch(rank, command, located))

    async def _gather_early(self, rank, command, located):
        step_id = command.after_step
        cached = asyncio.get_running_loop().create_future()
        condition = self._progress.when_cached(step_id, command.rank_chunk.cut.stop_layer)
        condition.add_done_callback(lambda _: cached.done() or cached.set_result(None))
        await cached
        condition.result()
        await self._spend(0.05)
        self.memory.gather(rank, located)
        is_early = not self._progress.when_cached(step_id, self._num_layers).done()
        self._hardware.counts["gather within a step"] += is_early

    async def _fetch(self, rank, command, located):
        """Read as NIXL does: with no way to cancel, and whatever the source holds by then."""
        hardware = self._hardware
        rng = hardware.rng
        fault = rng.choice(_READ_FAULTS) if rng.random() < hardware.read_fault_rate else None
        hardware.counts[fault or "read"] += 1
        is_late = fault == "late read"
        await asyncio.sleep(rng.uniform(1, 30) if is_late else rng.uniform(0, 0.02))
        for endpoint, ranges in command.reads:
            source, source_rank = hardware.endpoints[endpoint.name]
            while source.process.alive and not source.process.is_running:
                await asyncio.sleep(0.5)
            if fault == "failed read" or not source.process.alive:
                raise SpanError("the read failed")
            for byte_counts in ranges:
                remote, local, size = (count // WORD_BYTES for count in byte_counts)
                words = source.memory.staging[source_rank, remote : remote + size]
                self.memory.staging[rank, local : local + size] = words
        if fault == "damaged read" and located.size:
            self.memory.staging[rank, rng.choice(located[1].tolist())] ^= 1
        self.memory.verify(rank, located)
