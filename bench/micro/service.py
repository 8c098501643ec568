"""`kvspan serve` with its defaults: how soon it is ready, and what it takes while idle."""

from __future__ import annotations

import time

import psutil

from ...models.loading.source import open_model
from .served import served
from .suite import Figure

_IDLE_SECONDS = 20


def measure(model: str) -> list[Figure]:
    open_model(model)  # so that no download is timed
    began = time.monotonic()
    with served(model) as (client, pid):
        ready = time.monotonic() - began
        for stream in [client.generate(f"{n} one two " * 80, max_tokens=16) for n in range(4)]:
            list(stream)
        parent = psutil.Process(pid)
        processes = [parent, *parent.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(_IDLE_SECONDS)
        idle = (_cpu_seconds(processes) - before) / _IDLE_SECONDS
        resident = sum(process.memory_info().rss for process in processes)
    return [
        Figure("until ready", ready, "budget", 30, "s", at_most=1),
        Figure("idle, of one core", 100 * idle, "budget", 15, "%", at_most=1),
        Figure("resident, used cache included", resident / 2**30, "budget", 3, "GiB", at_most=1),
    ]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
