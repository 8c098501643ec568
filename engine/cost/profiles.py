"""Device profiles: what a device can do, and how much of that kvspan's kernels reach."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ...core.errors import ConfigError
from ...core.setting_types import MiB
from ...models.loading.checkpoint import read_json

BlockKind = Literal["attention", "latent", "recurrent", "mlp", "experts"]
_Positive = Annotated[float, Meta(gt=0, le=1e20)]
_Seconds = Annotated[float, Meta(ge=0, le=100)]
_Count = Annotated[int, Meta(ge=0, le=1 << 50)]


class KernelProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The efficiency of one back end's kernels.

    A `_bandwidth` is a share of the device's copy rate, and an `_arithmetic` of its matmul rate.
    The defaults are for today's CUDA back end. They come from timings, on an H100, of its kernels
    and of the library calls that it makes. docs/cost-model.md says how they are used.
    """

    weight_bandwidth: _Positive = 0.92
    matmul_arithmetic: _Positive = 0.95
    expert_arithmetic: _Positive = 0.37  # the most that a grouped matmul reaches, in any format
    # fp8 weights on fp8 tensor cores, the quantisation of the activations included.
    fp8_bandwidth: _Positive = 0.75
    fp8_arithmetic: _Positive = 1.3
    # Any other quantised weights are widened in registers. However few its outputs, such a matmul
    # takes a time for each of its inputs.
    widened_bandwidth: _Positive = 0.63
    widened_arithmetic: _Positive = 0.24
    widened_input_seconds: _Seconds = 14e-9
    cache_bandwidth: _Positive = 0.83
    prompt_attention_arithmetic: _Positive = 0.6
    decode_attention_arithmetic: _Positive = 0.2
    recurrent_arithmetic: _Positive = 0.05

    # The kernels that each kind of block launches, with its norm.
    launches: dict[BlockKind, _Count] = msgspec.field(
        default_factory=lambda: {
            "attention": 6,
            "latent": 11,
            "recurrent": 6,
            "mlp": 4,
            "experts": 7,
        }
    )
    launch_seconds: _Seconds = 2.1e-6  # of the device, for each launch
    # A step with more tokens than this is not a graph, so Python launches its kernels one by one.
    max_graph_tokens: _Count = 2048
    python_launch_seconds: _Seconds = 100e-6
    # The scheduler's and the runner's Python. On a GPU it overlaps the step before.
    host_step_seconds: _Seconds = 500e-6
    host_request_seconds: _Seconds = 10e-6


class DeviceProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One kind of device, its node and its network."""

    version: Literal[1] = 1
    name: str
    source: Literal["measured", "datasheet"]
    basis: str  # a sentence that says where the figures come from
    memory_bytes: _Count
    shares_host_memory: bool = False
    bytes_per_second: _Positive  # what a copy reads and writes
    flops_per_second: _Positive  # of a large matmul
    has_fp8: bool = False  # whether it has fp8 tensor cores
    kernels: KernelProfile = KernelProfile()

    # Collectives. Bandwidths are for one device, in one direction.
    devices_per_node: Annotated[int, Meta(ge=1)] = 8
    interconnect_bytes_per_second: _Positive = 300e9  # within a node
    interconnect_seconds: _Seconds = 12e-6
    network_bytes_per_second: _Positive = 40e9
    network_seconds: _Seconds = 40e-6

    # The rest of a deployment.
    transfer_seconds: _Seconds = 10e-3  # a KV transfer's messages and checks, beside its bytes
    router_request_seconds: _Seconds = 3e-3  # added to the time to the first token
    router_token_seconds: _Seconds = 80e-6

    # A CPU's profile is for a step that has all its cores. Workers and the router share them.
    cores: _Count = 0  # 0 for a GPU
    # A step's bandwidth and its arithmetic grow with its threads, to these powers.
    bandwidth_scaling: Annotated[float, Meta(ge=0, le=2)] = 0.5
    arithmetic_scaling: Annotated[float, Meta(ge=0, le=2)] = 1.0
    router_step_seconds: _Seconds = 0.0  # what one step's messages take from those cores

    @property
    def is_gpu(self) -> bool:
        return not self.cores

    def list_caveats(self) -> list[str]:
        """Return the sentences that go with any figure which is computed from this profile."""
        label = "measured" if self.source == "measured" else "from a datasheet"
        return [
            f"Times are modelled, on a profile of the {self.name} that is {label}. {self.basis}"
        ]

    def shared_by(self, num_busy: int) -> DeviceProfile:
        """Return what one rank gets of a CPU while `num_busy` ranks compute on it."""
        num_threads = max(1, self.cores // num_busy)  # as in core/cores.py
        share = num_threads / self.cores
        crowding = max(1, num_busy / self.cores)
        return msgspec.structs.replace(
            self,
            bytes_per_second=self.bytes_per_second * share**self.bandwidth_scaling / crowding,
            flops_per_second=self.flops_per_second * share**self.arithmetic_scaling / crowding,
        )


# The shares of its datasheet that an H100 reached: 3.0 of 3.35 TB/s, and 800 of 989 TFLOPS.
_BANDWIDTH_REACHED = 0.9
_ARITHMETIC_REACHED = 0.81
_LINK_REACHED = 0.8  # An assumption, since no link has been timed.


def _from_datasheet(
    name: str,
    memory_mib: int,
    terabytes: float,
    teraflops: float,
    nvlink_gigabytes: float,
    network_gigabits: float,
    has_fp8: bool = True,
) -> DeviceProfile:
    """Build a profile from rates a second. `teraflops` is for dense bfloat16."""
    return DeviceProfile(
        name=name,
        source="datasheet",
        basis="The rates are the datasheet's, times the shares that an H100 reached.",
        memory_bytes=memory_mib * MiB,
        bytes_per_second=_BANDWIDTH_REACHED * terabytes * 1e12,
        flops_per_second=_ARITHMETIC_REACHED * teraflops * 1e12,
        has_fp8=has_fp8,
        interconnect_bytes_per_second=_LINK_REACHED * nvlink_gigabytes * 1e9,
        network_bytes_per_second=_LINK_REACHED * network_gigabits * 1e9 / 8,
    )


# Each has the node of its DGX system. NVLink's rate is half the datasheet's, which adds directions.
GPU_PROFILES = {
    "a100": _from_datasheet("A100 80GB SXM", 81_920, 2.039, 312, 300, 200, has_fp8=False),
    "h100": msgspec.structs.replace(
        _from_datasheet("H100 80GB SXM", 81_559, 3.35, 989, 450, 400),
        source="measured",
        basis="Its rates and single kernels were timed on one card. Links are from the datasheet.",
        bytes_per_second=3.0e12,
        flops_per_second=800e12,
    ),
    "h200": _from_datasheet("H200 SXM", 143_771, 4.8, 989, 450, 400),
    "b200": _from_datasheet("B200", 183_359, 7.7, 2250, 900, 400),
    # Its datasheet gives only 1,000 TFLOPS for sparse fp4. Dense bfloat16 is taken as an eighth.
    "spark": msgspec.structs.replace(
        _from_datasheet("DGX Spark", 122_070, 0.273, 125, 25, 200),
        shares_host_memory=True,
        devices_per_node=1,
    ),
}
_ALIASES = {"dgxspark": "spark", "gb10": "spark"}


def find_gpu(name: str) -> DeviceProfile | None:
    """Return the built-in profile that a name such as `h100` or `NVIDIA H100 80GB HBM3` means."""
    words = name.lower().replace("-", " ").replace("_", " ").split()
    if {"pcie", "nvl", "40gb"} & set(words):  # These variants have other rates, or less memory.
        return None
    for word in words:
        profile = GPU_PROFILES.get(_ALIASES.get(word, word))
        if profile:
            return profile
    return None


def choose_profile(gpu: str | None, file: Path | None) -> DeviceProfile | None:
    """Return the profile that `--gpu` or `--profile` names, if either is given."""
    if gpu is not None and file:
        raise ConfigError("give --gpu or --profile, not both")
    if file:
        return read_profile(file.expanduser())
    if gpu is None:
        return None
    profile = find_gpu(gpu)
    if profile is None:
        raise ConfigError(
            f"--gpu: expected one of {', '.join(GPU_PROFILES)}, got {gpu!r}. For another device, "
            "give --profile the output of `kvspan bench engine --json`"
        )
    return profile


def read_profile(file: Path) -> DeviceProfile:
    """Read the output of `kvspan bench engine --json`, or a file with only its `profile`."""
    values = read_json(file)
    if "steps" in values and "profile" not in values:
        raise ConfigError(f"{file}: it has no profile; run `kvspan bench engine` without --count")
    try:
        return msgspec.convert(values.get("profile", values), DeviceProfile)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file}: it is not a device profile: {error}") from None
