"""The prefix cache: where a sequence can resume, and what it leaves behind for others.

It holds no bytes. It asks for page copies, which ranks must make in order, before any later job.
Every job goes through one ordered lane on each rank, so a prefix can be found as soon as the work
that makes it is queued. The outside hears of it only through `announce`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from ..core.messages import AllBlocksCleared, CacheEvent
from .host import HostTier
from .keys import UNIT, KeyChain, TokenChain
from .pool import PagePool
from .request_blocks import PageCopy, RequestBlocks
from .tree import NodeSpec, PrefixNode, PrefixTree, SavedState

Item = TypeVar("Item")


@dataclass(frozen=True)
class CacheMatch:
    """What is cached of a chain. It is good until the cache next changes."""

    resume_node: PrefixNode | None = None  # the furthest at which every group can resume
    on_host: bool = False  # whether that point is
    device_node: PrefixNode | None = None  # how far the growing groups go, in each tier
    host_node: PrefixNode | None = None

    @property
    def position(self) -> int:
        return _stop(self.resume_node)

    @property
    def full_length(self) -> int:
        """How far the growing groups alone go."""
        return max(_stop(self.device_node), _stop(self.host_node))


@dataclass(eq=False)
class CacheHandle:
    """One sequence's use of the cache, from `resume` to `release`."""

    chain: KeyChain
    req_blocks: RequestBlocks
    retention_priority: float = 0.0
    pinned: PrefixNode | None = None  # its deepest whole unit
    resume_nodes: list[PrefixNode] = field(
        default_factory=list
    )  # that it resumed at or stored, in order


class PrefixCache:
    def __init__(
        self,
        pool: PagePool,
        host_size: int = 0,
        watermark: float = 1.0,
        unit: int = UNIT,
        with_tokens: bool = False,
    ) -> None:
        self.pool, self.unit = pool, unit
        self._events: list[CacheEvent] = []
        self._copies: list[PageCopy] = []
        self._fresh: list[tuple[PrefixTree, PrefixNode]] = []
        self._with_tokens = with_tokens
        self.device = PrefixTree("device", pool, unit, self._events)
        self.host: HostTier | None = None
        if host_size:
            tree = PrefixTree("host", PagePool(pool.groups, host_size), unit, self._events)
            self.host = HostTier(tree, self.device, watermark, self._copies, self._fresh)

    @property
    def has_stateful_groups(self) -> bool:
        """Whether some group does not grow, so that a prefix resumes only where it was stored."""
        return bool(self.device.stateful_groups)

    @property
    def trees(self) -> list[PrefixTree]:
        return [self.device, self.host.tree] if self.host else [self.device]

    def match(self, chain: KeyChain, limit: int) -> CacheMatch:
        """The most that is cached of a chain's first `limit` tokens."""
        points, ends = [], []
        for tree in self.trees:
            deepest = tree.find_deepest(chain, limit)
            points.append(point := tree.find_resume_node(chain, deepest, limit))
            ends.append(max(deepest, point, key=_stop))
        on_host = _stop(points[-1]) > _stop(points[0])
        return CacheMatch(points[-1] if on_host else points[0], on_host, *ends)

    def count_shared_tokens(self, match: CacheMatch) -> int:
        """How many of a match's tokens lie in pages that sequences hold already."""
        if not (match.device_node and self.device.full_groups):
            return 0
        held = (
            node for node in match.device_node.path_to_root() if self.pool.is_held(node.pages[0])
        )
        return _stop(next(held, None))

    def resume(self, cache_handle: CacheHandle, match: CacheMatch, start: int, stop: int) -> bool:
        """Give an empty holding all that computing tokens [start, stop) needs, or else nothing.

        As a rule `start` is the match's position. If it lies beyond, the caller must fill in the
        growing groups from the match's reach on, and the others from its position on. With no
        tokens to compute, the pages are only to be read.
        """
        req_blocks, held = cache_handle.req_blocks, []
        wanted: list[tuple[int, int, PrefixTree, int]] = []  # group, block, and where its rows are
        for g in range(len(self.pool.groups)):
            shared, copied = self._sources(match, g, start, stop)
            req_blocks.share(g, self.pool.groups[g].blocks(start, stop).start, shared)
            for block, tree, page in copied:
                tree.pool.hold(page)  # or making room might evict it
                held.append((tree.pool, page))
                wanted.append((g, block, tree, page))
        self._pin(cache_handle, match.device_node)
        if grown := req_blocks.allocate(start, stop):
            for g, block, tree, page in wanted:
                size = self.pool.groups[g].page_bytes
                self._copies.append((tree.tier, page, "device", req_blocks.page(g, block), size))
        for pool, page in held:
            pool.free(page)
        if not grown:
            req_blocks.release()
            self.release(cache_handle)
        elif match.resume_node and not match.on_host:
            cache_handle.resume_nodes.append(match.resume_node)
        elif match.resume_node and self.host:
            self.host.touch(match.resume_node, cache_handle.retention_priority)
        return grown

    def store(
        self, cache_handle: CacheHandle, position: int, last: bool = False, done: bool = False
    ) -> None:
        """Let later sequences resume where this one's queued work ends, if there is room.

        Recurrent state must stand at exactly `position`. It is copied, unless this is the `last`
        use that the sequence makes of it. If every rank has `done` the work, it is announced now.
        """
        tree, chain = self.device, cache_handle.chain
        whole = position - position % self.unit
        node = tree.find_deepest(chain, position) or tree.root(chain.keys[0])
        stops = range(node.stop + self.unit, whole + 1, self.unit)
        node = tree.extend(
            node, [self._link(chain, stop) for stop in stops], cache_handle.req_blocks
        )
        self._pin(cache_handle, node)
        if position > whole:
            link = self._link(chain, position)
            node = tree.nodes.get(link[0]) or tree.extend(node, [link], cache_handle.req_blocks)
        node.num_pins += 1
        if node.stop and not tree.can_resume_at(node):
            self._checkpoint(node, cache_handle.req_blocks, last)
        if node.stop and tree.can_resume_at(node):
            if not node.queued and (self.has_stateful_groups or position > whole):
                tree.use([node], cache_handle.retention_priority)
            cache_handle.resume_nodes.append(node)
            if done:
                tree.announce(node)
            else:
                self._fresh.append((tree, node))
        tree.unpin(node)

    def release(self, cache_handle: CacheHandle) -> None:
        """Rank what a sequence has used and stored. Its holding is the caller's to release."""
        tree, pinned = self.device, cache_handle.pinned
        points = [
            node
            for node in cache_handle.resume_nodes
            if tree.holds(node) and tree.can_resume_at(node)
        ]
        points = used = list(dict.fromkeys(reversed(points)))
        if pinned and not self.has_stateful_groups:
            tails = [node for node in points if node.stop % self.unit]
            points, used = [*tails, pinned], [*tails, *pinned.path_to_root()]
        if used:
            tree.use(used, cache_handle.retention_priority)
        cache_handle.pinned, cache_handle.resume_nodes = None, []
        if self.host and used:
            self.host.consider([node for node in points if node.stop])
        if pinned:
            tree.unpin(pinned)

    def copy_state(self, source: RequestBlocks, target: RequestBlocks) -> None:
        """Ask for a copy of each recurrent slot."""
        for g, group in enumerate(self.pool.groups):
            if group.is_recurrent:
                pages = source.page(g, 0), target.page(g, 0)
                self._copies.append(("device", pages[0], "device", pages[1], group.page_bytes))

    def clear(self) -> None:
        """Evict from the device all that no sequence has pinned."""
        while self.device.evict():
            pass

    def take_copies(self) -> list[PageCopy]:
        return _take(self._copies)

    def take_unannounced(self) -> list[tuple[PrefixTree, PrefixNode]]:
        """What to `announce` once every rank has done all the work that was asked for so far."""
        return _take(self._fresh)

    def announce(self, nodes: list[tuple[PrefixTree, PrefixNode]]) -> None:
        for tree, node in nodes:
            tree.announce(node)

    def take_events(self) -> list[CacheEvent]:
        return _take(self._events)

    def resync_events(self) -> list[CacheEvent]:
        """Events that replace all those taken so far."""
        return [
            AllBlocksCleared(),
            *(event for tree in self.trees for event in tree.resync_events()),
        ]

    def _sources(
        self, match: CacheMatch, g: int, start: int, stop: int
    ) -> tuple[list[int], list[tuple[int, PrefixTree, int]]]:
        """Of one group: the first pages, which are shared, and the next, which are copied."""
        group, host = self.pool.groups[g], self.trees[-1]
        if g in self.device.full_groups:
            end, near, far = min(match.full_length, start), match.device_node, match.host_node
        elif group.is_recurrent and match.position != start:
            return [], []
        else:
            end = match.position
            near, far = (None, match.resume_node) if match.on_host else (match.resume_node, None)
        if not end:
            return [], []
        first, last = group.blocks(start, stop).start, group.blocks(end, end).stop
        at_hand = _stop(near) >= end
        if at_hand and start == stop:
            unchanged = last
        else:  # the writer of a block that is not full may still be adding other rows to it
            unchanged = 0 if group.is_recurrent else min(_stop(near), end) // group.block_size
        shared = self.device.pages(near, g, range(first, unchanged)) if near else []
        rest = range(max(first, unchanged), last)
        tree, node = (self.device, near) if at_hand else (host, far)
        assert node
        pages = tree.pages(node, g, rest)
        return shared, [(block, tree, page) for block, page in zip(rest, pages, strict=True)]

    def _checkpoint(self, node: PrefixNode, req_blocks: RequestBlocks, last: bool) -> None:
        groups, spare = self.pool.groups, RequestBlocks(self.pool)
        if not spare.allocate_blocks([range(group.is_recurrent and not last) for group in groups]):
            return
        if not last:
            self.copy_state(req_blocks, spare)
        checkpoint: SavedState = {
            g: (spare if spare.held_blocks(g) else req_blocks).pages(
                g, groups[g].blocks(node.stop, node.stop)
            )
            for g in self.device.stateful_groups
        }
        self.device.attach_state(node, checkpoint)
        spare.release()

    def _pin(self, claim: CacheHandle, node: PrefixNode | None) -> None:
        if node and node.stop % self.unit:
            node = node.parent
        if node and (not claim.pinned or node.stop > claim.pinned.stop):
            node.num_pins += 1
            if claim.pinned:
                self.device.unpin(claim.pinned)
            claim.pinned = node

    def _link(self, chain: KeyChain, stop: int) -> NodeSpec:
        if self._with_tokens and isinstance(chain, TokenChain):
            return chain.key(stop), stop, chain.tokens[(stop - 1) // self.unit * self.unit : stop]
        return chain.key(stop), stop, []


def _stop(node: PrefixNode | None) -> int:
    return node.stop if node else 0


def _take(items: list[Item]) -> list[Item]:
    taken = items.copy()
    items.clear()
    return taken
