"""Set-up shared by kvspan's own processes: logging, signals, imports and event loops."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import uvloop

Result = TypeVar("Result")


def start_logging() -> None:
    logger = logging.getLogger("kvspan")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%X"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def block_torch_import() -> None:
    """Hide torch from a process that needs only configs and tokenizers.

    transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
    """
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def freeze_gc_heap() -> None:
    """Exempt all existing objects from garbage collection. Call it once everything is loaded.

    Otherwise each full collection would walk all of them, while every stream waits.
    """
    gc.freeze()


def count_usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def run_until_signalled(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine until SIGINT or SIGTERM cancels it. Later signals let it clean up."""

    async def run() -> None:
        task = asyncio.create_task(coroutine)

        def cancel_once() -> None:
            if not task.cancelling():
                task.cancel()

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, cancel_once)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(run())


class LoopThread:
    """An event loop on a thread of its own, for callers that are not asynchronous."""

    def __init__(self, name: str) -> None:
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        future = self.start(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # if the caller was interrupted

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
