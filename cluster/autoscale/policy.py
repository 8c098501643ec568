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

# A role gives up workers only if it would keep this multiple of its need, so noise cannot flap it.
_SHRINK_MARGIN = 1.05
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
    # An older window's backlog has been cleared, or is part of the newest one's.
    needs = [
        estimate_needs(settings, roles["decode"].max_running, window, with_backlog=age == 0)
        for age, window in enumerate(windows)
    ]
    capped = [_cap_growth(need, window) for need, window in zip(needs, windows, strict=True)]
    # While no decode worker serves, the samples do not show the load.
    has_outage = not all(_workers_of(sample, "decode") for sample in history)

    wanted = dict(counts)
    for role, limits in settings.ranges.items():
        count = max(counts[role], math.ceil(capped[0][role]))
        if len(windows) == _NUM_WINDOWS and not has_outage:
            # Without the cap, or a role whose workers are restarting would lose them for good.
            count = min(count, math.ceil(_SHRINK_MARGIN * max(each[role] for each in needs)))
        wanted[role] = limits.clamp(count)
    if max_gpus is None:
        return Decision(wanted, wanted)
    peaks: dict[Role, float] = {role: max(each[role] for each in capped) for role in roles}
    return Decision(_fit_to_gpus(settings, roles, wanted, capped[0], peaks, max_gpus), wanted)


def estimate_needs(
    settings: AutoscaleSettings, max_running: int, window: Sequence[LoadSample], with_backlog: bool
) -> dict[Role, float]:
    """Return how many workers of each role would have met the objectives in one window."""
    for_prompts = _workers_for_prompts(settings, window, with_backlog)
    for_answers = _workers_for_answers(settings, max_running, window)
    if not _count_workers(window, "prefill") and not settings.prefill:
        for_answers = max(for_answers, for_prompts)
    return {"prefill": for_prompts, "decode": for_answers}


def measure_cache_worth(history: Sequence[LoadSample]) -> Counter[str]:
    """Return the tokens that each worker's cache has lately spared, by the worker's name."""
    worth: Counter[str] = Counter()
    for sample in history:
        for worker in sample.workers:
            worth[worker.peer.name] += worker.hit_tokens
    return worth


def _cap_growth(needs: Mapping[Role, float], window: Sequence[LoadSample]) -> dict[Role, float]:
    """Cap the needs, since a backlog grows while new workers load and would ask for ever more."""
    return {role: min(need, 2 * _count_workers(window, role) + 1) for role, need in needs.items()}


def _workers_for_prompts(
    settings: AutoscaleSettings, window: Sequence[LoadSample], with_backlog: bool
) -> float:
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
    # A prompt counts as queued on its prefill worker even while it waits for room on decode. More
    # prefill would not help it, so only a worker that has a queue of its own has a backlog.
    backlog = sum(worker.queued_tokens for worker in workers if worker.waiting) / speed / seconds
    return busy / settings.utilization + spare + (backlog if with_backlog else 0.0)


def _workers_for_answers(
    settings: AutoscaleSettings, max_running: int, window: Sequence[LoadSample]
) -> float:
    """Count the decode workers that have the slots, the pages and the speed for the answers."""
    for_room = fmean(_workers_for_room(sample, max_running) for sample in window)
    for_room /= settings.utilization
    stream_seconds = sum(sample.streaming * sample.seconds for sample in window)
    num_tokens = sum(sample.completion_tokens for sample in window)
    if not num_tokens:
        return for_room
    # By Little's law. Sharing the answers among fewer workers slows each at most in proportion.
    token_ms = 1000 * stream_seconds / num_tokens
    num_workers = _count_workers(window, "decode")
    for_speed = num_workers * token_ms / (settings.utilization * settings.per_token_ms)
    # Once each answer has a worker to itself, more workers make none faster.
    return max(for_room, min(for_speed, fmean(sample.streaming for sample in window)))


def _workers_for_room(sample: LoadSample, max_running: int) -> float:
    workers = _workers_of(sample, "decode")
    num_waiting = sum(worker.waiting for worker in workers)
    num_admitted = sum(worker.answers for worker in workers) - num_waiting
    # Answers that wait for prefill hold slots and pages too, but more decode would not help them.
    num_answers = sample.streaming + min(num_waiting, sample.streaming)
    cache_share = sum(worker.cache_usage for worker in workers) / max(num_admitted, 1)
    return num_answers * max(1 / max_running, cache_share)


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

    def add_worker(role: Role) -> bool:
        num_free = max_gpus - sum(counts[each] * roles[each].gpus for each in roles)
        num_lacking = roles[role].gpus - num_free
        if num_lacking > 0:
            donor = "decode" if role == "prefill" else "prefill"
            limits = settings.ranges.get(donor)
            if limits is None:
                return False
            num_left = counts[donor] - math.ceil(num_lacking / roles[donor].gpus)
            # The donor is judged by its peak, so that it will not soon want the GPUs back.
            donor_pressure = _SHRINK_MARGIN * _pressure(peaks[donor], num_left)
            if num_left < limits.min or donor_pressure >= _pressure(needs[role], counts[role]):
                return False
            counts[donor] = num_left
        counts[role] += 1
        return True

    while True:
        short: list[Role] = [role for role in roles if counts[role] < wanted[role]]
        short.sort(key=lambda role: -_pressure(needs[role], counts[role]))
        # GPUs that are too few for a worker of the first role may still hold one of the second.
        if not any(add_worker(role) for role in short):
            return counts


def _pressure(need: float, count: int) -> float:
    """Return a role's need for each of its workers. Without any, decode stands in, and poorly."""
    return need / max(count, 0.5)


def _count_workers(window: Sequence[LoadSample], role: Role) -> float:
    """Return the mean number of a role's workers in rotation."""
    return fmean(len(_workers_of(sample, role)) for sample in window)


def _workers_of(sample: LoadSample, role: Role) -> list[WorkerLoad]:
    return [worker for worker in sample.workers if worker.peer.role == role]
