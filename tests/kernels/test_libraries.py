"""Each library's adapter against the torch reference, with stand-ins where there is no GPU."""

# ruff: noqa: F401, F811 (imported fixtures)

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies

from kvspan.kernels import fp8
from kvspan.kernels.interface import AttentionMask, HostLengths, LatentMaps, LaunchCounts
from kvspan.kernels.libraries.segments import choose_segments
from kvspan.kernels.libraries.trials import Thresholds
from kvspan.kernels.quantised import Quantised
from kvspan.kernels.reference import TorchOps
from support import quantising
from support.library_stand_ins import libraries, make_library_ops
from support.op_checks import CAUSAL, assert_matches, host, noise, sliced
from support.op_checks_hybrid import (
    FP8,
    CacheFormat,
    RecurrenceShape,
    assert_close,
    batch_of,
    ends,
    moved,
    saving_batch_of,
)
from support.triton_fixtures import ON_GPU, make_ops, quiet_numpy

pytestmark = quiet_numpy


@pytest.fixture
def ops(make_library_ops):
    return make_library_ops()


def run_with(ops, call, run):
    """Run ops with a library call wherever it is offered, unchecked. Returns the launches."""
    ops.use_libraries({trial.shape: call for trial in ops._list_trials(run) if call in trial.calls})
    counts = LaunchCounts()
    ops.count_launches(counts)
    run()
    ops.count_launches(None)
    return counts.kernels


def with_host(batch):
    """Add the lengths that the runner gives a step that is not captured."""
    starts = batch.query_start_loc[:-1]
    rows = [] if batch.save_offsets is None else batch.save_offsets.tolist()
    lengths = HostLengths(
        req_slots=batch.req_slots.tolist(),
        query_lens=batch.query_start_loc.diff().tolist(),
        context_lens=batch.positions[starts].tolist(),
        save_offsets={index: list(filter(None, row)) for index, row in enumerate(rows) if row[0]},
    )
    return replace(batch, host=lengths)


def block_fp8(num_rows, num_columns, seed=0, block=(128, 128)):
    matrix = noise(num_rows, num_columns, seed=seed) * num_columns**-0.5
    matrix *= torch.linspace(0.3, 1.5, num_columns) * torch.linspace(1.5, 0.5, num_rows)[:, None]
    codes, scales, _ = quantising.fp8(matrix, *block)
    row_scales = scales.repeat_interleave(block[0], 0)[:num_rows]
    return Quantised("fp8", codes.view(torch.uint8), row_scales, group_size=block[1])


def rounded_to_fp8(x):
    return fp8.dequantise(*fp8.quantise(host(x).unflatten(-1, (-1, 128)))).flatten(-2)


@pytest.mark.parametrize(
    ("has_bias", "add", "to_float32"), list(itertools.product([False, True], repeat=3))
)
def test_cublas(ops, has_bias, add, to_float32):
    matrix = (noise(24, 40, seed=1) / 6).half()
    bias = noise(24, seed=2).half() if has_bias else None
    weight = ops.pack(matrix, bias)
    x = sliced(ops, noise(7, 40))
    out = sliced(ops, noise(7, 24, seed=3), torch.float32 if to_float32 else None)
    expected = host(x) @ matrix.float().T + (bias if has_bias else 0) + add * host(out)
    launches = run_with(ops, "cublas", lambda: ops.matmul(out, x, weight, add))
    assert launches["cublas"] == 1 and not launches["_matmul"]
    assert_matches(out, expected)


@pytest.mark.parametrize("call", ["scaled_mm", "fp8_matmul"])
@pytest.mark.parametrize(("num_tokens", "add"), [(8, False), (1, False), (6, True)])
def test_block_fp8(ops, call, num_tokens, add):
    matrix = block_fp8(256, 384)  # Its three scales along K need padding.
    weight = ops.pack_quantised([matrix], None)
    x = sliced(ops, noise(num_tokens, 384) * torch.linspace(0.1, 2, 384))
    out = noise(num_tokens, 256, seed=1).to(ops.device, torch.float32 if add else ops.dtype)
    expected = rounded_to_fp8(x) @ matrix.dequantise().T + add * host(out)
    launches = run_with(ops, call, lambda: ops.matmul(out, x, weight, add))
    assert launches["_quantise_groups"] == 1 and not launches["_matmul"]
    assert launches["scaled_mm"] == (call == "scaled_mm") * (1 if num_tokens == 8 else 2)
    assert_close(out, expected, 2e-3)


def test_fp8_weights_that_scaled_mm_cannot_take(ops):
    """One has scales by row, one a partial block, and one is cut in the middle of a block."""
    whole = block_fp8(256, 128)
    cut = replace(whole, codes=whole.codes[64:192], scales=whole.scales[64:192])
    x = sliced(ops, noise(5, 256))
    for matrix in (block_fp8(40, 256, block=(1, 256)), block_fp8(72, 128), cut):
        num_outputs, num_inputs = matrix.shape
        plain = (noise(8, num_inputs) / 16).half()
        bias = noise(num_outputs + 8).half() if matrix is not cut else None
        weight = ops.pack_quantised([matrix, plain], bias)
        out = sliced(ops, torch.zeros(5, num_outputs + 8))
        inputs = x[:, :num_inputs]

        def run(out=out, inputs=inputs, weight=weight):
            ops.matmul(out, inputs, weight)

        assert all("scaled_mm" not in trial.calls for trial in ops._list_trials(run))
        assert run_with(ops, "fp8_matmul", run)["_fp8_matmul"] == 1
        parts = [rounded_to_fp8(inputs) @ matrix.dequantise().T, host(inputs) @ plain.float().T]
        assert_matches(out, torch.cat(parts, 1) + (0 if bias is None else bias))


@pytest.mark.parametrize(("num_tokens", "inputs_per_token"), [(3, 2), (20, 1)])
def test_fp8_experts(ops, num_tokens, inputs_per_token):
    """The stack's last expert is not quantised, and -1 is another rank's."""
    matrices = [*(block_fp8(40, 256, seed) for seed in range(3)), (noise(40, 256) / 16).half()]
    stack = ops.stack([ops.pack_quantised([matrix], None) for matrix in matrices])
    topk_ids = noise(num_tokens, 5, seed=2).argsort()[:, :2].int() - 1
    x = sliced(ops, noise(num_tokens, inputs_per_token, 256)).expand(-1, 2, -1)
    if inputs_per_token > 1:
        x[topk_ids < 0] = torch.nan
    out = sliced(ops, torch.ones(num_tokens, 2, 40))
    expected = host(out)
    for expert, matrix in enumerate(matrices):
        rows = x[topk_ids == expert]
        is_fp8 = isinstance(matrix, Quantised)
        values = matrix.dequantise() if is_fp8 else matrix.float()
        expected[topk_ids == expert] = (rounded_to_fp8(rows) if is_fp8 else host(rows)) @ values.T
    ids = topk_ids.to(ops.device)
    launches = run_with(ops, "fp8_matmul", lambda: ops.grouped_matmul(out, x, stack, ids, 0.8))
    assert launches["_fp8_matmul"] == launches["_matmul"] == 1
    assert_matches(out, expected)


# A long prompt, a decode, a chunk that needs every size of call on its prefix, and a short chunk.
ATTENTION_STEPS = [(0, 21), (9, 10), (23, 28), (3, 5)]


@pytest.mark.parametrize(("cache", "has_sinks"), [(torch.float16, False), (FP8, True)])
def test_cudnn_attention(ops, libraries, cache, has_sinks):
    steps = ATTENTION_STEPS[:: 1 + has_sinks]  # With sinks, our kernel is left with nothing to do.
    reference = TorchOps(ops.dtype)
    keys, values = (
        CacheFormat(cache).filled(reference, "", 2, 16, ends(steps), seed) for seed in (0, 1)
    )
    batch = with_host(batch_of(reference, steps))
    queries = (2 * noise(len(batch.positions), 4, 16, seed=2)).half()
    arguments = [keys, values, batch, 0.25, CAUSAL, 3 * noise(4, seed=3) if has_sinks else None]
    expected = torch.zeros(queries.shape)
    reference.attend(expected, queries.float(), *arguments)
    out = sliced(ops, 0 * expected)
    arguments = [out, sliced(ops, queries), *moved(arguments, ops.device)]
    launches = run_with(ops, "cudnn_attention", lambda: ops.attend(*arguments))
    assert bool(launches["_attend"]) != has_sinks
    assert_matches(out, expected)
    # In granules of 2: the prompt is cut after 9, and the chunk is 3 that follow 8 + 2 + 1.
    squares = {(18, 18, True), (4, 4, True), (6, 6, True)}
    prefixes = {(4, 16, False), (4, 2, False), (6, 16, False), (6, 4, False), (6, 2, False)}
    assert ON_GPU or libraries.attention_shapes == squares | prefixes


def test_cudnn_is_not_offered_what_it_would_get_wrong(ops):
    batch = with_host(batch_of(ops, [(0, 8)]))
    cache = CacheFormat(ops.dtype).empty(ops, "", 1, 16, [8])
    x = sliced(ops, torch.zeros(8, 1, 16))

    def is_offered(batch=batch, cache=cache, mask=CAUSAL):
        return bool(ops._list_trials(lambda: ops.attend(x, x, cache, cache, batch, 1.0, mask)))

    assert is_offered()
    assert not is_offered(batch=replace(batch, host=None))
    assert not is_offered(batch=replace(batch, visible_ends=torch.full_like(batch.positions, 8)))
    assert not is_offered(cache=replace(cache, dcp_size=2))
    assert not is_offered(mask=AttentionMask(window=4))
    assert not is_offered(mask=AttentionMask(chunk=4))


@pytest.mark.parametrize("rope_size", [8, 0])
def test_expanded_mla(ops, rope_size):
    steps = [(0, 1), (5, 12), (0, 1), (0, 5)] if rope_size else [(5, 12)]
    reference = TorchOps(ops.dtype)
    latents = CacheFormat(torch.float16).filled(reference, "", 1, 32 + rope_size, ends(steps))
    batch = with_host(batch_of(reference, steps))
    num_tokens = len(batch.positions)
    queries = noise(num_tokens, 2, 16 + rope_size).half()
    matrices = (noise(2, 32, 16, seed=1) / 6, noise(2, 24, 32, seed=2) / 6)

    def bind(backend, out):
        stacks = [backend.stack(list(map(backend.pack, heads))) for heads in matrices]
        maps = LatentMaps(*stacks, *(sliced(backend, torch.zeros(num_tokens, 2, 32)) for _ in "qr"))
        arguments = (sliced(backend, queries), maps, *moved([latents, batch], backend.device))
        return lambda: backend.attend_mla(out, *arguments, scale=0.3)

    expected = torch.zeros(num_tokens, 2, 24)
    bind(reference, expected)()
    out = sliced(ops, 0 * expected)
    launches = run_with(ops, "cudnn_mla", bind(ops, out))
    assert launches["cudnn_attention"] and bool(launches["_attend_latent"]) == bool(rope_size)
    assert_matches(out, expected)


@pytest.mark.parametrize(
    ("layer", "is_captured"),
    [
        (RecurrenceShape(heads=2, key_heads=1, size=24), False),
        (RecurrenceShape(heads=1, key_heads=1, size=16, by_row=True, floor=-5), False),
        (RecurrenceShape(heads=1, key_heads=1, size=16, by_row=True), True),
    ],
    ids=["gated delta", "KDA with a floor", "KDA in a graph"],
)
def test_fla_leaves_every_saved_state(ops, layer, is_captured):
    steps = [(0, 19), (9, 10), (5, 13)]
    batch = saving_batch_of(ops, steps)
    if is_captured:  # One sequence saves only near its end, and the other not at all.
        batch.save_offsets.zero_()[0, :2] = torch.tensor([16, 18])
    batch = with_host(batch)
    state = layer.state(ops, steps)
    inputs = [sliced(ops, x) for x in layer.inputs(len(batch.positions))]
    (decay,) = layer.parameters(ops)
    expected = torch.zeros(inputs[2].shape)
    expected_state, *host_arguments = moved([state, decay, batch], "cpu")
    TorchOps(ops.dtype).gated_delta(
        expected, *map(host, inputs), host_arguments[0], expected_state, host_arguments[1]
    )
    out = sliced(ops, 0 * expected)
    step = replace(batch, host=None) if is_captured else batch
    ops.prepare(batch, batch.host)
    launches = run_with(ops, "fla", lambda: ops.gated_delta(out, *inputs, decay, state, step))
    assert launches["_copy_segment_states"] == (2 if is_captured else 6)
    assert_matches(out, expected)
    assert_close(state.data, expected_state.data, 2e-3)


@given(strategies.data(), strategies.booleans())
def test_segments_follow_one_another_and_end_at_saves(data, is_captured):
    query_lens = data.draw(strategies.lists(strategies.integers(1, 40), max_size=5))
    saves = {
        seq: sorted(data.draw(strategies.sets(strategies.integers(1, length - 1), max_size=4)))
        for seq, length in enumerate(query_lens)
        if length > 1
    }
    context_lens = [seq % 2 for seq in range(len(query_lens))]
    lengths = HostLengths(range(len(query_lens)), query_lens, context_lens, saves)
    calls = choose_segments(lengths, Thresholds(min_fla_call=9, min_fla_segment=4), is_captured)
    assert not is_captured or (len(calls) == 1 and len(calls[0]) <= sum(query_lens) // 4)
    for seq, length in enumerate(query_lens):
        first_token = sum(query_lens[:seq])
        done = 0
        segments = [segment for call in calls for segment in call if segment.seq == seq]
        assert length > 1 or not segments
        for index, segment in enumerate(segments):
            assert segment in calls[index] and segment.tokens.start == first_token + done
            assert segment.is_fresh == (done + context_lens[seq] == 0)
            done += len(segment.tokens)
            assert done == [*saves[seq], length][index]
            assert segment.save_block == (0 if done == length else 1 + index)
