"""The figures of each tier of a worker's prefix cache, for its report."""

from __future__ import annotations

from ..core.messages import TierReport
from ..engine.worker import Worker


def update_tier_counters(worker: Worker) -> None:
    """Copy to the worker's counters the totals that its tiers keep themselves."""
    counters = worker.counters
    num_ranks = worker.config.parallel.world_size
    counters.device_evicted_bytes = num_ranks * worker.pool.evicted_bytes
    host = worker.cache.host
    if host:
        counters.offloaded_bytes = host.offloaded_bytes
        counters.host_evicted_bytes = num_ranks * host.tree.pool.evicted_bytes
    if worker.store:
        counters.store_evicted_bytes = worker.store.folder.budget.evicted_bytes
        counters.store_damaged_files = worker.store.folder.num_damaged


def report_tiers(worker: Worker) -> list[TierReport]:
    """Describe the tiers that a worker has, the fastest first."""
    counters = worker.counters
    num_ranks = worker.config.parallel.world_size
    hit_tokens = {"device": counters.device_hit_tokens, "host": counters.host_hit_tokens}
    reports = []
    for tree in worker.cache.trees:
        capacity = num_ranks * tree.pool.num_slabs * tree.pool.slab_bytes
        report = TierReport(
            name=tree.tier,
            hit_tokens=hit_tokens[tree.tier],
            used_bytes=round(tree.pool.occupancy * capacity),
            capacity_bytes=capacity,
            evicted_bytes=num_ranks * tree.pool.evicted_bytes,
        )
        reports.append(report)
    if worker.store:
        budget = worker.store.folder.budget
        report = TierReport(
            name="store",
            hit_tokens=counters.store_hit_tokens,
            used_bytes=budget.used_bytes,
            capacity_bytes=budget.size,
            evicted_bytes=budget.evicted_bytes,
        )
        reports.append(report)
    return reports
