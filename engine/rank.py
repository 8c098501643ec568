"""One device's share of a worker: weights, cache and staging, and the lane that uses them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from torch import distributed

from ..cache.storage import Storage
from ..kernels.device import Lane
from ..kernels.interface import Ops
from ..kernels.mesh import join_mesh
from ..models.decoder import Decoder
from ..transfer.orders import Order
from ..transfer.staging import Connect, Staging
from .blueprint import Blueprint
from .runner import Runner
from .sampler import to_lists
from .step import Copies, Ping, Step

Command = Step | Copies | Ping | Order


class Rank:
    """Without `connect` it has no transport. Several ranks meet at `store`, and wait for all."""

    def __init__(
        self,
        blueprint: Blueprint,
        ops: Ops,
        connect: Connect | None = None,
        index: int = 0,
        store: distributed.Store | None = None,
        host: str = "127.0.0.1",
        progress: Callable[[float], None] | None = None,
    ) -> None:
        source, length = blueprint.source, blueprint.max_model_len
        size, tokens = blueprint.settings.cache_size, blueprint.max_batch_tokens
        self.ops = ops
        spill = blueprint.settings.host_cache_size
        self.storage = Storage(blueprint.groups, size, blueprint.seats, length, ops, index, spill)
        self._mesh = None
        if blueprint.layout.ranks > 1:
            assert store is not None
            self._mesh = join_mesh(self.storage.place, store, ops.device, host)
        model = Decoder(source, ops, self.storage, tokens, length, self._mesh, progress)
        self.runner = Runner(model, ops, self.storage, source.spec.vocab_size, tokens)
        self.lane = Lane(ops.device, "kvspan-rank")
        self.staging = Staging(blueprint.staging_size, self.storage, ops, self.lane, connect)

    def obey(self, command: Command) -> asyncio.Future[Any]:
        if isinstance(command, Step):
            return asyncio.wrap_future(self.lane.submit(self.runner.run, command, then=to_lists))
        if isinstance(command, Copies):
            return asyncio.wrap_future(self.lane.submit(self.storage.copy, command.pages))
        if isinstance(command, Ping):
            return asyncio.ensure_future(asyncio.sleep(0))
        return self.staging.obey(command)

    def close(self) -> None:
        if self._mesh:
            self._mesh.close()  # first, as the lane may be waiting for a rank that is gone
        self.lane.close()
        self.staging.close()
