"""Reserves devices in Ray placement groups, and assigns them to ranks.

A worker gets one placement group on each of its nodes, with a bundle for each device that the
deployment had not reserved yet. A bundle is a whole GPU, so no other job can land on it. Workers
that share a GPU put their ranks in the same bundle. Groups never span nodes, because losing one
node would take the whole group away from every worker that uses it.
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

_GPU_BUNDLE = {"GPU": 1.0}
_CPU_BUNDLE = {"memory": float(1 << 20)}  # cores are not reserved, but a bundle cannot be empty
_GPU_FRACTION_PER_RANK = 0.01  # small, so that several ranks fit in one bundle
_GRANT_SECONDS = 15  # a group is never granted if another job took its GPUs first
_RELEASE_SECONDS = 5  # how long Ray may take to count a removed group's GPUs as free


@dataclass(eq=False)
class ReservedDevice:
    """A GPU, or on a cluster without GPUs, one rank's place on a node."""

    node: ClusterNode
    is_gpu: bool
    group: Any = None  # the placement group, or None until the device is reserved
    bundle_index: int = 0
    num_ranks: int = 0

    def start_actor(self, actor_class: type) -> Any:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle_index)
        num_gpus = _GPU_FRACTION_PER_RANK if self.is_gpu else 0
        return start_actor(actor_class, strategy, num_gpus)


class Reservations:
    """The devices that one deployment has reserved.

    With `allow_gpus`, ranks go only to GPUs from the moment that the cluster has any.
    """

    def __init__(self, settings: ClusterSettings, allow_gpus: bool) -> None:
        self._settings = settings
        self._allow_gpus = allow_gpus
        self.uses_gpus = False
        self._private_cluster = ray_address(settings) is None
        self._reserved: list[ReservedDevice] = []

    async def acquire(self, worker_name: str, role: RoleSettings) -> list[ReservedDevice]:
        """Return a device for each of a worker's ranks.

        If the worker does not fit, wait for resources, and then raise an error that says what is
        missing.
        """
        timeout = _RELEASE_SECONDS if self._private_cluster else self._settings.start_seconds
        deadline = time.monotonic() + timeout
        logged_problem = None
        while True:
            # Ray takes a minute to give up on a node that is cut off. Until then, a placement group
            # requested on that node would block all other groups.
            nodes, unreachable = await split_by_reachability(await asyncio.to_thread(list_nodes))
            if self._allow_gpus and any(node.gpus for node in nodes + unreachable):
                self.uses_gpus = True
            try:
                devices = self._choose_devices(nodes, role)
                await self._reserve(devices)
                return devices
            except (ConfigError, DeploymentError) as error:
                problem = f"{worker_name} {error}"
                for node in unreachable:
                    problem += f". {node.name} is out of reach"
                if time.monotonic() > deadline:
                    raise type(error)(problem) from None
                if not self._private_cluster and problem != logged_problem:
                    log.info("Waiting up to %.0f s: %s", deadline - time.monotonic(), problem)
                    logged_problem = problem
            await asyncio.sleep(0.5)

    def release(self, devices: list[ReservedDevice]) -> None:
        """Take one rank off each device, and remove the placement groups that are now unused."""
        for device in devices:
            device.num_ranks -= 1
        all_groups = {device.group for device in self._reserved}
        used_groups = {device.group for device in self._reserved if device.num_ranks}
        for group in all_groups - used_groups:
            remove_placement_group(group)
        self._reserved = [device for device in self._reserved if device.group in used_groups]

    @property
    def may_gain_nodes(self) -> bool:
        return not self._private_cluster

    async def count_available_gpus(self, roles: list[RoleSettings]) -> int:
        """Count the GPUs that are ours or free, on the nodes that any of these roles may use."""
        nodes = await asyncio.to_thread(list_nodes)
        return sum(
            len(self._candidate_gpus(node))
            for node in nodes
            if any(matches_labels(node, role.node_labels) for role in roles)
        )

    def count_ranks_on(self, node: ClusterNode) -> int:
        return sum(device.num_ranks for device in self._reserved if device.node.id == node.id)

    def _choose_devices(self, nodes: list[ClusterNode], role: RoleSettings) -> list[ReservedDevice]:
        allowed = [node for node in nodes if matches_labels(node, role.node_labels)]
        if allowed and not self.uses_gpus:
            return self._choose_cpus(allowed, role)

        gpus = {node: self._candidate_gpus(node) for node in nodes}
        gpu_loads = {node: [device.num_ranks for device in gpus[node]] for node in nodes}
        # A private cluster can never gain GPUs. So let single-rank workers share one even without
        # MPS, which for them is merely slow.
        share = self._settings.mps or (self._private_cluster and role.tp * role.pp == 1)
        rank_nodes = place_on_gpus({node: gpu_loads[node] for node in allowed}, role, share)
        if not rank_nodes:
            raise ConfigError(explain_shortage(gpu_loads, role))
        return [gpus[node].pop(0) for node in rank_nodes]

    def _choose_cpus(self, nodes: list[ClusterNode], role: RoleSettings) -> list[ReservedDevice]:
        # A head that offers no CPUs must not get the ranks while the other nodes are starting.
        usable = [node for node in nodes if node.cpus or self._private_cluster]
        rank_nodes = place_on_cpus({node: self.count_ranks_on(node) for node in usable}, role)
        if not rank_nodes:
            names = ", ".join(node.name for node in nodes)
            raise ConfigError(f"needs a node with CPUs or GPUs, and Ray has none on {names}")
        return [ReservedDevice(node, is_gpu=False) for node in rank_nodes]

    def _candidate_gpus(self, node: ClusterNode) -> list[ReservedDevice]:
        """Return the node's GPUs that we have reserved or that are free, the least loaded first."""
        reserved = [
            device for device in self._reserved if device.is_gpu and device.node.id == node.id
        ]
        num_free = min(node.free_gpus, node.gpus - len(reserved))  # Ray's count lags behind ours
        free = [ReservedDevice(node, is_gpu=True) for _ in range(num_free)]
        return sorted(reserved + free, key=lambda device: device.num_ranks)

    async def _reserve(self, devices: list[ReservedDevice]) -> None:
        """Put one rank on each device, and wait until Ray has granted their placement groups."""
        new_devices = [device for device in devices if device.group is None]
        for node_id in {device.node.id for device in new_devices}:
            on_node = [device for device in new_devices if device.node.id == node_id]
            group = placement_group(
                bundles=[_GPU_BUNDLE if device.is_gpu else _CPU_BUNDLE for device in on_node],
                strategy="STRICT_PACK",
                bundle_label_selector=[{NODE_ID_LABEL: node_id} for _ in on_node],
            )
            for bundle_index, device in enumerate(on_node):
                device.group = group
                device.bundle_index = bundle_index
        self._reserved += new_devices
        for device in devices:
            device.num_ranks += 1

        group_nodes = {device.group: device.node for device in devices}
        try:
            for group, node in group_nodes.items():
                await await_actor(group.ready(), f"cannot be placed: {node.name}", _GRANT_SECONDS)
        except BaseException:
            self.release(devices)
            raise
