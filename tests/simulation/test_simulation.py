"""The simulation finds nothing wrong with kvspan, and does find bugs that are planted in it."""

import asyncio
import re
from collections import Counter

import pytest
from msgspec.structs import replace

from kvspan.core.messages import Submit
from kvspan.engine.worker import Worker
from kvspan.prefill.exporter import PrefillExport
from kvspan.router.dispatch.connection import WorkerConnection
from kvspan.transfer.staging.allocator import StagingAllocator
from kvspan.transfer.staging.progress import StepProgress
from simulation.scenario import FAULTS, SimulationFailure, simulate

NUM_SEEDS = 30
MAX_SEEDS_TO_FIND_A_BUG = NUM_SEEDS


def test_no_answer_is_wrong_or_lost_and_nothing_leaks():
    totals = Counter()
    for seed in range(NUM_SEEDS):
        totals.update(simulate(seed).counts)
    faults = [*FAULTS, "hang-up", "damaged read", "failed read", "late read"]
    paths = ["transfers", "prefix_pulls", "preemptions", "host_hit_tokens", "accepted_tokens"]
    paths.append("gather within a step")
    moves = ["answer_resumed", "answer_drained", "answer_rebalanced", "worker_reconnected"]
    assert [name for name in faults + paths + moves if not totals[name]] == []


def test_a_seed_repeats_every_message_and_its_time():
    first, second, other = (simulate(seed).network.checksum for seed in (1, 1, 2))
    assert first == second != other


def forget_a_moved_answers_choice(monkeypatch):
    """In the router: an answer that moves goes on with the noise of another choice."""
    send = WorkerConnection.send

    def send_without_choice(self, command):
        if isinstance(command, Submit) and command.output_tokens:
            command = replace(command, sampling=replace(command.sampling, choice=0))
        send(self, command)

    monkeypatch.setattr(WorkerConnection, "send", send_without_choice)


def reuse_staging_before_its_scatter_has_run(monkeypatch):
    """In a transfer: a race, in which the next chunk overwrites one that has been verified."""
    release = StagingAllocator.release

    def release_at_once(self, buffer):
        buffer.job = None
        release(self, buffer)

    monkeypatch.setattr(StagingAllocator, "release", release_at_once)


def gather_one_layer_too_soon(monkeypatch):
    """In a transfer: a chunk leaves, with sound checksums, before its last layer is written."""
    when_cached = StepProgress.when_cached
    monkeypatch.setattr(
        StepProgress,
        "when_cached",
        lambda self, step_id, stop_layer: when_cached(self, step_id, stop_layer - 1),
    )


def keep_the_pages_of_a_cancelled_export(monkeypatch):
    """In a worker: a clean-up is skipped when the receiver hangs up."""
    release = PrefillExport.release

    def release_unless_cancelled(self):
        if not asyncio.current_task().cancelling():
            release(self)

    monkeypatch.setattr(PrefillExport, "release", release_unless_cancelled)


def sleep_through_a_finished_import(monkeypatch):
    """In the step loop: a lost wake-up, which shows only if nothing else wakes the worker."""
    monkeypatch.setattr(Worker, "imported", lambda self, request: self.scheduler.imported(request))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (forget_a_moved_answers_choice, "wrong answer"),
        (reuse_staging_before_its_scatter_has_run, "wrong row"),
        (gather_one_layer_too_soon, "wrong row"),
        (keep_the_pages_of_a_cancelled_export, "leak|lost answer"),
        (sleep_through_a_finished_import, "lost answer"),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_repeats_it(plant, symptom, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(SimulationFailure, match=f"Violation: ({symptom})") as found:
        for seed in range(MAX_SEEDS_TO_FIND_A_BUG):
            simulate(seed)
    printed_seed = re.search(r"python -m simulation (\d+)", str(found.value))[1]
    with pytest.raises(SimulationFailure) as repeated:
        simulate(int(printed_seed))
    assert str(repeated.value) == str(found.value)
