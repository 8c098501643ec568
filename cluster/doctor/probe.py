"""The actor that `kvspan doctor` runs on each node, to check the node and to time transfers."""

from __future__ import annotations

import socket
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.defaults import MIN_STAGING_SIZE
from ...core.errors import ConfigError
from ...core.process import count_usable_cores
from ...core.setting_types import MiB
from ...core.settings import TransferSettings
from ...transfer.span.manifest import SpanError
from ...transfer.transport.base import ReadRange, StagingEndpoint
from ...transfer.transport.nics import gpu_addresses, nearest_ports
from ..actors import Actor
from .checks import Finding, check_memlock, check_nics, installed_versions

if TYPE_CHECKING:
    from torch import Tensor

_MAX_READ_BYTES = 32 * MiB  # the largest chunk of a span
_NUM_READS = 5
_CONNECT_SECONDS = 5
_READ_SECONDS = 20


@dataclass(frozen=True)
class ProbeEndpoint:
    """What other probes need in order to read from a probe."""

    endpoint: StagingEndpoint
    address: tuple[str, int]  # a listening socket that stands in for a worker's gRPC port
    seed: int  # of the random bytes at the start of the probe's staging buffer


class ProbeActor(Actor):
    """Checks one node. As an actor, it has the same limits and environment as a rank would."""

    def check_node(
        self, settings: TransferSettings, single_node: bool, has_gpu: bool
    ) -> tuple[dict[str, str], list[Finding]]:
        """Return the node's package versions, and the findings on its hardware and limits."""
        findings = [
            _check_devices(has_gpu),
            *check_nics(settings, single_node),
            check_memlock(settings),
        ]
        return installed_versions(), findings

    def open_endpoint(
        self, settings: TransferSettings, host: str, use_gpu: bool, seed: int
    ) -> ProbeEndpoint:
        """Start a transport on a staging buffer that holds random bytes for others to read."""
        import torch

        from ...kernels.device import allocate_staging
        from ...transfer.transport.select import select_transport

        device = torch.device("cuda:0" if use_gpu and torch.cuda.is_available() else "cpu")
        staging_size = settings.staging_size or MIN_STAGING_SIZE
        self._read_size = min(_MAX_READ_BYTES, staging_size // 2)
        self._staging = allocate_staging(staging_size, device)
        self._staging[: self._read_size] = _random_bytes(seed, self._read_size)
        transport_factory = select_transport(settings, device, host)
        self._transport = transport_factory(self._staging)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        address = self._listener.getsockname()[:2]
        return ProbeEndpoint(self._transport.endpoint, address, seed)

    def check_transfer(self, peer: ProbeEndpoint) -> Finding:
        """Read from another probe several times, and report the best bandwidth."""
        try:
            socket.create_connection(peer.address, _CONNECT_SECONDS).close()
        except OSError as error:
            host, port = peer.address
            text = f"no connection to {host}:{port} ({error}); workers listen on any free port"
            return Finding("fail", "ports", text)
        try:
            seconds = min(self._time_read(peer) for _ in range(_NUM_READS))
        except SpanError as error:
            return Finding("fail", "transfer", str(error))
        except TimeoutError:
            return Finding("fail", "transfer", f"a read did not end in {_READ_SECONDS} s")

        transport = self._transport
        memory = "GPU" if self._staging.is_cuda else "host"
        size = self._read_size
        text = (
            f"{size / seconds / 1e9:.2f} GB/s by {transport.name} over {transport.fabric} "
            f"({size / MiB:g} MiB into {memory} memory, best of {_NUM_READS}, every byte checked)"
        )
        if transport.fabric == "tcp" and nearest_ports(None):
            return Finding("warn", "transfer", f"{text}, although an RDMA port is active")
        if transport.fabric == "tcp" and transport.name == "nixl":
            return Finding("warn", "transfer", f"{text}; over TCP, prefer transfer.backend: ucx")
        return Finding("ok", "transfer", text)

    def _time_read(self, peer: ProbeEndpoint) -> float:
        """Read the peer's bytes, verify them, and return the seconds that the read took."""
        size = self._read_size
        destination = self._staging[size : 2 * size]
        destination.zero_()
        destination.any().item()  # on a GPU, this waits until the zeroing is done
        read = ReadRange(remote_offset=0, local_offset=size, size=size)
        start_time = time.perf_counter()
        self._transport.read(peer.endpoint, [read]).result(_READ_SECONDS)
        seconds = time.perf_counter() - start_time
        if not destination.cpu().equal(_random_bytes(peer.seed, size)):
            raise SpanError("the bytes that arrived are not those that were sent")
        return seconds


def _random_bytes(seed: int, size: int) -> Tensor:
    import numpy as np
    import torch

    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, size, np.uint8))


def _check_devices(has_gpu: bool) -> Finding:
    """Report which kernels a rank would use here, and on which device."""
    import torch

    from ...kernels.select import select_ops

    try:
        ops = select_ops("float32", has_gpu=has_gpu)
    except ConfigError as error:
        return Finding("fail", "devices", str(error))
    num_gpus = len(gpu_addresses())
    text = f"{count_usable_cores()} cores, {num_gpus or 'no'} NVIDIA GPUs; {ops.name} kernels"
    if ops.device.type == "cuda":
        gpu = torch.cuda.get_device_properties(ops.device)
        return Finding("ok", "devices", f"{text} on {gpu.name}, {gpu.total_memory >> 30} GiB")
    if num_gpus:
        reason = "none is free or visible to Ray" if torch.version.cuda else "torch has no CUDA"
        return Finding("warn", "devices", f"{text} on the CPU, as {reason}")
    if ops.name == "torch":
        return Finding("warn", "devices", f"{text}, several times slower than the C ones")
    return Finding("ok", "devices", text)
