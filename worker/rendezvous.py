"""Where a worker's ranks tell one another their addresses. Importing this does not import torch."""

from __future__ import annotations

import os
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(hours=1)  # a rank that is dead or frozen is the supervisor's to notice


@dataclass(frozen=True)
class Rendezvous:
    """Rank 0 opens it, and it lasts as long as that process. A file, unless it has a host."""

    pid: int
    descriptor: int
    host: str | None = None
    port: int = 0

    @classmethod
    def open(cls, host: str | None) -> Rendezvous:
        """`host` is rank 0's address, if the ranks are on several nodes."""
        if host is None:
            with tempfile.TemporaryFile() as file:  # nameless, so that SIGKILL leaves nothing
                return cls(os.getpid(), os.dup(file.fileno()))
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        return cls(os.getpid(), listener.detach(), host, port)

    def join(self, rank: int) -> Store:
        from torch import distributed

        if self.host is None:
            return distributed.FileStore(f"/proc/{self.pid}/fd/{self.descriptor}")
        return distributed.TCPStore(
            self.host,
            self.port,
            is_master=rank == 0,
            timeout=_PATIENCE,
            wait_for_workers=False,
            master_listen_fd=None if rank else self.descriptor,
        )
