"""Quantised and stacked weights in the Triton back end."""

# ruff: noqa: F401, F811 (imported fixtures)

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from kvspan.kernels.quantised import Quantised
from kvspan.kernels.reference import TorchOps
from support.op_checks import assert_matches, host, ints, noise, sliced
from support.op_checks_hybrid import check_grouped_matmul
from support.triton_fixtures import ON_GPU, interpreter_only, make_ops, ops, quiet_numpy

pytestmark = quiet_numpy

GROUP_SIZES = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}


def matrix(format, rows, inputs, group_size=None, seed=0):
    """Return a random matrix, scaled so that its product with noise is near 1."""
    if format == "plain":
        return noise(rows, inputs, seed=seed) / inputs**0.5
    group_size = group_size or GROUP_SIZES[format]
    generator = torch.Generator().manual_seed(seed)
    num_groups = -(-inputs // group_size)

    def random_bytes(low, high, columns):
        return torch.randint(low, high, (rows, columns), generator=generator, dtype=torch.uint8)

    if format == "fp8":
        scales = noise(rows, num_groups, seed=seed).sigmoid() / 1000
        return Quantised(
            format,
            random_bytes(0, 127, inputs) | random_bytes(0, 2, inputs) << 7,
            scales,
            group_size,
        )
    codes = random_bytes(0, 256, inputs // 2)
    if format == "mxfp4":
        return Quantised(format, codes, random_bytes(119, 123, num_groups), group_size)
    return Quantised(
        format, codes, random_bytes(0, 127, num_groups), group_size, noise(rows, seed=seed) / 3000
    )


def held_bytes(value):
    """Sum the bytes of every allocation that a weight or a stack keeps alive."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return sum(map(held_bytes, value)) if isinstance(value, tuple) else 0


def dequantise_by_matmul(ops, part, inputs):
    """Read back the values that the kernel uses, by multiplying with the identity."""
    out = torch.empty(inputs, part.shape[0], device=ops.device)
    identity = torch.eye(inputs, dtype=ops.dtype, device=ops.device)
    ops.matmul(out, identity, ops.pack_quantised([part], None))
    return out.cpu().T


@pytest.mark.parametrize(
    ("format", "inputs", "group_size"),
    [
        ("fp8", 144, 128),
        ("fp8", 100, 48),
        ("fp8", 75, 75),
        ("mxfp4", 96, None),
        ("nvfp4", 80, None),
    ],
)
def test_a_weight_dequantises_to_exactly_the_reference_values(ops, format, inputs, group_size):
    part = matrix(format, 33, inputs, group_size)
    assert torch.equal(
        dequantise_by_matmul(ops, part, inputs), part.dequantise().to(ops.dtype).float()
    )


def int4_matrix(rows, inputs, group_size, scale_dtype, symmetric=False, padding=None, seed=0):
    """With `padding`, the columns are in a random order, and that many of them are unused."""
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(256, (rows, inputs // 2), generator=generator, dtype=torch.uint8)
    scales = (noise(rows, -(-inputs // group_size), seed=seed) / 30).to(scale_dtype)
    zero_points = torch.randint(16, scales.shape, generator=generator, dtype=torch.uint8)
    order = None
    if padding is not None:
        order = (torch.randperm(inputs, generator=generator) - padding).clamp(min=-1).int()
    return Quantised(
        "int4", codes, scales, group_size, None, None if symmetric else zero_points, order
    )


@pytest.mark.parametrize(
    "arguments",
    [
        (144, 128, torch.float16),
        (96, 16, torch.bfloat16 if ON_GPU else torch.float16, True),
        (74, 74, torch.float32),
        (96, 32, torch.float16, False, 7),
    ],
)
def test_int4_dequantises_to_exactly_the_reference_values(ops, arguments):
    part = int4_matrix(33, *arguments)
    actual = dequantise_by_matmul(ops, part, part.shape[1])
    assert torch.equal(actual, part.dequantise().to(ops.dtype).float())


def test_int4_parts_and_experts_keep_their_own_column_orders(make_ops):
    ops = make_ops(torch.float32)
    parts = [int4_matrix(8, 64, 16, torch.float16, padding=4, seed=seed) for seed in range(3)]
    experts = [[parts[i], parts[i], parts[i - 1]] for i in range(3)]
    stack = ops.stack([ops.pack_quantised(expert, None) for expert in experts])
    assert [len(run) for run in stack] == [2], "neighbours of one order are one launch"
    reference = TorchOps(torch.float32)
    dense = reference.stack([reference.pack_quantised(expert, None) for expert in experts])
    x = noise(3, 2, 60)
    topk_ids = ints([[2, 0], [1, 2], [0, 1]])
    expected = torch.zeros(3, 2, 24)
    reference.grouped_matmul(expected, x, dense, topk_ids)
    out = sliced(ops, torch.zeros_like(expected))
    ops.grouped_matmul(out, sliced(ops, x), stack, topk_ids.to(ops.device))
    assert_matches(out, expected)


def test_every_code_and_every_scale_dequantises_exactly(make_ops):
    ops = make_ops(torch.float32)
    every = torch.arange(256, dtype=torch.uint8)[:, None]
    small = torch.full((256, 1), 0x21, dtype=torch.uint8)
    for part in (
        Quantised("fp8", every.repeat(1, 2), torch.ones(256, 1), 2),
        Quantised("mxfp4", every, torch.full_like(every, 127), 32),
        Quantised("mxfp4", small[:255], every[:255], 32),
        Quantised("nvfp4", small, every, 16, torch.ones(256)),
    ):
        actual = dequantise_by_matmul(ops, part, 2)
        torch.testing.assert_close(actual, part.dequantise(), atol=0, rtol=0, equal_nan=True)


def test_fp4_codes_are_placed_in_bfloat16(make_ops):
    """The interpreter cannot multiply in bfloat16, so torch does that part."""
    ops = make_ops(torch.float32)
    from kvspan.kernels.triton.formats import place_e2m1

    @triton.jit
    def place_every_byte(out, PLACE: tl.constexpr):
        bits = PLACE(tl.arange(0, 256)[:, None].to(tl.uint8), tl.bfloat16)
        tl.store(out + tl.arange(0, 512), tl.reshape(bits, 512))

    out = torch.zeros(256, 2, dtype=torch.uint16, device=ops.device)
    place_every_byte[(1,)](out, place_e2m1)
    every = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = Quantised("mxfp4", every, torch.full_like(every, 127), 32).dequantise()
    assert torch.equal((out.cpu().view(torch.bfloat16) * 2.0**126).float(), expected)


@interpreter_only
def test_four_bit_weights_in_the_widest_tile(make_ops):
    ops = make_ops(torch.float16)
    ops._device = replace(ops._device, is_hopper=True)
    part = matrix("mxfp4", 5, 288)
    assert torch.equal(dequantise_by_matmul(ops, part, 288), part.dequantise())


def test_the_parts_of_a_weight_may_differ_in_format(ops):
    formats = ["fp8", "fp8", "plain", "nvfp4", "nvfp4", "mxfp4", "plain"]
    parts = [matrix(format, 5 + seed, 160, seed=seed) for seed, format in enumerate(formats)]
    x = sliced(ops, noise(3, 160))
    out = sliced(ops, noise(3, 56, seed=1))
    bias = noise(56)
    reference = TorchOps(ops.dtype)
    expected = host(out)
    reference.matmul(expected, host(x), reference.pack_quantised(parts, bias), add=True)
    ops.matmul(out, x, ops.pack_quantised(parts, bias), add=True)
    assert_matches(out, expected)


def test_grouped_matmul(ops):
    check_grouped_matmul(ops, 1, 70, 40, members=9, chosen=3, bias=True, shared=True)
    check_grouped_matmul(ops, 16, 10, 24, chosen=3)  # the most tokens that are not sorted
    check_grouped_matmul(ops, 21, 10, 70, bias=True)
    check_grouped_matmul(ops, 530, 5, 8, members=3)
    check_grouped_matmul(ops, 18, 10, 24, members=3, chosen=None)


@pytest.mark.parametrize("topk_ids", [[[3, 0], [1, 2], [0, 1]] * n for n in (1, 6)] + [None])
def test_a_stack_of_quantised_experts_that_are_not_all_alike(ops, topk_ids):
    members = [["nvfp4", "fp8"], ["nvfp4", "fp8"], ["mxfp4", "mxfp4"], ["plain", "plain"]]
    count = 2 if topk_ids else 4
    tokens = len(topk_ids) if topk_ids else 3
    x = sliced(ops, noise(tokens, count, 160))
    out = sliced(ops, torch.zeros(tokens, count, 12))
    expected = host(out)
    for backend, target, source in ((TorchOps(ops.dtype), expected, host(x)), (ops, out, x)):
        weights = [
            backend.pack_quantised([matrix(f, 6, 160, seed=n) for f in formats], noise(12, seed=n))
            for n, formats in enumerate(members)
        ]
        ids = ints(topk_ids, backend.device) if topk_ids else None
        backend.grouped_matmul(target, source, backend.stack(weights), ids)
    assert_matches(out, expected)


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize(
    ("format", "row_bytes"),
    [("plain", 512), ("fp8", 256 + 2 * 4), ("mxfp4", 128 + 8), ("nvfp4", 128 + 16 + 4)],
)
def test_a_weight_holds_only_its_packed_bytes(make_ops, meta, format, row_bytes):
    ops = make_ops(torch.float16, meta)
    weights = [ops.pack_quantised([matrix(format, 5, 256)] * 2, None) for _ in range(3)]
    assert held_bytes(weights[0]) == 10 * row_bytes
    assert held_bytes(ops.stack(weights)) == ops.weight_bytes == 30 * row_bytes
