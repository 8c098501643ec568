"""`make gpu-check`: checks the CUDA back end's results on this GPU, and measures its speed.

It needs neither Ray nor a download, and without NIXL it leaves out one part. Its one optional
argument is the config to benchmark.
"""

from __future__ import annotations

import asyncio
import gc
import importlib.util
import json
import math
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch

from ...core.errors import ConfigError
from ...core.setting_types import GiB
from ...kernels.device import release_cached_memory
from ...kernels.interface import Ops
from ...kernels.select import create_gpu_ops, select_ops
from . import steps
from .cases import CaseSizes, KernelCases
from .engine import EngineCase, check_engine
from .kernels import Roofline, ToleranceCheck, check_kernel
from .libraries import check_libraries
from .ranks import check_two_ranks
from .transfer import check_transfer, configure_roles

_ENGINE_CASES = (
    EngineCase("gemma3_text", "float32"),
    EngineCase("gemma3_text", "bfloat16"),
    EngineCase("qwen3_5_text", "float32"),
    # Both chunks of this prompt are too large to be captured.
    EngineCase("qwen3_5_text", "bfloat16", prompt_len=7201, max_batch_tokens=4096),
    EngineCase("qwen3_5_text", "bfloat16", cache_size="auto"),  # last, since it takes the whole GPU
)
# Between them, these use every collective.
_LAYOUTS = ({"tp": 2, "dcp": 2}, {"pp": 2})
# The shape of Llama 3.1 8B, for the benchmark.
LLAMA_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}


def check(
    make_ops: Callable[[torch.dtype], Ops],
    dtype: torch.dtype,
    sizes: CaseSizes,
    engine_cases: Iterable[EngineCase],
    repeats: int,
    other_checks: Iterable[Callable[[], list[ToleranceCheck]]] = (),
) -> bool:
    """Print every result as it comes, and then the timings. Returns whether all checks passed."""
    ops = make_ops(dtype)
    passed = []
    timings = []

    def report(result: ToleranceCheck) -> None:
        passed.append(result.passed)
        status = "ok" if result.passed else "FAILED"
        print(f"{result.name:<64}{result.error:9.1e}{result.tolerance:9.1e}  {status}", flush=True)

    roofline = Roofline.measure(ops, sizes, repeats)
    print(f"{'Against the reference':<64}{'error':>9}{'allowed':>9}")
    for case in KernelCases(sizes, dtype):
        result, seconds = check_kernel(ops, case, repeats)
        report(result)
        fraction, limit = roofline.utilisation(case, seconds)
        timings.append(f"{result.name:<40}{seconds * 1e6:12,.1f} us{fraction:7.0%} of {limit}")
    engine_checks = [partial(_check_engine, case, make_ops) for case in engine_cases]
    for run_check in [*other_checks, *engine_checks]:
        for result in _run_to_the_end(run_check, ops.device):
            report(result)

    bandwidth = roofline.bytes_per_second / 1e9
    matmul_rate = roofline.flops_per_second / 1e12
    print(f"\ntorch copies at {bandwidth:,.0f} GB/s, and multiplies at {matmul_rate:,.1f} TFLOPS.")
    print(*timings, sep="\n")
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return all(passed)


def _check_engine(case: EngineCase, make_ops: Callable[[torch.dtype], Ops]) -> list[ToleranceCheck]:
    return asyncio.run(check_engine(case, make_ops))


def _check_libraries() -> list[ToleranceCheck]:
    from ...kernels.libraries.ops import LibraryOps

    return check_libraries(LibraryOps(torch.bfloat16), CaseSizes())


def _check_layout(layout: dict[str, int]) -> list[ToleranceCheck]:
    return [check_two_ranks(EngineCase("gemma3_text", "bfloat16"), on_gpu=True, **layout)]


def _check_transfer() -> list[ToleranceCheck]:
    """Send prompts of 8,192 tokens between two of Llama 3.1 8B, or of as many layers as fit."""
    if not importlib.util.find_spec("nixl"):
        print("NIXL is not installed, so no transfer between processes is checked.")
        return []
    free_bytes, _ = torch.cuda.mem_get_info()
    # Each worker takes about 5 GiB, and 0.55 GiB for a layer with its cache and staging.
    num_layers = min(32, max(2, int((free_bytes / GiB / 2 - 5) / 0.55)))
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "Llama-3.1-8B.json")
        config.write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": num_layers}))
        source = steps.open_random_model(str(config))
        configs = configure_roles(source, 8192, cache_size=f"{64 * num_layers}MiB", on_gpu=True)
        return asyncio.run(check_transfer(configs))


def _run_to_the_end(
    run_check: Callable[[], list[ToleranceCheck]], device: torch.device
) -> list[ToleranceCheck]:
    """Run a check and free its memory. One that raises has failed, and the others still run."""
    try:
        results = run_check()
    except Exception as error:
        traceback.print_exc()
        results = [ToleranceCheck(f"raised {error!r}"[:60], error=math.inf, tolerance=0)]
    gc.collect()
    release_cached_memory(device)
    return results


def _benchmark(config: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if config is None:
            config = f"{folder}/Llama-3.1-8B.json"
            Path(config).write_text(json.dumps(LLAMA_8B))
        source = steps.open_random_model(config)
        report = steps.measure_engine(source, select_ops(source.dtype), steps.Workloads())
    print(f"\n{steps.format_report(report)}")


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no CUDA device")
    began = time.perf_counter()
    # Left to itself, transformers fetches kernels from the hub.
    os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import triton

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("Each trial of the engine sends one damaged span on purpose, and warns of it.\n")
    layout_checks = [partial(_check_layout, layout) for layout in _LAYOUTS]
    try:
        passed = check(
            create_gpu_ops,
            torch.bfloat16,
            CaseSizes(),
            _ENGINE_CASES,
            repeats=20,
            other_checks=[_check_libraries, _check_transfer, *layout_checks],
        )
        _benchmark(sys.argv[1] if len(sys.argv) > 1 else None)
    except ConfigError as error:
        sys.exit(f"gpu-check: {error}")
    verdict = "Every check passed" if passed else "Some checks FAILED"
    print(f"\n{verdict}. This took {time.perf_counter() - began:.0f} s.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
