"""Times the placement of a 32,768-token prompt among 1,000 workers with full, changing caches."""

from __future__ import annotations

import gc
import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from ...cache.keys import UNIT, TokenChain, describe_stored_prefix
from ...core.messages import BlockRemoved, BlockStored, GroupReport, Peer, Tier, WorkerRates
from ...core.prompt import Prompt
from ...core.settings import RouterSettings
from ...router.placement.policy import PlacementPolicy
from ...router.placement.route import Route
from ..replay.simulator import idle_report
from .suite import Figure

_PROMPT_TOKENS = 32_768
_SYSTEM_TOKENS = 2048
_STATE_INTERVAL = 4096
_BATCH = 250
_PROMPT_SPEED = 2000
_BANDWIDTH = 1e9
_FULL = GroupReport(
    "full", layers=10, block_size=16, page_bytes=0, pages_in_use=0, span_bytes_per_token=20 << 10
)
_STATE = GroupReport(
    "state",
    layers=30,
    block_size=16,
    page_bytes=0,
    pages_in_use=0,
    reach="recurrent",
    span_fixed_bytes=61 << 20,
)


class _Case(NamedTuple):
    groups: list[GroupReport]
    tiers: list[Tier]
    has_store: bool = False


_CASES = {
    "hybrid": _Case([_FULL, _STATE], ["device"]),
    "attention": _Case([_FULL], ["device"]),
    "hybrid with a host tier and a store": _Case(
        [_FULL, _STATE], ["device", "host"], has_store=True
    ),
}


class _Cluster:
    """A placement policy, and the cache events of imaginary workers.

    Every worker has the system prompt cached. After it, nine in ten have a conversation of their
    own. The rest share one document, each up to a different length, which is the hardest lookup.
    With a host tier, each worker has a second such text there. A store gets every text.
    """

    def __init__(self, num_workers: int, case: _Case) -> None:
        self.placement = PlacementPolicy(RouterSettings())
        self._is_hybrid = _STATE in case.groups
        self._tiers = case.tiers
        self._has_store = case.has_store
        self._random = random.Random(0)
        self._system = self._random_tokens(_SYSTEM_TOKENS)
        self._document = self._random_tokens(_PROMPT_TOKENS - _SYSTEM_TOKENS)
        self._peers = [Peer("prefill" if n % 2 else "decode", n, "") for n in range(num_workers)]
        self._cached: dict[tuple[Peer, Tier], tuple[int, int]] = {}  # a text's id, and its length
        self._num_texts = 0
        self._running = deque[Route]()
        report = idle_report(case.groups, cache_tokens=_PROMPT_TOKENS, transport="nixl")
        for peer in self._peers:
            self.placement.add(peer, report)
            for tier in case.tiers:
                self._send_update(peer, tier)

    @property
    def capacity(self) -> int:
        """The number of units and saved states that all the caches can hold."""
        num_states = _PROMPT_TOKENS // _STATE_INTERVAL + 1 if self._is_hybrid else 0
        return len(self._cached) * (_PROMPT_TOKENS // UNIT + num_states)

    def time_prompts(self, rounds: int, batch: int) -> tuple[list[float], list[float]]:
        """Return each prompt's milliseconds to hash and to place. Caches change between batches."""
        hash_ms = []
        place_ms = []
        for first in range(0, rounds, batch):
            count = min(batch, rounds - first)
            for peer in self._random.choices(self._peers, k=count):
                self._send_update(peer, self._random.choice(self._tiers))
            chains = [TokenChain("", Prompt(self._random_prompt())) for _ in range(count)]
            hash_ms += [_timed(chain.key, _PROMPT_TOKENS)[0] for chain in chains]
            gc.collect(1)  # or the collector's walk through these lists of tokens would be timed
            for chain in chains:
                milliseconds, route = _timed(self.placement.place, chain)
                place_ms.append(milliseconds)
                self._running.append(route)
                if len(self._running) > len(self._peers) // 4:
                    self.placement.mark_finished(self._running.popleft())
        return hash_ms, place_ms

    def _random_prompt(self) -> list[int]:
        """Return a prompt that continues a cached text, or shares only the system prompt."""
        peer = self._random.choice(self._peers)
        text_id, length = self._cached[peer, self._random.choice(self._tiers)]
        num_shared = self._random.choice((_SYSTEM_TOKENS, length, length))
        prefix = self._text(text_id)[:num_shared]
        return [*prefix, self._random.getrandbits(31), *self._document][:_PROMPT_TOKENS]

    def _send_update(self, peer: Peer, tier: Tier) -> None:
        """Have a worker report new speeds, and another text in place of the one in a tier."""
        factor = self._random.uniform(0.9, 1.1)
        self.placement.set_rates(peer, WorkerRates(factor * _PROMPT_SPEED, factor * _BANDWIDTH))
        if (peer, tier) in self._cached:
            stored = self._stored_events(self._chain(*self._cached[peer, tier]), tier)
            removed = [BlockRemoved(event.keys, event.groups, event.tier) for event in stored]
            self.placement.apply_events(peer, removed)
        self._num_texts += 1
        text_id = self._num_texts
        length = _PROMPT_TOKENS - self._random.randrange(100, 600)
        if self._random.random() < 0.1:
            text_id = 0  # the shared document
            length = self._random.randrange(_SYSTEM_TOKENS + UNIT, _PROMPT_TOKENS)
        self._cached[peer, tier] = (text_id, length)
        chain = self._chain(text_id, length)
        self.placement.apply_events(peer, self._stored_events(chain, tier))
        if self._has_store:
            ends = [_SYSTEM_TOKENS, length]
            self.placement.add_stored(
                describe_stored_prefix(chain, length, ends, self._num_texts, evicted_until=0)
            )

    def _stored_events(self, chain: TokenChain, tier: Tier) -> list[BlockStored]:
        length = len(chain)
        keys = chain.keys[1:]
        if length % UNIT:
            keys.append(chain.key(length))
        events = [BlockStored(chain.keys[0], 0, length, keys, groups=(0,), tier=tier)]
        if self._is_hybrid:
            for stop in (_SYSTEM_TOKENS, *range(_STATE_INTERVAL, length, _STATE_INTERVAL), length):
                start = (stop - 1) // UNIT * UNIT
                keys = [chain.key(stop)]
                events.append(
                    BlockStored(chain.key(start), start, stop, keys, groups=(1,), tier=tier)
                )
        return events

    def _chain(self, text_id: int, length: int) -> TokenChain:
        return TokenChain("", Prompt(self._text(text_id)[:length]))

    def _text(self, text_id: int) -> list[int]:
        return [*self._system, text_id, *self._document[1:]]

    def _random_tokens(self, count: int) -> list[int]:
        return np.frombuffer(self._random.randbytes(2 * count), np.uint16).tolist()


def _timed(job: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job(argument)
    return 1000 * (time.perf_counter() - start), result


def measure(_: str, workers: int = 1000, rounds: int = 1000) -> list[Figure]:
    figures = []
    for name, case in _CASES.items():
        rss_before = psutil.Process().memory_info().rss
        cluster = _Cluster(workers, case)
        index_gib = (psutil.Process().memory_info().rss - rss_before) / 2**30
        hash_ms, place_ms = cluster.time_prompts(rounds, batch=_BATCH)
        cold_ms = cluster.time_prompts(rounds // 2, batch=1)[1]
        cold_median, cold_p99 = np.percentile(cold_ms, (50, 99))
        median, p99 = np.percentile(place_ms, (50, 99))
        num_entries = cluster.placement.num_index_entries
        capacity = cluster.capacity
        figures += [
            Figure(f"{name}: placing, p99", p99, "the target", 1, at_most=1),
            Figure("between cache events, p99", cold_p99, "the target", 1, at_most=1),
            Figure("between cache events, median", cold_median, "in a row", median),
            Figure("placing, median", median, "hashing", float(np.median(hash_ms))),
            Figure("index", num_entries / 1e6, "caches", capacity / 1e6, unit="M keys", at_most=1),
        ]
        if name == "hybrid":  # only once, since later clusters reuse the first one's memory
            kv_gib = num_entries * UNIT * _FULL.span_bytes_per_token / 2**30
            figures.append(Figure("memory", index_gib, "KV indexed", kv_gib, unit="GiB"))
        del cluster
    return figures
