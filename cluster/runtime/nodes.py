"""The cluster's nodes, and actors on them. Use these within `connection.connect`."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from ...core.errors import ConfigError, DeploymentError
from .placement import ClusterNode

NODE_ID_LABEL = "ray.io/node-id"
_CALLS_AT_ONCE = 4
_CONNECT_SECONDS = 2


def list_nodes() -> list[ClusterNode]:
    """The living nodes, this process's own first."""
    import ray
    from ray._private.state import available_resources_per_node

    free, own = available_resources_per_node(), ray.get_runtime_context().get_node_id()
    nodes = [
        ClusterNode(
            id=node["NodeID"],
            name=node["NodeName"],
            address=node["NodeManagerAddress"],
            labels=node["Labels"],
            cpus=int(node["Resources"].get("CPU", 0)),
            gpus=int(node["Resources"].get("GPU", 0)),
            free_gpus=int(free.get(node["NodeID"], {}).get("GPU", 0)),
            port=node["NodeManagerPort"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
    return sorted(nodes, key=lambda node: (node.id != own, node.name))


async def split_by_reachability(
    nodes: list[ClusterNode],
) -> tuple[list[ClusterNode], list[ClusterNode]]:
    """Those of `survey` that take a connection, and those that do not."""

    async def answers(node: ClusterNode) -> bool:
        if node is nodes[0]:
            return True
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                _, writer = await asyncio.open_connection(node.address, node.port)
            writer.close()
            return True
        return False

    heard = dict(zip(nodes, await asyncio.gather(*map(answers, nodes)), strict=True))
    return [node for node in nodes if heard[node]], [node for node in nodes if not heard[node]]


def kernels_use_gpus() -> bool:
    """Ray counts a node's GPUs even if they do not. Every node has the same packages."""
    return os.environ.get("KVSPAN_KERNELS") not in ("c", "torch") and "+cpu" not in version("torch")


def count_usable_gpus() -> int:
    return sum(node.gpus for node in list_nodes()) if kernels_use_gpus() else 0


def start_actor_on_node(node: str, kind: type, gpus: float = 0, **options: Any) -> Any:
    """An actor on the node with this id. It ends with this process at the latest."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return start_actor(kind, NodeAffinitySchedulingStrategy(node, soft=False), gpus, **options)


def start_actor(kind: type, strategy: Any, gpus: float, calls: int = _CALLS_AT_ONCE) -> Any:
    import ray

    options = {"num_cpus": 0, "num_gpus": gpus, "max_concurrency": calls}
    return ray.remote(kind).options(scheduling_strategy=strategy, **options).remote()


def kill_actor(actor: Any) -> None:
    """Ray sends SIGKILL to one that does not answer."""
    import ray

    ray.kill(actor)


@contextlib.contextmanager
def ray_errors(what: str) -> Iterator[None]:
    """A call's failure as one of our errors. `what` names the actor."""
    from ray.exceptions import ActorDiedError, RayError

    try:
        yield
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), ConfigError | DeploymentError):
            raise cause from None
        if isinstance(cause, ConnectionError):
            raise DeploymentError(f"{what}: {cause}") from None
        if isinstance(error, ActorDiedError) and not error.actor_init_failed:
            # Ray says why if it knows, and then goes on to list every cause that there could be.
            why = str(error).rpartition("Worker exit detail:")[2].strip().splitlines()[-1]
            raise DeploymentError(f"{what} died ({why.partition('. ')[0].rstrip('.')})") from None
        raise DeploymentError(f"{what} failed: {error}") from None


async def await_actor(call: Any, what: str, seconds: float | None = None) -> Any:
    """What a call returns. Time for which this process was itself stopped does not count."""
    future = asyncio.ensure_future(call)
    try:
        with ray_errors(what):
            waited = 0
            while seconds is not None and not (await asyncio.wait([future], timeout=0.5))[0]:
                if (waited := waited + 0.5) >= seconds:
                    raise DeploymentError(f"{what} has not answered for {seconds:g} s")
            return await future
    finally:
        future.cancel()
