"""Runs every family on several ranks. The ranks are threads that communicate over real gloo."""

import math
import subprocess
import sys
import time
from datetime import timedelta
from itertools import pairwise
from unittest import mock

import psutil
import pytest
import torch
from hypothesis import given, strategies

from kvspan.cache.groups import build_groups
from kvspan.cache.storage import KVStorage
from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels import mesh as mesh_module
from kvspan.kernels.c.ops import COps
from kvspan.kernels.mesh import Mesh
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
from kvspan.models.loading.source import open_model
from kvspan.models.loading.weights import WeightLoader
from kvspan.models.spec.parallel import check_parallel_config, rank_spec
from kvspan.models.spec.tensor_parallel import split_dimension
from kvspan.models.spec.weight_map import iter_weight_slices
from support import zoo
from support.driver import (
    MAX_LENGTH,
    Ranks,
    largest_error,
    make_batch,
    scattered_storage,
    token_ids,
)
from support.model_cases import CASES, OnlyViews, default_spec, recording_ops

MODELS = CASES | {
    "odd-sizes": (
        "llama",
        {
            "vocab_size": 401,
            "hidden_size": 48,
            "intermediate_size": 50,
            "head_dim": 16,
            "num_attention_heads": 6,
            "num_key_value_heads": 3,
            "num_hidden_layers": 5,
        },
    ),
    "one-kv-head": ("gpt_oss", {"num_key_value_heads": 1}),
}
# (model, tp, pp, dcp). With pp 3, a hybrid model's outer stages have no attention layer.
LAYOUTS = [
    *(
        (family, 2, 3 if "layer_types" in options else 2, 1)
        for family, options in zoo.FAMILIES.items()
    ),
    *((family, 4, 1, 1 if family == "mistral" else 2) for family in zoo.FAMILIES),
    ("deepseek_v3", 4, 2, 4),
    ("deepseek-plain", 2, 1, 2),
    ("glm-without-floor", 1, 2, 1),
    ("one-kv-head", 4, 1, 4),
    ("biases", 4, 1, 1),
    ("tied", 2, 1, 1),
    ("tied", 2, 3, 1),
    ("granite-dense", 2, 2, 1),
    ("qwen3-next-partly-dense", 2, 1, 1),
    ("odd-sizes", 3, 2, 1),
]


def folder_of(model):
    family, options = MODELS[model]
    return zoo.tiny(family, **options)


def source_of(model):
    return open_model(str(folder_of(model)))


def mock_mesh(rank_info):
    return Mesh(rank_info, lambda _, rank, size: mock.Mock(rank=lambda: rank, size=lambda: size))


@pytest.mark.parametrize(("model", "tp", "pp", "dcp"), LAYOUTS)
def test_equals_transformers(model, tp, pp, dcp):
    with Ranks(folder_of(model), tp=tp, pp=pp, dcp=dcp) as ranks:
        assert largest_error(ranks, folder_of(model)) < 1e-4


@pytest.mark.parametrize(
    ("model", "dcp"), [("gpt_oss", 2), ("granite-dense", 1), ("deepseek_v3", 4)]
)
def test_a_captured_token_has_the_same_bits_in_any_batch(model, dcp):
    ids = token_ids(37)
    with Ranks(folder_of(model), COps, tp=4, dcp=dcp) as ranks:
        (alone,) = ranks.step((0, 0, ids))
        _, in_batch, _ = ranks.step((1, 0, ids[:3]), (2, 0, ids), (3, 0, ids[5:]))
    assert torch.equal(alone, in_batch)
    assert (alone - zoo.reference_logprobs(folder_of(model), ids)).abs().max() < 1e-4


def test_a_stage_runs_ahead_of_the_next():
    folder = folder_of("glm5_next")
    max_pending = mesh_module.MAX_PENDING_SENDS
    ids = token_ids(2 * max_pending)
    steps = [(0, position, [token]) for position, token in enumerate(ids)]
    with Ranks(folder, COps, pp=2) as ranks:
        first, last = ranks.drivers
        logprobs = []
        for burst in steps[:max_pending], steps[max_pending:]:
            ranks.each(lambda burst: [first.step(step) for step in burst], [burst])
            logprobs += [last.step(step)[0] for step in burst]
    assert (torch.cat(logprobs) - zoo.reference_logprobs(folder, ids)).abs().max() < 1e-4


def test_idle_time_between_steps_causes_no_timeout():
    folder = folder_of("llama")
    ids = token_ids(2)
    with Ranks(folder, tp=2, pp=2) as ranks:
        for mesh in ranks.meshes:
            for group in mesh._groups:
                group.set_timeout(timedelta(seconds=1))
        ranks.step((0, 0, ids[:1]))
        time.sleep(1.2)
        (logprobs,) = ranks.step((0, 1, ids[1:]))
    assert (logprobs - zoo.reference_logprobs(folder, ids)[1:]).abs().max() < 1e-4


@pytest.mark.parametrize("sizes", [{"tp": 2}, {"pp": 2}])
@pytest.mark.parametrize("closing", [0, 1])
def test_closing_either_end_frees_a_rank_that_waits(sizes, closing):
    with Ranks(folder_of("llama"), **sizes) as ranks:
        waiting = ranks.threads.submit(ranks.drivers[1].step, (0, 0, [5]))
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        ranks.meshes[closing].close()
        assert isinstance(waiting.exception(60), RuntimeError)


def test_a_mesh_listens_only_on_its_host():
    before = set(psutil.Process().net_connections())
    with Ranks(folder_of("llama"), tp=2, pp=2):
        opened = set(psutil.Process().net_connections()) - before
    assert {connection.laddr.ip for connection in opened} == {"127.0.0.1"}


def test_a_rank_needs_its_own_mesh():
    source = source_of("llama")
    ops = TorchOps(torch.float32)
    parallel = ParallelConfig(3, tp=2)
    storage = scattered_storage(build_groups(source.caches, 16, parallel), ops)
    for mesh in (None, mock_mesh(parallel.rank_info(1))):
        with pytest.raises(ValueError, match="mesh: expected"):
            Decoder(source, ops, storage, max_batch_tokens=8, max_model_len=MAX_LENGTH, mesh=mesh)


# Collectives in a step: one for the embedding, two for each of three layers and one for the head.
# Attention under DCP adds two, and a Mamba2 layer whose norm is split adds one.
@pytest.mark.parametrize(
    ("model", "collectives"), [("gemma3_text", 10), ("glm5_next", 10), ("granitemoehybrid", 12)]
)
def test_a_pass_only_calls_ops_and_few_collectives(model, collectives):
    source = source_of(model)
    real_ops = TorchOps(torch.float32)
    ops = recording_ops(real_ops)
    parallel = ParallelConfig(3, tp=4, dcp=2)
    mesh = mock_mesh(parallel.rank_info(1))
    storage = scattered_storage(build_groups(source.caches, 16, parallel), real_ops, rank=1)
    decoder = Decoder(source, ops, storage, max_batch_tokens=8, max_model_len=MAX_LENGTH, mesh=mesh)
    batch = make_batch([(0, 0, 3), (1, 5, 1)])
    logits = torch.empty(2, source.spec.vocab_size)
    with OnlyViews():
        decoder.forward(batch.positions, batch)
        decoder.logits(logits, batch.req_slots)
    assert not any(group.method_calls for group in mesh._groups)
    for call in ops.call.call_args_list:
        call.args[1]()
    assert not ops.eager.called
    assert sum(len(group.method_calls) for group in mesh._groups) == collectives


def element_masks(spec):
    """For each checkpoint tensor, mark the elements that a description refers to."""
    masks = {}
    for part in iter_weight_slices(spec):
        key = tuple(
            axis if isinstance(axis, int) else slice(axis.start, axis.stop, axis.step)
            for axis in part.selection
        )
        masks.setdefault(part.name, torch.zeros(part.shape, dtype=torch.bool))[key] = True
    return masks


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_rank_reads_its_slices_and_nothing_else(family, monkeypatch):
    source = source_of(family)
    ops = TorchOps(torch.float32)
    parallel = ParallelConfig(3, tp=2, pp=3)
    reads = []

    def recording_loader(read, ops):
        def record_and_read(part):
            reads.append(part)
            return read(part)

        return WeightLoader(record_and_read, ops)

    monkeypatch.setattr("kvspan.models.decoder.WeightLoader", recording_loader)
    groups = build_groups(source.caches, 16, parallel)
    stages = [("embed_tokens.", "layers.0."), ("layers.1.",), ("layers.2.", "norm.", "lm_head.")]
    for rank_info in parallel.rank_infos():
        storage = scattered_storage(groups, ops, rank=rank_info.rank)
        mesh = mock_mesh(rank_info)
        Decoder(source, ops, storage, max_batch_tokens=8, max_model_len=MAX_LENGTH, mesh=mesh)
        assert set(reads) == set(iter_weight_slices(rank_spec(source.spec, rank_info)))
        assert all(part.name.startswith(stages[rank_info.stage]) for part in reads)
        reads.clear()


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_two_ranks_have_every_weight_between_them(family):
    spec = source_of(family).spec
    rank_infos = ParallelConfig(3, tp=2).rank_infos()
    first, second = (element_masks(rank_spec(spec, rank_info)) for rank_info in rank_infos)
    for name, mask in element_masks(spec).items():
        assert torch.equal(first[name] | second.get(name, False), mask), name


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "llama4", "granitemoehybrid"])
def test_one_of_two_ranks_has_about_half_the_weights_at_full_size(family, tmp_path):
    def count_parameters(spec):
        return sum(
            math.prod(len(axis) for axis in part.selection if isinstance(axis, range))
            for part in set(iter_weight_slices(spec))
        )

    spec = default_spec(family, tmp_path)
    for rank_info in ParallelConfig(len(spec.layers), tp=2).rank_infos():
        assert count_parameters(rank_spec(spec, rank_info)) <= 0.6 * count_parameters(spec)


@pytest.mark.parametrize(
    ("family", "tp", "pp", "dcp"), [("gemma3", 8, 3, 2), ("granitemoehybrid", 4, 2, 1)]
)
def test_a_rank_builds_at_full_size_without_weights(family, tp, pp, dcp, tmp_path):
    spec = default_spec(family, tmp_path)
    ops = TorchOps(torch.bfloat16, "meta")
    parallel = ParallelConfig(len(spec.layers), tp, pp, dcp)
    check_parallel_config(spec, parallel)
    last_rank = tp * pp - 1
    groups = build_groups(spec.caches("bfloat16"), 16, parallel)
    storage = KVStorage(groups, 1 << 33, 8, 4096, ops, last_rank)
    mesh = mock_mesh(parallel.rank_info(last_rank))
    decoder = Decoder(spec, ops, storage, max_batch_tokens=512, max_model_len=4096, mesh=mesh)
    assert len(decoder.branches) == 2 * (len(spec.layers) // pp)
    assert len(decoder.head[0]) == pytest.approx(spec.vocab_size / tp, abs=128)


@pytest.mark.parametrize(
    ("size", "ranks", "widths"),
    [
        (2048, 8, [256] * 8),
        (2880, 2, [1408, 1472]),
        (768, 4, [192] * 4),
        (96, 2, [64, 32]),
        (64, 4, [16] * 4),
        (7, 2, [4, 3]),
    ],
)
def test_widths_are_cut_between_scales(size, ranks, widths):
    assert [len(share) for share in split_dimension(size, ranks)] == widths


@given(strategies.integers(1, 64), strategies.integers(0, 20000))
def test_shares_leave_nothing_out(ranks, surplus):
    shares = split_dimension(ranks + surplus, ranks)
    assert len(shares) == ranks and all(shares)
    assert (shares[0].start, shares[-1].stop) == (0, ranks + surplus)
    assert all(one.stop == other.start for one, other in pairwise(shares))


GROUPED = "tp 1, 2 or 4; pp 1 to 3; dcp 1 or 2, and for dcp above 1, tp is a multiple of 2 * dcp"
LATENT = "tp 1, 2 or 4; pp 1 to 3; dcp 1, 2 or 4, and for dcp above 1, tp is a multiple of dcp"


@pytest.mark.parametrize(
    ("model", "sizes", "cause", "choices"),
    [
        ("llama", {"tp": 3}, "tp: 3 ranks cannot share 4 attention heads", GROUPED),
        ("llama", {"tp": 8}, "tp: 8 ranks cannot share 4 attention heads", GROUPED),
        ("llama", {"pp": 4}, "pp: the model's 3 layers do not make 4 stages", GROUPED),
        ("llama", {"tp": 2, "dcp": 2}, "tp must be a multiple of 4, not 2", GROUPED),
        ("qwen3_5_text", {"tp": 8}, "4 recurrent heads", GROUPED),
        ("deepseek_v3", {"tp": 2, "dcp": 4}, "dcp: 4 does not divide tp, 2", LATENT),
        ("mistral", {"tp": 4, "dcp": 2}, "nothing to split", "tp 1, 2 or 4; pp 1 to 3; dcp 1"),
        ("odd-sizes", {"tp": 2}, "cannot share 3 KV heads", "tp 1, 3 or 6; pp 1 to 5; dcp 1 or 2"),
    ],
)
def test_a_refusal_names_the_cause_and_the_choices(model, sizes, cause, choices):
    spec = source_of(model).spec
    with pytest.raises(ConfigError) as refusal:
        check_parallel_config(spec, ParallelConfig(len(spec.layers), **sizes))
    assert cause in str(refusal.value) and f"This model can take {choices}" in str(refusal.value)


def test_an_index_of_single_tokens_is_not_split():
    spec = open_model(str(zoo.tiny("glm5_next", index_kpool=1))).spec
    with pytest.raises(ConfigError, match="cannot split the index"):
        check_parallel_config(spec, ParallelConfig(3, tp=2, dcp=2))


def test_layouts_are_checked_without_torch():
    code = "import sys, kvspan.models.spec.parallel; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
