"""From samples of the load to each role's number of workers. docs/scaling.md gives the rules.

These are pure functions, without Ray, so that `kvspan replay` runs the same policy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...core.messages import Role
from ...core.settings import AutoscaleSettings
from ...router.placement.meter import LoadSample, WorkerLoad

SAMPLES_PER_WINDOW = 10
# A role grows on the evidence of one window, and shrinks only on that of all these.
_NUM_WINDOWS = 4
HISTORY_SAMPLES = _NUM_WINDOWS * SAMPLES_PER_WINDOW

# The share of its limits that a worker should use. The rest absorbs growth while another loads.
_TARGET_UTILIZATION = 0.8
# A role gives up workers only if it would keep this multiple of its need, so noise cannot flap it.
_SHRINK_MARGIN = 1.1
# With c workers of which a are busy, about exp(-(c - a) t / s) of prompts that take s wait over t.
_WAIT_EXPONENT = 4.0


@dataclass(frozen=True)
class RoleState:
    """A role's workers: how many it has or is starting, and the size of each."""

    count: int
    gpus: int
    max_running: int


@dataclass(frozen=True)
class Decision:
    """Each role's number of workers, within the GPUs that there are and without that limit."""

    counts: dict[Role, int]
    wanted: dict[Role, int]


def decide(
    settings: AutoscaleSettings,
    roles: Mapping[Role, RoleState],
    history: Sequence[LoadSample],
    max_gpus: int | None = None,
) -> Decision:
    """Choose the counts from the latest `HISTORY_SAMPLES` samples, oldest first."""
    counts: dict[Role, int] = {role: state.count for role, state in roles.items()}
    stops = range(len(history), SAMPLES_PER_WINDOW - 1, -SAMPLES_PER_WINDOW)[:_NUM_WINDOWS]
    windows = [history[stop - SAMPLES_PER_WINDOW : stop] for stop in stops]  # the newest first
    if not windows:
        return Decision(counts, counts)
    needs = [estimate_needs(settings, roles["decode"].max_running, window) for window in windows]
    peaks: dict[Role, float] = {role: max(each[role] for each in needs) for role in roles}

    wanted = dict(counts)
    for role, limits in settings.ranges.items():
        count = max(counts[role], math.ceil(needs[0][role]))
        if len(windows) == _NUM_WINDOWS:
            count = min(count, math.ceil(_SHRINK_MARGIN * peaks[role]))
        wanted[role] = limits.clamp(count)
    if max_gpus is None:
        return Decision(wanted, wanted)
    return Decision(_fit_to_gpus(settings, roles, wanted, needs[0], peaks, max_gpus), wanted)


def estimate_needs(
    settings: AutoscaleSettings, max_running: int, window: Sequence[LoadSample]
) -> dict[Role, float]:
    """Return how many workers of each role would have met the objectives in one window."""
    num_prefill = fmean(len(_workers_of(sample, "prefill")) for sample in window)
    num_decode = fmean(len(_workers_of(sample, "decode")) for sample in window)
    for_prompts = _workers_for_prompts(settings, window)
    for_answers = _workers_for_answers(settings, max_running, window)
    if not num_prefill and not settings.prefill:
        for_answers = max(for_answers, for_prompts)
    # A backlog grows for as long as new workers load, and would ask for ever more of them.
    return {
        "prefill": min(for_prompts, 2 * num_prefill + 1),
        "decode": min(for_answers, 2 * num_decode + 1),
    }


def measure_cache_worth(history: Sequence[LoadSample]) -> Counter[str]:
    """Return the tokens that each worker's cache has lately spared, by the worker's name."""
    worth: Counter[str] = Counter()
    for sample in history:
        for worker in sample.workers:
            worth[worker.peer.name] += worker.hit_tokens
    return worth


def _workers_for_prompts(settings: AutoscaleSettings, window: Sequence[LoadSample]) -> float:
    """Count the workers that keep up with the prompts, absorb bursts, and clear the backlog."""
    last = window[-1]
    workers = _workers_of(last, "prefill") or _workers_of(last, "decode")
    if not workers:
        return 0.0
    speed = fmean(worker.prompt_tokens_per_second for worker in workers)
    seconds = sum(sample.seconds for sample in window)
    work_seconds = sum(sample.uncached_tokens for sample in window) / speed
    busy = work_seconds / seconds

    prompt_seconds = work_seconds / max(1, sum(sample.prompts for sample in window))
    max_wait = max(settings.first_token_ms / 1000 - prompt_seconds, prompt_seconds)
    spare = min(_WAIT_EXPONENT * prompt_seconds / max_wait, 2 * math.sqrt(busy))
    backlog = sum(worker.queued_tokens for worker in workers) / speed / seconds
    return busy / _TARGET_UTILIZATION + spare + backlog


def _workers_for_answers(
    settings: AutoscaleSettings, max_running: int, window: Sequence[LoadSample]
) -> float:
    """Count the decode workers that have the slots, the pages and the speed for the answers."""
    for_room = fmean(_workers_for_room(sample, max_running) for sample in window)
    stream_seconds = sum(sample.streaming * sample.seconds for sample in window)
    num_tokens = sum(sample.completion_tokens for sample in window)
    if not num_tokens:
        return for_room
    # By Little's law. Sharing the answers among fewer workers slows each at most in proportion.
    token_ms = 1000 * stream_seconds / num_tokens
    num_workers = fmean(len(_workers_of(sample, "decode")) for sample in window)
    for_speed = num_workers * token_ms / (_TARGET_UTILIZATION * settings.per_token_ms)
    # Once each answer has a worker to itself, more workers make none faster.
    return max(for_room, min(for_speed, fmean(sample.streaming for sample in window)))


def _workers_for_room(sample: LoadSample, max_running: int) -> float:
    workers = _workers_of(sample, "decode")
    num_waiting = sum(worker.waiting for worker in workers)
    num_admitted = sum(worker.answers for worker in workers) - num_waiting
    # Answers that wait for prefill hold slots and pages too, but more decode would not help them.
    num_answers = sample.streaming + min(num_waiting, sample.streaming)
    cache_share = sum(worker.cache_usage for worker in workers) / max(num_admitted, 1)
    return num_answers * max(1 / max_running, cache_share) / _TARGET_UTILIZATION


def _fit_to_gpus(
    settings: AutoscaleSettings,
    roles: Mapping[Role, RoleState],
    wanted: Mapping[Role, int],
    needs: Mapping[Role, float],
    peaks: Mapping[Role, float],
    max_gpus: int,
) -> dict[Role, int]:
    """Give each free GPU to the role under most pressure, and then take GPUs from the other."""
    counts: dict[Role, int] = {role: min(roles[role].count, wanted[role]) for role in roles}
    while True:
        short: list[Role] = [each for each in roles if counts[each] < wanted[each]]
        if not short:
            break
        role: Role = max(short, key=lambda each: _pressure(needs[each], counts[each]))
        num_free = max_gpus - sum(counts[each] * roles[each].gpus for each in roles)
        num_lacking = roles[role].gpus - num_free
        if num_lacking > 0:
            donor = "decode" if role == "prefill" else "prefill"
            limits = settings.ranges.get(donor)
            if limits is None:
                break
            num_left = counts[donor] - math.ceil(num_lacking / roles[donor].gpus)
            # The donor is judged by its peak, so that it will not soon want the GPUs back.
            donor_pressure = _SHRINK_MARGIN * _pressure(peaks[donor], num_left)
            if num_left < limits.min or donor_pressure >= _pressure(needs[role], counts[role]):
                break
            counts[donor] = num_left
        counts[role] += 1
    return counts


def _pressure(need: float, count: int) -> float:
    """Return a role's need for each of its workers. Without any, decode stands in, and poorly."""
    return need / max(count, 0.5)


def _workers_of(sample: LoadSample, role: Role) -> list[WorkerLoad]:
    return [worker for worker in sample.workers if worker.peer.role == role]
