"""Fixtures that run a test on the C kernels twice: as built for this processor, and portably."""

from unittest import mock

import pytest
import torch

from kvspan.kernels.c import build
from kvspan.kernels.c.ops import COps

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["native", "portable"])
def make_ops(request):
    def make(dtype=torch.float32):
        flags = build.cpu_flags() if request.param == "native" else ()
        with mock.patch.object(build, "cpu_flags", return_value=flags):
            ops = COps(dtype)
        ops.num_threads = 3
        return ops

    return make


@pytest.fixture
def ops(make_ops):
    return make_ops()
