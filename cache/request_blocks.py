"""The pages of one sequence."""

from __future__ import annotations

import sys

from ..core.messages import Tier
from .groups import round_up
from .pool import PagePool

TableEntry = tuple[int, int, int]  # group, block, page
PageCopy = tuple[Tier, int, Tier, int, int]  # from which page, to which, and its bytes


class RequestBlocks:
    """In each group, the pages of a run of consecutive blocks."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.epoch = 0  # changes whenever the pages are given up
        self._first = [0] * len(pool.groups)
        self._pages: list[list[int]] = [[] for _ in pool.groups]
        self._unannounced: list[TableEntry] = []
        self.allocated_until = 0  # the last `grow` left room for the tokens up to here
        self._windowed = [(g, group) for g, group in enumerate(pool.groups) if group.spec.extent]

    @property
    def num_pages(self) -> int:
        return sum(map(len, self._pages))

    def held_blocks(self, group: int) -> range:
        return range(self._first[group], self._first[group] + len(self._pages[group]))

    def pages(self, group: int, blocks: range) -> list[int]:
        if not blocks:
            return []
        held = self.held_blocks(group)
        assert held.start <= blocks.start and blocks.stop <= held.stop, (held, blocks)
        return self._pages[group][blocks.start - held.start : blocks.stop - held.start]

    def page(self, group: int, block: int) -> int:
        assert block >= self._first[group]
        return self._pages[group][block - self._first[group]]

    def share(self, group: int, first_block: int, pages: list[int]) -> None:
        """Begin a group's run with pages that others have filled. They must not be written."""
        assert not self._pages[group]
        self._first[group], self._pages[group] = first_block, list(pages)
        for block, page in enumerate(pages, first_block):
            self.pool.hold(page)
            self._unannounced.append((group, block, page))

    def allocate(self, start: int, stop: int) -> bool:
        """Take every page that computing tokens [start, stop) needs, or else none."""
        if stop <= self.allocated_until:
            return True
        groups = self.pool.groups
        if not self.allocate_blocks([group.blocks(start, stop) for group in groups]):
            return False
        ends = (round_up(stop, group.block_size) for group in groups if not group.is_recurrent)
        self.allocated_until = min(ends, default=sys.maxsize)
        return True

    def allocate_blocks(self, blocks_by_group: list[range]) -> bool:
        """Lengthen each group's run to the end of some blocks, or else none."""
        missing = []
        for index, blocks in enumerate(blocks_by_group):
            if not self._pages[index]:
                self._first[index] = blocks.start
            missing.append(range(self.held_blocks(index).stop, blocks.stop))
        if not any(missing):
            return True
        if not self.pool.make_room([len(blocks) for blocks in missing]):
            return False
        for index, blocks in enumerate(missing):
            for block in blocks:
                page = self.pool.allocate(index, self)
                self._pages[index].append(page)
                self._unannounced.append((index, block, page))
        return True

    def trim_windows(self, position: int) -> None:
        """Free the pages that no token from `position` on can see."""
        for index, group in self._windowed:
            first = group.blocks(position, position).start
            self._free(index, max(0, first - self._first[index]))

    def release(self) -> None:
        for index, pages in enumerate(self._pages):
            self._free(index, len(pages))
        self._unannounced.clear()
        self.allocated_until = 0
        self.epoch += 1

    def take_table_updates(self) -> list[TableEntry]:
        """The block-table entries that ranks have not been told yet."""
        entries, self._unannounced = self._unannounced, []
        return entries

    def _free(self, group: int, count: int) -> None:
        for page in reversed(self._pages[group][:count]):
            self.pool.free(page)
        del self._pages[group][:count]
        self._first[group] += count
