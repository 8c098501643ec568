"""Starts UCX on the chosen devices, and finds out what really carries its bytes.

UCX falls back to TCP silently, and NIXL does not say which path it took. So the evidence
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
from typing import NamedTuple

from ...core.errors import ConfigError
from .base import StagingEndpoint

log = logging.getLogger(__name__)

TCP = "tcp"
RDMA = "rdma"
SHARED_MEMORY = "shared memory"
FABRICS = (TCP, RDMA, SHARED_MEMORY)  # the slowest first

# UCX's environment variables. A value that the user has set takes precedence.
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
# For staging in GPU memory. Left to itself, UCX reads by CUDA IPC only where it sees NVLink.
CUDA_SETTINGS = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
_SHARED_MEMORY_NAMES = {"all", "sm", "shm", "cma", "cuda", "cuda_ipc"}  # in UCX_TLS
_MIN_MEASURED_BYTES = 16 << 10  # a smaller read may travel with the control messages
_BYTES_RECEIVED = struct.Struct("128xQ")  # in Linux's struct tcp_info
_start_lock = threading.Lock()  # the environment and the open files belong to the whole process


@dataclass(frozen=True)
class NetworkConfig:
    """The network devices that a transport may use, unless UCX_NET_DEVICES names others."""

    interface: str = "lo"  # for TCP; by default UCX would listen on every interface
    rdma_ports: tuple[str, ...] = ()
    require_rdma: bool = False

    @property
    def devices(self) -> list[str]:
        """The devices to give to UCX. With `require_rdma`, these are RDMA ports only."""
        chosen = os.environ.get("UCX_NET_DEVICES", "")
        devices = chosen.split(",") if chosen else [*self.rdma_ports, self.interface]
        if not self.require_rdma:
            return devices
        if chosen == "all" or chosen.startswith("^"):  # the latter lists what to leave out
            return [port for port in self.rdma_ports if port not in chosen[1:].split(",")]
        return [device for device in devices if _is_rdma_port(device)]


class _Measurement(NamedTuple):
    """The largest read from one peer that has been measured, and the fabric that carried it."""

    size: int
    fabric: str


class FabricMonitor:
    """Starts UCX for one transport, and tracks which fabric carries its reads.

    Only one thread calls its methods, but any may read `name`. `can_share` says whether UCX is able
    to copy the transport's memory directly between processes.
    """

    def __init__(self, network: NetworkConfig, can_share: bool = True) -> None:
        self.machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.ports: tuple[int, ...] = ()  # on which UCX listens
        self.name = TCP  # at first the expected fabric; after reads, the slowest of any peer
        self._network = network
        self._has_rdma = False
        self.may_share = can_share and _may_share_memory()
        self._measurements: dict[str, _Measurement] = {}  # by peer

    @contextlib.contextmanager
    def starting(self, advice: str, **settings: str) -> Iterator[None]:
        """Set UCX's variables for a block that starts UCX, and then see which devices it opened.

        `advice` goes into the message if UCX opens no RDMA device. `settings` are more variables.
        """
        required = self._network.require_rdma
        with _start_lock:
            devices = self._network.devices
            if not devices:
                raise ConfigError("transfer.require_rdma: this node has no active RDMA port to use")
            rdma_ports = [device for device in devices if _is_rdma_port(device)]
            unusable = f"UCX could not use {', '.join(rdma_ports)}. {advice}"
            files_before = _open_files()
            try:
                with _ucx_environment(_DEFAULTS | settings, devices):
                    yield
            except ConfigError:
                raise
            except Exception as error:
                problem = f"transfer.require_rdma: {unusable}" if required else "transfer:"
                raise ConfigError(
                    f"{problem} UCX did not start on {', '.join(devices)}: {error}"
                ) from error
            opened = dict(_open_files().items() - files_before.items())
        self.ports = tuple(
            sock.getsockname()[1] for sock in _tcp_sockets(opened) if _is_listening(sock)
        )
        self._has_rdma = any(file.startswith("/dev/infiniband/uverbs") for file in opened.values())
        if self._has_rdma:
            self.name = RDMA
        elif required:
            raise ConfigError(f"transfer.require_rdma: {unusable}")
        elif rdma_ports:
            log.warning("Spans will go between nodes by TCP: %s", unusable)
        if self.may_share and self._network.interface == "lo":  # so every peer is on this host
            self.name = SHARED_MEMORY

    def watch(self, peer: StagingEndpoint, size: int) -> Callable[[], None]:
        """Begin to measure a read. Call the result once that read has succeeded.

        Measuring takes a millisecond, so it is done only for a read that is at least twice as
        large as the last one measured from this peer.
        """
        last = self._measurements.get(peer.name)
        if size < _MIN_MEASURED_BYTES or (last and size < 2 * last.size):
            return lambda: None
        before = self._count_tcp_bytes(peer)

        def finish() -> None:
            after = self._count_tcp_bytes(peer)
            tcp_bytes = sum(count - before.get(ports, 0) for ports, count in after.items())
            if 2 * tcp_bytes >= size:
                fabric = TCP
            elif peer.machine == self.machine and (self.may_share or not self._has_rdma):
                fabric = SHARED_MEMORY
            else:
                fabric = RDMA
            self._measurements[peer.name] = _Measurement(size, fabric)
            fabrics = [measurement.fabric for measurement in self._measurements.values()]
            slowest = min(fabrics, key=FABRICS.index)
            if slowest == TCP and self.name != TCP:
                log.warning("Spans arrive by TCP, not by %s as expected", self.name)
            self.name = slowest

        return finish

    def forget(self, peer: str) -> None:
        self._measurements.pop(peer, None)

    def _count_tcp_bytes(self, peer: StagingEndpoint) -> dict[tuple[int, int], int]:
        """Return the bytes received so far on each connection that may be the peer's.

        The keys are (local port, remote port). Either side may have opened the connection.
        """
        received = {}
        for sock in _tcp_sockets(_open_files()):
            with contextlib.suppress(OSError, struct.error):  # not connected
                local_port = sock.getsockname()[1]
                remote_port = sock.getpeername()[1]
                if local_port in self.ports or remote_port in peer.ports:
                    info = sock.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 256)
                    received[local_port, remote_port] = _BYTES_RECEIVED.unpack_from(info)[0]
        return received


def _is_rdma_port(device: str) -> bool:
    """Tell UCX's names of RDMA ports, such as mlx5_0:1, from those of TCP interfaces."""
    return ":" in device


def _may_share_memory() -> bool:
    """Return whether UCX_TLS lets UCX copy directly between the processes of one host."""
    transports = os.environ.get("UCX_TLS", "all")
    listed = bool(_SHARED_MEMORY_NAMES & set(transports.removeprefix("^").split(",")))
    is_deny_list = transports.startswith("^")
    return not listed if is_deny_list else listed


@contextlib.contextmanager
def _ucx_environment(defaults: dict[str, str], devices: list[str]) -> Iterator[None]:
    """Set UCX's variables for a block, and restore all of them afterwards.

    That includes those which importing UCXX sets, because they would push NIXL onto TCP.
    """
    before = {key: value for key, value in os.environ.items() if key.startswith("UCX_")}
    if all(map(_is_rdma_port, devices)):  # UCX warns of each variable that it does not use
        defaults = {key: value for key, value in defaults.items() if "_TCP_" not in key}
    os.environ.update(defaults | before | {"UCX_NET_DEVICES": ",".join(devices)})
    try:
        yield
    finally:
        for key in [key for key in os.environ if key.startswith("UCX_") and key not in before]:
            del os.environ[key]
        os.environ.update(before)


def _open_files() -> dict[int, str]:
    """Return the target of each of this process's file descriptors."""
    files = {}
    with contextlib.suppress(OSError):  # having no descriptor left must not end a transport
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                files[int(descriptor)] = os.readlink(f"/proc/self/fd/{descriptor}")
    return files


def _tcp_sockets(files: dict[int, str]) -> Iterator[socket.socket]:
    """Yield the TCP sockets among open files. Each is valid only until the next is requested."""
    # Without SOCK_NONBLOCK, a default timeout would change the mode of another library's socket.
    kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
    for descriptor, target in files.items():
        if not target.startswith("socket:"):
            continue
        with contextlib.suppress(OSError):  # closed meanwhile
            borrowed = socket.socket(socket.AF_INET, kind, 0, descriptor)
            try:
                if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                    yield borrowed
            finally:
                borrowed.detach()


def _is_listening(connection: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    return False
