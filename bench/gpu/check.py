"""`make gpu-check`: is the CUDA path right on this GPU, and how near to its limits?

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
from .cases import Cases, Sizes
from .engine import Trial, try_engine
from .kernels import Limits, Verdict, try_kernel

_TRIALS = (
    Trial("gemma3_text", "float32"),
    Trial("gemma3_text", "bfloat16"),
    Trial("qwen3_5_text", "float32"),
    Trial("qwen3_5_text", "bfloat16", cache_size="auto"),  # last, since it takes the whole GPU
)


def check(
    make_ops: Callable[[torch.dtype], Ops],
    dtype: torch.dtype,
    sizes: Sizes,
    trials: Iterable[Trial],
    repeats: int,
) -> bool:
    """Print every verdict as it comes, then the timings. Returns whether all passed."""
    ops, verdicts, timings = make_ops(dtype), [], []

    def tell(verdict: Verdict) -> None:
        verdicts.append(verdict.passed)
        word = "ok" if verdict.passed else "FAILED"
        print(f"{verdict.name:<56}{verdict.error:9.1e}{verdict.allowed:9.1e}  {word}", flush=True)

    limits = Limits.measure(ops, sizes, repeats)
    print(f"{'Against the reference':<56}{'error':>9}{'allowed':>9}")
    for case in Cases(sizes, dtype):
        verdict, seconds = try_kernel(ops, case, repeats)
        tell(verdict)
        share, limit = limits.share(case, seconds)
        timings.append(f"{verdict.name:<40}{seconds * 1e6:12,.1f} us{share:7.0%} of {limit}")
    for trial in trials:
        for verdict in asyncio.run(try_engine(trial, make_ops)):
            tell(verdict)

    bandwidth, rate = limits.bytes_per_second / 1e9, limits.flops_per_second / 1e12
    print(f"\ntorch copies at {bandwidth:,.0f} GB/s, and multiplies at {rate:,.1f} TFLOPS.")
    print(*timings, f"\n{sum(verdicts)} of {len(verdicts)} checks passed.", sep="\n")
    return all(verdicts)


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
        sys.exit(not check(TritonOps, torch.bfloat16, Sizes(), _TRIALS, repeats=20))
    except ConfigError as error:
        sys.exit(f"gpu-check: {error}")


if __name__ == "__main__":
    main()
