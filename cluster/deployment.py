"""A whole deployment, for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.process import LoopThread
from ..core.settings import Settings
from ..engine.config import build_worker_configs
from ..models.loading.source import open_model
from ..router.auth import check_security_settings
from .runtime.connection import connect
from .runtime.nodes import count_usable_gpus, kernels_use_gpus

if TYPE_CHECKING:
    from .supervisor import Supervisor


@dataclass(frozen=True)
class Deployment:
    http_address: str
    grpc_address: str
    watch: Callable[[], None]  # until interrupted


@contextlib.contextmanager
def deploy(settings: Settings) -> Iterator[Deployment]:
    """What can be checked is checked before Ray starts."""
    check_security_settings(settings.router)
    source, maybe_gpus = open_model(settings.model, settings.dtype), kernels_use_gpus()
    configs = build_worker_configs(settings, source, int(maybe_gpus))

    async def appoint() -> Supervisor:
        from .supervisor import Supervisor  # imports Ray

        return Supervisor(settings, configs)

    with connect(settings.cluster), contextlib.closing(LoopThread("kvspan-supervisor")) as loop:
        if maybe_gpus:  # how many, only the cluster knows
            configs = build_worker_configs(settings, source, count_usable_gpus())
        supervisor = loop.run(appoint())
        try:
            loop.run(supervisor.start())
            router = supervisor.front.settings
            host = f"[{router.host}]" if ":" in router.host else router.host
            yield Deployment(
                f"{host}:{router.http_port}",
                f"{host}:{router.grpc_port}",
                lambda: loop.run(supervisor.watch()),
            )
        finally:
            loop.run(supervisor.stop())
