"""Every family on the C kernels, under capture."""

import pytest
import torch

from kvspan.kernels.c.ops import COps
from support import zoo
from support.driver import Driver, largest_error, token_ids


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_equals_transformers_in_one_call_a_step(family, monkeypatch):
    folder = zoo.tiny(family)
    ops = COps(torch.float32)
    driver = Driver(folder, ops=ops)
    run = ops._commands._run
    calls = []

    def counted_run(*arguments):
        calls.append(arguments)
        return run(*arguments)

    monkeypatch.setattr(ops._commands, "_run", counted_run)
    driver.step((0, 0, token_ids(3)))
    assert len(calls) == 1
    assert largest_error(driver, folder) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_the_same_bits_alone_batched_and_chunked(family, dtype):
    folder = zoo.tiny(family)
    ops = COps(getattr(torch, dtype))
    ids = token_ids(90)
    others = token_ids(90, seed=1)
    (alone,) = Driver(folder, dtype, ops).step((0, 0, ids))

    driver = Driver(folder, dtype, ops, block_size=48)
    pieces = []
    num_computed = 0
    for step, count in enumerate([1, 2, 33, 1, 1, 1, 17, 1, 33]):
        ops.num_threads = 1 + step % 3
        chunk = (2, num_computed, ids[num_computed : num_computed + count])
        fresh = (0, 0, others[: 5 * step + 1])
        decode = (1, step, [others[step]])
        padding = (-1, 0, [0])
        pieces.append(driver.step(decode, chunk, fresh, padding)[1])
        num_computed += count
    assert torch.equal(torch.cat(pieces), alone)
