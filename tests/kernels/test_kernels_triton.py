"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

# ruff: noqa: F401, F811 (imported fixtures)

import itertools
import math
from dataclasses import replace

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.kernels.interface import AttentionMask, PagedCache, StagedRows
from kvspan.kernels.reference import TorchOps
from support import op_checks, zoo
from support.driver import Driver, largest_error
from support.op_checks import (
    AttentionShape,
    assert_matches,
    bits,
    host,
    ints,
    make_batch,
    noise,
    sliced,
)
from support.triton_fixtures import (
    DTYPES,
    ON_GPU,
    interpreter_only,
    make_ops,
    ops,
    quiet_numpy,
    with_dtypes,
)

MASKS = [
    AttentionMask(),
    AttentionMask(window=1),
    AttentionMask(window=37),
    AttentionMask(chunk=40),
]

pytestmark = quiet_numpy


def test_matmul(ops):
    for tokens, outputs, inputs in [(1, 1, 1), (16, 201, 133), (17, 64, 64), (131, 130, 70)]:
        for flag in (False, True):
            op_checks.check_matmul(ops, tokens, outputs, inputs, bias=flag, add=flag)
    op_checks.check_matmul(ops, 1100, 130, 8, add=True, source=torch.bfloat16)


def test_matmul_adds_to_a_float32_residual_without_rounding(ops):
    matrix = noise(40, 70).to(ops.dtype)
    x = noise(5, 70, seed=1).to(ops.dtype).float()
    for input_dtype in (ops.dtype, torch.float32):
        residual = sliced(ops, noise(5, 40, seed=2), torch.float32)
        expected = host(residual) + x @ matrix.float().T
        ops.matmul(residual, sliced(ops, x, input_dtype), ops.pack(matrix), add=True)
        assert_matches(residual, expected)


def test_a_row_of_a_product_has_the_same_bits_in_any_batch(ops):
    # In the interpreter, numpy sums a tile in its own order. With one non-zero input in every 32,
    # the shortest step along K, only the order of the steps matters.
    outputs = 8192 if ON_GPU else 70
    used = slice(None) if ON_GPU else slice(None, None, 32)
    x = torch.zeros(300, 256, dtype=ops.dtype)
    x[:, used] = noise(300, 256).half()[:, used]
    x = x.to(ops.device)
    weight = ops.pack(noise(outputs, 256, seed=1))

    def product(x):
        out = torch.empty(len(x), outputs, device=ops.device)
        ops.matmul(out, x, weight)
        return out

    whole = product(x)
    for rows in (slice(7, 8), slice(3, 19), slice(250, 290)):
        assert torch.equal(product(x[rows]), whole[rows])


def test_rowwise_ops(ops):
    for shape, flag in itertools.product([(1, 3), (2, 1152), (2, 9, 141)], [False, True]):
        op_checks.check_rms_norm(ops, shape, add=flag, in_place=len(shape) == 3)
    for (size, pairs), flag in itertools.product([(256, 128), (40, 11)], [False, True]):
        op_checks.check_rope(ops, 3, 9, size, pairs, interleaved=flag)
    for activation, size in itertools.product(["silu", "gelu_tanh", "sigmoid"], [5, 1100]):
        op_checks.check_act_and_mul(ops, 2, size, activation, in_place=size == 5)
    op_checks.check_act_and_mul(ops, 2, 21, "situ", limit=2.5, slope=0.25)
    op_checks.check_embed(ops, 11, 1100)
    op_checks.check_index_select(ops, 9, 37)


def test_fused_norms(ops):
    op_checks.check_add_rms_norm(ops, 2, 9, 1100)
    op_checks.check_add_rms_norm(ops, 2, 1, 16)
    op_checks.check_attend_residuals(ops, 2, 1, 16)
    op_checks.check_attend_residuals(ops, 3, 9, 1100)
    op_checks.check_gated_rms_norm(ops, 2, 9, 141, "silu")
    op_checks.check_gated_rms_norm(ops, 2, 1, 16, "sigmoid")


def test_sample(make_ops):
    op_checks.check_sample(make_ops(torch.float32), 64)


def test_a_clamped_gate_keeps_nan(ops):
    inputs = [4 * noise(3, 50, seed=seed) for seed in range(2)]
    inputs[0][0, 0] = torch.nan
    inputs[1][1, 1] = torch.nan
    options = {"limit": 3.0, "slope": 1.702, "shift": 1.0}
    gate, up = (sliced(ops, x) for x in inputs)
    expected = torch.empty(3, 50)
    out = torch.empty(3, 50, device=ops.device)
    TorchOps(ops.dtype).act_and_mul(expected, host(gate), host(up), "silu", **options)
    ops.act_and_mul(out, gate, up, "silu", **options)
    torch.testing.assert_close(out.cpu(), expected, equal_nan=True)


def test_a_failed_sample_embeds_without_reading_outside_the_matrix(ops):
    out = torch.ones(2, 8, device=ops.device)
    ops.embed(out, ops.pack(torch.ones(4, 8)), ints([-1, 2**30], ops.device), 1.0)
    assert not out.any()


@pytest.mark.parametrize(("dtype", "mask"), with_dtypes(MASKS), ids=str)
def test_attention_in_a_mixed_batch(make_ops, dtype, mask):
    ops = make_ops(dtype)
    steps = [(0, 1), (90, 135), None, (39, 40)]
    layer = AttentionShape(heads=3, kv_heads=1, size=16, block=48, dtype=ops.dtype, mask=mask)
    op_checks.check_attention(ops, layer, steps)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block"),
    [(2, 2, 80, 16), (14, 2, 24, 32), (19, 1, 64, 16), (2, 1, 256, 48)],
)
def test_attention_shapes(ops, heads, kv_heads, size, block):
    layer = AttentionShape(heads, kv_heads, size, block, ops.dtype, AttentionMask(window=20))
    op_checks.check_attention(ops, layer, [(30, 37), (49, 50)])


def test_attention_over_a_cache_of_another_dtype(ops):
    for dtype in set(DTYPES) - {ops.dtype}:
        op_checks.check_attention(ops, AttentionShape(2, 1, dtype=dtype), [(14, 18), (3, 4)])


def attend(ops, layer, spans, sinks=None, backend=None):
    """Run attention for `spans` of two fixed sequences, on the back end `backend` or else `ops`."""
    caches = [op_checks.on_host(cache) for cache in layer.caches(ops, [range(80)] * 2)]
    history = make_batch([(0, 0, 80), (1, 0, 80)])
    for seed, cache in enumerate(caches):
        TorchOps(ops.dtype).store(cache, noise(160, 1, layer.size, seed=seed), history)
    backend = backend or ops
    caches = [
        PagedCache(c.data.to(backend.device), c.block_table.to(backend.device)) for c in caches
    ]
    batch = make_batch(spans, backend.device)
    queries = noise(80, layer.heads, layer.size, seed=2).to(backend.device, ops.dtype)
    queries = queries[batch.positions]
    out = sliced(backend, torch.zeros(queries.shape))
    sinks = None if sinks is None else sinks.to(backend.device)
    backend.attend(out, queries, *caches, batch, 0.3, layer.mask, sinks)
    return out


def test_attention_sinks(ops):
    layer = AttentionShape(4, 1, dtype=ops.dtype)
    spans = [(0, 0, 5), (1, 70, 71)]
    sinks = torch.tensor([-math.inf, 0.5, 4.0, 200.0])
    expected = attend(ops, layer, spans, sinks, backend=TorchOps(ops.dtype))
    assert_matches(attend(ops, layer, spans, sinks), expected)


def test_attention_has_the_same_bits_whatever_the_neighbours_and_the_pages(ops):
    layer = AttentionShape(3, 1, dtype=ops.dtype, mask=AttentionMask(window=37))
    for span in [(0, 70, 71), (0, 60, 72)]:
        alone = attend(ops, layer, [span])
        for block, neighbour in [(16, (1, 9, 10)), (48, (1, 0, 23))]:
            together = attend(ops, replace(layer, block=block), [(-1, 0, 2), neighbour, span])
            assert torch.equal(together[-len(alone) :], alone)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_transfer(make_ops, dtype):
    ops = make_ops(torch.float32)
    op_checks.check_transfer(ops, "key", dtype, range(5, 140), heads=1, block=48, width=20)
    op_checks.check_transfer(ops, "key", dtype, [1], heads=1, block=1, width=4100)
    op_checks.check_transfer(ops, "key", dtype, [40, 3, 2], width=4)


def test_transfer_of_an_fp8_cache(make_ops):
    ops = make_ops(torch.float32)
    op_checks.check_transfer(ops, "key", torch.float8_e4m3fn, [40, 3, 2], heads=1, width=576)
    op_checks.check_transfer(ops, "key", torch.float32, range(5, 140), heads=1, width=1)


@pytest.fixture
def huge_buffer(tmp_path):
    """A buffer of more than 2**31 words. On the CPU, it is a sparse file."""
    size = 2**33 + 2**20
    if ON_GPU:
        yield torch.empty(size, dtype=torch.uint8, device="cuda")
    else:
        yield torch.from_file(
            str(tmp_path / "huge_buffer"), shared=True, size=size, dtype=torch.uint8
        )
        (tmp_path / "huge_buffer").unlink()


def test_pages_and_staging_beyond_32_bit_offsets(make_ops, huge_buffer):
    ops = make_ops(torch.float16)
    page = 2**25 + 1
    data = huge_buffer.view(torch.float16).as_strided(
        (page + 1, 1, 1, 16, 16), (128, 256, 256, 16, 1)
    )
    cache = PagedCache(data[:, 0], ints([[page]], ops.device))
    batch = make_batch([(0, 0, 1)], ops.device)
    x = noise(1, 1, 16).to(ops.device, torch.float16)
    out = torch.zeros_like(x)
    ops.store(cache, x, batch)
    ops.attend(out, x, cache, cache, batch, 1.0, AttentionMask())
    assert torch.equal(data[page, 0, :, 0], x[0]) and torch.equal(out, x)

    far = 2**33 + 2**16
    layers = torch.tensor([[far, far + 32, 1]], device=ops.device)
    rows = StagedRows(data, ints([[page, 0, 0]], ops.device), layers)
    num_damaged = ints([0], ops.device)
    ops.gather(huge_buffer, rows)
    ops.verify(
        num_damaged, huge_buffer, replace(rows, data=data.new_empty(1, 1, 1, 1, 16, device="meta"))
    )
    ops.scatter(huge_buffer, replace(rows, locations=ints([[page, 5, 0]], ops.device)))
    assert (
        torch.equal(huge_buffer[far : far + 32].cpu(), bits(x).flatten()) and not num_damaged.any()
    )
    assert torch.equal(data[page, 0, :, 5], x[0])


def test_activations_beyond_32_bit_offsets(make_ops, huge_buffer):
    ops = make_ops(torch.float16)
    x = noise(3, 32).half()
    weight = ops.pack(noise(32, 32))
    gain = noise(32).to(ops.device)
    cos_sin = noise(3, 2, 16).to(ops.device)
    index = ints([2, 1, 2], ops.device)
    results = []
    for stride in (64, 2**30 + 64):
        a, b = huge_buffer.view(torch.float16).as_strided((2, 3, 32), (32, stride, 1))
        a.copy_(x)
        ops.matmul(b, a, weight)
        ops.rms_norm(b, b, gain, 1e-6)
        ops.rope(b[:, None], cos_sin, index)
        ops.act_and_mul(b, a, b, "silu")
        ops.index_select(a, b, index)
        results.append(a.clone())
    assert torch.equal(*results)


def test_gemma_equals_transformers(make_ops):
    layers = {"num_hidden_layers": 2, "layer_types": [zoo.SLIDING, zoo.FULL]}
    folder = zoo.tiny("gemma3_text", **layers)
    driver = Driver(folder, ops=make_ops(torch.float32))
    assert largest_error(driver, folder, schedule=[(25, 0), (1, 2)]) < 1e-4


def test_a_head_that_is_too_wide_is_refused(make_ops):
    with pytest.raises(ConfigError, match="up to 256, got 272"):
        attend(make_ops(torch.float32), AttentionShape(1, 1, 272), [(0, 0, 1)])


@interpreter_only
def test_these_tests_notice_a_race(make_ops):
    ops = make_ops(torch.float32)
    x = noise(2, 4)
    with pytest.raises(AssertionError, match="_index_select race"):
        ops.index_select(x, x, ints([1, 1]))
    with pytest.raises(AssertionError, match="_index_select race"):
        ops.index_select(torch.empty(4).expand(2, 4), x, ints([0, 1]))


@interpreter_only
def test_the_interpreter_refuses_bfloat16(make_ops):
    with pytest.raises(ConfigError, match="bfloat16"):
        make_ops(torch.bfloat16)
    with pytest.raises(ConfigError, match="bfloat16"):
        op_checks.check_attention(
            make_ops(torch.float32), AttentionShape(dtype=torch.bfloat16), [(0, 1)]
        )


@interpreter_only
def test_with_no_gpu_and_no_interpreter_the_error_names_both(make_ops, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ConfigError, match=r"CUDA device.*TRITON_INTERPRET"):
        make_ops(torch.float32)
