"""Checks every node that would run a worker, and times transfers between those nodes."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from ...core.errors import ConfigError, DeploymentError
from ...core.settings import Settings, TransferSettings
from ..runtime.connection import connect
from ..runtime.nodes import kernels_use_gpus, list_nodes, start_actor_on_node, translate_ray_errors
from ..runtime.placement import ClusterNode, matches_labels
from .checks import Finding, check_ports, compare_versions
from .probe import ProbeActor, ProbeEndpoint

_CALL_SECONDS = 300
_MAX_NODES_FOR_ALL_PAIRS = 8


@dataclass
class _Probe:
    node: ClusterNode
    label: str  # how the output names the node
    actor: Any
    endpoint: ProbeEndpoint | None = None  # None until the probe's transport has started


def check_cluster(settings: Settings) -> Iterator[tuple[str, Finding]]:
    """Yield each finding as soon as it is made, with the node or pair of nodes that it concerns."""
    with connect(settings.cluster):
        all_nodes = list_nodes()
        for finding in check_ports(settings.router):
            yield _node_label(all_nodes[0], all_nodes), finding
        nodes = _worker_nodes(all_nodes, settings)
        if not nodes:
            yield "cluster", Finding("fail", "nodes", "no node has any role's node_labels")
            return
        single_node = len(nodes) == 1
        if single_node:
            nodes = nodes * 2  # two probes on the same node, so that one can read from the other
        probes = [_start_probe(node, all_nodes) for node in nodes]
        ready_probes = yield from _check_nodes(probes, settings.transfer, single_node)
        yield from _check_transfers(ready_probes, single_node)


def _start_probe(node: ClusterNode, all_nodes: list[ClusterNode]) -> _Probe:
    num_gpus = 0.5 if node.free_gpus else 0  # half, so that two probes can share one GPU
    actor = start_actor_on_node(node.id, ProbeActor, num_gpus=num_gpus)
    return _Probe(node, _node_label(node, all_nodes), actor)


def _check_nodes(
    probes: list[_Probe], settings: TransferSettings, single_node: bool
) -> Generator[tuple[str, Finding], None, list[_Probe]]:
    """Yield each node's findings, and return the probes whose transport has started."""
    calls = []
    for probe in probes:
        has_gpu = kernels_use_gpus() and probe.node.free_gpus > 0
        calls.append(probe.actor.check_node.remote(settings, single_node, has_gpu))
    reference: tuple[dict[str, str], str] | None = None  # the first node's versions and label
    ready_probes = []
    for index, probe in enumerate(probes):
        try:
            versions, findings = _get_result(calls[index])
            if reference is None:
                reference = versions, probe.label
            if index == 0 or not single_node:  # report a node only once
                yield probe.label, compare_versions(versions, *reference)
                for finding in findings:
                    yield probe.label, finding
            call = probe.actor.open_endpoint.remote(
                settings, host=probe.node.address, use_gpu=probe.node.free_gpus > 0, seed=index
            )
            probe.endpoint = _get_result(call)
            ready_probes.append(probe)
        except (ConfigError, DeploymentError) as error:
            yield probe.label, Finding("fail", "transfer", str(error))
            if single_node:
                return []
    return ready_probes


def _check_transfers(probes: list[_Probe], single_node: bool) -> Iterator[tuple[str, Finding]]:
    pairs = _transfer_pairs(probes)
    if single_node:
        pairs = pairs[:1]
    for reader, sender in pairs:
        try:
            finding = _get_result(reader.actor.check_transfer.remote(sender.endpoint))
        except DeploymentError as error:
            finding = Finding("fail", "transfer", str(error))
        where = reader.label if single_node else f"{sender.label} -> {reader.label}"
        yield where, finding


def _transfer_pairs(probes: list[_Probe]) -> list[tuple[_Probe, _Probe]]:
    """Return (reader, sender) pairs: all of them, or in a large cluster only ring neighbours."""
    if len(probes) <= _MAX_NODES_FOR_ALL_PAIRS:
        return list(itertools.permutations(probes, 2))
    ring = list(itertools.pairwise([*probes, probes[0]]))
    return ring + [(second, first) for first, second in ring]


def _worker_nodes(nodes: list[ClusterNode], settings: Settings) -> list[ClusterNode]:
    """Return the nodes that some role may use. If any of them has GPUs, return only those."""
    allowed = []
    for node in nodes:
        if any(matches_labels(node, role.node_labels) for role in settings.roles.values()):
            allowed.append(node)
    return [node for node in allowed if node.gpus] or allowed


def _node_label(node: ClusterNode, all_nodes: list[ClusterNode]) -> str:
    names = [other.name for other in all_nodes]
    return node.name if names.count(node.name) == 1 else f"{node.name} ({node.id[:6]})"


def _get_result(call: Any) -> Any:
    import ray

    ready, _ = ray.wait([call], timeout=_CALL_SECONDS)
    if not ready:
        raise DeploymentError(f"the node has not answered for {_CALL_SECONDS} s")
    with translate_ray_errors("the check"):
        return ray.get(call)
