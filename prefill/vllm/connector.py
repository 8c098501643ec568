"""The KV connector with which an unmodified vLLM server joins a deployment. See docs/vllm.md.

vLLM builds one in its scheduler's process, which runs the producer, and one on each rank.
"""

# vLLM is no dependency of kvspan.
# pyright: reportMissingImports=false

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform
from vllm.version import __version__ as vllm_version

from ...core.errors import ConfigError
from ...core.process import LoopThread, start_logging
from ...models.loading.checkpoint import CONFIG_FILE
from ...models.loading.hub import download
from ...transfer.span.manifest import SpanError
from ..producer_service import ProducerOptions, ProducerService, describe_model
from .exportable import check_exportable, layer_specs
from .pages import PagedLayer, StoreFunction, open_layer
from .provider import JOB_KEY, VllmJob, VllmLayout, VllmProvider, write_share

log = init_logger(f"vllm.{__name__}")

_TOKEN_VARIABLE = "KVSPAN_PRODUCER_TOKEN"  # Not an option, since vLLM logs its options.
_NULL_BLOCK = 0  # What vLLM puts in a block table in place of a block that it has freed.


class _Options(msgspec.Struct, forbid_unknown_fields=True):
    """The connector's `kv_connector_extra_config`."""

    address: str
    vllm_url: str = "http://127.0.0.1:8000"
    host: str | None = None
    port: int = 0
    tls: bool | str = False
    use_transport: bool = True


@dataclass(frozen=True)
class _Export:
    """A finished request whose blocks are held until every rank has written its share."""

    request_id: str
    folder: str
    num_tokens: int
    block_ids: tuple[list[int], ...]  # By vLLM's KV cache group.


@dataclass
class _Exports(KVConnectorMetadata):
    exports: list[_Export] = field(default_factory=list)


class KvspanConnector(KVConnectorBase_V1, SupportsHMA):
    """Exports the cache of the prompts that a deployment sends. Other requests are left alone."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_exportable(vllm_config, kv_cache_config)
        self._options = _read_options(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._groups = kv_cache_config.kv_cache_groups
        self._layers: dict[str, PagedLayer] = {}  # On a rank, by name.
        self._written: set[str] = set()  # On a rank: the requests to report as sent.
        self._unsent = _Exports()  # In the scheduler: what the next step is to carry.
        self._exporting: dict[str, VllmJob] = {}  # In the scheduler, by request id.
        if role == KVConnectorRole.SCHEDULER:
            self._start_producer(vllm_config)

    # The scheduler's side.

    def _start_producer(self, vllm_config: Any) -> None:
        start_logging()
        model = vllm_config.model_config
        parallel = vllm_config.parallel_config
        layout = VllmLayout(
            num_kv_heads=model.get_total_num_kv_heads(),
            tp=parallel.tensor_parallel_size,
            pp=parallel.pipeline_parallel_size,
        )
        options = msgspec.structs.asdict(self._options)
        self._provider = VllmProvider(options.pop("vllm_url"), os.getenv("VLLM_API_KEY"), layout)
        producer_options = ProducerOptions(
            token=os.environ[_TOKEN_VARIABLE],
            engine=f"vLLM {vllm_version}",
            device=current_platform.device_name,
            **options,
        )
        folder = Path(model.model)
        if not folder.is_dir():  # vLLM has downloaded the weights into the same snapshot.
            folder = download(model.model, [CONFIG_FILE], model.revision)
        service = ProducerService(self._provider, describe_model(folder), producer_options)
        self._serving = LoopThread("kvspan-producer").start(self._serve(service))

    async def _serve(self, service: ProducerService) -> None:
        log.info("Joining %s once %s answers", self._options.address, self._options.vllm_url)
        try:
            await self._provider.wait_until_serving()
            await service.run()
        except Exception as error:
            is_expected = isinstance(error, ConfigError)
            log.error("This server is no producer: %s", error, exc_info=not is_expected)

    def _find_job(self, request: Any) -> VllmJob | None:
        job_id = (request.kv_transfer_params or {}).get(JOB_KEY)
        return self._provider.jobs.get(job_id) if isinstance(job_id, str) else None

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        job = self._find_job(request)
        if job and not job.is_started:
            job.cached_tokens = num_computed_tokens
        return 0, False

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        job = self._find_job(request)
        if job:
            job.is_started = True

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def request_finished_all_groups(
        self, request: Any, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, None]:
        """Return whether the request's blocks are to be held for an export."""
        job = self._find_job(request)
        if job is None:
            return False, None
        # Only a sampled token shows that the whole prompt was computed, and not just scheduled.
        if not request.num_output_tokens or list(request.prompt_token_ids) != job.tokens:
            job.written.set_exception(SpanError("vLLM did not compute the prompt as it was given"))
            return False, None
        export = _Export(request.request_id, job.folder, len(job.tokens), block_ids)
        self._unsent.exports.append(export)
        self._exporting[request.request_id] = job
        return True, None

    def build_connector_meta(self, scheduler_output: Any) -> _Exports:
        metadata = self._unsent
        self._unsent = _Exports()
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_sending or ():
            job = self._exporting.pop(request_id, None)
            if job:
                job.written.set_result(None)

    def shutdown(self) -> None:
        if self.role == KVConnectorRole.SCHEDULER:
            self._serving.cancel()

    # A rank's side.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        modules = self._vllm_config.compilation_config.static_forward_context
        for group in self._groups:
            for name, spec in layer_specs(group).items():
                cache = kv_caches[name]
                store = _find_store(modules.get(name), cache)
                self._layers[name] = open_layer(
                    name, cache, spec.num_kv_heads, spec.head_size, store
                )
        if not self._layers or set(kv_caches) - set(self._layers):
            raise ConfigError("layers that share another layer's KV cache cannot be exported")

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Write the shares. vLLM calls this in every step, even in one that computes nothing."""
        for export in self._get_connector_metadata().exports:
            try:
                write_share(
                    export.folder,
                    stage=get_pp_group().rank_in_group,
                    tp_rank=get_tensor_model_parallel_rank(),
                    layers=self._read_layers(export),
                )
            except Exception as error:  # It must cost one span, and not the server.
                log.warning("Could not export a span, unless it was cancelled: %r", error)
            self._written.add(export.request_id)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[set[str] | None, None]:
        written = self._written
        self._written = set()
        return written or None, None

    def _read_layers(self, export: _Export) -> dict[int, Tensor]:
        layers = {}
        for group, block_ids in zip(self._groups, export.block_ids, strict=True):
            for name, spec in layer_specs(group).items():
                is_window = type(spec).__name__ == "SlidingWindowSpec"
                first = max(0, export.num_tokens - spec.sliding_window + 1) if is_window else 0
                positions = torch.arange(first, export.num_tokens)
                blocks = torch.tensor(block_ids)[positions // spec.block_size]
                if (blocks == _NULL_BLOCK).any():
                    raise SpanError(f"{name}: vLLM has freed a block that the next token needs")
                slots = blocks * spec.block_size + positions % spec.block_size
                layers[extract_layer_index(name)] = self._layers[name].read(slots)
        return layers

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Nothing is loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """Nothing is saved within a step, so vLLM's graphs need no break."""

    def wait_for_save(self) -> None:
        """Nothing is saved within a step."""


def _read_options(extra_config: dict[str, Any]) -> _Options:
    if not os.getenv(_TOKEN_VARIABLE):
        raise ConfigError(f"{_TOKEN_VARIABLE}: set it to the deployment's router.producer_token")
    try:
        return msgspec.convert(extra_config, _Options)
    except msgspec.ValidationError as error:
        raise ConfigError(f"kv_connector_extra_config: {error}") from None


def _find_store(module: Any, cache: Any) -> StoreFunction | None:
    """Return the attention back end's way to write to a layer's cache, if it exposes one."""
    update = getattr(getattr(module, "impl", None), "do_kv_cache_update", None)
    if update is None:
        return None
    return lambda keys, values, slots: update(module, keys, values, cache, slots)
