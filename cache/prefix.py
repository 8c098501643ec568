"""The prefix cache: where a sequence can resume, and what it leaves behind for others.

It holds no bytes. It asks for page copies, which ranks must make in order, before any later job.
Every job goes through one ordered lane on each rank, so a prefix can be found as soon as the work
that makes it is queued. The outside hears of it only through `announce`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from ..core.messages import CacheEvent, Cleared
from .host import HostTier
from .keys import UNIT, Chain, TokenChain
from .pool import Pool
from .request_blocks import Holding, PageCopy
from .tree import Checkpoint, Link, Node, Tree

Item = TypeVar("Item")


@dataclass(frozen=True)
class Match:
    """What is cached of a chain. It is good until the cache next changes."""

    point: Node | None = None  # the furthest at which every group can resume
    on_host: bool = False  # whether that point is
    device: Node | None = None  # how far the growing groups go, in each tier
    host: Node | None = None

    @property
    def position(self) -> int:
        return _stop(self.point)

    @property
    def reach(self) -> int:
        """How far the growing groups alone go."""
        return max(_stop(self.device), _stop(self.host))


@dataclass(eq=False)
class Claim:
    """One sequence's use of the cache, from `resume` to `release`."""

    chain: Chain
    holding: Holding
    worth: float = 0.0
    pinned: Node | None = None  # its deepest whole unit
    points: list[Node] = field(default_factory=list)  # that it resumed at or stored, in order


class PrefixCache:
    def __init__(
        self,
        pool: Pool,
        host_size: int = 0,
        watermark: float = 1.0,
        unit: int = UNIT,
        with_tokens: bool = False,
    ) -> None:
        self.pool, self.unit = pool, unit
        self._events: list[CacheEvent] = []
        self._copies: list[PageCopy] = []
        self._fresh: list[tuple[Tree, Node]] = []
        self._with_tokens = with_tokens
        self.device = Tree("device", pool, unit, self._events)
        self.host: HostTier | None = None
        if host_size:
            tree = Tree("host", Pool(pool.groups, host_size), unit, self._events)
            self.host = HostTier(tree, self.device, watermark, self._copies, self._fresh)

    @property
    def checkpointed(self) -> bool:
        """Whether some group does not grow, so that a prefix resumes only where it was stored."""
        return bool(self.device.bounded)

    @property
    def trees(self) -> list[Tree]:
        return [self.device, self.host.tree] if self.host else [self.device]

    def match(self, chain: Chain, limit: int) -> Match:
        """The most that is cached of a chain's first `limit` tokens."""
        points, ends = [], []
        for tree in self.trees:
            deepest = tree.deepest(chain, limit)
            points.append(point := tree.resumable(chain, deepest, limit))
            ends.append(max(deepest, point, key=_stop))
        on_host = _stop(points[-1]) > _stop(points[0])
        return Match(points[-1] if on_host else points[0], on_host, *ends)

    def shared(self, match: Match) -> int:
        """How many of a match's tokens lie in pages that sequences hold already."""
        if not (match.device and self.device.growing):
            return 0
        held = (node for node in match.device.lineage() if self.pool.is_held(node.pages[0]))
        return _stop(next(held, None))

    def resume(self, claim: Claim, match: Match, start: int, stop: int) -> bool:
        """Give an empty holding all that computing tokens [start, stop) needs, or else nothing.

        As a rule `start` is the match's position. If it lies beyond, the caller must fill in the
        growing groups from the match's reach on, and the others from its position on. With no
        tokens to compute, the pages are only to be read.
        """
        holding, held = claim.holding, []
        wanted: list[tuple[int, int, Tree, int]] = []  # group, block, and where its rows are
        for g in range(len(self.pool.groups)):
            shared, copied = self._sources(match, g, start, stop)
            holding.share(g, self.pool.groups[g].blocks(start, stop).start, shared)
            for block, tree, page in copied:
                tree.pool.hold(page)  # or making room might evict it
                held.append((tree.pool, page))
                wanted.append((g, block, tree, page))
        self._pin(claim, match.device)
        if grown := holding.grow(start, stop):
            for g, block, tree, page in wanted:
                size = self.pool.groups[g].page_bytes
                self._copies.append((tree.tier, page, "device", holding.page(g, block), size))
        for pool, page in held:
            pool.free(page)
        if not grown:
            holding.release()
            self.release(claim)
        elif match.point and not match.on_host:
            claim.points.append(match.point)
        elif match.point and self.host:
            self.host.touch(match.point, claim.worth)
        return grown

    def store(self, claim: Claim, position: int, last: bool = False, done: bool = False) -> None:
        """Let later sequences resume where this one's queued work ends, if there is room.

        Recurrent state must stand at exactly `position`. It is copied, unless this is the `last`
        use that the sequence makes of it. If every rank has `done` the work, it is announced now.
        """
        tree, chain = self.device, claim.chain
        whole = position - position % self.unit
        node = tree.deepest(chain, position) or tree.root(chain.keys[0])
        stops = range(node.stop + self.unit, whole + 1, self.unit)
        node = tree.extend(node, [self._link(chain, stop) for stop in stops], claim.holding)
        self._pin(claim, node)
        if position > whole:
            link = self._link(chain, position)
            node = tree.nodes.get(link[0]) or tree.extend(node, [link], claim.holding)
        node.pins += 1
        if node.stop and not tree.resumes(node):
            self._checkpoint(node, claim.holding, last)
        if node.stop and tree.resumes(node):
            if not node.ranked and (self.checkpointed or position > whole):
                tree.use([node], claim.worth)
            claim.points.append(node)
            if done:
                tree.announce(node)
            else:
                self._fresh.append((tree, node))
        tree.unpin(node)

    def release(self, claim: Claim) -> None:
        """Rank what a sequence has used and stored. Its holding is the caller's to release."""
        tree, pinned = self.device, claim.pinned
        points = [node for node in claim.points if tree.holds(node) and tree.resumes(node)]
        points = used = list(dict.fromkeys(reversed(points)))
        if pinned and not self.checkpointed:
            tails = [node for node in points if node.stop % self.unit]
            points, used = [*tails, pinned], [*tails, *pinned.lineage()]
        if used:
            tree.use(used, claim.worth)
        claim.pinned, claim.points = None, []
        if self.host and used:
            self.host.consider([node for node in points if node.stop])
        if pinned:
            tree.unpin(pinned)

    def copy_state(self, source: Holding, target: Holding) -> None:
        """Ask for a copy of each recurrent slot."""
        for g, group in enumerate(self.pool.groups):
            if group.in_place:
                pages = source.page(g, 0), target.page(g, 0)
                self._copies.append(("device", pages[0], "device", pages[1], group.page_bytes))

    def clear(self) -> None:
        """Evict from the device all that no sequence has pinned."""
        while self.device.evict():
            pass

    def take_copies(self) -> list[PageCopy]:
        return _take(self._copies)

    def take_fresh(self) -> list[tuple[Tree, Node]]:
        """What to `announce` once every rank has done all the work that was asked for so far."""
        return _take(self._fresh)

    def announce(self, fresh: list[tuple[Tree, Node]]) -> None:
        for tree, node in fresh:
            tree.announce(node)

    def take_events(self) -> list[CacheEvent]:
        return _take(self._events)

    def census(self) -> list[CacheEvent]:
        """Events that replace all those taken so far."""
        return [Cleared(), *(event for tree in self.trees for event in tree.census())]

    def _sources(
        self, match: Match, g: int, start: int, stop: int
    ) -> tuple[list[int], list[tuple[int, Tree, int]]]:
        """Of one group: the first pages, which are shared, and the next, which are copied."""
        group, host = self.pool.groups[g], self.trees[-1]
        if g in self.device.growing:
            end, near, far = min(match.reach, start), match.device, match.host
        elif group.in_place and match.position != start:
            return [], []
        else:
            end = match.position
            near, far = (None, match.point) if match.on_host else (match.point, None)
        if not end:
            return [], []
        first, last = group.blocks(start, stop).start, group.blocks(end, end).stop
        at_hand = _stop(near) >= end
        if at_hand and start == stop:
            unchanged = last
        else:  # the writer of a block that is not full may still be adding other rows to it
            unchanged = 0 if group.in_place else min(_stop(near), end) // group.block_size
        shared = self.device.pages(near, g, range(first, unchanged)) if near else []
        rest = range(max(first, unchanged), last)
        tree, node = (self.device, near) if at_hand else (host, far)
        assert node
        pages = tree.pages(node, g, rest)
        return shared, [(block, tree, page) for block, page in zip(rest, pages, strict=True)]

    def _checkpoint(self, node: Node, holding: Holding, last: bool) -> None:
        groups, spare = self.pool.groups, Holding(self.pool)
        if not spare.take([range(group.in_place and not last) for group in groups]):
            return
        if not last:
            self.copy_state(holding, spare)
        checkpoint: Checkpoint = {
            g: (spare if spare.held(g) else holding).pages(
                g, groups[g].blocks(node.stop, node.stop)
            )
            for g in self.device.bounded
        }
        self.device.attach(node, checkpoint)
        spare.release()

    def _pin(self, claim: Claim, node: Node | None) -> None:
        if node and node.stop % self.unit:
            node = node.parent
        if node and (not claim.pinned or node.stop > claim.pinned.stop):
            node.pins += 1
            if claim.pinned:
                self.device.unpin(claim.pinned)
            claim.pinned = node

    def _link(self, chain: Chain, stop: int) -> Link:
        if self._with_tokens and isinstance(chain, TokenChain):
            return chain.key(stop), stop, chain.tokens[(stop - 1) // self.unit * self.unit : stop]
        return chain.key(stop), stop, []


def _stop(node: Node | None) -> int:
    return node.stop if node else 0


def _take(items: list[Item]) -> list[Item]:
    taken = items.copy()
    items.clear()
    return taken
