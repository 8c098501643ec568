"""What a saved window or recurrent state is worth, which sets how long the cache keeps it.

A state can take as much memory as thousands of tokens of full attention, so it has to earn that by
the tokens that it saves.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .eviction import SPARE_WORTH
from .groups import KVCacheGroup
from .keys import KeyChain
from .save_points import StateSavePoints
from .tree import PrefixNode, PrefixTree

# The cost of a state, in tokens, for a model that has no full group to compare it with.
_NOMINAL_STATE_TOKENS = 1024
# A prompt's periodic states take at most this share of the memory that its full groups take.
_MAX_PERIODIC_SHARE = 0.25
_MIN_INTERVAL = 1024
_MIN_STORED_WORTH = 1 / 16  # For each byte, as a share of what full attention saves.
_LONG_PREFIX = 1 << 20  # Every window is full at this position.


def state_cost_in_tokens(groups: Iterable[KVCacheGroup]) -> float:
    """Return how many tokens of the full groups take as much memory as one saved state."""
    state_bytes = 0
    token_bytes = 0.0
    for group in groups:
        if group.spec.reach == "full":
            token_bytes += group.page_bytes / group.block_size
        else:
            state_bytes += group.page_bytes * group.max_blocks(_LONG_PREFIX, step_tokens=1)
    return state_bytes / token_bytes if token_bytes else _NOMINAL_STATE_TOKENS


def default_state_interval(groups: Iterable[KVCacheGroup]) -> int:
    """Return the interval between periodic states that suits a model, as a power of 2."""
    least = int(state_cost_in_tokens(groups) / _MAX_PERIODIC_SHARE)
    return max(_MIN_INTERVAL, 1 << (least - 1).bit_length())


def min_stored_state_gap(groups: Iterable[KVCacheGroup], unit: int) -> int:
    """Return how many tokens a state must save beyond a stored one, to be written to the store."""
    return max(unit, int(state_cost_in_tokens(groups) * _MIN_STORED_WORTH))


def rate_stored_state(
    tree: PrefixTree, node: PrefixNode, chain: KeyChain, save_points: StateSavePoints, is_last: bool
) -> None:
    """Set the worth of a state that a request has stored, and make spares of those it outdates."""
    if save_points.is_only_periodic(node.stop) and not is_last:
        node.is_spare = node.is_spare or not node.queued
        return
    if node.stop in save_points.forks:
        node.num_continuations = max(1, node.num_continuations)

    kept_stop = 0
    outdated = []
    for earlier in _earlier_states(tree, node, chain):
        if not (earlier.is_fork or earlier.stop in save_points.positions):
            outdated.append(earlier)
        elif _is_kept(earlier):
            kept_stop = earlier.stop
            break
    node.is_spare = False
    node.worth = _worth(tree, num_tokens_saved=node.stop - kept_stop)
    if kept_stop and node.stop - kept_stop <= tree.unit:
        node.worth = 0.0  # Without it, a prompt computes at most one more unit.
    if node.worth >= SPARE_WORTH:
        for earlier in outdated:
            tree.demote(earlier)
            # A template that rewrites answers leaves the state at an answer's end on a dead branch.
            for later in _later_in_turn(tree, earlier):
                if later.key != chain.key(min(later.stop, len(chain))):
                    tree.demote(later)


def rate_resumed_state(
    tree: PrefixTree, node: PrefixNode, chain: KeyChain, save_points: StateSavePoints
) -> None:
    """Count a prompt that goes on from a state. A spare that is used after all is a fork."""
    if node.stop in save_points.positions and not node.is_spare:
        return  # This is the same prompt again.
    prompt_key = chain.key(min(len(chain), max(save_points.positions, default=0)))
    if prompt_key == node.last_continuation and not node.is_spare:
        return  # This is another choice of the last prompt, or that prompt after a preemption.
    node.last_continuation = prompt_key
    node.num_continuations += 2 if node.is_spare else 1
    if node.is_fork:
        node.is_spare = False
        node.worth = _worth(tree, num_tokens_saved=node.stop)


def find_backing_state(tree: PrefixTree, node: PrefixNode, chain: KeyChain) -> PrefixNode | None:
    """Return the earlier state that is kept in place of one which is worth too little itself.

    A prompt that is sent again resumes at such a state, so its use has to count for the other.
    """
    if node.is_spare or node.worth >= SPARE_WORTH:
        return None
    return next(filter(_is_kept, _earlier_states(tree, node, chain)), None)


def demote_outdated(
    tree: PrefixTree, passed: Iterable[PrefixNode], save_points: StateSavePoints
) -> None:
    """Offer the states that a request has passed as room for the state that will outdate them."""
    for node in passed:
        is_own = node.stop in save_points.positions
        if tree.holds(node) and node.queued and not (node.is_fork or is_own):
            tree.eviction_queue.move_to_front([node.key])
            node.is_spare = True


def demote_branch(tree: PrefixTree, node: PrefixNode) -> None:
    """Evict a prefix first, back to where it is shared, since another worker has taken it over."""
    unshared = [later.key for later in _later_in_turn(tree, node)]
    for ancestor in node.path_to_root():
        if not tree.stateful_groups:
            is_shared = ancestor.num_children - len(ancestor.tails) > 1
        else:
            # A late fork is the conversation's own retry, and would keep most of the prefix here.
            is_shared = ancestor.is_fork and 2 * ancestor.stop <= node.stop
        if is_shared:
            break
        if ancestor.queued:
            ancestor.is_spare = ancestor.saved_state is not None
            unshared.append(ancestor.key)
    tree.eviction_queue.move_to_front(unshared)


def _is_kept(node: PrefixNode) -> bool:
    return not node.is_spare and node.worth >= SPARE_WORTH


def _later_in_turn(tree: PrefixTree, node: PrefixNode) -> list[PrefixNode]:
    """Return the deeper states that the request which stored a state also stored, but no fork."""
    states = filter(None, map(tree.nodes.get, node.turn_keys))
    return [each for each in states if each.stop > node.stop and each.queued and not each.is_fork]


def _worth(tree: PrefixTree, num_tokens_saved: int) -> float:
    """Return the tokens that a state saves for each byte, where full attention alone scores 1.

    The tokens count from the previous state that is kept. Their full-attention pages are freed
    along with this state, so they are part of its cost.
    """
    return num_tokens_saved / (num_tokens_saved + state_cost_in_tokens(tree.pool.groups))


def _earlier_states(tree: PrefixTree, node: PrefixNode, chain: KeyChain) -> Iterator[PrefixNode]:
    """Yield the nodes that have a saved state for a shorter prefix of a chain, deepest first."""
    for ancestor in node.path_to_root():
        if ancestor.tails:
            for stop in sorted(set(ancestor.tails), reverse=True):
                tail = tree.nodes.get(chain.key(stop)) if stop < node.stop else None
                if tail and tail.saved_state is not None:
                    yield tail
        if ancestor.saved_state is not None and ancestor is not node:
            yield ancestor
