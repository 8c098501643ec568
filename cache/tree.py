"""The prefixes in one cache tier, as a tree with a node for each unit of tokens.

A request only ever appends rows to a page. So a node may keep a page that its writer is still
filling, and the page of the deepest node in a block has all of that block's earlier rows.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..core.messages import BlockRemoved, BlockStored, CacheEvent, Key, Tier
from .eviction import EvictionQueue
from .keys import KeyChain
from .pool import PagePool
from .request_blocks import RequestBlocks

# For each stateful group, the pages that a request needs to resume at one position.
SavedState = dict[int, list[int]]
# A new node's key, its stop, and its tokens if events carry them.
NodeSpec = tuple[Key, int, list[int]]


@dataclass(eq=False, slots=True)
class PrefixNode:
    """The tokens from the parent's `stop` to this node's: a whole unit, or a shorter tail."""

    key: Key
    stop: int
    parent: PrefixNode | None = None
    pages: list[int] = field(default_factory=list)  # one for each full group
    tokens: list[int] = field(default_factory=list)
    saved_state: SavedState | None = None
    # These five describe the saved state, and retention.py sets them.
    worth: float = 1.0
    is_spare: bool = False  # whether it is only periodic, or a later turn has left a newer one
    num_continuations: int = 0  # the prompts that have gone on from it
    last_continuation: Key | None = None  # the key of the last of those prompts
    # The keys of the states that the same request stored, such as the one at its answer's end.
    turn_keys: Sequence[Key] = ()
    num_children: int = 0
    tails: tuple[int, ...] = ()  # the stops of the children that are shorter than a unit
    num_pins: int = 0
    queued: bool = False  # whether the node is in the eviction queue
    announced: bool = False  # whether a BlockStored event has reported its pages
    state_announced: bool = False  # the same, for its saved state

    @property
    def is_fork(self) -> bool:
        return self.num_continuations > 1

    def path_to_root(self, above: int = 0) -> Iterator[PrefixNode]:
        """Yield this node and its ancestors, deepest first, while they end after `above`."""
        node = self
        while node.parent and node.stop > above:
            yield node
            node = node.parent


class PrefixTree:
    """One tier's prefixes. A node lives while it is in the eviction queue, pinned, or a parent.

    Eviction therefore never removes a page that a remaining saved state depends on. It removes a
    saved state first, and then the nodes that nothing else needs.
    """

    def __init__(self, tier: Tier, pool: PagePool, unit: int, events: list[CacheEvent]) -> None:
        self.tier: Tier = tier
        self.pool = pool
        self.unit = unit
        reaches = [group.spec.reach for group in pool.groups]
        self.full_groups = tuple(i for i, reach in enumerate(reaches) if reach == "full")
        self.stateful_groups = tuple(i for i, reach in enumerate(reaches) if reach != "full")
        self.nodes: dict[Key, PrefixNode] = {}
        self.eviction_queue: EvictionQueue[Key] = EvictionQueue(lambda: pool.occupancy)
        self.before_eviction: Callable[[PrefixNode], None] = lambda _: None
        self._events = events
        pool.evict = self.evict

    def find_deepest(self, chain: KeyChain, limit: int) -> PrefixNode | None:
        """Return the node of a chain's last whole unit in this tree, within `limit` tokens."""
        keys = chain.keys
        nodes = self.nodes
        depths = range(limit // self.unit + 1)
        num_present = bisect.bisect_left(depths, True, key=lambda depth: keys[depth] not in nodes)
        return nodes[keys[num_present - 1]] if num_present else None

    def find_resume_node(
        self, chain: KeyChain, deepest: PrefixNode | None, limit: int
    ) -> PrefixNode | None:
        """Return a chain's last node, within `limit` tokens, at which every group can resume."""
        node = deepest
        while node:
            if node.tails:
                for stop in sorted(set(node.tails), reverse=True):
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
        """Return the pages of a group's `blocks`, for the prefix that ends at `node`."""
        if not blocks:
            return []
        cache_group = self.pool.groups[group]
        if group in self.stateful_groups:
            assert node.saved_state
            first_block = cache_group.blocks(node.stop, node.stop).start
            return node.saved_state[group][blocks.start - first_block : blocks.stop - first_block]
        column = self.full_groups.index(group)
        block_size = cache_group.block_size
        page_by_block: dict[int, int] = {}
        for ancestor in node.path_to_root(above=blocks.start * block_size):
            page_by_block.setdefault((ancestor.stop - 1) // block_size, ancestor.pages[column])
        return [page_by_block[block] for block in blocks]

    def root(self, key: Key) -> PrefixNode:
        """Return the root with this key. Extend or pin a new root at once, or it is never freed."""
        return self.nodes.setdefault(key, PrefixNode(key, 0, announced=True))

    def extend(
        self, node: PrefixNode, specs: Iterable[NodeSpec], req_blocks: RequestBlocks
    ) -> PrefixNode:
        """Add a path below `node`, whose nodes keep a request's pages, and return its last node.

        Pin that node or put it in the eviction queue at once, or it is never freed.
        """
        for key, stop, tokens in specs:
            child = PrefixNode(key, stop, parent=node, tokens=tokens)
            self.nodes[key] = child
            node.num_children += 1
            if stop % self.unit:
                node.tails += (stop,)
            for column, group in enumerate(self.full_groups):
                block_size = self.pool.groups[group].block_size
                block = (stop - 1) // block_size
                page = req_blocks.page(group, block)
                self.pool.keep(page)
                child.pages.append(page)
                # Move the block's earlier nodes to this page too. Otherwise each turn of a chat
                # would leave behind one more copy of a large block's first rows.
                for earlier in node.path_to_root(above=block * block_size):
                    if earlier.pages[column] == page:
                        break
                    self.pool.keep(page)
                    self.pool.drop(earlier.pages[column], is_eviction=False)
                    earlier.pages[column] = page
            node = child
        return node

    def attach_state(self, node: PrefixNode, state: SavedState) -> None:
        assert node.saved_state is None, "a saved state never changes"
        node.saved_state = state
        for pages in state.values():
            for page in pages:
                self.pool.keep(page)

    def use(self, nodes: list[PrefixNode], retention_priority: float) -> None:
        """Record a use of nodes at which a request can resume. They come deepest first."""
        for node in nodes:
            node.queued = True
        if self.stateful_groups:
            for node in nodes:
                if node.is_spare:
                    self.eviction_queue.demote(node.key)
                else:
                    self.eviction_queue.use([node.key], retention_priority, node.worth)
            return
        # If every unit can be resumed at, a tail costs a page and saves only a few tokens, so it is
        # evicted one turnover sooner.
        num_tails = sum(node.stop % self.unit > 0 for node in nodes)
        keys = [node.key for node in nodes]
        self.eviction_queue.use(keys[:num_tails], retention_priority - 1)
        self.eviction_queue.use(keys[num_tails:], retention_priority)

    def demote(self, node: PrefixNode) -> None:
        """Make a spare of a node that is in the eviction queue."""
        node.is_spare = node.saved_state is not None
        self.eviction_queue.demote(node.key)

    def holds(self, node: PrefixNode) -> bool:
        return self.nodes.get(node.key) is node

    def unpin(self, node: PrefixNode) -> None:
        node.num_pins -= 1
        self._prune(node)

    def evict(self) -> bool:
        """Evict the least valuable node, which may free no page. Return False if there is none."""
        key = self.eviction_queue.next_victim(self._is_in_use)
        if key is None:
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
                self._emit_removed(node, self.stateful_groups)
            node.saved_state = None
            node.is_spare = False
            node.num_continuations = 0
            node.last_continuation = None
            node.turn_keys = ()
            node.state_announced = False
        self._prune(node)
        return True

    def _is_in_use(self, key: Key) -> bool:
        """Whether a node is a saved state that keeps a long part of a running request's prefix.

        Evicting it would free only the state, and yet lose that part once the request ends.
        """
        node = self.nodes[key]
        saves_its_own_size = node.worth > 0.5
        if node.saved_state is None or not node.pages or not saves_its_own_size:
            return False
        return self.pool.is_held(node.pages[0])

    def announce(self, node: PrefixNode) -> None:
        """Queue BlockStored events for a node and its ancestors, which every rank now has."""
        if not self.holds(node):
            return
        path = []
        ancestor = node
        while not ancestor.announced:
            assert ancestor.parent
            ancestor.announced = True
            path.append(ancestor)
            ancestor = ancestor.parent
        if path:
            self._events.append(self._stored_event(path[::-1], self.full_groups))
        if node.saved_state is not None and not node.state_announced:
            node.state_announced = True
            self._events.append(self._stored_event([node], self.stateful_groups))

    def resync_events(self) -> list[CacheEvent]:
        """Return events that tell a new subscriber everything that has been announced."""
        announced = [node for node in self.nodes.values() if node.announced and node.parent]
        paths: list[list[PrefixNode]] = []
        for node in announced:  # a parent comes before its children
            if not paths or paths[-1][-1] is not node.parent:
                paths.append([])
            paths[-1].append(node)
        events = [self._stored_event(path, self.full_groups) for path in paths]
        for node in announced:
            if node.state_announced:
                events.append(self._stored_event([node], self.stateful_groups))
        return events

    def _stored_event(self, path: list[PrefixNode], groups: tuple[int, ...]) -> CacheEvent:
        parent = path[0].parent
        assert parent
        return BlockStored(
            parent=parent.key,
            start=parent.stop,
            stop=path[-1].stop,
            keys=[node.key for node in path],
            groups=groups,
            tier=self.tier,
            tokens=[token for node in path for token in node.tokens],
        )

    def _emit_removed(self, node: PrefixNode, groups: tuple[int, ...]) -> None:
        last = self._events[-1] if self._events else None
        if isinstance(last, BlockRemoved) and last.groups == groups and last.tier == self.tier:
            last.keys.append(node.key)
        else:
            self._events.append(BlockRemoved([node.key], groups, self.tier))

    def _prune(self, node: PrefixNode) -> None:
        """Remove a node if nothing needs it, and then each ancestor that this leaves unneeded."""
        while not (node.queued or node.num_pins or node.num_children):
            del self.nodes[node.key]
            for page in node.pages:
                self.pool.drop(page)
            parent = node.parent
            if not parent:
                return
            if node.announced:
                self._emit_removed(node, self.full_groups)
            parent.num_children -= 1
            if node.stop % self.unit:
                index = parent.tails.index(node.stop)
                parent.tails = parent.tails[:index] + parent.tails[index + 1 :]
            node = parent
