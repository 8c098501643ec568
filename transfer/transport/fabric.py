"""Start UCX on the chosen devices, and find out what really carries its bytes.

UCX falls back to TCP without a word, and NIXL does not say which path it took. So the evidence
comes from the kernel: the devices that UCX opened, and the bytes that reached its sockets.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import ConfigError
from .base import StagingEndpoint

log = logging.getLogger(__name__)

TCP, RDMA, SHARED_MEMORY = FABRICS = "tcp", "rdma", "shared memory"  # the slowest first

# A value that the user has set wins.
_DEFAULTS = {
    "UCX_MODULES": "^efa",  # with that module loaded, the process crashes at exit
    "UCX_TCP_TX_SEG_SIZE": "64k",  # what a receiver takes at once; the default is an eighth of it
    # Without the next two, connecting to a silent host blocks every transfer for over two minutes.
    "UCX_TCP_CONN_NB": "y",
    "UCX_TCP_SYN_CNT": "3",
    # Without the rest, a cut link goes unnoticed for hours.
    "UCX_TCP_KEEPIDLE": "5s",
    "UCX_TCP_KEEPINTVL": "2s",
    "UCX_TCP_KEEPCNT": "3",
}
_SHARED_MEMORY_NAMES = {"all", "sm", "shm", "cma", "cuda", "cuda_ipc"}  # in UCX_TLS
_LEAST_EVIDENCE = 16 << 10  # a smaller read may ride with the control messages
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's struct tcp_info
_starting = threading.Lock()  # the environment and the open files belong to the whole process


@dataclass(frozen=True)
class NetworkConfig:
    """What a transport may use. UCX_NET_DEVICES, if it is set, replaces the devices."""

    interface: str = "lo"  # for TCP; left alone, UCX would listen on every one
    rdma_ports: tuple[str, ...] = ()
    require_rdma: bool = False

    @property
    def devices(self) -> list[str]:
        chosen = os.environ.get("UCX_NET_DEVICES", "")
        devices = chosen.split(",") if chosen else [*self.rdma_ports, self.interface]
        if not self.require_rdma:
            return devices
        if chosen == "all" or chosen.startswith("^"):  # the latter lists what to leave out
            return [port for port in self.rdma_ports if port not in chosen[1:].split(",")]
        return [device for device in devices if ":" in device]


class FabricMonitor:
    """What one transport runs on. One thread uses it, but any may read `name`."""

    def __init__(self, network: NetworkConfig, can_share: bool = True) -> None:
        """`can_share`: whether UCX can copy this memory straight between processes."""
        self.machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.ports: tuple[int, ...] = ()  # on which UCX listens
        self.name = TCP  # expected at first; after reads, the slowest that a peer's took
        self._network = network
        self._has_rdma, self._may_share = False, can_share and _may_share_memory()
        self._seen: dict[str, tuple[int, str]] = {}  # by peer: the largest read judged, and how

    @contextlib.contextmanager
    def starting(self, advice: str, **settings: str) -> Iterator[None]:
        """Start UCX inside this block. `advice` says why it might not open an RDMA device."""
        required = self._network.require_rdma
        with _starting:
            devices = self._network.devices
            if not devices:
                raise ConfigError("transfer.require_rdma: this node has no active RDMA port to use")
            unusable = f"UCX could not use {', '.join(d for d in devices if ':' in d)}. {advice}"
            before = _open_files()
            try:
                with _environment(_DEFAULTS | settings, devices):
                    yield
            except ConfigError:
                raise
            except Exception as error:
                problem = f"transfer.require_rdma: {unusable}" if required else "transfer:"
                raise ConfigError(
                    f"{problem} UCX did not start on {', '.join(devices)}: {error}"
                ) from error
            opened = dict(_open_files().items() - before.items())
        self.ports = tuple(s.getsockname()[1] for s in _tcp_sockets(opened) if _listens(s))
        self._has_rdma = any(f.startswith("/dev/infiniband/uverbs") for f in opened.values())
        if self._has_rdma:
            self.name = RDMA
        elif required:
            raise ConfigError(f"transfer.require_rdma: {unusable}")
        elif any(":" in device for device in devices):
            log.warning("Spans will go between nodes by TCP: %s", unusable)
        if self._may_share and self._network.interface == "lo":  # so every peer is on this host
            self.name = SHARED_MEMORY

    def watch(self, peer: StagingEndpoint, size: int) -> Callable[[], None]:
        """Call this before a read, and its result once the read has succeeded.

        Looking takes a millisecond, so it is done only for a peer's largest read by far.
        """
        if size < max(_LEAST_EVIDENCE, 2 * self._seen.get(peer.name, (0,))[0]):
            return lambda: None
        before = self._received(peer)

        def judge() -> None:
            by_tcp = sum(n - before.get(link, 0) for link, n in self._received(peer).items())
            if 2 * by_tcp >= size:
                fabric = TCP
            elif peer.machine == self.machine and (self._may_share or not self._has_rdma):
                fabric = SHARED_MEMORY
            else:
                fabric = RDMA
            self._seen[peer.name] = size, fabric
            name = min((seen for _, seen in self._seen.values()), key=FABRICS.index)
            if name == TCP != self.name:
                log.warning("Spans arrive by TCP, not by %s as expected", self.name)
            self.name = name

        return judge

    def forget(self, peer: str) -> None:
        self._seen.pop(peer, None)

    def _received(self, peer: StagingEndpoint) -> dict[tuple[int, int], int]:
        """Bytes so far on each connection that may be the peer's: either side may have dialled."""
        received = {}
        for connection in _tcp_sockets(_open_files()):
            with contextlib.suppress(OSError, struct.error):  # not connected
                own, other = connection.getsockname()[1], connection.getpeername()[1]
                if own in self.ports or other in peer.ports:
                    info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256)
                    (received[own, other],) = _BYTES_RECEIVED.unpack_from(info)
        return received


def _may_share_memory() -> bool:
    allowed = os.environ.get("UCX_TLS", "all")
    named = bool(_SHARED_MEMORY_NAMES & set(allowed.removeprefix("^").split(",")))
    return named != allowed.startswith("^")


@contextlib.contextmanager
def _environment(defaults: dict[str, str], devices: list[str]) -> Iterator[None]:
    """Afterwards UCX's variables are as before: importing UCXX sets some that push NIXL to TCP."""
    before = {key: value for key, value in os.environ.items() if key.startswith("UCX_")}
    if all(":" in device for device in devices):  # UCX warns of each variable that it does not use
        defaults = {key: value for key, value in defaults.items() if "_TCP_" not in key}
    os.environ.update(defaults | before | {"UCX_NET_DEVICES": ",".join(devices)})
    try:
        yield
    finally:
        for key in [key for key in os.environ if key.startswith("UCX_") and key not in before]:
            del os.environ[key]
        os.environ.update(before)


def _open_files() -> dict[int, str]:
    files = {}
    with contextlib.suppress(OSError):  # having no descriptor left must not end a transport
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                files[int(descriptor)] = os.readlink(f"/proc/self/fd/{descriptor}")
    return files


def _tcp_sockets(files: dict[int, str]) -> Iterator[socket.socket]:
    """Each is borrowed from its owner until the next is asked for."""
    # SOCK_NONBLOCK, or a default timeout would change the mode of another library's socket.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    for descriptor in (number for number, target in files.items() if target.startswith("socket:")):
        with contextlib.suppress(OSError):  # closed meanwhile
            borrowed = socket.socket(socket.AF_INET, kind, 0, descriptor)
            try:
                if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                    yield borrowed
            finally:
                borrowed.detach()


def _listens(connection: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return False
