"""Lets short prompts pass long ones, without starving the long ones.

Prompts are computed first come, first served. But up to half of a step's spare tokens go, shortest
first, to prompts that are much shorter than the one whose turn it is. So a short prompt waits for
about one step, and the oldest prompt always advances at half its speed or more.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable

from .request import Request, RequestStatus

_MAX_WAITING_CONSIDERED = 256  # This bounds the time that a long queue adds to each step.
_MAX_PASSING = 16  # In one step.


def grant_short_prompts(
    ready: Iterable[Request], waiting: Iterable[Request], token_budget: int
) -> dict[Request, int]:
    """Choose the requests that pass, shortest first, each with the tokens set aside for it.

    A waiting request that will import its prompt needs no tokens, only its turn to be admitted.
    """
    # The cheap test comes first, since most running requests are past their prompts.
    prompts = [r for r in ready if r.num_scheduled + 1 < len(r.tokens)]
    prompts += itertools.islice(waiting, _MAX_WAITING_CONSIDERED)
    if len(prompts) < 2:
        return {}
    max_length = _count_remaining(prompts[0]) // 2
    available = token_budget // 2
    grants = {}
    for request in heapq.nsmallest(_MAX_PASSING, prompts[1:], key=_count_remaining):
        num_remaining = _count_remaining(request)
        if num_remaining > max_length:
            break
        importing = request.status is RequestStatus.WAITING and request.import_length
        grants[request] = 0 if importing else min(num_remaining, available)
        available -= grants[request]
    return grants


def _count_remaining(request: Request) -> int:
    """Count the tokens that a request has yet to compute or import."""
    if request.status is RequestStatus.WAITING:
        return len(request.tokens) - request.prefix.hit_on_arrival
    return len(request.tokens) - request.num_scheduled
