"""Start the router and the workers on Ray, watch them, and stop them."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
from collections.abc import Iterator
from typing import Any

from ..core.errors import ConfigError, DeploymentError
from ..core.messages import Peer, Role
from ..core.process import usable_cores
from ..core.settings import Settings
from ..engine.blueprint import Blueprint, draw_blueprints
from ..models.source import open_model
from ..router.model import ServedModel
from .actors import RouterActor, WorkerActor
from .embedded import embedded_ray

log = logging.getLogger(__name__)

_STOP_SECONDS = 10


@contextlib.contextmanager
def deploy(settings: Settings) -> Iterator[Deployment]:
    """Serve for the length of the block. What can be checked is checked before Ray starts."""
    blueprints = draw_blueprints(settings, open_model(settings.model, settings.dtype))
    with embedded_ray():
        import ray

        deployment = Deployment(ray, settings)
        try:
            deployment.start(blueprints)
            yield deployment
        finally:
            deployment.stop()


class Deployment:
    def __init__(self, ray: Any, settings: Settings) -> None:
        self._ray, self._settings = ray, settings
        self._router = self._actor(RouterActor, "router", gpus=0)
        self._workers: dict[tuple[Role, int], Any] = {}
        self._serving = False
        self.http_address = self.grpc_address = ""

    def start(self, blueprints: dict[Role, Blueprint]) -> None:
        settings, secret = self._settings, secrets.token_hex(32)
        source, length = blueprints["decode"].source, blueprints["decode"].max_model_len
        model = ServedModel(source.name, source.folder, source.spec.vocab_size, length)
        calls = {"router": self._router.start.remote(model, settings.router, secret)}

        places: list[tuple[Role, int]] = [
            (role, replica)
            for role, plan in blueprints.items()
            for replica in range(plan.settings.replicas)
        ]
        threads = max(1, usable_cores() // len(places))
        gpus = self._ray.cluster_resources().get("GPU", 0)
        # With fewer GPUs than workers, they share. Ray counts in ten-thousandths.
        share = gpus and (10_000 // math.ceil(len(places) / gpus)) / 10_000
        transfers = "prefill" in blueprints
        for role, replica in places:
            name = f"{role}-{replica}"
            actor = self._workers[role, replica] = self._actor(WorkerActor, name, share)
            calls[name] = actor.start.remote(name, blueprints[role], transfers, threads, secret)

        results = self._gather(calls)
        peers = []
        for role, replica in places:
            address, report = results[f"{role}-{replica}"]
            peers.append(Peer(role, replica, address))
            log.info("%s: %s kernels on %s", peers[-1].name, report.kernels, report.device)
        self._gather({"router": self._router.attach.remote(peers)})
        self._serving = True
        host = settings.router.host
        host = f"[{host}]" if ":" in host else host
        self.http_address, self.grpc_address = (f"{host}:{port}" for port in results["router"])

    def watch(self) -> None:
        """Return never; raise once no request can be served any more."""
        calls = {self._router.wait.remote(): None} | {
            actor.wait.remote(): place for place, actor in self._workers.items()
        }
        while True:
            (ended,), _ = self._ray.wait(list(calls))
            place = calls.pop(ended)
            try:
                self._gather({"router" if place is None else "{}-{}".format(*place): ended})
            except DeploymentError as error:
                if place is None or not any(p and p[0] == "decode" for p in calls.values()):
                    raise
                log.error("%s", error)

    def stop(self) -> None:
        """End the requests in flight with an error that says why, then the actors."""
        if self._serving:
            self._ray.wait([self._router.stop.remote()], timeout=_STOP_SECONDS)
        for actor in (self._router, *self._workers.values()):
            self._ray.kill(actor)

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
