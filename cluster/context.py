"""The state that all workers of a deployment share, inside the supervisor's process."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

from ..core.cores import create_core_board
from ..core.errors import DeploymentError
from ..core.settings import Settings
from ..core.tokenizer_files import read_tokenizer_json
from ..engine.config import WorkerConfig
from .actors import NodeActor
from .runtime.nodes import (
    ActorTimeout,
    await_actor,
    kernels_use_gpus,
    kill_actor,
    list_nodes,
    start_actor_on_node,
)
from .runtime.placement import ClusterNode
from .runtime.reservations import Reservations
from .startup import ProcessActivity, SharedProgress

log = logging.getLogger(__name__)

_MPS_START_SECONDS = 60
_MPS_TERMINATE_SECONDS = 15
_MPS_QUIT_SECONDS = 5
_MEASURE_SECONDS = 20


class DeploymentContext:
    """A deployment's settings, its reserved devices, and its agents on the nodes."""

    def __init__(self, settings: Settings, secret: str) -> None:
        self.settings = settings
        self.secret = secret
        self.local_node = list_nodes()[0]
        self.reservations = Reservations(settings.cluster, allow_gpus=kernels_use_gpus())
        self.core_board = create_core_board()  # for the ranks on the local node
        self.startup_progress = SharedProgress()
        self._node_actors: dict[str, Any] = {}  # by node id; each starts when it is first needed
        self._tokenizer_lock = asyncio.Lock()

    async def tokenizer_json(self, config: WorkerConfig) -> str | None:
        """Load the tokenizer once for all workers, which then need not import transformers."""
        async with self._tokenizer_lock:
            return await asyncio.to_thread(read_tokenizer_json, config.source.folder)

    async def ensure_mps(self, node: ClusterNode) -> str | None:
        """Make sure that the node's MPS daemon runs. Returns its pipe directory, if MPS is on."""
        if not self.settings.cluster.mps:
            return None
        actor = self._node_actor(node)
        try:
            call = actor.ensure_mps.remote()
            return await await_actor(call, f"MPS on {node.name}", _MPS_START_SECONDS)
        except DeploymentError:
            self._drop_node_actor(node, actor)
            raise

    async def terminate_mps_clients(self, node: ClusterNode, pids: list[int]) -> None:
        """Under MPS, end the GPU work of ranks that are about to be killed, as far as possible."""
        if not self.settings.cluster.mps or node.id not in self._node_actors:
            return
        try:
            call = self._node_actors[node.id].terminate_mps_clients.remote(pids)
            await await_actor(call, "its agent", _MPS_TERMINATE_SECONDS)
        except DeploymentError as error:
            log.warning("Killing ranks on %s without the help of MPS: %s", node.name, error)

    async def measure_activity(self, node: ClusterNode, pid: int) -> ProcessActivity | None:
        """Return the work that a process has done so far, or None if its node does not say."""
        actor = self._node_actor(node)
        try:
            call = actor.measure_activity.remote(pid)
            return await await_actor(call, f"the agent on {node.name}", _MEASURE_SECONDS)
        except ActorTimeout:
            return None
        except DeploymentError:  # it has died, so the next call starts another
            self._drop_node_actor(node, actor)
            return None

    async def close(self) -> None:
        """Stop the MPS daemons. One that is slow to quit still does so after this returns."""
        calls = [
            await_actor(actor.close.remote(), "MPS", _MPS_QUIT_SECONDS)
            for actor in self._node_actors.values()
        ]
        await asyncio.gather(*calls, return_exceptions=True)
        while self._node_actors:
            _, actor = self._node_actors.popitem()
            kill_actor(actor)

    def _node_actor(self, node: ClusterNode) -> Any:
        if node.id not in self._node_actors:
            self._node_actors[node.id] = start_actor_on_node(node.id, NodeActor)
        return self._node_actors[node.id]

    def _drop_node_actor(self, node: ClusterNode, actor: Any) -> None:
        if self._node_actors.get(node.id) is actor:
            kill_actor(self._node_actors.pop(node.id))
