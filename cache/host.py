"""The host tier: copies of the device's pages, so that an evicted prefix need not be computed.

A page goes out and comes back whole, on the rank that holds it, so no layout and no layer kind
enters. The host holds each of its prefixes from the first token on, whatever the device has.
"""

from __future__ import annotations

import itertools

from ..core.messages import Key
from .request_blocks import PageCopy, RequestBlocks
from .tree import PrefixNode, PrefixTree


class HostTier:
    """A prefix is copied out at the latest when the device evicts it.

    While the device's pool is at least `watermark` full, it is copied ahead of that, as requests
    end, so that a new request does not wait for it.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: PrefixTree,
        watermark: float,
        copies: list[PageCopy],
        fresh: list[tuple[PrefixTree, PrefixNode]],
    ) -> None:
        self.tree, self._device, self._watermark = tree, device, watermark
        self.offloaded_bytes = 0
        self._copies, self._fresh = copies, fresh
        self._backlog: dict[Key, PrefixNode] = {}  # on the device only, oldest first
        device.before_eviction = self._offload

    def consider(self, points: list[PrefixNode]) -> None:
        """A sequence that used these has ended."""
        self._backlog.update((node.key, node) for node in reversed(points))
        if self._device.pool.occupancy >= self._watermark:
            # Twice as many as came in: the backlog shrinks, and no one request pays for it all.
            for node in list(itertools.islice(self._backlog.values(), 2 * len(points))):
                self._offload(node)

    def touch(self, point: PrefixNode, retention_priority: float) -> None:
        """A sequence resumed from this point of the host's."""
        if self.tree.holds(point) and self.tree.can_resume_at(point):
            self.tree.use(
                [point] if self.tree.stateful_groups else list(point.path_to_root()),
                retention_priority,
            )

    def _offload(self, node: PrefixNode) -> None:
        self._backlog.pop(node.key, None)
        tree = self.tree
        missing = list(itertools.takewhile(lambda n: n.key not in tree.nodes, node.path_to_root()))
        joint = missing[-1].parent if missing else node
        assert joint
        anchor = tree.nodes.get(joint.key) or tree.root(joint.key)
        anchor.num_pins += 1
        twin = (
            self._copy(node, anchor, missing)
            if missing or not tree.can_resume_at(anchor)
            else anchor
        )
        if twin:
            twin.queued = True
            tree.eviction_queue.inherit(twin.key, self._device.eviction_queue)
        tree.unpin(anchor)

    def _copy(
        self, node: PrefixNode, anchor: PrefixNode, missing: list[PrefixNode]
    ) -> PrefixNode | None:
        tree, groups, req_blocks = self.tree, self.tree.pool.groups, RequestBlocks(self.tree.pool)
        blocks = [group.blocks(node.stop, node.stop) for group in groups]
        for g in tree.full_groups:
            first = anchor.stop // groups[g].block_size
            blocks[g] = range(first, blocks[g].stop) if missing else range(0)
        if not req_blocks.allocate_blocks(blocks):
            return None
        for g, group in enumerate(groups):
            sources = self._device.pages(node, g, blocks[g])
            for source, target in zip(sources, req_blocks.pages(g, blocks[g]), strict=True):
                self._copies.append(("device", source, "host", target, group.page_bytes))
            self.offloaded_bytes += len(sources) * group.page_bytes
        twin = tree.extend(anchor, [(n.key, n.stop, n.tokens) for n in missing[::-1]], req_blocks)
        if tree.stateful_groups:
            tree.attach_state(
                twin, {g: req_blocks.pages(g, blocks[g]) for g in tree.stateful_groups}
            )
        req_blocks.release()
        self._fresh.append((tree, twin))
        return twin
