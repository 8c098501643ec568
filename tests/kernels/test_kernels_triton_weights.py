"""Quantised and stacked weights in the Triton back end."""

# ruff: noqa: F401, F811 (imported fixtures)

import pytest
import torch

from kvspan.kernels.quantised import Quantised
from kvspan.kernels.reference import TorchOps
from support.op_checks import assert_matches, host, ints, noise, sliced
from support.op_checks_hybrid import check_grouped_matmul
from support.triton_fixtures import make_ops, ops, quiet_numpy

pytestmark = quiet_numpy

GROUPS = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}


def matrix(format, rows, inputs, group=None, seed=0):
    """Random codes, with scales that keep a product with noise near 1."""
    if format == "plain":
        return noise(rows, inputs, seed=seed) / inputs**0.5
    group, generator = group or GROUPS[format], torch.Generator().manual_seed(seed)
    groups = -(-inputs // group)

    def draw(low, high, columns):
        return torch.randint(low, high, (rows, columns), generator=generator, dtype=torch.uint8)

    if format == "fp8":
        scales = noise(rows, groups, seed=seed).sigmoid() / 1000
        return Quantised(format, draw(0, 127, inputs) | draw(0, 2, inputs) << 7, scales, group)
    codes = draw(0, 256, inputs // 2)
    if format == "mxfp4":
        return Quantised(format, codes, draw(119, 123, groups), group)
    return Quantised(format, codes, draw(0, 127, groups), group, noise(rows, seed=seed) / 3000)


def held_bytes(value):
    """Of every allocation that a weight or a stack keeps alive."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    return sum(map(held_bytes, value)) if isinstance(value, tuple) else 0


def widened(ops, part, inputs):
    out = torch.empty(inputs, part.shape[0], device=ops.device)
    identity = torch.eye(inputs, dtype=ops.dtype, device=ops.device)
    ops.matmul(out, identity, ops.pack_quantised([part], None))
    return out.cpu().T


@pytest.mark.parametrize(
    ("format", "inputs", "group"),
    [
        ("fp8", 144, 128),
        ("fp8", 100, 48),
        ("fp8", 75, 75),
        ("mxfp4", 96, None),
        ("nvfp4", 80, None),
    ],
)
def test_a_weight_widens_to_exactly_the_expanded_values(ops, format, inputs, group):
    part = matrix(format, 33, inputs, group)
    assert torch.equal(widened(ops, part, inputs), part.dequantise().to(ops.dtype).float())


def test_every_code_and_every_scale_widens_exactly(make_ops):
    ops, every = make_ops(torch.float32), torch.arange(256, dtype=torch.uint8)[:, None]
    small = torch.full((256, 1), 0x21, dtype=torch.uint8)
    for part in (
        Quantised("fp8", every.repeat(1, 2), torch.ones(256, 1), 2),
        Quantised("mxfp4", every, torch.full_like(every, 127), 32),
        Quantised("mxfp4", small[:255], every[:255], 32),
        Quantised("nvfp4", small, every, 16, torch.ones(256)),
    ):
        found = widened(ops, part, 2)
        torch.testing.assert_close(found, part.dequantise(), atol=0, rtol=0, equal_nan=True)


def test_the_parts_of_a_weight_may_differ_in_format(ops):
    formats = ["fp8", "fp8", "plain", "nvfp4", "nvfp4", "mxfp4", "plain"]
    parts = [matrix(format, 5 + seed, 160, seed=seed) for seed, format in enumerate(formats)]
    x, out, bias = sliced(ops, noise(3, 160)), sliced(ops, noise(3, 56, seed=1)), noise(56)
    reference, expected = TorchOps(ops.dtype), host(out)
    reference.matmul(expected, host(x), reference.pack_quantised(parts, bias), add=True)
    ops.matmul(out, x, ops.pack_quantised(parts, bias), add=True)
    assert_matches(out, expected)


def test_matmul_stack(ops):
    check_grouped_matmul(ops, 1, 70, 40, members=9, chosen=3, bias=True, shared=True)
    check_grouped_matmul(ops, 21, 10, 70, bias=True)
    check_grouped_matmul(ops, 530, 5, 8, members=3)
    check_grouped_matmul(ops, 18, 10, 24, members=3, chosen=None)


@pytest.mark.parametrize("choices", [[[3, 0], [1, 2], [0, 1]], None])
def test_a_stack_of_quantised_members_that_are_not_all_alike(ops, choices):
    members = [["nvfp4", "fp8"], ["nvfp4", "fp8"], ["mxfp4", "mxfp4"], ["plain", "plain"]]
    count = 2 if choices else 4
    x, out = sliced(ops, noise(3, count, 160)), sliced(ops, torch.zeros(3, count, 12))
    expected = host(out)
    for each, into, given in ((TorchOps(ops.dtype), expected, host(x)), (ops, out, x)):
        weights = [
            each.pack_quantised([matrix(f, 6, 160, seed=n) for f in formats], noise(12, seed=n))
            for n, formats in enumerate(members)
        ]
        each.grouped_matmul(
            into, given, each.stack(weights), choices and ints(choices, each.device)
        )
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
