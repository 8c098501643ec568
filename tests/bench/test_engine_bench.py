"""`kvspan bench engine`: its counts on the meta device, and its times and floors on the CPU."""

import json

import pytest
import torch
from typer.testing import CliRunner

from kvspan.bench.gpu import steps
from kvspan.bench.gpu.check import LLAMA_8B
from kvspan.bench.gpu.floors import StepFloors
from kvspan.bench.gpu.kernels import Roofline
from kvspan.cli.main import app
from kvspan.core.errors import ConfigError
from kvspan.engine.executor.runner import ModelRunner
from kvspan.kernels.select import create_gpu_ops, select_ops
from support import zoo
from support.configs import QWEN3_5_35B


@pytest.fixture
def llama_8b(tmp_path):
    file = tmp_path / "Llama.json"
    file.write_text(json.dumps(LLAMA_8B))
    return str(file)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "engine", *arguments], catch_exceptions=False).stdout


def test_the_command_counts_a_full_size_config_without_a_gpu(llama_8b):
    report = json.loads(bench(llama_8b, "--count", "--tp", "4", "--layers", "2", "--json"))
    assert [(step["work"], step["size"]) for step in report["steps"]] == [
        *(("decode", size) for size in (1, 16, 64, 256)),
        *(("prompt", size) for size in (256, 4096, 8192)),
    ]
    for step in report["steps"][:5]:
        assert (step["graphs"], step["passes"]) == (1, 1)
        assert step["kernel_launches"]["all_reduce"] == 4
        assert step["launches"] == sum(step["kernel_launches"].values())
        assert "ms" not in step and "floor_ms" not in step


def test_a_model_that_cannot_fit_is_refused_before_it_is_built(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"intermediate_size": 1 << 27}))
    with pytest.raises(ConfigError, match=r"32 layers do not fit.*--layers"):
        bench(str(tmp_path))


def test_tp_cannot_be_timed(llama_8b):
    with pytest.raises(ConfigError, match="--tp: needs --count"):
        bench(llama_8b, "--tp", "2")


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_text"])
def test_a_step_of_up_to_2048_tokens_is_one_graph_at_tp_4(family):
    source = steps.open_random_model(str(zoo.tiny(family, max_position_embeddings=4096)))
    ops = create_gpu_ops(getattr(torch, source.dtype), meta=True)
    workloads = steps.Workloads(batch_sizes=[3], prompt_lens=[5, 2048])
    report = steps.measure_engine(source, ops, workloads, tp=4)
    assert len(report.steps) == 3
    assert all(step.graphs == step.passes == 1 for step in report.steps)


def test_qwen3_5_35b_decodes_in_550_launches_and_takes_a_prompt_in_one_graph(tmp_path, monkeypatch):
    saves = {}  # by the length of a step's first request
    run = ModelRunner.run

    def spy_on_run(runner, step):
        saves[step.num_scheduled[0]] = step.save_offsets.get(0)
        return run(runner, step)

    monkeypatch.setattr(ModelRunner, "run", spy_on_run)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_5_35B))
    source = steps.open_random_model(str(tmp_path))
    workloads = steps.Workloads(batch_sizes=[1, 24], context=16, prompt_lens=[256, 2048])
    report = steps.measure_engine(source, create_gpu_ops(torch.bfloat16, meta=True), workloads)
    assert [(step.graphs, step.passes) for step in report.steps] == [(1, 1)] * 4
    # The state after all 256 tokens is the request's own, and is copied after the step.
    assert saves[256] == [240, 255]
    alone, batch, *_ = report.steps
    assert alone.kernel_launches["_causal_conv1d"] == 30
    # The larger batch also sorts its tokens by expert, once in each layer.
    assert alone.launches + 40 == batch.launches <= 550


def test_steps_are_timed_as_far_as_they_fit():
    source = steps.open_random_model(str(zoo.tiny("llama", max_position_embeddings=128)))
    workloads = steps.Workloads(batch_sizes=[2, 100_000], context=40, prompt_lens=[20, 128])
    ops = select_ops(source.dtype)
    report = steps.measure_engine(source, ops, workloads)
    assert [(step.work, step.size) for step in report.steps] == [("decode", 2), ("prompt", 20)]
    assert all(step.ms > 0 and step.floor_ms > 0 for step in report.steps)
    assert "prompt of 20" in steps.format_report(report)
    assert report.profile.source == "measured" and report.profile.cores == ops.num_threads


def test_the_floors_of_llama_are_those_in_the_manual(llama_8b):
    floors = StepFloors(steps.open_random_model(llama_8b), Roofline(3.0e12, 800e12))
    found = [floors.decode_ms(1, 1024), floors.decode_ms(256, 1024), floors.prompt_ms(8192)]
    assert found == pytest.approx([5.05, 16.5, 144], rel=0.01)
