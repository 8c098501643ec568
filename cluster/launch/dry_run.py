"""What a launcher's --dry-run finds out without reaching any host.

It makes the checks of `kvspan serve` on this machine, and places the ranks by the same rules as the
supervisor, on nodes that are only described.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...core.addresses import bracket_host
from ...core.defaults import resolve_roles
from ...core.errors import ConfigError
from ...core.process import count_usable_cores
from ...core.settings import RoleSettings, Settings
from ...models.loading.hub import HubUnreachable
from ...models.loading.source import open_model
from ...router.intake.processor import InputProcessor
from ..configs import RoleConfigs
from ..runtime.placement import (
    ClusterNode,
    explain_shortage,
    matches_labels,
    place_on_cpus,
    place_on_gpus,
    placement_order,
)
from .host import HOST_LABEL, node_labels

_RAY_LABEL_PREFIX = "ray.io/"  # Ray gives a node these labels when it starts
_ANY_ADDRESS = ("0.0.0.0", "::", "")

_Placement = dict[str, list[ClusterNode]]  # each rank's node, by worker name


@dataclass(frozen=True)
class PlannedNodes:
    """The nodes that a launch would have."""

    names: Sequence[str]  # the first is the head
    gpus_per_node: int | None  # None if it is not known
    has_real_names: bool = True  # Slurm chooses its nodes only when the job starts

    def describe(self, gpus_per_node: int) -> list[ClusterNode]:
        """Return the nodes in the order in which the supervisor lists them."""
        head, *others = (
            ClusterNode(
                id=str(number),
                name=name,
                address=name,
                labels=node_labels(name, number),
                cpus=count_usable_cores(),
                gpus=gpus_per_node,
            )
            for number, name in enumerate(self.names)
        )
        return [head, *sorted(others, key=lambda node: node.name)]

    def can_check(self, label: str) -> bool:
        if label == HOST_LABEL:
            return self.has_real_names
        return not label.startswith(_RAY_LABEL_PREFIX)


def rehearse(settings: Settings, nodes: PlannedNodes) -> list[str]:
    """Return lines that say where ranks and clients go. Raises ConfigError if it cannot work."""
    num_gpus = nodes.gpus_per_node
    if num_gpus:
        settings = resolve_roles(settings, num_gpus * len(nodes.names))
    unchecked = ["the nodes' memory, ports, NICs and TLS files"]
    unchecked += _check_model(settings, on_gpu=num_gpus != 0)

    workers = {}
    for role, role_settings in settings.roles.items():
        selectors = role_settings.node_labels
        known = {label: value for label, value in selectors.items() if nodes.can_check(label)}
        unchecked += [f"{role}'s label {label}" for label in selectors if label not in known]
        checkable = role_settings.model_copy(update={"node_labels": known})
        workers |= {f"{role}-{replica}": checkable for replica in range(role_settings.replicas)}

    if num_gpus is None:
        num_gpus = _fewest_gpus_per_node(workers, nodes, settings.cluster.mps)
        heading = f"If each node has {num_gpus} GPUs, the fewest that fit (see --gpus-per-node):"
    else:
        heading = f"With {num_gpus or 'no'} GPUs on each node:"
    placement = _place(workers, nodes.describe(num_gpus), settings.cluster.mps)
    return [
        heading,
        *(_describe_worker(name, role, placement[name]) for name, role in workers.items()),
        _describe_endpoint(settings, head=nodes.names[0]),
        *(f"Not checked: {what}." for what in unchecked),
    ]


def _check_model(settings: Settings, on_gpu: bool) -> list[str]:
    """Open the model as the supervisor and the router do. Returns what could not be checked."""
    names = filter(None, [settings.model, settings.speculation.model])
    is_local = all(Path(name).expanduser().exists() for name in names)
    weights = settings.weights if is_local else "random"  # so that none are downloaded
    try:
        source = open_model(settings.model, settings.dtype, weights, settings.revision)
    except HubUnreachable:
        return [f"{settings.model} and whether the layouts suit it, as the hub is out of reach"]
    InputProcessor(RoleConfigs(settings, source, on_gpu).served_model())
    return [] if weights == settings.weights else ["the weights, which are not downloaded"]


def _fewest_gpus_per_node(workers: dict[str, RoleSettings], nodes: PlannedNodes, mps: bool) -> int:
    num_ranks = sum(role.tp * role.pp for role in workers.values())
    for count in range(1, num_ranks):
        try:
            _place(workers, nodes.describe(count), mps)
        except ConfigError:
            continue
        return count
    return num_ranks


def _place(workers: dict[str, RoleSettings], nodes: list[ClusterNode], mps: bool) -> _Placement:
    gpu_loads = {node: [0] * node.gpus for node in nodes}
    num_ranks = dict.fromkeys(nodes, 0)
    placement = {}
    for name, role in sorted(workers.items(), key=lambda item: placement_order(item[1])):
        allowed = [node for node in nodes if matches_labels(node, role.node_labels)]
        if nodes[0].gpus:
            rank_nodes = place_on_gpus({node: gpu_loads[node] for node in allowed}, role, mps)
        else:
            rank_nodes = place_on_cpus({node: num_ranks[node] for node in allowed}, role)
        if not rank_nodes:
            raise ConfigError(f"{name} {explain_shortage(gpu_loads, role)}")
        placement[name] = rank_nodes
        for node in set(rank_nodes):
            count = rank_nodes.count(node)
            num_ranks[node] += count
            loads = sorted(gpu_loads[node])  # its ranks take the least loaded GPUs
            gpu_loads[node] = [load + 1 for load in loads[:count]] + loads[count:]
    return placement


def _describe_worker(name: str, role: RoleSettings, rank_nodes: list[ClusterNode]) -> str:
    places = []
    start = 0
    for node, run in itertools.groupby(rank_nodes):
        stop = start + len(list(run))
        ranks = f"rank {start}" if stop == start + 1 else f"ranks {start}-{stop - 1}"
        places.append(f"{ranks} on {node.name}")
        start = stop
    return f"  {name} (tp {role.tp}, pp {role.pp}, dcp {role.dcp}): {', '.join(places)}"


def _describe_endpoint(settings: Settings, head: str) -> str:
    router = settings.router
    host = head if router.host in _ANY_ADDRESS else router.host
    host = bracket_host(host)
    scheme = "https" if router.tls_certificate else "http"
    http = f"{scheme}://{host}:{router.http_port or 'ANY_PORT'}/v1"
    line = f"OpenAI API at {http}, gRPC at {host}:{router.grpc_port or 'ANY_PORT'}"
    if router.host in ("127.0.0.1", "::1", "localhost"):
        return f"{line}, for clients on {head} only. For others, set router.host."
    return f"{line}."
