"""The start-up check of library calls: its planted faults, its stored results, and its workers."""

# ruff: noqa: F401, F811 (imported fixtures)

import contextlib
import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import HashStore

from kvspan.bench.gpu import steps
from kvspan.bench.gpu.cases import CaseSizes
from kvspan.bench.gpu.libraries import _LibraryLayers, check_libraries
from kvspan.core.messages import LibraryCheck
from kvspan.engine.executor import buckets, runner
from kvspan.engine.executor.libraries import agree_on_libraries
from kvspan.engine.executor.rank import Rank
from kvspan.kernels.interface import LaunchCounts
from kvspan.kernels.select import create_gpu_ops
from support import workers, zoo
from support.library_stand_ins import libraries, make_library_ops
from support.triton_fixtures import interpreter_only, make_ops, quiet_numpy

pytestmark = [quiet_numpy, interpreter_only]

TINY = CaseSizes(
    prompt_len=4,
    hidden_size=128,
    num_heads=1,
    num_kv_heads=1,
    head_dim=16,
    latent_dim=16,
    num_experts=2,
)


@pytest.fixture(autouse=True)
def seconds(make_library_ops, monkeypatch):
    """Replace the clock: our kernel takes a second, and a library what this dictionary says."""
    from kvspan.kernels.libraries import check

    by_call = {None: 1.0}
    monkeypatch.setattr(
        check, "measure_seconds", lambda ops, *_: by_call.get(ops._choose(None), 0.5)
    )
    return by_call


def matmul_step(ops):
    weight = ops.pack(torch.randn(16, 32, generator=torch.Generator().manual_seed(0)))
    return lambda: ops.matmul(torch.empty(8, 16), torch.empty(8, 32, dtype=ops.dtype), weight)


def try_matmul(ops):
    (check,) = ops.try_libraries(matmul_step(ops))
    return check


def test_gpu_check_covers_every_call_and_all_pass(make_library_ops, capsys):
    results = check_libraries(make_library_ops(), dataclasses.replace(TINY, prompt_len=5))
    assert all(result.passed for result in results), capsys.readouterr().out
    assert {result.name.split(",")[0] for result in results} == {
        "cublas",
        "scaled_mm",
        "fp8_matmul",
        "cudnn_attention",
        "cudnn_mla",
        "fla",
    }


def spoil_last_row(result):
    result[-1] *= 0.9
    return result


def fail(_):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED\nand a long trace")


@pytest.mark.parametrize(
    ("fault", "outcome", "detail"),
    [
        (spoil_last_row, "disagrees", "differs from our kernel by"),
        (lambda result: result * torch.nan, "disagrees", "differs from our kernel by inf"),
        (fail, "raises", "RuntimeError: CUBLAS_STATUS_NOT_SUPPORTED"),
        (None, "slower", "takes 2,000,000 us, and our kernel 1,000,000"),
    ],
)
def test_a_faulty_call_is_dropped_with_a_warning(
    make_library_ops, libraries, seconds, caplog, fault, outcome, detail
):
    if fault:
        libraries.faults["cublas"] = fault
    else:
        seconds["cublas"] = 2.0
    with caplog.at_level(logging.WARNING):
        (check,) = agree_on_libraries([try_matmul(make_library_ops())], 0, 1, store=None)
    assert (check.call, check.outcome) == ("cublas", outcome) and detail in check.detail
    assert f"dropped cublas for: matmul 16 x 32, float16, to float32, many tokens ({detail}" in (
        caplog.text
    )


@pytest.mark.parametrize(
    ("layers", "stand_in", "fault"),
    [
        ("_attention", "cudnn", lambda lse: lse / 0.693),  # a logarithm to base 2
        ("_recurrences", "fla", lambda states: states.mT),
    ],
)
def test_a_fault_that_only_a_later_call_shows_is_found(
    make_library_ops, libraries, layers, stand_in, fault
):
    """Neither fault changes the output of a whole prompt that takes one call."""
    ops = make_library_ops()
    libraries.faults[stand_in] = fault
    trial, *_ = ops._list_trials(next(getattr(_LibraryLayers(ops, TINY), layers)()))
    ops._list_trials = lambda _: [trial]
    assert [check.outcome for check in ops.try_libraries(None)] == ["disagrees"]


def test_a_gpu_without_fp8_keeps_our_kernel_silently(make_library_ops, monkeypatch, caplog):
    from kvspan.kernels.libraries import check

    monkeypatch.setattr(check, "find_capability", lambda _: (8, 0))
    ops = make_library_ops()
    layers = list(_LibraryLayers(ops, TINY)._products())
    checks = ops.try_libraries(lambda: [layer() for layer in layers])
    agreed = agree_on_libraries(checks, 0, 1, store=None)
    assert {(check.call, check.outcome) for check in agreed} == {
        ("scaled_mm", "unsupported"),
        ("fp8_matmul", "unsupported"),
    }
    assert "dropped" not in caplog.text


def test_results_are_kept_by_version(make_library_ops, libraries, tmp_path, monkeypatch):
    libraries.faults["cublas"] = fail
    dropped = try_matmul(make_library_ops())
    libraries.faults.clear()
    libraries.calls.clear()
    assert try_matmul(make_library_ops()) == dropped and not libraries.calls

    (file,) = tmp_path.glob("kvspan/libraries-v1-*.json")
    file.write_bytes(file.read_bytes()[:-20])
    assert try_matmul(make_library_ops()).outcome == "passed"
    libraries.faults["cublas"] = fail
    assert try_matmul(make_library_ops()) == dropped  # It fails its warm-up, for this start only.
    libraries.faults["cublas"] = spoil_last_row
    assert try_matmul(make_library_ops()).outcome == "passed"
    monkeypatch.setattr(torch, "__version__", "9.9")
    assert try_matmul(make_library_ops()).outcome == "disagrees"

    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # No folder can be made there.
    assert try_matmul(make_library_ops()).outcome == "disagrees"


def test_a_lack_of_memory_is_not_remembered(make_library_ops, libraries):
    def run_out(_):
        raise torch.OutOfMemoryError

    libraries.faults["cublas"] = run_out
    assert try_matmul(make_library_ops()).outcome == "raises"
    libraries.faults.clear()
    assert try_matmul(make_library_ops()).outcome == "passed"


def test_a_call_that_breaks_the_context_costs_only_one_start(
    make_library_ops, libraries, monkeypatch
):
    """`scaled_mm` is the first of two calls, at each of several shapes."""
    from kvspan.kernels.libraries import check

    def synchronise(_):
        if libraries.calls["scaled_mm"]:
            raise RuntimeError("an illegal memory access")

    def start():
        libraries.calls.clear()
        ops = make_library_ops()
        _, _, _, _, *fp8_layers, _ = _LibraryLayers(ops, TINY)._products()
        return ops.try_libraries(lambda: [layer() for layer in fp8_layers])

    monkeypatch.setattr(check, "_synchronise", synchronise)
    with pytest.raises(RuntimeError, match="scaled_mm broke the CUDA context at matmul 128 x 128"):
        start()
    outcomes = sorted((result.call, result.outcome) for result in start())
    assert outcomes == 2 * [("fp8_matmul", "passed")] + 2 * [("scaled_mm", "raises")]


def test_a_trial_that_cannot_be_set_up_keeps_our_kernel(make_library_ops, monkeypatch):
    from kvspan.kernels.libraries.trials import TrialInputs

    with monkeypatch.context() as patch:
        patch.setattr(TrialInputs, "like", lambda *_: fail(None))
        dropped = try_matmul(make_library_ops())
    assert dropped.outcome == "raises" and "its trial could not run" in dropped.detail
    assert try_matmul(make_library_ops()).outcome == "passed"


def test_all_ranks_use_the_fastest_call_that_none_has_dropped():
    def checks(*outcomes):
        calls = [("a", "fast", 1.0), ("a", "slow", 2.0), ("b", "fast", 1.0), ("b", "slow", 2.0)]
        return [
            LibraryCheck(call, shape, outcome, microseconds=microseconds)
            for (shape, call, microseconds), outcome in zip(calls, outcomes, strict=False)
        ]

    by_rank = [
        checks("passed", "passed", "passed", "passed"),
        checks("disagrees", "passed", "passed", "passed"),
        checks("passed", "passed"),  # another pipeline stage, without the second shape
    ]
    store = HashStore()
    with ThreadPoolExecutor(3) as threads:
        agreed = list(threads.map(lambda r: agree_on_libraries(by_rank[r], r, 3, store), range(3)))
    assert agreed == 3 * [checks("disagrees", "used", "used", "passed")]


def test_steps_with_libraries_stay_one_graph():
    folder = zoo.tiny("qwen3_5_text", max_position_embeddings=8192)
    source = dataclasses.replace(steps.open_random_model(str(folder)), dtype="bfloat16")
    workloads = steps.Workloads(batch_sizes=[1], prompt_lens=[2048, 4096])
    report = steps.measure_engine(source, create_gpu_ops(torch.bfloat16, meta=True), workloads)
    _, captured, larger = report.steps
    assert (captured.graphs, captured.passes, larger.graphs) == (1, 1, 0)
    assert {"cublas", "fla"} <= captured.kernel_launches.keys()
    assert {"cublas", "fla", "cudnn_attention"} <= larger.kernel_launches.keys()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_batch_invariant_uses_no_library(batch_invariant):
    config = workers.make_config(
        zoo.tiny("llama"), dtype="bfloat16", max_batch_tokens=128, batch_invariant=batch_invariant
    )
    ops = create_gpu_ops(torch.bfloat16, meta=True)
    with contextlib.closing(Rank(config, ops)) as rank:
        counts = LaunchCounts()
        ops.count_launches(counts)
        rank.runner.run_largest_steps()
    assert bool(rank.libraries) == bool(counts.kernels["cublas"]) == (not batch_invariant)
    assert ops._device.batch_invariant == batch_invariant


@workers.in_loop
async def test_a_worker_answers_with_the_calls_that_passed(
    make_library_ops, libraries, monkeypatch
):
    """One prompt is too large for a graph. The other resumes from a state that fla has saved."""
    from kvspan.kernels.libraries.check import LibraryChecker

    def pass_all_but_cublas_in_float32(_, trial, results):
        outcome = "raises" if "float32" in trial.shape else "passed"
        return [LibraryCheck(call, trial.shape, outcome) for call in trial.calls]

    monkeypatch.setattr(LibraryChecker, "check", pass_all_but_cublas_in_float32)
    monkeypatch.setattr(workers, "select_ops", lambda *_: make_library_ops())
    for module in (buckets, runner):
        monkeypatch.setattr(module, "MAX_CAPTURED_TOKENS", 16)
    folder = zoo.tiny(
        "qwen3_5_text",
        num_hidden_layers=2,
        layer_types=[zoo.LINEAR, zoo.FULL],
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        vocab_size=500,
    )
    first = workers.tokens(35)
    async with workers.node(folder, dtype="float16", checkpoint_interval=16) as node:
        for prompt, num_cached in ((first, 0), (first[:16] + workers.tokens(12), 16)):
            call = await node.ask(prompt, max_tokens=1)
            assert call.trace.cached_tokens == num_cached
            zoo.judge(folder, prompt, call.tokens, call.logprobs, tolerance=0.02)
        used = {check.call for check in node.service.report().libraries if check.outcome == "used"}
    assert used == {"cublas", "cudnn_attention", "fla"}
    assert (
        libraries.calls["fla"] == 3 and libraries.calls["cudnn"] and not libraries.calls["cublas"]
    )
