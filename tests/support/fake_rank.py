"""A rank that only remembers what each row holds, and a worker's loop around a real scheduler."""

import zlib
from collections import deque
from typing import NamedTuple

from kvspan.cache.groups import PAGE_UNIT
from kvspan.cache.keys import TokenChain
from kvspan.cache.pool import PagePool
from kvspan.cache.prefix import PrefixCache
from kvspan.cache.save_points import MAX_STEP_SAVES
from kvspan.core.messages import AllBlocksCleared, BlockStored
from kvspan.engine.scheduler.prefix_policy import PrefixCachePolicy
from kvspan.engine.scheduler.request import RequestStatus
from kvspan.engine.scheduler.scheduler import Scheduler
from kvspan.engine.step import PENDING_TOKEN

STOP = 9


def scheduler_for(groups, size, max_running=4, budget=8, stages=1, interval=0, **cache_options):
    cache = PrefixCache(PagePool(groups, size), **cache_options)
    return Scheduler(PrefixCachePolicy(cache, "model", interval), max_running, budget, stages)


def successor(tokens):
    """Play the model, which samples a stop token now and then."""
    digest = zlib.crc32(bytes(tokens))
    return STOP if digest % 41 == 0 else digest % 3


class _Chunk(NamedTuple):
    """One request's part of a step. `tokens` runs from position 0 to the chunk's end."""

    req_slot: int
    start: int
    salt: str
    tokens: list
    save_offsets: list


class FakeRank:
    """Runs jobs in order, and fails if one reads a row that other tokens wrote."""

    def __init__(self, groups):
        self.groups = groups
        self.tables = {}
        self.pages = {"device": {}, "host": {}}  # Each page is a dict of rows.
        self._sampled = {}  # By request slot: all its tokens, up to its last sample.

    def page(self, tier, page, size):
        """Return a page's rows. The pages of other groups that it overlaps are lost."""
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

    def fill(self, request):
        """Import the rows that a request lacks."""
        full_start, window_start = request.prefix.import_starts
        req_blocks = request.req_blocks
        for g, group in enumerate(self.groups):
            start = {"full": full_start, "recurrent": 0}.get(group.spec.reach, window_start)
            for position in self.needed(group, request.import_length):
                if position >= start:
                    page = req_blocks.page(g, self.block(group, position))
                    assert req_blocks.pool.is_exclusive(page, g, req_blocks)
                    self.write(g, page, position, request.prefix.salt, request.tokens)

    def run(self, batch):
        """Run a step, and return the sampled tokens."""
        step = batch.step
        for g, req_slot, block, page in step.table_updates:
            self.tables[g, req_slot, block] = page
        token_ids = iter(step.token_ids)
        chunks = []
        active = []  # A rank skips a request whose pending token was a stop token.
        for index, request in enumerate(batch.requests):
            req_slot = step.req_slots[index]
            start = step.num_computed[index]
            new_tokens = [next(token_ids) for _ in range(step.num_scheduled[index])]
            pending = new_tokens == [PENDING_TOKEN]
            tokens = self._sampled[req_slot] if pending else request.tokens[:start] + new_tokens
            save_offsets = step.save_offsets.get(index, [])
            assert len(save_offsets) <= MAX_STEP_SAVES and save_offsets == sorted(set(save_offsets))
            assert all(0 < offset < len(new_tokens) for offset in save_offsets)
            chunks.append(_Chunk(req_slot, start, request.prefix.salt, tokens, save_offsets))
            if not (pending and tokens[-1] == STOP):
                active.append(chunks[-1])
        for g in range(len(self.groups)):
            self._run_group(g, active)
        sampling = [chunks[index] for index in step.sampling_indices]
        for chunk in sampling:
            self._sampled[chunk.req_slot] = [*chunk.tokens, successor(chunk.tokens)]
        return [self._sampled[chunk.req_slot][-1] for chunk in sampling]

    def _run_group(self, g, chunks):
        group = self.groups[g]
        for chunk in chunks:
            self.read(g, chunk)
        for chunk in chunks:
            for position in range(chunk.start, len(chunk.tokens)):
                page = self.tables[g, chunk.req_slot, self.block(group, position)]
                self.write(g, page, position, chunk.salt, chunk.tokens)
            for block, offset in enumerate(chunk.save_offsets if group.is_recurrent else [], 1):
                page = self.tables.pop((g, chunk.req_slot, block))  # It serves only this step.
                self.write(g, page, chunk.start + offset - 1, chunk.salt, chunk.tokens)
        if not group.is_recurrent:  # Attention reads after all requests have written.
            for chunk in chunks:
                self.read(g, chunk)

    def write(self, g, page, position, salt, tokens):
        group = self.groups[g]
        rows = self.page("device", page, group.page_bytes)
        rows[self.row(group, position)] = (g, salt, bytes(tokens[: position + 1]))

    def read(self, g, chunk):
        group = self.groups[g]
        for position in self.needed(group, chunk.start):
            page = self.tables[g, chunk.req_slot, self.block(group, position)]
            found = self.pages["device"][page][self.row(group, position)]
            assert found == (g, chunk.salt, bytes(chunk.tokens[: position + 1]))

    def block(self, group, position):
        return 0 if group.is_recurrent else position // group.block_size

    def row(self, group, position):
        return 0 if group.is_recurrent else position % group.block_size

    def needed(self, group, position):
        """List the last token of each row that resuming at `position` needs."""
        rows = group.spec.rows_needed(position)
        stride = group.spec.stride
        return range((rows.start + 1) * stride - 1, rows.stop * stride, stride)


class Bench:
    """Does what `Worker` does with a scheduler, one move at a time."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.cache = scheduler.prefix_policy.cache
        self.rank = FakeRank(scheduler.pool.groups)
        self.flight = deque()
        self.heard = set()  # What a router would believe to be cached.

    def advance(self):
        batch = self.scheduler.schedule()
        self.flush()
        sampled = self.rank.run(batch)
        self.scheduler.queued(batch)
        self.flush()
        for index, offsets in batch.step.save_offsets.items():
            for offset in offsets:
                self.check_saved_state(
                    batch.requests[index], batch.step.num_computed[index] + offset
                )
        self.flight.append((batch, sampled, self.cache.take_unannounced()))
        return batch

    def check_saved_state(self, request, position):
        """Check every row of the state that is saved at a position, unless it has been evicted."""
        salt = request.prefix.salt
        node = self.cache.device.nodes.get(TokenChain("model", request.as_prompt()).key(position))
        for g in (node and node.saved_state) or ():
            group = self.rank.groups[g]
            for token in self.rank.needed(group, position):
                block = self.rank.block(group, token)
                (page,) = self.cache.device.pages(node, g, range(block, block + 1))
                found = self.rank.pages["device"][page][self.rank.row(group, token)]
                assert found == (g, salt, bytes(request.tokens[: token + 1]))

    def flush(self):
        self.rank.copy(self.cache.take_copies())

    def complete_import(self, request):
        self.flush()
        self.rank.fill(request)
        self.scheduler.imported(request)

    def apply(self):
        batch, sampled, new_entries = self.flight.popleft()
        self.cache.announce(new_entries)
        for index, token in zip(batch.step.sampling_indices, sampled, strict=True):
            request = batch.requests[index]
            request.num_pending_tokens -= 1
            if request.status is not RequestStatus.FINISHED:
                request.tokens.append(token)
                if request.finish_reason:
                    self.scheduler.remove(request)
        self.heard = believe(self.heard, self.cache.take_events())

    def finish(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while self.scheduler.running or self.scheduler.waiting or self.flight:
            if self.scheduler.running or self.scheduler.waiting:
                self.advance()
            self.apply()
        return requests[0] if requests else None


def believe(heard, events):
    """Apply cache events as a router does. Each event must change what is believed."""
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
