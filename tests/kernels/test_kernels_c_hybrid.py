"""The C kernels for recurrent, expert and latent layers, and for DCP and fp8 caches."""

import gc
import itertools
from dataclasses import replace

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.kernels import fp8
from kvspan.kernels.interface import AttentionMask
from kvspan.kernels.parameters import PoolingArgs, RoutingArgs, SparseSelection
from support import c_fixtures
from support import op_checks_hybrid as checks
from support.op_checks import bits, ints, make_batch, noise
from support.op_checks_hybrid import FP8, CacheFormat, RecurrenceShape

DTYPES = c_fixtures.DTYPES
make_ops = c_fixtures.make_ops
ops = c_fixtures.ops

SHORT = [(0, 1), (0, 37), None, (7, 8), (30, 47), (1, 3), (0, 2), None]
LONG = [(0, 1), (0, 50), None, (575, 576), (250, 275), (16, 17), None]
RECURRENCES = [
    RecurrenceShape(),
    RecurrenceShape(heads=2, key_heads=2, key_size=128, size=128),
    RecurrenceShape(heads=3, key_heads=3, key_size=24, size=56, by_row=True),
    RecurrenceShape(heads=2, key_heads=1, key_size=8, size=8, by_row=True, floor=-5.0),
    RecurrenceShape("selective_scan", heads=6, key_size=40, size=72),
]
CACHES = [
    CacheFormat(),
    CacheFormat(torch.float16, block=48),
    CacheFormat(FP8),
    CacheFormat(torch.bfloat16, dcp_rank=0, dcp_size=2),
    CacheFormat(FP8, block=32, dcp_rank=1, dcp_size=2),
    CacheFormat(dcp_rank=2, dcp_size=3),
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_causal_conv1d(ops, dtype):
    for taps, size in [(2, 8), (4, 128), (5, 40)]:
        checks.check_causal_conv1d(ops, SHORT, 3, size, taps, bias=taps != 4, dtype=dtype)


@pytest.mark.parametrize("layer", RECURRENCES)
def test_recurrences(ops, layer):
    checks.check_recurrence(ops, layer, SHORT)


@pytest.mark.parametrize("dtype", DTYPES)
def test_grouped_matmul(make_ops, dtype):
    ops = make_ops(dtype)
    for tokens, (outputs, inputs) in itertools.product([1, 2, 9], [(1, 1), (13, 7), (201, 133)]):
        checks.check_grouped_matmul(ops, tokens, outputs, inputs, bias=True, shared=tokens == 2)
        checks.check_grouped_matmul(ops, tokens, outputs, inputs, chosen=None)
    checks.check_grouped_matmul(ops, 130, 70, 1100, members=3)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_route(ops, score):
    for experts, chosen in [(2, 1), (5, 5), (131, 10)]:
        checks.check_route(ops, RoutingArgs(score), 40, experts, chosen)
    checks.check_route(ops, RoutingArgs(score, noise(16) / 9, renormalise=False, scale=2.5))
    for groups, kept in [(4, 2), (12, 3), (24, 24)]:
        checks.check_route(ops, RoutingArgs(score, noise(24) / 9, groups, kept), 40, 24, 5)


def test_a_shared_expert_is_routed_last(ops):
    checks.check_shared_expert(ops)


def test_other_ranks_experts_are_skipped(ops):
    checks.check_local_experts(ops)


def test_weighted_sum_and_hyper_connection_weights(ops):
    for shape, add in itertools.product(
        [(1, 1, 1, 3), (9, 1, 8, 64), (70, 4, 5, 141)], [False, True]
    ):
        checks.check_weighted_sum(ops, *shape, add=add)
    for streams, iterations in [(1, 1), (2, 1), (4, 20), (9, 3)]:
        checks.check_hyper_connection_weights(ops, 30, streams, iterations)


@pytest.mark.parametrize("cache", CACHES)
def test_attention_over_any_cache(ops, cache):
    checks.check_attend(ops, cache, LONG, heads=6, size=64)
    checks.check_attend(ops, cache, LONG, heads=2, size=24, sinks=True)
    checks.check_attend_within_images(ops, cache)
    if cache.dcp_size == 1:
        checks.check_attend(ops, cache, LONG, mask=AttentionMask(window=37))
        checks.check_attend_within_images(ops, cache, AttentionMask(window=9))


@pytest.mark.parametrize("cache", CACHES)
def test_latent_attention_over_any_cache(ops, cache):
    checks.check_attend_latent(ops, cache, LONG, heads=19, size=40, extra=8)
    checks.check_attend_latent(ops, cache, LONG, heads=3, extra=0, pools=(4, 20))
    checks.check_attend_latent(ops, cache, LONG, heads=1, size=8, pools=(24, 2))


def test_the_widest_rows(ops):
    steps = [(0, 2), (50, 51)]
    checks.check_attend_latent(ops, CacheFormat(), steps, heads=2, size=960, extra=64)
    checks.check_recurrence(ops, RecurrenceShape(heads=2, key_size=1024, size=40), steps)


def test_sparse_attention_reads_only_the_chosen_rows(ops):
    latents = CacheFormat().filled(ops, "latent", 1, 16, [200])
    batch = make_batch([(0, 197, 198)])
    queries = noise(1, 2, 16)
    selection = SparseSelection(ints([[1, 30, -1]]), 4)
    out, expected = torch.empty(2, 1, 2, 16)
    ops.attend_latent(expected, queries, None, latents, batch, 0.3, selection)
    latents.block_table[0, [block for block in range(13) if block not in (0, 7, 12)]] = -1
    latents.data[latents.block_table[0, 0], :, 8:] = torch.nan
    ops.attend_latent(out, queries, None, latents, batch, 0.3, selection)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("name", ["key", "value"])
def test_store_quantises_as_fp8_py_does(ops, name):
    for size in (13, 64):
        checks.check_store_fp8(ops, name, size)


def test_every_fp8_value_widens_exactly(ops):
    cache = CacheFormat(FP8).empty(ops, "value", 1, 256, [1])
    batch = make_batch([(0, 0, 1)])
    row = torch.arange(256, dtype=torch.uint8).view(FP8)
    cache.data[int(cache.block_table[0, 0]), 0, 0] = row
    cache.scales[:] = 0.3
    keys = CacheFormat(FP8).filled(ops, "key", 1, 8, [1])
    out = torch.empty(1, 1, 256)
    ops.attend(out, noise(1, 1, 8), keys, cache, batch, 1.0, AttentionMask())
    expected = fp8.dequantise(row, torch.tensor(0.3))
    torch.testing.assert_close(out[0, 0], expected, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_fp8_does_not_turn_a_broken_row_into_numbers(ops, poison):
    cache = CacheFormat(FP8).empty(ops, "latent", 1, 16, [3])
    batch = make_batch([(0, 0, 3)])
    x = noise(3, 1, 16)
    out = torch.empty(3, 1, 16)
    x[1, 0, 2] = poison
    ops.store(cache, x, batch)
    ops.attend_latent(out, noise(3, 1, 16), None, cache, batch, 1.0)
    assert out[0].isfinite().all() and out[1:].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_sparse_indexer(ops, dtype):
    for pool, size, block in [(4, 16, 4), (16, 40, 1), (3, 8, 7)]:
        checks.check_pool_keys(ops, LONG, pool, size, block, dtype)
        for count, heads in [(1, 1), (5, 35), (64, 8)]:
            checks.check_select_pools(ops, LONG, pool, count, heads, size, block, dtype)


def in_chunks(ops, length, run):
    """Yield `run(steps)` for several ways to chunk a sequence. Each step is (tokens, batch).

    The sequence has request slot 0. Each batch begins with one token of another sequence.
    """
    for chunk, num_threads in [(length, 1), (1, 2), (7, 1), (49, 5)]:
        ops.num_threads = num_threads
        steps = []
        for neighbour, start in enumerate(range(0, length, chunk)):
            stop = min(start + chunk, length)
            batch = make_batch([(1, neighbour, neighbour + 1), (0, start, stop)])
            steps.append(([neighbour, *range(start, stop)], batch))
        yield run(steps)


def assert_all_equal(results):
    first, *others = results
    assert not first.isnan().any() and all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("layer", RECURRENCES)
def test_a_recurrence_has_the_same_bits_however_it_is_chunked(ops, layer):
    inputs = layer.inputs(70)
    parameters = layer.parameters(ops)
    taps = noise(4, layer.heads, layer.size)
    fresh = [(0, 1), (0, 1)]

    def run(steps):
        state = layer.state(ops, fresh)
        outs = []
        conv_state = checks.make_states(ops, layer.heads, 3 * layer.size, torch.bfloat16, fresh)
        for tokens, batch in steps:
            queries, keys, x, *controls = (part[tokens] for part in inputs)
            values, out = torch.empty(2, *x.shape)
            ops.causal_conv1d(values, x, taps, None, conv_state, batch)
            getattr(ops, layer.op)(out, queries, keys, values, *controls, *parameters, state, batch)
            outs.append(out[1:].flatten())
        return torch.cat([*outs, state.data[state.block_table[0, 0]].flatten()])

    assert_all_equal(in_chunks(ops, 70, run))


@pytest.mark.parametrize("cache", CACHES[2:])
def test_dcp_and_fp8_attention_have_the_same_bits_however_chunked_and_paged(ops, cache):
    x = noise(600, 1, 24)
    queries = noise(600, 3, 24, seed=1)
    blocks = iter([16, 48, 128, 32])

    def run(steps):
        paging = replace(cache, block=next(blocks))
        outs = []
        keys, rows = (paging.empty(ops, name, 1, 24, [600, 600]) for name in ("key", "latent"))
        for tokens, batch in steps:
            out = torch.empty(2, len(tokens), 3, 24)
            lse = torch.empty(2, len(tokens), 3)
            ops.store(keys, x[tokens], batch)
            ops.store(rows, x[tokens], batch)
            ops.attend(
                out[0],
                queries[tokens],
                keys,
                rows,
                batch,
                scale=0.3,
                mask=AttentionMask(),
                lse=lse[0],
            )
            ops.attend_latent(out[1], queries[tokens], None, rows, batch, scale=0.3, lse=lse[1])
            outs.append(torch.cat([out, lse[..., None]], -1)[:, 1:])
        return torch.cat(outs, 1)

    assert_all_equal(in_chunks(ops, 600, run))


def test_an_expert_gives_the_same_bits_in_a_stack_as_alone(ops):
    matrices = noise(3, 150, 1100)
    weights = [ops.pack(m.to(dtype), noise(150)) for m, dtype in zip(matrices, DTYPES, strict=True)]
    x = noise(120, 1100)
    topk_ids = noise(120, 3).argsort()[:, :2]
    alone = torch.empty(3, 120, 150)
    for out, weight in zip(alone, weights, strict=True):
        ops.matmul(out, x, weight)
    expected = alone[topk_ids, torch.arange(120)[:, None]]
    stack = ops.stack(weights)
    for tokens, num_threads in [(1, 1), (2, 4), (8, 2), (120, 1), (120, 5)]:
        ops.num_threads = num_threads
        out = torch.empty(tokens, 2, 150)
        ops.grouped_matmul(out, x[:tokens, None].expand(-1, 2, -1), stack, topk_ids[:tokens].int())
        assert torch.equal(out, expected[:tokens])


def test_a_replay_owns_its_stack_and_follows_the_expert_ids(ops):
    topk_ids = ints([[0]])
    out = torch.empty(1, 1, 8)

    def step():
        stack = ops.stack([ops.pack(torch.full((8, 4), n), torch.ones(8)) for n in (1.0, 2.0)])
        ops.grouped_matmul(out, torch.ones(1, 1, 4), stack, topk_ids)

    replay = ops.capture(step)
    ops._packer = None  # it holds the rest of the matrices' slab
    gc.collect()
    topk_ids[0, 0] = 1
    replay()
    assert out.flatten().tolist() == [9] * 8


def test_wrong_sizes_and_indices_are_refused(ops):
    with pytest.raises(ConfigError, match=r"recurrent head size.*not 12"):
        checks.check_recurrence(ops, RecurrenceShape(size=12), [(0, 1)])
    with pytest.raises(ConfigError, match=r"latent size.*not 1032"):
        checks.check_attend_latent(ops, CacheFormat(), [(0, 1)], size=1024, extra=8)
    x = noise(1, 1, 16)
    out = torch.zeros(1, 1, 16)
    stack = ops.stack([ops.pack(noise(16, 16))])
    for expert_id in (-2, 1):
        with pytest.raises(RuntimeError, match="outside the stack"):
            ops.grouped_matmul(out, x, stack, ints([[expert_id]]))

    rows = CacheFormat().filled(ops, "latent", 1, 16, [16])
    conv_state = CacheFormat(block=1).empty(ops, "", 1, 16, [1])
    pooling = PoolingArgs(noise(16), noise(16), 0.1, noise(1, 16))
    before = bits(rows.data).clone()
    for span in [(1, 3, 4), (0, 16, 17), (0, -1, 0)]:
        batch = make_batch([span])
        for op, *arguments in [
            (ops.attend_latent, out, x, None, rows, batch, 1.0),
            (ops.pool_keys, rows, rows, rows, pooling, batch),
            (ops.select_pools, ints([[0]]), x, noise(1, 1), rows, 1, batch),
        ]:
            with pytest.raises(RuntimeError, match="outside the cache"):
                op(*arguments)
    with pytest.raises(RuntimeError, match="outside the cache"):
        ops.causal_conv1d(out, x, noise(2, 1, 16), None, conv_state, make_batch([(1, 0, 1)]))
    batch = make_batch([(0, 6, 7)])
    with pytest.raises(RuntimeError, match="outside its past"):
        ops.attend_latent(out, x, None, rows, batch, 1.0, SparseSelection(ints([[1]]), 4))
    with pytest.raises(RuntimeError, match="outside the batch"):
        ops.causal_conv1d(
            out, x, noise(2, 1, 16), None, conv_state, replace(batch, query_start_loc=ints([0, 2]))
        )
    assert torch.equal(bits(rows.data), before) and not out.any()
