"""Tests that ranks with whole experts compute the model, in every family and weight format."""

import pytest
import torch

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.c.ops import COps
from kvspan.kernels.quantised import Quantised
from kvspan.kernels.reference import TorchOps
from kvspan.models.layers.feed_forward import MoeModule
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.source import open_model
from kvspan.models.loading.weights import rank_reader
from kvspan.models.spec.parallel import rank_spec
from support import zoo
from support.driver import Ranks, largest_error, token_ids
from support.model_cases import SHORT_SCHEDULE
from support.quantising import EXPERTS, quantised
from support.workers import make_config

SLICED = ParallelConfig(3, tp=2)
WHOLE = ParallelConfig(3, tp=2, expert_parallel=True)


@pytest.mark.parametrize("ops", [TorchOps, COps])
@pytest.mark.parametrize(
    ("family", "options", "tp"),
    [
        ("qwen3_moe", {"num_experts": 7}, 4),  # the ranks' counts differ
        ("qwen3_5_moe_text", {}, 2),  # a gated shared expert
        ("gpt_oss", {}, 2),  # biases
        ("llama4_text", {}, 2),  # weights that scale the inputs
        ("deepseek_v3", {}, 4),  # routing by groups
        ("granitemoehybrid", {}, 2),
        ("glm5_next", {}, 2),
    ],
)
def test_equals_transformers_whatever_the_buffers_held(family, options, tp, ops):
    folder = zoo.tiny(family, **options)
    with Ranks(folder, ops, tp=tp, expert_parallel=True) as ranks:
        for driver in ranks.drivers:
            blocks = [branch.block.block for branch in driver.decoder.branches]
            moe = next(block for block in blocks if isinstance(block, MoeModule))
            moe.gate_up.fill_(torch.nan)
            moe.expert_outputs.fill_(torch.nan)
        assert largest_error(ranks, folder, SHORT_SCHEDULE) < 1e-4


@pytest.mark.parametrize(
    ("family", "options", "expert_parallel"),
    [
        ("qwen3_5_moe_text", {"shared_expert_intermediate_size": 32}, False),  # gated
        ("llama4_text", {}, False),  # weights that scale the inputs
        ("deepseek_v3", {"n_shared_experts": 2}, True),  # A rank's slice is one expert wide.
    ],
)
def test_a_shared_expert_in_the_stack(family, options, expert_parallel, monkeypatch):
    monkeypatch.setattr(COps, "stacks_shared_expert", True)
    folder = zoo.tiny(family, **options)
    with Ranks(folder, COps, tp=2, expert_parallel=expert_parallel) as ranks:
        blocks = [branch.block.block for branch in ranks.drivers[0].decoder.branches]
        assert {block.shared for block in blocks if isinstance(block, MoeModule)} == {None}
        assert largest_error(ranks, folder, SHORT_SCHEDULE) < 1e-4


def test_a_token_has_the_same_bits_in_any_batch():
    ids = token_ids(20)
    with Ranks(zoo.tiny("gpt_oss"), COps, tp=4, expert_parallel=True) as ranks:
        (alone,) = ranks.step((0, 0, ids))
        _, in_batch = ranks.step((1, 0, ids[5:]), (2, 0, ids))
    assert torch.equal(alone, in_batch)


@pytest.mark.parametrize(
    ("family", "scheme", "options"),
    [
        ("qwen3_next", "fp8 ragged", {}),
        ("gpt_oss", "gpt-oss", {"matrices": EXPERTS}),
        ("qwen3_moe", "modelopt nvfp4", {"fused": True}),
    ],
)
def test_quantised_experts_stay_whole_and_packed_in_shards(tmp_path, family, scheme, options):
    folder, dequantised = quantised(family, scheme, **options)
    write_shards(open_model(str(folder)), [SLICED, WHOLE], tmp_path)
    source = open_model(str(tmp_path), "float32")
    source.check_weights(SLICED)
    held = []
    for rank_info in WHOLE.rank_infos():
        experts = rank_spec(source.spec, rank_info).layers[-1].feed_forward.block.experts
        assert isinstance(rank_reader(source, rank_info)(experts[0].down_proj.parts[0]), Quantised)
        held += experts
    assert tuple(held) == source.spec.layers[-1].feed_forward.block.experts
    with Ranks(source, tp=2, expert_parallel=True) as ranks:
        assert largest_error(ranks, dequantised, SHORT_SCHEDULE) < 1e-4


def test_only_a_model_with_experts_needs_other_shards(tmp_path):
    for family in ("llama", "qwen3_moe"):
        write_shards(open_model(str(zoo.tiny(family))), [SLICED], tmp_path / family)
    rank_reader(open_model(str(tmp_path / "llama")), WHOLE.rank_info(1))  # as a draft model would
    with pytest.raises(ConfigError, match="no shards for tp 2, pp 1, expert parallel"):
        make_config(tmp_path / "qwen3_moe", tp=2, expert_parallel=True)


def test_too_few_experts_are_refused():
    with pytest.raises(ConfigError, match=r"decode\.expert_parallel: .* has no experts"):
        make_config(zoo.tiny("llama"), tp=2, expert_parallel=True)
    with pytest.raises(ConfigError, match=r"4 ranks cannot share 3 whole experts.* tp 1 or 2;"):
        make_config(zoo.tiny("qwen3_moe", num_experts=3), tp=4, expert_parallel=True)
