"""The C kernels against the reference, as built for this processor and as portable C."""

import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.kernels.c import build
from kvspan.kernels.c.ops import COps
from kvspan.kernels.interface import AttentionMask, PagedCache, StagedRows
from kvspan.kernels.reference import TorchOps
from support import c_fixtures
from support import op_checks as checks
from support.op_checks import AttentionShape, bits, ints, make_batch, noise

DTYPES = c_fixtures.DTYPES
make_ops = c_fixtures.make_ops
ops = c_fixtures.ops

MASKS = [
    AttentionMask(),
    AttentionMask(window=1),
    AttentionMask(window=37),
    AttentionMask(window=300),
    AttentionMask(chunk=40),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_and_embed(make_ops, dtype):
    ops = make_ops(dtype)
    for tokens, (outputs, inputs) in itertools.product(
        [1, 2, 3, 4, 5, 6, 7, 20], [(1, 1), (13, 7), (64, 32), (201, 333)]
    ):
        checks.check_matmul(ops, tokens, outputs, inputs, bias=tokens % 2 == 1, add=tokens % 3 == 1)
    checks.check_matmul(ops, 110, 70, 2100, bias=True, add=True)
    for source in [*DTYPES, torch.float64]:
        checks.check_matmul(ops, 2, 40, 24, bias=True, source=source)
    checks.check_embed(ops, 101, 37)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_weight_is_kept_as_it_is_and_widens_exactly(ops, dtype):
    matrix = torch.arange(2**16).short().view(dtype).view(256, 256)
    weight = ops.pack(matrix)
    out = torch.empty(256, 256)
    ops.embed(out, weight, torch.arange(256).int(), 1.0)
    assert weight.panels.dtype == dtype
    torch.testing.assert_close(out, matrix.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_store_rounds_as_torch_does_at_every_tie(ops, dtype):
    exact = torch.arange(2**16).short().view(dtype).double()
    ties = torch.cat([(exact[:-1] + exact[1:]) / 2, torch.tensor([65520.0])]).float()
    x = torch.stack([ties, *(ties.nextafter(ties * k) for k in (0, 2)), exact.float(), ties * 3])
    cache = PagedCache(torch.zeros(1, 5, 1, 2**16, dtype=dtype), ints([[0]]))
    ops.store(cache, x[None], make_batch([(0, 0, 1)]))
    torch.testing.assert_close(cache.data[0, :, 0], x.to(dtype), atol=0, rtol=0, equal_nan=True)


def test_tokenwise_ops(ops):
    for shape, flag in itertools.product([(1, 3), (5, 64), (70, 3, 141)], [False, True]):
        checks.check_rms_norm(ops, shape, add=flag)
        checks.check_rms_norm(ops, shape, add=flag, in_place=True)
    for (size, pairs), flag in itertools.product([(64, 32), (40, 11), (8, 1)], [False, True]):
        checks.check_rope(ops, 200, 3, size, pairs, interleaved=flag)
    for activation, size in itertools.product(["silu", "gelu_tanh", "sigmoid"], [5, 64, 1001]):
        checks.check_act_and_mul(ops, 20, size, activation, in_place=size == 64)
    checks.check_act_and_mul(ops, 3, 21, "silu", limit=1.5, slope=1.702, shift=1)
    checks.check_act_and_mul(ops, 3, 21, "situ", limit=2.5, slope=0.25)
    checks.check_attend_residuals(ops, 3, 1, 16)
    checks.check_attend_residuals(ops, 40, 9, 141)
    checks.check_index_select(ops, 9, 37)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", MASKS)
def test_attention(ops, dtype, mask):
    steps = [(0, 1), (0, 45), None, (511, 512), (250, 263), (512, 513), (700, 702), None]
    for heads, kv_heads, size, block in [(9, 3, 64, 16), (2, 2, 8, 32), (7, 1, 40, 48)]:
        layer = AttentionShape(heads, kv_heads, size, block=block, dtype=dtype, mask=mask)
        checks.check_attention(ops, layer, steps, sinks=block == 48)


@pytest.mark.parametrize("sinks", [None, torch.tensor([-torch.inf, 0.0, 3.0, 200.0])])
def test_attention_lse(ops, sinks):
    caches = AttentionShape(4, 4).caches(ops, [range(300)])
    batch = make_batch([(0, 0, 300)])
    x = noise(300, 4, 16)
    lse = torch.empty(2, 300, 4)
    for cache in caches:
        ops.store(cache, x, batch)
    for backend, backend_lse in zip((ops, TorchOps(ops.dtype)), lse, strict=True):
        backend.attend(
            torch.empty_like(x),
            x,
            *caches,
            batch=batch,
            scale=0.25,
            mask=AttentionMask(),
            sinks=sinks,
            lse=backend_lse,
        )
    torch.testing.assert_close(*lse)


def test_attention_with_the_largest_head_and_more_heads_than_a_block(ops):
    checks.check_attention(ops, AttentionShape(heads=50, kv_heads=1, size=1024), [(0, 3), (17, 18)])


@pytest.mark.parametrize("vocabulary", [3, 64, 1003])
def test_sample(ops, vocabulary):
    for seed in range(3):
        checks.check_sample(ops, vocabulary, seed)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", ["key", "value"])
def test_transfer(ops, name, dtype):
    stripes = [index for index in range(100) if index // 16 % 2]
    for indices, (block, width) in itertools.product(
        [range(64), range(5, 108), stripes, range(1, 90, 3), [40, 3, 4, 5, 2]],
        [(16, 64), (48, 20), (1, 4), (32, 520)],
    ):
        checks.check_transfer(ops, name, dtype, indices, layers=3, block=block, width=width)
    checks.check_transfer(ops, name, dtype, range(3), layers=1, heads=1, block=2, width=33000)


def test_transfer_of_scales(ops):
    for indices in (range(3, 70), range(1, 90, 3)):
        checks.check_transfer(ops, "", torch.float32, indices, width=1)


def test_read_memory_reads_every_word(ops):
    for count in (0, 5, 4099):
        words = noise(count).view(torch.int32)
        assert ops.read_memory(words) == int(words.sum()) % 2**32


@pytest.mark.parametrize("dtype", DTYPES)
def test_wider_registers_change_no_bit(dtype):
    if build.cpu_flags() != build.AVX512:
        pytest.skip("this processor has no AVX-512")
    results = []
    for flags in (build.AVX2, build.AVX512):
        with mock.patch.object(build, "cpu_flags", return_value=flags):
            ops = COps(dtype)
        weight = ops.pack(noise(150, 300), noise(150))
        outputs = []
        for count in (1, 2, 5, 40):
            outputs.append(torch.zeros(count, 150))
            ops.matmul(outputs[-1], noise(count, 300), weight)
        inputs = [noise(300, count, 24, seed=seed) for seed, count in enumerate([6, 2, 2])]
        outputs.append(
            attend_in_chunks(
                ops, AttentionShape(heads=6, kv_heads=2, size=24, dtype=dtype), inputs, 70
            )
        )
        results.append(torch.cat([part.flatten() for part in outputs]))
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(make_ops, dtype):
    ops = make_ops(dtype)
    x = noise(100, 1100)
    weight = ops.pack(noise(150, 1100), noise(150))
    gain = noise(1100)

    def forward(x):
        normed = torch.empty_like(x)
        out = x[:, :150].clone()
        ops.rms_norm(normed, x, gain, 1e-5)
        ops.matmul(out, normed, weight, add=True)
        ops.act_and_mul(out[:, :75], out[:, :75], out[:, 75:], "silu")
        return out

    unchunked = forward(x)
    for size, num_threads in [(1, 1), (1, 4), (2, 2), (3, 1), (4, 5), (5, 2), (8, 3), (100, 1)]:
        ops.num_threads = num_threads
        assert torch.equal(torch.cat([forward(part) for part in x.split(size)]), unchunked)


def attend_in_chunks(ops, layer, inputs, chunk):
    """Run one sequence's attention chunk by chunk, with another sequence in each batch."""
    queries, keys, values = inputs
    length = len(queries)
    outs = []
    caches = layer.caches(ops, [range(length), range(length)])
    for start in range(0, length, chunk):
        stop = min(start + chunk, length)
        neighbour = start // chunk
        batch = make_batch([(1, neighbour, neighbour + 1), (0, start, stop)])
        tokens = [neighbour, *range(start, stop)]
        for cache, x in zip(caches, (keys, values), strict=True):
            ops.store(cache, x[tokens], batch)
        out = torch.empty(len(tokens), layer.heads, layer.size)
        ops.attend(out, queries[tokens], *caches, batch, 0.3, layer.mask)
        outs.append(out[1:])
    return torch.cat(outs)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("heads", "dtype"), [(2, torch.float32), (10, torch.bfloat16)])
def test_attention_has_the_same_bits_however_it_is_chunked_and_paged(ops, heads, dtype, mask):
    layer = AttentionShape(heads, kv_heads=2, size=24, block=16, dtype=dtype, mask=mask)
    inputs = [noise(530, count, 24, seed=seed) for seed, count in enumerate([heads, 2, 2])]
    unchunked = attend_in_chunks(ops, layer, inputs, 530)
    for chunk, block, num_threads in [(1, 16, 1), (7, 48, 2), (255, 128, 5)]:
        ops.num_threads = num_threads
        assert torch.equal(
            attend_in_chunks(ops, replace(layer, block=block), inputs, chunk), unchunked
        )


@pytest.mark.parametrize("poisoned", [1, 2])
def test_nan_reaches_exactly_the_tokens_that_see_it(ops, poisoned):
    inputs = [noise(40, 2, 16, seed=seed) for seed in range(3)]
    inputs[poisoned][20] = torch.nan
    out = attend_in_chunks(
        ops, AttentionShape(2, 2, mask=AttentionMask(window=9)), inputs, 40
    ).flatten(1)
    sees = [20 <= token < 29 for token in range(40)]
    assert out.isnan().all(1).tolist() == out.isnan().any(1).tolist() == sees


def test_wrong_tensors_are_refused(ops):
    weight = ops.pack(noise(8, 4))
    out = torch.zeros(2, 8)
    for x in (noise(2, 5), noise(3, 4), noise(2, 4).half(), noise(4, 2).T, noise(2, 4).to("meta")):
        with pytest.raises(AssertionError):
            ops.matmul(out, x, weight)
    x = noise(1, 4, 12)
    batch = make_batch([(0, 0, 1)])
    with pytest.raises(ConfigError, match=r"multiple of 8.*not 12"):
        ops.attend(
            x, x, *AttentionShape(size=12).caches(ops, [range(1)]), batch, 1.0, AttentionMask()
        )


def test_indices_out_of_range_raise_and_touch_nothing(ops):
    x = noise(1, 2, 16)
    with pytest.raises(RuntimeError, match="vocabulary"):
        ops.embed(x[0, :1], ops.pack(noise(8, 16)), ints([8]), 1.0)
    with pytest.raises(RuntimeError, match="position"):
        ops.rope(x, noise(4, 2, 8), ints([4]))
    with pytest.raises(RuntimeError, match="index"):
        ops.index_select(x[0, :1], x[0], ints([-3]))
    keys, values = AttentionShape(2).caches(ops, [range(16)])
    for span in [(1, 0, 1), (0, 16, 17), (0, 32, 33), (0, -1, 0)]:
        with pytest.raises(RuntimeError, match="outside the cache"):
            ops.store(keys, x, make_batch([span]))
        with pytest.raises(RuntimeError, match="outside the cache"):
            ops.attend(x, x, keys, values, make_batch([span]), 1.0, AttentionMask())

    staging = torch.zeros(272, dtype=torch.uint8)
    before = bits(values.data).clone()
    for location, layer in [
        ([2, 0, 1], [0, 256, 0]),
        ([0, 16, 1], [0, 256, 0]),
        ([0, 1, 1], [20, 0, 0]),
        ([0, 1, 1], [-4, 256, 0]),
        ([0, 1, 1], [0, 260, 0]),
    ]:
        rows = StagedRows(values.data[:, None], ints([[0, 0, 0], location]), torch.tensor([layer]))
        for move in (ops.gather, ops.scatter):
            with pytest.raises(RuntimeError, match="outside"):
                move(staging, rows)
    assert torch.equal(bits(values.data), before) and not staging.any()
