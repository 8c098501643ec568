"""Start the router and the workers on Ray, watch them, and stop them."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import secrets
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from ..core.errors import ConfigError, DeploymentError
from ..core.messages import Peer, Role
from ..core.process import usable_cores
from ..core.settings import Settings
from ..engine.blueprint import Blueprint, draw_blueprints
from ..models.source import open_model
from ..router.model import ServedModel
from .actors import Assignment, RankActor, RouterActor
from .embedded import embedded_ray

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


@contextlib.contextmanager
def deploy(settings: Settings) -> Iterator[Deployment]:
    """Serve for the length of the block. What can be checked is checked before Ray starts."""
    blueprints = draw_blueprints(settings, open_model(settings.model, settings.dtype))
    with tempfile.TemporaryDirectory(prefix="kvspan-") as scratch, embedded_ray():
        import ray

        deployment = Deployment(ray, settings)
        try:
            deployment.start(blueprints, Path(scratch))
            yield deployment
        finally:
            deployment.stop()


def gpu_share(gpus: float, ranks: list[int]) -> float:
    """What each rank asks Ray for, given every worker's count of ranks."""
    if not gpus or sum(ranks) <= gpus:
        return min(gpus, 1)
    if max(ranks) > 1:  # NCCL refuses two ranks on one GPU
        raise ConfigError(
            f"the layouts have {sum(ranks)} ranks in all (replicas x tp x pp), and each needs a "
            f"GPU of its own, but there are {gpus:g}"
        )
    return 10_000 // math.ceil(len(ranks) / gpus) / 10_000  # Ray counts in ten-thousandths


class Deployment:
    def __init__(self, ray: Any, settings: Settings) -> None:
        self._ray, self._settings = ray, settings
        self._router = self._actor(RouterActor, "router", gpus=0)
        self._workers: dict[str, list[Any]] = {}  # each worker's rank actors, by its name
        self._serving = False
        self.http_address = self.grpc_address = ""

    def start(self, blueprints: dict[Role, Blueprint], scratch: Path) -> None:
        settings, secret = self._settings, secrets.token_hex(32)
        source, length = blueprints["decode"].source, blueprints["decode"].max_model_len
        model = ServedModel(source.name, source.folder, source.spec.vocab_size, length)
        calls = {"router": self._router.start.remote(model, settings.router, secret)}

        peers = [
            Peer(role, replica, address="")
            for role, blueprint in blueprints.items()
            for replica in range(blueprint.settings.replicas)
        ]
        ranks = [blueprints[peer.role].layout.ranks for peer in peers]
        gpus = gpu_share(self._gpus(), ranks)
        threads, transfers = max(1, usable_cores() // sum(ranks)), "prefill" in blueprints
        for peer, count in zip(peers, ranks, strict=True):
            name, blueprint = peer.name, blueprints[peer.role]
            job = Assignment(name, blueprint, scratch / name, transfers, threads, secret)
            self._workers[name] = []
            for rank in range(count):
                self._workers[name].append(self._actor(RankActor, f"{name} rank {rank}", gpus))
                calls[f"{name} rank {rank}"] = self._workers[name][rank].start.remote(job, rank)

        results = self._gather(calls)
        for index, peer in enumerate(peers):
            address, report = results[f"{peer.name} rank 0"]
            peers[index] = Peer(peer.role, peer.replica, address)
            log.info("%s: %s kernels on %s", peer.name, report.kernels, report.device)
        self._gather({"router": self._router.attach.remote(peers)})
        self._serving = True
        host = settings.router.host
        host = f"[{host}]" if ":" in host else host
        self.http_address, self.grpc_address = (f"{host}:{port}" for port in results["router"])

    def watch(self) -> NoReturn:
        """End a worker when one of its ranks fails. Raise once no request can be served."""
        calls = {self._router.wait.remote(): "router"}
        calls |= {a.wait.remote(): name for name, actors in self._workers.items() for a in actors}
        while True:
            (ended,), _ = self._ray.wait(list(calls))
            name = calls[ended]
            calls = {call: owner for call, owner in calls.items() if owner != name}
            try:
                self._gather({name: ended})
                failure = DeploymentError(f"{name} failed: it lost a rank")
            except DeploymentError as error:
                failure = error
            if name == "router" or not any(n.startswith("decode") for n in calls.values()):
                raise failure
            log.error("%s", failure)
            for actor in self._workers.pop(name):
                self._ray.kill(actor)

    def stop(self) -> None:
        """End the requests in flight with an error that says why, then the actors."""
        if self._serving:
            self._ray.wait([self._router.stop.remote()], timeout=_STOP_SECONDS)
        for actor in itertools.chain([self._router], *self._workers.values()):
            self._ray.kill(actor)

    def _gpus(self) -> float:
        """Ray counts those that the kernels cannot use too."""
        on_cpu = os.environ.get("KVSPAN_KERNELS") in ("c", "torch") or "+cpu" in version("torch")
        return 0 if on_cpu else self._ray.cluster_resources().get("GPU", 0)

    def _actor(self, kind: type, name: str, gpus: float) -> Any:
        # Two calls at a time, since `wait` never ends.
        options = {"name": name, "num_cpus": 0, "num_gpus": gpus, "max_concurrency": 2}
        return self._ray.remote(kind).options(**options).remote(os.path.expanduser("~"))

    def _gather(self, calls: dict[str, Any]) -> dict[str, Any]:
        """Every call's result, by actor. The first failure is raised at once."""
        pending, results = {call: name for name, call in calls.items()}, {}
        while pending:
            (ended,), _ = self._ray.wait(list(pending))
            name = pending.pop(ended)
            try:
                results[name] = self._ray.get(ended)
            except self._ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), ConfigError):
                    raise cause from None
                raise DeploymentError(f"{name} failed: {error}") from None
        return results
