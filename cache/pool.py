"""The page allocator, which gives all cache groups one memory budget.

The pool is cut into equal slabs. A group takes a slab when it needs pages, cuts it into pages of
its own size, and returns the slab once all of those are free.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .groups import PAGE_UNIT, KVCacheGroup, ceil_div, round_up

_ACCEPTABLE_WASTE = 0.03


def slab_size(groups: Sequence[KVCacheGroup], size: int) -> int:
    """Return the smallest slab size that every group's pages fill to 97%.

    Slabs must stay numerous in a pool of `size` bytes. If no size that small is filled so well,
    the one that wastes least is returned.
    """
    page_sizes = [group.page_bytes for group in groups]
    largest_page = max(page_sizes)
    max_slab = max(largest_page, min(16 * largest_page, size // 64))
    # The candidates are the multiples of the largest page, each rounded up to every page size.
    multiples = range(largest_page, max_slab + 1, largest_page)
    candidates = {round_up(multiple, page) for multiple in multiples for page in page_sizes}

    def waste(slab: int) -> float:
        return max(_ACCEPTABLE_WASTE, *(slab % page / slab for page in page_sizes))

    allowed = (slab for slab in candidates if slab <= max_slab)
    return min(allowed, key=lambda slab: (waste(slab), slab))


@dataclass(slots=True)
class _PageState:
    group: int
    writer: object  # the owner that the page was allocated to
    request_refs: int = 1
    cache_refs: int = 0


class PagePool:
    """Allocates page ids. The bytes are in each rank's KVStorage.

    A page has two reference counts: requests `hold` it, and the prefix cache `keep`s it. It is free
    again when both are zero.
    """

    def __init__(self, groups: tuple[KVCacheGroup, ...], size: int) -> None:
        self.groups = groups
        self.slab_bytes = slab_size(groups, size)
        self.num_slabs = size // self.slab_bytes
        self.num_in_use = [0] * len(groups)  # pages that requests hold, by group
        self.num_allocated = [0] * len(groups)  # those, and pages that only the prefix cache keeps
        self.evicted_bytes = 0  # of the pages that eviction has freed
        # Set by the prefix cache. It evicts one entry, and returns False if there is none.
        self.evict: Callable[[], bool] = lambda: False
        self._pages_per_slab = [self.slab_bytes // group.page_bytes for group in groups]
        # The free lists are stacks, so that memory which has been touched is reused first.
        self._free_slabs = list(reversed(range(self.num_slabs)))
        # For each group, the free pages of each slab that it partly uses, and their total.
        self._free_pages: list[dict[int, list[int]]] = [{} for _ in groups]
        self._num_free_pages = [0] * len(groups)
        self._states: dict[int, _PageState] = {}

    @property
    def usage(self) -> float:
        """The fraction of the pool that requests hold."""
        return self._fraction(self.num_in_use)

    @property
    def occupancy(self) -> float:
        """The fraction of the pool that is not free."""
        return self._fraction(self.num_allocated)

    def fits(self, pages: Sequence[int]) -> bool:
        """Whether `pages[g]` more pages of every group `g` can be allocated without eviction."""
        num_slabs = 0
        by_group = zip(pages, self._num_free_pages, self._pages_per_slab, strict=True)
        for wanted, free, per_slab in by_group:
            num_slabs += max(0, ceil_div(wanted - free, per_slab))
        return num_slabs <= len(self._free_slabs)

    def might_fit(self, pages: Sequence[int]) -> bool:
        """Whether the pages would fit after evicting everything, if no slab were fragmented."""
        by_group = zip(pages, self.num_in_use, self._pages_per_slab, strict=True)
        num_slabs = sum(ceil_div(wanted + held, per_slab) for wanted, held, per_slab in by_group)
        return num_slabs <= self.num_slabs

    def make_room(self, pages: Sequence[int]) -> bool:
        """Evict until the pages fit, and return whether they do. Stop early if they never can."""
        while not self.fits(pages):
            if not (self.might_fit(pages) and self.evict()):
                return False
        return True

    def allocate(self, group: int, writer: object) -> int:
        """Return a new page, which `writer` holds. The caller has checked that it fits."""
        free_pages = self._free_pages[group]
        if not free_pages:
            self._take_slab(group)
        slab = next(iter(free_pages))
        page = free_pages[slab].pop()
        if not free_pages[slab]:
            del free_pages[slab]
        self._states[page] = _PageState(group, writer)
        self._num_free_pages[group] -= 1
        self.num_in_use[group] += 1
        self.num_allocated[group] += 1
        return page

    def hold(self, page: int) -> None:
        """Add a request's reference to a page."""
        state = self._states[page]
        if not state.request_refs:
            self.num_in_use[state.group] += 1
        state.request_refs += 1

    def free(self, page: int) -> None:
        """Undo `allocate` or `hold`."""
        state = self._states[page]
        state.request_refs -= 1
        if not state.request_refs:
            state.writer = None
            self.num_in_use[state.group] -= 1
            if not state.cache_refs:
                self._recycle(page)

    def keep(self, page: int) -> None:
        """Add a prefix cache entry's reference to a page."""
        self._states[page].cache_refs += 1

    def drop(self, page: int, is_eviction: bool = True) -> None:
        """Undo `keep`."""
        state = self._states[page]
        state.cache_refs -= 1
        if not (state.cache_refs or state.request_refs):
            if is_eviction:
                self.evicted_bytes += self.groups[state.group].page_bytes
            self._recycle(page)

    def is_held(self, page: int) -> bool:
        return self._states[page].request_refs > 0

    def is_exclusive(self, page: int, group: int, writer: object) -> bool:
        """Whether the page was allocated to `writer` for `group`, and has no other reference."""
        return self._states.get(page) == _PageState(group, writer)

    def _take_slab(self, group: int) -> None:
        slab = self._free_slabs.pop()
        start = slab * self.slab_bytes
        page_bytes = self.groups[group].page_bytes
        num_pages = self._pages_per_slab[group]
        self._free_pages[group][slab] = [
            (start + index * page_bytes) // PAGE_UNIT for index in reversed(range(num_pages))
        ]
        self._num_free_pages[group] += num_pages

    def _recycle(self, page: int) -> None:
        group = self._states.pop(page).group
        self.num_allocated[group] -= 1
        self._num_free_pages[group] += 1
        slab = page * PAGE_UNIT // self.slab_bytes
        free_pages = self._free_pages[group].setdefault(slab, [])
        free_pages.append(page)
        if len(free_pages) == self._pages_per_slab[group]:
            del self._free_pages[group][slab]
            self._num_free_pages[group] -= len(free_pages)
            self._free_slabs.append(slab)

    def _fraction(self, pages: list[int]) -> float:
        num_bytes = sum(n * group.page_bytes for n, group in zip(pages, self.groups, strict=True))
        return num_bytes / max(1, self.num_slabs * self.slab_bytes)


def max_sequence_length(
    groups: tuple[KVCacheGroup, ...], size: int, step_tokens: int, limit: int
) -> int:
    """Return the longest sequence, up to `limit`, that fits in an empty pool of `size` bytes."""
    pool = PagePool(groups, size)

    def too_long(length: int) -> bool:
        return not pool.fits([group.max_blocks(length, step_tokens) for group in groups])

    return bisect.bisect_left(range(1, limit + 1), True, key=too_long)
