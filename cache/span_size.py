"""The size of a span's payload, for the router's prices, the planner and the simulator."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..core.messages import GroupReport
from .groups import KVCacheGroup
from .spec import first_needed_position


def describe_group(group: KVCacheGroup) -> GroupReport:
    """Describe an empty group as a worker reports it. This is all that the router knows of it."""
    row_bytes = len(group.layers) * group.spec.row_bytes
    return GroupReport(
        name=group.name,
        layers=len(group.layers),
        block_size=group.block_size,
        page_bytes=group.page_bytes,
        pages_in_use=0,
        reach=group.spec.reach,
        extent=group.spec.extent,
        stride=group.spec.stride,
        span_bytes_per_token=0 if group.is_recurrent else row_bytes // group.spec.stride,
        span_fixed_bytes=row_bytes if group.is_recurrent else 0,
    )


def span_bytes(groups: Iterable[GroupReport], start: Any, stop: Any) -> Any:
    """Count the bytes that a worker which can resume at `start` needs to resume at `stop`.

    The positions are numbers or numpy arrays. Checksums are not counted.
    """
    num_bytes = 0
    for group in groups:
        if group.span_fixed_bytes:
            num_bytes = num_bytes + group.span_fixed_bytes
            continue
        first = start
        if group.reach != "full":
            first = np.maximum(start, first_needed_position(group.reach, group.extent, stop))
        num_tokens = stop - first
        if group.stride > 1:
            num_tokens = (stop // group.stride - first // group.stride) * group.stride
        num_bytes = num_bytes + num_tokens * group.span_bytes_per_token
    return np.where(start < stop, num_bytes, 0)
