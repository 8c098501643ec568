"""Which transport a rank uses, and on which network devices."""

from __future__ import annotations

import functools

import torch

from ...core.settings import TransferSettings
from .base import TransportFactory
from .fabric import NetworkConfig
from .nics import interface_of, nearest_ports
from .nixl import NixlTransport
from .ucx import UcxTransport

TRANSPORTS = {"nixl": NixlTransport, "ucx": UcxTransport}


def select_transport(
    settings: TransferSettings, device: torch.device, host: str
) -> TransportFactory:
    """`host` is the address at which the other workers reach this rank's node."""
    ports = tuple(port.name for port in nearest_ports(pci_address(device)))
    network = NetworkConfig(interface_of(host), ports, settings.require_rdma)
    return functools.partial(TRANSPORTS[settings.backend], network=network)


def pci_address(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
