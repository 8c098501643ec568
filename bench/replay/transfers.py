"""Simulated KV transfers, which follow engine/imports/importer.py and prefill/exporter.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ...cache.prefix import CacheHandle
from ...cache.request_blocks import RequestBlocks
from ...cache.span_size import span_bytes
from ...core.messages import Trace
from ...engine.scheduler.request import RequestStatus
from ...engine.step import MAX_CAPTURED_TOKENS
from ...prefill.policy import LayerwisePolicy, PrefillPolicy
from .requests import SimulatedRequest
from .store import SimulatedStore
from .timeline import Timer
from .worker import SimulatedWorker


class SimulatedSource(Protocol):
    """A place from which a request's span can come."""

    @property
    def limit(self) -> int:
        """The number of tokens that it is to supply."""
        ...

    def fill(
        self,
        receiver: SimulatedWorker,
        request: SimulatedRequest,
        on_done: Callable[[int], None],
    ) -> Callable[[], None] | None:
        """Begin to send a span, and return a function that cancels that, or None to refuse.

        `on_done` is called at a later event, with the number of tokens that nobody had to compute.
        """
        ...


class SimulatedImport:
    """Runs a request's KV import whenever it is admitted. A source that refuses is dropped."""

    def __init__(
        self, worker: SimulatedWorker, request: SimulatedRequest, sources: list[SimulatedSource]
    ) -> None:
        self._worker = worker
        self._request = request
        self._sources = sources
        self._cancel: Callable[[], None] | None = None
        # An upper bound on the hit. After a preemption, a source has what it computed before.
        self._num_cached = len(request.tokens)
        request.import_length = sources[0].limit if sources else 0
        request.on_progress = self._follow_status

    def ask_store(self, store: SimulatedStore | None) -> None:
        """Make the store the first source if it has the most. The request must have been added."""
        request = self._request
        if store is None or request.import_length == request.reusable_length:
            return
        source = store.look_up(self._worker, request, num_on_peer=request.import_length)
        if source:
            self._sources.insert(0, source)
            request.import_length = source.limit

    def _follow_status(self) -> None:
        request = self._request
        if self._cancel:
            self._cancel()
            self._cancel = None
            self._num_cached = min(self._num_cached, request.prefix.hit_on_arrival)
        if request.status is not RequestStatus.IMPORTING:
            return
        self._cancel = self._sources[0].fill(self._worker, request, self._finish)
        if self._cancel is None:
            del self._sources[0]
            self._worker.wake()
            self._worker.scheduler.requeue(request)
            request.import_length = self._sources[0].limit if self._sources else 0

    def _finish(self, num_cached: int) -> None:
        request = self._request
        self._cancel = None
        self._num_cached = min(self._num_cached, num_cached)
        request.output.trace = Trace(0.0, 0.0, 0.0, cached_tokens=self._num_cached)
        self._worker.wake()
        self._worker.scheduler.imported(request)
        if not request.policy.samples and request.import_length == len(request.tokens):
            request.on_prefilled()


@dataclass(frozen=True)
class SimulatedPeer:
    """Another worker as a source. It gives only what it has cached, unless it is to `compute`."""

    worker: SimulatedWorker
    limit: int
    compute: bool = False
    sources: tuple[SimulatedSource, ...] = ()  # Where it gets a prefix before it computes.
    store: SimulatedStore | None = None

    def fill(
        self,
        receiver: SimulatedWorker,
        request: SimulatedRequest,
        on_done: Callable[[int], None],
    ) -> Callable[[], None] | None:
        export = _Export(self, receiver, request, on_done)
        if not export.send_cached():
            if not self.compute:
                return None
            export.compute()
        return export.close


class _Export:
    """One span on its way from a peer. The sender holds its pages until the span has arrived."""

    def __init__(
        self,
        peer: SimulatedPeer,
        receiver: SimulatedWorker,
        request: SimulatedRequest,
        on_done: Callable[[int], None],
    ) -> None:
        self._peer = peer
        self._sender = peer.worker
        self._receiver = receiver
        self._request = request
        self._on_done = on_done
        self._start = request.prefix.stored_until
        self._began = receiver.timeline.now
        self._cache_handle: CacheHandle | None = None  # If the sender has it all.
        self._computing: SimulatedRequest | None = None  # If not.
        self._timer: Timer | None = None

    def send_cached(self) -> bool:
        """Pin the span's pages and send them, if they are all cached."""
        cache = self._sender.cache
        chain = self._request.chain
        hints = self._request.prefix.hints
        stop = self._peer.limit
        match = cache.match(chain, stop)
        if match.position < stop:
            return False
        cache_handle = CacheHandle(chain, RequestBlocks(cache.pool), hints.retention_priority)
        if not cache.resume(cache_handle, match, start=stop, stop=stop):
            return False
        self._cache_handle = cache_handle
        self._send(tail_bytes=0, num_cached=stop)
        return True

    def compute(self) -> None:
        """Have the sender compute the span, as a prefill-only request."""
        request = self._request
        self._computing = SimulatedRequest.create(
            request_id=request.id,
            chain=request.chain,
            hints=request.prefix.hints,
            policy=self._choose_policy(),
            max_tokens=0,
        )
        self._computing.on_prefilled = self._on_computed
        span_import = SimulatedImport(self._sender, self._computing, list(self._peer.sources))
        self._computing.on_progress = self._wrap_progress(self._computing)
        self._sender.add(self._computing)
        span_import.ask_store(self._peer.store)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._computing:
            computing = self._computing
            self._computing = None
            self._sender.remove(computing)
        if self._cache_handle:
            self._sender.wake()
            self._sender.cache.release(self._cache_handle)
            self._cache_handle.req_blocks.release()
            self._cache_handle = None

    def _choose_policy(self) -> PrefillPolicy:
        stop = self._peer.limit
        max_step_tokens = self._sender.config.limits.max_batch_tokens
        if max_step_tokens <= MAX_CAPTURED_TOKENS:
            return PrefillPolicy(self._start, stop)
        hit = self._sender.cache.match(self._request.chain, stop).position
        return LayerwisePolicy(
            num_cached=max([hit, *(source.limit for source in self._peer.sources)]),
            stop=stop,
            min_step_tokens=MAX_CAPTURED_TOKENS + 1,
            max_step_tokens=max_step_tokens,
        )

    def _wrap_progress(self, computing: SimulatedRequest) -> Callable[[], None]:
        """Notice a request that finds all its tokens cached on admission, and so gets no step."""
        follow_import = computing.on_progress
        assert follow_import

        def on_progress() -> None:
            follow_import()
            if computing.status is RequestStatus.WAITING and self._timer:  # It was preempted.
                self._timer.cancel()
                self._timer = None
            has_all = computing.num_scheduled == len(computing.tokens)
            if has_all and computing.prefix.computed_from >= len(computing.tokens):
                self._on_computed()

        return on_progress

    def _on_computed(self) -> None:
        """Send the rest. What earlier steps computed, and a large step's earlier layers, left."""
        computing = self._computing
        stop = self._peer.limit
        if computing is None or self._timer or computing.num_scheduled < stop:
            return  # It was cancelled or preempted while its last step ran.
        first = max(self._start, computing.last_chunk_start)
        tail_bytes = int(span_bytes(self._sender.config.group_reports, first, stop))
        if stop - computing.last_chunk_start > MAX_CAPTURED_TOKENS:
            tail_bytes //= self._sender.config.groups[0].parallel.num_layers
        self._send(tail_bytes, num_cached=computing.cached_tokens)

    def _send(self, tail_bytes: int, num_cached: int) -> None:
        """Book the receiver's link. `tail_bytes` cannot have left before now."""
        receiver = self._receiver
        config = receiver.config
        num_bytes = int(span_bytes(config.group_reports, self._start, self._peer.limit))
        speed = min(config.bytes_per_second, self._sender.config.bytes_per_second)
        receiver.link_free_at = max(receiver.link_free_at, self._began) + num_bytes / speed
        arrival = max(receiver.link_free_at, receiver.timeline.now + tail_bytes / speed)

        def finish() -> None:
            source = self._request.prefix.hints.source
            if self._cache_handle and not self._peer.compute:
                self._cache_handle.moves_away = bool(source and source.moves)
            receiver.totals.received_bytes += num_bytes
            self.close()
            self._on_done(num_cached)

        self._timer = receiver.timeline.call_at(arrival + config.transfer_seconds, finish)
