"""Exports the span that a peer asks for, and computes whatever of it is not cached."""

from __future__ import annotations

import asyncio
import bisect
import math
import time
from collections.abc import Sequence

from ..cache.keys import KeyChain, TokenChain
from ..cache.prefix import CacheHandle
from ..cache.request_blocks import RequestBlocks
from ..core.messages import Failure, SamplingParams, Token
from ..core.prompt import Prompt
from ..engine.imports.importer import SpanImport
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import PrefixState, Request, RequestStatus
from ..engine.worker import Worker
from ..transfer.protocol import Pull, Refusal, TransferStream
from ..transfer.span.manifest import SpanError
from .policy import LayerwisePolicy, PrefillPolicy
from .sender import Sender


class Exporter:
    """Serves a worker's Export calls."""

    def __init__(self, peers: Peers) -> None:
        self._worker = peers.worker
        self._peers = peers

    async def export(self, stream: TransferStream) -> None:
        """Serve one KV transfer. Cancelling it frees its pages and its staging."""
        worker = self._worker
        pull = await stream.read()
        if not isinstance(pull, Pull):
            return
        problem = self._find_problem(pull)
        if problem:
            await stream.write(Refusal(problem))
            return
        # The span is named by the tokens that were asked for, whatever the router has hinted.
        chain = TokenChain(worker.config.identity, pull.prompt)
        cached = CachedExport.of(worker, chain, pull.hints.retention_priority, counted=pull.compute)
        if not (cached or pull.compute):
            await stream.write(Refusal(f"these {len(chain)} tokens are not cached here"))
            return
        if cached and not pull.compute and pull.hints.source and pull.hints.source.moves:
            cached.mark_moved()
        source = cached or PrefillExport(self._peers, pull, chain)
        try:
            sender = Sender(
                stream,
                pull,
                worker.staging_allocator,
                executor=worker,
                deadlines=self._peers.deadlines,
            )
            await sender.send(worker.describe_span(chain, len(chain), pull.starts), source)
        finally:
            source.release()

    def _find_problem(self, pull: Pull) -> str | None:
        config = self._worker.config
        tokens = pull.prompt.tokens
        if not 0 < len(tokens) <= config.max_model_len:
            return f"{len(tokens)} tokens, expected 1 to {config.max_model_len}"
        if min(tokens) < 0 or max(tokens) >= config.source.spec.vocab_size:
            return "a token is outside the vocabulary"
        start, window_start = pull.starts
        if not 0 <= window_start <= start <= len(tokens):
            return f"a span of {len(tokens)} tokens cannot start at {pull.starts}"
        return self._find_image_problem(pull.prompt) if pull.compute else None

    def _find_image_problem(self, prompt: Prompt) -> str | None:
        """Check what would otherwise fail a step, and with it the worker."""
        vision = self._worker.config.vision
        previous_stop = 0
        for image in prompt.images:
            if vision is None:
                return "this worker takes no images"
            spec = vision.spec
            if min(image.rows, image.columns) < 1 or image.offset < previous_stop:
                return f"{image} is empty, or out of order"
            if len(image.pixels) != math.prod(spec.pixel_shape(image)):
                return f"{image} has {len(image.pixels)} bytes of pixels"
            if spec.bidirectional and image.stop > len(prompt.tokens):
                return f"{image} can be computed only as a whole"
            previous_stop = image.stop
        return None


class CachedExport:
    """An ExportSource of pages that are already cached, and pinned while they are sent.

    It takes no request slot and never queues. Otherwise two workers with all their slots taken
    could each wait for the other's cache for good.
    """

    breaks: Sequence[int] = ()
    by_layer = False

    def __init__(self, worker: Worker, cache_handle: CacheHandle) -> None:
        self.req_blocks = cache_handle.req_blocks
        self._worker = worker
        self._cache_handle = cache_handle
        self._began = time.monotonic()

    @classmethod
    def of(
        cls, worker: Worker, chain: KeyChain, retention_priority: float, counted: bool = False
    ) -> CachedExport | None:
        """Pin a chain's pages, if all are cached and are on the device or can get there now.

        With `counted`, the worker's counters record it as a cache hit.
        """
        match = worker.cache.match(chain, len(chain))
        if match.position < len(chain):
            return None
        cache_handle = CacheHandle(chain, RequestBlocks(worker.pool), retention_priority)
        if not worker.cache.resume(cache_handle, match, start=len(chain), stop=len(chain)):
            return None
        if counted:
            worker.scheduler.count_hit(match)
        return cls(worker, cache_handle)

    def is_computed(self, num_tokens: int) -> bool:
        return True

    def computing_step(self, num_tokens: int) -> None:
        return None

    async def wait_for_progress(self) -> None:
        raise AssertionError("all the tokens of a cached export are computed")

    def compute_stats(self) -> tuple[float, float, int]:
        return 0.0, time.monotonic() - self._began, len(self._cache_handle.chain)

    def mark_moved(self) -> None:
        """Let the prefix be evicted soon, since its conversation goes on at the receiver."""
        self._cache_handle.moves_away = True

    def release(self) -> None:
        self._worker.cache.release(self._cache_handle)
        self.req_blocks.release()
        self._worker.wake()


class PrefillExport:
    """An ExportSource whose pages a prefill-only request is computing."""

    def __init__(self, peers: Peers, pull: Pull, chain: KeyChain) -> None:
        self._worker = peers.worker
        self._progress = asyncio.Event()
        self._failure = "the request was dropped"
        sources = peers.cached_sources(pull.hints, len(pull.prompt.tokens))
        policy = self._choose_policy(pull, chain, num_imported=sources[0].limit if sources else 0)
        self.breaks: Sequence[int] = policy.chunk_ends
        self.by_layer = policy.by_layer
        self._request = Request(
            id=pull.request_id,
            tokens=pull.prompt.tokens,
            sampling=SamplingParams(max_tokens=0),
            policy=policy,
            emit=self._on_failure,
            on_progress=self._on_progress,
            prefix=PrefixState(pull.prompt.salt, pull.hints),
            images=pull.prompt.images,
        )
        self._import = SpanImport(self._worker, self._request, sources, self._progress.set)
        self._worker.add(self._request)
        self.req_blocks = self._request.req_blocks

    def is_computed(self, num_tokens: int) -> bool:
        return self._request.num_scheduled >= num_tokens

    def computing_step(self, num_tokens: int) -> int | None:
        steps = self._request.steps
        index = bisect.bisect_left(steps, num_tokens, key=lambda step: step[0])
        return steps[index][1] if index < len(steps) else None

    async def wait_for_progress(self) -> None:
        if self._request.status is RequestStatus.FINISHED:
            raise SpanError(self._failure)
        self._progress.clear()
        await self._progress.wait()

    def compute_stats(self) -> tuple[float, float, int]:
        request = self._request
        now = time.monotonic()
        ended = request.times.computed or now
        began = request.times.started or ended
        num_cached = min(request.prefix.computed_from, len(request.tokens))
        return ended - began, now - ended, num_cached

    def release(self) -> None:
        self._worker.remove(self._request)

    def _choose_policy(self, pull: Pull, chain: KeyChain, num_imported: int) -> PrefillPolicy:
        config = self._worker.config
        stop = len(chain)
        if config.max_batch_tokens < config.options.min_layerwise_tokens:
            return PrefillPolicy(start=pull.starts[0], stop=stop)
        return LayerwisePolicy(
            num_cached=max(self._worker.cache.match(chain, stop).position, num_imported),
            stop=stop,
            min_step_tokens=config.options.min_layerwise_tokens,
            max_step_tokens=config.max_batch_tokens,
        )

    def _on_progress(self) -> None:
        self._import.follow_status()
        self._progress.set()

    def _on_failure(self, message: Token | Failure) -> None:
        assert isinstance(message, Failure)
        self._failure = message.message
