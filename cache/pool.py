"""One budget for all groups. A group takes a slab when it needs pages, and returns it empty."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .groups import PAGE_UNIT, KVCacheGroup


def slab_size(groups: Sequence[KVCacheGroup], size: int) -> int:
    """The smallest slab that every group fills to 97%, or else the best that keeps slabs many."""
    pages = [group.page_bytes for group in groups]
    largest = max(pages)
    limit = max(largest, min(16 * largest, size // 64))
    # A multiple of a small page that lies just above a multiple of the largest is a candidate too.
    multiples = range(largest, limit + 1, largest)
    candidates = {-(-multiple // page) * page for multiple in multiples for page in pages}

    def waste(slab: int) -> float:
        return max(0.03, *(slab % page / slab for page in pages))

    return min((slab for slab in candidates if slab <= limit), key=lambda s: (waste(s), s))


@dataclass(slots=True)
class _Use:
    group: int
    writer: object  # who it was allocated to
    held: int = 1  # by so many holdings
    kept: int = 0  # by so many entries of the prefix cache


class PagePool:
    """Hands out page ids. It holds no bytes: storage.py does, on each rank.

    A page is free again once no sequence holds it and the prefix cache does not keep it.
    """

    def __init__(self, groups: tuple[KVCacheGroup, ...], size: int) -> None:
        self.groups = groups
        self.slab_bytes = slab_size(groups, size)
        self.num_slabs = size // self.slab_bytes
        self.num_in_use = [0] * len(groups)  # held by sequences
        self.num_allocated = [0] * len(groups)  # those, and the ones that are only kept
        self.evict: Callable[[], bool] = lambda: False  # gives up something kept, if there is any
        self._per_slab = [self.slab_bytes // group.page_bytes for group in groups]
        # Stacks, so that memory which was touched before is used again first.
        self._free_slabs = list(reversed(range(self.num_slabs)))
        self._free_pages: list[dict[int, list[int]]] = [{} for _ in groups]  # by partly used slab
        self._spare = [0] * len(groups)  # how many those are
        self._uses: dict[int, _Use] = {}

    @property
    def usage(self) -> float:
        """The share that sequences hold."""
        return self._share(self.num_in_use)

    @property
    def occupancy(self) -> float:
        """The share that is not free."""
        return self._share(self.num_allocated)

    def fits(self, pages: Sequence[int]) -> bool:
        """Whether so many more pages of each group can be had, all at once, with no eviction."""
        slabs = 0
        for wanted, per_slab, spare in zip(pages, self._per_slab, self._spare, strict=True):
            slabs += max(0, -(-(wanted - spare) // per_slab))
        return slabs <= len(self._free_slabs)

    def might_fit(self, pages: Sequence[int]) -> bool:
        """The same if all that is kept were evicted, and the held pages lay close together."""
        counts = zip(pages, self.num_in_use, self._per_slab, strict=True)
        return sum(-(-(wanted + held) // each) for wanted, held, each in counts) <= self.num_slabs

    def make_room(self, pages: Sequence[int]) -> bool:
        """Evict until so many fit. Nothing is evicted for a plainly hopeless wish."""
        while not self.fits(pages):
            if not (self.might_fit(pages) and self.evict()):
                return False
        return True

    def allocate(self, group: int, writer: object) -> int:
        partial = self._free_pages[group]
        if not partial:
            slab = self._free_slabs.pop()
            first, step = slab * self.slab_bytes, self.groups[group].page_bytes
            indices = reversed(range(self._per_slab[group]))
            partial[slab] = [(first + index * step) // PAGE_UNIT for index in indices]
            self._spare[group] += self._per_slab[group]
        slab = next(iter(partial))
        page = partial[slab].pop()
        if not partial[slab]:
            del partial[slab]
        self._uses[page] = _Use(group, writer)
        self._spare[group] -= 1
        self.num_in_use[group] += 1
        self.num_allocated[group] += 1
        return page

    def hold(self, page: int) -> None:
        use = self._uses[page]
        self.num_in_use[use.group] += not use.held
        use.held += 1

    def free(self, page: int) -> None:
        """Undo `allocate` or `hold`."""
        use = self._uses[page]
        use.held -= 1
        if not use.held:
            use.writer = None
            self.num_in_use[use.group] -= 1
            if not use.kept:
                self._recycle(page)

    def keep(self, page: int) -> None:
        self._uses[page].kept += 1

    def drop(self, page: int) -> None:
        """Undo `keep`."""
        use = self._uses[page]
        use.kept -= 1
        if not (use.kept or use.held):
            self._recycle(page)

    def is_held(self, page: int) -> bool:
        return self._uses[page].held > 0

    def is_exclusive(self, page: int, group: int, writer: object) -> bool:
        """Whether the page is this writer's alone."""
        return self._uses.get(page) == _Use(group, writer)

    def _recycle(self, page: int) -> None:
        group = self._uses.pop(page).group
        self.num_allocated[group] -= 1
        self._spare[group] += 1
        slab = page * PAGE_UNIT // self.slab_bytes
        spare = self._free_pages[group].setdefault(slab, [])
        spare.append(page)
        if len(spare) == self._per_slab[group]:
            del self._free_pages[group][slab]
            self._spare[group] -= len(spare)
            self._free_slabs.append(slab)

    def _share(self, pages: list[int]) -> float:
        size = sum(n * group.page_bytes for n, group in zip(pages, self.groups, strict=True))
        return size / max(1, self.num_slabs * self.slab_bytes)


def max_sequence_length(
    groups: tuple[KVCacheGroup, ...], size: int, step_tokens: int, limit: int
) -> int:
    """The most tokens, up to `limit`, that an empty pool can compute, `step` at a time."""
    pool = PagePool(groups, size)

    def too_long(length: int) -> bool:
        return not pool.fits([group.max_blocks(length, step_tokens) for group in groups])

    return bisect.bisect_left(range(1, limit + 1), True, key=too_long)
