"""Every op in plain torch: the definition of its values, and the fallback with no C compiler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from . import sampling
from .hashing import checksums
from .interface import Activation, Batch, Draws, Ops, Paged, Rows, Sight, Weight

ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


class TorchOps(Ops):
    """Computes in float32, whatever the weights were rounded to."""

    name = "torch"
    activation = torch.float32

    def __init__(self, dtype: torch.dtype, device: str = "cpu") -> None:
        self.dtype, self.device = dtype, torch.device(device)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        def held(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype).to(self.device, torch.float32, copy=True)

        return Weight((held(matrix), None if bias is None else held(bias)))

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float) -> None:
        out.copy_(_unpack(weight)[0][ids] * scale)

    def matmul(self, out: Tensor, x: Tensor, weight: Weight, add: bool = False) -> None:
        _write(out, F.linear(x.float(), *_unpack(weight)), add)

    def rms_norm(
        self, out: Tensor, x: Tensor, gain: Tensor, epsilon: float, add: bool = False
    ) -> None:
        _write(out, F.rms_norm(x.float(), x.shape[-1:], gain, epsilon), add)

    def rope(self, x: Tensor, angles: Tensor, positions: Tensor, interleaved: bool = False) -> None:
        cos, sin = angles[positions][:, None].unbind(2)
        turned = x[..., : 2 * angles.shape[2]]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
        first, second = a * cos - b * sin, b * cos + a * sin
        a.copy_(first)
        b.copy_(second)

    def gate(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        out.copy_(ACTIVATIONS[activation](gate.float()) * up)

    def take(self, out: Tensor, x: Tensor, index: Tensor) -> None:
        out.copy_(x[index])

    def store(self, cache: Paged, x: Tensor, batch: Batch) -> None:
        for seat, tokens in sequences(batch):
            pages, rows = locate(cache, seat, batch.positions[tokens])
            cache.data[pages, :, rows] = x[tokens].to(cache.data.dtype)

    def attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Paged,
        values: Paged,
        batch: Batch,
        scale: float,
        sight: Sight,
    ) -> None:
        sharing = queries.shape[1] // keys.data.shape[1]
        for seat, tokens in sequences(batch):
            positions = batch.positions[tokens]
            first = _first_seen(positions, sight)
            seen = torch.arange(int(first[0]), int(positions[-1]) + 1)
            pages, rows = locate(keys, seat, seen)
            k, v = (
                cache.data[pages, :, rows].float().repeat_interleave(sharing, 1)
                for cache in (keys, values)
            )
            scores = torch.einsum("thd,shd->hts", queries[tokens].float(), k) * scale
            hidden = (seen < first[:, None]) | (seen > positions[:, None])
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            out[tokens] = torch.einsum("hts,shd->thd", weights, v).to(out.dtype)

    def draw(self, out: Tensor, logits: Tensor, draws: Draws) -> None:
        sampling.draw(out, logits, draws)

    def gather(self, staging: Tensor, rows: Rows) -> None:
        pages, slots, indices = rows.places.unbind(1)
        for layer, (dense, sums, salt) in enumerate(_staged(staging, rows)):
            dense.copy_(_bits(rows.data)[pages, layer, :, slots].transpose(0, 1))
            sums.copy_(checksums(dense, salt, rows.first_head, indices))

    def verify(self, damaged: Tensor, staging: Tensor, rows: Rows) -> None:
        for layer, (dense, sums, salt) in enumerate(_staged(staging, rows)):
            expected = checksums(dense, salt, rows.first_head, rows.places[:, 2])
            damaged[layer] += (sums != expected).sum()

    def scatter(self, staging: Tensor, rows: Rows) -> None:
        pages, slots, _ = rows.places.unbind(1)
        for layer, (dense, _, _) in enumerate(_staged(staging, rows)):
            _bits(rows.data)[pages, layer, :, slots] = dense.transpose(0, 1)


def sequences(batch: Batch) -> Iterator[tuple[int, slice]]:
    """The seat and the tokens of each sequence that is not padding."""
    starts = batch.starts.tolist()
    for index, seat in enumerate(batch.seats.tolist()):
        if seat >= 0:
            yield seat, slice(starts[index], starts[index + 1])


def locate(cache: Paged, seat: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The page, and the row within it, of each of a seat's rows."""
    block_rows = cache.data.shape[2]
    return cache.table[seat, indices // block_rows], indices % block_rows


def _unpack(weight: Weight) -> tuple[Tensor, Tensor | None]:
    return cast(tuple[Tensor, Tensor | None], weight)


def _write(out: Tensor, result: Tensor, add: bool) -> None:
    out.copy_(out + result if add else result)


def _first_seen(positions: Tensor, sight: Sight) -> Tensor:
    if sight.window:
        return (positions - sight.window + 1).clamp(min=0)
    if sight.chunk:
        return positions - positions % sight.chunk
    return torch.zeros_like(positions)


def _bits(data: Tensor) -> Tensor:
    return data.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[data.element_size()])


def _staged(staging: Tensor, rows: Rows) -> Iterator[tuple[Tensor, Tensor, int]]:
    """For each layer: its rows [H, n, width] as integers, its checksums [H, n], and its salt."""
    _, _, heads, _, width = rows.data.shape
    count, size = len(rows.places), rows.data.element_size()
    for at, sums_at, salt in rows.layers.tolist():
        dense = staging[at : at + heads * count * width * size].view(_bits(rows.data).dtype)
        sums = staging[sums_at : sums_at + heads * count * 4].view(torch.int32)
        yield dense.view(heads, count, width), sums.view(heads, count), salt
