"""The time of one step, from its bytes, arithmetic, launches and collectives.

A kernel that needs `a` seconds of memory traffic and `b` of arithmetic takes `hypot(a, b)`: the
longer one where they differ much, and 41% more where they are equal, since they overlap in part.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.dtypes import ITEM_SIZE
from ...core.parallel import ParallelConfig
from .profiles import DeviceProfile
from .work import MatrixClass, ModelWork, RankWork, StageWork

_OTHER_LAUNCHES = 12  # The embedding, the last norm, the LM head and sampling.
_DCP_COLLECTIVES = 2  # In each attention layer: queries are gathered, and results exchanged.


class ChunkLoad(NamedTuple):
    """Several tokens of one request that a step computes, for each of `copies` such requests."""

    start: float
    num_tokens: float
    copies: float = 1


class StepLoad(NamedTuple):
    """The requests of one step. Counts may be fractions, to describe an average step."""

    contexts: Sequence[float] = ()  # The context lengths of the requests that compute one token.
    copies: float = 1  # How many requests each of `contexts` stands for.
    chunks: Sequence[ChunkLoad] = ()

    @classmethod
    def decode(cls, batch_size: float, context: float) -> StepLoad:
        return cls([context], batch_size)

    @classmethod
    def prompt(cls, num_tokens: float, start: float = 0) -> StepLoad:
        return cls(chunks=[ChunkLoad(start, num_tokens)])


class StepCost:
    """The cost of any step, for one model in one layout on one kind of device."""

    def __init__(
        self,
        model: ModelWork,
        parallel: ParallelConfig,
        device: DeviceProfile,
        kv_dtype: str = "auto",
    ) -> None:
        self.parallel = parallel
        self.device = device
        self.stages = model.stages(parallel, kv_dtype)
        self._hidden_bytes = model.spec.hidden_size * ITEM_SIZE[model.dtype]
        self._logits_bytes = 4 * model.spec.vocab_size
        launches = device.kernels.launches
        self._num_launches = [
            _OTHER_LAUNCHES + sum(launches.get(kind, 0) * n for kind, n in blocks.items())
            for blocks in (stage.layers.blocks for stage in self.stages)
        ]

    def shared_by(self, num_busy: int) -> StepCost:
        """Return the cost on a CPU whose cores `num_busy` ranks divide."""
        shared = copy.copy(self)
        shared.device = self.device.shared_by(num_busy)
        return shared

    def seconds(self, load: StepLoad) -> float:
        """Return the time that a step takes through all the stages."""
        return sum(self.stage_seconds(load))

    def prompt_seconds(self, num_tokens: int, max_batch_tokens: int, num_cached: int = 0) -> float:
        """Return the time that an idle worker takes for a prompt. Its chunks fill the pipeline."""
        stage_ends = [0.0] * len(self.stages)
        for start in range(num_cached, num_tokens, max_batch_tokens):
            load = StepLoad.prompt(min(max_batch_tokens, num_tokens - start), start)
            end = 0.0
            for stage, seconds in enumerate(self.stage_seconds(load)):
                end = max(end, stage_ends[stage]) + seconds
                stage_ends[stage] = end
        return stage_ends[-1]

    def stage_seconds(self, load: StepLoad) -> list[float]:
        """Return the time for which a step occupies each pipeline stage."""
        kernels = self.device.kernels
        num_decoding = len(load.contexts) * load.copies
        num_requests = num_decoding + sum(chunk.copies for chunk in load.chunks)
        num_tokens = num_decoding + sum(chunk.copies * chunk.num_tokens for chunk in load.chunks)
        host_seconds = kernels.host_step_seconds + kernels.host_request_seconds * num_requests
        is_graph = not load.chunks or num_tokens <= kernels.max_graph_tokens

        times = []
        for stage, num_launches in zip(self.stages, self._num_launches, strict=True):
            seconds = (
                self._matmul_seconds(stage.layers, num_tokens)
                + self._matmul_seconds(stage.head, num_requests)
                + self._attention_seconds(stage.layers, load)
                + self._recurrent_seconds(stage.layers, num_requests, num_tokens - num_decoding)
                + self._collective_seconds(stage, num_tokens, num_requests)
                + num_launches * kernels.launch_seconds
            )
            if not self.device.is_gpu:
                times.append(seconds + host_seconds)
            elif is_graph:
                times.append(max(seconds, host_seconds))
            else:
                launching = num_launches * kernels.python_launch_seconds
                times.append(max(seconds, host_seconds + launching))
        return times

    def _matmul_seconds(self, work: RankWork, num_tokens: float) -> float:
        """Return the time of the matmuls, and of the small kernels between them."""
        device = self.device
        seconds = num_tokens * work.activation_bytes / device.bytes_per_second
        for matrix_class, totals in work.matrices.items():
            bandwidth, arithmetic, input_seconds = self._matmul_rates(matrix_class)
            share = matrix_class.share
            # Tokens are taken to choose their experts evenly, and independently of each other.
            touched = 1 - (1 - share) ** max(num_tokens, 1)
            seconds += math.hypot(
                touched * totals.num_bytes / (bandwidth * device.bytes_per_second),
                2 * num_tokens * share * totals.num_values / (arithmetic * device.flops_per_second),
                totals.num_inputs * input_seconds,
            )
        return seconds

    def _matmul_rates(self, matrix_class: MatrixClass) -> tuple[float, float, float]:
        """Return a class's shares of bandwidth and of arithmetic, and its seconds per input."""
        kernels = self.device.kernels
        input_seconds = 0.0
        if matrix_class.format == "plain":
            bandwidth = kernels.weight_bandwidth
            arithmetic = kernels.matmul_arithmetic
        elif matrix_class.format == "fp8" and self.device.has_fp8:
            bandwidth = kernels.fp8_bandwidth
            arithmetic = kernels.fp8_arithmetic
        else:
            bandwidth = kernels.widened_bandwidth
            arithmetic = kernels.widened_arithmetic
            input_seconds = kernels.widened_input_seconds
        if matrix_class.share < 1:
            arithmetic = min(arithmetic, kernels.expert_arithmetic)
        return bandwidth, arithmetic, input_seconds

    def _attention_seconds(self, work: RankWork, load: StepLoad) -> float:
        device = self.device
        kernels = device.kernels
        bytes_per_second = kernels.cache_bandwidth * device.bytes_per_second
        decode_rate = kernels.decode_attention_arithmetic * device.flops_per_second
        prompt_rate = kernels.prompt_attention_arithmetic * device.flops_per_second
        longest = max(load.contexts, default=0)
        seconds = 0.0
        for max_keys, totals in work.attention.items():
            if longest <= max_keys:
                num_keys = sum(load.contexts)
            else:
                num_keys = sum(min(context, max_keys) for context in load.contexts)
            key_seconds = totals.bytes_per_key / bytes_per_second
            pair_seconds = totals.decode_flops_per_pair / decode_rate
            seconds += load.copies * num_keys * math.hypot(key_seconds, pair_seconds)
            for start, num_tokens, copies in load.chunks:
                stop = start + num_tokens
                num_pairs = _count_pairs(stop, max_keys) - _count_pairs(start, max_keys)
                seconds += copies * math.hypot(
                    min(stop, max_keys + num_tokens) * key_seconds,
                    num_pairs * totals.prompt_flops_per_pair / prompt_rate,
                )
        return seconds

    def _recurrent_seconds(
        self, work: RankWork, num_requests: float, num_prompt_tokens: float
    ) -> float:
        device = self.device
        kernels = device.kernels
        num_bytes = 2 * num_requests * work.state_bytes  # Each state is read and written.
        flops = num_prompt_tokens * work.recurrent_flops
        memory_seconds = num_bytes / (kernels.cache_bandwidth * device.bytes_per_second)
        return memory_seconds + flops / (kernels.recurrent_arithmetic * device.flops_per_second)

    def _collective_seconds(
        self, stage: StageWork, num_tokens: float, num_requests: float
    ) -> float:
        parallel = self.parallel
        blocks = stage.layers.blocks
        hidden_bytes = num_tokens * self._hidden_bytes
        seconds = 0.0
        if parallel.tp > 1:
            # In an all-gather a rank receives all but its own share. An all-reduce is twice that.
            others = 1 - 1 / parallel.tp
            seconds += blocks.total() * self._link_seconds(parallel.tp, 2 * others * hidden_bytes)
            if stage.head.matrices:
                logits_bytes = others * num_requests * self._logits_bytes
                seconds += self._link_seconds(parallel.tp, logits_bytes)
        if parallel.dcp > 1:
            num_collectives = _DCP_COLLECTIVES * (blocks["attention"] + blocks["latent"])
            query_bytes = hidden_bytes * (parallel.dcp - 1) / parallel.tp
            seconds += num_collectives * self._link_seconds(parallel.dcp, query_bytes)
        if parallel.pp > 1:
            seconds += self._link_seconds(parallel.world_size, hidden_bytes)
        return seconds

    def _link_seconds(self, num_ranks: int, num_bytes: float) -> float:
        """Return the time in which each rank of a group receives `num_bytes`."""
        device = self.device
        if num_ranks <= device.devices_per_node:
            return device.interconnect_seconds + num_bytes / device.interconnect_bytes_per_second
        return device.network_seconds + num_bytes / device.network_bytes_per_second


def _count_pairs(num_tokens: float, max_keys: int) -> float:
    """Count the keys that a prompt's first `num_tokens` queries read in all."""
    growing = min(num_tokens, max_keys)
    return growing * growing / 2 + (num_tokens - growing) * max_keys
