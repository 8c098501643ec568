"""Tells Ray of the GPUs that the deployment lacks, so that Ray's own autoscaler adds nodes.

The demand is a pending placement group for each missing worker. Unlike `request_resources`, that
replaces no other job's request, and ends with this job.
"""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Any

from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from ...core.settings import RoleSettings

log = logging.getLogger(__name__)

# After a grant, the time in which workers can reserve the GPUs before any are asked for again.
_HAND_OVER_SECONDS = 15


class GpuDemand:
    """The pending placement groups. None is ever used: once granted, it only frees its GPUs."""

    def __init__(self) -> None:
        self._lacking: list[RoleSettings] = []
        self._groups: list[Any] = []
        self._quiet_until = 0.0

    async def update(self, lacking: list[RoleSettings]) -> None:
        """Ask for the GPUs of these workers, in place of the earlier ones. Call it regularly."""
        if await asyncio.to_thread(self._is_any_granted):
            self.withdraw()
            self._quiet_until = time.monotonic() + _HAND_OVER_SECONDS
        if lacking == self._lacking or time.monotonic() < self._quiet_until:
            return
        self.withdraw()
        self._lacking = lacking
        for role in lacking:
            num_gpus = role.tp * role.pp
            selectors = [role.node_labels] * num_gpus
            bundles = [{"GPU": 1.0}] * num_gpus
            self._groups.append(placement_group(bundles, "PACK", bundle_label_selector=selectors))
        if lacking:
            log.info("Asking Ray for %d more GPUs", sum(role.tp * role.pp for role in lacking))

    def withdraw(self) -> None:
        for group in self._groups:
            remove_placement_group(group)
        self._groups = []
        self._lacking = []

    def _is_any_granted(self) -> bool:
        return any(placement_group_table(group)["state"] == "CREATED" for group in self._groups)
