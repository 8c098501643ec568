"""`make gpu-check` itself, at sizes that the interpreter can manage."""

# ruff: noqa: F401, F811 (imported fixtures)

import asyncio
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kvspan.bench.gpu.cases import CaseSizes, KernelCases
from kvspan.bench.gpu.check import check
from kvspan.bench.gpu.engine import EngineCase, check_engine
from kvspan.bench.gpu.kernels import ToleranceCheck
from kvspan.bench.gpu.ranks import check_two_ranks
from kvspan.bench.gpu.steps import open_random_model
from kvspan.bench.gpu.transfer import check_transfer, configure_roles
from kvspan.kernels.interface import Ops
from kvspan.kernels.reference import TorchOps
from support import zoo
from support.triton_fixtures import interpreter_only, make_ops, quiet_numpy

pytestmark = quiet_numpy

TINY = CaseSizes(
    num_tokens=16,
    prompt_len=3,
    batch_size=2,
    context_len=16,
    hidden_size=64,
    matmul_outputs=64,
    num_heads=2,
    num_kv_heads=1,
    head_dim=16,
    latent_dim=16,
    num_experts=2,
    vocab_size=100,
)
SHORT = {"prompt_len": 17, "max_tokens": 4, "hidden_size": 64}


def test_it_passes_on_the_triton_kernels(make_ops, capsys):
    """The engine's steps are padded and replayed here, as on a GPU."""
    engine_case = EngineCase("qwen3_5_text", "float32", **SHORT)
    passed = check(make_ops, torch.float16, TINY, [engine_case], repeats=1)
    cases = list(KernelCases(TINY, torch.half))
    printed = capsys.readouterr().out
    assert passed, printed
    assert f"{len(cases) + 3} of {len(cases) + 3} checks passed" in printed
    assert printed.count("% of ") == len(cases)
    # `index_select` has the same kernel as `embed`.
    assert Ops.__abstractmethods__ - {case.op for case in cases} == {
        "pack",
        "stack",
        "index_select",
    }


def test_it_names_a_wrong_kernel(capsys):
    class Wrong(TorchOps):
        def weighted_sum(self, out, x, weights, add=False):
            super().weighted_sum(out, x, 1.01 * weights, add)

        def rms_norm(self, out, *_):
            out.fill_(torch.nan)

    assert not check(Wrong, torch.float16, TINY, [], repeats=1)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "FAILED" in line] == [
        "rms_norm",
        "gated_rms_norm",
        "qk_norm_rope_store",
        "weighted_sum",
        "add_rms_norm",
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

    results = asyncio.run(check_engine(EngineCase("gemma3_text", "float16", **SHORT), Wrong))
    assert [result.passed for result in results][: len(passed)] == passed, results


def test_two_ranks_in_processes_of_their_own():
    case = EngineCase("gemma3_text", "bfloat16", **SHORT)
    result = check_two_ranks(case, torch.cuda.is_available(), tp=2, dcp=2)
    assert result.passed, result


def test_a_transfer_between_processes(capsys):
    source = open_random_model(str(zoo.tiny("llama")))
    configs = configure_roles(source, 2100, cache_size="8MiB", on_gpu=torch.cuda.is_available())
    # Each layer is a chunk of its own.
    configs = {role: replace(config, staging_size=3 << 20) for role, config in configs.items()}
    results = asyncio.run(check_transfer(configs))
    assert [result.passed for result in results] == [True] * 4, results
    assert capsys.readouterr().out.count("and the tail") == 3


def test_a_check_that_raises_fails_and_the_next_still_runs(capsys):
    others = [lambda: 1 / 0, lambda: [ToleranceCheck("the next", error=0, tolerance=0)]]
    assert not check(TorchOps, torch.float16, TINY, [], repeats=1, other_checks=others)
    printed = capsys.readouterr().out
    assert "raised ZeroDivisionError" in printed and "the next" in printed


@interpreter_only
def test_it_needs_a_gpu_but_neither_ray_nor_nixl():
    code = (
        "import runpy, sys; sys.modules.update(ray=None, nixl=None, nixl_cu13=None);"
        "runpy.run_module('kvspan.bench.gpu.check', run_name='__main__')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 1 and process.stderr.endswith("finds no CUDA device\n"), (
        process.stderr
    )
