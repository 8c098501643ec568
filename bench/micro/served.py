"""Runs `kvspan serve` for the duration of a benchmark."""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.errors import DeploymentError
from ...router.client import Client


@contextlib.contextmanager
def served(model: str, **router: Any) -> Iterator[tuple[Client, int]]:
    """Start a server with these router settings. Yield a client, and the server's process id."""
    with _run_server(model, router) as (addresses, pid), Client(addresses["grpc"]) as client:
        yield client, pid


@contextlib.contextmanager
def served_over_http(model: str) -> Iterator[str]:
    """Start a server with the default settings, and yield the URL of its OpenAI API."""
    with _run_server(model, router={}) as (addresses, _):
        yield addresses["http"]


@contextlib.contextmanager
def _run_server(model: str, router: dict[str, Any]) -> Iterator[tuple[dict[str, str], int]]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "cluster.yaml")
        ports = {"http_port": 0, "grpc_port": 0}
        file.write_text(json.dumps({"model": model, "router": ports | router}))
        command = [sys.executable, "-m", "kvspan", "serve", file]
        with subprocess.Popen(command, cwd=scratch, stderr=subprocess.PIPE, text=True) as server:
            try:
                yield _wait_until_serving(server), server.pid
            finally:
                server.terminate()
                server.wait()


def _wait_until_serving(server: subprocess.Popen[str]) -> dict[str, str]:
    """Return the addresses that the server logs, and keep its log drained from then on."""
    assert server.stderr
    lines = []
    for line in server.stderr:
        match = re.search(r"OpenAI API at (?P<http>[^\s,]+), gRPC at (?P<grpc>[^\s,]+)", line)
        if match:
            threading.Thread(target=server.stderr.read, daemon=True).start()
            return match.groupdict()
        lines.append(line)
    raise DeploymentError(f"the server did not start:\n{''.join(lines)}")
