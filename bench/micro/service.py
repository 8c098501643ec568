"""Measures the start-up time of `kvspan serve` with its defaults, and its idle CPU and memory."""

from __future__ import annotations

import time

import psutil

from ...models.loading.source import open_model
from .served import served
from .suite import Figure

_IDLE_SECONDS = 20


def measure(model: str) -> list[Figure]:
    open_model(model)  # so that no download is timed
    start = time.monotonic()
    with served(model) as (client, pid):
        ready_seconds = time.monotonic() - start
        for stream in [client.generate(f"{n} one two " * 80, max_tokens=16) for n in range(4)]:
            list(stream)
        parent = psutil.Process(pid)
        processes = [parent, *parent.children(recursive=True)]
        before = _cpu_seconds(processes)
        time.sleep(_IDLE_SECONDS)
        idle_share = (_cpu_seconds(processes) - before) / _IDLE_SECONDS
        resident_bytes = sum(process.memory_info().rss for process in processes)
    return [
        Figure("until ready", ready_seconds, "budget", 30, unit="s", at_most=1),
        Figure("idle, of one core", 100 * idle_share, "budget", 15, unit="%", at_most=1),
        Figure(
            "resident, used cache included",
            resident_bytes / 2**30,
            "budget",
            3,
            unit="GiB",
            at_most=1,
        ),
    ]


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    times = [process.cpu_times() for process in processes]
    return sum(each.user + each.system for each in times)
