"""Which starts count as advancing, and a Ray that does not start."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvspan.cluster import startup
from kvspan.cluster.startup import CONNECTING_PHASE, ProcessActivity, SharedProgress
from kvspan.core.errors import DeploymentError
from support import zoo
from support.deployed import Server
from support.workers import in_loop

SECONDS_TO_START = 1000


class Started(Exception):
    pass


class ScriptedRank:
    """A rank in simulated time, which works at a steady rate. A phase of None is no answer."""

    name = "rank"

    def __init__(self, phase, cores=0.02, bytes_per_second=100):
        self.seconds = 0
        self._phase = phase
        self._rates = (cores, bytes_per_second)

    async def phase(self):
        self.seconds += startup.POLL_SECONDS
        if self.seconds > SECONDS_TO_START:
            raise Started
        return self._phase and self._phase.format(self.seconds // 200)

    async def activity(self):
        return ProcessActivity(*(rate * self.seconds for rate in self._rates))


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(startup, "asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))


@pytest.mark.parametrize(
    "ranks",
    [
        [(None, 0.5)],  # it compiles while holding the GIL
        [("fetching the model", 0.02, 1e5), (CONNECTING_PHASE,)],
        [(CONNECTING_PHASE, 1, 1e8)],
        [("loading layer {}",)],
    ],
)
@in_loop
async def test_a_slow_start_that_advances_is_left_alone(ranks):
    with pytest.raises(Started):
        await startup.monitor_startup("w", [ScriptedRank(*r) for r in ranks], SharedProgress())


@pytest.mark.parametrize(
    ("ranks", "problem"),
    [
        ([("loading", 1), (None,)], "neither answered nor worked for 120 s"),
        ([("loading",)], "not advanced for 300 s, while loading"),
        ([(CONNECTING_PHASE, 1), (CONNECTING_PHASE, 1)], "have not connected"),
    ],
)
@in_loop
async def test_a_start_that_is_stuck_fails(ranks, problem):
    with pytest.raises(DeploymentError, match=problem):
        await startup.monitor_startup("w", [ScriptedRank(*r) for r in ranks], SharedProgress())


@in_loop
async def test_a_worker_may_wait_for_a_download_by_another():
    shared = SharedProgress()
    ranks = [ScriptedRank("fetching the model"), ScriptedRank("fetching the model", 0.02, 1e7)]
    monitors = [startup.monitor_startup("w", [rank], shared) for rank in ranks]
    results = await asyncio.gather(*monitors, return_exceptions=True)
    assert [type(result) for result in results] == [Started, Started]


def test_the_work_of_a_child_process_counts_while_it_runs_and_afterwards():
    script = (
        "import os, time\n"
        "open(os.devnull, 'wb', 0).write(bytes(1 << 26))\n"
        "while time.process_time() < 0.3: pass\n"
        "print(flush=True); input()"
    )
    before = startup.measure_activity(os.getpid())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-Sc", script], **pipes) as child:
        child.stdout.readline()
        during = startup.measure_activity(os.getpid())
        child.communicate(b"\n")
    for activity in (during, startup.measure_activity(os.getpid())):
        assert activity.cpu_seconds - before.cpu_seconds > 0.25
        assert activity.io_bytes - before.io_bytes >= 1 << 26
    assert startup.measure_activity(child.pid) == ProcessActivity()


def test_a_ray_that_cannot_start_gives_a_message(tmp_path):
    model = zoo.tiny("gemma3_text", tokenizer=True)
    environment = {"RAY_TMPDIR": str(tmp_path / ("too-long-for-a-socket" * 5))}
    with Server(tmp_path, model, environment=environment) as server:
        assert server.finish() == 1
    assert "kvspan: Ray did not start: " in server.output and "Traceback" not in server.output
