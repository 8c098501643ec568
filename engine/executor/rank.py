"""One device's share of a worker: weights, cache and staging, and the lane that uses them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from torch import distributed

from ...cache.storage import KVStorage, StorageView
from ...core.parallel import RankInfo
from ...kernels.device import DeviceQueue
from ...kernels.interface import Ops
from ...kernels.mesh import Mesh, join_mesh
from ...models.decoder import Decoder
from ...models.drafters import Drafter, DraftModel, MtpDrafter
from ...transfer.staging.commands import TransferCommand
from ...transfer.staging.executor import Staging
from ...transfer.transport.base import TransportFactory
from ..config import WorkerConfig
from ..step import MAX_DRAFTS_PER_STEP, CopyPages, Ping, SchedulerOutput
from .memory import agree_on_cache_size
from .runner import ModelRunner
from .sampler import to_lists

RankCommand = SchedulerOutput | CopyPages | Ping | TransferCommand


class Rank:
    """Without `connect` it has no transport. Several ranks meet at `store`, and wait for all."""

    def __init__(
        self,
        config: WorkerConfig,
        ops: Ops,
        transport_factory: TransportFactory | None = None,
        index: int = 0,
        store: distributed.Store | None = None,
        host: str = "127.0.0.1",
        progress: Callable[[float], None] | None = None,
    ) -> None:
        source, length = config.source, config.max_model_len
        given, tokens = config.settings.cache_size, config.max_batch_tokens
        size = given or max(group.page_bytes for group in config.groups)
        self.ops = ops
        spill = config.settings.host_cache_size
        self.storage = KVStorage(config.groups, size, config.max_running, length, ops, index, spill)
        self._mesh = None
        if config.parallel.world_size > 1:
            assert store is not None
            self._mesh = join_mesh(self.storage.rank_info, store, ops.device, host)
        cache, mesh = self._seen_as(config.parallel.target.rank_info(index), 0)
        model = Decoder(source, ops, cache, tokens, length, mesh, progress)
        drafts = 0 if config.options.speculation.method == "none" else MAX_DRAFTS_PER_STEP
        self.runner = ModelRunner(model, self.storage, tokens, self._drafter(config, model), drafts)
        self.device_queue = DeviceQueue(ops.device, "kvspan-rank")
        self.staging = Staging(
            config.staging_size, self.storage, ops, self.device_queue, transport_factory
        )
        self.cache_size = given or agree_on_cache_size(config, ops.device, index, store)
        if not given:
            self.storage.resize(self.cache_size)

    def execute(self, command: RankCommand) -> asyncio.Future[Any]:
        if isinstance(command, SchedulerOutput):
            return asyncio.wrap_future(
                self.device_queue.submit(self.runner.run, command, then=to_lists)
            )
        if isinstance(command, CopyPages):
            return asyncio.wrap_future(self.device_queue.submit(self.storage.copy, command.pages))
        if isinstance(command, Ping):
            return asyncio.ensure_future(asyncio.sleep(0))
        return self.staging.execute(command)

    def close(self) -> None:
        if self._mesh:
            self._mesh.close()  # first, as the lane may be waiting for a rank that is gone
        self.device_queue.close()
        self.staging.close()

    def _drafter(self, config: WorkerConfig, target: Decoder) -> Drafter | None:
        layout, sizes = config.parallel, (config.max_batch_tokens, config.max_model_len)
        if target.next_stage or not layout.num_draft_layers:
            return None
        place = layout.drafter.rank_info(self.storage.rank_info.tp_rank)
        cache, mesh = self._seen_as(place, layout.target.num_layers)
        if config.draft:
            return DraftModel(Decoder(config.draft, self.ops, cache, *sizes, mesh), sizes[0])
        assert config.mtp
        return MtpDrafter(config.mtp, config.source, target, cache, sizes, mesh)

    def _seen_as(self, place: RankInfo, first_layer: int) -> tuple[StorageView, Mesh | None]:
        return StorageView(
            self.storage, place, first_layer
        ), self._mesh and self._mesh.with_rank_info(place)
