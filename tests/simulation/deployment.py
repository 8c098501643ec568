"""A real dispatcher and real workers as simulated processes, with a small supervisor."""

import asyncio
import contextlib
import itertools
import logging
from dataclasses import dataclass

from prometheus_client import CollectorRegistry

from kvspan.core.errors import ConfigError
from kvspan.core.messages import Peer, Resync
from kvspan.engine.worker import Worker
from kvspan.router.dispatch.dispatcher import Dispatcher
from kvspan.router.dispatch.metrics import RequestMetrics
from kvspan.router.placement.policy import PlacementPolicy
from kvspan.worker.server import WorkerService

from .loop import Process, Violation
from .model import SimulatedTokenizer
from .ranks import SimulatedExecutor

log = logging.getLogger("kvspan.simulation")

_SECRET = "secret"
_RESTART_SECONDS = 15  # for which a worker may be unresponsive


@dataclass(eq=False)
class Replica:
    """One life of one worker."""

    peer: Peer
    process: Process
    service: WorkerService
    executor: SimulatedExecutor
    num_idle_tasks: int | None = None


class Deployment:
    """Starts, ends and restarts workers, and checks them for leaks."""

    def __init__(self, configs, router_settings, network, hardware):
        self.router = Process("router")
        self.placement = PlacementPolicy(router_settings)
        self.dispatcher = Dispatcher(
            placement=self.placement,
            tokenizer=SimulatedTokenizer(),
            metrics=RequestMetrics(CollectorRegistry(), "simulated"),
            on_health_change=lambda: asyncio.sleep(0),
            settings=router_settings,
        )
        self.replicas = {}  # the latest of each name
        self.history = []  # every replica that has ever started
        self._configs = configs
        self._network = network
        self._hardware = hardware
        self._replica_numbers = {role: itertools.count() for role in configs}
        self._admin_lock = asyncio.Lock()
        self._supervisor = Process("supervisor")

    async def add_worker(self, role):
        replica = await self._start(role, next(self._replica_numbers[role]))
        self._supervisor.spawn(self._supervise(replica))
        return replica

    async def remove_worker(self, name, seconds):
        """Drain a worker and stop it for good, as scaling down does."""
        if await self.drain(name, seconds) and self._may_remove(name):
            replica = self.replicas.pop(name)
            await self.router.spawn(self.dispatcher.registry.detach(name))
            await asyncio.wait([replica.process.spawn(replica.service.stop())], timeout=1)
            self.kill(replica)
        else:
            await self.restore(name)

    async def drain(self, name, seconds):
        """Drain a worker. Returns False if it is unknown, or the last in rotation."""
        async with self._admin_lock:
            with contextlib.suppress(ConfigError):
                await self.router.spawn(self.dispatcher.drain(name, seconds))
                return True
            return False

    async def restore(self, name):
        registry = self.dispatcher.registry
        async with self._admin_lock:
            with contextlib.suppress(ConfigError):
                await self.router.spawn(registry.restore(registry.get(name)))

    def kill(self, replica):
        replica.process.alive = False
        self._network.disconnect(replica.process)

    def is_healthy(self):
        connections = self.dispatcher.connections
        return all(
            replica.process.is_running
            and replica.peer in connections
            and not connections[replica.peer].fault
            for replica in self.replicas.values()
        )

    def find_leak(self):
        """Describe what is still held although no request is left, or return None."""
        for name, replica in self.replicas.items():
            report = replica.service.report()
            for what in ("running", "waiting", "pages_in_use"):
                if getattr(report, what):
                    return f"{name} has {what} = {getattr(report, what)}"
            if self._count_tasks(replica.process) > replica.num_idle_tasks:
                return f"{name} has tasks left"
        if len(self._network.calls) > len(self.replicas):
            return f"calls are open: {[call.method for call in self._network.calls]}"
        assignments = self.dispatcher._assignments
        load = self.placement._load
        held = {
            "queued choices": self.dispatcher.num_queued,
            "requests": self.dispatcher._generations,
            "attempts": assignments._by_id or assignments._by_choice,
            "waiting choices": assignments.waiting,
            "suspects": assignments._suspects,
            "load": load.queued_tokens.any() or load.num_running.any(),
        }
        return next((f"the router has {what}" for what, value in held.items() if value), None)

    async def check_prefix_index(self):
        """Check that the index which events have built is the size of one built afresh."""
        await asyncio.sleep(3)
        num_entries = self.placement.num_index_entries
        for connection in self.dispatcher.connections.values():
            connection.send(Resync())
        await asyncio.sleep(3)
        if self.placement.num_index_entries != num_entries:
            raise Violation("leak: the prefix index differs from the workers' caches")

    def _may_remove(self, name):
        others = [replica for other, replica in self.replicas.items() if other != name]
        return name in self.replicas and any(other.peer.role == "decode" for other in others)

    def _count_tasks(self, process):
        tasks = asyncio.get_running_loop().tasks
        return sum(owner is process and not task.done() for task, owner in tasks.items())

    async def _start(self, role, number):
        name = f"{role}-{number}"
        process = Process(name)

        async def boot():
            executor = SimulatedExecutor(self._configs[role], process, self._hardware)
            service = WorkerService(name, Worker(self._configs[role], executor), _SECRET)
            address = await service.start("simulated")
            await service.warm_up()
            return Replica(Peer(role, number, address), process, service, executor)

        replica = await process.spawn(boot())
        # The router's stream adds three: its handler, its sender and its heartbeat.
        replica.num_idle_tasks = self._count_tasks(process) + 3
        await self.router.spawn(self.dispatcher.registry.attach([replica.peer], _SECRET))
        self.replicas[name] = replica
        self.history.append(replica)
        log.info("%s is attached", name)
        return replica

    async def _supervise(self, replica):
        rng = self._hardware.rng
        peer = replica.peer
        registry = self.dispatcher.registry
        while self.replicas.get(peer.name) is replica:
            await asyncio.sleep(rng.uniform(0.1, 1))
            run_task = replica.service.run_task
            if run_task.done() and not run_task.cancelled():
                error = run_task.exception()
                is_hung = replica.executor.hung_until > 0
                if error is not replica.executor.failure and not is_hung:
                    asyncio.get_running_loop().fail(error)
            is_silent = registry.unresponsive().get(peer.name, 0) > _RESTART_SECONDS
            if replica.process.alive and not (run_task.done() or is_silent):
                continue
            self.kill(replica)
            if rng.random() < 0.5:  # otherwise the router finds out by itself
                await self.router.spawn(registry.abandon(replica.peer))
            await asyncio.sleep(rng.uniform(0, 3))
            async with self._admin_lock:
                if self.replicas.get(peer.name) is replica:
                    replica = await self._start(peer.role, peer.replica)
