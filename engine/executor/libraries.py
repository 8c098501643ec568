"""Settles which library kernels a worker uses, from the start-up checks of all its ranks."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace
from torch import distributed

from ...core.messages import LibraryCheck
from ...core.wire import decoder, encode
from ...kernels.mesh import COLLECTIVE_TIMEOUT

log = logging.getLogger(__name__)

_decode_checks = decoder(list[LibraryCheck])


def agree_on_libraries(
    checks: list[LibraryCheck], rank: int, world_size: int, store: distributed.Store | None
) -> list[LibraryCheck]:
    """Return the worker's checks, with the fastest call that passed at each shape marked as used.

    A call that one rank has dropped is dropped by all. TP ranks repeat some work, such as routing,
    and would choose different experts if their kernels rounded differently.
    """
    if store is not None and world_size > 1:
        keys = [f"libraries-{index}" for index in range(world_size)]
        store.set(keys[rank], encode(checks))  # pyright: ignore[reportArgumentType]
        store.wait(keys, COLLECTIVE_TIMEOUT)
        checks = [check for key in keys for check in _decode_checks(store.get(key))]
    by_shape: dict[str, dict[str, LibraryCheck]] = defaultdict(dict)
    for check in checks:
        calls = by_shape[check.shape]
        if calls.setdefault(check.call, check).outcome == "passed":
            calls[check.call] = check
    agreed = []
    for calls in by_shape.values():
        passed = [check for check in calls.values() if check.outcome == "passed"]
        fastest = min(passed, key=lambda check: check.microseconds or 0, default=None)
        for check in calls.values():
            agreed.append(replace(check, outcome="used") if check is fastest else check)
    if rank == 0:
        _warn_of_dropped_calls(agreed)
    return agreed


def _warn_of_dropped_calls(checks: Sequence[LibraryCheck]) -> None:
    reasons = defaultdict(list)
    for check in checks:
        if check.outcome in ("raises", "disagrees", "slower"):
            reasons[check.call].append(f"{check.shape} ({check.detail})")
    for call, shapes in reasons.items():
        log.warning("The start-up check has dropped %s for: %s", call, "; ".join(shapes))
