"""One device's share of a worker: weights, cache and staging, and the lane that uses them."""

from __future__ import annotations

from concurrent.futures import Future

from ..cache.storage import Storage
from ..kernels.device import Lane
from ..kernels.interface import Ops
from ..models.decoder import Decoder
from ..transfer.staging import Staging
from .blueprint import Blueprint
from .runner import Runner
from .sampler import Drawn
from .step import Step


class Rank:
    def __init__(self, blueprint: Blueprint, ops: Ops) -> None:
        source, length = blueprint.source, blueprint.max_model_len
        self.ops = ops
        size = blueprint.layout.cache_size
        self.storage = Storage(blueprint.groups, size, blueprint.seats, length, ops)
        tokens = blueprint.max_batch_tokens
        model = Decoder(source, ops, self.storage, tokens, length)
        self._runner = Runner(model, ops, self.storage, source.spec.vocab_size, tokens)
        self._lane = Lane(ops.device, "kvspan-rank")
        self.staging = Staging(blueprint.staging_size, self.storage, ops, self._lane)

    def execute(self, step: Step) -> Future[Drawn | None]:
        return self._lane.submit(self._runner.run, step)

    def close(self) -> None:
        self._lane.close()
        self.staging.close()
