"""`kvspan plan`, against figures worked out by hand and against what the engine really does."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
import typer
from typer.testing import CliRunner

from kvspan.cache.pool import PagePool
from kvspan.cache.prefix import PrefixCache
from kvspan.cli.plan import plan
from kvspan.core.errors import ConfigError
from kvspan.core.messages import SamplingParams
from kvspan.decode.policy import DecodePolicy
from kvspan.engine.scheduler.prefix_policy import PrefixCachePolicy
from kvspan.engine.scheduler.request import Request
from kvspan.engine.scheduler.scheduler import Scheduler
from kvspan.engine.sizing import parse_link
from kvspan.models.loading.source import open_model
from kvspan.models.loading.survey import survey_model
from support import zoo
from support.workers import in_loop, make_config, pair, tokens
from support.zoo import FULL, SLIDING

KiB = 1 << 10
MiB = 1 << 20

app = typer.Typer()
app.command()(plan)


def run(model, *flags, **options):
    arguments = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    return CliRunner().invoke(
        app, [str(model), *flags, *arguments], env={"COLUMNS": "80"}, catch_exceptions=False
    )


def planned(model, **options):
    return json.loads(run(model, "--json", **options).stdout)


def sizes(result):
    return result["kv_bytes_per_token"], result["fixed_bytes_per_request"]


@pytest.fixture
def write(tmp_path):
    def write(config, **changes):
        values = config if isinstance(config, dict) else config.to_dict()
        (tmp_path / "config.json").write_text(json.dumps(values | changes))
        return tmp_path / "config.json"

    return write


# Keys that are left out take transformers' defaults.
LLAMA = {"model_type": "llama", "num_key_value_heads": 8}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
}
NEMOTRON = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME" * 23 + "*-" * 6,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
}
KIMI = {
    "model_type": "kimi_linear",
    "num_hidden_layers": 93,
    "num_experts": 8,
    "linear_attn_config": {
        "kda_layers": list(range(1, 70)),
        "full_attn_layers": list(range(70, 94)),
        "num_heads": 96,
    },
}
KIMI_K3 = {"model_type": "kimi_k3", "text_config": KIMI}


@pytest.mark.parametrize(
    ("config", "per_token", "fixed", "servable"),
    [
        (LLAMA, 128, 0, True),
        ({"model_type": "mistral"}, 0, 512, True),
        ({"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 4}, 24, 3, True),
        ({"model_type": "llama4"}, 48, 1152, True),
        ({"model_type": "deepseek_v3", "first_k_dense_replace": 61}, 68.625, 0, True),
        ({"model_type": "qwen3_next", "num_experts": 16}, 24, 73.6875, True),
        (KIMI, 27, 428.5546875, True),
        (KIMI_K3, 27, 428.5546875, True),
        ({"model_type": "gemma4", "text_config": GEMMA4}, 20, 200, False),
        (NEMOTRON, 6, 46.80859375, False),
    ],
)
def test_sizes_of_known_models(config, per_token, fixed, servable, write):
    result = planned(write(config))
    assert sizes(result) == (per_token * KiB, fixed * MiB)
    assert result["servable"] == servable
    assert result["reason"] is None if servable else config["model_type"] in result["reason"]


def test_index_caches_are_reported_apart_and_counted_in_the_span(write):
    result = planned(write(zoo.configure("glm5_next")), prompt_tokens=104)
    state = 2 * (4 * 16 * 16 * 4 + 3 * 4 * 3 * 16 * 2)
    assert sizes(result) == (32 * 2, state)
    assert (result["index_bytes_per_token"], result["index_fixed_bytes_per_request"]) == (8, 256)
    assert result["span_bytes"] == state + 103 * 64 + 25 * 32 + 3 * 64
    assert result["rank_bytes_per_token"] == [64 + 8]


@pytest.mark.parametrize("shared", [0, 2])
def test_gemma4_caches_what_transformers_does(shared, write):
    import torch

    options = {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1}
    options |= {"attention_k_eq_v": True, "num_kv_shared_layers": shared}
    options |= {"layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 0}
    model = zoo.build("gemma4_text", **options)
    cache = model(torch.tensor([[5]]), use_cache=True).past_key_values
    held = [
        0 if layer.keys is None else layer.keys.nbytes + layer.values.nbytes
        for layer in cache.layers
    ]
    caches = survey_model(str(write(model.config)), "float32").caches
    assert [sum(spec.row_bytes for spec in layer) for layer in caches] == held
    assert held.count(0) == shared


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("granitemoehybrid", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
    ],
)
def test_a_refused_option_keeps_its_figures_and_gives_the_servers_reason(
    family, changes, cause, write
):
    config = zoo.configure(family)
    plain = survey_model(str(write(config)))
    file = write(config, **changes)
    changed = survey_model(str(file))
    assert changed.caches == plain.caches and plain.refusal is None
    with pytest.raises(ConfigError, match=cause) as refusal:
        open_model(str(file.parent))
    assert str(refusal.value).endswith(f": {changed.refusal}")


def test_weight_formats_are_judged_as_the_loader_does(write):
    for method in ("fp8", "mxfp4"):
        assert planned(write(LLAMA, quantization_config={"quant_method": method}))["servable"]
    folder = write(LLAMA).parent
    for algorithm, servable in [("NVFP4", True), ("W4A16_AWQ", False)]:
        described = {"quantization": {"quant_algo": algorithm}}
        (folder / "hf_quant_config.json").write_text(json.dumps(described))
        assert planned(folder)["servable"] == servable


@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "glm5_next"])
@in_loop
async def test_the_span_is_what_a_transfer_moves(family):
    folder = zoo.tiny(family)
    async with pair(folder, kernels="torch") as (prefill, decode):
        for length in (2, 41, 104):
            call = await decode.ask(tokens(length), 1, via=prefill)
            result = planned(folder, dtype="float32", prompt_tokens=length)
            assert {g["name"]: g["span_bytes"] for g in result["groups"]} == call.trace.group_bytes
            assert result["span_bytes"] == sum(call.trace.group_bytes.values())


@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "glm5_next"])
@pytest.mark.parametrize(("length", "block_size"), [(64, 16), (65, 16), (200, 32)])
def test_capacity_is_what_a_worker_admits(family, length, block_size):
    folder = zoo.tiny(family)
    options = {"cache_size": "900KiB", "block_size": block_size}
    config = make_config(folder, max_model_len=None, max_batch_tokens=512, **options)
    pool = PagePool(config.groups, config.settings.cache_size)
    scheduler = Scheduler(
        PrefixCachePolicy(PrefixCache(pool)), config.max_running, config.max_batch_tokens
    )
    for request_id in range(100):
        prompt = tokens(length, request_id)
        scheduler.add(
            Request(
                request_id,
                prompt,
                SamplingParams(8),
                DecodePolicy(),
                print,
                import_length=length - 1,
            )
        )
    scheduler.schedule()
    result = planned(folder, dtype="float32", prompt_tokens=length, **options)
    num_fitting = result["requests_that_fit"]
    assert 1 < num_fitting == len(scheduler.running) < 100
    assert pool.num_in_use == [num_fitting * g["pages_per_request"] for g in result["groups"]]
    assert result["max_model_len"] == config.max_model_len


def test_a_cache_too_small_fits_nothing(write):
    result = planned(write(LLAMA), cache_size="1MiB")
    assert (result["requests_that_fit"], result["max_model_len"]) == (0, 0)
    # It holds the window of 4,096 tokens, but not the window and a step.
    result = planned(write({"model_type": "mistral"}), cache_size="520MiB", prompt_tokens=8000)
    assert (result["requests_that_fit"], result["max_model_len"]) == (0, 260 * 16)


def test_layouts_and_dtypes(write):
    file = write(LLAMA, dtype="float32")
    assert sizes(planned(file, dtype="auto")) == (256 * KiB, 0)
    assert "float32" in planned(file)["notes"][0]
    assert sizes(planned(file, kv_dtype="fp8")) == (32 * 2 * 8 * (128 + 4), 0)
    for parallel, share in [({"tp": 4}, 32), ({"tp": 16}, 16), ({"tp": 16, "dcp": 2}, 8)]:
        result = planned(file, **parallel)
        assert result["rank_bytes_per_token"] == [share * KiB] * parallel["tp"]
        assert result["requests_that_fit"] == 1024 // (4 * share) - 1  # less a spare page each
        assert (sizes(result), result["span_bytes"]) == ((128 * KiB, 0), 4095 * 128 * KiB)
    assert planned(file, pp=3)["rank_bytes_per_token"] == [44 * KiB, 44 * KiB, 40 * KiB]


@pytest.mark.parametrize(
    "text", ["100Gb/s", "100 Gbps", "100gbps", "100Gbit/s", "12.5GB/s", "12500 MBps", "0.1Tb/s"]
)
def test_ways_to_write_a_link(text):
    assert parse_link(text) == 12.5e9


def test_only_an_i_makes_a_link_binary():
    assert (parse_link("2GiB/s"), parse_link("2Gib/s")) == (2**31, 2**28)


@pytest.mark.parametrize(
    "text", ["100", "100G", "100GB", "100gb/s", "100GB/S", "100GBPS", "0Gb/s", "-1Gb/s", "1,5GB/s"]
)
def test_an_ambiguous_link_is_refused(text):
    with pytest.raises(ConfigError, match="--link"):
        parse_link(text)


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"model_type": "gpt2"}, {}, "model_type 'gpt2' is not supported"),
        ({}, {}, "model_type None"),
        ({"model_type": ["llama"]}, {}, "model_type"),
        ({"model_type": "kimi_k3"}, {}, "text_config"),
        (KIMI_K3 | {"text_config": {"model_type": "gpt2"}}, {}, "model_type 'gpt2'"),
        (LLAMA | {"num_hidden_layers": 0}, {}, "num_hidden_layers"),
        (LLAMA | {"sliding_window": 8}, {}, "sliding_window"),
        (GEMMA4 | {"num_kv_shared_layers": 30}, {}, "num_kv_shared_layers"),
        (NEMOTRON | {"hybrid_override_pattern": "E-"}, {}, "none of its layers"),
        (NEMOTRON | {"ssm_state_size": 0}, {}, "ssm_state_size"),
        (LLAMA, {"block_size": 20}, "^--block-size: .*multiple of 16"),
        (LLAMA, {"cache_size": "big"}, "^--cache-size: expected a size"),
        (LLAMA, {"dtype": "fp8", "kv_dtype": "int4"}, "^--dtype: .*; --kv-dtype: "),
        (LLAMA, {"tp": 0}, "^--tp: "),
        (LLAMA, {"tp": 3}, "tp: 3 .* can take tp 1, 2, 4"),
        (LLAMA, {"tp": 8, "dcp": 2}, "dcp: 2"),
        (LLAMA | {"hidden_act": "relu"}, {"pp": 33}, "pp: "),
        (NEMOTRON, {"tp": 3}, "tp: 3"),
        (NEMOTRON, {"tp": 2, "dcp": 2}, "dcp: 2"),
        (GEMMA4, {"pp": 31}, "pp: 31"),
    ],
)
def test_bad_input_is_refused_by_name(config, options, cause, write):
    with pytest.raises(ConfigError, match=cause):
        run(write(config), **options)


def test_a_missing_or_broken_file(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json: No such file"):
        run("absent.json")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ConfigError, match="not valid JSON"):
        run(tmp_path)


def test_only_the_config_is_fetched(write, monkeypatch):
    def download(name, allow_patterns, **_):
        assert (name, allow_patterns) == ("owner/model", ["config.json", "hf_quant_config.json"])
        return write(LLAMA).parent

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert sizes(planned("owner/model")) == (128 * KiB, 0)


def test_the_table_at_80_columns_without_torch_or_ray(write):
    program = """
import sys, typer
from kvspan.cache.pool import PagePool
from kvspan.cli.plan import plan
try:
    typer.run(plan)
finally:
    assert not any(map(sys.modules.get, ["torch", "ray"]))
"""
    command = [sys.executable, "-c", program, write(KIMI_K3), "--prompt-tokens=1025"]
    output = subprocess.check_output(command, env={"COLUMNS": "80"}, text=True)
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "servable yes" in lines
    assert "kda 69 slot 428.6 MiB 0 B 428.6 MiB 428.6 MiB" in lines
    assert "latent 24 16 432 KiB 27 KiB 0 B 27 MiB" in lines
    assert "transfer 38.2 ms at 100 Gb/s = 12.5 GB/s (the link's arithmetic limit)" in lines
