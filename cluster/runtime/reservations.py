"""Hold devices in Ray's placement groups, and deal them out to ranks.

A worker gets a group on each of its nodes, with a bundle for each device that we did not hold yet.
A bundle is a whole GPU, so no other job lands on it; workers that share it put their ranks in the
same bundle. One group over several nodes would be lost to all its tenants with any of them.
"""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...core.errors import ConfigError, DeploymentError
from ...core.settings import ClusterSettings, RoleSettings
from .connection import ray_address
from .nodes import NODE_ID_LABEL, await_actor, list_nodes, split_by_reachability, start_actor
from .placement import ClusterNode, explain_shortage, matches_labels, place_on_cpus, place_on_gpus

log = logging.getLogger(__name__)

_GPU_BUNDLE, _RANK_SHARE = {"GPU": 1.0}, 0.01
_CPU_BUNDLE = {"memory": float(1 << 20)}  # cores are not reserved, but a bundle cannot be empty
_GRANT_SECONDS = 15  # another job may have been quicker
_RELEASE_SECONDS = 5  # until Ray counts a removed group's GPUs as free


@dataclass(eq=False)
class ReservedDevice:
    """A GPU, or without GPUs one rank's place on a node."""

    node: ClusterNode
    gpu: bool
    group: Any = None
    bundle: int = 0
    ranks: int = 0

    def start(self, kind: type) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle)
        return start_actor(kind, strategy, _RANK_SHARE if self.gpu else 0)


class Reservations:
    def __init__(self, settings: ClusterSettings, gpus: bool) -> None:
        """With `gpus`, ranks go to GPUs as soon as the cluster has any."""
        self._settings, self._may_use_gpus, self._on_gpus = settings, gpus, False
        self._embedded = ray_address(settings) is None
        self._held: list[ReservedDevice] = []

    async def take(self, name: str, own: RoleSettings) -> list[ReservedDevice]:
        """A device for each of a worker's ranks. If what is lacking does not come, says what."""
        seconds = _RELEASE_SECONDS if self._embedded else self._settings.start_seconds
        deadline, told = time.monotonic() + seconds, None
        while True:
            # Ray takes a minute to give up a node that is cut off. A group that was asked of it
            # would hold up all others until then.
            nodes, lost = await split_by_reachability(await asyncio.to_thread(list_nodes))
            self._on_gpus |= self._may_use_gpus and any(node.gpus for node in nodes + lost)
            try:
                return await self._hold(self._choose(nodes, own))
            except (ConfigError, DeploymentError) as error:
                problem = f"{name} {error}" + "".join(f". {n.name} is out of reach" for n in lost)
                if time.monotonic() > deadline:
                    raise type(error)(problem) from None
                if not self._embedded and told != (told := problem):
                    log.info("Waiting up to %.0f s: %s", deadline - time.monotonic(), problem)
            await asyncio.sleep(0.5)

    def give_back(self, devices: list[ReservedDevice]) -> None:
        for device in devices:
            device.ranks -= 1
        used = {device.group for device in self._held if device.ranks}
        for group in {device.group for device in self._held} - used:
            remove_placement_group(group)
        self._held = [device for device in self._held if device.group in used]

    def ranks_on(self, node: ClusterNode) -> int:
        return sum(device.ranks for device in self._held if device.node.id == node.id)

    def _choose(self, nodes: list[ClusterNode], own: RoleSettings) -> list[ReservedDevice]:
        gpus = {node: self._gpus(node) for node in nodes}
        tenants = {node: [device.ranks for device in gpus[node]] for node in nodes}
        allowed = [node for node in nodes if matches_labels(node, own.node_labels)]
        # No GPU can join a private cluster, and sharing without MPS is merely slow for one rank.
        share = self._settings.mps or (self._embedded and own.tp * own.pp == 1)
        if allowed and not self._on_gpus:
            # A head that offers no CPUs must not get the ranks while the other nodes are starting.
            load = {node: self.ranks_on(node) for node in allowed if node.cpus or self._embedded}
            if not (chosen := place_on_cpus(load, own)):
                names = ", ".join(node.name for node in allowed)
                raise ConfigError(f"needs a node with CPUs or GPUs, and Ray has none on {names}")
            return [ReservedDevice(node, gpu=False) for node in chosen]
        if chosen := place_on_gpus({node: tenants[node] for node in allowed}, own, share):
            return [gpus[node].pop(0) for node in chosen]
        raise ConfigError(explain_shortage(tenants, own))

    def _gpus(self, node: ClusterNode) -> list[ReservedDevice]:
        """Those that we hold or could, the least used first."""
        held = [device for device in self._held if device.gpu and device.node.id == node.id]
        free = min(node.free_gpus, node.gpus - len(held))  # Ray's count lags behind
        return sorted(
            held + [ReservedDevice(node, gpu=True) for _ in range(free)], key=lambda d: d.ranks
        )

    async def _hold(self, devices: list[ReservedDevice]) -> list[ReservedDevice]:
        new = [device for device in devices if device.group is None]
        for node in {device.node.id for device in new}:
            own = [device for device in new if device.node.id == node]
            group = placement_group(
                [_GPU_BUNDLE if device.gpu else _CPU_BUNDLE for device in own],
                "STRICT_PACK",
                bundle_label_selector=[{NODE_ID_LABEL: node} for _ in own],
            )
            for bundle, device in enumerate(own):
                device.group, device.bundle = group, bundle
        self._held += new
        for device in devices:
            device.ranks += 1
        try:
            for group, device in {device.group: device for device in devices}.items():
                await await_actor(
                    group.ready(), f"cannot be placed: {device.node.name}", _GRANT_SECONDS
                )
        except BaseException:
            self.give_back(devices)
            raise
        return devices
