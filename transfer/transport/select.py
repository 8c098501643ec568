"""Chooses a rank's transport and its network devices."""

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
    """Return the factory of a rank's transport. Other workers reach its node at `host`."""
    ports = tuple(port.name for port in nearest_ports(pci_address(device)))
    network = NetworkConfig(interface_of(host), ports, settings.require_rdma)
    return functools.partial(TRANSPORTS[settings.backend], network=network)


def pci_address(device: torch.device) -> str | None:
    """Return a GPU's PCI address as sysfs spells it, or None for any other device."""
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
