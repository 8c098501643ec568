"""Starts a Ray cluster on a list of hosts, and serves on it for as long as this process lives.

Each host runs cluster/launch/host.py through a remote shell, which is ssh or, under Slurm, `srun`.
The launcher stops a host only by closing that shell's standard input.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
import secrets
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from ...core.aio import Backoff, all_of, first_of
from ...core.errors import ConfigError, DeploymentError
from .host import READY, ServeRequest

log = logging.getLogger(__name__)

SSH = "ssh -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=20 {host}"
# Without --propagate, a Slurm step would inherit the login node's limit on locked memory.
SRUN = "srun --nodes=1 --ntasks=1 --whole --cpu-bind=none --propagate=NONE --nodelist={host} sh -c"
_FORWARDED_PREFIXES = ("KVSPAN_", "NCCL_", "UCX_", "OTEL_", "HF_TOKEN", "HF_HUB_OFFLINE")
_MAX_LINE_BYTES = 1 << 24
_HOST_STOP_SECONDS = 40
# Slurm sends SIGTERM this long, plus `cluster.stop_seconds`, before a job's time limit.
_SLURM_MARGIN_SECONDS = 40


@dataclass(frozen=True)
class LaunchConfig:
    """The hosts to launch on, how to reach them, and what to serve."""

    hosts: Sequence[str]  # the first is the head
    serve_request: ServeRequest | None = None  # if None, the cluster waits for Ray jobs
    shell: str = SSH
    python: str = sys.executable
    interface: str | None = None
    port: int = 6379
    dashboard_port: int = 8265

    def __post_init__(self) -> None:
        if not self.hosts:
            raise ConfigError("--hosts: names no host")
        for host in self.hosts:
            if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", host, re.ASCII):
                raise ConfigError(f"--hosts: expected [USER@]NAME or an IPv4 address, got {host!r}")
            if self.hosts.count(host) > 1:
                raise ConfigError(f"--hosts: {host} is given twice")
        if "{host}" not in self.shell:
            raise ConfigError("--shell: has no {host}")
        try:
            shlex.split(self.shell)
        except ValueError as error:
            raise ConfigError(f"--shell: {error}") from None

    def host_command(self, number: int, head_address: str) -> list[str]:
        """Return the command that starts one host. The head itself ignores `head_address`."""
        host = self.hosts[number]
        is_head = number == 0
        name = host.rpartition("@")[2]
        agent = [self.python, "-m", "kvspan", "launch", "host", name]
        agent += [f"--number={number}", f"--head={self.port if is_head else head_address}"]
        if self.interface:
            agent.append(f"--interface={self.interface}")
        if is_head and not self.serve_request:
            agent.append(f"--dashboard-port={self.dashboard_port}")
        shell = [word.replace("{host}", host) for word in shlex.split(self.shell)]
        return [*shell, f"cd {shlex.quote(os.getcwd())} 2>/dev/null; exec {shlex.join(agent)}"]

    def describe(self) -> str:
        """Return the text that --dry-run prints."""
        head_address = f"HEAD_ADDRESS:{self.port}"
        commands = [self.host_command(number, head_address) for number in range(len(self.hosts))]
        lines = [shlex.join(command) for command in commands]
        action = "runs `kvspan serve`" if self.serve_request else "takes jobs"
        lines.append(f"# When all have joined, {self.hosts[0]} {action}.")
        return "\n".join(lines)


def slurm_script(
    arguments: Sequence[str], num_nodes: int, gpus_per_node: int | None, stop_seconds: float
) -> str:
    """Return a batch script that runs `kvspan launch hosts` with `arguments` on the job's nodes."""
    directives = [
        "--job-name=kvspan",
        f"--nodes={num_nodes}",
        "--ntasks-per-node=1",
        "--exclusive",
        "--mem=0",
    ]
    if gpus_per_node:
        directives.append(f"--gpus-per-node={gpus_per_node}")
    directives.append(f"--signal=B:TERM@{int(stop_seconds) + _SLURM_MARGIN_SECONDS}")
    command = shlex.join([sys.executable, "-m", "kvspan", "launch", "hosts", *arguments])
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {directive}" for directive in directives),
        'hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd, -)',
        f'exec {command} --hosts "$hosts" \\',
        f"    --shell {shlex.quote(SRUN)}",
    ]
    return "\n".join(lines) + "\n"


async def run_launch(config: LaunchConfig) -> None:
    """Run the cluster until this task is cancelled or the head exits."""
    if not config.serve_request and "RAY_AUTH_TOKEN" not in os.environ:
        raise ConfigError("give a YAML file to serve, or set RAY_AUTH_TOKEN to submit jobs with")
    environment = _host_environment()
    hosts = [_RemoteHost(config, number, environment) for number in range(len(config.hosts))]
    head, *others = hosts
    try:
        head_address = await head.start(head_address="")
        await all_of(host.start(head_address) for host in others)
        if config.serve_request:
            head.send(config.serve_request)
        else:
            log.info(
                "Ray takes jobs at http://127.0.0.1:%d on %s", config.dashboard_port, head.name
            )
        restart_loops = [host.keep_running(head_address) for host in others]
        status = await first_of([head.wait_for_exit(), *restart_loops])
        if status != 0:
            raise DeploymentError(f"{head.name} has ended with status {status}")
    finally:
        # Stop the head first, so that requests in flight can finish on the other hosts' workers.
        await head.stop(timeout=None)
        await all_of(host.stop(timeout=_HOST_STOP_SECONDS) for host in others)


def _host_environment() -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)
    }
    environment["RAY_AUTH_MODE"] = "token"
    environment["RAY_AUTH_TOKEN"] = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    return environment


class _RemoteHost:
    """The remote shell that runs one host's agent."""

    def __init__(self, config: LaunchConfig, number: int, environment: dict[str, str]) -> None:
        self.name = config.hosts[number]
        self._config = config
        self._number = number
        self._environment = environment
        self._process: asyncio.subprocess.Process | None = None
        self._output_task: asyncio.Task[int]  # ends with the shell's exit status

    async def start(self, head_address: str) -> str:
        """Start the host, wait until it has joined, and return the cluster's address."""
        command = self._config.host_command(self._number, head_address)
        try:
            self._process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                limit=_MAX_LINE_BYTES,
                start_new_session=True,  # otherwise Ctrl-C would end every host at once
            )
        except OSError as error:
            raise DeploymentError(f"cannot run {command[0]}: {error.strerror}") from None
        joined: asyncio.Future[str] = asyncio.Future()
        self._output_task = asyncio.create_task(self._relay_output(self._process, joined))
        self.send(self._environment)
        await asyncio.wait([joined, self._output_task], return_when=asyncio.FIRST_COMPLETED)
        if not joined.done():
            status = self._output_task.result()
            raise DeploymentError(f"{self.name} did not start (status {status})")
        return joined.result()

    def send(self, message: object) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def wait_for_exit(self) -> int:
        return await asyncio.shield(self._output_task)

    async def keep_running(self, head_address: str) -> NoReturn:
        """Restart the host whenever it exits, so that it rejoins after a reboot, for example."""
        backoff = Backoff()
        backoff.record_serving()
        while True:
            status = await self.wait_for_exit()
            delay = backoff.record_failure()
            log.error("%s has left (status %d). Trying again in %g s", self.name, status, delay)
            await asyncio.sleep(delay)
            with contextlib.suppress(DeploymentError):
                await self.start(head_address)
                backoff.record_serving()

    async def stop(self, timeout: float | None) -> None:
        """Close the host's input and wait for it to exit. After the timeout, kill the shell."""
        if not (self._process and self._process.stdin):
            return
        self._process.stdin.close()
        done, _ = await asyncio.wait([self._output_task], timeout=timeout)
        if not done:
            log.error("%s does not answer; it stops when it finds the head gone", self.name)
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def _relay_output(
        self, process: asyncio.subprocess.Process, joined: asyncio.Future[str]
    ) -> int:
        """Print the host's output, and set `joined` to the cluster's address when it appears."""
        assert process.stdout
        async for raw_line in process.stdout:
            line = raw_line.decode(errors="replace").rstrip()
            with contextlib.suppress(OSError):  # the launcher's terminal may have closed
                print(f"[{self.name}] {line}", flush=True)
            if line.startswith(READY) and not joined.done():
                joined.set_result(line.split()[-1])
        return await process.wait()
