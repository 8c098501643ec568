"""A hung step stops its worker, and a long one does not."""

import asyncio
import threading

import pytest

from kvspan.core.messages import Failure
from kvspan.engine import watchdog
from kvspan.engine.step import SchedulerOutput
from kvspan.engine.watchdog import StepHangError, StepWatchdog
from support import zoo
from support.workers import in_loop, node, tokens


def step_of(num_tokens, context):
    return SchedulerOutput([0], [context], [num_tokens], token_ids=[0] * num_tokens)


def seconds_on_a_cpu(num_tokens, context):
    """Model a 7B model on a small CPU, whose long steps take minutes."""
    return 1.0 + num_tokens * (0.15 + (context + num_tokens / 2) * 1e-5)


@pytest.mark.parametrize("measured", [(1, 10), (1, 100_000), (512, 0), (512, 100_000)])
@pytest.mark.parametrize("coming", [(1, 10), (1, 100_000), (8192, 0), (8192, 100_000)])
def test_a_long_step_is_within_its_deadline_whatever_was_measured(measured, coming):
    meter = StepWatchdog(min_seconds=15, free_tokens=6, token_flops=14e9, slowest_flops=5e9)
    assert meter.deadline(step_of(*coming)) > 3 * seconds_on_a_cpu(*coming)
    meter.record(step_of(*measured), seconds_on_a_cpu(*measured))
    assert meter.deadline(step_of(*coming)) > 3 * seconds_on_a_cpu(*coming)


def test_the_deadline_follows_the_measured_speed():
    meter = StepWatchdog(min_seconds=15, free_tokens=150, token_flops=14e9, slowest_flops=5e12)
    meter.record(step_of(1, 1000), 30.0)  # The first step has compiled its kernels.
    assert meter.deadline(step_of(1, 1000)) == pytest.approx(315)
    for _ in range(100):
        meter.record(step_of(1, 1000), 0.006)
    assert meter.deadline(step_of(1, 1000)) == pytest.approx(15.06)


@pytest.mark.parametrize(("hung_rank", "with_request"), [(0, True), (1, True), (1, False)])
@in_loop
async def test_a_hung_rank_stops_its_worker(hung_rank, with_request, monkeypatch):
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.02)
    gate = threading.Event()
    async with node(zoo.tiny("llama"), pp=2, cluster={"hang_seconds": 3}) as worker:
        await worker.check([tokens(9)], 40)
        worker.ranks[hung_rank].device_queue.submit(gate.wait)
        try:
            if with_request:
                (message,) = (await worker.ask(tokens(20))).messages
                assert isinstance(message, Failure)
                assert "a step of 20 tokens has not finished" in message.message
            await asyncio.wait([worker.service.run_task])
        finally:
            gate.set()
        assert isinstance(worker.service.run_task.exception(), StepHangError)


@in_loop
async def test_a_worker_whose_very_first_step_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(watchdog, "_WARM_UP_FACTOR", 1)
    gate = threading.Event()
    async with node(zoo.tiny("llama"), cluster={"hang_seconds": 2}) as worker:
        worker.ranks[0].device_queue.submit(gate.wait)
        try:
            (message,) = (await worker.ask(tokens(20))).messages
        finally:
            gate.set()
        assert "has not finished" in message.message
