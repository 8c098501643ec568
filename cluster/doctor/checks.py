"""The checks that `kvspan doctor` runs on one node. They need neither Ray nor torch."""

from __future__ import annotations

import platform
import resource
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from ...core.defaults import MAX_STAGING_SIZE
from ...core.setting_types import MiB
from ...core.settings import RouterSettings, TransferSettings
from ...transfer.transport.nics import SYSFS, RdmaPort, gpu_addresses, nearest_ports, rdma_ports

Level = Literal["ok", "warn", "fail"]
_PACKAGES = "kvspan", "torch", "ray", "transformers", "nixl", "ucxx-cu12", "ucxx-cu13"


@dataclass(frozen=True)
class Finding:
    """The result of one check, which is one line of the doctor's output."""

    level: Level
    topic: str
    text: str


def installed_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        distribution = next(iter(metadata.distributions(name=package)), None)
        if distribution:
            versions[package] = distribution.version
    return versions


def compare_versions(
    versions: dict[str, str], reference: dict[str, str], reference_node: str
) -> Finding:
    """Compare two nodes' versions. A different kvspan fails, and any other difference warns."""
    differences = []
    for name in versions | reference:
        here = versions.get(name, "none")
        there = reference.get(name, "none")
        if here != there:
            differences.append(f"{name} {here} here, {there} on {reference_node}")
    if differences:
        level = "warn" if versions.get("kvspan") == reference.get("kvspan") else "fail"
        return Finding(level, "versions", "; ".join(differences))
    return Finding("ok", "versions", ", ".join(f"{name} {versions[name]}" for name in versions))


def check_nics(
    settings: TransferSettings, single_node: bool, sysfs: Path = SYSFS
) -> Iterator[Finding]:
    """Report the RDMA ports and which GPU uses which. A single node gains nothing from RDMA."""
    ports = rdma_ports(sysfs)
    if not any(port.active for port in ports):
        state = f"every RDMA port is down ({_port_names(ports)})" if ports else "no RDMA device"
        if settings.require_rdma:
            yield Finding("fail", "NICs", f"{state}, and transfer.require_rdma is set")
        elif single_node:
            yield Finding("ok", "NICs", f"{state}; one node needs none")
        else:
            yield Finding("warn", "NICs", f"{state}: spans go between nodes by TCP")
        return
    for port in ports:
        state = f"{port.link_layer}, {port.gigabits:g} Gb/s" if port.active else "down, not used"
        yield Finding("ok", "NICs", f"{port.name}: {state}")
    for gpu in gpu_addresses(sysfs):
        yield Finding("ok", "NICs", f"GPU {gpu} uses {_port_names(nearest_ports(gpu, sysfs))}")


def check_memlock(settings: TransferSettings, sysfs: Path = SYSFS) -> Finding:
    """Check the limit on locked memory, which matters only with RDMA."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("ok", "memlock", "unlimited")
    if not nearest_ports(None, sysfs):
        return Finding("ok", "memlock", f"{limit / MiB:g} MiB; only RDMA needs more")
    staging = f"up to {(settings.staging_size or MAX_STAGING_SIZE) / MiB:g} MiB"
    return Finding(
        "warn",
        "memlock",
        f"{limit / MiB:g} MiB, and RDMA locks a rank's staging ({staging}) "
        "and its queues: start Ray under `ulimit -l unlimited`",
    )


def check_ports(settings: RouterSettings) -> Iterator[Finding]:
    """Check that the router could listen on its ports on this node."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    if settings.http_port != 0 and settings.http_port == settings.grpc_port:
        yield Finding("fail", "ports", "router.http_port and router.grpc_port are the same")
    for key, port in (("http_port", settings.http_port), ("grpc_port", settings.grpc_port)):
        where = f"router.{key} {settings.host}:{port}"
        try:
            with socket.socket(family) as probe:  # binds for a moment, but never listens
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((settings.host, port))
        except OSError as error:
            yield Finding("fail", "ports", f"{where}: {error.strerror}")
        else:
            yield Finding("ok", "ports", f"{where} is free")


def _port_names(ports: list[RdmaPort]) -> str:
    return ", ".join(port.name for port in ports)
