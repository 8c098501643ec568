"""The host tier: copies of the device's pages, so that an evicted prefix need not be computed.

A page goes out and comes back whole, on the rank that holds it, so no layout and no layer kind
enters. The host holds each of its prefixes from the first token on, whatever the device has.
"""

from __future__ import annotations

import itertools

from ..core.messages import Key
from .request_blocks import Holding, PageCopy
from .tree import Node, Tree


class HostTier:
    """A prefix is copied out at the latest when the device evicts it.

    While the device's pool is at least `watermark` full, it is copied ahead of that, as requests
    end, so that a new request does not wait for it.
    """

    def __init__(
        self,
        tree: Tree,
        device: Tree,
        watermark: float,
        copies: list[PageCopy],
        fresh: list[tuple[Tree, Node]],
    ) -> None:
        self.tree, self._device, self._watermark = tree, device, watermark
        self.offloaded_bytes = 0
        self._copies, self._fresh = copies, fresh
        self._backlog: dict[Key, Node] = {}  # on the device only, oldest first
        device.before_eviction = self._offload

    def consider(self, points: list[Node]) -> None:
        """A sequence that used these has ended."""
        self._backlog.update((node.key, node) for node in reversed(points))
        if self._device.pool.occupancy >= self._watermark:
            # Twice as many as came in: the backlog shrinks, and no one request pays for it all.
            for node in list(itertools.islice(self._backlog.values(), 2 * len(points))):
                self._offload(node)

    def touch(self, point: Node, worth: float) -> None:
        """A sequence resumed from this point of the host's."""
        if self.tree.holds(point) and self.tree.resumes(point):
            self.tree.use([point] if self.tree.bounded else list(point.lineage()), worth)

    def _offload(self, node: Node) -> None:
        self._backlog.pop(node.key, None)
        tree = self.tree
        missing = list(itertools.takewhile(lambda n: n.key not in tree.nodes, node.lineage()))
        joint = missing[-1].parent if missing else node
        assert joint
        anchor = tree.nodes.get(joint.key) or tree.root(joint.key)
        anchor.pins += 1
        twin = self._copy(node, anchor, missing) if missing or not tree.resumes(anchor) else anchor
        if twin:
            twin.ranked = True
            tree.ranking.inherit(twin.key, self._device.ranking)
        tree.unpin(anchor)

    def _copy(self, node: Node, anchor: Node, missing: list[Node]) -> Node | None:
        tree, groups, holding = self.tree, self.tree.pool.groups, Holding(self.tree.pool)
        blocks = [group.blocks(node.stop, node.stop) for group in groups]
        for g in tree.growing:
            first = anchor.stop // groups[g].block_size
            blocks[g] = range(first, blocks[g].stop) if missing else range(0)
        if not holding.take(blocks):
            return None
        for g, group in enumerate(groups):
            sources = self._device.pages(node, g, blocks[g])
            for source, target in zip(sources, holding.pages(g, blocks[g]), strict=True):
                self._copies.append(("device", source, "host", target, group.page_bytes))
            self.offloaded_bytes += len(sources) * group.page_bytes
        twin = tree.extend(anchor, [(n.key, n.stop, n.tokens) for n in missing[::-1]], holding)
        if tree.bounded:
            tree.attach(twin, {g: holding.pages(g, blocks[g]) for g in tree.bounded})
        holding.release()
        self._fresh.append((tree, twin))
        return twin
