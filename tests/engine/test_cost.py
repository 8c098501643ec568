"""The cost model, against an H100's timings and against sizes that are known."""

import json

import msgspec
import pytest
from msgspec.structs import replace

from kvspan.core.errors import ConfigError
from kvspan.core.parallel import ParallelConfig
from kvspan.engine.cost.fit import TimedStep, fit_profile
from kvspan.engine.cost.profiles import GPU_PROFILES, KernelProfile, choose_profile
from kvspan.engine.cost.step import StepCost, StepLoad
from kvspan.engine.cost.work import ModelWork
from kvspan.models.loading.survey import survey_model
from support import configs

H100 = GPU_PROFILES["h100"]
# Commit 027feb9 had no library kernels, no fp8 matmul and no graphs for prompts. Its launches are
# divided so that Llama's and Qwen3.5's steps have about the 372 and 989 that were counted.
H100_AT_027FEB9 = replace(
    H100,
    has_fp8=False,
    kernels=KernelProfile(
        matmul_arithmetic=0.73,
        prompt_attention_arithmetic=0.38,
        recurrent_arithmetic=0.0065,
        launches={"attention": 7, "mlp": 4, "recurrent": 10, "experts": 15},
        max_graph_tokens=0,
    ),
)
# That commit's decode steps, from docs/cuda.md, as (model, batch size, milliseconds).
FITTED = [("llama", 1, 6.24), ("llama", 256, 24.0), ("gpt-oss", 64, 8.62)]
HELD_OUT = [
    ("llama", 16, 7.16),
    ("llama", 64, 10.2),
    ("qwen3-fp8", 1, 51.0),
    ("qwen3-fp8", 64, 71.0),
    ("qwen3.5", 1, 4.97),
    ("qwen3.5", 16, 13.5),
    ("qwen3.5", 64, 26.2),
    ("gpt-oss", 1, 3.92),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    named = {
        "llama": configs.LLAMA_8B,
        "qwen3-fp8": configs.QWEN3_32B_FP8,
        "qwen3.5": configs.QWEN3_5_35B,
        "gpt-oss": configs.GPT_OSS_20B,
    }
    surveys = {name: survey_model(configs.write_config(folder, c)) for name, c in named.items()}
    return {name: ModelWork(s.spec, s.raw_config, s.dtype) for name, s in surveys.items()}


def cost_of(model, device=H100, kv_dtype="auto", **layout):
    return StepCost(model, ParallelConfig(len(model.spec.layers), **layout), device, kv_dtype)


def test_a_fit_to_three_h100_steps_predicts_the_eight_others(models):
    def timed(rows):
        return [TimedStep(models[name], "decode", size, ms / 1000) for name, size, ms in rows]

    names = ["launch_seconds", "cache_bandwidth", "widened_bandwidth"]
    device = fit_profile(H100_AT_027FEB9, timed(FITTED), names)
    print({name: getattr(device.kernels, name) for name in names})
    for row, step in zip(FITTED + HELD_OUT, timed(FITTED + HELD_OUT), strict=True):
        print(*row, f"predicted {1000 * step.predict(device):.2f}")
    for step in timed(FITTED + HELD_OUT):
        assert step.predict(device) == pytest.approx(step.seconds, rel=0.2)


def test_a_fit_recovers_a_slower_device(models):
    slow = replace(H100, kernels=KernelProfile(weight_bandwidth=0.3, matmul_arithmetic=0.4))
    work = [("decode", 1), ("decode", 64), ("decode", 256), ("prompt", 256), ("prompt", 8192)]
    steps = [TimedStep(models["llama"], kind, size, 1) for kind, size in work]
    fitted = fit_profile(H100, [step._replace(seconds=step.predict(slow)) for step in steps])
    other = TimedStep(models["llama"], "prompt", 1500, 1)
    assert other.predict(fitted) == pytest.approx(other.predict(slow), rel=0.05)


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("llama", 16.06), ("qwen3-fp8", 34.3), ("qwen3.5", 69.3), ("gpt-oss", 13.76)],
)
def test_weights_weigh_what_their_checkpoints_do(models, name, gigabytes):
    model = models[name]
    (whole,) = cost_of(model).stages
    assert whole.weight_bytes == pytest.approx(gigabytes * 1e9, rel=0.005)
    for expert_parallel in {False, model.spec.has_experts}:
        stages = cost_of(model, tp=2, pp=3, expert_parallel=expert_parallel).stages
        total = 2 * sum(stage.weight_bytes for stage in stages)
        assert total == pytest.approx(whole.weight_bytes, rel=0.02)


def test_layouts_and_dtypes_change_the_right_terms(models):
    llama = models["llama"]
    short = StepLoad.decode(1, 100)
    long = StepLoad.decode(64, 32_000)
    alone = cost_of(llama)
    assert alone.seconds(short) / 4 < cost_of(llama, tp=4).seconds(short) < alone.seconds(short) / 2
    assert cost_of(llama, kv_dtype="fp8").seconds(long) < 0.65 * alone.seconds(long)
    # Beyond its 8 KV heads, TP only replicates the cache, which DCP divides.
    wide = replace(H100, devices_per_node=16)
    assert cost_of(llama, wide, tp=16).seconds(long) > 0.9 * cost_of(llama, tp=8).seconds(long)
    assert cost_of(llama, wide, tp=16, dcp=2).seconds(long) < 0.7 * cost_of(llama, tp=8).seconds(
        long
    )
    assert cost_of(llama, tp=16).seconds(short) > 1.5 * cost_of(llama, wide, tp=16).seconds(short)
    # Stages do not shorten one step, but they overlap the chunks of a long prompt.
    staged = cost_of(llama, pp=4)
    assert staged.seconds(short) > alone.seconds(short)
    assert staged.prompt_seconds(32_768, 2048) < alone.prompt_seconds(32_768, 2048) / 3


def test_a_profile_is_chosen_by_name_or_read_from_a_report(tmp_path):
    assert choose_profile("NVIDIA H100 80GB HBM3", None) is H100
    assert choose_profile("DGX-Spark", None).devices_per_node == 1
    file = tmp_path / "report.json"
    profile = msgspec.to_builtins(H100_AT_027FEB9)
    for content in ({"steps": [], "profile": profile}, profile):
        file.write_text(json.dumps(content))
        assert choose_profile(None, file) == H100_AT_027FEB9
    for content, cause in (
        ({"steps": []}, "without --count"),
        (profile | {"bytes_per_second": 0}, "bytes_per_second"),
        (profile | {"version": 2}, "version"),
    ):
        file.write_text(json.dumps(content))
        with pytest.raises(ConfigError, match=cause):
            choose_profile(None, file)
    for name in ("v100", "H100 PCIe", ""):
        with pytest.raises(ConfigError, match="expected one of a100"):
            choose_profile(name, None)
