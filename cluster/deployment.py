"""Runs a whole deployment, its routers and workers, as a context manager."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.addresses import bracket_host
from ..core.defaults import resolve_roles
from ..core.process import LoopThread
from ..core.settings import Settings
from ..router.auth import check_security_settings
from ..router.ports import reserve_ports
from .configs import RoleConfigs, check_configs, open_served_model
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
    source = open_served_model(settings, kernels_use_gpus())
    configs = check_configs(settings, source, kernels_use_gpus())

    router = settings.router
    with (
        reserve_ports(router.host, router.http_port, router.grpc_port),
        connect(settings.cluster),
        contextlib.closing(LoopThread("kvspan-supervisor")) as loop,
    ):
        num_gpus = count_usable_gpus()
        if num_gpus:
            settings = resolve_roles(settings, num_gpus)
            configs = RoleConfigs(settings, source, on_gpu=True)
        supervisor = loop.run(_create_supervisor(settings, configs))
        try:
            loop.run(supervisor.start())
            http_port, grpc_port = supervisor.routers.ports
            host = bracket_host(router.host)
            yield Deployment(
                http_address=f"{host}:{http_port}",
                grpc_address=f"{host}:{grpc_port}",
                watch=lambda: loop.run(supervisor.watch()),
            )
        finally:
            loop.run(supervisor.stop())


async def _create_supervisor(settings: Settings, configs: RoleConfigs) -> Supervisor:
    """Create the supervisor on the event loop that will run it."""
    from .supervisor import Supervisor  # imports Ray, which must happen after `connect`

    return Supervisor(settings, configs)
