"""The parts of the vLLM connector that can run without vLLM."""

from types import SimpleNamespace

import pytest
import torch

from kvspan import ConfigError, SpanError
from kvspan.prefill.vllm.exportable import check_exportable
from kvspan.prefill.vllm.pages import open_layer
from kvspan.prefill.vllm.provider import VllmLayout, read_shares, write_share

BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE = 5, 3, 8, 16
# A window that begins inside block 4, and goes on through blocks 1 and 2.
SLOTS = torch.tensor([*range(35, 40), *range(8, 16), *range(16, 19)])


def random_kv(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def by_block(kv):
    """View [2, slots, heads, head size] as [2, blocks, heads, tokens, head size]."""
    return kv.unflatten(1, (BLOCKS, BLOCK_SIZE)).transpose(2, 3)


@pytest.mark.parametrize("token_major", [False, True])
def test_the_order_of_a_block_is_learnt_from_the_back_end(token_major):
    cache = torch.zeros(BLOCKS, HEADS, BLOCK_SIZE, 2 * HEAD_SIZE, dtype=torch.bfloat16)
    if token_major:  # as on a GPU
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
        key_cache, value_cache = cache.chunk(2, -1)
    else:  # as on a CPU, where a block's keys are transposed and come before its values
        key_cache, value_cache = cache.view(BLOCKS, HEADS, 2, -1).unbind(2)
        key_cache = key_cache.unflatten(2, (HEAD_SIZE, BLOCK_SIZE)).transpose(2, 3)
        value_cache = value_cache.unflatten(2, (BLOCK_SIZE, HEAD_SIZE))

    def store(keys, values, slots):
        key_cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = keys
        value_cache[slots // BLOCK_SIZE, :, slots % BLOCK_SIZE] = values

    layer = open_layer("layer", cache, HEADS, HEAD_SIZE, store)
    assert not cache.any()
    kv = random_kv(2, len(SLOTS), HEADS, HEAD_SIZE)
    store(*kv, SLOTS)
    assert torch.equal(layer.read(SLOTS), kv.transpose(1, 2))
    with pytest.raises(ConfigError, match=r"layer: .* does not store plain keys"):
        open_layer("layer", cache, HEADS, HEAD_SIZE, lambda k, v, slots: store(k / 2, v, slots))


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda kv: (kv[0], kv[1], None, None),
        lambda kv: by_block(kv).unsqueeze(3).contiguous(),
        lambda kv: by_block(kv).unsqueeze(3).transpose(0, 1).contiguous(),
    ],
)
def test_the_layouts_of_plug_ins_are_read(lay_out):
    kv = random_kv(2, BLOCKS * BLOCK_SIZE, HEADS, HEAD_SIZE)
    layer = open_layer("layer", lay_out(kv), HEADS, HEAD_SIZE, store=None)
    assert torch.equal(layer.read(SLOTS), kv[:, SLOTS].transpose(1, 2))
    with pytest.raises(ConfigError, match="layer: a cache of shape"):
        open_layer("layer", lay_out(kv), HEADS + 1, HEAD_SIZE, store=None)


def test_the_shares_of_ranks_are_joined(tmp_path):
    layout = VllmLayout(num_kv_heads=2, tp=4, pp=2)
    layers = [random_kv(2, 2, num_rows, HEAD_SIZE) for num_rows in (7, 20)]
    for stage, kv in enumerate(layers):
        with pytest.raises(SpanError, match="could not write its share"):
            read_shares(tmp_path, layout, num_tokens=20)
        for tp_rank in range(layout.tp):
            write_share(tmp_path, stage, tp_rank, {stage: kv[:, tp_rank // 2, None]})
    cache = read_shares(tmp_path, layout, num_tokens=20)
    assert [entry.first_row for entry in cache.entries] == [13, 13, 0, 0]
    for tensors, kv in zip(cache.by_layer(), layers, strict=True):
        assert torch.equal(torch.stack([tensors["key"], tensors["value"]]), kv)


def test_a_layer_that_cannot_be_exported_is_named():
    spec = type("MambaSpec", (), {})()
    group = SimpleNamespace(layer_names=["model.layers.3.mixer"], kv_cache_spec=spec)
    with pytest.raises(ConfigError, match=r"model\.layers\.3\.mixer: .* not a MambaSpec"):
        check_exportable(None, SimpleNamespace(kv_cache_groups=[group]))
