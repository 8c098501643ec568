"""Chooses a node for each rank of a worker. These are pure functions that do not need Ray."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.settings import RoleSettings


@dataclass(frozen=True)
class ClusterNode:
    """One node of the Ray cluster, with its resources at the time that it was listed."""

    id: str
    name: str
    address: str
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    cpus: int = 0
    gpus: int = 0
    free_gpus: int = 0  # not reserved by any job, including this one
    port: int = 0  # of Ray's node manager


# For each node, how many of this deployment's ranks run on each GPU. It lists only the GPUs that
# the deployment has reserved or that are free.
GpuLoads = Mapping[ClusterNode, Sequence[int]]


def matches_labels(node: ClusterNode, selectors: Mapping[str, str]) -> bool:
    """Return whether a node meets every Ray selector: `value`, `!value`, `in(a,b)`, `!in(a,b)`."""
    for key, selector in selectors.items():
        negated = selector.startswith("!")
        expression = selector.removeprefix("!")
        in_list = re.fullmatch(r"in\((.*)\)", expression)
        values = [value.strip() for value in in_list[1].split(",")] if in_list else [expression]
        has_value = node.labels.get(key) in values
        if has_value == negated:
            return False
    return True


def placement_order(role: RoleSettings) -> tuple[bool, int]:
    """Sort first the workers with the least choice of nodes: labelled ones, then large ones."""
    return not role.node_labels, -role.tp * role.pp


def fit_ranks(capacity: Mapping[ClusterNode, int], tp: int, pp: int) -> list[ClusterNode] | None:
    """Return a node for each rank, or None if the nodes' capacities (in ranks) are too small.

    The worker goes to the first node that holds all of it. Failing that, each TP group goes to one
    node if it can, because its ranks communicate in every layer, and otherwise to as few nodes as
    possible.
    """
    world_size = tp * pp
    for node in capacity:
        if capacity[node] >= world_size:
            return [node] * world_size
    if sum(capacity.values()) < world_size:
        return None

    remaining = dict(sorted(capacity.items(), key=lambda item: -item[1]))
    rank_nodes: list[ClusterNode] = []
    for _ in range(pp):
        large_enough = [node for node in remaining if remaining[node] >= tp]
        candidates = large_enough[:1] or sorted(remaining, key=lambda node: -remaining[node])
        num_unplaced = tp
        for node in candidates:
            num_ranks = min(remaining[node], num_unplaced)
            rank_nodes += [node] * num_ranks
            remaining[node] -= num_ranks
            num_unplaced -= num_ranks
    return rank_nodes


def place_on_cpus(
    ranks_per_node: Mapping[ClusterNode, int], role: RoleSettings
) -> list[ClusterNode] | None:
    """Return a node for each rank, preferring the least loaded, or None if there are no nodes.

    `ranks_per_node` counts the ranks that the deployment already runs.
    """
    if not ranks_per_node:
        return None
    nodes = sorted(ranks_per_node, key=lambda node: (ranks_per_node[node] + 1) / max(node.cpus, 1))
    rank_nodes = fit_ranks({node: node.cpus for node in nodes}, role.tp, role.pp)
    if rank_nodes is None:
        # Running more ranks than cores is slow, but it works.
        return [nodes[0]] * (role.tp * role.pp)
    return rank_nodes


def place_on_gpus(gpu_loads: GpuLoads, role: RoleSettings, share: bool) -> list[ClusterNode] | None:
    """Return a node for each rank, or None if there are too few GPUs.

    With `share`, ranks may use GPUs that other workers use, starting with the least loaded. Two
    ranks of one worker never share a GPU, because NCCL refuses that. The fullest node that fits is
    chosen, which keeps empty nodes for larger workers.
    """
    load_limits = [0]
    if share:
        load_limits = sorted({load for loads in gpu_loads.values() for load in loads})
    for max_load in load_limits:
        capacity = {}
        for node, loads in gpu_loads.items():
            capacity[node] = len([load for load in loads if load <= max_load])
        fullest_first = dict(sorted(capacity.items(), key=lambda item: item[1]))
        rank_nodes = fit_ranks(fullest_first, role.tp, role.pp)
        if rank_nodes:
            return rank_nodes
    return None


def explain_shortage(gpu_loads: GpuLoads, role: RoleSettings) -> str:
    """Say why a worker does not fit. The result follows the worker's name in a sentence."""
    labels = ", ".join(f"{key}={value}" for key, value in role.node_labels.items())
    nodes = [node for node in gpu_loads if matches_labels(node, role.node_labels)]
    if not nodes:
        actual_labels = "; ".join(
            f"{node.name} has {_format_labels(node, role.node_labels)}" for node in gpu_loads
        )
        return f"needs a node labelled {labels}, and there is none: {actual_labels}"

    world_size = role.tp * role.pp
    gpus = "GPUs" if world_size > 1 else "GPU"
    where = f" on nodes labelled {labels}" if labels else ""
    num_free = {node: gpu_loads[node].count(0) for node in nodes}
    free_by_node = ", ".join(f"{node.name} {num_free[node]} of {node.gpus}" for node in nodes)
    problem = (
        f"needs {world_size} {gpus} (tp {role.tp} x pp {role.pp}){where}, "
        f"and lacks {world_size - sum(num_free.values())}. Free: {free_by_node}"
    )
    if sum(len(gpu_loads[node]) for node in nodes) >= world_size:
        problem += ". With `cluster.mps: true` it would share those of the other workers"
    return problem


def _format_labels(node: ClusterNode, keys: Iterable[str]) -> str:
    return ", ".join(
        f"{key}={node.labels[key]}" if key in node.labels else f"no {key}" for key in keys
    )
