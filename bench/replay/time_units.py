"""The units of a trace's numeric timestamps, and the signs that the wrong one was assumed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

TimeUnit = Literal["s", "ms", "us", "ns"]

TICKS_PER_SECOND: dict[TimeUnit, int] = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_TIMES = (1e9, 4e9)  # the years 2001 to 2096
# Units differ by a factor of 1,000, so real traffic in the wrong unit falls outside these bounds.
_MIN_SECONDS = 10
_MAX_RATE = 100
_MIN_RATE = 1 / 120
_MIN_REQUESTS = 10  # fewer say nothing about a rate


def doubt_time_unit(timestamps: Sequence[float], unit: TimeUnit) -> str | None:
    """Return a note for the user if the timestamps look as if they were in another unit."""
    earliest = min(timestamps)
    for other, ticks in TICKS_PER_SECOND.items():
        if _UNIX_TIMES[0] <= earliest / ticks < _UNIX_TIMES[1]:
            return None if other == unit else _note(unit, "they look like Unix times", other)

    seconds = (max(timestamps) - earliest) / TICKS_PER_SECOND[unit]
    if len(timestamps) < _MIN_REQUESTS or not seconds:
        return None
    rate = len(timestamps) / seconds
    evidence = f"that makes {len(timestamps):,} requests in {seconds:,.1f} s"
    units = list(TICKS_PER_SECOND)
    index = units.index(unit)
    if (rate > _MAX_RATE or seconds < _MIN_SECONDS) and index > 0:
        return _note(unit, evidence, units[index - 1])
    if rate < _MIN_RATE and index + 1 < len(units):
        return _note(unit, evidence, units[index + 1])
    return None


def _note(assumed: TimeUnit, evidence: str, likely: TimeUnit) -> str:
    return (
        f"The timestamps were read as {_NAMES[assumed]}, but {evidence}. "
        f"If they are {_NAMES[likely]}, give --time-unit {likely}."
    )
