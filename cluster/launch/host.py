"""What a launcher runs on each host: a Ray node and, on the first, `kvspan serve`.

The launcher writes lines of JSON to standard input, which keeps secrets off command lines: first
variables for the environment, later a `Service` for the head. When the input ends, for whatever
reason, everything that was started here is stopped.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import queue
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from ...core.errors import ConfigError, DeploymentError
from ...core.process import count_usable_cores
from ..runtime.connection import OBJECT_STORE_BYTES, end_processes
from ..runtime.offline import stand_in_home

READY = "This node has joined the Ray cluster at"
_POLL_SECONDS = 0.2
_START_SECONDS = 180
_STOP_SECONDS = 15


class ServeRequest(msgspec.Struct):
    settings: bytes  # the YAML file
    assignments: list[str]


@dataclass(frozen=True)
class HostConfig:
    name: str
    number: int  # in the list; 0 is the head
    head: str  # the head's ADDRESS:PORT; for the head itself, just the port
    interface: str | None = None
    dashboard_port: int | None = None


def resolve_host_address(name: str, interface: str | None) -> str:
    own = {
        device: [entry.address for entry in entries if entry.family == socket.AF_INET]
        for device, entries in psutil.net_if_addrs().items()
    }
    choices = ", ".join(f"{device} ({found[0]})" for device, found in own.items() if found)
    if interface:
        if not own.get(interface):
            raise ConfigError(f"--interface: {name} has no {interface} with an address: {choices}")
        return own[interface][0]
    try:
        address = socket.gethostbyname(name)
    except OSError as error:
        problem = f"cannot be looked up on that host ({error.strerror})"
    else:
        if name == "localhost" or name == address or not ipaddress.ip_address(address).is_loopback:
            if any(address in found for found in own.values()):
                return address
            problem = f"is {address}, which is not an address of that host"
        else:
            problem = f"is {address} on that host, which no other can reach"
    raise ConfigError(f"{name} {problem}; give its address, or --interface, of {choices}")


def run_host(host: HostConfig) -> int:
    """Returns the exit status."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()  # an empty one is the end
    threading.Thread(target=_read, args=[lines], daemon=True).start()
    if not (first := lines.get()):
        return 0
    os.environ.update(msgspec.json.decode(first, type=dict[str, str]))
    address = resolve_host_address(host.name, host.interface)
    with _ray_node(host, address) as (node, folder), contextlib.ExitStack() as stack:
        serve, joined, deadline = None, None, time.monotonic() + _START_SECONDS
        while not serve or serve.poll() is None:
            if node.poll() is not None or (not joined and time.monotonic() > deadline):
                said = "".join((folder / "start.txt").read_text().splitlines(True)[-3:])
                raise DeploymentError(f"Ray has failed; its logs are in {folder}\n{said}")
            if not joined and (joined := _joined(folder)):
                print(READY, joined, flush=True)
            with contextlib.suppress(queue.Empty):
                if not (line := lines.get(timeout=_POLL_SECONDS)):
                    return 0
                service = msgspec.json.decode(line, type=ServeRequest)
                serve = stack.enter_context(_serving(service, str(joined)))
        return serve.returncode


def _read(lines: queue.SimpleQueue[bytes]) -> None:
    # Unbuffered, or this thread would hold a lock that the interpreter wants at exit.
    with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


def _joined(folder: Path) -> str | None:
    """The last thing that `ray start` does is to note the cluster's address."""
    with contextlib.suppress(FileNotFoundError):
        return (folder / "ray_current_cluster").read_text().strip()


def _options(host: HostConfig, folder: Path) -> list[str]:
    """No fixed port but the head's, and a folder of its own: other clusters may share the host."""
    label = host.name[:63].strip("-._")
    options = [
        f"--temp-dir={folder}",
        f"--node-name={host.name}",
        f"--labels=kvspan/node={host.number},kvspan/host={label}",
        f"--num-cpus={count_usable_cores()}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]
    if host.number:
        return [*options, f"--address={host.head}"]
    options += ["--head", f"--port={host.head}", "--no-monitor"]
    if host.dashboard_port is None:
        return [*options, "--include-dashboard=false"]
    return [*options, "--include-dashboard=true", f"--dashboard-port={host.dashboard_port}"]


@contextlib.contextmanager
def _ray_node(host: HostConfig, address: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    # Ray's sockets are deep inside, and a socket's path may have 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="kvspan-", dir="/tmp"))
    command = [sys.executable, "-m", f"{__package__}.ray_start", address, *_options(host, folder)]
    environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    with stand_in_home() as home, (folder / "start.txt").open("w") as output:
        node = subprocess.Popen(
            command,
            env=environment | home,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield node, folder
        finally:
            failed = node.poll() is not None or isinstance(sys.exception(), DeploymentError)
            _stop(node)
            if not failed:
                shutil.rmtree(folder, ignore_errors=True)


def _stop(node: subprocess.Popen[bytes]) -> None:
    """Ray is asked first. What it leaves is known by descent, never by name."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if node.poll() is None:
            family = [own := psutil.Process(node.pid), *own.children(recursive=True)]
            node.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                node.wait(_STOP_SECONDS)
            end_processes(family)


@contextlib.contextmanager
def _serving(service: ServeRequest, address: str) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.NamedTemporaryFile(prefix="kvspan-", suffix=".yaml") as file:
        file.write(service.settings)
        file.flush()
        command = [sys.executable, "-m", "kvspan", "serve", file.name, f"--address={address}"]
        command += [f"--set={assignment}" for assignment in service.assignments]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as serve:
            try:
                yield serve
            finally:
                serve.terminate()
