"""`kvspan plan` on a device: what fits, which deployment it chooses, and whether replay agrees."""

import json
import random
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from kvspan.bench.replay.scenario import Scenario
from kvspan.bench.replay.simulator import ReplaySimulator
from kvspan.bench.replay.trace import make_trace
from kvspan.cli.cost_options import read_settings
from kvspan.cli.plan import plan
from kvspan.core.errors import ConfigError
from kvspan.core.settings import parse_settings
from kvspan.engine.cost.profiles import GPU_PROFILES
from kvspan.engine.cost.worker import WorkerEstimator
from kvspan.engine.planning.search import DeploymentSearch
from kvspan.engine.planning.traffic import Traffic
from kvspan.models.loading.survey import survey_model
from support import configs

H100 = GPU_PROFILES["h100"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return configs.write_config(tmp_path_factory.mktemp("llama"), configs.LLAMA_8B)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("kvspan.cli.plan.block_torch_import", lambda: None)
    app = typer.Typer()
    app.command()(plan)

    def run(model, *flags, **options):
        words = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        result = CliRunner().invoke(
            app, [str(model), *flags, *words], env={"COLUMNS": "200"}, catch_exceptions=False
        )
        return json.loads(result.stdout) if "--json" in flags else result.stdout

    return run


def test_weights_and_working_memory_come_before_the_cache(run, llama, tmp_path):
    found = run(llama, "--json", gpu="h100")
    parts = found["weight_bytes_per_rank"], found["working_bytes_per_rank"], found["cache_size"]
    assert found["fits"] and sum(parts) == H100.memory_bytes
    assert found["requests_that_fit"] == found["cache_size"] // (4112 << 17)
    too_large = run(llama, "--json", gpu="h100", cache_size="70GiB")
    assert not too_large["fits"] and too_large["requests_that_fit"] == 0
    assert run(llama, "--json")["fits"] is None

    wide = configs.write_config(tmp_path, configs.LLAMA_8B | {"num_hidden_layers": 200})
    assert "no, on the H100" in run(wide, gpu="h100")
    assert run(wide, "--json", gpu="h100", pp=2)["fits"]
    assert "No layout" in run(wide, gpu="h100", gpus=1)


def test_long_prompts_get_the_prefill_gpus_and_loose_objectives_no_split(run, llama):
    def search(prompt, output, **objectives):
        options = {"gpu": "h100", "gpus": 8, "pp": 1, "prompt_tokens": prompt}
        found = run(llama, "--json", **options, output_tokens=output, **objectives)
        rates = [each["requests_per_second"] for each in found["deployments"]]
        assert rates == sorted(rates, reverse=True)
        assert all(each["gpus"] <= 8 for each in found["deployments"])
        return found

    def prefill_gpus(found):
        role = next(each["prefill"] for each in found["deployments"] if each["prefill"]["replicas"])
        return role["replicas"] * role["tp"]

    long_prompts = search(8000, 50, first_token_ms=1000, per_token_ms=8)
    long_answers = search(200, 2000)
    assert prefill_gpus(long_prompts) > 4 > prefill_gpus(long_answers)
    assert long_prompts["notes"][0].startswith("Split the roles")
    assert long_answers["notes"][0].startswith("Do not split")
    impossible = search(200, 20, per_token_ms=0.1)
    assert impossible["deployments"] == [] and "lowest latencies" in impossible["notes"][0]


def test_the_written_yaml_keeps_the_rest_and_rates_the_same(run, llama, tmp_path):
    source = tmp_path / "cluster.yaml"
    source.write_text(
        f"model: {llama}\ndecode: {{tp: 8, kv_dtype: fp8, cache_size: 3GiB}}\n"
        "router:\n  api_key: ${NOT_SET}\n"
    )
    trace = tmp_path / "trace.csv"
    rows = "".join(f"{index},{3000 + 50 * index},40\n" for index in range(50))
    trace.write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}50,200000,1\n")
    options = {"gpu": "h100", "trace": trace, "first_token_ms": 800, "per_token_ms": 7}
    written = tmp_path / "planned.yaml"
    plot = tmp_path / "plan.svg"
    found = run(source, "--json", **options, gpus=4, output=written, plot=plot)
    assert "1 prompts exceed" in " ".join(found["notes"]) and "ms per token" in plot.read_text()
    assert "${NOT_SET}" in written.read_text()
    decode = read_settings(written, {}).decode
    assert (decode.kv_dtype, decode.cache_size) == ("fp8", None)
    assert run(written, "--json", **options)["deployments"] == found["deployments"][:1]

    for bad, cause in (
        ({"gpus": 4}, "give a --gpu"),
        ({"gpu": "h100", "gpus": 4, "output": source}, "is the input"),
        ({"gpu": "h100", "gpus": 4, "prompt_tokens": 131_000}, "exceeds the limit"),
        ({"gpu": "h100", "trace": trace, "output_tokens": 5}, "not both"),
        ({"gpu": "h100", "hit_rate": 30}, "--hit-rate"),
    ):
        with pytest.raises(ConfigError, match=cause):
            run(source, **bad)


@pytest.mark.parametrize(("num_prefill", "num_decode"), [(0, 2), (2, 1)])
def test_replay_meets_the_objectives_near_the_planned_rate(llama, num_prefill, num_decode):
    settings = parse_settings(
        {
            "model": llama,
            "prefill": {"replicas": num_prefill},
            "decode": {"replicas": num_decode},
            "router": {"disaggregate": "always"},
        }
    )
    estimator = WorkerEstimator(survey_model(llama), H100)
    traffic = replace(Traffic.of([4000], [100]), first_token=0.5, per_token=0.015)
    search = DeploymentSearch(estimator, settings, traffic, H100.network_bytes_per_second)
    ((_, planned_rate),) = search.rate_as_configured()
    scenario = replace(Scenario.of(settings, estimator), first_token_ms=500, per_token_ms=15)

    def good_share(rate):
        rng = random.Random(0)
        arrivals = sorted(rng.uniform(0, 400 / rate) for _ in range(400))
        rows = [{"timestamp": t, "input_length": 4000, "output_length": 100} for t in arrivals]
        trace = make_trace([("", list(row.items())) for row in rows], time_unit="s")
        return ReplaySimulator(trace, scenario).run().good_requests / len(rows)

    assert good_share(planned_rate) >= 0.9 > good_share(1.5 * planned_rate)
