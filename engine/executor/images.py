"""What a step with images needs on one rank: their embeddings, positions and attention.

Only rank 0 runs the vision tower. It shares the result with its TP group, so that all ranks hold
the same bits. Later pipeline stages need only to know where the images are.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ...core.prompt import Image
from ...kernels.device import upload
from ...kernels.mesh import CommGroup
from ...models.decoder import Decoder, GivenEmbeddings
from ...models.spec.vision import VisionSpec
from ...models.vision_tower import VisionTower
from ..step import ImageChunk, SchedulerOutput

# How many images keep their embeddings from one chunk to the next. Any other is encoded again.
_MAX_UNFINISHED = 4


class ImageInputs:
    """Prepares the image tokens of each step.

    An image token under M-RoPE has three positions, and so no row in RoPE's table. The table
    therefore has one spare row for each token of a step, from `first_rope_row` on, and each step
    writes the rows of its image tokens there. The kernels need not know.
    """

    def __init__(
        self,
        spec: VisionSpec,
        model: Decoder,
        tower: VisionTower | None,
        tp_group: CommGroup | None,
        first_spare_row: int,
    ) -> None:
        self.first_rope_row = first_spare_row if spec.rope_axes else None
        self._spec = spec
        self._model = model
        self._tower = tower
        self._tp_group = tp_group
        self._device = model.ops.device
        self._unfinished: dict[tuple[int, Image], Tensor] = {}  # by request slot and image

    def embed(self, step: SchedulerOutput) -> GivenEmbeddings | None:
        """Return the embeddings of a step's image tokens, on the first pipeline stage."""
        if self._model.previous_stage:
            return None
        indices = _list_indices(step.images)
        if self._tower:
            values = torch.cat([self._encode(self._tower, chunk) for chunk in step.images]).float()
        else:
            values = torch.zeros(len(indices), self._model.spec.hidden_size, device=self._device)
        if self._tp_group:
            self._tp_group.all_reduce(values)
        return GivenEmbeddings(upload(indices, self._device), values)

    def write_rope_rows(self, step: SchedulerOutput) -> None:
        """Give each image token a row of RoPE's table, in which each pair follows its own axis."""
        if self.first_rope_row is None:
            return
        positions = np.concatenate([_locate_in_grid(chunk) for chunk in step.images])
        pair_positions = upload(positions[:, self._spec.rope_axes], self._device)
        rows = upload(self.first_rope_row + _list_indices(step.images), self._device)
        for table in self._model.rope_tables:
            table[rows] = table.gather(0, pair_positions[:, None].expand(-1, 2, -1))

    def find_visible_ends(self, step: SchedulerOutput) -> Tensor | None:
        """Return `ForwardBatch.visible_ends`, or None for a model whose attention is causal."""
        if not self._spec.bidirectional:
            return None
        chunks = zip(step.num_computed, step.num_scheduled, strict=True)
        ends = np.concatenate([np.arange(start, start + count) + 1 for start, count in chunks])
        for chunk in step.images:
            assert chunk.image.offset + chunk.stop == chunk.image.stop, "a step splits an image"
            ends[chunk.indices] = chunk.image.stop
        return upload(ends.astype(np.int32), self._device)

    def _encode(self, tower: VisionTower, chunk: ImageChunk) -> Tensor:
        key = (chunk.req_slot, chunk.image.without_pixels())
        embeddings = self._unfinished.pop(key, None)
        if embeddings is None or not chunk.start:
            embeddings = tower.encode(chunk.image)
        if chunk.stop < len(embeddings):
            self._unfinished[key] = embeddings
            if len(self._unfinished) > _MAX_UNFINISHED:
                del self._unfinished[next(iter(self._unfinished))]
        return embeddings[chunk.start : chunk.stop]


def _list_indices(chunks: list[ImageChunk]) -> np.ndarray:
    """List the indices of the image tokens within their step."""
    return np.concatenate([np.arange(chunk.indices.start, chunk.indices.stop) for chunk in chunks])


def _locate_in_grid(chunk: ImageChunk) -> np.ndarray:
    """Return each token's M-RoPE position in time, rows and columns."""
    rows, columns = np.divmod(np.arange(chunk.start, chunk.stop), chunk.image.columns)
    return chunk.rope_position + np.stack([np.zeros_like(rows), rows, columns], 1)
