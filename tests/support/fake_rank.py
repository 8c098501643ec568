"""A rank that only remembers what each row holds, and a worker's loop around a real scheduler."""

import zlib
from collections import deque

from kvspan.cache.groups import PAGE_UNIT
from kvspan.cache.pool import PagePool
from kvspan.cache.prefix import PrefixCache
from kvspan.core.messages import AllBlocksCleared, BlockStored
from kvspan.engine.scheduler.prefix_policy import PrefixCachePolicy
from kvspan.engine.scheduler.request import RequestStatus
from kvspan.engine.scheduler.scheduler import Scheduler

STOP = 9


def scheduler_for(groups, size, seats=4, budget=8, stages=1, interval=0, **cache):
    prefix_policy = PrefixCachePolicy(
        PrefixCache(PagePool(groups, size), **cache), "model", interval
    )
    return Scheduler(prefix_policy, seats, budget, stages)


def successor(tokens):
    """The model: it stops now and then."""
    digest = zlib.crc32(bytes(tokens))
    return STOP if digest % 41 == 0 else digest % 3


class FakeRank:
    """Runs jobs in order, and fails if one reads a row that other tokens gave."""

    def __init__(self, groups):
        self.groups, self.tables = groups, {}
        self.pages = {"device": {}, "host": {}}  # each a dict of rows
        self._latest = {}  # by seat: all tokens, up to its last draw

    def page(self, tier, page, size):
        """Whatever it overlaps, of another group's pages, is lost."""
        pages = self.pages[tier]
        if pages.get(page, {}).get("size") != size:
            for other, rows in list(pages.items()):
                if -size < (page - other) * PAGE_UNIT < rows["size"]:
                    del pages[other]
            pages[page] = {"size": size}
        return pages[page]

    def copy(self, copies):
        for source_tier, source, target_tier, target, size in copies:
            rows = dict(self.page(source_tier, source, size))
            self.page(target_tier, target, size).clear()
            self.pages[target_tier][target] = rows

    def fill(self, sequence):
        """Import what a sequence lacks."""
        growing, window = sequence.reuse.lacks
        for g, group in enumerate(self.groups):
            since = {"full": growing, "recurrent": 0}.get(group.geometry.reach, window)
            for position in self.needed(group, sequence.import_length):
                if position >= since:
                    page = sequence.req_blocks.page(g, self.block(group, position))
                    assert sequence.req_blocks.pool.is_exclusive(page, g, sequence.req_blocks)
                    self.write(g, page, position, sequence.reuse.salt, sequence.tokens)

    def run(self, plan):
        """Returns the draws."""
        step, work, ids = plan.step, [], iter(plan.step.ids)
        self.tables |= {(g, seat, block): page for g, seat, block, page in step.entries}
        for index, (sequence, seat) in enumerate(zip(plan.sequences, step.seats, strict=True)):
            first, own = step.firsts[index], [next(ids) for _ in range(step.counts[index])]
            tokens = self._latest[seat] if index in step.fed else sequence.tokens[:first] + own
            work.append((seat, first, sequence.reuse.salt, tokens))
        running = [w for i, w in enumerate(work) if not (i in step.fed and w[3][-1] == STOP)]
        for g, group in enumerate(self.groups):
            for seat, first, salt, tokens in running:
                self.read(g, seat, first, salt, tokens)
            for seat, first, salt, tokens in running:
                for position in range(first, len(tokens)):
                    page = self.tables[g, seat, self.block(group, position)]
                    self.write(g, page, position, salt, tokens)
            for seat, first, salt, tokens in [] if group.is_recurrent else running:
                self.read(g, seat, first, salt, tokens)  # attention reads after all have written
        for seat, _, _, tokens in (work[index] for index in step.sampling_indices):
            self._latest[seat] = [*tokens, successor(tokens)]
        return [self._latest[step.seats[index]][-1] for index in step.sampling_indices]

    def write(self, g, page, position, salt, tokens):
        group = self.groups[g]
        rows = self.page("device", page, group.page_bytes)
        rows[self.slot(group, position)] = g, salt, bytes(tokens[: position + 1])

    def read(self, g, seat, first, salt, tokens):
        group = self.groups[g]
        for position in self.needed(group, first):
            rows = self.pages["device"][self.tables[g, seat, self.block(group, position)]]
            assert rows[self.slot(group, position)] == (g, salt, bytes(tokens[: position + 1]))

    def block(self, group, position):
        return 0 if group.is_recurrent else position // group.block_size

    def slot(self, group, position):
        return 0 if group.is_recurrent else position % group.block_size

    def needed(self, group, position):
        """Each needed row's last token."""
        rows, stride = group.geometry.rows_needed(position), group.geometry.stride
        return range((rows.start + 1) * stride - 1, rows.stop * stride, stride)


class Bench:
    """What `Worker` does with a scheduler, one move at a time."""

    def __init__(self, scheduler):
        self.scheduler, self.cache = scheduler, scheduler.prefix_policy.cache
        self.ledger, self.flight = FakeRank(scheduler.pool.groups), deque()
        self.heard = set()  # what a router would believe

    def advance(self):
        plan = self.scheduler.plan()
        self.flush()
        draws = self.ledger.run(plan)
        self.scheduler.queued(plan)
        self.flush()
        self.flight.append((plan, draws, self.cache.take_unannounced()))
        return plan

    def flush(self):
        self.ledger.copy(self.cache.take_copies())

    def complete_import(self, sequence):
        self.flush()
        self.ledger.fill(sequence)
        self.scheduler.imported(sequence)

    def apply(self):
        plan, draws, fresh = self.flight.popleft()
        self.cache.announce(fresh)
        for index, token in zip(plan.step.sampling_indices, draws, strict=True):
            sequence = plan.sequences[index]
            sequence.num_pending_tokens -= 1
            if sequence.stage is not RequestStatus.FINISHED:
                sequence.tokens.append(token)
                if sequence.finish:
                    self.scheduler.remove(sequence)
        self.heard = believe(self.heard, self.cache.take_events())

    def finish(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.seated or self.scheduler.waiting or self.flight:
            if self.scheduler.seated or self.scheduler.waiting:
                self.advance()
            self.apply()
        return sequences[0] if sequences else None


def believe(heard, events):
    """Each event must be news, and no key may come without its parent."""
    for event in events:
        if isinstance(event, AllBlocksCleared):
            heard.clear()
            continue
        named = {(event.tier, event.groups, key) for key in event.keys}
        if isinstance(event, BlockStored):
            assert not named & heard
            heard |= named
        else:
            assert named <= heard
            heard -= named
    return heard
