"""The Triton kernels, compiled for each GPU generation by triton_targets.py."""

import json
import os
import subprocess
import sys

import pytest

from support import TESTS

# Compute capability: the shared memory limit of one program in KiB, and the tensor core's
# instruction.
LIMITS = {
    80: (163, "mma.sync"),
    90: (227, "wgmma.mma_async"),
    100: (227, "tcgen05.mma"),
    121: (99, "mma.sync"),
}

PRODUCTS = ("_matmul", "_attend", "_attend_latent", "_select_pools")


@pytest.fixture(scope="module")
def compiled():
    """The description of every compiled kernel.

    They are compiled in another process, since Triton decides on import whether it interprets.
    That process fails if the package has a kernel that no workload reaches.
    """
    command = [sys.executable, TESTS / "triton_targets.py", *map(str, LIMITS)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.mark.parametrize("arch", LIMITS)
def test_every_kernel_fits_without_spills(compiled, arch):
    kernels = [kernel for kernel in compiled if kernel["arch"] == arch]
    assert {kernel["name"] for kernel in kernels} == {kernel["name"] for kernel in compiled}
    for kernel in kernels:
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= LIMITS[arch][0] * 1024, kernel
        assert kernel["tensor_memory"] <= 512, kernel
        assert kernel["registers"] * kernel["warps"] * 32 <= 2**16, kernel


def test_a_first_call_with_one_token_compiles_all_that_later_batches_need(compiled):
    assert [kernel for kernel in compiled if kernel["tokens"] > 1] == []


def test_products_use_the_right_instructions(compiled):
    products = [kernel for kernel in compiled if kernel["name"] in PRODUCTS]
    assert products
    for kernel in products:
        assert kernel["prefetches"], kernel
        if kernel["dtype"] == "torch.float32":
            assert kernel["products"] == [], "tensor cores would round to TF32"
        elif kernel["name"] == "_matmul":
            assert kernel["products"] == [LIMITS[kernel["arch"]][1]], "one for all batch sizes"
        else:
            assert kernel["products"], kernel
