"""`kvspan replay`: reading traces in the forms that users have, and what the simulation finds."""

import codecs
import gzip
import json

import pytest
import typer
from typer.testing import CliRunner

from kvspan.bench.replay.scenario import Scenario
from kvspan.bench.replay.simulator import ReplaySimulator
from kvspan.bench.replay.trace import make_trace, read_trace
from kvspan.cache.spec import KVCacheSpec, TensorSpec
from kvspan.cli.replay import replay
from kvspan.core.errors import ConfigError
from support import traffic

ROWS = [
    {"timestamp": 0, "input_length": 1100, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 1500, "input_length": 1536, "output_length": 8, "hash_ids": [0, 1, 3]},
    {"timestamp": 4000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]},
]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
TABLE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-06 18:15:46.5000000,1100,7
2023-11-06 18:15:48.0000000,1536,8
2023-11-06 18:15:50.5000000,1100,9
"""
BURSTGPT = """Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens
5,,2,ChatGPT,1100,7,1107
6,,1,GPT-4,0,0,0
6.5,a1,3,ChatGPT,1536,8,1544
9,a1,2,GPT-4,1100,9,1109
"""
HYBRID = (
    (KVCacheSpec("full", (TensorSpec("kv", 1, ("d",), (64,), "float32"),)),),
    (KVCacheSpec("state", (TensorSpec("s", 1, ("d",), (1 << 15,), "float32"),), "recurrent"),),
)


@pytest.fixture
def write(tmp_path):
    def write(content):
        file = tmp_path / "trâce"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return write


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr("kvspan.cli.replay.block_torch_import", lambda: None)
    app = typer.Typer()
    app.command()(replay)

    def run(*arguments):
        result = CliRunner().invoke(
            app, list(map(str, arguments)), env={"COLUMNS": "200"}, catch_exceptions=False
        )
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def simulate(rows, **scenario):
    trace = make_trace([("", list(row.items())) for row in rows])
    simulation = ReplaySimulator(trace, Scenario(**scenario))
    summary = simulation.run()
    assert len(simulation.outcomes) + summary.refused == len(rows)
    assert not any(any(worker.cache.pool.num_in_use) for worker in simulation.workers.values())
    return summary


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        codecs.BOM_UTF8 + LINES.replace("\n", "\r\n\r\n").encode(),
        f"```json\n// a note\n{LINES}# another\n```".encode("utf-16"),
        gzip.compress(LINES.encode()),
        json.dumps(ROWS[::-1], indent=2),
        LINES.replace("1100", '"1,100"').replace("1536", "1536.0").replace("[0,", '["0",'),
        LINES.replace("input_length", "Input Length").replace("{", '{"note": null, '),
        TABLE,
        "Exported from a spreadsheet\n\n" + TABLE.replace(",", "; ").replace(".", ",") + ";;\n",
        TABLE.replace(",", "\t").replace("2023-11-06", "06/11/2023").replace("\n", "\r"),
        TABLE.replace("2023-11-06 18", "Nov 6 2023 6").replace("000000,", " PM,"),
        TABLE.replace("18:15:48.0000000", "19:15:48+01:00").replace("1536", "1 536"),
        BURSTGPT,
    ],
    ids=range(13),
)
def test_traces_read_the_same_however_they_were_saved(write, content):
    trace = read_trace(write(content))
    read = [(r.arrival, len(r.chain), r.output_tokens) for r in trace.requests]
    assert read == [(0, 1100, 7), (1.5, 1536, 8), (4, 1100, 9)]
    first, second, third = (request.chain for request in trace.requests)
    shared = first.key(1024) == second.key(1024), first.key(1099) == third.key(1099)
    assert shared == (trace.has_prefixes,) * 2 and first.key(1099) != second.key(1099)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no header was found"),
        ("[]", "it has no requests"),
        (b"PK\x03\x04\0", "it is not text"),
        (gzip.compress(LINES.encode())[:30], "ended before"),
        (LINES[:-20], "line 3: it is not valid JSON"),
        (LINES + "7", "line 4: expected an object"),
        (LINES.replace('8, "', '8, "timestamp": 9, "'), "line 2: timestamp is given twice"),
        (LINES.replace("output_length", "out"), "line 1: output_length is missing"),
        (LINES.replace("1536", "-4"), "line 2: input_length: expected a whole number"),
        (LINES.replace("1536", "true"), "line 2: input_length: expected a whole number"),
        (LINES.replace("1536", "0"), "line 2: a prompt needs at least one token"),
        (LINES.replace("1536", "9000"), "line 2: 3 hash_ids do not make 9000 tokens"),
        (LINES.replace("1500", "NaN"), "line 2: timestamp: expected a number"),
        (LINES.replace("[0, 1, 3]", "{}"), "line 2: hash_ids: expected a list"),
        (LINES.replace(', "hash_ids": [0, 1, 3]', ""), "line 2: hash_ids: give them for every"),
        (TABLE.replace("1536", "1,536"), "line 3: it has 4 values for 3 columns"),
        (TABLE.replace("1536", "2.000"), "line 3: ContextTokens: it is not clear"),
        (TABLE.replace("1536", ""), "line 3: ContextTokens: expected a whole number"),
        (TABLE.replace("2023-11-06 18:", ""), "line 2: timestamp: expected a time such as"),
        (
            TABLE.replace("2023-11-06", "01/02/23", 1).replace("2023-11-06", "02/02/23"),
            "month first",
        ),
    ],
    ids=range(20),
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(write, content, cause):
    with pytest.raises(ConfigError, match=f"trâce: .*{cause}"):
        read_trace(write(content))


@pytest.mark.parametrize(
    ("start", "gap", "likely"),
    [
        (0, 12.25, "s"),
        (1_700_000_000, 3000, "s"),
        (0, 300_000, "us"),
        (1_700_000_000 * 10**9, 10**9, "ns"),
        (0, 300, None),
        (0, 0, None),
        (1_700_000_000_000, 1, None),
    ],
)
def test_a_time_unit_that_looks_wrong_is_pointed_out(write, run, start, gap, likely):
    file = write(json.dumps([ROWS[0] | {"timestamp": start + i * gap} for i in range(50)]))
    notes = run(file, "--json")["notes"]
    if likely is None:
        assert notes == []
        return
    assert f"give --time-unit {likely}." in notes[0]
    told = run(file, "--json", "--time-unit", likely)
    ticks = {"s": 1, "us": 1e6, "ns": 1e9}[likely]
    assert told["notes"] == []
    assert 0 < told["seconds"] - 49 * gap / ticks < 0.12  # the last prompt takes at most 0.11 s


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1,180.5", 1180.5),
        ("1.180,5", 1180.5),
        ("1\xa0180", 1180),
        ("1,000,005", 1e6 + 5),
        ("9.125", 9.125),
    ],
)
def test_a_timestamp_may_have_marks_for_thousands(write, text, seconds):
    trace = read_trace(write(BURSTGPT.replace("\n9,", f'\n"{text}",')))
    assert trace.requests[-1].arrival == seconds - 5


@pytest.mark.parametrize("cell", ["#N/A", "#DIV/0!", "#NAME?", "#####"])
def test_a_spreadsheets_error_is_not_taken_for_a_comment(write, cell):
    with pytest.raises(ConfigError, match="line 5: Timestamp: expected a number"):
        read_trace(write(BURSTGPT.replace("\n9,", f"\n{cell},")))


def test_failed_requests_of_burstgpt_are_counted(write, run):
    result = run(write(BURSTGPT), "--json")
    assert result["requests"] == 3 and "left out: 1." in result["notes"][0]


def test_block_size_is_inferred_from_the_trace_and_ids_are_chained(write):
    rows = [ROWS[0] | {"input_length": 40, "hash_ids": ids} for ids in ([0, 1, 2], [5, 1, 2])]
    trace = read_trace(write(json.dumps(rows)))
    assert trace.unit == 16
    assert trace.requests[0].chain.key(32) != trace.requests[1].chain.key(32)
    assert read_trace(write(json.dumps(rows)), 15).unit == 15


def test_the_command_counts_exactly_and_says_that_it_simulates(write, run, tmp_path):
    result = run(write(LINES), "--workers", 1000, "--json", "--plot", tmp_path / "plot.svg")
    assert result["simulated"] and result["hit_rate"] == (1024 + 1099) / 3736
    assert result["infinite_hit_rate"] == result["pooled_lru_hit_rate"] == (1024 + 1100) / 3736
    assert result["imbalance"] == 1000 and result["transfer_bytes"] == 0
    assert result["first_token_seconds"]["p50"] == pytest.approx(512 / 10_000)
    assert "Simulated" in (tmp_path / "plot.svg").read_text()
    shown = run(write(TABLE), "--workers", 2, "--cache-tokens", 1536)
    assert "simulated" in shown and "load alone" in shown
    for arguments, cause in (
        (["--cache-tokens", 100], "no prompt fits"),
        (["--prefill-workers", 2], "need a --model"),
        (["--prompt-speed", "nan"], "--prompt-speed"),
        (["--plot", "a.txt"], "--plot"),
        (["--model", "m", "--cache-size", "big"], "--cache-size: expected a size"),
    ):
        with pytest.raises(ConfigError, match=cause):
            run(write(LINES), *arguments)


def test_a_model_of_windows_alone_is_sized_in_bytes(write, run, tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "mistral", "sliding_window": 600}))
    with pytest.raises(ConfigError, match="give --cache-size"):
        run(write(LINES), "--model", config)
    result = run(write(LINES), "--model", config, "--cache-size", "8 GB", "--json")
    assert result["cached_tokens"] == 1024 + 1099 and result["pooled_lru_hit_rate"] is None


def test_a_split_moves_only_what_decode_lacks():
    summary = simulate(ROWS, caches=HYBRID[:1], workers=1, prefill_workers=1, disaggregate="always")
    assert summary.computed_tokens == {"prefill-0": 1099 + 511, "decode-0": 3}
    assert summary.transfer_bytes == (1099 + 511) * 256


@pytest.mark.parametrize("caches", [HYBRID[:1], HYBRID])
def test_a_prompt_that_only_just_fits_is_served_again(caches):
    max_length = simulate(ROWS, caches=caches, cache_tokens=2048).cache_tokens
    row = ROWS[0] | {"input_length": max_length, "hash_ids": list(range(max_length // 512))}
    assert not simulate([row] * 3, caches=caches, workers=1, cache_tokens=2048).refused


def test_prompts_wait_for_room_or_are_refused_and_the_host_tier_helps():
    rows = traffic.generate(traffic.two_turns, 60)
    tight = {"caches": HYBRID, "workers": 2, "cache_tokens": 20_000, "answer_speed": 20}
    device_only = simulate(rows, **tight)
    tiered = simulate(rows, **tight, host_cache_size=1 << 30)
    assert device_only.refused and "do not fit" in device_only.notes[0]
    assert device_only.hit_rate < 0.1 and tiered.hit_rate > 0.2


@pytest.mark.parametrize("prefill_workers", [0, 1])
def test_a_store_helps_if_it_is_large_and_fast_enough(prefill_workers):
    rows = traffic.generate(traffic.two_turns, 60)
    tight = {"caches": HYBRID, "workers": 2, "cache_tokens": 20_000, "answer_speed": 20}
    tight["prefill_workers"] = prefill_workers
    assert simulate(rows, **tight, store_size=1 << 30).hit_rate > 0.2
    assert simulate(rows, **tight, store_size=1 << 20).hit_rate < 0.1
    assert simulate(rows, **tight, store_size=1 << 30, store_speed=1e3).hit_rate < 0.1


@pytest.mark.parametrize("character", traffic.PATTERNS)
def test_any_traffic_gets_what_one_pooled_lru_would(character):
    rows = traffic.generate(character, 300, per_second=0.5)
    summary = simulate(rows, workers=4, cache_tokens=400_000)
    assert summary.hit_rate >= 0.97 * summary.pooled_lru_hit_rate
    assert summary.imbalance < 1.5


def test_two_routers_hit_as_much_as_one():
    rows = traffic.generate(traffic.bursts, 60, per_second=0.5)
    one, two = (simulate(rows, workers=4, cache_tokens=400_000, routers=n) for n in (1, 2))
    assert one.hit_rate > 0.3
    assert two.hit_rate == pytest.approx(one.hit_rate, rel=0.03)


def test_learning_beats_one_pooled_lru():
    rows = traffic.generate(traffic.two_turns, 700, per_second=0.5)
    summary = simulate(rows, workers=2, cache_tokens=250_000)
    assert summary.hit_rate > 1.05 * summary.pooled_lru_hit_rate


def test_a_hybrid_gains_from_routing_by_what_is_resumable():
    rows = traffic.generate(traffic.agents, 120)
    prefix_aware, attention_only = (
        simulate(rows, caches=HYBRID, workers=4, checkpoint_interval=0, policy=policy)
        for policy in ("prefix", "attention_only")
    )
    assert prefix_aware.hit_rate > attention_only.hit_rate
