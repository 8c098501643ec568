"""Every family on the C kernels, under capture."""

import pytest
import torch

from kvspan.kernels.c.ops import COps
from support import zoo
from support.driver import Driver, largest_error, token_ids


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equals_transformers_in_one_call_a_step(family, monkeypatch):
    folder, ops = zoo.tiny(family), COps(torch.float32)
    driver, run, calls = Driver(folder, ops=ops), ops._commands._run, []
    monkeypatch.setattr(ops._commands, "_run", lambda *a: calls.append(a) or run(*a))
    driver.step((0, 0, token_ids(3)))
    assert len(calls) == 1
    assert largest_error(driver, folder) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_the_same_bits_alone_batched_and_chunked(family, dtype):
    folder, ops = zoo.tiny(family), COps(getattr(torch, dtype))
    ids, others = token_ids(90), token_ids(90, seed=1)
    (alone,) = Driver(folder, dtype, ops).step((0, 0, ids))

    driver, pieces, done = Driver(folder, dtype, ops, block_size=48), [], 0
    for turn, count in enumerate([1, 2, 33, 1, 1, 1, 17, 1, 33]):
        ops.num_threads = 1 + turn % 3
        chunk, fresh = (2, done, ids[done : done + count]), (0, 0, others[: 5 * turn + 1])
        pieces.append(driver.step((1, turn, [others[turn]]), chunk, fresh, (-1, 0, [0]))[1])
        done += count
    assert torch.equal(torch.cat(pieces), alone)
