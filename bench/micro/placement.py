"""Placing a prompt of 32,768 tokens among 1,000 workers, whose caches are full and turning over."""

from __future__ import annotations

import gc
import random
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from ...cache.keys import UNIT, TokenChain
from ...core.messages import BlockRemoved, BlockStored, Counters, GroupReport, Peer, Report
from ...core.settings import RouterSettings
from ...router.placement.policy import PlacementPolicy, Route
from .suite import Figure

_LENGTH, _SYSTEM, _INTERVAL = 32_768, 2048, 4096
_BATCH = 250
_FULL = GroupReport("full", 10, 16, 0, 0, span_bytes_per_token=20 << 10)
_STATE = GroupReport("state", 30, 16, 0, 0, reach="recurrent", span_fixed_bytes=61 << 20)


class _Cluster:
    """Every worker has the system prompt. Nine in ten have a conversation of their own after it.

    The others have one document, each up to a different length, which is the hardest lookup.
    """

    def __init__(self, workers: int, groups: list[GroupReport]) -> None:
        self.placement, self._groups = PlacementPolicy(RouterSettings()), groups
        self._random = random.Random(0)
        self._system, self._document = self._tokens(_SYSTEM), self._tokens(_LENGTH - _SYSTEM)
        self._peers = [Peer("prefill" if n % 2 else "decode", n, "") for n in range(workers)]
        self._cached: dict[Peer, tuple[int, int]] = {}  # a text's number, and its length
        self._texts, self._running = 0, deque[Route]()
        report = Report(
            [], "", "", "nixl", 0, 0, 0, 0, [], groups, Counters(), cache_tokens=_LENGTH
        )
        for peer in self._peers:
            self.placement.add(peer, report)
            self._fill(peer)

    @property
    def capacity(self) -> int:
        """In units and checkpoints."""
        checkpoints = _LENGTH // _INTERVAL + 1 if _STATE in self._groups else 0
        return len(self._peers) * (_LENGTH // UNIT + checkpoints)

    def time(self, rounds: int, batch: int) -> tuple[list[float], list[float]]:
        """Milliseconds to hash, and to place. Caches turn over before each batch of prompts."""
        hashing, placing = [], []
        for first in range(0, rounds, batch):
            count = min(batch, rounds - first)
            for peer in self._random.choices(self._peers, k=count):
                self._fill(peer)
            chains = [TokenChain("", "", self._prompt()) for _ in range(count)]
            hashing += [_timed(chain.key, _LENGTH)[0] for chain in chains]
            gc.collect(1)  # or the collector's walk through these lists of tokens would be timed
            for chain in chains:
                milliseconds, route = _timed(self.placement.place, chain)
                placing.append(milliseconds)
                self._running.append(route)
                if len(self._running) > len(self._peers) // 4:
                    self.placement.mark_finished(self._running.popleft())
        return hashing, placing

    def _prompt(self) -> list[int]:
        """A cached text's sequel, or a new one."""
        text, length = self._cached[self._random.choice(self._peers)]
        kept = self._text(text)[: self._random.choice((_SYSTEM, length, length))]
        return [*kept, self._random.getrandbits(31), *self._document][:_LENGTH]

    def _fill(self, peer: Peer) -> None:
        if peer in self._cached:
            gone = [
                BlockRemoved(e.keys, e.groups, e.tier) for e in self._events(*self._cached[peer])
            ]
            self.placement.apply_events(peer, gone)
        self._texts += 1
        self._cached[peer] = self._texts, _LENGTH - self._random.randrange(100, 600)
        if self._random.random() < 0.1:
            self._cached[peer] = 0, self._random.randrange(_SYSTEM + UNIT, _LENGTH)
        self.placement.apply_events(peer, self._events(*self._cached[peer]))

    def _events(self, text: int, length: int) -> list[BlockStored]:
        chain = TokenChain("", "", self._text(text)[:length])
        keys = chain.keys[1:] + [chain.key(length)] * bool(length % UNIT)
        events = [BlockStored(chain.keys[0], 0, length, keys, (0,), "device")]
        if _STATE in self._groups:
            for stop in (_SYSTEM, *range(_INTERVAL, length, _INTERVAL), length):
                start = (stop - 1) // UNIT * UNIT
                events.append(
                    BlockStored(chain.key(start), start, stop, [chain.key(stop)], (1,), "device")
                )
        return events

    def _text(self, number: int) -> list[int]:
        return [*self._system, number, *self._document[1:]]

    def _tokens(self, count: int) -> list[int]:
        return np.frombuffer(self._random.randbytes(2 * count), np.uint16).tolist()


def _timed(job: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = job(argument)
    return 1000 * (time.perf_counter() - began), result


def measure(_: str, workers: int = 1000, rounds: int = 1000) -> list[Figure]:
    figures = []
    for name, groups in (("hybrid", [_FULL, _STATE]), ("attention", [_FULL])):
        empty = psutil.Process().memory_info().rss
        cluster = _Cluster(workers, groups)
        grown = psutil.Process().memory_info().rss - empty
        hashing, placing = cluster.time(rounds, _BATCH)
        _hashing, cold = cluster.time(rounds // 4, 1)
        (median, worst), entries = (
            np.percentile(placing, (50, 99)),
            cluster.placement.num_index_entries,
        )
        figures += [
            Figure(f"{name}: placing, p99", worst, "the target", 1, at_most=1),
            Figure("between other work, p99", float(np.percentile(cold, 99)), "in a row", worst),
            Figure("placing, median", median, "hashing", float(np.median(hashing))),
            Figure("index", entries / 1e6, "caches", cluster.capacity / 1e6, "M keys", at_most=1),
        ]
        if _STATE in groups:  # the second cluster reuses this one's memory
            described = entries * UNIT * _FULL.span_bytes_per_token
            figures.append(Figure("memory", grown / 2**30, "KV indexed", described / 2**30, "GiB"))
        del cluster
    return figures
