"""The least time that a step can take, from the bytes that it reads and its matmuls' arithmetic."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.dtypes import ITEM_SIZE
from ...models.loading.quant_plan import QuantPlan
from ...models.loading.source import ModelSource
from ...models.spec.blocks import Experts
from ...models.spec.weight_map import iter_weight_slices
from .kernels import Roofline


class _Weights(NamedTuple):
    """Matrices that a token is multiplied by, with probability `share`."""

    num_values: int
    num_bytes: float  # without the scales of quantised matrices
    share: float


class StepFloors:
    """The floors of one model on one device, if its tokens choose their experts evenly."""

    def __init__(self, source: ModelSource, roofline: Roofline) -> None:
        self._source = source
        self._roofline = roofline
        self._plan = QuantPlan(source.raw_config)
        self._head = self._weigh(source.spec.head)
        self._layers: list[_Weights] = []
        for layer in source.spec.layers:
            block = layer.feed_forward.block
            if isinstance(block, Experts):
                num_experts = len(block.experts)
                share = block.router.top_k / num_experts
                self._layers.append(self._weigh(block.experts[0], num_experts, share))
                block = (block.router, block.shared, block.shared_gate, block.latent)
            self._layers.append(self._weigh((layer.mixer.block, block)))

    @property
    def total_weight_bytes(self) -> float:
        """The size of the layers and the LM head."""
        return sum(part.num_bytes for part in [self._head, *self._layers])

    def decode_ms(self, batch_size: int, context: int) -> float:
        """Return the time to read the weights and the caches once, and to write the states."""
        cache_bytes = 0
        for layer in self._source.caches:
            for spec in layer:
                num_rows = 2 if spec.reach == "recurrent" else len(spec.rows_needed(context))
                cache_bytes += batch_size * num_rows * spec.row_bytes
        num_bytes = self._weight_bytes(batch_size) + cache_bytes
        return 1000 * num_bytes / self._roofline.bytes_per_second

    def prompt_ms(self, num_tokens: int) -> float:
        """Return the time to read the weights, or that of the layers' matmuls if it is longer."""
        flops = 2 * num_tokens * sum(part.share * part.num_values for part in self._layers)
        return 1000 * max(
            flops / self._roofline.flops_per_second,
            self._weight_bytes(num_tokens) / self._roofline.bytes_per_second,
        )

    def _weight_bytes(self, num_tokens: int) -> float:
        """Return the expected size of the weights that at least one token needs."""
        parts = [self._head, *self._layers]
        return sum((1 - (1 - part.share) ** num_tokens) * part.num_bytes for part in parts)

    def _weigh(self, description: object, copies: int = 1, share: float = 1.0) -> _Weights:
        num_values = 0
        num_bytes = 0.0
        for part in set(iter_weight_slices(description)):
            size = math.prod(len(axis) for axis in part.selection if isinstance(axis, range))
            layout = self._plan.find_layout(part)
            num_values += size
            if layout is None:
                num_bytes += size * ITEM_SIZE[self._source.dtype]
            else:
                num_bytes += size if layout.format.kind == "fp8" else size / 2
        return _Weights(copies * num_values, copies * num_bytes, share)
