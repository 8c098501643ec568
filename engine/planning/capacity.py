"""The latencies of a deployment at a request rate, from the cost model and queueing formulas.

Each latency is the one that 90% of the requests stay within. `kvspan replay` simulates the same
deployment request by request, and tests/engine/test_planning.py compares the two.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

from ...cache.span_size import describe_group, span_bytes
from ..cost.step import ChunkLoad, StepLoad
from ..cost.worker import WorkerEstimate
from ..sizing import requests_that_fit
from .traffic import GOOD_SHARE, Traffic

_DEVIATIONS = statistics.NormalDist().inv_cdf(GOOD_SHARE)
_MAX_UTILISATION = 0.9  # Of a worker's time for prompts, and of a link.
# A request waits for half the running step, for the queued one, and then for its own.
_STEPS_TO_FIRST_TOKEN = 2.5
_NUM_HALVINGS = 20


class Latencies(NamedTuple):
    """A deployment's latencies in seconds."""

    first_token: float
    per_token: float


class WorkerCapacity:
    """What one kind of worker can do for some traffic."""

    def __init__(self, estimate: WorkerEstimate, traffic: Traffic) -> None:
        self.estimate = estimate
        self._traffic = traffic
        limits = estimate.limits
        length = round(traffic.context)
        room = requests_that_fit(
            estimate.groups, estimate.cache_size, length, limits.max_batch_tokens
        )
        self.max_running = min(room, limits.max_running)
        self._batch_sizes = [1.0]
        while self._batch_sizes[-1] < max(2, self.max_running):
            self._batch_sizes.append(math.ceil(1.4 * self._batch_sizes[-1]))
        self._step_seconds = [self._time_token(size) for size in self._batch_sizes]

        costs = [self._time_prompt_in_full_steps(prompt) for prompt in traffic.prompts]
        self.prompt_seconds = statistics.fmean(costs)  # What a prompt takes of a busy worker.
        self.prompt_variance = statistics.pvariance(costs) / self.prompt_seconds**2  # Relative.
        prompt = traffic.long_prompt
        start = traffic.cached_tokens(prompt)
        self.lone_prompt_seconds = estimate.cost.prompt_seconds(
            prompt, limits.max_batch_tokens, start
        )
        # What a step costs beside its tokens. More prompts share it as the worker gets busier.
        self.step_overhead = max(estimate.cost.stage_seconds(StepLoad.prompt(1)))
        self.longest_step = estimate.cost.seconds(
            StepLoad.prompt(min(prompt - start, limits.max_batch_tokens), start)
        )
        reports = [describe_group(group) for group in estimate.groups]
        self.span_bytes = statistics.fmean(
            float(span_bytes(reports, traffic.cached_tokens(prompt), prompt - 1))
            for prompt in traffic.prompts
        )

    def token_seconds(self, batch_size: float) -> float:
        """Return the time between two tokens, while `batch_size` requests decode."""
        sizes = self._batch_sizes
        times = self._step_seconds
        index = min(max(bisect.bisect(sizes, batch_size), 1), len(sizes) - 1)
        slope = (times[index] - times[index - 1]) / (sizes[index] - sizes[index - 1])
        return times[index - 1] + slope * (max(batch_size, 1) - sizes[index - 1])

    def find_batch_size(self, tokens_per_second: float) -> float:
        """Return the batch that a request meets, itself included, at a rate of output tokens.

        By Little's law, the others number the rate times the time between tokens. The result is
        infinite if no batch that the worker has room for keeps up.
        """
        shortfalls = (
            (size, 1 + tokens_per_second * seconds - size)
            for size, seconds in zip(self._batch_sizes, self._step_seconds, strict=True)
        )
        for (smaller, lacking), (larger, spare) in itertools.pairwise(shortfalls):
            if spare < 0:
                return smaller + (larger - smaller) * lacking / (lacking - spare)
        return math.inf

    def _time_token(self, batch_size: float) -> float:
        """Time a decode step. Under PP the requests go in one micro-batch for each stage."""
        num_batches = min(batch_size, self.estimate.parallel.pp)
        load = StepLoad.decode(batch_size / num_batches, self._traffic.context)
        times = self.estimate.cost.stage_seconds(load)
        return max(sum(times), num_batches * max(times))

    def _time_prompt_in_full_steps(self, prompt: int) -> float:
        limits = self.estimate.limits
        start = self._traffic.cached_tokens(prompt)
        num_tokens = prompt - start
        chunk_tokens = min(num_tokens, limits.max_batch_tokens)
        copies = min(limits.max_batch_tokens / chunk_tokens, limits.max_running)
        # Attention's cost grows evenly along a prompt, so its middle chunk is an average one.
        chunk = ChunkLoad(start + (num_tokens - chunk_tokens) / 2, chunk_tokens, copies)
        step_seconds = max(self.estimate.cost.stage_seconds(StepLoad(chunks=[chunk])))
        return step_seconds / copies * num_tokens / chunk_tokens


class CandidateDeployment(NamedTuple):
    """A deployment. Without prefill workers, the decode workers compute the prompts too."""

    traffic: Traffic
    link: float  # Each rank's bytes a second.
    decode: WorkerCapacity
    num_decode: int
    prefill: WorkerCapacity | None = None
    num_prefill: int = 0

    @property
    def num_gpus(self) -> int:
        num_gpus = self.num_decode * self.decode.estimate.parallel.world_size
        if self.prefill:
            num_gpus += self.num_prefill * self.prefill.estimate.parallel.world_size
        return num_gpus

    def latencies(self, rate: float) -> Latencies:
        """Return the latencies at some requests a second. They are infinite past its capacity."""
        first_token = self.first_token_seconds(rate)
        return Latencies(first_token, self.per_token_seconds(rate, waiting_seconds=first_token))

    def meets_objectives(self, rate: float) -> bool:
        first_token, per_token = self.latencies(rate)
        traffic = self.traffic
        return is_within(first_token, traffic.first_token) and is_within(
            per_token, traffic.per_token
        )

    def first_token_seconds(self, rate: float) -> float:
        decode = self.decode
        device = decode.estimate.cost.device
        worker_rate = rate / self.num_decode
        share = 0.0 if self.prefill else worker_rate * decode.prompt_seconds
        if share >= _MAX_UTILISATION:
            return math.inf
        batch_size = decode.find_batch_size(worker_rate * self.traffic.output_tokens / (1 - share))
        if batch_size == math.inf:
            return math.inf
        step_seconds = decode.token_seconds(batch_size)
        is_busy = min(1.0, batch_size - 1)
        seconds = device.router_request_seconds
        seconds += step_seconds * (1 + is_busy * (_STEPS_TO_FIRST_TOKEN - 1))
        if not self.prefill:
            # The prompt's first step is the request's own, and shares its reading of the weights.
            seconds += _time_prompts(decode, self.num_decode, rate) - decode.step_overhead
            return seconds

        prefill = self.prefill
        receivers = self.num_decode * decode.estimate.parallel.world_size
        senders = self.num_prefill * prefill.estimate.parallel.world_size
        if rate * decode.span_bytes >= _MAX_UTILISATION * self.link * min(senders, receivers):
            return math.inf
        num_links = min(prefill.estimate.parallel.world_size, decode.estimate.parallel.world_size)
        sending = decode.span_bytes / (num_links * self.link)
        # A span leaves while its prompt is computed, so only what takes longer than that is added.
        tail = device.transfer_seconds + max(0.0, sending - prefill.lone_prompt_seconds)
        return seconds + tail + _time_prompts(prefill, self.num_prefill, rate)

    def per_token_seconds(self, rate: float, waiting_seconds: float = 0.0) -> float:
        """`waiting_seconds` is the time for which a request holds pages before it decodes."""
        decode = self.decode
        output_tokens = self.traffic.output_tokens
        worker_rate = rate / self.num_decode
        prompt_seconds = 0.0 if self.prefill else decode.prompt_seconds
        # The arrivals during an answer vary as a Poisson count does, so take a busy stretch.
        answer_seconds = output_tokens * self._mean_per_token(worker_rate, prompt_seconds)
        if answer_seconds == math.inf or waiting_seconds == math.inf:
            return math.inf
        num_arrivals = rate * answer_seconds  # The router evens them out among the workers.
        busy_rate = worker_rate * (1 + _DEVIATIONS / math.sqrt(max(1.0, num_arrivals)))
        per_token = self._mean_per_token(busy_rate, prompt_seconds)
        if busy_rate * (output_tokens * per_token + waiting_seconds) > decode.max_running:
            return math.inf
        return per_token

    def _mean_per_token(self, worker_rate: float, prompt_seconds: float) -> float:
        """Return the time between tokens, if each request also takes `prompt_seconds` of steps."""
        left = 1 - worker_rate * prompt_seconds  # The share of the time that decode steps get.
        if left <= 0:
            return math.inf
        batch_size = self.decode.find_batch_size(worker_rate * self.traffic.output_tokens / left)
        return math.inf if batch_size == math.inf else self.decode.token_seconds(batch_size) / left


def is_within(seconds: float, objective: float | None) -> bool:
    return seconds < math.inf and (objective is None or seconds <= objective)


def find_max_rate(is_good: Callable[[float], bool]) -> float:
    """Return the highest rate that passes a test which lower rates pass too, or 0."""
    low = 1e-4
    if not is_good(low):
        return 0.0
    while is_good(8 * low):
        low *= 8
    high = 8 * low
    for _ in range(_NUM_HALVINGS):
        middle = (low + high) / 2
        if is_good(middle):
            low = middle
        else:
            high = middle
    return low


def _time_prompts(worker: WorkerCapacity, num_workers: int, rate: float) -> float:
    """Return the time that a long prompt waits and is computed, in an M/G/c queue."""
    utilisation = rate * worker.prompt_seconds / num_workers
    if utilisation >= _MAX_UTILISATION:
        return math.inf
    # The chance of having to wait is Sakasegawa's approximation. The wait is then exponential.
    chance = utilisation ** (math.sqrt(2 * (num_workers + 1)) - 1)
    mean_wait = worker.prompt_seconds * (1 + worker.prompt_variance) / 2
    mean_wait /= num_workers * (1 - utilisation)
    wait = mean_wait * math.log(max(1.0, chance / (1 - GOOD_SHARE)))
    # Steps grow until their overhead fits in the time that the prompts leave.
    batching = _STEPS_TO_FIRST_TOKEN * worker.step_overhead * utilisation / (1 - utilisation)
    return worker.lone_prompt_seconds + wait + batching
