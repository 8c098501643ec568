"""Chooses the network devices of a rank, from the PCI tree that Linux shows in sysfs."""

from __future__ import annotations

import ipaddress
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...core.errors import ConfigError

SYSFS = Path("/sys")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"


@dataclass(frozen=True)
class RdmaPort:
    """One port of an RDMA device."""

    name: str  # as UCX knows it, such as mlx5_0:1
    active: bool
    link_layer: str
    gigabits: float
    device: Path  # its place in the PCI tree


def rdma_ports(sysfs: Path = SYSFS) -> list[RdmaPort]:
    """Return every port of every RDMA device, whether or not it is active."""
    return [
        RdmaPort(
            name=f"{port.parents[1].name}:{port.name}",
            active=_read_attribute(port / "state").endswith(" ACTIVE"),
            link_layer=_read_attribute(port / "link_layer"),
            gigabits=float(_read_attribute(port / "rate").partition(" ")[0] or 0),
            device=(port.parents[1] / "device").resolve(),
        )
        for port in sorted(sysfs.glob("class/infiniband/*/ports/*"))
    ]


def gpu_addresses(sysfs: Path = SYSFS) -> list[str]:
    """Return the PCI address of every NVIDIA GPU, whether or not this process may use it."""
    return [
        device.name
        for device in sorted(sysfs.glob("bus/pci/devices/*"))
        if _read_attribute(device / "vendor") == _NVIDIA_VENDOR
        and _read_attribute(device / "class").startswith(_DISPLAY_CLASS)
    ]


def nearest_ports(gpu: str | None, sysfs: Path = SYSFS) -> list[RdmaPort]:
    """Return the active ports for the GPU at this PCI address, or all of them if there is none.

    GPUs that have the same nearest ports divide them among themselves. So two GPUs and two NICs
    behind one switch get one each, and a lone GPU gets all (a DGX Spark shows one NIC as several).
    """
    ports = [port for port in rdma_ports(sysfs) if port.active]
    gpus = gpu_addresses(sysfs)
    if not ports or gpu not in gpus:
        return ports
    nearest = {other: _closest_ports(sysfs / "bus/pci/devices" / other, ports) for other in gpus}
    sharers = [other for other in gpus if nearest[other] == nearest[gpu]]
    first = sharers.index(gpu) % len(nearest[gpu])
    return nearest[gpu][first :: len(sharers)]


def interface_of(host: str) -> str:
    """Return the network interface that has this IP address."""
    try:
        wanted = ipaddress.ip_address(host)
    except ValueError:
        raise ConfigError(f"expected this node's IP address, got {host!r}") from None
    if wanted.is_loopback:
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        for family, address, *_ in addresses:
            is_ip = family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and ipaddress.ip_address(address.partition("%")[0]) == wanted:
                return name.partition(":")[0]  # eth0:1 is a second address of eth0
    raise ConfigError(f"no network interface of this node has the address {host}")


def _closest_ports(gpu: Path, ports: list[RdmaPort]) -> list[RdmaPort]:
    """Return the fastest ports behind the GPU's switch, or else its host bridge, or its socket."""
    gpu = gpu.resolve()

    def closeness(port: RdmaPort) -> tuple[int, bool, float]:
        common_path = Path(os.path.commonpath([gpu, port.device])).parts
        same_socket = _read_attribute(gpu / "numa_node") == _read_attribute(
            port.device / "numa_node"
        )
        return len(common_path), same_socket, port.gigabits

    best = max(map(closeness, ports))
    return [port for port in ports if closeness(port) == best]


def _read_attribute(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:  # drivers leave some files out, and fail reads of others while a link is down
        return ""
