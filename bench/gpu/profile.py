"""Turns the timings of one device into a profile for `kvspan plan` and `kvspan replay`."""

from __future__ import annotations

from collections.abc import Sequence

import psutil
import torch
from msgspec.structs import replace

from ...engine.cost.fit import TimedStep, fit_profile
from ...engine.cost.profiles import DeviceProfile, KernelProfile, find_gpu
from ...kernels.interface import Ops

_PCIE_BYTES_PER_SECOND = 20e9
_CPU_COLLECTIVE_SECONDS = 1.5e-3  # of gloo's all-reduce between two ranks
# Where the fit starts on a CPU. The C back end runs a step in one call, and has one matmul.
_CPU_KERNELS = KernelProfile(
    expert_arithmetic=0.9,
    widened_arithmetic=0.8,
    widened_input_seconds=0,
    prompt_attention_arithmetic=0.6,
    decode_attention_arithmetic=0.3,
    recurrent_arithmetic=0.3,
    launch_seconds=0,
    host_step_seconds=1e-3,
    host_request_seconds=50e-6,
)


def build_profile(
    ops: Ops, bytes_per_second: float, flops_per_second: float, steps: Sequence[TimedStep]
) -> DeviceProfile:
    """Fit a profile of the device to its steps. One device cannot show its links' speed."""
    measured = DeviceProfile(
        name="CPU",
        source="measured",
        basis=f"It was fitted to {len(steps)} timings of one model. Its links were not timed.",
        memory_bytes=psutil.virtual_memory().total,
        bytes_per_second=bytes_per_second,
        flops_per_second=flops_per_second,
    )
    if ops.device.type == "cuda":
        return fit_profile(_describe_gpu(measured, ops.device), steps)
    cpu = replace(
        measured,
        cores=ops.num_threads,
        kernels=_CPU_KERNELS,
        interconnect_bytes_per_second=bytes_per_second / 4,
        interconnect_seconds=_CPU_COLLECTIVE_SECONDS,
        network_bytes_per_second=bytes_per_second / 4,  # A KV transfer copies and checks its bytes.
    )
    return fit_profile(cpu, steps)


def _describe_gpu(measured: DeviceProfile, device: torch.device) -> DeviceProfile:
    """Add a GPU's properties. Its links are those of its built-in profile, or else PCIe."""
    properties = torch.cuda.get_device_properties(device)
    known = find_gpu(properties.name)
    links = known or replace(measured, interconnect_bytes_per_second=_PCIE_BYTES_PER_SECOND)
    return replace(
        links,
        name=properties.name,
        source=measured.source,
        basis=measured.basis,
        memory_bytes=properties.total_memory,
        shares_host_memory=bool(properties.is_integrated),
        bytes_per_second=measured.bytes_per_second,
        flops_per_second=measured.flops_per_second,
        has_fp8=(properties.major, properties.minor) >= (8, 9),
    )
