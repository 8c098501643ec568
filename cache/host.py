"""The host tier keeps copies of device pages, so that an evicted prefix need not be recomputed.

A page is copied out and back whole, on the rank that holds it, so this code depends on neither the
layout nor the layer kinds. The host stores each prefix from its first token on, whatever part of it
the device still has.
"""

from __future__ import annotations

import itertools

from ..core.messages import Key
from .request_blocks import PageCopy, RequestBlocks
from .tree import PrefixNode, PrefixTree


class HostTier:
    """Offloads a prefix to host memory, at the latest when the device evicts it.

    While the device's pool is at least `watermark` full, prefixes are offloaded earlier, as their
    requests end, so that a new request does not have to wait for the copies.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: PrefixTree,
        watermark: float,
        copies: list[PageCopy],
        unannounced: list[tuple[PrefixTree, PrefixNode]],
    ) -> None:
        """`copies` and `unannounced` are the prefix cache's own lists, to which this appends."""
        self.tree = tree
        self.offloaded_bytes = 0
        self._device = device
        self._watermark = watermark
        self._copies = copies
        self._unannounced = unannounced
        self._backlog: dict[Key, PrefixNode] = {}  # device nodes not yet offloaded, oldest first
        device.before_eviction = self._offload

    def on_release(self, nodes: list[PrefixNode]) -> None:
        """Queue for offloading the device nodes that a finished request used, deepest first."""
        self._backlog.update((node.key, node) for node in reversed(nodes))
        if self._device.pool.occupancy >= self._watermark:
            # Offload twice as many as were added. The backlog then shrinks, and no single request
            # pays for all of it.
            for node in list(itertools.islice(self._backlog.values(), 2 * len(nodes))):
                self._offload(node)

    def touch(self, node: PrefixNode, retention_priority: float) -> None:
        """Record that a request resumed from a node of the host's tree."""
        if self.tree.holds(node) and self.tree.can_resume_at(node):
            used = [node] if self.tree.stateful_groups else list(node.path_to_root())
            self.tree.use(used, retention_priority)

    def _offload(self, node: PrefixNode) -> None:
        """Make sure that the host can resume where a device node does, if there is room."""
        self._backlog.pop(node.key, None)
        if node.is_spare:
            return
        tree = self.tree
        if node.key not in tree.nodes and not self._might_fit(node):
            return
        missing = list(itertools.takewhile(lambda n: n.key not in tree.nodes, node.path_to_root()))
        last_shared = missing[-1].parent if missing else node
        assert last_shared
        anchor = tree.nodes.get(last_shared.key) or tree.root(last_shared.key)
        anchor.num_pins += 1  # or making room for the copy might evict it
        if missing or not tree.can_resume_at(anchor):
            host_node = self._copy_to_host(node, anchor, missing)
        else:
            host_node = anchor
        if host_node:
            host_node.queued = True
            host_node.worth = node.worth
            tree.eviction_queue.inherit(host_node.key, self._device.eviction_queue, node.worth)
        tree.unpin(anchor)

    def _might_fit(self, node: PrefixNode) -> bool:
        """Whether the host could hold a node's whole prefix, after evicting all the others.

        This takes constant time, since the device evicts a long prefix one node after another.
        """
        pool = self.tree.pool
        return pool.might_fit([len(group.blocks(node.stop, node.stop)) for group in pool.groups])

    def _copy_to_host(
        self, node: PrefixNode, anchor: PrefixNode, missing: list[PrefixNode]
    ) -> PrefixNode | None:
        """Copy `node`'s saved state, and add the `missing` device nodes below the host's `anchor`.

        Returns the host's copy of `node`, or None if there is no room.
        """
        tree = self.tree
        groups = tree.pool.groups
        blocks = [group.blocks(node.stop, node.stop) for group in groups]
        for index in tree.full_groups:
            first_block = anchor.stop // groups[index].block_size
            blocks[index] = range(first_block, blocks[index].stop) if missing else range(0)
        host_blocks = RequestBlocks(tree.pool)
        if not host_blocks.allocate_blocks(blocks):
            return None

        for index, group in enumerate(groups):
            sources = self._device.pages(node, index, blocks[index])
            targets = host_blocks.pages(index, blocks[index])
            for source, target in zip(sources, targets, strict=True):
                self._copies.append(("device", source, "host", target, group.page_bytes))
            self.offloaded_bytes += len(sources) * group.page_bytes

        specs = [(each.key, each.stop, each.tokens) for each in reversed(missing)]
        host_node = tree.extend(anchor, specs, host_blocks)
        if tree.stateful_groups:
            state = {i: host_blocks.pages(i, blocks[i]) for i in tree.stateful_groups}
            tree.attach_state(host_node, state)
        host_blocks.release()
        self._unannounced.append((tree, host_node))
        return host_node
