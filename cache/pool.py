"""One budget for all groups. A group takes a slab when it needs pages, and returns it empty."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from .groups import PAGE_UNIT, Group


def slab_size(groups: Sequence[Group], size: int) -> int:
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


class Pool:
    """Hands out page ids. It holds no bytes: storage.py does, on each rank."""

    def __init__(self, groups: tuple[Group, ...], size: int) -> None:
        self.groups = groups
        self.slab_bytes = slab_size(groups, size)
        self.slabs = size // self.slab_bytes
        self.in_use = [0] * len(groups)
        self._per_slab = [self.slab_bytes // group.page_bytes for group in groups]
        # Stacks, so that memory which was touched before is used again first.
        self._free_slabs = list(reversed(range(self.slabs)))
        self._free_pages: list[dict[int, list[int]]] = [{} for _ in groups]  # by partly used slab
        self._owners: dict[int, tuple[int, object]] = {}

    @property
    def usage(self) -> float:
        held = sum(n * group.page_bytes for n, group in zip(self.in_use, self.groups, strict=True))
        return held / (self.slabs * self.slab_bytes)

    def fits(self, pages: Sequence[int]) -> bool:
        """Whether so many more pages of each group can be had, all at once."""
        slabs = 0
        for wanted, per_slab, partial in zip(pages, self._per_slab, self._free_pages, strict=True):
            if wanted:
                spare = sum(map(len, partial.values()))
                slabs += max(0, -(-(wanted - spare) // per_slab))
        return slabs <= len(self._free_slabs)

    def allocate(self, group: int, owner: object) -> int:
        partial = self._free_pages[group]
        if not partial:
            slab = self._free_slabs.pop()
            first, step = slab * self.slab_bytes, self.groups[group].page_bytes
            indices = reversed(range(self._per_slab[group]))
            partial[slab] = [(first + index * step) // PAGE_UNIT for index in indices]
        slab = next(iter(partial))
        page = partial[slab].pop()
        if not partial[slab]:
            del partial[slab]
        self._owners[page] = (group, owner)
        self.in_use[group] += 1
        return page

    def free(self, page: int) -> None:
        group, _ = self._owners.pop(page)
        self.in_use[group] -= 1
        slab = page * PAGE_UNIT // self.slab_bytes
        spare = self._free_pages[group].setdefault(slab, [])
        spare.append(page)
        if len(spare) == self._per_slab[group]:
            del self._free_pages[group][slab]
            self._free_slabs.append(slab)

    def belongs(self, page: int, group: int, owner: object) -> bool:
        return self._owners.get(page) == (group, owner)


def longest_sequence(groups: tuple[Group, ...], size: int, step: int, limit: int) -> int:
    """The most tokens, up to `limit`, that an empty pool can compute, `step` at a time."""
    pool = Pool(groups, size)

    def too_long(length: int) -> bool:
        return not pool.fits([group.most_blocks(length, step) for group in groups])

    return bisect.bisect_left(range(1, limit + 1), True, key=too_long)
