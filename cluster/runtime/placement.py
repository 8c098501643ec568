"""Which node each rank of a worker goes to. Pure arithmetic: nothing here needs Ray."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...core.settings import RoleSettings


@dataclass(frozen=True)
class ClusterNode:
    id: str
    name: str
    address: str
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    cpus: int = 0
    gpus: int = 0
    free_gpus: int = 0  # that no job has taken, ours included
    port: int = 0  # of Ray's node manager


def matches_labels(node: ClusterNode, wanted: Mapping[str, str]) -> bool:
    """By Ray's selectors: `value`, `!value`, `in(a,b)` and `!in(a,b)`."""
    for key, selector in wanted.items():
        positive = selector.removeprefix("!")
        listed = re.fullmatch(r"in\((.*)\)", positive)
        values = [value.strip() for value in listed[1].split(",")] if listed else [positive]
        if (node.labels.get(key) in values) != (positive == selector):
            return False
    return True


def fit_ranks(room: Mapping[ClusterNode, int], tp: int, pp: int) -> list[ClusterNode] | None:
    """A node for each rank, given how many each node can take, or None if that is too few.

    The worker goes to the first node that holds it all. Failing that, each TP group goes to one
    node where it can, since those ranks talk in every layer, and else to as few as possible.
    """
    if whole := next((node for node in room if room[node] >= tp * pp), None):
        return [whole] * (tp * pp)
    if sum(room.values()) < tp * pp:
        return None
    left = dict(sorted(room.items(), key=lambda item: -item[1]))
    chosen: list[ClusterNode] = []
    for _ in range(pp):
        home = next((node for node in left if left[node] >= tp), None)
        missing = tp
        for node in [home] if home else sorted(left, key=lambda node: -left[node]):
            taken = min(left[node], missing)
            chosen += [node] * taken
            left[node] -= taken
            missing -= taken
    return chosen


def place_on_cpus(load: Mapping[ClusterNode, int], own: RoleSettings) -> list[ClusterNode] | None:
    """`load` counts our ranks on each node. More ranks than cores is slow, but works."""
    nodes = sorted(load, key=lambda node: (load[node] + 1) / max(node.cpus, 1))
    room = {node: node.cpus for node in nodes}
    return fit_ranks(room, own.tp, own.pp) or nodes[:1] * (own.tp * own.pp) or None


def place_on_gpus(
    tenants: Mapping[ClusterNode, Sequence[int]], own: RoleSettings, share: bool
) -> list[ClusterNode] | None:
    """`tenants` counts our ranks on each GPU that is ours or free.

    GPUs are shared as little as possible, and never within a worker, which NCCL refuses. Of nodes
    that will do, the fullest is taken, which keeps whole ones for larger workers.
    """
    levels = sorted({count for counts in tenants.values() for count in counts}) if share else [0]
    for level in levels:
        room = {node: sum(count <= level for count in counts) for node, counts in tenants.items()}
        if chosen := fit_ranks(
            dict(sorted(room.items(), key=lambda item: item[1])), own.tp, own.pp
        ):
            return chosen
    return None


def explain_shortage(tenants: Mapping[ClusterNode, Sequence[int]], own: RoleSettings) -> str:
    """Why a worker fits on none of the cluster's nodes, as the rest of a sentence about it."""
    labels = ", ".join(f"{key}={value}" for key, value in own.node_labels.items())
    nodes = [node for node in tenants if matches_labels(node, own.node_labels)]
    if not nodes:
        found = "; ".join(f"{node.name} has {_labels(node, own.node_labels)}" for node in tenants)
        return f"needs a node labelled {labels}, and there is none: {found}"
    ranks, where = own.tp * own.pp, f" on nodes labelled {labels}" if labels else ""
    free = {node: list(tenants[node]).count(0) for node in nodes}
    found = ", ".join(f"{node.name} {free[node]} of {node.gpus}" for node in nodes)
    problem = (
        f"needs {ranks} GPU{'s' * (ranks > 1)} (tp {own.tp} x pp {own.pp}){where}, "
        f"and lacks {ranks - sum(free.values())}. Free: {found}"
    )
    if sum(len(tenants[node]) for node in nodes) >= ranks:
        problem += ". With `cluster.mps: true` it would share those of the other workers"
    return problem


def _labels(node: ClusterNode, keys: Mapping[str, str]) -> str:
    return ", ".join(f"{k}={node.labels[k]}" if k in node.labels else f"no {k}" for k in keys)
