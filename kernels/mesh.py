"""The process groups through which a worker's ranks exchange activations.

They use NCCL on CUDA and gloo on the CPU. A model runs a collective through `Ops.call`, on
contiguous tensors of its own. On CUDA a collective allocates nothing, and `wait` holds up only the
stream, so a graph can capture it. No global process group is used, so ranks may also be threads of
one process.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import socket
import threading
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

# How long a rank waits for a peer within one collective. There is no timeout between steps, and on
# the CPU a peer that has died is noticed at once.
COLLECTIVE_TIMEOUT = timedelta(hours=1)
# How many steps a pipeline stage on the CPU may run ahead of the next, which bounds its copies.
MAX_PENDING_SENDS = 32

# The ranks of the two ends of a PipelineLink, within its own process group.
_SENDER = 0
_RECEIVER = 1
_UNUSED_TAG = 1 << 30

# A gloo or NCCL process group. torch's type stubs lack the methods of these bare back ends.
_ProcessGroup = Any
# Creates a process group from a store, this process's rank in the group, and the group's size.
_GroupFactory = Callable[[Store, int, int], _ProcessGroup]


class CommGroup:
    """A process group and its collectives.

    All of its ranks must make the same calls, in the same order, with tensors of the same shapes.
    """

    def __init__(self, group: _ProcessGroup) -> None:
        self._group = group
        self.rank: int = group.rank()
        self.size: int = group.size()

    def all_to_all(self, out: Tensor, parts: Tensor) -> None:
        """Send parts[r] to rank r, and write what rank r sent to this one to out[r]."""
        self._group.alltoall_base(out, parts, [], []).wait()

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Write rank r's x to out[r]. x may be this rank's part of `out`."""
        if _on_host(x):
            # This is one round of messages. gloo's own all-gather takes a round for each rank.
            self.all_to_all(out, torch.stack([x] * self.size))
        else:
            self._group._allgather_base(out.view(-1), x.view(-1)).wait()

    def all_reduce(self, x: Tensor) -> None:
        """Replace x by its sum over the ranks, which has the same bits on all of them."""
        if _on_host(x):
            parts = x.new_empty(self.size, *x.shape)
            self.all_gather(parts, x)
            x.copy_(sum_in_order(parts))
        else:
            self._group.allreduce([x]).wait()


def _on_host(x: Tensor) -> bool:
    return x.is_cpu


def sum_in_order(parts: Tensor) -> Tensor:
    """Sum over the first axis in a fixed order, so that every element is rounded the same way."""
    return functools.reduce(torch.add, parts.unbind())


class PipelineLink:
    """A one-way connection from a rank to the rank with the same TP rank in the next stage."""

    def __init__(self, group: _ProcessGroup) -> None:
        self._group = group
        self._pending: deque[tuple[dist.Work, Tensor]] = deque()

    def send(self, x: Tensor) -> None:
        """Send x, which may be overwritten next. The host waits only for a receiver far behind."""
        if not _on_host(x):
            # A graph must contain the end of every transfer that it starts.
            self._group.send([x], _RECEIVER, 0).wait()
            return
        # gloo counts a message as complete only after it has been waited for.
        while self._pending:
            oldest, _ = self._pending[0]
            if not oldest.is_completed() and len(self._pending) < MAX_PENDING_SENDS:
                break
            oldest.wait()
            self._pending.popleft()
        buffer = x.clone()
        work = self._group.send([buffer], _RECEIVER, 0)
        self._pending.append((work, buffer))

    def receive(self, out: Tensor) -> None:
        self._group.recv([out], _SENDER, 0).wait()


class Mesh:
    """One rank's TP and DCP groups and pipeline links. Those that it does not need are None."""

    def __init__(
        self, rank_info: RankInfo, connect: Callable[[str, int, int], _ProcessGroup]
    ) -> None:
        """`connect(name, rank, size)` joins the process group of that name."""
        self.rank_info = rank_info
        self.tp: CommGroup | None = None
        self.dcp: CommGroup | None = None
        self.previous_stage: PipelineLink | None = None
        self.next_stage: PipelineLink | None = None
        self._groups: list[_ProcessGroup] = []

        def join(name: str, rank: int, size: int) -> _ProcessGroup:
            group = connect(name, rank, size)
            self._groups.append(group)
            return group

        parallel = rank_info.parallel
        if parallel.tp > 1:
            self.tp = CommGroup(join(f"tp-{rank_info.stage}", rank_info.tp_rank, parallel.tp))
        if parallel.dcp == parallel.tp:
            self.dcp = self.tp
        elif parallel.dcp > 1:
            name = f"dcp-{rank_info.rank // parallel.dcp}"
            self.dcp = CommGroup(join(name, rank_info.dcp_rank, parallel.dcp))
        # A link is named after its sender's rank.
        if rank_info.stage > 0:
            name = f"link-{rank_info.rank - parallel.tp}"
            self.previous_stage = PipelineLink(join(name, _RECEIVER, size=2))
        if rank_info.stage < parallel.pp - 1:
            self.next_stage = PipelineLink(join(f"link-{rank_info.rank}", _SENDER, size=2))

    def with_rank_info(self, rank_info: RankInfo) -> Mesh:
        """Share these groups with a model that has other layers, and perhaps only one stage."""
        view = copy.copy(self)
        view.rank_info = rank_info
        if rank_info.parallel.pp == 1:
            view.previous_stage = None
            view.next_stage = None
        return view

    def close(self) -> None:
        """Close every group, from any thread.

        On the CPU, this fails the collectives that this rank waits in, or that wait for it.
        """
        while self._groups:
            group = self._groups.pop()
            if isinstance(group, dist.ProcessGroupGloo):
                _abort_gloo(group)
            else:
                # NCCL stops its kernels at once, but returns only when no graph holds the group.
                threading.Thread(target=group.abort, name="kvspan-abort", daemon=True).start()


class _UnconnectedGroup:
    """A process group on the meta device, where no collective runs."""

    def __init__(self, name: str, rank: int, size: int) -> None:
        self.rank = lambda: rank
        self.size = lambda: size

    def abort(self) -> None:
        pass


def join_mesh(
    rank_info: RankInfo, store: Store | None, device: torch.device, host: str = "127.0.0.1"
) -> Mesh:
    """Create this rank's mesh, and block until every rank of the worker has joined.

    A store can serve only one mesh, once. `host` is this rank's own address, and the only one that
    it listens on. On the meta device, a rank stands alone.
    """
    if device.type == "meta":
        return Mesh(rank_info, _UnconnectedGroup)
    assert store is not None
    create_group = _nccl_factory(host) if device.type == "cuda" else _gloo_factory(host)

    def connect(name: str, rank: int, size: int) -> _ProcessGroup:
        return create_group(PrefixStore(name, store), rank, size)

    mesh = Mesh(rank_info, connect)
    _warm_up(mesh, device)
    store.set(f"joined-{rank_info.rank}", "")
    keys = [f"joined-{rank}" for rank in range(rank_info.parallel.world_size)]
    store.wait(keys, COLLECTIVE_TIMEOUT)
    return mesh


def _warm_up(mesh: Mesh, device: torch.device) -> None:
    """Run each collective once: NCCL connects on first use, and blocks the host while it does."""
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        probe = torch.zeros(1, device=device)
        if mesh.tp:
            mesh.tp.all_reduce(probe)
        if mesh.dcp:
            gathered, received = torch.zeros(2, mesh.dcp.size, 1, device=device)
            mesh.dcp.all_gather(gathered, probe)
            mesh.dcp.all_to_all(received, gathered)
        if mesh.previous_stage:
            mesh.previous_stage.receive(probe)
        if mesh.next_stage:
            mesh.next_stage.send(probe)


def _gloo_factory(host: str) -> _GroupFactory:
    gloo = cast(Any, dist.ProcessGroupGloo)
    options = gloo._Options()
    # By default, gloo would listen on whatever address the machine's name resolves to.
    options._devices = [gloo.create_device(hostname=_resolve(host), lazy_init=False)]
    options._threads = 1
    options._timeout = COLLECTIVE_TIMEOUT
    return lambda store, rank, size: gloo(store, rank, size, options)


def _nccl_factory(host: str) -> _GroupFactory:
    choose_nccl_interface(host)
    nccl = cast(Any, dist).ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = COLLECTIVE_TIMEOUT
    return lambda store, rank, size: nccl(store, rank, size, options)


def choose_nccl_interface(host: str) -> None:
    """Point NCCL at the interface that has the address `host`, unless the user has named one."""
    # NCCL takes only an interface's name, and only from the environment.
    if not os.environ.get("NCCL_SOCKET_IFNAME"):
        os.environ["NCCL_SOCKET_IFNAME"] = f"={_find_interface(host)}"


def _find_interface(host: str) -> str:
    address = _resolve(host)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise ConfigError(f"{host}: no network interface of this machine has that address")


def _resolve(host: str) -> str:
    *_, socket_address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    return str(socket_address[0])


def _abort_gloo(group: _ProcessGroup) -> None:
    """Close a gloo group. It has no abort, but closes all its connections when a wait times out."""
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
