"""The faults of the chaos run. The deployment must have the patch `inject_faults`."""

import asyncio
import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil

from kvspan.core.channels import bearer_metadata, open_channel
from kvspan.proto import admin_pb2, admin_pb2_grpc
from support.deployed import wait_until

ADMIN_TOKEN = "admin-token-of-the-chaos-run"
NUM_REPLICAS = 2  # of each role, and of the router
_REFUSAL = "has changed since kvspan opened the model"
_RETURN = "listens again"


class FaultInjector:
    """Injects faults from two threads at once: one harms processes, and one acts as an operator.

    Replica 0 of each role is only drained or briefly frozen, so that a leak in it has time to show.
    Each fault returns whether it found a target.
    """

    def __init__(self, server, other_model, seed, max_gap_seconds):
        self.counts = Counter()
        self._server = server
        self._other_weights = Path(other_model, "model.safetensors")
        self._rng = random.Random(seed)
        self._max_gap_seconds = max_gap_seconds
        self._lanes = [
            [self.hang, self.kill, self.kill_router, self.freeze, self.pause],
            [self.drain, self.scale, self.drain, self.replace_weights],
        ]
        self._cycles = [itertools.cycle(lane) for lane in self._lanes]
        self._stop = threading.Event()
        self._threads = []
        self._num_router_kills = 0

    @property
    def has_all(self):
        """Whether every kind of fault has been injected."""
        return all(self.counts[fault.__name__] for lane in self._lanes for fault in lane)

    @property
    def has_failed(self):
        return any(thread.done() for thread in self._threads)

    @contextlib.asynccontextmanager
    async def injecting(self):
        self._stop.clear()
        with ThreadPoolExecutor(len(self._cycles)) as pool:
            self._threads = [pool.submit(self._inject, cycle) for cycle in self._cycles]
            try:
                yield
            finally:
                self._stop.set()
            await asyncio.gather(*map(asyncio.wrap_future, self._threads))

    def kill(self):
        return self._signal(self._choose_rank(), signal.SIGKILL)

    def kill_router(self):
        """Kill the router with the most answers, unless the other has yet to come back."""
        routers = self._server.status()["routers"]
        if (
            len(routers) < NUM_REPLICAS
            or self._server.output.count(_RETURN) < self._num_router_kills
        ):
            return False
        busiest = max(routers, key=lambda router: router["running"] + router["waiting"])
        self._num_router_kills += 1
        return self._signal(busiest["pid"], signal.SIGKILL)

    def freeze(self):
        """Stop a rank for long enough that its worker leaves the rotation."""
        return self._suspend(self._choose_rank(), seconds=8)

    def pause(self):
        """Stop a rank so briefly that nothing should notice."""
        return self._suspend(self._choose_rank(spare_first=False), seconds=1.5)

    def hang(self):
        """Make a rank's next step block for ever, while its process goes on answering."""
        pid = self._choose_rank()
        if pid is None:
            return False
        trigger = Path(self._server.folder, f"hang-{pid}")
        trigger.touch()
        self._stop.wait(2)
        with contextlib.suppress(FileNotFoundError):
            trigger.unlink()
            return False  # the rank has had no step
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"), 120)
        return True

    def drain(self):
        ready = [name for name, state in self._server.states().items() if state == "ready"]
        if not ready:
            return False
        name = self._rng.choice(ready)
        try:
            self._call("Drain", worker=name)
        except grpc.RpcError as error:
            if "the last worker in rotation" in error.details():
                return False
            raise
        self._stop.wait(self._rng.uniform(0, 3))
        assert self._server.states()[name] != "ready", f"{name} has not stayed drained"
        self._call("Restore", worker=name)
        return True

    def scale(self):
        role = self._rng.choice(["prefill", "decode"])
        for replicas in (NUM_REPLICAS - 1, NUM_REPLICAS):
            self._call("Scale", role=role, replicas=replicas)
        return True

    def replace_weights(self):
        """Put another model's weights in place, and kill a rank. Its restart must refuse them."""
        weights = Path(self._server.model, "model.safetensors")
        original = Path(self._server.folder, "original.safetensors")
        replacement = shutil.copy(self._other_weights, Path(self._server.folder, "replacement"))
        num_refusals = self._server.output.count(_REFUSAL)
        os.link(weights, original)
        os.replace(replacement, weights)
        try:
            if not self.kill():
                return False
            wait_until(lambda: self._server.output.count(_REFUSAL) > num_refusals, 120)
        finally:
            os.replace(original, weights)
        return True

    def _inject(self, faults):
        """Inject each fault in turn. One that finds no target is tried again."""
        while not self._stop.is_set():
            fault = next(faults)
            while not self._stop.wait(self._rng.uniform(1, self._max_gap_seconds)):
                if fault():
                    self.counts[fault.__name__] += 1
                    break

    def _choose_rank(self, spare_first=True):
        pids = []
        for worker in self._server.workers().values():
            is_spared = spare_first and worker["replica"] == 0
            if worker["state"] in ("ready", "draining", "drained") and not is_spared:
                pids += worker["pids"]
        return self._rng.choice(pids) if pids else None

    def _signal(self, pid, number):
        """Signal a process, if it is still one of the deployment's. Returns whether it was."""
        for process in psutil.Process(self._server.process.pid).children(recursive=True):
            if process.pid == pid:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
                    return True
        return False

    def _suspend(self, pid, seconds):
        if not self._signal(pid, signal.SIGSTOP):
            return False
        try:
            self._stop.wait(seconds)
        finally:
            self._signal(pid, signal.SIGCONT)
        return True

    def _call(self, method, **fields):
        request = getattr(admin_pb2, f"{method}Request")(**fields)

        def call():
            with open_channel(self._server.grpc_address) as channel:
                rpc = getattr(admin_pb2_grpc.AdminStub(channel), method)
                try:
                    rpc(request, metadata=bearer_metadata(ADMIN_TOKEN), timeout=300)
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.UNAVAILABLE:
                        raise
                    return False  # its router was killed, and each operation can be repeated
            return True

        wait_until(call)
