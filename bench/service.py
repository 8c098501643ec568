"""`kvspan serve` with its defaults: how soon it is ready, and what it takes while idle."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from ..core.errors import DeploymentError
from ..models.source import open_model
from ..router.client import Client
from .suite import Figure

_IDLE_SECONDS = 20


def measure(model: str) -> list[Figure]:
    open_model(model)  # so that no download is timed
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "cluster.yaml")
        file.write_text(json.dumps({"model": model, "router": {"http_port": 0, "grpc_port": 0}}))
        began = time.monotonic()
        command = [sys.executable, "-m", "kvspan", "serve", file]
        with subprocess.Popen(command, cwd=scratch, stderr=subprocess.PIPE, text=True) as server:
            try:
                address = _wait_until_serving(server)
                ready = time.monotonic() - began
                with Client(address) as client:
                    for stream in [
                        client.generate("one two " * 128, max_tokens=16) for _ in range(4)
                    ]:
                        list(stream)
                parent = psutil.Process(server.pid)
                processes = [parent, *parent.children(recursive=True)]
                before = _cpu_seconds(processes)
                time.sleep(_IDLE_SECONDS)
                idle = (_cpu_seconds(processes) - before) / _IDLE_SECONDS
                resident = sum(process.memory_info().rss for process in processes)
            finally:
                server.terminate()
                server.communicate()
    return [
        Figure("until ready", ready, "budget", 30, "s", at_most=1),
        Figure("idle, of one core", 100 * idle, "budget", 15, "%", at_most=1),
        Figure("resident, used cache included", resident / 2**30, "budget", 3, "GiB", at_most=1),
    ]


def _wait_until_serving(server: subprocess.Popen[str]) -> str:
    assert server.stderr
    lines = []
    for line in server.stderr:
        if match := re.search(r"gRPC at (\S+)", line):
            return match[1]
        lines.append(line)
    raise DeploymentError(f"the server did not start:\n{''.join(lines)}")


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
