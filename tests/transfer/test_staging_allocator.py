"""Workers that send to each other always get their chunks through."""

import asyncio

from hypothesis import given
from hypothesis import strategies as st

from kvspan.cache.groups import build_groups
from kvspan.cache.spec import KVCacheSpec, TensorSpec
from kvspan.transfer.staging.allocator import StagingAllocator, check_staging_size

STAGING_BYTES = 64 << 10


def recurrent_groups(state_bytes):
    state = TensorSpec("state", 1, ("value",), (state_bytes // 4,), "float32")
    return build_groups(((KVCacheSpec("state", (state,), "recurrent"),),), block_size=16)


async def count_stuck_chunks(groups, chunks):
    """Stage all the (sender, receiver, size) chunks that fit before any is read, then read them."""
    allocators = [StagingAllocator(STAGING_BYTES, groups) for _ in range(3)]

    async def send(sender, receiver, size):
        outgoing = await allocators[sender].acquire(size, str(receiver), outgoing=True)
        await asyncio.sleep(0)
        incoming = await allocators[receiver].acquire(size, str(sender))
        await asyncio.sleep(0)
        allocators[sender].release(outgoing)
        allocators[receiver].release(incoming)

    tasks = [asyncio.create_task(send(*chunk)) for chunk in chunks]
    for _ in range(10 * len(chunks)):
        await asyncio.sleep(0)
    return sum(not task.done() for task in tasks)


def test_states_of_nearly_half_of_staging_cross_between_three_workers():
    groups = recurrent_groups(24 << 10)
    check_staging_size(STAGING_BYTES, groups)
    chunks = [(one, other, 24 << 10) for one in range(3) for other in range(3) if one != other]
    assert asyncio.run(count_stuck_chunks(groups, chunks)) == 0


@given(st.data())
def test_no_mix_of_accepted_chunks_deadlocks(data):
    groups = recurrent_groups(data.draw(st.integers(1, 31)) << 10)
    largest = StagingAllocator(STAGING_BYTES, groups).max_incoming_bytes
    sizes = st.just(largest) | st.integers(1, largest)
    drawn = data.draw(st.lists(st.tuples(st.permutations(range(3)), sizes), max_size=30))
    chunks = [(workers[0], workers[1], size) for workers, size in drawn]
    assert asyncio.run(count_stuck_chunks(groups, chunks)) == 0


def test_the_reserve_takes_little_more_than_one_chunk_of_a_large_staging():
    allocator = StagingAllocator(256 << 20, recurrent_groups(2 << 20))
    assert allocator.max_incoming_bytes == (36 << 20) + 256
