"""The scheduler and the pool, against a rank that only remembers what each row holds."""

import asyncio
import random
import subprocess
import sys
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from spans import attention, latent, models, recurrent

from kvspan.cache.groups import PAGE_UNIT, form_groups
from kvspan.cache.holding import Holding
from kvspan.cache.pool import Pool, longest_sequence
from kvspan.core.layout import Layout
from kvspan.core.messages import Sampling
from kvspan.engine.scheduler import Scheduler
from kvspan.engine.sequence import Sequence, Stage
from kvspan.transfer.arena import Arena
from kvspan.transfer.manifest import SpanError


class Ledger:
    """Runs steps in order, and fails if one reads a row that is not its sequence's own."""

    def __init__(self, groups):
        self.groups, self.tables, self.rows = groups, {}, {}

    def row(self, group, page, position):
        """A row's address in the pool, so that overlapping pages of two groups would collide."""
        slot = 0 if group.in_place else position % group.block_size
        return page * PAGE_UNIT + slot * (group.page_bytes // group.block_size)

    def fill(self, sequence):
        for g, group in enumerate(self.groups):
            for position in self.needed(group, sequence.import_length):
                (page,) = sequence.holding.pages(g, group.blocks_of(self.rows_of(group, position)))
                self.rows[self.row(group, page, position)] = sequence.id, g, position

    def run(self, plan):
        step = plan.step
        self.tables |= {(g, seat, block): page for g, seat, block, page in step.entries}
        work = list(zip(plan.sequences, step.seats, step.firsts, step.counts, strict=True))
        for g, group in enumerate(self.groups):

            def address(seat, position, g=g, group=group):
                block = 0 if group.in_place else position // group.block_size
                return self.row(group, self.tables[g, seat, block], position)

            def read(g=g, group=group):
                for sequence, seat, first, _ in work:
                    for position in self.needed(group, first):
                        assert self.rows[address(seat, position)] == (sequence.id, g, position)

            read()
            for sequence, seat, first, count in work:
                for position in range(first, first + count):
                    self.rows[address(seat, position)] = sequence.id, g, position
            if not group.in_place:  # attention reads only after the whole step has written
                read()

    def rows_of(self, group, position):
        return range(row := position // group.geometry.stride, row + 1)

    def needed(self, group, position):
        rows, stride = group.geometry.rows_needed(position), group.geometry.stride
        return range(
            (rows.start + 1) * stride - 1, rows.stop * stride, stride
        )  # each row's last token


@settings(max_examples=60)
@given(models(), st.integers(4, 40), st.integers(1, 3), st.floats(1, 3), st.integers())
def test_any_traffic_ends_with_right_rows_and_an_empty_pool(caches, budget, stages, room, seed):
    rng, groups = random.Random(seed), form_groups(caches, 16)
    size = max(group.page_bytes for group in groups)
    while longest_sequence(groups, size, budget, 120) < 120:
        size += size // 8
    pool = Pool(groups, max(size, int(size * room)))
    if longest_sequence(groups, pool.slabs * pool.slab_bytes, budget, 120) < 120:
        pool = Pool(groups, size)
    scheduler, ledger, flight = Scheduler(pool, 4, budget, stages), Ledger(groups), deque()
    sequences, aborted = [], set()

    for turn in range(20_000):
        if len(sequences) < 12 and rng.random() < 0.3:
            sampling = Sampling(rng.randint(1, 60))
            prompt = [0] * rng.randint(1, 60)
            imported = min(rng.choice([0, 5, 999]), len(prompt) - 1)
            sequences.append(Sequence(turn, prompt, sampling, print, None, imported))
            scheduler.add(sequences[-1])
        if sequences and rng.random() < 0.005:
            aborted.add(victim := rng.choice(sequences))
            scheduler.remove(victim)
        for sequence in scheduler.seated:
            if sequence.stage is Stage.IMPORTING and rng.random() < 0.5:
                ledger.fill(sequence)
                scheduler.imported(sequence)
        if len(flight) <= stages:
            plan = scheduler.plan()
            assert sum(plan.step.counts) == len(plan.step.ids) <= budget
            assert stages == 1 or not plan.step.fed
            ledger.run(plan)
            flight.append(plan)
        if rng.random() < 0.7:
            plan = flight.popleft()
            for sequence in (plan.sequences[index] for index in plan.step.drawing):
                sequence.draws_in_flight -= 1
                sequence.tokens.append(0)
                if sequence.finish:
                    scheduler.remove(sequence)
        slots = [n for n, group in zip(pool.in_use, groups, strict=True) if group.in_place]
        assert all(count == len(scheduler.seated) for count in slots)
        if len(sequences) == 12 and all(s.stage is Stage.ENDED for s in sequences):
            break

    for sequence in set(sequences) - aborted:
        assert len(sequence.tokens) - sequence.prompt_length == sequence.sampling.max_tokens
    assert not any(pool.in_use) and len(pool._free_slabs) == pool.slabs


def hybrid_scheduler(seats=4, budget=8, stages=1):
    groups = form_groups(((recurrent(2, 8),), (attention(1, 8),)), 16)
    return Scheduler(Pool(groups, 1 << 20), seats, budget, stages)


def add(scheduler, length, max_tokens=50):
    sequence = Sequence(length, [0] * length, Sampling(max_tokens), print)
    scheduler.add(sequence)
    return sequence


def slot(sequence):
    return sequence.holding.pages(0, range(1))[0]


def test_a_slot_is_kept_while_its_request_is_merely_unscheduled():
    scheduler = hybrid_scheduler(stages=2)
    first = add(scheduler, 3)
    scheduler.plan()
    held, second = slot(first), add(scheduler, 30)
    for _ in range(3):  # its draw never comes back, so it sits out
        assert scheduler.plan().sequences == [second]
    assert slot(first) == held != slot(second)


def test_state_memory_grows_with_requests_and_never_with_tokens():
    scheduler = hybrid_scheduler(budget=512)
    for count, length in enumerate([5, 3000], 1):
        sequence = add(scheduler, length)
        while not sequence.draws_in_flight:
            scheduler.plan()
            assert scheduler.pool.in_use[0] == count


def test_a_long_prompt_stalls_no_stream():
    scheduler = hybrid_scheduler()
    long, short = add(scheduler, 100), add(scheduler, 2)
    short.import_length = 1
    scheduler.plan()
    scheduler.imported(short)
    plan = scheduler.plan()
    assert (plan.sequences, plan.step.counts) == ([long, short], [7, 1])


def test_pipeline_stages_get_a_batch_each():
    scheduler = hybrid_scheduler(seats=6, stages=3)
    sequences = [add(scheduler, 1) for _ in range(6)]
    scheduler.plan()
    for sequence in sequences:
        sequence.draws_in_flight -= 1
        sequence.tokens.append(0)
    batches = [scheduler.plan().sequences for _ in range(4)]
    assert batches == [sequences[0:2], sequences[2:4], sequences[4:6], []]


PROBE = """
import sys
from kvspan.cache.geometry import Geometry, TensorSpec
from kvspan.cache.groups import form_groups
from kvspan.cache.pool import Pool
from kvspan.core.messages import Sampling
from kvspan.engine.scheduler import Scheduler
from kvspan.engine.sequence import Sequence
import kvspan.models.families, kvspan.router.placement, kvspan.transfer.plan

states = [Geometry(k, (TensorSpec(k, 1, ("d",), (64,), "float32"),), "recurrent") for k in "abcd"]
scheduler = Scheduler(Pool(form_groups(tuple((s,) for s in states), 16), 1 << 16), 8, 64)
for round in range(3):
    sequences = [Sequence(n, [0] * 3, Sampling(9), print) for n in range(4)]
    for sequence in sequences:
        scheduler.add(sequence)
    print(scheduler.plan().step)
    for sequence in sequences[round % 2 :: 2]:
        scheduler.remove(sequence)
assert "torch" not in sys.modules and "ray" not in sys.modules
"""


def test_slots_do_not_depend_on_hash_order_and_bookkeeping_needs_no_torch():
    runs = {
        subprocess.check_output([sys.executable, "-c", PROBE], env={"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(runs) == 1 and b"entries=[(0, 0, 0, 0), (1, 0, 0, 1)" in runs.pop()


def test_groups_draw_on_one_budget_with_no_fixed_split():
    groups = form_groups(((recurrent(8, 16),), (attention(1, 8),)), 16)
    pool = Pool(groups, 1 << 20)
    for group in (0, 1, 0):
        pages = []
        while pool.fits([group == 0, group == 1]):
            pages.append(pool.allocate(group, None))
        assert len(set(pages)) * groups[group].page_bytes > 0.9 * (1 << 20)
        for page in pages:
            pool.free(page)


def test_dcp_multiplies_the_blocks_of_full_and_latent_groups_only():
    sliding, chunked = (attention(1, 8, reach=r, extent=4096) for r in ("sliding", "chunked"))
    caches = ((latent(576),), (attention(1, 8),), (recurrent(96, 8),), (sliding,), (chunked,))
    layout = Layout(5, tp=8, dcp=8)
    groups = form_groups(caches, 1536, layout)
    assert [group.block_size for group in groups] == [12288, 12288, 1536, 1536, 1536]
    assert [group.page_rows for group in groups] == [1536, 1536, 1, 1536, 1536]
    assert groups[0].bytes_per_token(layout.place(3)) == 576 * 4 // 8
    for length, pages in [(12288, [1, 1, 1, 8, 8]), (12289, [2, 2, 1, 9, 9])]:
        pool = Pool(groups, 1 << 28)
        assert Holding(pool).grow(0, length) and pool.in_use == pages


def test_staging_has_a_quota_per_peer_and_quarantines_lent_buffers(monkeypatch):
    async def run():
        arena = Arena(4096)
        first = await arena.acquire(2048, "frozen")
        blocked = asyncio.ensure_future(arena.acquire(256, "frozen"))
        other = await asyncio.wait_for(arena.acquire(2048, "other"), 10)
        assert (first.offset, other.offset, blocked.done()) == (0, 2048, False)

        first.lend(read := asyncio.get_running_loop().create_future())
        arena.release(first)
        await asyncio.sleep(0)
        assert not blocked.done()
        with monkeypatch.context() as patch, pytest.raises(SpanError, match="never ended"):
            patch.setattr("kvspan.transfer.arena._OVERDUE_SECONDS", -1)
            await arena.acquire(256, "frozen")
        read.set_exception(OSError())
        assert (await blocked).offset == 0

        abandoned = asyncio.ensure_future(arena.acquire(2048, "other"))
        await asyncio.sleep(0)
        arena.release(other)  # grants it, but it is cancelled before it can wake
        abandoned.cancel()
        with pytest.raises(asyncio.CancelledError):
            await abandoned
        arena.release(blocked.result())
        assert (arena.buffers, arena._free) == (0, [(0, 4096)])

    asyncio.run(run())
