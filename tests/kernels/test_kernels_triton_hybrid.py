"""The Triton kernels for recurrent, expert and latent layers, and for DCP and fp8 caches."""

# ruff: noqa: F401, F811 (imported fixtures)

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.kernels.interface import PagedCache
from kvspan.kernels.parameters import DecayArgs, RoutingArgs, SparseSelection
from kvspan.kernels.reference import TorchOps
from support import op_checks_hybrid, zoo
from support.driver import Driver, largest_error
from support.op_checks import assert_matches, ints, noise, sliced
from support.op_checks_hybrid import FP8, CacheFormat, RecurrenceShape, batch_of, run_both
from support.triton_fixtures import make_ops, ops, quiet_numpy, with_dtypes

pytestmark = quiet_numpy

# New and resumed sequences: of one token, shorter than a conv state, and of several chunks.
# None is padding.
MIXED = [(0, 1), (5, 40), None, (0, 2), (9, 10), (7, 9)]
DCP_SHARDS = [CacheFormat(FP8, 32, dcp_rank=1, dcp_size=2), CacheFormat(dcp_rank=1, dcp_size=3)]
RECURRENCES = {
    "by head": RecurrenceShape(heads=2, key_heads=1, key_size=24, size=20),
    "by row": RecurrenceShape(heads=2, key_heads=2, key_size=24, size=16, by_row=True),
    "with a floor": RecurrenceShape(
        heads=1, key_heads=1, key_size=128, size=40, by_row=True, floor=-5
    ),
    "mamba2": RecurrenceShape("selective_scan", heads=2, key_heads=1, key_size=8, size=16),
}


def test_causal_conv1d(ops):
    op_checks_hybrid.check_causal_conv1d(ops, MIXED, heads=3, size=100, bias=True, dtype=ops.dtype)
    op_checks_hybrid.check_causal_conv1d(ops, [(0, 3), (4, 5)], taps=2, dtype=torch.float16)
    op_checks_hybrid.check_causal_conv1d(ops, [(3, 43)], taps=19)
    op_checks_hybrid.check_causal_conv1d_many(ops, MIXED[:3], [(1, 24), (1, 24), (3, 100)])


@pytest.mark.parametrize("name", RECURRENCES)
def test_recurrence(make_ops, name):
    op_checks_hybrid.check_recurrence(make_ops(torch.float32), RECURRENCES[name], MIXED)
    op_checks_hybrid.check_recurrence(make_ops(torch.float16), RECURRENCES[name], [(3, 4), (0, 17)])


def test_a_recurrence_goes_on_where_a_library_stopped(make_ops):
    ops = make_ops(torch.float32)
    from kvspan.kernels.triton import recurrence  # only now, once the interpreter is chosen

    layer = RecurrenceShape(heads=1, key_heads=1, size=16)
    steps = [(0, 30), (4, 7), (9, 10)]
    num_done = [21, 3, 0]
    batch = op_checks_hybrid.saving_batch_of(ops, steps)
    inputs = layer.inputs(34)
    (decay,) = layer.parameters(ops)
    reference = TorchOps(ops.dtype)
    expected = op_checks_hybrid.moved(layer.state(ops, steps), "cpu")
    state = op_checks_hybrid.moved(expected, "cpu")
    host_decay, host_batch = op_checks_hybrid.moved([decay, batch], "cpu")
    expected_out = torch.zeros(34, 1, 16)
    reference.gated_delta(expected_out, *inputs, host_decay, expected, host_batch)
    # The library's part: the first 21 tokens of one sequence, and all of the next.
    first_tokens = [x[[*range(21), 30, 31, 32]] for x in inputs]
    first_batch = batch_of(reference, [(0, 21), (4, 7)])
    reference.gated_delta(torch.zeros(24, 1, 16), *first_tokens, host_decay, state, first_batch)
    expected.data[expected.block_table[0, 1:4]] = torch.nan  # The saves before token 21.
    expected.data[expected.block_table[1, 1:3]] = torch.nan
    expected_out[[*range(21), 30, 31, 32]] = 0

    state = op_checks_hybrid.moved(state, ops.device)
    out, *qkv_forget, beta = (sliced(ops, x) for x in (0 * expected_out, *inputs))
    done = ints(num_done, ops.device)
    recurrence.scan(ops._device, out, *qkv_forget, decay, state, batch, beta=beta, num_done=done)
    assert_matches(out, expected_out)
    op_checks_hybrid.assert_close(state.data, expected.data)


@pytest.mark.parametrize("by_row", [False, True])
def test_a_strong_decay_does_not_swallow_weak_ones_nor_do_equal_keys_blow_up(make_ops, by_row):
    ops = make_ops(torch.float32)
    steps = [(1, 33)]
    layer = RecurrenceShape(heads=1, key_heads=1, size=16, by_row=by_row)
    queries, keys, values, forget, beta = layer.inputs(32)
    keys[:] = keys[0].clone()
    beta[:] = 8
    forget[:] = -12
    forget[[1, 20], 0, 0] = torch.tensor([1e4, 3e38])
    decay = op_checks_hybrid.moved(DecayArgs(torch.tensor([3000.0]), 0 * forget[0]), ops.device)
    out, *inputs = (sliced(ops, x) for x in (values, queries, keys, values, forget, beta))
    state = layer.state(ops, steps)
    # The reference multiplies g by a mask, so it needs a finite one.
    finite = [*inputs[:3], inputs[3].clamp(max=1e4), inputs[4]]
    expected = run_both(ops, layer.op, out, *finite, decay, state, batch_of(ops, steps))
    state = layer.state(ops, steps)
    ops.gated_delta(out, *inputs, decay, state, batch_of(ops, steps))
    assert_matches(out, expected[0])
    op_checks_hybrid.assert_close(state.data, expected[-2].data)


def test_route(make_ops):
    ops = make_ops(torch.float32)
    bias = 0.1 * noise(18, seed=1)
    for routing in (
        RoutingArgs("softmax", renormalise=False),
        RoutingArgs("sigmoid", bias, scale=2.5),
        RoutingArgs("sigmoid", bias, num_groups=6, topk_groups=2),
    ):
        op_checks_hybrid.check_route(ops, routing, tokens=4, experts=18)
    op_checks_hybrid.check_shared_expert(ops)


def test_other_ranks_experts_are_skipped(ops):
    op_checks_hybrid.check_local_experts(ops, tokens=17)  # With so many, they are sorted.


def test_weighted_sum_and_hyper_connection_weights(ops):
    op_checks_hybrid.check_weighted_sum(ops, 2, 1, 8, 1100, add=True)
    op_checks_hybrid.check_weighted_sum(ops, 2, 3, 5, 40)
    op_checks_hybrid.check_hyper_connection_weights(ops, 2, 4, 5)
    op_checks_hybrid.check_hyper_connection_weights(ops, 2, 3, 1)


def test_fp8_rows_round_as_the_reference_does(make_ops):
    op_checks_hybrid.check_store_fp8(make_ops(torch.float32), "key", size=250)


def test_a_row_with_nan_is_not_stored_as_numbers(make_ops):
    ops = make_ops(torch.float32)
    x = noise(1, 1, 16)
    x[..., 3] = torch.nan
    cache = CacheFormat(FP8).empty(ops, "key", 1, 16, [1])
    cache.scales.zero_()
    ops.store(cache, x.to(ops.device), batch_of(ops, [(0, 1)]))
    assert int(cache.scales.isnan().sum()) == 1


@pytest.mark.parametrize(("dtype", "cache_format"), with_dtypes(DCP_SHARDS), ids=str)
def test_attention_over_a_dcp_shard(make_ops, dtype, cache_format):
    """On this DCP rank, the first tokens have no key to attend to."""
    ops = make_ops(dtype)
    steps = [(0, 1), (12, 35), None, (69, 70)]
    op_checks_hybrid.check_attend(
        ops, cache_format, steps, heads=2, kv_heads=1, size=24, sinks=cache_format.dtype == FP8
    )
    op_checks_hybrid.check_attend_latent(ops, cache_format, steps[1:], heads=3, size=24, extra=8)


def test_latent_attention(ops):
    op_checks_hybrid.check_attend_latent(
        ops, CacheFormat(ops.dtype), [(17, 19), (3, 4)], 40, 512, 64
    )


@pytest.mark.parametrize(
    ("dtype", "cache_format"), with_dtypes([DCP_SHARDS[0], CacheFormat()]), ids=str
)
def test_latent_attention_with_a_selection(make_ops, dtype, cache_format):
    ops = make_ops(dtype)
    steps = [(1, 4), None, (44, 47), (20, 21)]
    op_checks_hybrid.check_attend_latent(ops, cache_format, steps, heads=18, extra=0, pools=(3, 11))


def test_a_selection_reads_only_its_own_pages(make_ops):
    """The other block table entries are invalid, and a walk over all tokens would never end."""
    ops = make_ops(torch.float32)
    position = 2**30 + 1
    data = noise(2, 1, 2**15, 16).to(ops.device)
    table = torch.full(
        (1, 2**15 + 1), op_checks_hybrid.WILD_PAGE, dtype=torch.int32, device=ops.device
    )
    table[0, 0] = 1
    table[0, -1] = 0
    out = torch.ones(1, 1, 16, device=ops.device)
    batch = batch_of(ops, [(position, position + 1)])
    selection = SparseSelection(ints([[2]], ops.device), 4)
    ops.attend_latent(out, 0 * out, None, PagedCache(data, table), batch, 1.0, selection)
    op_checks_hybrid.assert_close(out[0, 0], torch.cat([data[1, 0, 8:12], data[0, 0, :2]]).mean(0))


def test_pool_keys(ops):
    op_checks_hybrid.check_pool_keys(ops, [(0, 1), (14, 21), None, (5, 6)], 3, 20, 2, ops.dtype)


def test_select_pools(ops):
    op_checks_hybrid.check_select_pools(
        ops, [(0, 1), (22, 25), None, (4500, 4501)], dtype=ops.dtype
    )
    op_checks_hybrid.check_select_pools(ops, [(1300, 1301), (9, 10)], 2, 600, heads=1, block=3)


def test_sizes_beyond_the_kernels_are_refused(make_ops):
    ops = make_ops(torch.float32)
    with pytest.raises(ConfigError, match=r"latent size.*512 \+ 64, got 520 \+ 16"):
        op_checks_hybrid.check_attend_latent(ops, CacheFormat(), [(0, 1)], size=520)
    with pytest.raises(ConfigError, match=r"state size.*256, got 264"):
        op_checks_hybrid.check_recurrence(ops, RecurrenceShape(key_size=264), [(0, 1)])


def test_glm_equals_transformers(make_ops):
    """This model has KDA, sparse latent attention, experts and hyper-connections."""
    folder = zoo.tiny("glm5_next", num_hidden_layers=2)
    driver = Driver(folder, ops=make_ops(torch.float32))
    assert largest_error(driver, folder, schedule=[(19, 0), (1, 2)]) < 1e-4
