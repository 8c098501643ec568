"""`kvspan demo`, which sends one request through a real deployment and shows each stage."""

from __future__ import annotations

import grpc
from rich.console import Console
from rich.table import Table

from ..cluster.deployment import deploy
from ..core.errors import DeploymentError
from ..core.settings import parse_settings
from ..proto.router_pb2 import GenerateReply, StatusReply
from ..router.client import Client
from .output import plain_table

_MAX_TOKENS = 96


def run_demo(model: str, prompt: str) -> None:
    router = {"http_port": 0, "grpc_port": 0, "disaggregate": "always"}
    settings = parse_settings({"model": model, "router": router})
    console = Console(highlight=False, markup=False)
    with deploy(settings) as deployment, Client(deployment.grpc_address) as client:
        console.print(f"\n> {prompt}\n", style="bold")
        messages = [{"role": "user", "content": prompt}]
        reply = GenerateReply()
        try:
            for reply in client.generate(messages=messages, temperature=0, max_tokens=_MAX_TOKENS):
                print(reply.text, end="", flush=True)
        except grpc.RpcError as error:
            raise DeploymentError(f"the request failed: {error.details()}") from None
        print("\n")
        if not reply.trace.transport:
            raise DeploymentError("no cache crossed between the workers; see the warnings above")
        console.print(_stages_table(reply, client.status()))


def _stages_table(last_reply: GenerateReply, status: StatusReply) -> Table:
    trace = last_reply.trace
    usage = last_reply.usage
    workers = {
        worker.name: f"{worker.name} (pid {worker.pids[0]}, {worker.kernels} on {worker.device})"
        for worker in status.workers
    }
    groups = ", ".join(f"{name} {size:,} bytes" for name, size in sorted(trace.group_bytes.items()))
    stages = [
        ("queue", trace.queue_seconds, "waiting for pages and for a turn"),
        (
            "prefill",
            trace.prefill_seconds,
            f"{usage.prompt_tokens - 1} tokens on {workers[trace.prefill_worker]}",
        ),
        ("transfer", trace.transfer_seconds, f"over {trace.transport}, by group: {groups}"),
        (
            "decode",
            trace.decode_seconds,
            f"{usage.completion_tokens} tokens on {workers[trace.decode_worker]}",
        ),
    ]
    table = plain_table("stage", "time", "what happened")
    table.columns[1].justify = "right"
    for stage, seconds, description in stages:
        table.add_row(stage, f"{seconds * 1000:,.1f} ms", description)
    return table
