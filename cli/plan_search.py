"""The part of `kvspan plan` that rates deployments: its traffic, its table and its files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from rich.table import Table

from ..bench.replay.summary import count_lru_hits
from ..bench.replay.trace import read_trace
from ..core.documents import overlay, read_document
from ..core.errors import ConfigError
from ..engine.planning.search import PlannedDeployment, build_document
from ..engine.planning.traffic import Traffic
from .output import plain_table


def describe_traffic(
    trace: Path | None, prompt_tokens: int, output_tokens: int, max_length: int
) -> tuple[Traffic, list[str]]:
    """Return a trace's traffic, or else that of requests of these lengths, and notes on it."""
    if trace:
        return _read_traffic(trace, max_length)
    traffic = Traffic.of([prompt_tokens], [output_tokens])
    if traffic.longest > max_length:
        raise ConfigError(
            f"a request of {traffic.longest:,} tokens, answer included, exceeds the limit of "
            f"{max_length:,}; lower --prompt-tokens or --output-tokens"
        )
    return traffic, []


def _read_traffic(trace: Path, max_length: int) -> tuple[Traffic, list[str]]:
    """Summarise the requests of a trace that the model allows. Also returns notes on them."""
    # Only the lengths are used, so the unit of the timestamps does not matter.
    workload = read_trace(trace, time_unit="ms")
    requests = [request for request in workload.requests if len(request.chain) < max_length]
    if not requests:
        raise ConfigError(f"{trace}: no prompt is within the limit of {max_length:,} tokens")
    prompts = [len(request.chain) for request in requests]
    outputs = [min(r.output_tokens, max_length - len(r.chain)) for r in requests]
    notes = list(workload.notes)
    if len(requests) < len(workload.requests):
        num_left_out = len(workload.requests) - len(requests)
        notes.append(f"{num_left_out:,} prompts exceed {max_length:,} tokens, and are left out.")
    if workload.has_prefixes:
        hits = count_lru_hits(replace(workload, requests=requests), max_blocks=sum(prompts))
        notes.append(
            f"Up to {hits / sum(prompts):.0%} of the trace's prompt tokens could be cached. The "
            "plan counts only --hit-rate, which `kvspan replay` finds for a given deployment."
        )
    return Traffic.of(prompts, outputs), notes


def check_output_path(file: Path, source: Path | None) -> None:
    if not file.parent.is_dir():
        raise ConfigError(f"--output: there is no folder {file.parent}")
    if source and file.exists() and file.samefile(source):
        raise ConfigError(f"--output: {file} is the input, which would lose its comments")


def write_deployment(
    file: Path, source: Path | None, options: dict[str, Any], choice: PlannedDeployment
) -> None:
    """Write a choice over the input's YAML, whose variables stay as they are written."""
    base = overlay(read_document(source) if source else {}, options)
    config = Path(base["model"]).expanduser()
    if config.is_file() and config.name == "config.json":  # `kvspan serve` takes the folder.
        base["model"] = str(config.absolute().parent)
    heading = (
        f"# Planned for {choice.gpus} GPUs. The cost model gives it "
        f"{choice.requests_per_second:,.1f} requests a second.\n"
    )
    text = yaml.safe_dump(build_document(base, choice), sort_keys=False, allow_unicode=True)
    try:
        file.write_text(heading + text, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"--output: {file}: {error.strerror}") from None


def deployments_table(deployments: list[PlannedDeployment]) -> Table:
    table = plain_table("prefill", "decode")
    for title in ("GPUs", "requests/s", "first token", "per token", "longest gap"):
        table.add_column(title, justify="right")
    for each in deployments:
        table.add_row(
            each.prefill.describe(),
            each.decode.describe(),
            f"{each.gpus:,}",
            f"{each.requests_per_second:,.{1 if each.requests_per_second >= 1 else 3}f}",
            f"{each.first_token_ms:,.0f} ms",
            f"{each.per_token_ms:,.1f} ms",
            f"{each.longest_gap_ms:,.0f} ms",
        )
    return table
