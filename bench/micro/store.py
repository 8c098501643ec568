"""Times one worker's reads from a store and writes to it, and the opening of a large store."""

from __future__ import annotations

import asyncio
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from ...cache.keys import TokenChain
from ...core.messages import Failure, SamplingParams, Submit, Token, Trace
from ...core.prompt import Prompt
from ...decode.admit import submit
from ...kernels.select import select_ops
from ...models.loading.source import open_model
from ...transfer.store.budget import LEDGER
from ...transfer.store.folder import VERSION, StoreFolder
from ..harness import EngineHarness, interleaved_medians, time_ms
from .suite import Figure

_PREFIX_TOKENS = 4096
_READ_ROUNDS = 5
_WRITE_ROUNDS = 7
_NUM_STREAMS = 4
_STREAM_TOKENS = 64
_WRITTEN_TOKENS = 768  # Of a prefix that is written while the streams run.
_WARM_UP_TOKENS = 256
_STORE_SIZES = (10_000, 100_000)  # In prefixes.


class _StoreHarness(EngineHarness):
    """A worker with a store."""

    def time_first_token(self, prompt: list[int], forget: bool = True) -> tuple[float, Trace]:
        """Return the milliseconds to a prompt's first token. `forget` empties the device first."""

        async def run() -> tuple[float, Trace]:
            if forget:
                self.worker.cache.clear()
            began = time.perf_counter()
            trace = await self._answer(prompt, max_tokens=1)
            milliseconds = 1000 * (time.perf_counter() - began)
            await self._wait_for_writes()
            return milliseconds, trace

        return self._loop.run(run())

    def time_streams(self, cached_prompt: list[int], writes: bool) -> float:
        """Return the milliseconds that some streams take, while a cached prompt is written or not.

        The prompt is not computed, as on a decode worker, so no prefill hides the write's cost.
        """
        store = self.worker.store
        assert store
        counters = self.worker.counters

        async def run() -> float:
            written_before = counters.store_written_bytes
            began = time.perf_counter()
            streams = [self._answer(_random_prompt(8), _STREAM_TOKENS) for _ in range(_NUM_STREAMS)]
            *_, trace = await asyncio.gather(*streams, self._answer(cached_prompt, max_tokens=1))
            milliseconds = 1000 * (time.perf_counter() - began)
            assert trace.cached_tokens == len(cached_prompt) - 1, trace
            was_written = counters.store_written_bytes > written_before
            assert was_written == writes, "the write must end while the streams are timed"
            await self._wait_for_writes()
            return milliseconds

        shutil.rmtree(store.folder.path, ignore_errors=True)
        self.worker.scheduler.prefix_policy.write_behind = store.write_behind if writes else None
        return self._loop.run(run())

    async def _answer(self, prompt: list[int], max_tokens: int) -> Trace:
        messages: asyncio.Queue[Token | Failure] = asyncio.Queue()
        request = Submit(0, Prompt(prompt), SamplingParams(max_tokens))
        submit(self.worker, request, messages.put_nowait)
        first, *_ = [await messages.get() for _ in range(max_tokens)]
        assert isinstance(first, Token) and first.trace, first
        return first.trace

    async def _wait_for_writes(self) -> None:
        assert self.worker.store
        await self.worker.store.writer.idle.wait()


def measure(model: str) -> list[Figure]:
    source = open_model(model)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "served")
        engine = _StoreHarness(
            source,
            select_ops(source.dtype),
            max_model_len=2 * _PREFIX_TOKENS,
            store={"dir": str(folder)},
        )
        try:
            figures = [*_measure_reads(engine, folder), _measure_writes(engine)]
        finally:
            engine.close()
        return figures + _measure_opening(Path(scratch))


def _measure_reads(engine: _StoreHarness, folder: Path) -> list[Figure]:
    # The first prompt also pays for compiling kernels and for touching the weights.
    engine.time_first_token(_random_prompt(_WARM_UP_TOKENS))
    shutil.rmtree(folder / VERSION)
    prompt = _random_prompt(_PREFIX_TOKENS + 1)
    cold_ms, _ = engine.time_first_token(prompt)
    files = list(folder.glob(f"{VERSION}/*/*"))
    # Like the pages, the plain read's memory is there beforehand, so it pays for no page fault.
    buffers = [bytearray(b"\1") * file.stat().st_size for file in files]
    first_token_ms = []

    def read_through_store(from_disk: bool) -> float:
        """Time all that a hit in the store adds to one on the device, from lookup to scatter."""
        _prepare_page_cache(files, from_disk)
        milliseconds, trace = engine.time_first_token(prompt)
        assert (trace.transport, trace.cached_tokens) == ("store", _PREFIX_TOKENS), trace
        if from_disk:
            first_token_ms.append(milliseconds)
        device_hit_ms, _ = engine.time_first_token(prompt, forget=False)
        return milliseconds - device_hit_ms

    def read_files() -> None:
        for file, buffer in zip(files, buffers, strict=True):
            with file.open("rb") as stream:
                stream.readinto(buffer)

    def read_plainly(from_disk: bool) -> float:
        _prepare_page_cache(files, from_disk)
        return time_ms(read_files)

    disk_ms, plain_disk_ms, cached_ms, plain_cached_ms = interleaved_medians(
        _READ_ROUNDS,
        lambda: read_through_store(from_disk=True),
        lambda: read_plainly(from_disk=True),
        lambda: read_through_store(from_disk=False),
        lambda: read_plainly(from_disk=False),
    )
    what = f"first token after {_PREFIX_TOKENS:,} from the store"
    size = f"{sum(file.stat().st_size for file in files) / 2**20:,.0f} MiB"
    return [
        Figure(what, statistics.median(first_token_ms), "cold", cold_ms, at_most=1 / 20),
        Figure(f"reading {size} from disk", disk_ms, "plain read", plain_disk_ms, at_most=2),
        Figure("from the page cache", cached_ms, "plain read", plain_cached_ms, at_most=2),
    ]


def _measure_writes(engine: _StoreHarness) -> Figure:
    prompt = _random_prompt(_WRITTEN_TOKENS + 1)
    engine.time_first_token(prompt)
    with_ms, without_ms = interleaved_medians(
        _WRITE_ROUNDS,
        lambda: engine.time_streams(prompt, writes=True),
        lambda: engine.time_streams(prompt, writes=False),
    )
    what = f"{_NUM_STREAMS} streams while {_WRITTEN_TOKENS} tokens are written"
    return Figure(what, with_ms, "no writes", without_ms, at_most=1.03)


def _measure_opening(scratch: Path) -> list[Figure]:
    """Time opening and a first lookup. Neither reads other prefixes, so their files are empty."""
    chain = TokenChain("model", Prompt(_random_prompt(_PREFIX_TOKENS)))

    def open_store(num_prefixes: int) -> StoreFolder:
        return StoreFolder(scratch / str(num_prefixes), size=1 << 40, namespace="benchmark")

    def time_opening(num_prefixes: int, has_ledger: bool) -> float:
        began = time.perf_counter()
        folder = open_store(num_prefixes)
        if not has_ledger:
            (folder.path / LEDGER).unlink(missing_ok=True)
        folder.budget.refresh()
        folder.match(chain, after=0, needs_state=False)
        return 1000 * (time.perf_counter() - began)

    for num_prefixes in _STORE_SIZES:
        folder = open_store(num_prefixes)
        for number in range(num_prefixes):
            path = folder.run_path(number.to_bytes(4))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
    few, many = _STORE_SIZES
    scan_few, scan_many = interleaved_medians(
        3, lambda: time_opening(few, has_ledger=False), lambda: time_opening(many, has_ledger=False)
    )
    open_few, open_many = interleaved_medians(
        25, lambda: time_opening(few, has_ledger=True), lambda: time_opening(many, has_ledger=True)
    )
    return [
        Figure(f"opening {many:,} prefixes", open_many, f"{few:,}", open_few, at_most=12),
        Figure("the same after losing the ledger", scan_many, f"{few:,}", scan_few, at_most=12),
    ]


def _prepare_page_cache(files: list[Path], from_disk: bool) -> None:
    """Have the operating system forget some files, if they are to come from the disk."""
    if not from_disk:
        return
    for file in files:
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 400), k=length)
