"""The prefixes that one tier holds: a tree of units, whose nodes keep pages of one pool.

A sequence only ever adds rows to a page. So a node may keep a page that its writer is still
filling, and the page of the deepest node in a block has all of that block's earlier rows.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ..core.messages import BlockRemoved, BlockStored, CacheEvent, Key, Tier
from .eviction import EvictionQueue
from .keys import KeyChain
from .pool import PagePool
from .request_blocks import RequestBlocks

# For each bounded group, the pages of the blocks that resuming at one position needs.
SavedState = dict[int, list[int]]
NodeSpec = tuple[Key, int, list[int]]  # a node's key, its stop, and its tokens if events carry them


@dataclass(eq=False, slots=True)
class PrefixNode:
    """The tokens from its parent's `stop` to its own: a unit, or less at the end of a text."""

    key: Key
    stop: int
    parent: PrefixNode | None = None
    pages: list[int] = field(default_factory=list)  # one for each growing group
    tokens: list[int] = field(default_factory=list)
    saved_state: SavedState | None = None
    num_children: int = 0
    tails: tuple[int, ...] = ()  # the stops of the children that are short of a unit
    num_pins: int = 0
    queued: bool = False
    announced: bool = False
    state_announced: bool = False

    def path_to_root(self, above: int = 0) -> Iterator[PrefixNode]:
        """Itself and its ancestors, deepest first, while they end above a position."""
        node = self
        while node.parent and node.stop > above:
            yield node
            node = node.parent


class PrefixTree:
    """A node lives while it is ranked, is pinned, or has a child.

    So eviction never takes a page from under a checkpoint that stays: it takes the checkpoint, and
    with it whatever nothing else needs.
    """

    def __init__(self, tier: Tier, pool: PagePool, unit: int, events: list[CacheEvent]) -> None:
        self.tier: Tier = tier
        self.pool, self.unit = pool, unit
        reaches = [group.spec.reach for group in pool.groups]
        self.full_groups = tuple(g for g, reach in enumerate(reaches) if reach == "full")
        self.stateful_groups = tuple(g for g, reach in enumerate(reaches) if reach != "full")
        self.nodes: dict[Key, PrefixNode] = {}
        self.eviction_queue: EvictionQueue[Key] = EvictionQueue()
        self.before_eviction: Callable[[PrefixNode], None] = lambda _: None
        self._events = events
        pool.evict = self.evict

    def find_deepest(self, chain: KeyChain, limit: int) -> PrefixNode | None:
        """The last whole unit of a chain that is here, up to a position."""
        keys, nodes = chain.keys, self.nodes
        depths = range(limit // self.unit + 1)
        count = bisect.bisect_left(depths, True, key=lambda depth: keys[depth] not in nodes)
        return nodes[keys[count - 1]] if count else None

    def find_resume_node(
        self, chain: KeyChain, deepest: PrefixNode | None, limit: int
    ) -> PrefixNode | None:
        """The furthest point, up to `limit`, at which every group can resume."""
        node = deepest
        while node:
            for stop in sorted(set(node.tails), reverse=True) if node.tails else ():
                tail = self.nodes.get(chain.key(stop)) if stop <= limit else None
                if tail and self.can_resume_at(tail):
                    return tail
            if node.stop and self.can_resume_at(node):
                return node
            node = node.parent
        return None

    def can_resume_at(self, node: PrefixNode) -> bool:
        return node.saved_state is not None or not self.stateful_groups

    def pages(self, node: PrefixNode, group: int, blocks: range) -> list[int]:
        """Of some blocks of one group, on the way to a node."""
        if not blocks:
            return []
        own = self.pool.groups[group]
        if group in self.stateful_groups:
            assert node.saved_state
            first = own.blocks(node.stop, node.stop).start
            return node.saved_state[group][blocks.start - first : blocks.stop - first]
        column, found = self.full_groups.index(group), {}
        for ancestor in node.path_to_root(blocks.start * own.block_size):
            found.setdefault((ancestor.stop - 1) // own.block_size, ancestor.pages[column])
        return [found[block] for block in blocks]

    def root(self, key: Key) -> PrefixNode:
        """Extend or pin it at once, or it would stay for good."""
        return self.nodes.setdefault(key, PrefixNode(key, 0, announced=True))

    def extend(
        self, node: PrefixNode, links: Iterable[NodeSpec], req_blocks: RequestBlocks
    ) -> PrefixNode:
        """Add a run of nodes, which keep a holding's pages. Rank or pin the last, at once."""
        for key, stop, tokens in links:
            child = self.nodes[key] = PrefixNode(key, stop, node, tokens=tokens)
            node.num_children += 1
            if stop % self.unit:
                node.tails += (stop,)
            for column, g in enumerate(self.full_groups):
                size = self.pool.groups[g].block_size
                page = req_blocks.page(g, (stop - 1) // size)
                self.pool.keep(page)
                child.pages.append(page)
                # Or each turn of a chat would leave one more copy of a large block's first rows.
                for earlier in node.path_to_root((stop - 1) // size * size):
                    if earlier.pages[column] == page:
                        break
                    self.pool.keep(page)
                    self.pool.drop(earlier.pages[column])
                    earlier.pages[column] = page
            node = child
        return node

    def attach_state(self, node: PrefixNode, checkpoint: SavedState) -> None:
        assert node.saved_state is None, "a checkpoint never changes"
        node.saved_state = checkpoint
        for pages in checkpoint.values():
            for page in pages:
                self.pool.keep(page)

    def use(self, nodes: list[PrefixNode], retention_priority: float) -> None:
        """Rank points that a sequence could resume at. They come deepest first."""
        for node in nodes:
            node.queued = True
        # Where every unit resumes, a short one saves a few tokens at the price of a page.
        short = 0 if self.stateful_groups else sum(node.stop % self.unit > 0 for node in nodes)
        keys = [node.key for node in nodes]
        self.eviction_queue.use(keys[:short], retention_priority - 1)
        self.eviction_queue.use(keys[short:], retention_priority)

    def holds(self, node: PrefixNode) -> bool:
        return self.nodes.get(node.key) is node

    def unpin(self, node: PrefixNode) -> None:
        node.num_pins -= 1
        self._prune(node)

    def evict(self) -> bool:
        """Give up the least valuable point, if there is any. That need not free a page."""
        if (key := self.eviction_queue.next_victim()) is None:
            return False
        node = self.nodes[key]
        self.before_eviction(node)
        self.eviction_queue.discard(key)
        node.queued = False
        if node.saved_state is not None:
            for pages in node.saved_state.values():
                for page in pages:
                    self.pool.drop(page)
            if node.state_announced:
                self._removed(node, self.stateful_groups)
            node.saved_state, node.state_announced = None, False
        self._prune(node)
        return True

    def announce(self, node: PrefixNode) -> None:
        """Tell of a node, and of what leads to it. Every rank has them by now."""
        if not self.holds(node):
            return
        run, above = [], node
        while not above.announced:
            assert above.parent
            above.announced = True
            run.append(above)
            above = above.parent
        if run:
            self._events.append(self._stored(run[::-1], self.full_groups))
        if node.saved_state is not None and not node.state_announced:
            node.state_announced = True
            self._events.append(self._stored([node], self.stateful_groups))

    def resync_events(self) -> list[CacheEvent]:
        """Events that tell a newcomer all that has been announced."""
        known = [node for node in self.nodes.values() if node.announced and node.parent]
        runs: list[list[PrefixNode]] = []
        for node in known:  # a parent comes before its children
            if not runs or runs[-1][-1] is not node.parent:
                runs.append([])
            runs[-1].append(node)
        return [self._stored(run, self.full_groups) for run in runs] + [
            self._stored([node], self.stateful_groups) for node in known if node.state_announced
        ]

    def _stored(self, run: list[PrefixNode], groups: tuple[int, ...]) -> CacheEvent:
        parent = run[0].parent
        assert parent
        keys, tokens = [n.key for n in run], [token for n in run for token in n.tokens]
        return BlockStored(parent.key, parent.stop, run[-1].stop, keys, groups, self.tier, tokens)

    def _removed(self, node: PrefixNode, groups: tuple[int, ...]) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, BlockRemoved) and (last.groups, last.tier) == (groups, self.tier):
            last.keys.append(node.key)
        else:
            self._events.append(BlockRemoved([node.key], groups, self.tier))

    def _prune(self, node: PrefixNode) -> None:
        while not (node.queued or node.num_pins or node.num_children):
            del self.nodes[node.key]
            for page in node.pages:
                self.pool.drop(page)
            if not (parent := node.parent):
                return
            if node.announced:
                self._removed(node, self.full_groups)
            parent.num_children -= 1
            if node.stop % self.unit:
                at = parent.tails.index(node.stop)
                parent.tails = parent.tails[:at] + parent.tails[at + 1 :]
            node = parent
