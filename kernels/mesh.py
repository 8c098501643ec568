"""How the ranks of one worker exchange activations: NCCL on CUDA, gloo on the CPU.

This is plain torch code, which a model runs through `Ops.eager`. On CUDA none of it waits for the
host. No global process group is used, so ranks may also be threads of one process.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import socket
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store

from ..core.errors import ConfigError
from ..core.parallel import RankInfo

# How long a rank waits for a peer within one exchange. Between steps no clock runs, and on the CPU
# a peer that has died is noticed at once.
COLLECTIVE_TIMEOUT = timedelta(hours=1)
# How many steps a stage may be ahead of the next one, which bounds the copies that wait for it.
MAX_PENDING_SENDS = 32

# torch's type stubs lack the methods of a bare back end.
_Group = Any


class CommGroup:
    """Ranks that make the same calls, in the same order, with tensors of the same shapes."""

    def __init__(self, group: _Group) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def all_to_all(self, parts: Tensor) -> Tensor:
        """Give parts[r] to rank r. Returns the part that each rank had for this one."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        self._group.alltoall_base(received, parts, [], []).wait()
        return received

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis."""
        if not x.is_cuda:  # one round of messages, where gloo's own gather takes one for each rank
            return self.all_to_all(x.expand(self.size, *x.shape))
        gathered = x.new_empty(self.size, *x.shape)
        self._group._allgather_base(gathered, x.contiguous()).wait()
        return gathered

    def all_reduce(self, x: Tensor) -> None:
        """Replace x by the ranks' sum, which has the same bits on all of them."""
        if x.is_cuda:
            total = x.contiguous()
            self._group.allreduce([total]).wait()
        else:
            total = sum_in_order(self.all_gather(x))
        x.copy_(total)


def sum_in_order(parts: Tensor) -> Tensor:
    """Sum over the first axis, so that no element's result depends on where it lies."""
    return functools.reduce(torch.add, parts.unbind())


class PipelineLink:
    """From a rank to the one with the same TP rank in the next stage."""

    def __init__(self, group: _Group) -> None:
        self._group = group
        self._sent: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, x: Tensor) -> None:
        """Returns without waiting for the receiver. x may then be overwritten."""
        # gloo counts a message as complete only after it has been waited for.
        while self._sent and (
            self._sent[0][0].is_completed() or len(self._sent) >= MAX_PENDING_SENDS
        ):
            self._sent[0][0].wait()
            self._sent.popleft()
        kept = x.clone(memory_format=torch.contiguous_format)
        self._sent.append((self._group.send([kept], 1, 0), kept))

    def receive(self, out: Tensor) -> None:
        dense = out.contiguous()
        self._group.recv([dense], 0, 0).wait()
        out.copy_(dense)


class Mesh:
    """One rank's connections. Those that its layout has no use for are None."""

    def __init__(self, rank_info: RankInfo, connect: Callable[[str, int, int], _Group]) -> None:
        layout, stage, tp_rank = rank_info.parallel, rank_info.stage, rank_info.tp_rank
        self.rank_info = rank_info
        self._groups: list[_Group] = []

        def group(name: str, rank: int, size: int) -> _Group:
            self._groups.append(connect(name, rank, size))
            return self._groups[-1]

        self.tp = self.dcp = self.previous_stage = self.next_stage = None
        if layout.tp > 1:
            self.tp = CommGroup(group(f"tp-{stage}", tp_rank, layout.tp))
        if layout.dcp == layout.tp:
            self.dcp = self.tp
        elif layout.dcp > 1:
            self.dcp = CommGroup(
                group(f"dcp-{rank_info.rank // layout.dcp}", rank_info.dcp_rank, layout.dcp)
            )
        if stage > 0:
            self.previous_stage = PipelineLink(group(f"link-{rank_info.rank - layout.tp}", 1, 2))
        if stage < layout.pp - 1:
            self.next_stage = PipelineLink(group(f"link-{rank_info.rank}", 0, 2))

    def with_rank_info(self, rank_info: RankInfo) -> Mesh:
        """The same connections, for a model with other layers, and maybe with a single stage."""
        view = copy.copy(self)
        view.rank_info = rank_info
        if rank_info.parallel.pp == 1:
            view.previous_stage = view.next_stage = None
        return view

    def close(self) -> None:
        """Any thread may call this. On the CPU, exchanges that wait here or for this rank fail."""
        while self._groups:
            group = self._groups.pop()
            if isinstance(group, dist.ProcessGroupGloo):
                _hang_up(group)
            else:
                group.abort()


def join_mesh(
    rank_info: RankInfo, store: Store, device: torch.device, host: str = "127.0.0.1"
) -> Mesh:
    """Block until every rank of the layout has joined. A store serves one mesh, once.

    `host` is this rank's own address, the only one that it listens on.
    """
    backend = _nccl(host) if device.type == "cuda" else _gloo(host)
    mesh = Mesh(rank_info, lambda name, rank, size: backend(PrefixStore(name, store), rank, size))
    # NCCL connects on the first use of each pattern, and blocks the host while it does.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        probe = torch.zeros(1, device=device)
        if mesh.tp:
            mesh.tp.all_reduce(probe)
        if mesh.dcp:
            mesh.dcp.all_to_all(mesh.dcp.all_gather(probe))
        if mesh.previous_stage:
            mesh.previous_stage.receive(probe)
        if mesh.next_stage:
            mesh.next_stage.send(probe)
    store.set(f"joined-{rank_info.rank}", "")
    store.wait(
        [f"joined-{rank}" for rank in range(rank_info.parallel.world_size)], COLLECTIVE_TIMEOUT
    )
    return mesh


def _gloo(host: str) -> Callable[[Store, int, int], _Group]:
    gloo = cast(Any, dist.ProcessGroupGloo)
    options = gloo._Options()
    # Left to itself, gloo would listen on whatever address the machine's name has.
    options._devices = [gloo.create_device(hostname=_address(host), lazy_init=False)]
    options._threads, options._timeout = 1, COLLECTIVE_TIMEOUT
    return lambda store, rank, size: gloo(store, rank, size, options)


def _nccl(host: str) -> Callable[[Store, int, int], _Group]:
    address = _address(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"  # it takes no address, and no option
            break
    else:
        raise ConfigError(f"{host}: no network interface of this machine has that address")
    nccl = cast(Any, dist).ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = COLLECTIVE_TIMEOUT
    return lambda store, rank, size: nccl(store, rank, size, options)


def _address(host: str) -> str:
    return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])


def _hang_up(group: _Group) -> None:
    """gloo cannot abort, but closes all of a group's connections once any wait has timed out."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, 1 << 30).wait(timedelta(milliseconds=1))
