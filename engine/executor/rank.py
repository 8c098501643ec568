"""One device's share of a worker: its weights, cache and staging, and the queue that uses them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import distributed

from ...cache.pool import max_sequence_length
from ...cache.storage import KVStorage, StorageView
from ...core.messages import LibraryCheck
from ...core.parallel import RankInfo
from ...kernels.device import DeviceQueue, estimate_graph_bytes, release_cached_memory
from ...kernels.interface import Ops
from ...kernels.mesh import Mesh, join_mesh
from ...models.decoder import Decoder
from ...models.vision_tower import VisionTower
from ...transfer.staging.commands import TransferCommand
from ...transfer.staging.executor import Staging
from ...transfer.transport.base import TransportFactory
from ..config import WorkerConfig
from ..step import MAX_DRAFTS_PER_STEP, CopyPages, Ping, SchedulerOutput
from .drafting import load_drafter
from .images import ImageInputs
from .libraries import agree_on_libraries
from .memory import agree_on_cache_size
from .runner import ModelRunner
from .sampler import to_sampler_output

RankCommand = SchedulerOutput | CopyPages | Ping | TransferCommand

_NO_LENGTH_LIMIT = 2**31


class Rank:
    """Loads one rank's share of the model, and executes the commands of the worker's scheduler.

    Without `transport_factory`, it can neither send nor receive spans over the network. The ranks
    of one worker meet at `store`, and the constructor waits for all of them. `progress` and
    `capture_progress` are told what fraction of the layers is loaded, and of the steps captured.
    """

    def __init__(
        self,
        config: WorkerConfig,
        ops: Ops,
        transport_factory: TransportFactory | None = None,
        index: int = 0,
        store: distributed.Store | None = None,
        host: str = "127.0.0.1",
        progress: Callable[[float], None] | None = None,
        capture_progress: Callable[[float], None] | None = None,
    ) -> None:
        self.ops = ops
        # With `cache_size: auto`, the cache is one page until everything else has been allocated.
        fixed_size = config.settings.cache_size
        self.storage = KVStorage(
            config.groups,
            size=fixed_size or max(group.page_bytes for group in config.groups),
            max_running=config.max_running,
            max_length=config.max_model_len,
            ops=ops,
            rank=index,
            host_size=config.settings.host_cache_size,
        )
        self._mesh = None
        if config.parallel.world_size > 1:
            self._mesh = join_mesh(self.storage.rank_info, store, ops.device, host)
        self.tower = None
        if config.vision and index == 0:
            self.tower = VisionTower(config.source, config.vision, ops)
        self.runner = self._load_runner(config, index, progress)
        self.device_queue = DeviceQueue(ops.device, "kvspan-rank")
        self.staging = Staging(
            size=config.staging_size,
            storage=self.storage,
            ops=ops,
            device_queue=self.device_queue,
            transport_factory=transport_factory,
        )
        self.libraries: list[LibraryCheck] = []
        if not config.options.batch_invariant:
            ops.relax_batch_invariance()
            if ops.has_libraries:
                self._choose_libraries(config, index, store)

        self.runner.on_layer_cached = self._on_layer_cached
        if ops.captures_ahead:
            self.device_queue.submit(self.runner.run_largest_steps).result()
        self.cache_size = fixed_size or self._size_cache(config, index, store)
        if ops.captures_ahead:
            self.device_queue.submit(self.runner.capture_buckets, capture_progress).result()
            release_cached_memory(ops.device)
        # The longest sequence that fits the empty cache, whatever `max_model_len` is.
        self.cache_tokens = max_sequence_length(
            config.groups, self.cache_size, config.max_step_tokens, _NO_LENGTH_LIMIT
        )

    def execute(self, command: RankCommand) -> asyncio.Future[Any]:
        if isinstance(command, SchedulerOutput):
            progress = self.staging.progress
            progress.begin(command.id)
            job = self.device_queue.submit(self.runner.run, command, then=to_sampler_output)
            job.add_done_callback(lambda _: progress.end(command.id, job.exception()))
            return asyncio.wrap_future(job)
        if isinstance(command, CopyPages):
            job = self.device_queue.submit(self.storage.copy, command.pages)
            return asyncio.wrap_future(job)
        if isinstance(command, Ping):
            return asyncio.ensure_future(asyncio.sleep(0))
        return self.staging.execute(command)

    def close(self) -> None:
        if self._mesh:
            self._mesh.close()  # This goes first, as the queue may wait for a rank that is gone.
        self.device_queue.close()
        self.runner.release_graphs()
        self.staging.close()

    def _choose_libraries(
        self, config: WorkerConfig, index: int, store: distributed.Store | None
    ) -> None:
        """Run the start-up check on the thread that will run steps, since cuDNN plans by thread."""
        job = self.device_queue.submit(self.ops.try_libraries, self.runner.trace_largest_step)
        self.libraries = agree_on_libraries(job.result(), index, config.parallel.world_size, store)
        used = {check.shape: check.call for check in self.libraries if check.outcome == "used"}
        self.ops.use_libraries(used)
        release_cached_memory(self.ops.device)

    def _on_layer_cached(self, step_id: int, layer: int) -> None:
        """Let the gathers that wait for a layer start, once the device has got past it."""
        if layer + 1 < self.storage.rank_info.layers.stop:  # The last leaves when the step ends.
            advance = partial(self.staging.progress.advance, step_id, stop_layer=layer + 1)
            self.device_queue.when_reached(advance)

    def _size_cache(self, config: WorkerConfig, index: int, store: distributed.Store | None) -> int:
        """Settle `cache_size: auto`, and allocate the cache.

        A graph holds the cache's address, so those captured so far serve only to be measured.
        """
        num_graphs = len(self.runner.list_buckets()) if self.ops.device.type == "cuda" else 0
        graph_bytes = estimate_graph_bytes(num_graphs, len(self.storage.rank_info.layers))
        tower_bytes = self.tower.estimate_bytes(config.max_model_len) if self.tower else 0
        reserved = graph_bytes + tower_bytes
        size = agree_on_cache_size(config, self.ops.device, index, store, reserved)
        self.runner.release_graphs()
        release_cached_memory(self.ops.device)
        self.storage.resize(size)
        return size

    def _load_runner(
        self, config: WorkerConfig, index: int, progress: Callable[[float], None] | None
    ) -> ModelRunner:
        rank_info = config.parallel.target.rank_info(index)
        max_drafts = 0 if config.options.speculation.method == "none" else MAX_DRAFTS_PER_STEP
        vision = config.vision.spec if config.vision else None
        num_spare_rope_rows = config.max_step_tokens if vision and vision.rope_axes else 0
        model = Decoder(
            config.source,
            self.ops,
            StorageView(self.storage, rank_info, first_layer=0),
            max_batch_tokens=config.max_step_tokens,
            max_model_len=config.max_model_len + num_spare_rope_rows,
            mesh=self._mesh_for(rank_info),
            on_progress=progress,
            max_logits=config.max_running + max_drafts,
            tapped_layers=config.dflash.tapped_layers if config.dflash else (),
        )
        images = None
        if vision:
            tp_group = self._mesh.tp if self._mesh else None
            images = ImageInputs(vision, model, self.tower, tp_group, config.max_model_len)
        return ModelRunner(
            model,
            self.storage,
            max_tokens=config.max_batch_tokens,
            drafter=load_drafter(config, model, self.storage, self._mesh),
            max_drafts=max_drafts,
            images=images,
        )

    def _mesh_for(self, rank_info: RankInfo) -> Mesh | None:
        return self._mesh.with_rank_info(rank_info) if self._mesh else None
