"""`kvspan launch`: start Ray on several hosts, and serve on them."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ConfigError, DeploymentError
from .serve import Assignments

launch = typer.Typer(help="Start Ray on several hosts, and serve on them.", no_args_is_help=True)

_FILE_HELP = "A YAML file of settings."
Interface = Annotated[
    str | None, typer.Option(help="The network to use on every host, if not that of its name.")
]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The Ray head's port.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Check the settings, and only show.")]


@launch.command()
def hosts(
    hosts: Annotated[
        str, typer.Option(help="Names with commas between, or @FILE. The first is the head.")
    ],
    file: Annotated[
        Path | None, typer.Argument(help=f"{_FILE_HELP} Without one, Ray waits for jobs.")
    ] = None,
    assignments: Assignments = None,
    interface: Interface = None,
    port: Port = 6379,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65535, help="For jobs.")] = 8265,
    shell: Annotated[
        str | None, typer.Option(help="What runs a command on {host}, instead of ssh.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(help="The hosts' Python, if its path is not this one's.")
    ] = None,
    dry_run: DryRun = False,
) -> None:
    """Serve on a list of hosts, over ssh, until SIGTERM or Ctrl-C."""
    from ..cluster.launch.host import ServeRequest
    from ..cluster.launch.launcher import SSH, LaunchConfig, run
    from ..core.process import run_until_signalled

    service = None
    if file:
        _check(file, assignments or [])
        service = ServeRequest(file.expanduser().read_bytes(), assignments or [])
    elif assignments:
        raise ConfigError("--set: needs a YAML file to change")
    python = python or sys.executable
    plan = LaunchConfig(
        _names(hosts), service, shell or SSH, python, interface, port, dashboard_port
    )
    if dry_run:
        print(plan.describe())
    else:
        run_until_signalled(run(plan))


@launch.command()
def slurm(
    file: Annotated[Path, typer.Argument(help=_FILE_HELP)],
    nodes: Annotated[int, typer.Option(min=1, help="How many.")],
    options: Annotated[
        list[str] | None, typer.Argument(help="For sbatch, after --.", metavar="[-- OPTION...]")
    ] = None,
    gpus_per_node: Annotated[int | None, typer.Option(min=1, help="To ask Slurm for.")] = None,
    assignments: Assignments = None,
    interface: Interface = None,
    port: Port = 6379,
    dry_run: DryRun = False,
) -> None:
    """Submit a Slurm job that serves on its nodes."""
    from ..cluster.launch.launcher import slurm_script

    seconds = _check(file, assignments or [])
    arguments = [str(file.expanduser().absolute()), f"--port={port}"]
    arguments += [f"--set={assignment}" for assignment in assignments or []]
    arguments += [f"--interface={interface}"] if interface else []
    script = slurm_script(arguments, nodes, gpus_per_node, seconds)
    command = ["sbatch", *(options or [])]
    if dry_run:
        print(f"{script}# To be given to: {shlex.join(command)}")
        return
    try:
        status = subprocess.run(command, input=script.encode()).returncode
    except OSError as error:
        raise DeploymentError(f"cannot run sbatch: {error.strerror}") from None
    raise typer.Exit(status)


@launch.command(hidden=True)
def host(
    name: str,
    number: Annotated[int, typer.Option()],
    head: Annotated[str, typer.Option()],
    interface: str | None = None,
    dashboard_port: int | None = None,
) -> None:
    """What `hosts` runs on each of them."""
    from ..cluster.launch.host import HostConfig, run_host

    with contextlib.suppress(KeyboardInterrupt):
        raise typer.Exit(run_host(HostConfig(name, number, head, interface, dashboard_port)))


def _check(file: Path, assignments: list[str]) -> float:
    """Refuse here what the head would. Returns how long the deployment takes to stop."""
    from ..core.settings import load_settings
    from ..router.auth import check_security_settings

    settings = load_settings(file, None, assignments)
    check_security_settings(settings.router)
    if settings.cluster.address:
        raise ConfigError("cluster.address: a launcher starts its own cluster; leave it out")
    return settings.cluster.stop_seconds


def _names(hosts: str) -> list[str]:
    if hosts.startswith("@"):
        try:
            lines = Path(hosts[1:]).expanduser().read_text("utf-8-sig", "replace").splitlines()
        except OSError as error:
            raise ConfigError(f"--hosts: {hosts[1:]}: {error.strerror}") from None
        hosts = " ".join(line.partition("#")[0] for line in lines)
    return hosts.replace(",", " ").split()
