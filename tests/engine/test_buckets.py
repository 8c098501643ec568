"""Padded steps and their capture at start-up, which the engine uses only on a GPU, on the CPU."""

# ruff: noqa: F401, F811 (imported fixtures)

import contextlib
import gc
from unittest import mock

import msgspec
import pytest
import torch
from hypothesis import given, strategies
from hypothesis import strategies as st

from kvspan.engine.executor import buckets
from kvspan.engine.executor.buckets import StepBuckets
from kvspan.engine.executor.inputs import StepShape, list_sample_rows
from kvspan.engine.executor.rank import Rank
from kvspan.engine.scheduler.speculator import Speculator
from kvspan.engine.step import MAX_CAPTURED_TOKENS, SchedulerOutput
from kvspan.kernels import device, mesh
from kvspan.kernels.interface import Ops
from kvspan.kernels.reference import TorchOps
from kvspan.kernels.select import create_gpu_ops
from kvspan.models.layers.parallel import StageBoundary
from kvspan.models.layers.workspace import ForwardPass, Workspace
from support import zoo
from support.driver import Ranks, largest_error
from support.triton_fixtures import interpreter_only, make_ops, quiet_numpy
from support.workers import in_loop, make_config, node, tokens


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Pad and capture as on a GPU, and make the calls into gloo that NCCL would get."""
    monkeypatch.setattr(Ops, "uses_buckets", True)
    monkeypatch.setattr(Ops, "captures_ahead", True)
    monkeypatch.setattr(mesh, "_on_host", lambda _: False)


@given(strategies.data())
def test_every_step_fits_a_listed_bucket_that_wastes_little(data):
    def draw(low, high):
        return data.draw(strategies.integers(low, high))

    max_tokens = draw(1, 3000)
    limits = StepBuckets(max_tokens, max_seqs=draw(1, min(max_tokens, 600)), max_drafts=draw(0, 9))
    num_seqs = draw(1, limits.max_seqs)
    num_tokens = draw(num_seqs, max_tokens)
    num_logits = draw(0, min(num_seqs + limits.max_drafts, num_tokens))
    step = StepShape(num_tokens, num_seqs, num_logits, num_tokens - num_seqs + 1, False, False)
    bucket = limits.pad(step)
    if num_tokens > MAX_CAPTURED_TOKENS:
        assert bucket is None
        return
    assert bucket in limits.list_shapes()
    assert (
        num_tokens <= bucket.num_tokens <= min(max_tokens, max(num_tokens + 16, 1.5 * num_tokens))
    )
    assert num_seqs <= bucket.num_seqs <= limits.max_seqs
    assert num_logits <= bucket.num_logits <= limits.max_seqs + limits.max_drafts
    assert bucket.max_query_len >= step.max_query_len
    assert (bucket.max_query_len == 1) == (step.max_query_len == 1)


def test_the_buckets_are_few():
    shapes = StepBuckets(max_tokens=8192, max_seqs=256).list_shapes()
    assert sum(shape.max_query_len == 1 for shape in shapes) == 19
    assert len(shapes) == 88


@pytest.mark.parametrize(
    ("family", "drafter", "parallel"),
    [
        ("qwen3_5_text", None, {"tp": 2, "pp": 2}),
        ("deepseek_v3", None, {"tp": 2, "dcp": 2}),
        ("gemma3_text", "llama", {}),
    ],
)
@in_loop
async def test_padding_changes_no_answer_and_nothing_is_captured_while_serving(
    family, drafter, parallel, as_on_cuda, monkeypatch
):
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda *_: 3)
    speculation = {"method": "draft_model", "model": str(zoo.tiny(drafter))} if drafter else {}
    options = {"speculation": speculation, "max_running": 5, "max_batch_tokens": 40}
    async with node(zoo.tiny(family), **options, **parallel) as worker:
        await worker.check([tokens(1), tokens(62), tokens(37)], max_tokens=6)
        for rank in worker.ranks:
            assert set(rank.runner.captured_shapes) == set(rank.runner.list_buckets())


@interpreter_only
@quiet_numpy
@pytest.mark.parametrize("family", ["qwen3_5_text", "glm5_next"])
@in_loop
async def test_the_triton_kernels_skip_empty_sequences_and_spare_tokens(make_ops, family):
    async with node(zoo.tiny(family), kernels="triton", max_running=3) as worker:
        await worker.check([tokens(1), tokens(4)], max_tokens=1)
        assert (8, 3) in [shape[:2] for shape in worker.rank.runner.captured_shapes]


def test_capturing_touches_no_page_and_reports_its_progress(as_on_cuda, monkeypatch):
    monkeypatch.setattr(buckets, "MAX_CAPTURED_TOKENS", 16)
    monkeypatch.setattr(
        "kvspan.cache.storage.allocate_bytes", lambda size, _: torch.full((size,), 7).byte()
    )
    config = make_config(zoo.tiny("qwen3_5_text"), max_running=2, cache_size="1MiB")
    fractions = []
    rank = Rank(config, TorchOps(torch.float32), capture_progress=fractions.append)
    rank.close()
    assert fractions == [0.25, 0.5, 0.75, 1]
    assert (rank.storage.pool == 7).all()


@pytest.mark.parametrize(("family", "dcp"), [("gpt_oss", 2), ("granitemoehybrid", 1)])
def test_collectives_carry_16_bit_activations(family, dcp, as_on_cuda):
    def half_ops(dtype):
        ops = TorchOps(dtype)
        ops.activation_dtype = torch.float16
        return ops

    folder = zoo.tiny(family)
    schedule = [(20, 1), (1, 3)]
    with Ranks(folder, half_ops) as alone, Ranks(folder, half_ops, tp=4, dcp=dcp) as ranks:
        assert largest_error(ranks, folder, schedule) < 3 * largest_error(alone, folder, schedule)


@pytest.mark.parametrize(("family", "dcp"), [("gpt_oss", 2), ("granitemoehybrid", 1)])
def test_no_collective_reads_a_value_on_the_host(family, dcp, monkeypatch):
    """A graph could not capture that. On the meta device, which has no values, it raises."""
    config = make_config(zoo.tiny(family), dtype="bfloat16", tp=4, dcp=dcp, pp=3)
    monkeypatch.setattr(mesh, "_UnconnectedGroup", mock_group)
    for index in (0, 4, 8):
        ops = create_gpu_ops(torch.bfloat16, meta=True)
        with (
            mock.patch.object(ops, "call") as call,
            contextlib.closing(Rank(config, ops, index=index)) as rank,
        ):
            rank.runner.run_largest_steps()
            assert call.called
            for entry in call.call_args_list:
                entry.args[1]()


def mock_group(name, rank, size):
    return mock.Mock(rank=lambda: rank, size=lambda: size)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 2), (torch.float16, 4)])
def test_a_large_residual_crosses_a_stage_boundary(dtype, size):
    ops = TorchOps(dtype)
    ops.activation_dtype = dtype  # as on a GPU
    workspace = Workspace(ops, None, None, hidden_size=1, max_batch_tokens=1, max_model_len=1)
    link = mock.Mock()
    boundary = StageBoundary(torch.full((1, 1), 2.0**19), workspace)
    boundary.send(ForwardPass(ops, mock.Mock(positions=[0])), link)
    (message,) = link.send.call_args.args
    assert (message.item(), message.nbytes) == (2**19, size)


def test_graphs_share_the_pool_of_a_living_graph(monkeypatch):
    """torch fails an assertion when a capture names a pool whose graphs have all died."""
    pools = []

    class FakeGraph:
        def capture_begin(self, pool, capture_error_mode):
            self.own_pool = pool or object()
            pools.append(self.own_pool)

        def pool(self):
            return self.own_pool

        def capture_end(self):
            assert not gc.isenabled()

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(device, "_capture_stream", lambda _: None)
    gpu = torch.device("cuda", 99)
    graphs = [device.capture_graph([], gpu) for _ in range(2)]
    graphs.clear()
    device.capture_graph([], gpu)
    assert pools[0] is pools[1] and pools[1] is not pools[2]

    with pytest.raises(ZeroDivisionError) as failure:  # Its traceback keeps the graph alive.
        device.capture_graph([lambda: 1 / 0], gpu)
    device.capture_graph([], gpu)
    assert failure.traceback and pools[3] is pools[4]
    assert gc.isenabled()


@given(st.lists(st.integers(0, 999), min_size=1, max_size=8), st.randoms())
def test_a_decode_step_lists_the_same_rows_alone_as_beside_a_prompt(lengths, rng):
    count = len(lengths)
    step = SchedulerOutput(
        req_slots=rng.sample(range(20), count),
        num_computed=lengths,
        num_scheduled=[1] * count,
        token_ids=[5] * count,
        sampling_indices=list(range(count)),
        num_drafts=[0] * count,
    )
    beside = msgspec.structs.replace(
        step,
        req_slots=[*step.req_slots, 20],
        num_computed=[*lengths, 0],
        num_scheduled=[*step.num_scheduled, 2],
        token_ids=[*step.token_ids, 5, 5],
    )
    assert list_sample_rows(step) == list_sample_rows(beside)
