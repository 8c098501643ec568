"""`kvspan bench serve`, against the real router over scripted workers."""

import json

import pytest
from typer.testing import CliRunner

from kvspan.bench.load import generator
from kvspan.bench.load.report import Objectives, summarise
from kvspan.cli.bench import bench
from kvspan.core.errors import ConfigError
from support.scripted import deploy, ids


@pytest.fixture(scope="module")
def served():
    with deploy() as deployment:
        deployment.decodes[0].script = lambda submit: ids(" one") * submit.sampling.max_tokens
        yield deployment


def run(served, *arguments):
    url = f"http://127.0.0.1:{served.http_port}/v1"
    return CliRunner().invoke(bench, ["serve", url, *map(str, arguments)], catch_exceptions=False)


@pytest.mark.parametrize("arrivals", [["--concurrency", 2], ["--rate", 200]])
def test_it_counts_what_the_server_did(served, arrivals, tmp_path):
    sizes = ["--requests", 6, "--prompt-tokens", 40, "--output-tokens", 5]
    summary = json.loads(run(served, *arrivals, *sizes, "--json").stdout)
    assert (summary["prompt_tokens"], summary["output_tokens"]) == (6 * 40, 6 * 5)
    assert (summary["good_requests"], summary["errors"]) == (6, {})
    shown = run(served, *arrivals, *sizes, "--first-token-ms", 1e-3, "--plot", tmp_path / "a.svg")
    assert "from the 0 that" in " ".join(shown.stdout.split())
    assert "First token" in (tmp_path / "a.svg").read_text()


def test_a_trace_keeps_its_lengths_and_its_shared_prefixes(served, tmp_path):
    rows = [(0, 40, 2, [1, 2, 3]), (10, 35, 3, [1, 2, 4]), (20, 16, 1, [5])]
    names = ("timestamp", "input_length", "output_length", "hash_ids")
    file = tmp_path / "trace.jsonl"
    submits = served.decodes[0].submits
    file.write_text("\n".join(json.dumps(dict(zip(names, row, strict=True))) for row in rows))
    submits.queue.clear()
    assert run(served, "--trace", file).exit_code == 0
    third, second, first = sorted((submit.prompt.tokens for submit in submits.queue), key=len)
    assert (len(first), len(second), len(third)) == (40, 35, 16)
    assert first[:32] == second[:32] and first[32:35] != second[32:] and first[:16] != third


def test_failures_are_named_and_are_not_goodput(served):
    result = run(served, "--model", "another", "--requests", 2)
    assert result.exit_code == 1 and "2 failed: HTTP 404" in result.stdout
    with pytest.raises(ConfigError, match="--rate: expected a number above 0"):
        run(served, "--rate", 0)


def test_percentiles_and_goodput_follow_their_definitions():
    outcomes = [
        generator.LoadResult(0.0, [0.1, 0.2, 0.3], output_tokens=3),
        generator.LoadResult(1.0, [1.5, 2.0], output_tokens=11),
        generator.LoadResult(0.0, [0.2], output_tokens=1),
        generator.LoadResult(0.0, [0.01], error="cut off"),
    ]
    summary = summarise(outcomes, Objectives(first_token=600, per_token=60))
    assert summary.first_token_ms == pytest.approx({"p50": 200, "p90": 500, "p99": 500, "max": 500})
    assert (summary.inter_token_ms["p50"], summary.per_token_ms["p50"]) == pytest.approx((100, 50))
    assert (summary.good_requests, summary.goodput, summary.output_tokens_per_second) == (2, 1, 7.5)


def test_poisson_arrivals_have_the_rate_that_was_asked_for():
    requests = generator.synthetic_requests(2001, prompt_tokens=1, output_tokens=1, rate=50, seed=0)
    assert requests[-1].due == pytest.approx(40, rel=0.1)
