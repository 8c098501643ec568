"""Reads keys and values out of one layer's paged cache, as vLLM or a plug-in has laid it out.

Shapes: B blocks, H heads, N tokens in a block, D values in a head.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.errors import ConfigError

# Has the attention back end write keys and values [N, H, D] to the given slots of its cache.
StoreFunction = Callable[[Tensor, Tensor, Tensor], None]

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BASE = 256  # Every whole number below it is exact in each of those dtypes.


@dataclass(frozen=True)
class PagedLayer:
    """One layer's cache, whose blocks can be read as [2, H, N, D]."""

    # The cache as views whose first axis is the block: keys and values apart, or both in one.
    views: tuple[Tensor, ...]
    shape: tuple[int, int, int]  # H, N and D
    # With one view: where each value of [2, H, N, D] lies in a flattened block.
    order: Tensor | None = None

    def read(self, slots: Tensor) -> Tensor:
        """Return [2, H, len(slots), D] on the host. A slot is a block's id * N + an offset."""
        num_heads, block_size, head_size = self.shape
        blocks, indices = (slots // block_size).unique_consecutive(return_inverse=True)
        blocks = blocks.to(self.views[0].device)
        pages = [view.index_select(0, blocks) for view in self.views]
        if self.order is None:
            whole = torch.stack(pages, 1)
        else:
            whole = pages[0].flatten(1).index_select(1, self.order)
        whole = whole.view(len(blocks), 2, num_heads, block_size, head_size)
        rows = (indices * block_size + slots % block_size).to(whole.device)
        return whole.permute(1, 2, 0, 3, 4).flatten(2, 3).index_select(2, rows).cpu()


def open_layer(
    name: str, cache: Any, num_heads: int, head_size: int, store: StoreFunction | None
) -> PagedLayer:
    """Recognise a layer's cache before any request runs, or raise a ConfigError that names it."""
    tensors: list[Tensor] = [cache] if isinstance(cache, Tensor) else list(cache[:2])
    shape = list(tensors[0].shape)
    if tensors[0].dtype not in _FLOAT_DTYPES:
        raise ConfigError(f"{name}: a cache in {tensors[0].dtype} cannot be exported")

    # vLLM's own back ends allocate [B, H, N, 2 * D], but each orders a block in its own way.
    if (
        len(tensors) == 1
        and len(shape) == 4
        and shape[1::2] == [num_heads, 2 * head_size]
        and store
    ):
        sizes = (num_heads, shape[2], head_size)
        return PagedLayer((tensors[0],), sizes, _probe_order(name, tensors[0], sizes, store))
    # Gaudi's plug-in has keys and values apart, each as [slots, H, D].
    if len(tensors) == 2 and shape[1:] == [num_heads, head_size]:
        return PagedLayer(tuple(t.unsqueeze(2) for t in tensors), (num_heads, 1, head_size))
    # Rebellions' has [2, B, H, 1, N, D], or the first two axes the other way round.
    is_six_axes = len(tensors) == 1 and len(shape) == 6 and shape[:2].count(2) == 1
    if is_six_axes and (shape[2], shape[3], shape[5]) == (num_heads, 1, head_size):
        views = tensors[0].squeeze(3).unbind(shape.index(2))
        return PagedLayer(views, (num_heads, shape[4], head_size))
    raise ConfigError(f"{name}: a cache of shape {shape} cannot be exported")


def _probe_order(
    name: str, cache: Tensor, sizes: tuple[int, int, int], store: StoreFunction
) -> Tensor:
    """Find the order of a block by having the back end store every value's own index in block 0."""
    num_heads, block_size, head_size = sizes
    num_values = cache[0].numel()
    indices = torch.arange(num_values, device=cache.device)
    slots = torch.arange(block_size, device=cache.device)
    found = torch.zeros_like(indices)
    saved = cache[0].clone()
    weight = 1
    while weight < num_values:  # One digit at a time.
        digits = (indices // weight % _BASE).to(cache.dtype)
        keys, values = digits.view(2, num_heads, block_size, head_size).transpose(1, 2).contiguous()
        cache[0] = -1
        store(keys, values, slots)
        found += cache[0].flatten().long() * weight
        weight *= _BASE
    cache[0] = saved
    stored, order = found.sort()
    if not torch.equal(stored, indices):
        raise ConfigError(f"{name}: its attention back end does not store plain keys and values")
    return order.int()
