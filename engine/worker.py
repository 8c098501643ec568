"""The engine's loop: schedule a step, execute it, and apply its result.

Prefill and decode are policies over this one Worker. A worker lives on one event loop, together
with its KV transfers and its gRPC server, so none of its state needs a lock. Only the rank's device
queue and the transport run on other threads.
"""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..cache.keys import UNIT, KeyChain
from ..cache.pool import PagePool
from ..cache.prefix import PrefixCache
from ..cache.retention import default_state_interval
from ..core.grammar import GrammarCompiler
from ..core.messages import CacheEvent, Failure
from ..transfer.snapshot.save import SnapshotContext
from ..transfer.span.span import Span
from ..transfer.staging.allocator import StagingAllocator
from ..transfer.staging.commands import TransferCommand
from ..transfer.transport.base import StagingEndpoint
from . import outputs
from .config import WorkerConfig
from .executor.executor import Executor
from .grammar_masks import GrammarMasks
from .rate import RateMeter
from .scheduler.batch import ScheduledBatch
from .scheduler.images import ImagePolicy
from .scheduler.prefix_policy import PrefixCachePolicy
from .scheduler.proposers import build_proposer
from .scheduler.request import Request, RequestStatus
from .scheduler.scheduler import Scheduler
from .scheduler.speculator import Speculator
from .step import CopyPages, SamplerOutput, SchedulerOutput
from .store import WorkerStore
from .tower_loader import TowerLoader
from .watchdog import DEFAULT_HANG_SECONDS, SLOWEST_FLOPS, StepHangError, StepWatchdog

# The tokens whose arithmetic takes as long as reading 16-bit weights, by device type.
_FREE_TOKENS = {"cpu": 6, "cuda": 150}


class _QueuedStep(NamedTuple):
    """A step in the ranks' queues."""

    batch: ScheduledBatch
    outputs: asyncio.Future[list[SamplerOutput | None]]  # By rank.
    copies: asyncio.Future[Any] | None  # The page copies that were queued right behind it.


class Worker:
    """One data-parallel replica of the model: a scheduler, a prefix cache and their ranks."""

    def __init__(self, config: WorkerConfig, executor: Executor) -> None:
        self.config = config
        self.executor = executor
        self.cache = PrefixCache(
            PagePool(config.groups, executor.rank.cache_size),
            host_size=config.settings.host_cache_size,
            watermark=config.settings.host_watermark,
            with_tokens=config.options.events_with_tokens,
        )
        # The meta device stands for a GPU, when launches are only counted.
        device_type = "cpu" if executor.rank.ops.device.type == "cpu" else "cuda"
        tower = executor.rank.tower if config.vision else None
        self.tower_loader = TowerLoader(tower, self.wake, self.fail) if tower else None
        self.scheduler = _build_scheduler(config, self.cache, device_type, self.tower_loader)
        self.staging_allocator = StagingAllocator(config.staging_size, config.groups)
        self.counters = self.scheduler.counters
        self.store: WorkerStore | None = None
        if config.options.store.dir:
            self.store = WorkerStore(config, self.snapshot_context(), self.counters)
            self.scheduler.prefix_policy.write_behind = self.store.write_behind
        self.prompt_rate = RateMeter()  # In tokens.
        self.import_rate = RateMeter()  # In bytes.
        self.event_listeners: list[Callable[[list[CacheEvent]], None]] = []
        self.stop_reason: str | None = None
        self.grammar_masks = GrammarMasks(_build_grammar_compiler(config), self.wake, self.fail)
        self._in_flight: deque[_QueuedStep] = deque()
        self._step_ids = itertools.count(1)
        self._busy_since = 0.0  # When the ranks began the oldest step in flight.
        spec = config.source.spec
        self._watchdog = StepWatchdog(
            min_seconds=config.options.hang_seconds or DEFAULT_HANG_SECONDS[device_type],
            free_tokens=_FREE_TOKENS[device_type],
            # A layer has about 16 weights for each square of the hidden size.
            token_flops=2 * 16 * len(spec.layers) * spec.hidden_size**2,
            slowest_flops=SLOWEST_FLOPS[device_type],
        )
        self._wakeup = asyncio.Event()
        executor.on_failure = self.wake

    @property
    def pool(self) -> PagePool:
        return self.cache.pool

    def wake(self) -> None:
        """Run the loop again, since something has changed that may let a request go on."""
        self._wakeup.set()

    def add(self, request: Request) -> None:
        request.times.arrived = time.monotonic()
        self.scheduler.add(request)
        self.wake()
        if self.stop_reason:
            self.fail(request, self.stop_reason)
        elif request.images and not self.scheduler.image_policy:
            self.fail(request, "this worker takes no images")
        elif request.sampling.grammar:
            self.grammar_masks.update(request, request.output.num_earlier_tokens)

    def remove(self, request: Request) -> None:
        """End a request in any status, and free what it holds."""
        self.scheduler.remove(request)
        self.wake()
        if request.on_progress:
            request.on_progress()

    def fail(self, request: Request, message: str) -> None:
        """End a request with an error, and leave nothing more of it in the prefix cache."""
        request.prefix.enabled = False
        self.remove(request)
        request.emit(Failure(request.id, message))

    def pause(self, request: Request, then: Callable[[], None]) -> None:
        """Remove a request once its pending tokens are out, and leave its cache for a peer."""
        request.output.on_close = request.output.on_close or then
        self._close_if_settled(request)
        self.wake()

    def imported(self, request: Request) -> None:
        """Let a request run, now that all of its span is verified and queued for its pages."""
        self.scheduler.imported(request)
        self.wake()

    def restart(self, request: Request, import_length: int) -> None:
        """Drop whatever a request has imported, and admit it again."""
        self.scheduler.requeue(request)
        request.import_length = import_length
        self.wake()

    def describe_span(self, chain: KeyChain, stop: int, starts: tuple[int, int] = (0, 0)) -> Span:
        """Describe a chain's span up to `stop`. `starts` is as `PrefixState.import_starts`."""
        start, window_start = starts
        return Span(
            groups=self.config.groups,
            fingerprint=self.config.identity,
            token_hash=chain.key(stop).hex(),
            stop=stop,
            start=start,
            window_start=window_start,
        )

    def snapshot_context(self) -> SnapshotContext:
        """Return what is needed to write this worker's cache to files, and to read it back."""
        return SnapshotContext(
            cache=self.cache,
            staging_allocator=self.staging_allocator,
            executor=self,
            model=self.config.identity,
            roundings=self.config.roundings,
            on_release=self.wake,
        )

    def publish_events(self) -> None:
        """Tell the listeners what has changed in the prefix cache."""
        events = self.cache.take_events()
        if events:
            for listener in self.event_listeners:
                listener(events)

    # The next three make the worker a TransferExecutor. A transfer reaches the ranks through them,
    # so that it comes after the page copies that the prefix cache has asked for.

    @property
    def endpoints(self) -> list[StagingEndpoint]:
        return self.executor.endpoints

    def execute_transfer(self, commands: Sequence[TransferCommand]) -> asyncio.Future[Any]:
        self.flush_copies()
        return self.executor.execute_transfer(commands)

    async def ping(self) -> None:
        await self.executor.ping()

    def flush_copies(self) -> asyncio.Future[Any] | None:
        """Queue the prefix cache's page copies, and announce its new entries once they have run."""
        copies = self.cache.take_copies()
        new_entries = self.cache.take_unannounced()
        if not (copies or new_entries):
            return None

        def announce(job: asyncio.Future[Any]) -> None:
            if not job.cancelled() and job.exception() is None:
                self.cache.announce(new_entries)
                self.publish_events()

        job = self.executor.execute(CopyPages(copies))
        job.add_done_callback(announce)
        return job

    async def run(self) -> None:
        """Serve until cancelled, or until a step fails. Either way, every request is told."""
        tasks = [asyncio.create_task(self._watch_for_hangs())]
        if self.store:
            tasks.append(asyncio.create_task(self.store.writer.run()))
        try:
            while True:
                await self._wakeup.wait()
                self._wakeup.clear()
                self._apply_finished_steps()
                self.grammar_masks.start_jobs()
                if self.executor.failure:
                    raise self.executor.failure
                advanced = self._may_queue_step() and self._schedule_step()
                self.grammar_masks.start_jobs()
                self.publish_events()
                if advanced:
                    self.wake()
                    # Let an export queue its gather behind this step, and not behind the next.
                    await asyncio.sleep(0)
        except BaseException as error:
            cause = "" if isinstance(error, asyncio.CancelledError) else f": {error!r}"
            self.stop_reason = f"the worker has stopped{cause}"
            for request in [*self.scheduler.running, *self.scheduler.waiting]:
                self.fail(request, self.stop_reason)
            raise
        finally:
            for task in tasks:
                task.cancel()
            self.grammar_masks.close()

    async def _watch_for_hangs(self) -> None:
        """Fail the worker if its ranks hang. While no step is queued, an empty job is watched."""
        probe = None
        try:
            while True:
                if self._in_flight:
                    batch, step_outputs, copies = self._in_flight[0]
                    job = copies if copies and step_outputs.done() else step_outputs
                    await self._watchdog.tick(job, batch.step)
                    continue
                # A KV transfer's kernels can hang too, and the probe then waits behind them.
                if probe is None or probe.done():
                    probe = self.executor.execute(CopyPages([]))
                    # Waking the loop here would hide any wake-up that is lost elsewhere.
                    probe.add_done_callback(lambda job: job.cancelled() or job.exception())
                await self._watchdog.tick(probe, SchedulerOutput())
        except StepHangError as error:
            self.executor.failure = self.executor.failure or error
            self.wake()

    def _may_queue_step(self) -> bool:
        """Keep one step running on each pipeline stage, and one queued.

        More would delay new requests. The queued one waits for any masks that are about to come,
        so that their requests need not sit it out.
        """
        num_stages = self.scheduler.num_stages
        if self.grammar_masks.expects_masks_soon:
            return len(self._in_flight) < num_stages
        return len(self._in_flight) <= num_stages

    def _schedule_step(self) -> bool:
        """Schedule and queue one step. Return whether any request has made progress."""
        batch = self.scheduler.schedule(self.prompt_rate.per_second)
        self.flush_copies()
        if batch.proposal:
            self._queue_step(batch.proposal)
        if batch.requests:
            self._queue_step(batch)
        for request in batch.unchecked_drafts:
            self.grammar_masks.check_drafts(request)
        for request in batch.progressed:
            if request.status is RequestStatus.WAITING:
                self._close_if_settled(request)
            if request.on_progress:
                request.on_progress()
        return bool(batch.requests or batch.progressed or batch.proposal)

    def _queue_step(self, batch: ScheduledBatch) -> None:
        now = time.monotonic()
        batch.step.id = next(self._step_ids)
        for request in batch.requests:
            if not request.times.started:
                request.times.started = now
            if not request.policy.samples:
                request.steps.append((request.num_scheduled, batch.step.id))
        if not self._in_flight:
            self._busy_since = now
        step_outputs = self.executor.execute(batch.step)
        step_outputs.add_done_callback(self._on_step_done)
        self.scheduler.queued(batch)
        copies = self.flush_copies()
        if copies:
            copies.add_done_callback(self._on_step_done)
        self._in_flight.append(_QueuedStep(batch, step_outputs, copies))

    def _on_step_done(self, job: asyncio.Future[Any]) -> None:
        if not job.cancelled():
            job.exception()  # Only the first failure is raised, since the others follow from it.
        self.wake()

    def _apply_finished_steps(self) -> None:
        while self._in_flight:
            batch, step_outputs, copies = self._in_flight[0]
            if not step_outputs.done():
                return
            output = step_outputs.result()[-1]  # Only the last stage samples.
            if copies:
                if not copies.done():
                    return
                copies.result()
            self._in_flight.popleft()
            self._apply_step(batch, output)

    def _apply_step(self, batch: ScheduledBatch, output: SamplerOutput | None) -> None:
        step = batch.step
        now = time.monotonic()
        if max(step.num_scheduled) >= UNIT and not step.num_proposals:
            self.prompt_rate.add(len(step.token_ids), now - self._busy_since)
        self._watchdog.record(step, now - self._busy_since)
        self._busy_since = now
        for request in batch.requests:
            request.times.computed = now
        if output and step.num_proposals:
            self._apply_proposals(batch, output)
        elif output:
            self._apply_samples(batch, output)
        for request in batch.requests:
            if request.output.on_close:
                self._close_if_settled(request)

    def _apply_proposals(self, batch: ScheduledBatch, output: SamplerOutput) -> None:
        assert self.scheduler.speculator
        proposals = batch.split_proposals(output.tokens)
        for request, drafts in zip(batch.requests, proposals, strict=True):
            self.scheduler.speculator.on_proposed(request, drafts)

    def _apply_samples(self, batch: ScheduledBatch, output: SamplerOutput) -> None:
        outputs.record_prompt_logprobs(batch, output)
        for request, rows, num_drafts in batch.accepted_rows(output.tokens):
            request.num_pending_tokens -= 1
            if request.status is not RequestStatus.FINISHED:
                self._emit_tokens(request, output, rows, num_drafts)

    def _emit_tokens(
        self, request: Request, output: SamplerOutput, rows: Sequence[int], num_drafts: int
    ) -> None:
        for row in rows:
            if output.tokens[row] < 0:
                self.fail(request, "the model's logits were not finite")
                return
            message = outputs.append_token(request, output, row)
            if message.finish:
                # No draft ends an answer, so this is the last row. The token is held back until
                # the answer is cached, so that the next turn finds it.
                request.output.on_close = partial(request.emit, message)
            else:
                request.emit(message)
        if request.output.constraint and not request.output.on_close:
            self.grammar_masks.update(request, num_new_tokens=len(rows))
        if num_drafts:
            self.scheduler.verified(request, num_drafts, num_accepted=len(rows) - 1)

    def _close_if_settled(self, request: Request) -> None:
        """Remove a finished or pausing request, once its cache stands before its last token."""
        on_close = request.output.on_close
        if not on_close or request.status is RequestStatus.FINISHED or request.num_unscheduled:
            return
        in_flight = request.num_pending_tokens or request.spec.base is not None
        if in_flight and not request.finish_reason:
            return
        self.remove(request)
        self.publish_events()
        on_close()


def _build_grammar_compiler(config: WorkerConfig) -> GrammarCompiler:
    tokenizer_json = config.tokenizer_json
    source = (lambda: tokenizer_json) if tokenizer_json else config.source.folder
    return GrammarCompiler(source, config.source.spec.vocab_size)


def _build_scheduler(
    config: WorkerConfig, cache: PrefixCache, device_type: str, tower_loader: TowerLoader | None
) -> Scheduler:
    interval = config.options.state_interval
    if interval is None:
        interval = default_state_interval(config.groups)
    prefix_policy = PrefixCachePolicy(cache, config.identity, interval)
    speculator = None
    if config.options.speculation.method != "none":
        draft_specs = [spec for layer in config.draft_caches for spec in layer]
        speculator = Speculator(
            proposer=build_proposer(config),
            prefix_policy=prefix_policy,
            max_drafts=config.max_drafts,
            free_tokens=_FREE_TOKENS[device_type],
            drafter_has_state=any(spec.reach == "recurrent" for spec in draft_specs),
        )
    image_policy = None
    if config.vision and tower_loader:
        image_policy = ImagePolicy(config.vision.spec, tower_loader.require)
    return Scheduler(
        prefix_policy,
        max_running=config.max_running,
        max_batch_tokens=config.max_batch_tokens,
        num_stages=config.parallel.pp,
        speculator=speculator,
        image_policy=image_policy,
    )
