"""The pages that one request holds."""

from __future__ import annotations

import sys

from ..core.messages import Tier
from .groups import round_up
from .pool import PagePool

TableEntry = tuple[int, int, int]  # group, block, page
# Source tier, source page, target tier, target page, and the number of bytes.
PageCopy = tuple[Tier, int, Tier, int, int]


class RequestBlocks:
    """One request's pages. In each group, they cover a run of consecutive blocks."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.epoch = 0  # counts releases, so that a transfer can tell that its pages are gone
        self.allocated_until = 0  # the last `allocate` left room for the tokens before this
        self._first_block = [0] * len(pool.groups)
        self._pages: list[list[int]] = [[] for _ in pool.groups]
        self._table_updates: list[TableEntry] = []
        self._window_groups = [
            (index, group) for index, group in enumerate(pool.groups) if group.spec.extent
        ]

    @property
    def num_pages(self) -> int:
        return sum(map(len, self._pages))

    def held_blocks(self, group: int) -> range:
        first = self._first_block[group]
        return range(first, first + len(self._pages[group]))

    def pages(self, group: int, blocks: range) -> list[int]:
        if not blocks:
            return []
        held = self.held_blocks(group)
        assert held.start <= blocks.start and blocks.stop <= held.stop, (held, blocks)
        return self._pages[group][blocks.start - held.start : blocks.stop - held.start]

    def page(self, group: int, block: int) -> int:
        assert block >= self._first_block[group]
        return self._pages[group][block - self._first_block[group]]

    def share(self, group: int, first_block: int, pages: list[int]) -> None:
        """Begin a group's run with pages that other requests filled. They must not be written."""
        assert not self._pages[group]
        self._first_block[group] = first_block
        self._pages[group] = list(pages)
        for block, page in enumerate(pages, first_block):
            self.pool.hold(page)
            self._table_updates.append((group, block, page))

    def allocate(self, start: int, stop: int) -> bool:
        """Allocate every page needed to compute tokens [start, stop), or none and return False."""
        if stop <= self.allocated_until:
            return True
        groups = self.pool.groups
        if not self.allocate_blocks([group.blocks(start, stop) for group in groups]):
            return False
        ends = (round_up(stop, group.block_size) for group in groups if not group.is_recurrent)
        self.allocated_until = min(ends, default=sys.maxsize)
        return True

    def allocate_state(self) -> bool:
        """Allocate a page in each recurrent group, or none and return False."""
        groups = self.pool.groups
        return self.allocate_blocks([range(1 if group.is_recurrent else 0) for group in groups])

    def allocate_blocks(self, blocks_by_group: list[range]) -> bool:
        """Extend each group's run to the end of its range, or extend none and return False."""
        missing = []
        for group, blocks in enumerate(blocks_by_group):
            if not self._pages[group]:
                self._first_block[group] = blocks.start
            missing.append(range(self.held_blocks(group).stop, blocks.stop))
        if not any(missing):
            return True
        if not self.pool.make_room([len(blocks) for blocks in missing]):
            return False
        for group, blocks in enumerate(missing):
            for block in blocks:
                page = self.pool.allocate(group, self)
                self._pages[group].append(page)
                self._table_updates.append((group, block, page))
        return True

    def trim_windows(self, position: int) -> None:
        """Free the pages that no token from `position` on attends to."""
        for index, group in self._window_groups:
            first_needed = group.blocks(position, position).start
            self._free_oldest(index, max(0, first_needed - self._first_block[index]))

    def release(self) -> None:
        for group, pages in enumerate(self._pages):
            self._free_oldest(group, len(pages))
        self._table_updates.clear()
        self.allocated_until = 0
        self.epoch += 1

    def take_table_updates(self) -> list[TableEntry]:
        """Return the block-table entries that have not been sent to the ranks yet."""
        updates = self._table_updates
        self._table_updates = []
        return updates

    def _free_oldest(self, group: int, num_pages: int) -> None:
        for page in reversed(self._pages[group][:num_pages]):
            self.pool.free(page)
        del self._pages[group][:num_pages]
        self._first_block[group] += num_pages
