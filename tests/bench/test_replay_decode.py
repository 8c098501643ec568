"""Replay's decode steps, its cost model, and changes to the deployment during a run."""

import json
import random
from dataclasses import replace

import pytest
import typer
from msgspec.structs import replace as replace_struct
from typer.testing import CliRunner

from kvspan.bench.replay.autoscale import SimulatedAutoscaler
from kvspan.bench.replay.scenario import Scenario
from kvspan.bench.replay.simulator import ReplaySimulator
from kvspan.bench.replay.timeline import SharedHost, Timeline
from kvspan.bench.replay.trace import make_trace
from kvspan.cache.spec import KVCacheSpec, TensorSpec
from kvspan.cli.replay import replay
from kvspan.core.errors import ConfigError
from kvspan.core.settings import AutoscaleSettings, parse_settings
from kvspan.engine.cost.profiles import GPU_PROFILES
from kvspan.engine.cost.step import StepLoad
from kvspan.engine.cost.worker import WorkerEstimator
from kvspan.models.loading.survey import survey_model
from support import configs

ROW = (TensorSpec("kv", 1, ("d",), (64,), "float32"),)
FULL = (KVCacheSpec("full", ROW),)
WINDOW = (KVCacheSpec("sliding", ROW, "sliding", 40),)
STATE = (KVCacheSpec("state", (TensorSpec("s", 1, ("d",), (1024,), "float32"),), "recurrent"),)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return configs.write_config(tmp_path_factory.mktemp("llama"), configs.LLAMA_8B)


@pytest.fixture(scope="module")
def on_h100(llama):
    estimator = WorkerEstimator(survey_model(llama), GPU_PROFILES["h100"])

    def scenario(prefill=0, **decode):
        values = {"model": llama, "prefill": {"replicas": prefill}, "decode": decode}
        return Scenario.of(parse_settings(values), estimator)

    return scenario


def poisson_rows(count, per_second, prompt=1000, output=100):
    rng = random.Random(0)
    rows = []
    milliseconds = 0
    for _ in range(count):
        rows.append({"timestamp": milliseconds, "input_length": prompt, "output_length": output})
        milliseconds += 1000 * rng.expovariate(per_second)
    return rows


def trace_of(rows, block_tokens=None):
    return make_trace([("", list(row.items())) for row in rows], block_tokens, "ms")


def test_a_lone_request_takes_what_the_cost_model_says(on_h100):
    scenario = on_h100()
    cost = scenario.hardware.estimator.estimate(scenario.hardware.settings, "decode").cost
    summary = ReplaySimulator(trace_of(poisson_rows(1, 1, 10_000, 2001)), scenario).run()
    first_token = cost.prompt_seconds(10_000, 8192) + cost.device.router_request_seconds
    assert summary.first_token_seconds["p50"] == pytest.approx(first_token)
    step = cost.seconds(StepLoad.decode(1, 11_000))
    assert summary.per_token_seconds["p50"] == pytest.approx(step, rel=1e-3)
    assert summary.output_tokens == 2001


def test_more_workers_and_a_split_shorten_the_gaps_between_tokens(on_h100):
    trace = trace_of(poisson_rows(100, per_second=8, prompt=4000))
    one, eight, split = (
        ReplaySimulator(trace, replace(scenario, per_token_ms=8)).run()
        for scenario in (on_h100(), on_h100(replicas=8), on_h100(prefill=2))
    )
    assert eight.per_token_seconds["p50"] < one.per_token_seconds["p50"] / 2
    assert one.good_requests < 10 and eight.good_requests > 80
    assert split.inter_token_seconds["p99"] < one.inter_token_seconds["p99"] / 4


def test_stages_overlap_the_steps_of_different_requests(on_h100):
    trace = trace_of([{"timestamp": 0, "input_length": 8000, "output_length": 20}] * 16)
    whole, staged = (ReplaySimulator(trace, on_h100(pp=pp)).run() for pp in (1, 4))
    assert whole.seconds / 4 < staged.seconds < whole.seconds / 2


def test_skipping_ahead_changes_no_outcome(on_h100):
    class StepByStep(Scenario):
        def build_config(self, role, unit):
            return replace(super().build_config(role, unit), skips_ahead=False)

    trace = trace_of(poisson_rows(40, per_second=5, output=200))
    scenario = on_h100(prefill=1)
    skipping, stepping = (
        ReplaySimulator(trace, s) for s in (scenario, StepByStep(**vars(scenario)))
    )
    summaries = skipping.run(), stepping.run()
    for fast, slow in zip(sorted(skipping.outcomes), sorted(stepping.outcomes), strict=True):
        assert fast == pytest.approx(slow, rel=1e-3)
    assert summaries[0].inter_token_seconds == pytest.approx(summaries[1].inter_token_seconds, 0.02)


@pytest.mark.parametrize("caches", [(FULL,), (FULL, WINDOW), (FULL, STATE)])
@pytest.mark.parametrize("prefill_workers", [0, 2])
def test_every_request_ends_and_frees_its_pages_in_a_small_cache(caches, prefill_workers):
    rng = random.Random(prefill_workers)
    rows = []
    for index in range(150):
        ids = [rng.randrange(2) for _ in range(rng.randint(1, 8))]
        length = 16 * len(ids) - rng.choice([0, 0, 7, 15])
        output = rng.choice([0, 1, 2, 40, 150])
        row = {"input_length": length, "output_length": output, "hash_ids": ids}
        rows.append(row | {"timestamp": 20 * index})
    scenario = Scenario(
        workers=2,
        prefill_workers=prefill_workers,
        disaggregate="always",
        caches=caches,
        cache_tokens=640,
        prompt_speed=2000,
        checkpoint_interval=32,
    )
    simulator = ReplaySimulator(trace_of(rows, block_tokens=16), scenario)
    summary = simulator.run()
    assert summary.preemptions and not summary.refused
    assert 0 < summary.hit_rate <= summary.infinite_hit_rate
    assert summary.output_tokens == sum(max(1, row["output_length"]) for row in rows)
    workers = simulator.workers.values()
    assert sum(worker.token_gaps.total() for worker in workers) == summary.output_tokens - len(rows)
    assert not any(any(worker.cache.pool.num_in_use) for worker in workers)


def test_a_hook_adds_and_removes_workers(on_h100):
    simulator = ReplaySimulator(trace_of(poisson_rows(120, per_second=4)), on_h100())
    (first,) = simulator.workers
    windows = {}

    def hook(window):
        now = round(simulator.timeline.now)
        windows[now] = window
        if now == 2:
            simulator.add_worker("decode", start_seconds=5)
        if now == 12:
            simulator.remove(first)

    simulator.every(2, hook)
    summary = simulator.run()
    _, second = simulator.workers
    assert [windows[now].workers[second].state for now in (6, 8)] == ["starting", "ready"]
    assert windows[6].workers[second].utilisation == 0 < windows[12].workers[second].utilisation
    assert list(windows[16].workers) == [second]
    seen = sum(len(window.arrivals) for window in windows.values())
    assert summary.refused == 0 and 100 < seen <= 120
    # The second is paid for from the second second, and the first until its answers have ended.
    assert 12 < summary.device_seconds - (summary.seconds - 2) < 13.5


def test_a_swing_makes_noon_that_much_busier_than_midnight():
    rows = [{"timestamp": ms, "input_length": 1, "output_length": 1} for ms in range(2401)]
    arrivals = [request.arrival for request in trace_of(rows).with_swing(4).requests]
    assert (arrivals[0], arrivals[-1]) == (0, pytest.approx(2.4))
    ratio = (arrivals[10] - arrivals[0]) / (arrivals[1205] - arrivals[1195])
    assert ratio == pytest.approx(4, rel=0.02)


def test_the_autoscaler_adds_a_worker_when_large_pages_fill_the_first(on_h100):
    # An answer holds one page and is owed another, so a full cache shows as half used.
    scenario = replace(on_h100(), cache_tokens=20 * 512)
    rows = [{"timestamp": 0, "input_length": 10, "output_length": 400}] * 10
    rows.append({"timestamp": 12_000, "input_length": 10, "output_length": 2})
    simulator = ReplaySimulator(trace_of(rows), scenario)
    settings = AutoscaleSettings(decode={"min": 1, "max": 4}, window_seconds=1)
    SimulatedAutoscaler(simulator, settings, start_seconds=0.5)
    simulator.run()
    assert sorted(simulator.states.values()) == ["gone", "ready"]


def test_busy_ranks_divide_a_cpus_cores():
    timeline = Timeline()
    host = SharedHost(timeline)
    ends = []

    def start(seconds):
        host.compute(lambda num_busy: num_busy * seconds, 1, lambda: ends.append(timeline.now))

    start(3)
    timeline.call_at(1, lambda: start(0.5))
    timeline.run()
    assert ends == pytest.approx([2, 3.5])


def test_on_a_cpu_a_prompt_takes_cores_from_a_stream(on_h100):
    hardware = on_h100(prefill=1).hardware
    cpu = replace_struct(GPU_PROFILES["h100"], cores=2, bandwidth_scaling=1)
    scenario = Scenario.of(hardware.settings, WorkerEstimator(hardware.estimator.model, cpu))
    stream = {"timestamp": 0, "input_length": 1, "output_length": 60}
    prompt = {"timestamp": 10, "input_length": 4000, "output_length": 1}
    alone, shared = (
        ReplaySimulator(trace_of(rows), replace(scenario, disaggregate="always")).run()
        for rows in ([stream], [stream, prompt])
    )
    ratio = shared.inter_token_seconds["p90"] / alone.inter_token_seconds["p90"]
    assert 1.5 < ratio < 2


def test_the_command_takes_a_gpu_and_a_deployment(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("kvspan.cli.replay.block_torch_import", lambda: None)
    app = typer.Typer()
    app.command()(replay)
    trace = tmp_path / "trace.json"
    trace.write_text(json.dumps(poisson_rows(5, per_second=1)))
    deployment = tmp_path / "cluster.yaml"
    deployment.write_text(f"model: {llama}\ndecode: {{tp: 2}}\nrouter:\n  api_key: ${{NOT_SET}}\n")

    def run(*words):
        return (
            CliRunner().invoke(app, [str(trace), *map(str, words)], catch_exceptions=False).stdout
        )

    from_file = json.loads(run("--gpu", "h100", "--deployment", deployment, "--json"))
    assert (from_file["prefill_workers"], from_file["workers"]) == (1, 1)
    assert from_file["device_seconds"] == pytest.approx(3 * from_file["seconds"])
    shown = run("--gpu", "a100", "--model", llama, "--workers", 2, "--per-token-ms", 1)
    assert "inter-token" in shown and "from the 0 that" in shown and "datasheet" in shown
    for words, cause in (
        (["--gpu", "h100"], "need a --model"),
        (["--tp", 2], "need a --gpu"),
        (["--gpu", "h100", "--model", llama, "--cache-size", "70GiB"], "does not fit"),
        (["--gpu", "h100", "--model", llama, "--tp", 3], "3 ranks cannot share"),
        (["--speed", 0], "--speed"),
    ):
        with pytest.raises(ConfigError, match=cause):
            run(*words)
