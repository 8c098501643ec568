"""The prefixes that one tier holds: a tree of units, whose nodes keep pages of one pool.

A sequence only ever adds rows to a page. So a node may keep a page that its writer is still
filling, and the page of the deepest node in a block has all of that block's earlier rows.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ..core.messages import CacheEvent, Key, Removed, Stored, Tier
from .eviction import Ranking
from .keys import Chain
from .pool import Pool
from .request_blocks import Holding

# For each bounded group, the pages of the blocks that resuming at one position needs.
Checkpoint = dict[int, list[int]]
Link = tuple[Key, int, list[int]]  # a node's key, its stop, and its tokens if events carry them


@dataclass(eq=False, slots=True)
class Node:
    """The tokens from its parent's `stop` to its own: a unit, or less at the end of a text."""

    key: Key
    stop: int
    parent: Node | None = None
    pages: list[int] = field(default_factory=list)  # one for each growing group
    tokens: list[int] = field(default_factory=list)
    checkpoint: Checkpoint | None = None
    children: int = 0
    tails: tuple[int, ...] = ()  # the stops of the children that are short of a unit
    pins: int = 0
    ranked: bool = False
    announced: bool = False
    checkpoint_announced: bool = False

    def lineage(self, above: int = 0) -> Iterator[Node]:
        """Itself and its ancestors, deepest first, while they end above a position."""
        node = self
        while node.parent and node.stop > above:
            yield node
            node = node.parent


class Tree:
    """A node lives while it is ranked, is pinned, or has a child.

    So eviction never takes a page from under a checkpoint that stays: it takes the checkpoint, and
    with it whatever nothing else needs.
    """

    def __init__(self, tier: Tier, pool: Pool, unit: int, events: list[CacheEvent]) -> None:
        self.tier: Tier = tier
        self.pool, self.unit = pool, unit
        reaches = [group.geometry.reach for group in pool.groups]
        self.growing = tuple(g for g, reach in enumerate(reaches) if reach == "full")
        self.bounded = tuple(g for g, reach in enumerate(reaches) if reach != "full")
        self.nodes: dict[Key, Node] = {}
        self.ranking: Ranking[Key] = Ranking()
        self.before_eviction: Callable[[Node], None] = lambda _: None
        self._events = events
        pool.evict = self.evict

    def deepest(self, chain: Chain, limit: int) -> Node | None:
        """The last whole unit of a chain that is here, up to a position."""
        keys, nodes = chain.keys, self.nodes
        depths = range(limit // self.unit + 1)
        count = bisect.bisect_left(depths, True, key=lambda depth: keys[depth] not in nodes)
        return nodes[keys[count - 1]] if count else None

    def resumable(self, chain: Chain, deepest: Node | None, limit: int) -> Node | None:
        """The furthest point, up to `limit`, at which every group can resume."""
        node = deepest
        while node:
            for stop in sorted(set(node.tails), reverse=True) if node.tails else ():
                tail = self.nodes.get(chain.key(stop)) if stop <= limit else None
                if tail and self.resumes(tail):
                    return tail
            if node.stop and self.resumes(node):
                return node
            node = node.parent
        return None

    def resumes(self, node: Node) -> bool:
        return node.checkpoint is not None or not self.bounded

    def pages(self, node: Node, group: int, blocks: range) -> list[int]:
        """Of some blocks of one group, on the way to a node."""
        if not blocks:
            return []
        own = self.pool.groups[group]
        if group in self.bounded:
            assert node.checkpoint
            first = own.blocks(node.stop, node.stop).start
            return node.checkpoint[group][blocks.start - first : blocks.stop - first]
        column, found = self.growing.index(group), {}
        for ancestor in node.lineage(blocks.start * own.block_size):
            found.setdefault((ancestor.stop - 1) // own.block_size, ancestor.pages[column])
        return [found[block] for block in blocks]

    def root(self, key: Key) -> Node:
        """Extend or pin it at once, or it would stay for good."""
        return self.nodes.setdefault(key, Node(key, 0, announced=True))

    def extend(self, node: Node, links: Iterable[Link], holding: Holding) -> Node:
        """Add a run of nodes, which keep a holding's pages. Rank or pin the last, at once."""
        for key, stop, tokens in links:
            child = self.nodes[key] = Node(key, stop, node, tokens=tokens)
            node.children += 1
            if stop % self.unit:
                node.tails += (stop,)
            for column, g in enumerate(self.growing):
                size = self.pool.groups[g].block_size
                page = holding.page(g, (stop - 1) // size)
                self.pool.keep(page)
                child.pages.append(page)
                # Or each turn of a chat would leave one more copy of a large block's first rows.
                for earlier in node.lineage((stop - 1) // size * size):
                    if earlier.pages[column] == page:
                        break
                    self.pool.keep(page)
                    self.pool.drop(earlier.pages[column])
                    earlier.pages[column] = page
            node = child
        return node

    def attach(self, node: Node, checkpoint: Checkpoint) -> None:
        assert node.checkpoint is None, "a checkpoint never changes"
        node.checkpoint = checkpoint
        for pages in checkpoint.values():
            for page in pages:
                self.pool.keep(page)

    def use(self, nodes: list[Node], worth: float) -> None:
        """Rank points that a sequence could resume at. They come deepest first."""
        for node in nodes:
            node.ranked = True
        # Where every unit resumes, a short one saves a few tokens at the price of a page.
        short = 0 if self.bounded else sum(node.stop % self.unit > 0 for node in nodes)
        keys = [node.key for node in nodes]
        self.ranking.use(keys[:short], worth - 1)
        self.ranking.use(keys[short:], worth)

    def holds(self, node: Node) -> bool:
        return self.nodes.get(node.key) is node

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        self._prune(node)

    def evict(self) -> bool:
        """Give up the least valuable point, if there is any. That need not free a page."""
        if (key := self.ranking.first()) is None:
            return False
        node = self.nodes[key]
        self.before_eviction(node)
        self.ranking.discard(key)
        node.ranked = False
        if node.checkpoint is not None:
            for pages in node.checkpoint.values():
                for page in pages:
                    self.pool.drop(page)
            if node.checkpoint_announced:
                self._removed(node, self.bounded)
            node.checkpoint, node.checkpoint_announced = None, False
        self._prune(node)
        return True

    def announce(self, node: Node) -> None:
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
            self._events.append(self._stored(run[::-1], self.growing))
        if node.checkpoint is not None and not node.checkpoint_announced:
            node.checkpoint_announced = True
            self._events.append(self._stored([node], self.bounded))

    def census(self) -> list[CacheEvent]:
        """Events that tell a newcomer all that has been announced."""
        known = [node for node in self.nodes.values() if node.announced and node.parent]
        runs: list[list[Node]] = []
        for node in known:  # a parent comes before its children
            if not runs or runs[-1][-1] is not node.parent:
                runs.append([])
            runs[-1].append(node)
        return [self._stored(run, self.growing) for run in runs] + [
            self._stored([node], self.bounded) for node in known if node.checkpoint_announced
        ]

    def _stored(self, run: list[Node], groups: tuple[int, ...]) -> CacheEvent:
        parent = run[0].parent
        assert parent
        keys, tokens = [n.key for n in run], [token for n in run for token in n.tokens]
        return Stored(parent.key, parent.stop, run[-1].stop, keys, groups, self.tier, tokens)

    def _removed(self, node: Node, groups: tuple[int, ...]) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, Removed) and (last.groups, last.tier) == (groups, self.tier):
            last.keys.append(node.key)
        else:
            self._events.append(Removed([node.key], groups, self.tier))

    def _prune(self, node: Node) -> None:
        while not (node.ranked or node.pins or node.children):
            del self.nodes[node.key]
            for page in node.pages:
                self.pool.drop(page)
            if not (parent := node.parent):
                return
            if node.announced:
                self._removed(node, self.growing)
            parent.children -= 1
            if node.stop % self.unit:
                at = parent.tails.index(node.stop)
                parent.tails = parent.tails[:at] + parent.tails[at + 1 :]
            node = parent
