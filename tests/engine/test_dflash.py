"""A DFlash draft gives the references' logits, wherever its cache came from."""

import asyncio
import contextlib
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvspan.cli import shard as shard_command
from kvspan.core.errors import ConfigError
from kvspan.core.messages import PrefixSource, RoutingHints
from kvspan.core.parallel import ParallelConfig
from kvspan.engine.executor.rank import Rank
from kvspan.engine.scheduler.speculator import Speculator
from kvspan.kernels import mesh
from kvspan.kernels.interface import Ops
from kvspan.kernels.reference import TorchOps
from kvspan.kernels.select import create_gpu_ops
from kvspan.models.loading.shard_writer import write_shards
from kvspan.models.loading.shards import read_manifest
from kvspan.models.loading.source import open_model
from support import dflash, zoo
from support.drafts import Spy
from support.workers import in_loop, make_config, node, pair, tokens, until

TOLERANCE = 2e-4


def drafted_by(kind):
    return {"method": "dflash", "model": str(dflash.tiny(kind))}


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(Speculator, "count_useful_drafts", lambda self, *_: self.max_drafts)


def check_by_transformers(spy, family, kind, max_model_len=512, every=1):
    assert len(spy.proposals) >= 3
    for text, logits in spy.proposals[::-every]:
        block_size = min(dflash.BLOCK_SIZE, max_model_len - len(text) + 1)
        expected = dflash.transformers_logits(family, kind, text, block_size)
        torch.testing.assert_close(logits, expected[: len(logits)], atol=TOLERANCE, rtol=0)


def check_by_nemo(spy, recording):
    own = [(text, logits) for text, logits in spy.proposals if text[:9] == dflash.PROMPT[:9]]
    assert len(own) >= 3
    for text, logits in own:
        block = recording["blocks"][str(len(text))]
        expected = torch.tensor(block["scores"][: len(logits)])
        best = torch.tensor(block["tokens"][: len(logits)])
        torch.testing.assert_close(logits.gather(1, best), expected, atol=TOLERANCE, rtol=0)
        assert (logits.scatter(1, best, -torch.inf).amax(1) < expected.amin(1)).all()


@pytest.mark.parametrize(
    ("family", "kind", "sender", "receiver"),
    [
        ("qwen3_5_text", "plain", {"pp": 3}, {"tp": 2, "block_size": 32}),
        ("deepseek_v3", "plain", {"layerwise": True}, {"tp": 2, "dcp": 2}),
        ("gemma3_text", "causal window", {"tp": 2}, {"pp": 2, "kernels": "torch"}),
    ],
)
@in_loop
async def test_the_logits_are_transformers_after_a_transfer_and_a_hit(
    family, kind, sender, receiver
):
    async with pair(zoo.tiny(family), sender, receiver, speculation=drafted_by(kind)) as both:
        prefill, decode = both
        prompts = [tokens(64), tokens(65, 1), tokens(2, 2)]
        first = await decode.check(prompts, 10, via=prefill)
        spy = Spy(decode, [call.prompt + call.tokens for call in first])
        replays = await decode.check(prompts, 10, via=prefill)
        assert [call.trace.cached_tokens for call in replays[:2]] == [63, 64]
        assert decode.counters.accepted_tokens > 5
        assert decode.counters.transfer_failures == 0
        assert decode.counters.prefill_tokens == 6  # only each prompt's last token
        await decode.idle()
    check_by_transformers(spy, family, kind)


@pytest.mark.parametrize(
    ("family", "kind", "receiver"),
    [
        ("llama", "capped", {}),
        ("qwen3_5_text", "dflash2", {"tp": 2, "pp": 2}),
        ("glm5_next", "dflash2", {"tp": 2, "dcp": 2}),
    ],
)
@pytest.mark.usefixtures("either_device")
@in_loop
async def test_the_scores_are_nemos_beside_other_requests(family, kind, receiver):
    recording = dflash.recorded(family, kind)
    options = {"speculation": drafted_by(kind), "max_batch_tokens": 20, "max_running": 5}
    async with pair(zoo.tiny(family), {"pp": 2}, receiver, **options) as (prefill, decode):
        spy = Spy(decode, [recording["text"]])
        prompts = [tokens(3), dflash.PROMPT, tokens(17), tokens(9, 1)]
        calls = await decode.check(prompts, dflash.ANSWER_LENGTH, via=prefill)
        assert calls[1].prompt + calls[1].tokens == recording["text"]
        assert decode.counters.accepted_tokens > 3
    check_by_nemo(spy, recording)


@in_loop
async def test_the_cache_is_built_again_after_preemption_and_blocks_stop_at_the_limit():
    small = {"cache_size": "500KiB", "max_model_len": 90, "max_batch_tokens": 32}
    async with node(zoo.tiny("qwen3_5_text"), speculation=drafted_by("plain"), **small) as worker:
        spy = Spy(worker)
        await worker.check([tokens(10, seed) for seed in range(6)], 80)
        assert worker.counters.preemptions > 0
        await worker.idle()
    assert max(len(text) for text, _ in spy.proposals) > 90 - dflash.BLOCK_SIZE + 1
    check_by_transformers(spy, "qwen3_5_text", "plain", max_model_len=90, every=23)


@in_loop
async def test_a_sampled_answer_is_unchanged_and_can_be_moved():
    folder = zoo.tiny("qwen3_5_text")
    sampled = {"temperature": 0.8, "seed": 5}
    async with node(folder, kernels="c") as worker:
        plain = await worker.ask(tokens(20), 40, **sampled)
    async with pair(folder, speculation=drafted_by("plain"), kernels="c") as (old, new):
        Spy(old, [plain.prompt + plain.tokens])
        spy = Spy(new, [plain.prompt + plain.tokens])
        paused = asyncio.Event()
        begun = old.ask(tokens(20), 40, **sampled)
        await until(lambda: len(begun.messages) > 5)
        old.worker.pause(begun.request, paused.set)
        await paused.wait()
        hints = RoutingHints(PrefixSource(old.peer, 19 + len(begun.tokens)))
        fields = {"output_tokens": begun.tokens, "hints": hints}
        rest = await new.ask(tokens(20), 40, request=fields, **sampled)
        assert (new.counters.prefix_pulls, new.counters.prefill_tokens) == (1, 0)
    assert begun.tokens + rest.tokens == plain.tokens
    assert begun.logprobs + rest.logprobs == plain.logprobs
    check_by_transformers(spy, "qwen3_5_text", "plain")


@in_loop
async def test_every_step_is_captured_ahead(monkeypatch):
    monkeypatch.setattr(Ops, "uses_buckets", True)
    monkeypatch.setattr(Ops, "captures_ahead", True)
    options = {"speculation": drafted_by("dflash2"), "max_running": 3, "max_batch_tokens": 24}
    async with node(zoo.tiny("llama"), **options) as worker:
        runner = worker.rank.runner
        runner._bind = None  # so that any step that is not captured yet fails
        await worker.check([tokens(1), tokens(30), tokens(7)], 8)
        assert worker.counters.draft_tokens > 20


@in_loop
async def test_shards_carry_the_draft_and_its_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_command, "block_torch_import", lambda: None)
    original = zoo.tiny("qwen3_5_text")
    source = open_model(str(original))
    draft = dflash.write("dflash2", tmp_path / "draft")
    speculation = {"method": "dflash", "model": str(draft)}
    identity = make_config(original, speculation=speculation).identity
    folder = tmp_path / "shards"
    write_shards(source, [ParallelConfig(3, pp=3)], folder)
    assert read_manifest(folder).version == 2
    with pytest.raises(ConfigError, match="written without a drafter"):
        make_config(folder, speculation=speculation, pp=3)
    shard_command.shard(str(original), folder, tp=2, pp=2, drafter=str(draft))
    assert read_manifest(folder).version == 3

    dflash.write("dflash2", draft, seed=1)
    assert make_config(original, speculation=speculation).identity != identity
    with pytest.raises(ConfigError, match="shards of another drafter"):
        shard_command.shard(str(original), folder, drafter=str(draft))
    shutil.rmtree(draft)
    with pytest.raises(ConfigError, match="carry no drafter for mtp"):
        make_config(folder, speculation={"method": "mtp"})
    assert make_config(folder, pp=3).identity == make_config(original).identity
    async with node(folder, speculation={"method": "dflash"}, tp=2, pp=2) as worker:
        assert worker.worker.config.identity == identity
        spy = Spy(worker)
        await worker.ask(dflash.PROMPT, 6)
    check_by_nemo(spy, dflash.recorded("qwen3_5_text", "dflash2"))


@in_loop
async def test_a_draft_may_bring_its_own_embedding_and_head(tmp_path):
    """Its embedding is halved and its config doubles that, so only the doubled head shows."""
    options = dflash.configure("plain")["dflash_config"] | {"input_embedding_scale": 2.0}
    file = dflash.write("plain", tmp_path, dflash_config=options) / "model.safetensors"
    target = load_file(zoo.tiny("llama") / "model.safetensors")
    own = {
        "embed_tokens.weight": target["model.embed_tokens.weight"] / 2,
        "lm_head.weight": target["lm_head.weight"] * 2,
    }
    save_file({name: x.clone() for name, x in (load_file(file) | own).items()}, file)
    speculation = {"method": "dflash", "model": str(tmp_path)}
    async with node(zoo.tiny("llama"), speculation=speculation, pp=2) as worker:
        spy = Spy(worker)
        await worker.check([tokens(9)], 6)
    spy.proposals = [(text, logits / 2) for text, logits in spy.proposals]
    check_by_transformers(spy, "llama", "plain")


def test_no_op_of_a_gpu_step_reads_a_value_on_the_host(monkeypatch):
    """A graph could not capture that. On the meta device, which has no values, it raises."""
    options = {"speculation": drafted_by("dflash2"), "tp": 2, "pp": 2, "max_running": 2}
    config = make_config(zoo.tiny("glm5_next"), dtype="bfloat16", **options)
    monkeypatch.setattr(
        mesh,
        "_UnconnectedGroup",
        lambda _, rank, size: mock.Mock(rank=lambda: rank, size=lambda: size),
    )
    ops = create_gpu_ops(torch.bfloat16, meta=True)
    with (
        mock.patch.object(ops, "call") as call,
        contextlib.closing(Rank(config, ops, index=3)) as rank,
    ):
        rank.runner.trace_largest_step()
        names = {entry.args[0] for entry in call.call_args_list}
        assert {"locate_blocks", "block_convolution", "keep_candidates"} <= names
        for entry in call.call_args_list:
            entry.args[1]()


def test_a_rank_refuses_a_draft_that_has_changed(tmp_path):
    speculation = {"method": "dflash", "model": str(dflash.write("plain", tmp_path))}
    config = make_config(zoo.tiny("llama"), speculation=speculation)
    dflash.write("plain", tmp_path, seed=1)
    with pytest.raises(ConfigError, match=r"model\.safetensors: .*changed"):
        Rank(config, TorchOps(torch.float32))


def test_the_block_limits_the_number_of_drafts():
    for wanted, expected in [({}, 5), ({"tokens": 2}, 2), ({"tokens": 16}, 5)]:
        config = make_config(zoo.tiny("llama"), speculation=drafted_by("plain") | wanted)
        assert config.max_drafts == expected


def test_a_draft_that_cannot_work_is_refused_by_name(tmp_path):
    options = dflash.configure("plain")["dflash_config"]
    for kind, overrides, cause in [
        ("plain", {"dflash_config": None}, "is not a DFlash draft"),
        ("plain", {"model_type": "llama"}, "model_type qwen3"),
        ("plain", {"num_target_layers": 36}, "num_target_layers: .* another model"),
        ("plain", {"hidden_size": 128}, "hidden_size: .* another model"),
        ("plain", {"block_size": 1}, "block_size"),
        ("plain", {"dflash_config": options | {"target_layer_ids": [0, 3]}}, "target_layer_ids"),
        ("plain", {"dflash_config": options | {"mask_token_id": 512}}, "mask_token_id"),
        ("plain", {"dflash_config": options | {"projector_type": "domino"}}, "projector_type"),
        ("plain", {"architectures": ["DFlash2DraftModel"]}, "attention_conv.base_kernel"),
        ("dflash2", dflash.configure("plain"), "no use for the tensor candidate_selector"),
    ]:
        folder = dflash.write(kind, tmp_path, **overrides)
        with pytest.raises(ConfigError, match=f"speculation: .*{cause}"):
            make_config(zoo.tiny("llama"), speculation={"method": "dflash", "model": str(folder)})
    with pytest.raises(ConfigError, match="speculation: model is required"):
        make_config(zoo.tiny("llama"), speculation={"method": "dflash"})


@pytest.mark.parametrize(("kind", "kernels"), [("plain", "c"), ("dflash2", "torch")])
@in_loop
async def test_a_draft_that_overflows_changes_no_answer(kind, kernels, tmp_path):
    """Drafts are trained in bfloat16, and may overflow beside a model in float16."""
    file = dflash.write(kind, tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["fc.weight"][0, 0] = torch.inf
    save_file(tensors, file)
    speculation = {"method": "dflash", "model": str(tmp_path)}
    options = {"speculation": speculation, "kernels": kernels, "cache_size": "200KiB"}
    async with pair(zoo.tiny("llama"), max_model_len=90, **options) as (prefill, decode):
        for seed in (0, 3, 6):  # Later prompts get pages that have held the draft's rows.
            await decode.check([tokens(35, seed + i) for i in range(3)], 6, via=prefill)
        assert decode.counters.draft_tokens > 0
