"""Reads the forms in which a Python program may give a cache. docs/importing.md lists them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import torch
from torch import Tensor

from ...cache.spec import KVCacheSpec
from ...models.spec.blocks import Attention, LatentAttention, Mamba2, Mixer, StateShape
from ...models.spec.model import ModelSpec
from ..span.manifest import SpanError
from .cache import DenseCache

if TYPE_CHECKING:
    from transformers import Cache

LayerForm: TypeAlias = Tensor | Sequence[Tensor] | Mapping[str, Tensor]
CacheForm: TypeAlias = "Tensor | Sequence[LayerForm] | Cache"

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class GivenCache:
    """A cache in any form, as each layer's tensors by name. Raises SpanError, naming the layer."""

    def __init__(self, kv: CacheForm, model: ModelSpec) -> None:
        self._specs = model.caches("float32")
        self._num_tokens: int | None = None  # if the form itself tells
        given = cast(Any, kv)
        is_transformers = hasattr(given, "layers") and hasattr(given, "get_seq_length")
        if isinstance(kv, Tensor):
            if kv.ndim != 5 or kv.shape[1] != 2:
                shape = list(kv.shape)
                raise SpanError(f"expected [layers, 2, heads, tokens, head size], got {shape}")
            self._num_tokens = kv.shape[3]
        elif not (is_transformers or isinstance(kv, list | tuple)):
            raise SpanError(
                "expected a tensor, a list with an entry for each layer, or a transformers Cache, "
                f"got {type(given).__name__}"
            )
        layers = given.layers if is_transformers else given
        num_layers = len(model.layers)
        if len(layers) != num_layers:
            fault = "missing" if len(layers) < num_layers else "extra"
            layer = min(len(layers), num_layers)
            raise SpanError(f"layer {layer}: {fault}; the model has {num_layers} layers")

        self._layers: list[dict[str, Tensor]] = []
        for index, layer in enumerate(layers):
            if is_transformers:
                layer = _read_transformers_layer(index, layer, model.layers[index].mixer.block)
            self._layers.append(_name_tensors(index, layer, self._specs[index]))
        if is_transformers and any(hasattr(layer, "keys") for layer in layers):
            self._num_tokens = int(given.get_seq_length())

    def count_tokens(self, prompt_length: int) -> int:
        """Return how many of a prompt's first tokens the cache stands for.

        Windows and states do not show that. If a list holds nothing else, it must stand for all
        but the last token, or have every token.
        """
        if self._num_tokens is not None:
            return self._num_tokens
        for tensors, specs in zip(self._layers, self._specs, strict=True):
            num_rows = tensors[specs[0].tensors[0].name].shape[1]
            if specs[0].reach == "full" or (specs[0].extent and num_rows == prompt_length):
                return num_rows
        return prompt_length - 1

    def to_dense(self, num_tokens: int, stop: int) -> DenseCache:
        """Return the span that ends at `stop`, given that this is the cache of `num_tokens`."""
        if self._num_tokens not in (None, num_tokens):
            raise SpanError(f"every layer: has {self._num_tokens} tokens, expected {num_tokens}")
        dense = DenseCache()
        for layer, (tensors, specs) in enumerate(zip(self._layers, self._specs, strict=True)):
            for spec in specs:
                for tensor_spec in spec.tensors:
                    tensor = tensors[tensor_spec.name]
                    where = f"layer {layer} {tensor_spec.name}"
                    first_row = _find_first_row(where, spec, tensor.shape[1], num_tokens)
                    rows = spec.rows_needed(stop)
                    if first_row > rows.start:
                        raise SpanError(
                            f"{where}: this {spec.kind} cache cannot go back a token; give the "
                            "cache of the prompt without its last token"
                        )
                    tensor = tensor[:, : rows.stop - first_row]
                    dense.add(layer, tensor_spec.name, tensor_spec.axes, tensor, first_row)
        return dense


def _find_first_row(where: str, spec: KVCacheSpec, num_rows: int, num_tokens: int) -> int:
    """Return the position of a tensor's first row.

    Only the lengths to which engines trim a window are accepted. Any other more likely means that
    the last tokens are missing than the first.
    """
    total = num_tokens // spec.stride
    allowed = {len(spec.rows_needed(num_tokens))}
    if spec.extent:
        allowed |= {total, min(total, spec.extent - 1), min(total, spec.extent)}
    if num_rows not in allowed:
        expected = " or ".join(map(str, sorted(allowed)))
        raise SpanError(f"{where}: has {num_rows} rows on its token axis, expected {expected}")
    return total - num_rows


def _name_tensors(layer: int, given: Any, specs: tuple[KVCacheSpec, ...]) -> dict[str, Tensor]:
    """Return one layer's tensors by name, each with a head axis and a token axis."""
    names = [tensor.name for spec in specs for tensor in spec.tensors]
    is_pair = isinstance(given, Tensor | list | tuple) and len(given) == 2
    if is_pair and names == ["key", "value"]:
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping) or set(given) != set(names):
        found = list(given) if isinstance(given, Mapping) else type(given).__name__
        raise SpanError(f"layer {layer}: a {specs[0].kind} cache is a dict of {names}, got {found}")
    tensors = {}
    for spec in specs:
        for tensor_spec in spec.tensors:
            where = f"layer {layer} {tensor_spec.name}"
            tensor = given[tensor_spec.name]
            if not isinstance(tensor, Tensor):
                raise SpanError(f"{where}: expected a tensor, got {type(tensor).__name__}")
            if tensor.dtype not in _FLOAT_DTYPES:
                problem = f"dtype is {tensor.dtype}, expected float32, bfloat16 or float16"
                raise SpanError(f"{where}: {problem}")
            axes = ["head", "token", *tensor_spec.axes]
            if spec.reach == "recurrent" and tensor.ndim == len(axes) - 1:
                tensor = tensor[:, None]
            if tensor.ndim != len(axes):
                raise SpanError(f"{where}: has shape {list(tensor.shape)}, expected axes {axes}")
            tensors[tensor_spec.name] = tensor
    return tensors


def _read_transformers_layer(index: int, layer: Any, mixer: Mixer) -> dict[str, Tensor]:
    """Convert one layer of a transformers Cache to kvspan's names and conventions."""

    def only_sequence(tensor: Tensor | None) -> Tensor:
        if tensor is None or not tensor.numel():
            raise SpanError(f"layer {index}: its {type(layer).__name__} lacks this layer's cache")
        if len(tensor) != 1:
            raise SpanError(f"layer {index}: holds a batch of {len(tensor)} sequences, expected 1")
        return tensor[0]

    if not isinstance(mixer, Attention | LatentAttention):
        state = only_sequence(getattr(layer, "recurrent_states", {}).get(0))
        conv_inputs = only_sequence(layer.conv_states.get(0))
        is_mamba = isinstance(mixer, Mamba2)
        tails = _split_conv_inputs(index, conv_inputs, mixer.recurrence.shape, is_mamba)
        return {"state": state.transpose(-1, -2) if is_mamba else state, **tails}

    keys = only_sequence(getattr(layer, "keys", None))
    if isinstance(mixer, Attention):
        return {"key": keys, "value": only_sequence(layer.values)}
    if mixer.indexer:
        raise SpanError(
            f"layer {index}: transformers keeps a sparse layer's index keys only after their norm; "
            "give a list with the keys before it"
        )
    # transformers keeps the latent as the layer's keys, and the shared key as its values.
    shared_key = layer.values[0]
    if mixer.rope and mixer.rope.interleaved:  # it has moved each pair's second value to the end
        shared_key = torch.stack(shared_key.chunk(2, -1), -1).flatten(-2)
    return {"latent": torch.cat([keys, shared_key], -1)}


def _split_conv_inputs(
    layer: int, inputs: Tensor, shape: StateShape, is_mamba: bool
) -> dict[str, Tensor]:
    """Split the convolution's latest inputs [channels, taps] into tails [heads, taps - 1, dim]."""
    parts = list(shape.conv_inputs.items())
    if is_mamba:  # its channels are x, B and C, which are values, keys and queries
        parts.reverse()
    sizes = [num_heads * head_size for _, (num_heads, head_size) in parts]
    if inputs.ndim != 2 or len(inputs) != sum(sizes):
        problem = f"its convolution state has shape {list(inputs.shape)}"
        raise SpanError(f"layer {layer}: {problem}, expected {sum(sizes)} channels")
    channels = inputs[:, 1 - shape.conv_size :].split(sizes)
    return {
        name: part.unflatten(0, head_shape).transpose(1, 2)
        for (name, head_shape), part in zip(parts, channels, strict=True)
    }
