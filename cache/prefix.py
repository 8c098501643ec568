"""The prefix cache finds where a request can resume, and keeps what it computed for later ones.

The cache holds no bytes. It queues page copies, which the ranks must make in order, before any
later job. Each rank runs its jobs through one ordered device queue, so a prefix can be matched as
soon as the step that computes it is queued. The router hears of it only after `announce`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from ..core.messages import AllBlocksCleared, CacheEvent, Key
from .host import HostTier
from .keys import UNIT, KeyChain, TokenChain
from .pool import PagePool
from .request_blocks import PageCopy, RequestBlocks
from .retention import (
    demote_branch,
    demote_outdated,
    find_backing_state,
    rate_resumed_state,
    rate_stored_state,
    state_cost_in_tokens,
)
from .save_points import StateSavePoints
from .tree import NodeSpec, PrefixNode, PrefixTree, SavedState

Item = TypeVar("Item")


@dataclass(frozen=True)
class CacheMatch:
    """How much of a request's tokens is cached. It is valid until the cache next changes."""

    resume_node: PrefixNode | None = None  # the deepest node at which every group can resume
    on_host: bool = False  # whether `resume_node` is in the host tier
    device_node: PrefixNode | None = None  # the deepest match of the full groups, on the device
    host_node: PrefixNode | None = None  # the same, in the host tier

    @property
    def position(self) -> int:
        """The position at which every group can resume."""
        return _stop(self.resume_node)

    @property
    def full_length(self) -> int:
        """The number of tokens that the full groups have cached, which may exceed `position`."""
        return max(_stop(self.device_node), _stop(self.host_node))


@dataclass(eq=False)
class CacheHandle:
    """One request's use of the prefix cache, from `resume` to `release`."""

    chain: KeyChain
    req_blocks: RequestBlocks
    retention_priority: float = 0.0
    save_points: StateSavePoints = field(default_factory=StateSavePoints)
    stored_keys: list[Key] = field(default_factory=list)  # of the states that it has stored
    moves_away: bool = False  # whether the request exports a prefix that a peer takes over
    # Whether it restores a snapshot's record. Records come in the order of their eviction, so the
    # state is not rated again, and the prefix that it builds on does not count as used.
    restores: bool = False
    pinned: PrefixNode | None = None  # the node of the request's last whole cached unit
    # The nodes that the request resumed at or stored, in order.
    resume_nodes: list[PrefixNode] = field(default_factory=list)
    # From `reserve_state` until `store`, by position: the pages to which a step writes recurrent
    # state. An entry has no pages if they were not needed, or did not fit.
    reserved_states: dict[int, RequestBlocks] = field(default_factory=dict)


class PrefixCache:
    """A worker's prefix cache: a tree over the device's pool, and optionally a host tier."""

    def __init__(
        self,
        pool: PagePool,
        host_size: int = 0,
        watermark: float = 1.0,
        unit: int = UNIT,
        with_tokens: bool = False,
    ) -> None:
        """`with_tokens` makes BlockStored events carry token ids."""
        self.pool = pool
        self.unit = unit
        self._events: list[CacheEvent] = []
        self._copies: list[PageCopy] = []
        self._unannounced: list[tuple[PrefixTree, PrefixNode]] = []
        self._with_tokens = with_tokens
        self.device = PrefixTree("device", pool, unit, self._events)
        self.host: HostTier | None = None
        if host_size:
            self.host = HostTier(
                tree=PrefixTree("host", PagePool(pool.groups, host_size), unit, self._events),
                device=self.device,
                watermark=watermark,
                copies=self._copies,
                unannounced=self._unannounced,
            )

    @property
    def has_stateful_groups(self) -> bool:
        """Whether a group is windowed or recurrent, so that resuming needs a saved state."""
        return bool(self.device.stateful_groups)

    @property
    def trees(self) -> list[PrefixTree]:
        return [self.device, self.host.tree] if self.host else [self.device]

    def match(self, chain: KeyChain, limit: int) -> CacheMatch:
        """Find the longest cached prefix of a chain's first `limit` tokens."""
        device_resume, device_node = _match_in_tree(self.device, chain, limit)
        if not self.host:
            return CacheMatch(resume_node=device_resume, device_node=device_node)
        host_resume, host_node = _match_in_tree(self.host.tree, chain, limit)
        on_host = _stop(host_resume) > _stop(device_resume)
        return CacheMatch(
            resume_node=host_resume if on_host else device_resume,
            on_host=on_host,
            device_node=device_node,
            host_node=host_node,
        )

    def touch(self, match: CacheMatch, retention_priority: float) -> None:
        """Record a use of a queued request's hit, so that those ahead of it do not evict that."""
        node = match.resume_node
        if node and match.on_host and self.host:
            self.host.touch(node, retention_priority)
        elif node:
            # This one node is enough, since no node is evicted while a deeper one remains.
            self.device.use([node], retention_priority)

    def count_shared_tokens(self, match: CacheMatch) -> int:
        """Count a match's tokens that are in pages which other requests already hold."""
        if match.device_node and self.device.full_groups:
            for node in match.device_node.path_to_root():
                if self.pool.is_held(node.pages[0]):
                    return node.stop
        return 0

    def count_host_tokens(self, match: CacheMatch) -> int:
        """Count the tokens of a hit in proportion to the bytes that the host tier supplies."""
        if not match.on_host:
            return 0
        position = match.position
        num_on_device = min(position, _stop(match.device_node)) if self.device.full_groups else 0
        size_in_tokens = position + state_cost_in_tokens(self.pool.groups)
        return max(1, round(position * (1 - num_on_device / size_in_tokens)))

    def resume(self, cache_handle: CacheHandle, match: CacheMatch, start: int, stop: int) -> bool:
        """Give a request that has no pages all that it needs to compute tokens [start, stop).

        If there is no room, the request gets nothing and False is returned.

        `start` is usually `match.position`. If it is later, the caller must fill in the full groups
        from `match.full_length` on, and the stateful groups from `match.position` on. If `start`
        equals `stop`, the pages may only be read.
        """
        req_blocks = cache_handle.req_blocks
        to_copy: list[tuple[int, int, PrefixTree, int]] = []  # group, block, source tree and page
        for index, group in enumerate(self.pool.groups):
            shared, copied = self._find_source_pages(match, index, start, stop)
            req_blocks.share(index, group.blocks(start, stop).start, shared)
            for block, tree, page in copied:
                tree.pool.hold(page)  # or making room might evict it
                to_copy.append((index, block, tree, page))
        self._pin(cache_handle, match.device_node)

        allocated = req_blocks.allocate(start, stop)
        for index, block, tree, page in to_copy:
            if allocated:
                target = req_blocks.page(index, block)
                page_bytes = self.pool.groups[index].page_bytes
                self._copies.append((tree.tier, page, "device", target, page_bytes))
            tree.pool.free(page)

        if not allocated:
            req_blocks.release()
            self.release(cache_handle)
            return False
        if cache_handle.restores:
            return True
        if match.resume_node and not match.on_host:
            self._record_resume(cache_handle, match.resume_node, goes_on=start < stop)
        elif match.resume_node and self.host:
            self.host.touch(match.resume_node, cache_handle.retention_priority)
        return True

    def reserve_state(self, cache_handle: CacheHandle, position: int) -> list[tuple[int, int]]:
        """Prepare to `store` a position in the middle of the request's next step.

        Returns each recurrent group with the page to which the step must write its state there, or
        nothing if the cache has that state already, or has no room for it.
        """
        state = RequestBlocks(self.pool)
        cache_handle.reserved_states[position] = state
        node = self.device.nodes.get(cache_handle.chain.key(position))
        is_cached = node is not None and self.device.can_resume_at(node)
        if not is_cached and self._make_room_for_state(cache_handle, position):
            state.allocate_state()
        return [(group, page) for group, _, page in state.take_table_updates()]

    def store(
        self, cache_handle: CacheHandle, position: int, last: bool = False, done: bool = False
    ) -> None:
        """Let later requests resume at `position`, which this request's queued work reaches.

        Unless `reserve_state` was called, recurrent state must be at exactly `position`. It is
        copied if there is room, but if this is the request's `last` use of it, the cache takes the
        page itself. If every rank has already `done` the work, the prefix is announced at once.
        """
        tree = self.device
        chain = cache_handle.chain
        req_blocks = cache_handle.req_blocks
        aligned = position - position % self.unit
        node = tree.find_deepest(chain, position) or tree.root(chain.keys[0])
        stops = range(node.stop + self.unit, aligned + 1, self.unit)
        node = tree.extend(node, [self._node_spec(chain, stop) for stop in stops], req_blocks)
        self._pin(cache_handle, node)
        if position > aligned:
            tail = self._node_spec(chain, position)
            node = tree.nodes.get(tail[0]) or tree.extend(node, [tail], req_blocks)

        node.num_pins += 1  # or making room for the saved state might evict it
        reserved = cache_handle.reserved_states.pop(position, None)
        if node.stop and not tree.can_resume_at(node):
            if reserved is None:
                if last or self._make_room_for_state(cache_handle, position):
                    self._save_current_state(node, req_blocks, last)
            elif reserved.num_pages:
                self._attach_state(node, req_blocks, recurrent_state=reserved)
        if reserved:
            reserved.release()
        if node.stop and tree.can_resume_at(node):
            if self.has_stateful_groups and not cache_handle.restores:
                rate_stored_state(tree, node, chain, cache_handle.save_points, is_last=last)
                if not node.is_spare:
                    cache_handle.stored_keys.append(node.key)
                    node.turn_keys = cache_handle.stored_keys
            if self.has_stateful_groups or (not node.queued and position > aligned):
                tree.use([node], cache_handle.retention_priority)
            cache_handle.resume_nodes.append(node)
            if done:
                tree.announce(node)
            else:
                self._unannounced.append((tree, node))
        tree.unpin(node)

    def release(self, cache_handle: CacheHandle) -> None:
        """Unpin a request's prefix, and record its use. The caller releases the request's pages."""
        while cache_handle.reserved_states:
            cache_handle.reserved_states.popitem()[1].release()
        tree = self.device
        pinned = cache_handle.pinned
        resume_nodes = [
            node
            for node in dict.fromkeys(reversed(cache_handle.resume_nodes))
            if tree.holds(node) and tree.can_resume_at(node)
        ]
        used = resume_nodes
        if cache_handle.moves_away:
            for node in resume_nodes:
                demote_branch(tree, node)
            used = []
        elif pinned and not self.has_stateful_groups:
            # With only full groups, a request can resume at every unit, so all count as used.
            tails = [node for node in resume_nodes if node.stop % self.unit]
            resume_nodes = [*tails, pinned]
            used = [*tails, *pinned.path_to_root()]
        if used:
            tree.use(used, cache_handle.retention_priority)
        cache_handle.pinned = None
        cache_handle.resume_nodes = []
        if self.host and used:
            self.host.on_release([node for node in resume_nodes if node.stop])
        if pinned:
            tree.unpin(pinned)

    def copy_state(self, source: RequestBlocks, target: RequestBlocks) -> None:
        """Queue a copy of each recurrent group's page."""
        for index, group in enumerate(self.pool.groups):
            if group.is_recurrent:
                source_page = source.page(index, 0)
                target_page = target.page(index, 0)
                self._copies.append(
                    ("device", source_page, "device", target_page, group.page_bytes)
                )

    def clear(self) -> None:
        """Evict from the device everything that no request has pinned."""
        while self.device.evict():
            pass

    def take_copies(self) -> list[PageCopy]:
        return _drain(self._copies)

    def take_unannounced(self) -> list[tuple[PrefixTree, PrefixNode]]:
        """Return the nodes to `announce` once every rank has done all the work queued so far."""
        return _drain(self._unannounced)

    def announce(self, nodes: list[tuple[PrefixTree, PrefixNode]]) -> None:
        """Queue BlockStored events for nodes from `take_unannounced`."""
        for tree, node in nodes:
            tree.announce(node)

    def take_events(self) -> list[CacheEvent]:
        return _drain(self._events)

    def resync_events(self) -> list[CacheEvent]:
        """Return events that describe the whole cache, and replace all events taken so far."""
        events: list[CacheEvent] = [AllBlocksCleared()]
        for tree in self.trees:
            events += tree.resync_events()
        return events

    def _record_resume(self, cache_handle: CacheHandle, node: PrefixNode, goes_on: bool) -> None:
        """Note the node at which a request resumes on the device, to count as used at its end."""
        chain = cache_handle.chain
        if self.has_stateful_groups:
            if goes_on:
                rate_resumed_state(self.device, node, chain, cache_handle.save_points)
            backing = find_backing_state(self.device, node, chain)
            if backing:
                cache_handle.resume_nodes.append(backing)
        cache_handle.resume_nodes.append(node)

    def _find_source_pages(
        self, match: CacheMatch, index: int, start: int, stop: int
    ) -> tuple[list[int], list[tuple[int, PrefixTree, int]]]:
        """Return a group's cached pages: the first ones to share, and the following ones to copy.

        Each page to copy is given as (block, tree, page).
        """
        group = self.pool.groups[index]
        if index in self.device.full_groups:
            end = min(match.full_length, start)
            device_node = match.device_node
            host_node = match.host_node
        elif group.is_recurrent and match.position != start:
            return [], []
        else:
            end = match.position
            device_node = None if match.on_host else match.resume_node
            host_node = match.resume_node if match.on_host else None
        if not end:
            return [], []

        first_block = group.blocks(start, stop).start
        end_block = group.blocks(end, end).stop
        all_on_device = _stop(device_node) >= end
        if all_on_device and start == stop:
            shared_end = end_block  # the request only reads
        elif group.is_recurrent:
            shared_end = 0
        else:
            # Share only full blocks: the writer of a partial one may still be appending to it.
            shared_end = min(_stop(device_node), end) // group.block_size
        shared = []
        if device_node:
            shared = self.device.pages(device_node, index, range(first_block, shared_end))

        tree = self.device if all_on_device else self.trees[-1]
        node = device_node if all_on_device else host_node
        assert node
        blocks = range(max(first_block, shared_end), end_block)
        pages = tree.pages(node, index, blocks)
        return shared, [(block, tree, page) for block, page in zip(blocks, pages, strict=True)]

    def _make_room_for_state(self, cache_handle: CacheHandle, position: int) -> bool:
        """Return False if a recurrent state here would save little, and cost a large prefix."""
        pages = [int(group.is_recurrent) for group in self.pool.groups]
        if not cache_handle.save_points.is_minor(position, self.unit):
            if not self.pool.fits(pages):
                demote_outdated(self.device, cache_handle.resume_nodes, cache_handle.save_points)
            return True
        if self.host:
            return True
        while not self.pool.fits(pages):
            if self.device.eviction_queue.has_only_large_entries or not self.device.evict():
                return False
        return True

    def _save_current_state(self, node: PrefixNode, req_blocks: RequestBlocks, last: bool) -> None:
        """Attach the state that a request has reached to a node, if there is room."""
        if last:
            self._attach_state(node, req_blocks, recurrent_state=req_blocks)
            return
        state_copy = RequestBlocks(self.pool)
        if state_copy.allocate_state():
            self.copy_state(req_blocks, state_copy)
            self._attach_state(node, req_blocks, recurrent_state=state_copy)
            state_copy.release()

    def _attach_state(
        self, node: PrefixNode, req_blocks: RequestBlocks, recurrent_state: RequestBlocks
    ) -> None:
        """Attach a request's window pages, and the pages of a recurrent state, to a node."""
        state: SavedState = {}
        for index in self.device.stateful_groups:
            group = self.pool.groups[index]
            owner = recurrent_state if group.is_recurrent else req_blocks
            state[index] = owner.pages(index, group.blocks(node.stop, node.stop))
        self.device.attach_state(node, state)

    def _pin(self, cache_handle: CacheHandle, node: PrefixNode | None) -> None:
        """Move a request's pin forward to the last whole unit on the way to `node`."""
        if node and node.stop % self.unit:
            node = node.parent
        if node and (not cache_handle.pinned or node.stop > cache_handle.pinned.stop):
            node.num_pins += 1
            if cache_handle.pinned:
                self.device.unpin(cache_handle.pinned)
            cache_handle.pinned = node

    def _node_spec(self, chain: KeyChain, stop: int) -> NodeSpec:
        tokens = []
        if self._with_tokens and isinstance(chain, TokenChain):
            tokens = chain.tokens[(stop - 1) // self.unit * self.unit : stop]
        return chain.key(stop), stop, tokens


def _match_in_tree(
    tree: PrefixTree, chain: KeyChain, limit: int
) -> tuple[PrefixNode | None, PrefixNode | None]:
    """Return the deepest node at which all groups resume, and the deepest that full groups have."""
    deepest = tree.find_deepest(chain, limit)
    resume_node = tree.find_resume_node(chain, deepest, limit)
    return resume_node, max(deepest, resume_node, key=_stop)


def _stop(node: PrefixNode | None) -> int:
    return node.stop if node else 0


def _drain(items: list[Item]) -> list[Item]:
    """Empty a list in place, because others append to it, and return what it held."""
    taken = items.copy()
    items.clear()
    return taken
