"""The threads on which the router does a request's long work, so that its loop keeps streaming.

A thread helps only while it runs Python code, or C code that releases the GIL. So whatever runs
here must also keep each C call short: by counting its input first, or by working in slices.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

MAX_INLINE_SIZE = 2048

_Value = TypeVar("_Value")
# Each pool, after the largest size that it takes. Short work never waits behind long work, few
# threads compete with the loop for the GIL, and only one job at a time needs much memory.
_POOLS = [
    (64 << 10, ThreadPoolExecutor(2, "request-short")),
    (1 << 20, ThreadPoolExecutor(4, "request-long")),
    (math.inf, ThreadPoolExecutor(1, "request-huge")),
]


async def in_thread_if_long(size: int, work: Callable[[], _Value]) -> _Value:
    """Run `work` without holding up other streams. `size` counts the bytes or tokens it handles."""
    if size <= MAX_INLINE_SIZE:
        return work()
    pool = next(pool for max_size, pool in _POOLS if size <= max_size)
    return await asyncio.get_running_loop().run_in_executor(pool, work)


def release_in_thread(lists: list[list[Any]]) -> None:
    """Empty some lists in slices, since freeing millions of objects at once holds the GIL."""

    def release() -> None:
        for items in lists:
            while items:
                del items[-1024:]

    _POOLS[1][1].submit(release)
