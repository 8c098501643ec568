"""The scheduler, the page pool and the staging allocator. test_prefix.py adds random traffic."""

import asyncio
import os
import subprocess
import sys

import pytest

from kvspan.cache.groups import build_groups
from kvspan.cache.pool import PagePool
from kvspan.cache.request_blocks import RequestBlocks
from kvspan.core.messages import SamplingParams
from kvspan.core.parallel import ParallelConfig
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.request import Request
from kvspan.transfer.span.manifest import SpanError
from kvspan.transfer.staging.allocator import StagingAllocator
from support.fake_rank import scheduler_for
from support.spans import attention, latent, recurrent


def hybrid_scheduler(max_running=4, budget=8, stages=1):
    groups = build_groups(((recurrent(2, 8),), (attention(1, 8),)), 16)
    return scheduler_for(groups, 1 << 20, max_running=max_running, budget=budget, stages=stages)


def add_request(scheduler, length, max_tokens=50):
    request = Request(
        id=length,
        tokens=[length] * length,
        sampling=SamplingParams(max_tokens),
        policy=DecodePolicy(),
        emit=print,
    )
    scheduler.add(request)
    return request


def state_slot(request):
    return request.req_blocks.pages(0, range(1))[0]


def test_a_slot_is_kept_while_its_request_is_merely_unscheduled():
    scheduler = hybrid_scheduler(stages=2)
    first = add_request(scheduler, 1)
    scheduler.schedule()
    held = state_slot(first)
    second = add_request(scheduler, 30)
    for _ in range(3):  # The first request's sample never comes back, so it is left out.
        assert scheduler.schedule().requests == [second]
    assert state_slot(first) == held != state_slot(second)


def test_state_memory_grows_with_requests_and_never_with_tokens():
    scheduler = hybrid_scheduler(budget=512)
    for count, length in enumerate([5, 3000], 1):
        request = add_request(scheduler, length)
        while not request.num_pending_tokens:
            scheduler.queued(scheduler.schedule())
            assert scheduler.pool.num_in_use[0] == count


def test_a_long_prompt_stalls_no_stream():
    scheduler = hybrid_scheduler()
    long = add_request(scheduler, 100)
    short = add_request(scheduler, 2)
    short.import_length = 1
    scheduler.schedule()
    scheduler.imported(short)
    batch = scheduler.schedule()
    assert (batch.requests, batch.step.num_scheduled) == ([long, short], [7, 1])


def test_pipeline_stages_get_a_batch_each():
    scheduler = hybrid_scheduler(max_running=6, stages=3)
    requests = [add_request(scheduler, 1) for _ in range(6)]
    scheduler.schedule()
    for request in requests:
        request.num_pending_tokens -= 1
        request.tokens.append(0)
    batches = [scheduler.schedule().requests for _ in range(4)]
    assert batches == [requests[0:2], requests[2:4], requests[4:6], []]


PROBE = """
import sys
from kvspan.cache.spec import KVCacheSpec, TensorSpec
from kvspan.cache.groups import build_groups
from kvspan.cache.pool import PagePool
from kvspan.cache.prefix import PrefixCache
from kvspan.core.messages import SamplingParams
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.prefix_policy import PrefixCachePolicy
from kvspan.engine.scheduler.scheduler import Scheduler
from kvspan.engine.scheduler.request import Request
import kvspan.models.families, kvspan.router.placement.policy, kvspan.transfer.span.import_plan

caches = []
for name in "abcd":
    tensor = TensorSpec(name, 1, ("d",), (64,), "float32")
    caches.append((KVCacheSpec(name, (tensor,), "recurrent"),))
pool = PagePool(build_groups(tuple(caches), 16), 1 << 16)
scheduler = Scheduler(PrefixCachePolicy(PrefixCache(pool)), max_running=8, max_batch_tokens=64)
for round in range(3):
    requests = [Request(n, [0] * 3, SamplingParams(9), DecodePolicy(), print) for n in range(4)]
    for request in requests:
        scheduler.add(request)
    print(scheduler.schedule().step)
    for request in requests[round % 2 :: 2]:
        scheduler.remove(request)
assert "torch" not in sys.modules and "ray" not in sys.modules
"""


def test_slots_do_not_depend_on_hash_order_and_bookkeeping_needs_no_torch():
    runs = {
        subprocess.check_output(
            [sys.executable, "-c", PROBE], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "123"
    }
    assert len(runs) == 1
    assert b"table_updates=[(0, 0, 0, 0), (1, 0, 0, 1)" in runs.pop()


def test_groups_share_one_budget_with_no_fixed_split():
    groups = build_groups(((recurrent(8, 16),), (attention(1, 8),)), 16)
    pool = PagePool(groups, 1 << 20)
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
    parallel = ParallelConfig(5, tp=8, dcp=8)
    groups = build_groups(caches, 1536, parallel)
    assert [group.block_size for group in groups] == [12288, 12288, 1536, 1536, 1536]
    assert [group.page_rows for group in groups] == [1536, 1536, 1, 1536, 1536]
    assert groups[0].bytes_per_token(parallel.rank_info(3)) == 576 * 4 // 8
    for length, pages in [(12288, [1, 1, 1, 8, 8]), (12289, [2, 2, 1, 9, 9])]:
        pool = PagePool(groups, 1 << 28)
        assert RequestBlocks(pool).allocate(0, length)
        assert pool.num_in_use == pages


def test_staging_has_a_quota_per_peer_and_quarantines_lent_buffers(monkeypatch):
    async def run():
        allocator = StagingAllocator(4096)
        first = await allocator.acquire(2048, "frozen")
        blocked = asyncio.ensure_future(allocator.acquire(256, "frozen"))
        other = await asyncio.wait_for(allocator.acquire(2048, "other"), 10)
        assert (first.offset, other.offset, blocked.done()) == (0, 2048, False)

        read = asyncio.get_running_loop().create_future()
        first.attach_job(read)
        allocator.release(first)
        await asyncio.sleep(0)
        assert not blocked.done()
        with monkeypatch.context() as patch, pytest.raises(SpanError, match="never ended"):
            patch.setattr("kvspan.transfer.staging.allocator._OVERDUE_SECONDS", -1)
            await allocator.acquire(256, "frozen")
        read.set_exception(OSError())
        assert (await blocked).offset == 0

        abandoned = asyncio.ensure_future(allocator.acquire(2048, "other"))
        await asyncio.sleep(0)
        allocator.release(other)  # This grants a buffer to a waiter that never wakes.
        abandoned.cancel()
        with pytest.raises(asyncio.CancelledError):
            await abandoned
        allocator.release(blocked.result())
        assert (allocator.num_buffers, allocator._free) == (0, [(0, 4096)])

    asyncio.run(run())
