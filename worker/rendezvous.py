"""The store through which a worker's ranks exchange their addresses.

Importing this module does not import torch.
"""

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
_STORE_TIMEOUT = timedelta(hours=1)  # long, because the supervisor notices dead or frozen ranks


@dataclass(frozen=True)
class Rendezvous:
    """The location of a store that rank 0 opens, and that lasts as long as rank 0's process.

    Ranks on one node share a file. Ranks on several nodes use a TCP store at `host` and `port`.
    """

    pid: int  # of rank 0
    descriptor: int  # of the file or the listening socket, in rank 0's process
    host: str | None = None
    port: int = 0

    @classmethod
    def open(cls, host: str | None) -> Rendezvous:
        """Open the store on rank 0. `host` is its address, or None if all ranks share its node."""
        if host is None:
            # The file has no name, so nothing is left behind after a SIGKILL.
            with tempfile.TemporaryFile() as file:
                return cls(pid=os.getpid(), descriptor=os.dup(file.fileno()))
        # Bind the socket here, because TCPStore would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        return cls(pid=os.getpid(), descriptor=listener.detach(), host=host, port=port)

    def join(self, rank: int) -> Store:
        from torch import distributed

        if self.host is None:
            return distributed.FileStore(f"/proc/{self.pid}/fd/{self.descriptor}")
        return distributed.TCPStore(
            self.host,
            self.port,
            is_master=rank == 0,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=self.descriptor if rank == 0 else None,
        )
