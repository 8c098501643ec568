"""Dense products by cuBLAS: in the model's dtype, and in fp8 with block scales."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad

from ..triton.device import TritonDevice, ceil_div
from ..triton.weights import WeightPart
from .fp8_matmul import GROUP_SIZE, can_multiply_in_fp8, quantise_activations

_ALIGNMENT = 4  # of the tokens, and of the weight's scales along K


def keep_sums_in_float32() -> None:
    """Forbid cuBLAS to add the parts of a split sum in 16 bits, which torch allows by default."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def matmul(device: TritonDevice, out: Tensor, x: Tensor, part: WeightPart, add: bool) -> None:
    """Compute `Ops.matmul` for a plain weight. `out` has x's dtype, or is float32."""
    weight = part.codes[0].T
    options: dict[str, Any] = {"out": out}
    if out.dtype != x.dtype:
        options["out_dtype"] = out.dtype
    addend = out if add else None
    if part.bias is not None:
        bias = part.bias[0]
        if not add and out.dtype == x.dtype:
            addend = bias
        else:
            device.call("cublas_bias", lambda: out.add_(bias) if add else out.copy_(bias))
            addend = out
    if addend is None:
        device.call("cublas", lambda: torch.mm(x, weight, **options))
    else:
        device.call("cublas", lambda: torch.addmm(addend, x, weight, **options))


def extract_block_scales(part: WeightPart) -> Tensor | None:
    """Return a weight's scales as `scaled_matmul` takes them, if it has one for each 128 x 128.

    The result is [N / 128, K / 128], with its last size padded to a multiple of 4: cuBLAS reads the
    scales with that stride, whatever their own is. This waits for the device.
    """
    if not can_multiply_in_fp8(part) or part.bias is not None:
        return None
    assert part.scales is not None
    _, num_rows, num_groups = part.scales.shape
    if part.group_size != GROUP_SIZE or num_rows % GROUP_SIZE:
        return None
    blocks = part.scales.view(-1, GROUP_SIZE, num_groups)
    # Rows that were cut or joined in the middle of a block do not share their scales.
    if not blocks.is_meta and not bool((blocks == blocks[:, :1]).all()):
        return None
    return pad(blocks[:, 0], (0, -num_groups % _ALIGNMENT)).contiguous()


def scaled_matmul(
    device: TritonDevice, out: Tensor, x: Tensor, part: WeightPart, block_scales: Tensor, add: bool
) -> None:
    """Compute `Ops.matmul` for a block-FP8 weight, on activations that are quantised first."""
    num_tokens, num_outputs = out.shape
    num_rows = ceil_div(num_tokens, _ALIGNMENT) * _ALIGNMENT
    codes, scales = quantise_activations(device, x[:, None], num_rows)
    is_direct = not add and num_rows == num_tokens and out.is_contiguous()

    def multiply() -> None:
        result = out if is_direct else out.new_empty(num_rows, num_outputs)
        # `torch.nn.functional.scaled_mm` makes this call too, but takes no `out`.
        torch.ops.aten._scaled_mm_v2.out(
            codes,
            part.codes[0].view(torch.float8_e4m3fn).T,
            scale_a=[scales.T],
            recipe_a=[ScalingType.BlockWise1x128.value],
            swizzle_a=[],
            scale_b=[block_scales.T],
            recipe_b=[ScalingType.BlockWise128x128.value],
            swizzle_b=[],
            bias=None,
            out_dtype=out.dtype,
            out=result,
        )
        if add:
            out.add_(result[:num_tokens])
        elif not is_direct:
            out.copy_(result[:num_tokens])

    device.call("scaled_mm", multiply, launches=1 if is_direct else 2)
