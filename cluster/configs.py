"""The workers' configs of a running deployment, and the `max_model_len` that all of them share."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace

from ..core.errors import ConfigError
from ..core.messages import Role
from ..core.settings import Settings
from ..core.tokenizer_files import read_chat_template
from ..engine.config import WorkerConfig, build_worker_configs, fit_to_measured_cache
from ..models.loading.source import ModelSource, open_model
from ..router.intake.defaults import ServedModel
from ..router.intake.processor import InputProcessor

log = logging.getLogger(__name__)


class RoleConfigs:
    """Each role's `WorkerConfig`, for the kind of device that the deployment's ranks run on."""

    def __init__(self, settings: Settings, source: ModelSource, on_gpu: bool) -> None:
        self.source = source
        self._settings = settings
        self._on_gpu = on_gpu
        self._configs = build_worker_configs(settings, source, on_gpu)

    def __getitem__(self, role: Role) -> WorkerConfig:
        return self._configs[role]

    @property
    def roles(self) -> list[Role]:
        return list(self._configs)

    @property
    def max_model_len(self) -> int:
        return self._configs["decode"].max_model_len

    def served_model(self) -> ServedModel:
        """Describe the model for the router."""
        source = self.source
        name, *aliases = dict.fromkeys(self._settings.served_model_name or [source.name])
        return ServedModel(
            name=name,
            aliases=tuple(aliases),
            path=source.name,
            folder=source.folder,
            files=source.small_files,
            digest=source.digest,
            weight_digests=source.weight_digests,
            drafter_has_cache=bool(self["decode"].draft_caches),
            vision=source.vision,
            image_settings=self._settings.images,
            vocab_size=source.spec.vocab_size,
            max_model_len=self.max_model_len,
            chat_template=read_chat_template(self._settings.chat_template),
        )

    async def set_device(self, on_gpu: bool) -> None:
        """Build the configs again if the first workers were not placed as expected."""
        if on_gpu != self._on_gpu:
            self._on_gpu = on_gpu
            self._configs = await self._build(self._settings)

    def agree_on_length(self, caches: Iterable[tuple[Role, int]]) -> None:
        """Fix `max_model_len` for good, given the tokens that each first worker's cache holds.

        From now on, a worker whose cache cannot hold that length fails to start.
        """
        length = min(fit_to_measured_cache(self[role], tokens) for role, tokens in caches)
        if self._settings.max_model_len is None and length < self.source.spec.max_positions:
            log.info("max_model_len is %d, the most that every worker's cache holds", length)
        for role, config in self._configs.items():
            self._configs[role] = replace(config, max_model_len=length, min_model_len=length)

    async def add_role(self, role: Role) -> None:
        """Build the prefill config, if the deployment started without prefill workers."""
        if role in self._configs:
            return
        if self._settings.router.disaggregate == "never":
            raise ConfigError("router.disaggregate is never, so prefill workers would be idle")
        decode = self["decode"]
        prefill = self._settings.prefill.model_copy(update={"replicas": 1})
        settings = self._settings.model_copy(
            update={"prefill": prefill, "max_model_len": decode.max_model_len}
        )
        configs = await self._build(settings)
        # The drafter's files may have changed since, and the running workers' version counts.
        self._configs[role] = replace(
            configs[role],
            draft=decode.draft,
            attached=decode.attached,
            staging_size=decode.staging_size,
        )

    async def _build(self, settings: Settings) -> dict[Role, WorkerConfig]:
        return await asyncio.to_thread(build_worker_configs, settings, self.source, self._on_gpu)


def open_served_model(settings: Settings, may_use_gpus: bool) -> ModelSource:
    """Open the model. Its weights are downloaded only if the workers and the router accept it."""

    def precheck(source: ModelSource) -> None:
        InputProcessor(check_configs(settings, source, may_use_gpus).served_model())

    return open_model(settings.model, settings.dtype, settings.weights, settings.revision, precheck)


def check_configs(settings: Settings, source: ModelSource, may_use_gpus: bool) -> RoleConfigs:
    """Build the configs before the devices are known. Raises only if they can work on none."""
    try:
        return RoleConfigs(settings, source, on_gpu=False)
    except ConfigError:
        if not may_use_gpus:
            raise
    return RoleConfigs(settings, source, on_gpu=True)
