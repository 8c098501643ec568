"""The agent that a launcher runs on each host. It runs a Ray node and, on the head, `kvspan serve`.

The launcher writes lines of JSON to the agent's standard input, which keeps secrets off command
lines. The first line holds environment variables. The head later gets a `ServeRequest`. When the
input closes, for whatever reason, the agent stops everything that it started.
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
from ..runtime.connection import OBJECT_STORE_BYTES, kill_processes
from ..runtime.offline import stand_in_home

READY = "This node has joined the Ray cluster at"  # the launcher waits for this line
HOST_LABEL = "kvspan/host"
_END_OF_INPUT = b""
_RAY_OUTPUT_FILE = "start.txt"
_POLL_SECONDS = 0.2
_START_SECONDS = 180
_STOP_SECONDS = 15


class ServeRequest(msgspec.Struct):
    """The launcher's message that tells the head to run `kvspan serve`."""

    settings: bytes  # the contents of the YAML file
    assignments: list[str]  # the values of --set
    environment: dict[str, str] = {}  # the variables that those two refer to


@dataclass(frozen=True)
class HostConfig:
    """One host's part in a launch."""

    name: str
    number: int  # the position in the list of hosts; 0 is the head
    head: str  # the head's ADDRESS:PORT, or on the head itself just the port
    interface: str | None = None
    dashboard_port: int | None = None  # None turns off Ray's dashboard, and with it job submission


def resolve_host_address(name: str, interface: str | None) -> str:
    """Return this host's IPv4 address: that of `interface` if given, and else that of `name`."""
    interfaces = _ipv4_addresses_by_interface()
    choices = ", ".join(f"{device} ({addresses[0]})" for device, addresses in interfaces.items())
    if interface:
        if interface not in interfaces:
            raise ConfigError(f"--interface: {name} has no {interface} with an address: {choices}")
        return interfaces[interface][0]

    advice = f"give its address, or --interface, of {choices}"
    try:
        address = socket.gethostbyname(name)
    except OSError as error:
        problem = f"cannot be looked up on that host ({error.strerror})"
        raise ConfigError(f"{name} {problem}; {advice}") from None
    # Loopback is fine if the user asked for it, but not if /etc/hosts maps the host's name to it.
    if name not in ("localhost", address) and ipaddress.ip_address(address).is_loopback:
        raise ConfigError(f"{name} is {address} on that host, which no other can reach; {advice}")
    if not any(address in addresses for addresses in interfaces.values()):
        raise ConfigError(f"{name} is {address}, which is not an address of that host; {advice}")
    return address


def _ipv4_addresses_by_interface() -> dict[str, list[str]]:
    interfaces = {}
    for device, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
        if addresses:
            interfaces[device] = addresses
    return interfaces


def run_host(host: HostConfig) -> int:
    """Run until standard input closes or `kvspan serve` exits, and return the exit status."""
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_stdin, args=[lines], daemon=True).start()
    line = lines.get()
    if line == _END_OF_INPUT:
        return 0
    os.environ.update(msgspec.json.decode(line, type=dict[str, str]))
    address = resolve_host_address(host.name, host.interface)

    with _run_ray_node(host, address) as (ray_process, folder), contextlib.ExitStack() as stack:
        serve_process = None
        cluster_address = None
        deadline = time.monotonic() + _START_SECONDS
        while serve_process is None or serve_process.poll() is None:
            timed_out = not cluster_address and time.monotonic() > deadline
            if ray_process.poll() is not None or timed_out:
                output = (folder / _RAY_OUTPUT_FILE).read_text().splitlines(keepends=True)
                last_lines = "".join(output[-3:])
                raise DeploymentError(f"Ray has failed; its logs are in {folder}\n{last_lines}")
            if not cluster_address:
                cluster_address = _read_cluster_address(folder)
                if cluster_address:
                    print(READY, cluster_address, flush=True)
            try:
                line = lines.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if line == _END_OF_INPUT:
                return 0
            request = msgspec.json.decode(line, type=ServeRequest)
            serve_process = stack.enter_context(_run_serve(request, str(cluster_address)))
        return serve_process.returncode


def _read_stdin(lines: queue.SimpleQueue[bytes]) -> None:
    # Read unbuffered. Otherwise this thread would hold a lock that the interpreter needs at exit.
    with contextlib.suppress(OSError), open(0, "rb", buffering=0, closefd=False) as stream:
        for line in stream:
            lines.put(line)
    lines.put(_END_OF_INPUT)


def _read_cluster_address(folder: Path) -> str | None:
    """Return the cluster's address once this node has joined. `ray start` writes it last."""
    try:
        return (folder / "ray_current_cluster").read_text().strip()
    except FileNotFoundError:
        return None


def node_labels(name: str, number: int) -> dict[str, str]:
    """Return the labels that a launcher gives a host's node."""
    # Ray limits a label's value to 63 characters, with a letter or digit at each end.
    return {"kvspan/node": str(number), HOST_LABEL: name[:63].strip("-._")}


def _ray_start_options(host: HostConfig, folder: Path) -> list[str]:
    """Return the options for `ray start`.

    Other clusters may share the host, so the node has its own folder and only the head's ports are
    fixed.
    """
    labels = node_labels(host.name, host.number)
    options = [
        f"--temp-dir={folder}",
        f"--node-name={host.name}",
        "--labels=" + ",".join(f"{key}={value}" for key, value in labels.items()),
        f"--num-cpus={count_usable_cores()}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
    ]
    if host.number != 0:
        return [*options, f"--address={host.head}"]
    options += ["--head", f"--port={host.head}", "--no-monitor"]
    if host.dashboard_port is None:
        return [*options, "--include-dashboard=false"]
    return [*options, "--include-dashboard=true", f"--dashboard-port={host.dashboard_port}"]


@contextlib.contextmanager
def _run_ray_node(host: HostConfig, address: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Run a Ray node, and yield its process and its folder. The folder is kept if Ray fails."""
    # Keep the path short: Ray puts sockets deep inside, and a socket's path is at most 107 bytes.
    folder = Path(tempfile.mkdtemp(prefix="kvspan-", dir="/tmp"))
    options = _ray_start_options(host, folder)
    command = [sys.executable, "-m", f"{__package__}.ray_start", address, *options]
    environment = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
    with stand_in_home() as home_variables, (folder / _RAY_OUTPUT_FILE).open("w") as output:
        process = subprocess.Popen(
            command,
            env=environment | home_variables,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process, folder
        finally:
            failed = process.poll() is not None or isinstance(sys.exception(), DeploymentError)
            _stop_ray_node(process)
            if not failed:
                shutil.rmtree(folder, ignore_errors=True)


def _stop_ray_node(process: subprocess.Popen[bytes]) -> None:
    """Ask the node to stop, and then kill its remaining descendants. Nothing is killed by name."""
    if process.poll() is not None:
        return
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        process_tree = [root, *root.children(recursive=True)]
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        kill_processes(process_tree)


@contextlib.contextmanager
def _run_serve(request: ServeRequest, address: str) -> Iterator[subprocess.Popen[bytes]]:
    """Run `kvspan serve`. When the block ends, send it SIGTERM and wait for it to exit."""
    with tempfile.NamedTemporaryFile(prefix="kvspan-", suffix=".yaml") as file:
        file.write(request.settings)
        file.flush()
        command = [sys.executable, "-m", "kvspan", "serve", file.name, f"--address={address}"]
        command += [f"--set={assignment}" for assignment in request.assignments]
        environment = os.environ | request.environment
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment) as process:
            try:
                yield process
            finally:
                process.terminate()
