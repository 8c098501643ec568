"""`kvspan doctor`, which checks whether a cluster is ready for a deployment."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from ..core.settings import load_settings
from .serve import Assignments

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


def doctor(
    file: Annotated[Path | None, typer.Argument(help="The deployment's YAML file.")] = None,
    address: Annotated[
        str | None, typer.Option(help="Check a running Ray cluster: the head's HOST:PORT, or auto.")
    ] = None,
    assignments: Assignments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check each node's devices, NICs, limits, versions and ports, and time transfers.

    Exits with 1 if a check fails.
    """
    overrides: dict[str, Any] = {}
    if not file:
        overrides["model"] = "none"  # the key is required, but the doctor opens no model
    if address:
        overrides["cluster"] = {"address": address}
    settings = load_settings(file, overrides, assignments or ())
    from ..cluster.doctor.doctor import check_cluster

    console = Console(file=sys.stdout, highlight=False, soft_wrap=True, quiet=as_json)
    rows: list[dict[str, str]] = []
    with contextlib.redirect_stdout(sys.stderr):  # Ray forwards UCX's output from the nodes
        for where, finding in check_cluster(settings):
            if not rows or where != rows[-1]["where"]:
                console.print(Text(where, "bold"))
            level = f"  {finding.level:<4}", _COLOURS[finding.level]
            console.print(Text.assemble(level, f"  {finding.topic:<8}  {finding.text}"))
            rows.append({"where": where, **dataclasses.asdict(finding)})
    counts = Counter(row["level"] for row in rows)
    summary = f"failures: {counts['fail']}, warnings: {counts['warn']}"
    print(json.dumps(rows, indent=2) if as_json else summary)
    raise typer.Exit(1 if counts["fail"] else 0)
