"""The state that all workers of a deployment share, inside the supervisor's process."""

from __future__ import annotations

import asyncio
from typing import Any

from ..core.cores import create_core_board
from ..core.errors import DeploymentError
from ..core.settings import Settings
from .actors import MpsActor
from .runtime.nodes import (
    await_actor,
    kernels_use_gpus,
    kill_actor,
    list_nodes,
    start_actor_on_node,
)
from .runtime.placement import ClusterNode
from .runtime.reservations import Reservations

_MPS_START_SECONDS = 60
_MPS_QUIT_SECONDS = 5


class DeploymentContext:
    """A deployment's settings, its reserved devices, and its MPS daemon on each node."""

    def __init__(self, settings: Settings, secret: str) -> None:
        self.settings = settings
        self.secret = secret
        self.local_node = list_nodes()[0]
        self.reservations = Reservations(settings.cluster, allow_gpus=kernels_use_gpus())
        self.core_board = create_core_board()  # for the ranks on the local node
        self._mps_actors: dict[str, Any] = {}  # by node id

    async def ensure_mps(self, node: ClusterNode) -> str | None:
        """Make sure that the node's MPS daemon runs. Returns its pipe directory, if MPS is on."""
        if not self.settings.cluster.mps:
            return None
        if node.id not in self._mps_actors:
            self._mps_actors[node.id] = start_actor_on_node(node.id, MpsActor, max_concurrency=1)
        actor = self._mps_actors[node.id]
        try:
            call = actor.ensure_running.remote()
            return await await_actor(call, f"MPS on {node.name}", _MPS_START_SECONDS)
        except DeploymentError:
            if self._mps_actors.get(node.id) is actor:
                kill_actor(self._mps_actors.pop(node.id))
            raise

    async def close(self) -> None:
        """Stop the MPS daemons. One that is slow to quit still does so after this returns."""
        calls = [
            await_actor(actor.close.remote(), "MPS", _MPS_QUIT_SECONDS)
            for actor in self._mps_actors.values()
        ]
        await asyncio.gather(*calls, return_exceptions=True)
        while self._mps_actors:
            _, actor = self._mps_actors.popitem()
            kill_actor(actor)
