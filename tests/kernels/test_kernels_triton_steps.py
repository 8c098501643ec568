"""The Triton ops that make decode fast: fused QK norm and RoPE, KV splits, sampling and graphs."""

# ruff: noqa: F401, F811 (imported fixtures)

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvspan.engine.scheduler.speculator import Speculator
from kvspan.kernels import fp8
from kvspan.kernels.interface import AttentionMask
from kvspan.kernels.parameters import QKNorms, RopeArgs
from support import op_checks, op_checks_hybrid, zoo
from support.driver import Driver, make_batch
from support.op_checks import AttentionShape, assert_matches, ints, noise, sliced
from support.op_checks_hybrid import FP8, CacheFormat, batch_of, run_both
from support.triton_fixtures import (
    ON_GPU,
    interpreter_only,
    make_ops,
    ops,
    quiet_numpy,
    with_dtypes,
)
from support.workers import in_loop, node, tokens

pytestmark = quiet_numpy

# Query heads, KV heads, head size, QK norm, and RoPE as (pairs, interleaved, rotate_keys).
HEADS = [
    (6, 2, 16, True, (8, False, True)),
    (3, 3, 40, True, (11, False, True)),
    (10, 5, 256, False, (128, True, True)),
    (2, 1, 24, True, (5, True, False)),
    (2, 1, 16, True, None),
    (2, 1, 16, False, None),
]


def run_fused_op(ops, cache_format, heads, kv_heads, size, normed, rope, rope_positions=None):
    """Check the queries, and return each cache paired with the reference's."""
    steps = [(15, 17), None, (40, 41)]
    batch = replace(batch_of(ops, steps), rope_positions=rope_positions)
    caches = [
        cache_format.empty(ops, "", kv_heads, size, op_checks_hybrid.ends(steps)) for _ in range(2)
    ]
    x = sliced(ops, 2 * noise(4, heads + 2 * kv_heads, size))
    norms = QKNorms(noise(size, seed=1), noise(size, seed=2), 0.01) if normed else None
    rope_args = None
    if rope:
        num_pairs, interleaved, rotate_keys = rope
        angles = 3 * noise(41, num_pairs, seed=3)
        cos_sin = torch.stack([angles.cos(), angles.sin()], 1)
        rope_args = RopeArgs(cos_sin, interleaved, rotate_keys)
    options = (op_checks_hybrid.moved(option, ops.device) for option in (norms, rope_args))
    expected = run_both(ops, "qk_norm_rope_store", x, *caches, batch, *options)
    for unspecified in (x, expected[0]):
        unspecified[2] = 0
        unspecified[:, heads:] = 0
    assert_matches(x, expected[0])
    return zip(caches, expected[1:3], strict=True)


@pytest.mark.parametrize(("dtype", "layer"), with_dtypes(HEADS), ids=str)
def test_fused_heads_equal_the_separate_ops(make_ops, dtype, layer):
    for cache, expected in run_fused_op(make_ops(dtype), CacheFormat(dtype), *layer):
        op_checks_hybrid.assert_close(
            cache.data, expected.data, max(2e-5, 2 * torch.finfo(dtype).eps)
        )


def test_fused_heads_rotate_by_other_positions_than_they_store_at(make_ops):
    ops = make_ops(torch.float32)
    rope_positions = ints([40, 3, 0, 17], ops.device)
    for cache, expected in run_fused_op(ops, CacheFormat(), *HEADS[0], rope_positions):
        op_checks_hybrid.assert_close(cache.data, expected.data)


def test_attention_within_images(make_ops):
    ops = make_ops(torch.float32)
    op_checks_hybrid.check_attend_within_images(ops, CacheFormat(), AttentionMask(window=9))
    op_checks_hybrid.check_attend_within_images(ops, CacheFormat(dcp_rank=1, dcp_size=4))


def test_fused_heads_fill_a_dcp_shard_of_an_fp8_cache(make_ops):
    cache_format = CacheFormat(FP8, 16, dcp_rank=1, dcp_size=2)
    for cache, expected in run_fused_op(make_ops(torch.float32), cache_format, *HEADS[1]):
        assert not expected.scales.isnan().all()
        op_checks_hybrid.assert_close(
            *(fp8.dequantise(c.data.cpu(), c.scales.cpu()) for c in (cache, expected))
        )


@pytest.fixture
def short_splits(make_ops, monkeypatch):
    """Make each split one tile of keys, up to three splits."""
    monkeypatch.setattr("kvspan.kernels.triton.softmax._MIN_SPLIT_LEN", 16)
    monkeypatch.setattr("kvspan.kernels.triton.softmax._MAX_SPLITS", 3)


def test_a_long_sequence_is_split(ops):
    layer = AttentionShape(2, 1, dtype=ops.dtype)
    op_checks.check_attention(ops, layer, [(520, 521), None, (3, 5), (255, 256)], sinks=True)
    assert ops._device.scratch("counts", torch.int32, 4)[[0, 3]].tolist() == [3, 1]


@pytest.mark.parametrize(
    "mask", [AttentionMask(), AttentionMask(window=70), AttentionMask(chunk=100)], ids=str
)
def test_split_attention(make_ops, short_splits, mask):
    steps = [(0, 1), (31, 32), (32, 33), (95, 96), None, (96, 97), (2, 4), (190, 191)]
    op_checks.check_attention(make_ops(torch.float32), AttentionShape(2, 1, mask=mask), steps)


def test_split_attention_over_dcp_shards_latents_and_selections(make_ops, short_splits):
    ops = make_ops(torch.float32)
    steps = [(0, 1), None, (150, 151)]
    op_checks_hybrid.check_attend(
        ops,
        CacheFormat(FP8, 32, dcp_rank=1, dcp_size=2),
        steps,
        heads=18,
        kv_heads=1,
        size=24,
        sinks=True,
    )
    op_checks_hybrid.check_attend_latent(
        ops, CacheFormat(dcp_rank=1, dcp_size=2), steps, heads=3, size=24, extra=8
    )
    op_checks_hybrid.check_attend_latent(
        ops, CacheFormat(), steps, heads=18, extra=0, pools=(5, 11)
    )


def test_split_attention_has_the_same_bits_however_many_programs_share_it(
    make_ops, short_splits, monkeypatch
):
    ops = make_ops(torch.float32)
    results = []
    cache = CacheFormat().empty(ops, "", 1, 16, [150])
    cache.data.copy_(noise(*cache.data.shape))
    queries = noise(1, 2, 16).to(ops.device)
    batch = batch_of(ops, [(149, 150)])
    for num_programs in (1, 2, 3):
        monkeypatch.setattr(
            "kvspan.kernels.triton.softmax.KVSplits.programs_per_tile", lambda *_, n=num_programs: n
        )
        results.append(torch.empty_like(queries))
        ops.attend(results[-1], queries, cache, cache, batch, 0.3, AttentionMask())
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("is_invariant", "num_seqs", "num_splits"), [(True, 1, 2), (False, 1, 3), (False, 24, 1)]
)
def test_splits_suit_the_batch_only_without_batch_invariance(
    make_ops, is_invariant, num_seqs, num_splits
):
    ops = make_ops(torch.float16)
    if not is_invariant:
        ops.relax_batch_invariance()
    ops._device = replace(ops._device, num_sms=8)
    cache = CacheFormat(ops.dtype).empty(ops, "", 1, 16, [301])
    cache.data.copy_(noise(*cache.data.shape))
    batch = batch_of(ops, [(300, 301)] + [None] * (num_seqs - 1))
    queries = noise(len(batch.positions), 1, 16).to(ops.device, ops.dtype)
    out = torch.zeros_like(queries)
    expected = run_both(ops, "attend", out, queries, cache, cache, batch, 0.3, AttentionMask())[0]
    op_checks_hybrid.assert_close(out[0], expected[0], 2 * torch.finfo(ops.dtype).eps)
    assert ops._device.scratch("counts", torch.int32, 1).item() == num_splits


@interpreter_only
def test_the_attention_tiles_for_hopper(make_ops):
    ops = make_ops(torch.float16)
    ops._device = replace(ops._device, is_hopper=True)
    for size in (64, 256):
        op_checks.check_attention(ops, AttentionShape(19, 1, size, dtype=ops.dtype), [(2, 10)])
    for heads, pools in ((3, None), (66, None), (18, (5, 11))):
        op_checks_hybrid.check_attend_latent(
            ops, CacheFormat(ops.dtype), [(70, 71)], heads=heads, pools=pools
        )


def test_sampling_from_several_blocks_of_logits(make_ops, monkeypatch):
    ops = make_ops(torch.float32)
    if not ON_GPU:
        monkeypatch.setattr("kvspan.kernels.triton.sample._MAX_BLOCK", 64)
    settings = [(0, 0, 1), (1, 0, 1), (0.8, 40, 1), (2, 0, 0.2), (1.5, 70, 0.5), (9, 0, 1e-3)]
    settings += [(1, 3, 1), (3, 10, 0.6), (1, 0, 0.95)]  # These shortlist only some groups.
    logits = noise(len(settings), 50257 if ON_GPU else 150)
    # The first of equal logits must win, although it is in neither the first lane nor block.
    logits[0, [70, 134, 140]] = 9
    for seed in range(2):
        out = ints([-2] * len(settings), ops.device)
        metadata = op_checks.make_sampling_metadata(settings, ops.device, seed)
        expected = run_both(ops, "sample", out, logits.to(ops.device), metadata)[0]
        assert out.tolist() == expected.tolist() and out[0] == 70


def test_a_replay_follows_its_inputs_and_keeps_eager_code_in_its_place(make_ops):
    ops = make_ops(torch.float32)
    passes = []
    x = noise(3, 8).to(ops.device)
    index = ints([0], ops.device)
    middle, out = torch.zeros(2, 1, 8, device=ops.device)

    def run():
        passes.append(None)
        ops.index_select(middle, x, index)
        ops.eager(lambda: middle.mul_(2))
        ops.index_select(out, middle, ints([0], ops.device))

    replay = ops.capture(run)
    assert not out.any()
    for row in (0, 2, 1, 2):
        index.fill_(row)
        replay()
        assert torch.equal(out[0], 2 * x[row])
    assert len(passes) == 2


def test_a_replay_splits_a_sequence_that_has_grown_since(make_ops, short_splits):
    ops = make_ops(torch.float32)
    cache = CacheFormat().empty(ops, "", 1, 16, [150])
    cache.data.copy_(noise(*cache.data.shape))
    queries = noise(1, 2, 16).to(ops.device)
    batch = batch_of(ops, [(0, 1)])
    out = torch.empty_like(queries)
    arguments = (queries, cache, cache, batch, 0.3, AttentionMask())
    replay = ops.capture(lambda: ops.attend(out, *arguments))
    for position in (0, 149, 40):
        batch.positions.fill_(position)
        replay()
        op_checks_hybrid.assert_close(
            out, run_both(ops, "attend", torch.empty_like(out), *arguments)[0]
        )


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoehybrid", "glm5_next", "llama4_text"])
def test_a_recorded_pass_has_torch_compute_nothing(make_ops, family):
    """Anything that torch computed would be missing from every replay."""
    ops = make_ops(torch.float32)
    called = set()
    decoder = Driver(zoo.tiny(family), ops=ops).decoder
    batch = make_batch([(0, 0, 1), (1, 0, 3)], ops.device)
    ids = ints([1, 2, 3, 0], ops.device)
    logits = torch.empty(4, decoder.spec.vocab_size, device=ops.device)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function)
            return function(*args, **kwargs or {})

    with ops._device.recording() as launches, Watch():
        decoder.forward(ids, batch)
        decoder.logits(logits, ids)
    assert len(launches) > 20
    assert {op for op in called if not op.is_view} == {torch.ops.aten.empty.memory_format}


@interpreter_only
@in_loop
async def test_two_ranks_replay_around_their_collectives_and_a_drafter(make_ops, monkeypatch):
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 1)
    folder, drafter = (zoo.tiny(family, num_hidden_layers=1) for family in ("qwen3", "llama"))
    speculation = {"method": "draft_model", "model": str(drafter)}
    async with node(folder, kernels="triton", tp=2, speculation=speculation) as worker:
        await worker.check([tokens(2)], max_tokens=5)
        assert any(shape.num_logits == 8 for shape in worker.rank.runner.captured_shapes)
