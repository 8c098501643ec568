"""`make gpu-check`: checks the CUDA back end's results on this GPU, and times its kernels.

It needs neither Ray, NIXL nor a download.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable, Iterable

import torch

from ...core.errors import ConfigError
from ...kernels.interface import Ops
from .cases import CaseSizes, KernelCases
from .engine import EngineCase, check_engine
from .kernels import Roofline, ToleranceCheck, check_kernel

_ENGINE_CASES = (
    EngineCase("gemma3_text", "float32"),
    EngineCase("gemma3_text", "bfloat16"),
    EngineCase("qwen3_5_text", "float32"),
    EngineCase("qwen3_5_text", "bfloat16", cache_size="auto"),  # last, since it takes the whole GPU
)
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
) -> bool:
    """Print every result as it comes, and then the timings. Returns whether all checks passed."""
    ops = make_ops(dtype)
    passed = []
    timings = []

    def report(result: ToleranceCheck) -> None:
        passed.append(result.passed)
        status = "ok" if result.passed else "FAILED"
        print(f"{result.name:<56}{result.error:9.1e}{result.tolerance:9.1e}  {status}", flush=True)

    roofline = Roofline.measure(ops, sizes, repeats)
    print(f"{'Against the reference':<56}{'error':>9}{'allowed':>9}")
    for case in KernelCases(sizes, dtype):
        result, seconds = check_kernel(ops, case, repeats)
        report(result)
        fraction, limit = roofline.utilisation(case, seconds)
        timings.append(f"{result.name:<40}{seconds * 1e6:12,.1f} us{fraction:7.0%} of {limit}")
    for case in engine_cases:
        for result in asyncio.run(check_engine(case, make_ops)):
            report(result)

    bandwidth = roofline.bytes_per_second / 1e9
    matmul_rate = roofline.flops_per_second / 1e12
    print(f"\ntorch copies at {bandwidth:,.0f} GB/s, and multiplies at {matmul_rate:,.1f} TFLOPS.")
    print(*timings, sep="\n")
    print(f"\n{sum(passed)} of {len(passed)} checks passed.")
    return all(passed)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check: torch {torch.__version__} finds no CUDA device")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    import triton

    from ...kernels.triton.ops import TritonOps

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("Each trial of the engine sends one damaged span on purpose, and warns of it.\n")
    try:
        passed = check(TritonOps, torch.bfloat16, CaseSizes(), _ENGINE_CASES, repeats=20)
    except ConfigError as error:
        sys.exit(f"gpu-check: {error}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
