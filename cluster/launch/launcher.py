"""Start a Ray cluster on a list of hosts, and serve on it, for as long as this process lives.

Each host runs cluster/launch/host.py through a remote shell. Closing that shell's input is the
only way in which anything is stopped. Under Slurm, the remote shell is `srun`.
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
# Without --propagate, a step would inherit the login node's limit on locked memory.
SRUN = "srun --nodes=1 --ntasks=1 --whole --cpu-bind=none --propagate=NONE --nodelist={host} sh -c"
_PASSED_ON = ("KVSPAN_", "NCCL_", "UCX_", "HF_TOKEN", "HF_HUB_OFFLINE")
_LONGEST_LINE = 1 << 24
_LEAVE_SECONDS = 40
_WARNING_SECONDS = 40  # beyond stop_seconds, between Slurm's SIGTERM and a job's time limit


@dataclass(frozen=True)
class LaunchConfig:
    hosts: Sequence[str]  # the first is the head
    service: ServeRequest | None = None  # without one, the cluster waits for jobs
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

    def command(self, number: int, head: str) -> list[str]:
        """What starts one host. `head` is the ADDRESS:PORT that the first one has reported."""
        host = self.hosts[number]
        remote = [self.python, "-m", "kvspan", "launch", "host", host.rpartition("@")[2]]
        remote += [f"--number={number}", f"--head={head if number else self.port}"]
        if self.interface:
            remote.append(f"--interface={self.interface}")
        if not number and not self.service:
            remote.append(f"--dashboard-port={self.dashboard_port}")
        shell = [word.replace("{host}", host) for word in shlex.split(self.shell)]
        return [*shell, f"cd {shlex.quote(os.getcwd())} 2>/dev/null; exec {shlex.join(remote)}"]

    def describe(self) -> str:
        head = f"HEAD_ADDRESS:{self.port}"
        lines = [shlex.join(self.command(number, head)) for number in range(len(self.hosts))]
        then = "runs `kvspan serve`" if self.service else "takes jobs"
        return "\n".join([*lines, f"# When all have joined, {self.hosts[0]} {then}."])


def slurm_script(
    arguments: Sequence[str], nodes: int, gpus: int | None, stop_seconds: float
) -> str:
    """A batch script that runs `kvspan launch hosts` with `arguments` on the job's nodes."""
    directives = [
        *("--job-name=kvspan", f"--nodes={nodes}", "--ntasks-per-node=1", "--exclusive", "--mem=0"),
        *([f"--gpus-per-node={gpus}"] if gpus else []),
        f"--signal=B:TERM@{int(stop_seconds) + _WARNING_SECONDS}",
    ]
    command = shlex.join([sys.executable, "-m", "kvspan", "launch", "hosts", *arguments])
    lines = [
        "#!/bin/sh",
        *(f"#SBATCH {directive}" for directive in directives),
        'hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd, -)',
        f'exec {command} --hosts "$hosts" \\',
        f"    --shell {shlex.quote(SRUN)}",
    ]
    return "\n".join(lines) + "\n"


async def run(launch: LaunchConfig) -> None:
    """Until cancelled, or until the head ends. It is stopped first, while its workers still run."""
    if not launch.service and "RAY_AUTH_TOKEN" not in os.environ:
        raise ConfigError("give a YAML file to serve, or set RAY_AUTH_TOKEN to submit jobs with")
    environment = {key: value for key, value in os.environ.items() if key.startswith(_PASSED_ON)}
    token = os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32)
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    head, *others = (_Remote(launch, n, environment) for n in range(len(launch.hosts)))
    try:
        address = await head.start("")
        await all_of(other.start(address) for other in others)
        if launch.service:
            head.send(launch.service)
        else:
            log.info(
                "Ray takes jobs at http://127.0.0.1:%d on %s", launch.dashboard_port, head.name
            )
        if status := await first_of([head.ended(), *(other.keep(address) for other in others)]):
            raise DeploymentError(f"{head.name} has ended with status {status}")
    finally:
        await head.stop(None)
        await all_of(other.stop(_LEAVE_SECONDS) for other in others)


class _Remote:
    def __init__(self, launch: LaunchConfig, number: int, environment: dict[str, str]) -> None:
        self.name = launch.hosts[number]
        self._launch, self._number, self._environment = launch, number, environment
        self._process: asyncio.subprocess.Process | None = None
        self._relay: asyncio.Task[int]

    async def start(self, head: str) -> str:
        """Returns the cluster's address, once this host is part of it."""
        command = self._launch.command(self._number, head)
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                limit=_LONGEST_LINE,
                start_new_session=True,  # or Ctrl-C would end every host at once
            )
        except OSError as error:
            raise DeploymentError(f"cannot run {command[0]}: {error.strerror}") from None
        joined: asyncio.Future[str] = asyncio.Future()
        self._relay = asyncio.create_task(self._show(process, joined))
        self.send(self._environment)
        await asyncio.wait([joined, self._relay], return_when=asyncio.FIRST_COMPLETED)
        if not joined.done():
            raise DeploymentError(f"{self.name} did not start (status {self._relay.result()})")
        return joined.result()

    def send(self, message: object) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def ended(self) -> int:
        return await asyncio.shield(self._relay)

    async def keep(self, head: str) -> NoReturn:
        """A host that comes back, after a reboot say, joins again."""
        backoff = Backoff()
        backoff.record_serving()
        while True:
            status, seconds = await self.ended(), backoff.record_failure()
            log.error("%s has left (status %d). Trying again in %g s", self.name, status, seconds)
            await asyncio.sleep(seconds)
            with contextlib.suppress(DeploymentError):
                await self.start(head)
                backoff.record_serving()

    async def stop(self, seconds: float | None) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()
            if not (await asyncio.wait([self._relay], timeout=seconds))[0]:
                log.error("%s does not answer; it stops when it finds the head gone", self.name)
                with contextlib.suppress(ProcessLookupError):
                    self._process.kill()

    async def _show(self, process: asyncio.subprocess.Process, joined: asyncio.Future[str]) -> int:
        assert process.stdout
        async for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            with contextlib.suppress(OSError):  # our own terminal may have gone
                print(f"[{self.name}] {line}", flush=True)
            if line.startswith(READY) and not joined.done():
                joined.set_result(line.split()[-1])
        return await process.wait()
