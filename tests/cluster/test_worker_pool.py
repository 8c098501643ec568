"""The supervisor's operations on its workers, with stand-ins for the actors."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from kvspan.cluster import workers as workers_module
from kvspan.cluster.replica import Replica
from kvspan.cluster.tasks import BackgroundTasks
from kvspan.cluster.workers import WorkerPool
from kvspan.core.errors import ConfigError, DeploymentError
from kvspan.core.settings import parse_settings
from support.workers import in_loop, until


class FakeCluster:
    """The context, the configs and the routers of a pool. Workers load once `loaded` is set."""

    def __init__(self, prefill, decode, num_gpus):
        roles = {"prefill": {"replicas": prefill}, "decode": {"replicas": decode}}
        self.settings = parse_settings({"model": "m"} | roles)
        self.reservations = SimpleNamespace(uses_gpus=True)
        self.free_gpus = num_gpus
        self.loaded = asyncio.Event()
        self.loaded.set()
        self.broken_roles = set()
        self.silent = set()
        self.attached = set()
        self.calls = []

    def __getitem__(self, role):
        return role

    async def add_role(self, role):
        await asyncio.sleep(0)

    async def set_device(self, on_gpu):
        pass

    async def attach(self, replica):
        self.attached.add(replica.name)

    async def call_one(self, method, name):
        pass

    async def call_all(self, method, name, *arguments, timeout=None):
        await asyncio.sleep(0.001)
        self.calls.append((method, name))
        if method == "detach":
            self.attached.discard(name)
        return [2, DeploymentError("a lost router"), 3]

    def silent_seconds(self, name):
        return 7 if name in self.silent else 0


class FakeReplica(Replica):
    has_gpu = False

    async def reserve(self):
        if not self._context.free_gpus:
            raise ConfigError(f"{self.name} needs 1 GPU")
        self._context.free_gpus -= 1
        self.has_gpu = True

    async def start(self, role):
        await self._context.loaded.wait()
        if role in self._context.broken_roles:
            raise DeploymentError("it ran out of memory")
        self.serving = True

    async def kill(self):
        self._context.free_gpus += self.has_gpu
        self.has_gpu = False
        self.serving = False


@contextlib.asynccontextmanager
async def pool_of(monkeypatch, prefill, decode, num_gpus=8):
    monkeypatch.setattr(workers_module, "Replica", FakeReplica)
    cluster = FakeCluster(prefill, decode, num_gpus)
    tasks = BackgroundTasks()
    pool = WorkerPool(cluster, cluster, cluster, tasks)
    await pool.start()
    pool.keep_running()
    yield pool, cluster
    await tasks.cancel_all()
    await pool.kill()
    assert not tasks.fatal_error.done() and cluster.free_gpus == num_gpus


@in_loop
async def test_no_operation_waits_behind_a_loading_model(monkeypatch):
    async with pool_of(monkeypatch, prefill=2, decode=2) as (pool, cluster):
        cluster.loaded.clear()
        growing = asyncio.create_task(pool.scale("decode", 4))
        await until(lambda: cluster.free_gpus == 2)
        assert await pool.drain("prefill-0", 1) == 5
        assert await pool.scale("prefill", 1) == ["prefill-1"]
        # A later count wins, and takes back the workers that have yet to load.
        assert await pool.scale("decode", 2) == ["decode-0", "decode-1"]
        with pytest.raises(DeploymentError, match="was stopped as it started"):
            await growing
        assert cluster.free_gpus == 5 and ("drain", "decode-3") not in cluster.calls


@in_loop
async def test_scaling_down_stops_the_workers_that_are_worth_least(monkeypatch):
    async with pool_of(monkeypatch, prefill=3, decode=4) as (pool, cluster):
        await pool.drain("decode-0", 1)
        cluster.silent.add("decode-1")
        assert await pool.scale("decode", 2) == ["decode-2", "decode-3"]
        worth = {"prefill-0": 5, "prefill-1": 1, "prefill-2": 9}
        await asyncio.wait(pool.resize("prefill", 2, lambda replica: worth[replica.name]))
        await until(lambda: cluster.free_gpus == 4)
        assert cluster.calls[-2:] == [("drain", "prefill-1"), ("detach", "prefill-1")]
        # Two operations at once cannot take the last decode worker between them.
        stops = [pool.stop_worker(name) for name in ("decode-2", "decode-3")]
        first, second = await asyncio.gather(*stops, return_exceptions=True)
        assert first is None and "the last decode worker" in str(second)


@in_loop
async def test_a_fixed_set_of_gpus_passes_between_the_roles(monkeypatch):
    async with pool_of(monkeypatch, prefill=2, decode=1, num_gpus=3) as (pool, cluster):
        outcomes = pool.resize("decode", 2, bool) + pool.resize("prefill", 1, bool)
        assert not any(await asyncio.gather(*outcomes))
        assert [replica.name for replica in pool.replicas] == ["prefill-0", "decode-0", "decode-1"]
        with pytest.raises(ConfigError, match="needs 1 GPU"):
            await pool.scale("prefill", 3)
        await until(lambda: len(pool.replicas) == 3)

        cluster.broken_roles.add("prefill")
        with pytest.raises(DeploymentError, match="memory; it is starting again as decode-1"):
            await pool.switch("decode-1", "prefill")
        await until(lambda: "decode-1" in cluster.attached)


@in_loop
async def test_two_switches_of_one_worker_start_only_one(monkeypatch):
    async with pool_of(monkeypatch, prefill=0, decode=2) as (pool, _):
        switches = [pool.switch("decode-1", "prefill") for _ in range(2)]
        first, second = await asyncio.gather(*switches, return_exceptions=True)
        assert first == "prefill-0" and "is being stopped" in str(second)
        assert [replica.name for replica in pool.replicas] == ["decode-0", "prefill-0"]


@in_loop
async def test_a_failed_start_cannot_leave_a_deployment_without_decode(monkeypatch):
    async with pool_of(monkeypatch, prefill=1, decode=1) as (pool, cluster):
        cluster.loaded.clear()
        growing = asyncio.create_task(pool.scale("decode", 2))
        await until(lambda: cluster.free_gpus == 5)
        await pool.stop_worker("decode-0")
        cluster.broken_roles.add("decode")
        cluster.loaded.set()
        with pytest.raises(DeploymentError, match="out of memory"):
            await growing
        cluster.broken_roles.clear()
        await until(lambda: [replica.serving for replica in pool.wanted("decode")] == [True])
