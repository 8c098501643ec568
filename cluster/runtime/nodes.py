"""Lists a Ray cluster's nodes, and starts and calls actors on them.

Use these functions inside `connection.connect`. They import Ray only when called, because Ray must
not be imported before then.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from ...core.errors import ConfigError, DeploymentError
from .placement import ClusterNode

log = logging.getLogger(__name__)

NODE_ID_LABEL = "ray.io/node-id"
_DEFAULT_MAX_CONCURRENCY = 4
_CONNECT_SECONDS = 2
_POLL_SECONDS = 0.5


class ActorTimeout(DeploymentError):
    """An actor has not answered in time, and may still be alive."""


def list_nodes() -> list[ClusterNode]:
    """Return the live nodes. The first is the one that this process runs on."""
    import ray
    from ray._private.state import available_resources_per_node

    available = available_resources_per_node()
    local_id = ray.get_runtime_context().get_node_id()
    nodes = [
        ClusterNode(
            id=node["NodeID"],
            name=node["NodeName"],
            address=node["NodeManagerAddress"],
            labels=node["Labels"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=int(available.get(node["NodeID"], {}).get("GPU", 0)),
            port=node["NodeManagerPort"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: (node.id != local_id, node.name))


async def split_by_reachability(
    nodes: list[ClusterNode],
) -> tuple[list[ClusterNode], list[ClusterNode]]:
    """Split the result of `list_nodes` into the nodes that accept a connection and the rest."""

    async def is_reachable(node: ClusterNode) -> bool:
        if node is nodes[0]:  # the local node
            return True
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(node.address, node.port)
            writer.close()
            return True
        return False

    results = await asyncio.gather(*map(is_reachable, nodes))
    reachable = [node for node, result in zip(nodes, results, strict=True) if result]
    unreachable = [node for node in nodes if node not in reachable]
    return reachable, unreachable


def kernels_use_gpus() -> bool:
    """Return whether the ranks' kernels can run on a GPU. Ray counts a node's GPUs either way.

    This process can answer for the whole cluster, because every node has the same packages.
    """
    return os.environ.get("KVSPAN_KERNELS") not in ("c", "torch") and "+cpu" not in version("torch")


def count_usable_gpus() -> int:
    num_gpus = sum(node.gpus for node in list_nodes())
    if num_gpus and "+cpu" in version("torch"):
        log.warning("The cluster has GPUs, but torch %s is built without CUDA", version("torch"))
    return num_gpus if kernels_use_gpus() else 0


def start_actor_on_node(
    node_id: str,
    actor_class: type,
    num_gpus: float = 0,
    max_concurrency: int = _DEFAULT_MAX_CONCURRENCY,
) -> Any:
    """Start an actor on the given node."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return start_actor(actor_class, strategy, num_gpus, max_concurrency)


def start_actor(
    actor_class: type,
    strategy: Any,
    num_gpus: float,
    max_concurrency: int = _DEFAULT_MAX_CONCURRENCY,
) -> Any:
    """Start an actor with a Ray scheduling strategy. Ray kills it when this process ends."""
    import ray

    options: dict[str, Any] = {
        "scheduling_strategy": strategy,
        "num_cpus": 0,
        "num_gpus": num_gpus,
        "max_concurrency": max_concurrency,
    }
    return ray.remote(actor_class).options(**options).remote()


def kill_actor(actor: Any) -> None:
    """Kill an actor. If it does not respond, Ray sends it SIGKILL."""
    import ray

    ray.kill(actor)


@contextlib.contextmanager
def translate_ray_errors(actor_name: str) -> Iterator[None]:
    """Raise the failure of an actor call as a ConfigError or a DeploymentError."""
    from ray.exceptions import ActorDiedError, RayError

    try:
        yield
    except RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, ConfigError | DeploymentError):
            raise cause from None
        if isinstance(cause, ConnectionError):
            raise DeploymentError(f"{actor_name}: {cause}") from None
        if isinstance(error, ActorDiedError) and not error.actor_init_failed:
            raise DeploymentError(f"{actor_name} died ({_cause_of_death(error)})") from None
        raise DeploymentError(f"{actor_name} failed: {error}") from None


def _cause_of_death(error: Exception) -> str:
    """Return the first sentence of Ray's explanation. The rest only lists possible causes."""
    detail = str(error).rpartition("Worker exit detail:")[2]
    last_line = detail.strip().splitlines()[-1]
    return last_line.partition(". ")[0].rstrip(".")


async def await_actor(call: Any, actor_name: str, timeout: float | None = None) -> Any:
    """Return the result of an actor call, or raise a ConfigError or a DeploymentError.

    The timeout is counted in polls, so time for which this process was suspended does not count.
    """
    future = asyncio.ensure_future(call)
    try:
        with translate_ray_errors(actor_name):
            waited = 0.0
            while timeout is not None:
                done, _ = await asyncio.wait([future], timeout=_POLL_SECONDS)
                if done:
                    break
                waited += _POLL_SECONDS
                if waited >= timeout:
                    raise ActorTimeout(f"{actor_name} has not answered for {timeout:g} s")
            return await future
    finally:
        future.cancel()
