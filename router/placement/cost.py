"""How long each worker would take to compute one prompt, or to receive its KV cache."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from ...cache.span_size import span_bytes
from ...core.messages import PrefixSource
from ...core.settings import RouterSettings
from .load import LoadTable, cheapest
from .prefix_index import Hits, IndexMatch

_LOCAL_SLOWDOWN = 2.0  # a decode worker computes prompts only between its decode steps
# An idle decode worker may compute for this many times `local_prefill_ms`. For a longer prompt, a
# KV transfer adds little to the wait.
_IDLE_BUDGET_FACTOR = 8
_MIN_PULL_SECONDS = 0.005
_HOST_BYTES_PER_SECOND = 10e9


class PendingPrefix(Struct, frozen=True):
    """A prefix that a worker will have cached once it has computed its queue."""

    slot: int
    length: int


class CostEstimate:
    """One prompt's seconds on every worker. It is valid until the load table next changes.

    Three columns give a prefix length for each slot, and each is at least the one before:

    - `cached`: what the worker can resume from now;
    - `local_hit`: what it can resume from when the prompt's turn comes;
    - `compute_start`: where it would start to compute, after a pull from `source` or a read from
      the store if that pays. `pull_start` is the same without the store.

    `compute_seconds` and `receive_seconds` are the two ways in which it can get what it lacks.
    """

    def __init__(
        self,
        load: LoadTable,
        settings: RouterSettings,
        prompt_length: int,
        match: IndexMatch,
        pending: PendingPrefix | None,
        num_stored: int = 0,
    ) -> None:
        self._load = load
        self._settings = settings
        self.num_tokens = prompt_length - 1  # a KV transfer covers all but the last token
        self.cached = load.to_column(match.resumable)
        self.longest_hit = match.resumable[0][0] if match.resumable else 0
        self.local_hit = self.cached
        if pending:
            self.local_hit = self.cached.copy()
            self.local_hit[pending.slot] = max(self.cached.item(pending.slot), pending.length)
        self.compute_start = self.local_hit
        self.source = self._find_source(match.resumable)

        missing_bytes = span_bytes(load.groups, self.cached, self.num_tokens)
        self.receive_seconds = missing_bytes / load.bandwidth.by_slot
        self.compute_seconds = (self.num_tokens - self.local_hit) / load.prefill_speed.by_slot
        if self.source:
            self._consider_pull(self.source.position)
        self.pull_start = self.compute_start
        if num_stored:
            self._consider_store(num_stored)
        if match.on_device is not match.resumable:
            host_bytes = span_bytes(load.groups, load.to_column(match.on_device), self.cached)
            host_seconds = host_bytes / _HOST_BYTES_PER_SECOND
            self.receive_seconds += host_seconds
            self.compute_seconds += host_seconds

    def local_prefill_reason(self, decode: int, prefill: int) -> str | None:
        """Return why slot `decode` should compute the prompt in place of `prefill`, or None."""
        load = self._load
        speeds = load.prefill_speed.by_slot
        budget = self._settings.local_prefill_ms / 1000
        decode_queue = load.queued_tokens.item(decode) / speeds.item(decode)
        num_uncached = self.num_tokens - self.compute_start.item(decode)
        if decode_queue + num_uncached / speeds.item(decode) <= budget:
            return "the rest is short"

        local = self.compute_seconds.item(decode)
        prefill_queue = load.queued_tokens.item(prefill) / speeds.item(prefill)
        disaggregated = prefill_queue + self.compute_seconds.item(prefill)
        disaggregated += self.receive_seconds.item(decode)
        is_idle = not load.num_running.item(decode)
        if is_idle and local <= min(_IDLE_BUDGET_FACTOR * budget, disaggregated + budget):
            return "the rest is short, and would delay no answer"
        if _LOCAL_SLOWDOWN * (decode_queue + local) < disaggregated:
            return "prefill is the bottleneck" if prefill_queue else "a KV transfer is slower"
        return None

    def _find_source(self, hits: Hits) -> PrefixSource | None:
        """Return the longest prefix that a peer can send, from the least busy that has it."""
        load = self._load
        for length, workers in hits:
            senders = workers & load.transport_bits
            if senders.bit_count() == 1:
                return PrefixSource(load.peers[senders.bit_length() - 1], length)
            if senders:
                can_send = load.has_transport & (self.cached == length)
                slot = cheapest(load.queued_tokens + load.num_running, can_send)
                return PrefixSource(load.peers[slot], length)
        return None

    def _consider_pull(self, length: int) -> None:
        """Use the source's prefix of `length` tokens wherever it is longer, and a pull pays."""
        load = self._load
        speed = load.prefill_speed.by_slot
        seconds_with_pull = span_bytes(load.groups, self.local_hit, length) / load.bandwidth.by_slot
        seconds_with_pull += _MIN_PULL_SECONDS
        seconds_with_pull += (self.num_tokens - length) / speed
        pulls = seconds_with_pull < self.compute_seconds
        if self._settings.disaggregate == "always":
            pulls |= load.in_rotation["prefill"] & (self.local_hit < length)
        pulls &= load.has_transport
        self.compute_start = np.where(pulls, length, self.local_hit)
        self.compute_seconds = np.where(pulls, seconds_with_pull, self.compute_seconds)

    def _consider_store(self, length: int) -> None:
        """Use the store's prefix of `length` tokens wherever it is longer, and a read pays."""
        is_longer = self.compute_start < length
        if not np.count_nonzero(is_longer):
            return  # This is usual, since a prefix that is in use is in some worker's cache too.
        load = self._load
        read_seconds = span_bytes(load.groups, self.local_hit, length) / load.store_speed.by_slot
        seconds_with_read = _MIN_PULL_SECONDS + read_seconds
        seconds_with_read += (self.num_tokens - length) / load.prefill_speed.by_slot
        reads = is_longer & (seconds_with_read < self.compute_seconds)
        reads &= ~load.is_producer
        self.compute_start = np.where(reads, length, self.compute_start)
        self.compute_seconds = np.where(reads, seconds_with_read, self.compute_seconds)
