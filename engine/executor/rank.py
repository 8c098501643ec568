"""One device's share of a worker: weights, cache and staging, and the lane that uses them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from torch import distributed

from ...cache.storage import Layers, Storage
from ...core.parallel import Place
from ...kernels.device import Lane
from ...kernels.interface import Ops
from ...kernels.mesh import Mesh, join_mesh
from ...models.decoder import Decoder
from ...models.drafters import Drafter, DraftModel, PredictionHead
from ...transfer.staging.commands import Order
from ...transfer.staging.executor import Staging
from ...transfer.transport.base import Connect
from ..config import Blueprint
from ..step import MOST_DRAFTS, Copies, Ping, Step
from .memory import agree_on_cache_size
from .runner import Runner
from .sampler import to_lists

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
        given, tokens = blueprint.settings.cache_size, blueprint.max_batch_tokens
        size = given or max(group.page_bytes for group in blueprint.groups)
        self.ops = ops
        spill = blueprint.settings.host_cache_size
        self.storage = Storage(blueprint.groups, size, blueprint.seats, length, ops, index, spill)
        self._mesh = None
        if blueprint.layout.ranks > 1:
            assert store is not None
            self._mesh = join_mesh(self.storage.place, store, ops.device, host)
        cache, mesh = self._seen_as(blueprint.layout.target.place(index), 0)
        model = Decoder(source, ops, cache, tokens, length, mesh, progress)
        drafts = 0 if blueprint.policy.speculation.method == "none" else MOST_DRAFTS
        self.runner = Runner(model, self.storage, tokens, self._drafter(blueprint, model), drafts)
        self.lane = Lane(ops.device, "kvspan-rank")
        self.staging = Staging(blueprint.staging_size, self.storage, ops, self.lane, connect)
        self.cache_size = given or agree_on_cache_size(blueprint, ops.device, index, store)
        if not given:
            self.storage.resize(self.cache_size)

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

    def _drafter(self, blueprint: Blueprint, target: Decoder) -> Drafter | None:
        layout, sizes = blueprint.layout, (blueprint.max_batch_tokens, blueprint.max_model_len)
        if target.next or not layout.drafted:
            return None
        place = layout.drafter.place(self.storage.place.tp_rank)
        cache, mesh = self._seen_as(place, layout.target.layers)
        if blueprint.draft:
            return DraftModel(Decoder(blueprint.draft, self.ops, cache, *sizes, mesh), sizes[0])
        assert blueprint.predictor
        return PredictionHead(blueprint.predictor, blueprint.source, target, cache, sizes, mesh)

    def _seen_as(self, place: Place, first_layer: int) -> tuple[Layers, Mesh | None]:
        return Layers(self.storage, place, first_layer), self._mesh and self._mesh.as_at(place)
