"""Runs a whole deployment, the router and all workers, as a context manager."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.messages import Role
from ..core.process import LoopThread
from ..core.settings import Settings
from ..engine.config import WorkerConfig, build_worker_configs
from ..models.loading.source import open_model
from ..router.auth import check_security_settings
from .runtime.connection import connect
from .runtime.nodes import count_usable_gpus, kernels_use_gpus

if TYPE_CHECKING:
    from .supervisor import Supervisor


@dataclass(frozen=True)
class Deployment:
    """A running deployment."""

    http_address: str
    grpc_address: str
    watch: Callable[[], None]  # blocks until interrupted, or raises if the supervisor fails


@contextlib.contextmanager
def deploy(settings: Settings) -> Iterator[Deployment]:
    """Start a deployment, yield it once it serves, and stop it when the block ends."""
    # Check the settings and the model before Ray starts, so that a mistake is reported quickly.
    check_security_settings(settings.router)
    source = open_model(settings.model, settings.dtype, settings.weights)
    may_use_gpus = kernels_use_gpus()
    configs = build_worker_configs(settings, source, 1 if may_use_gpus else 0)

    with connect(settings.cluster), contextlib.closing(LoopThread("kvspan-supervisor")) as loop:
        if may_use_gpus:  # the real number of GPUs is known only now
            configs = build_worker_configs(settings, source, count_usable_gpus())
        supervisor = loop.run(_create_supervisor(settings, configs))
        try:
            loop.run(supervisor.start())
            router = supervisor.router.settings
            host = f"[{router.host}]" if ":" in router.host else router.host
            yield Deployment(
                http_address=f"{host}:{router.http_port}",
                grpc_address=f"{host}:{router.grpc_port}",
                watch=lambda: loop.run(supervisor.watch()),
            )
        finally:
            loop.run(supervisor.stop())


async def _create_supervisor(settings: Settings, configs: dict[Role, WorkerConfig]) -> Supervisor:
    """Create the supervisor on the event loop that will run it."""
    from .supervisor import Supervisor  # imports Ray, which must happen after `connect`

    return Supervisor(settings, configs)
