"""`make gpu-check` itself, at sizes that the interpreter can manage."""

# ruff: noqa: F401, F811 (imported fixtures)

import asyncio
import subprocess
import sys

import pytest
import torch

from kvspan.bench.gpu.cases import Cases, Sizes
from kvspan.bench.gpu.check import check
from kvspan.bench.gpu.engine import Trial, try_engine
from kvspan.kernels.interface import Ops
from kvspan.kernels.reference import TorchOps
from support.triton_fixtures import interpreter_only, make_ops, quiet_numpy

pytestmark = quiet_numpy

TINY = Sizes(
    tokens=16,
    prompt=3,
    batch=2,
    context=16,
    hidden=64,
    wide=64,
    heads=2,
    kv_heads=1,
    head=16,
    latent=16,
    experts=2,
    vocabulary=100,
)
SHORT = {"prompt": 17, "answer": 4, "hidden": 64}


def test_it_passes_on_the_triton_kernels(make_ops, capsys):
    """The engine's steps are padded and replayed here, as on a GPU."""
    trial = Trial("qwen3_5_text", "float32", **SHORT)
    passed, cases = check(make_ops, torch.float16, TINY, [trial], 1), list(Cases(TINY, torch.half))
    printed = capsys.readouterr().out
    assert passed, printed
    assert f"{len(cases) + 3} of {len(cases) + 3} checks passed" in printed
    assert printed.count("% of ") == len(cases)
    # `take` is `embed`'s kernel.
    assert Ops.__abstractmethods__ - {case.op for case in cases} == {"pack", "stack", "take"}


def test_it_names_a_wrong_kernel(capsys):
    class Wrong(TorchOps):
        def mix(self, out, x, shares, add=False):
            super().weighted_sum(out, x, 1.01 * shares, add)

        def rms_norm(self, out, *_):
            out.fill_(torch.nan)

    assert not check(Wrong, torch.float16, TINY, [], 1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "FAILED" in line] == [
        "rms_norm",
        "enter_heads",
        "mix",
    ]


@pytest.mark.parametrize(
    ("fault", "passed"),
    [(None, [True] * 3), ("scatter", [True, True, False]), ("verify", [True, False])],
)
def test_it_notices_a_wrong_round_trip(fault, passed):
    class Wrong(TorchOps):
        def scatter(self, staging, rows):
            super().scatter(0 * staging if fault == "scatter" else staging, rows)

        def verify(self, *arguments):
            if fault != "verify":
                super().verify(*arguments)

    verdicts = asyncio.run(try_engine(Trial("gemma3_text", "float16", **SHORT), Wrong))
    assert [verdict.passed for verdict in verdicts][: len(passed)] == passed, verdicts


@interpreter_only
def test_it_needs_a_gpu_but_neither_ray_nor_nixl():
    code = (
        "import runpy, sys; sys.modules.update(ray=None, nixl=None, nixl_cu13=None);"
        "runpy.run_module('kvspan.bench.gpu.check', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith("finds no CUDA device\n"), done.stderr
