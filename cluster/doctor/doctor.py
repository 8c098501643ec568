"""Examine a cluster's nodes, and move bytes between them as a deployment would."""

from __future__ import annotations

import itertools
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...core.errors import ConfigError, DeploymentError
from ...core.settings import MiB, Settings, TransferSettings
from ...transfer.span.manifest import SpanError
from ...transfer.transport.base import ReadRange, StagingEndpoint
from ...transfer.transport.nics import gpu_addresses, nearest_ports
from ..actors import Actor
from ..runtime.connection import connect
from ..runtime.nodes import list_nodes, ray_errors, start_actor_on_node
from ..runtime.placement import ClusterNode, matches_labels
from .checks import (
    Finding,
    check_memlock,
    check_nics,
    check_ports,
    compare_versions,
    installed_versions,
)

if TYPE_CHECKING:
    from torch import Tensor

_READ_BYTES = 32 * MiB  # the largest chunk of a span
_READS = 5
_CONNECT_SECONDS, _READ_SECONDS, _CALL_SECONDS = 5, 20, 300
_ALL_PAIRS_UP_TO = 8  # nodes; beyond that, each reads from the next and the previous


@dataclass(frozen=True)
class ProbeEndpoint:
    """What one examiner offers to the others."""

    endpoint: StagingEndpoint
    address: tuple[str, int]  # stands in for a worker's own port
    seed: int  # of the bytes in the first half of its staging


class ProbeActor(Actor):
    """It runs where a rank would, and so under the limits and variables that a rank would have."""

    def examine(
        self, settings: TransferSettings, alone: bool
    ) -> tuple[dict[str, str], list[Finding]]:
        findings = [self._devices(), *check_nics(settings, alone), check_memlock(settings)]
        return installed_versions(), findings

    def open(self, settings: TransferSettings, host: str, gpu: bool, seed: int) -> ProbeEndpoint:
        import torch

        from ...kernels.device import allocate_staging
        from ...transfer.transport.select import select_transport

        device = torch.device("cuda:0" if gpu and torch.cuda.is_available() else "cpu")
        self._settings, self._size = settings, min(_READ_BYTES, settings.staging_size // 2)
        self._memory = allocate_staging(settings.staging_size, device)
        self._memory[: self._size] = self._pattern(seed)
        self._transport = select_transport(settings, device, host)(self._memory)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        return ProbeEndpoint(self._transport.endpoint, self._listener.getsockname()[:2], seed)

    def read(self, peer: ProbeEndpoint) -> Finding:
        try:
            socket.create_connection(peer.address, _CONNECT_SECONDS).close()
        except OSError as error:
            host, port = peer.address
            text = f"no connection to {host}:{port} ({error}); workers listen on any free port"
            return Finding("fail", "ports", text)
        try:
            seconds = min(self._timed_read(peer) for _ in range(_READS))
        except SpanError as error:
            return Finding("fail", "transfer", str(error))
        except TimeoutError:
            return Finding("fail", "transfer", f"a read did not end in {_READ_SECONDS} s")
        transport, memory = self._transport, "GPU" if self._memory.is_cuda else "host"
        text = (
            f"{self._size / seconds / 1e9:.2f} GB/s by {transport.name} over {transport.fabric} "
            f"({self._size / MiB:g} MiB into {memory} memory, best of {_READS}, every byte checked)"
        )
        if transport.fabric == "tcp" and nearest_ports(None):
            return Finding("warn", "transfer", f"{text}, although an RDMA port is active")
        if transport.fabric == "tcp" and transport.name == "nixl":
            return Finding("warn", "transfer", f"{text}; over TCP, prefer transfer.backend: ucx")
        return Finding("ok", "transfer", text)

    def _timed_read(self, peer: ProbeEndpoint) -> float:
        landing = self._memory[self._size : 2 * self._size]
        landing.zero_().any().item()  # which waits for a GPU
        began = time.perf_counter()
        self._transport.read(peer.endpoint, [ReadRange(0, self._size, self._size)]).result(
            _READ_SECONDS
        )
        seconds = time.perf_counter() - began
        if not landing.cpu().equal(self._pattern(peer.seed)):
            raise SpanError("the bytes that arrived are not those that were sent")
        return seconds

    def _pattern(self, seed: int) -> Tensor:
        import numpy as np
        import torch

        return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, self._size, np.uint8))

    def _devices(self) -> Finding:
        import torch

        from ...core.process import count_usable_cores
        from ...kernels.select import select_ops

        ops, gpus = select_ops("float32"), len(gpu_addresses())
        text = f"{count_usable_cores()} cores, {gpus or 'no'} NVIDIA GPUs; {ops.name} kernels"
        if ops.device.type == "cuda":
            gpu = torch.cuda.get_device_properties(ops.device)
            return Finding("ok", "devices", f"{text} on {gpu.name}, {gpu.total_memory >> 30} GiB")
        if gpus:
            why = "none is free or visible to Ray" if torch.version.cuda else "torch has no CUDA"
            return Finding("warn", "devices", f"{text} on the CPU, as {why}")
        if ops.name == "torch":
            return Finding("warn", "devices", f"{text}, several times slower than the C ones")
        return Finding("ok", "devices", text)


def examine(settings: Settings) -> Iterator[tuple[str, Finding]]:
    """Each finding as soon as it is made, with the node or the pair of nodes that it concerns."""
    with connect(settings.cluster):
        nodes = list_nodes()
        yield from ((_label(nodes[0], nodes), f) for f in check_ports(settings.router))
        used = _worker_nodes(nodes, settings)
        if not used:
            yield "cluster", Finding("fail", "nodes", "no node has any role's node_labels")
            return
        alone = len(used) == 1
        # A lone node gets two examiners, which share a GPU.
        executor = [
            (node, start_actor_on_node(node.id, ProbeActor, 0.5 * bool(node.free_gpus)))
            for node in used
        ]
        executor += [
            (n, start_actor_on_node(n.id, ProbeActor, 0.5 * bool(n.free_gpus)))
            for n in used
            if alone
        ]
        examined = [actor.examine.remote(settings.transfer, alone) for _, actor in executor]
        first: tuple[dict[str, str], str] | None = None
        opened: list[tuple[str, Any, ProbeEndpoint]] = []
        for seed, ((node, actor), call) in enumerate(zip(executor, examined, strict=True)):
            label = _label(node, nodes)
            try:
                found, findings = _result(call)
                first = first or (found, label)
                if not (alone and seed):
                    yield from ((label, f) for f in [compare_versions(found, *first), *findings])
                call = actor.open.remote(settings.transfer, node.address, node.free_gpus > 0, seed)
                opened.append((label, actor, _result(call)))
            except (ConfigError, DeploymentError) as error:
                yield label, Finding("fail", "transfer", str(error))
                if alone:
                    return
        for (reader, actor, _), (holder, _, opening) in _pairs(opened)[: 1 if alone else None]:
            try:
                finding = _result(actor.read.remote(opening))
            except DeploymentError as error:
                finding = Finding("fail", "transfer", str(error))
            yield reader if alone else f"{holder} -> {reader}", finding


def _worker_nodes(nodes: list[ClusterNode], settings: Settings) -> list[ClusterNode]:
    wanted = [role.node_labels for role in settings.roles.values()]
    nodes = [node for node in nodes if any(matches_labels(node, labels) for labels in wanted)]
    return [node for node in nodes if node.gpus] or nodes


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    if len(items) <= _ALL_PAIRS_UP_TO:
        return list(itertools.permutations(items, 2))
    ring = list(itertools.pairwise([*items, items[0]]))
    return ring + [(second, first) for first, second in ring]


def _label(node: ClusterNode, nodes: list[ClusterNode]) -> str:
    unique = sum(other.name == node.name for other in nodes) == 1
    return node.name if unique else f"{node.name} ({node.id[:6]})"


def _result(call: Any) -> Any:
    import ray

    if not ray.wait([call], timeout=_CALL_SECONDS)[0]:
        raise DeploymentError(f"the node has not answered for {_CALL_SECONDS} s")
    with ray_errors("the check"):
        return ray.get(call)
