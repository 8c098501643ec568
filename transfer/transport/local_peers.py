"""The peers on a reader's own machine: whether they still live, and their mapped GPU memory.

While a reader has a peer's staging mapped by CUDA IPC, the GPU keeps that memory, even after the
peer's death. UCX's cache of mappings never lets one go. Without that cache, UCX maps all of a
peer's staging for each read, and unmaps it afterwards. So the cache is turned off, and the reader
holds one mapping itself for as long as the peer lives. The driver counts references, so UCX then
only adds one to it.
"""

from __future__ import annotations

import contextlib
import logging
import os

import psutil

from ...kernels.cuda_driver import CudaDriverError, IpcMapping, get_ipc_handle
from .base import StagingEndpoint

log = logging.getLogger(__name__)

# A mapping is closed after this idle time if its owner's death cannot be seen from this container.
_UNSEEN_IDLE_SECONDS = 5.0


def get_pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def export_staging(address: int, gpu: int | None) -> bytes:
    """Return the `ipc_handle` of an endpoint, which is empty if its memory cannot be shared."""
    if gpu is None:
        return b""
    try:
        return get_ipc_handle(address, gpu)
    except CudaDriverError as error:
        log.warning("Workers on this machine cannot read spans from here by CUDA IPC: %s", error)
        return b""


class LocalPeer:
    """A peer on this machine from which `local` reads. Without `may_map`, it is only watched."""

    def __init__(self, local: StagingEndpoint, peer: StagingEndpoint, may_map: bool) -> None:
        self._is_visible = peer.pid_namespace == local.pid_namespace
        self._process = None
        if self._is_visible:
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(peer.pid)
        self._mapping = None
        if may_map and peer.ipc_handle and local.gpu is not None:
            try:
                self._mapping = IpcMapping(peer.ipc_handle, local.gpu)
            except CudaDriverError as error:  # UCX fails likewise, and takes another path
                log.info("%s cannot be read by CUDA IPC: %s", peer.name, error)

    def may_be_dead(self, idle_seconds: float) -> bool:
        """Return whether to let go of the peer, which was last read `idle_seconds` ago."""
        if not self._is_visible:
            return self._mapping is not None and idle_seconds > _UNSEEN_IDLE_SECONDS
        process = self._process
        try:
            return not (process and process.is_running()) or process.status() == "zombie"
        except psutil.Error:
            return True

    def close(self) -> None:
        if self._mapping:
            self._mapping.close()
            self._mapping = None
