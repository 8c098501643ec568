"""`kvspan launch`, which starts Ray on several hosts and serves on them."""

from __future__ import annotations

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ..core.errors import ConfigError, DeploymentError
from ..core.process import block_torch_import
from ..core.variables import Expansion
from .serve import Assignments

if TYPE_CHECKING:
    from ..core.settings import Settings

launch = typer.Typer(help="Start Ray on several hosts, and serve on them.", no_args_is_help=True)

_FILE_HELP = "A YAML file of settings."
Interface = Annotated[
    str | None,
    Option(help="The network interface on every host. Default: the one that its name resolves to."),
]
Port = Annotated[int, Option(min=1, max=65535, help="The Ray head's port.")]
DryRun = Annotated[
    bool,
    Option("--dry-run", help="Check the settings and the model, print what would run, and exit."),
]


@launch.command()
def hosts(
    hosts: Annotated[
        str, Option(help="Comma-separated host names, or @FILE. The first host is the head.")
    ],
    file: Annotated[
        Path | None, Argument(help=f"{_FILE_HELP} Without one, Ray waits for jobs.")
    ] = None,
    assignments: Assignments = None,
    interface: Interface = None,
    port: Port = 6379,
    dashboard_port: Annotated[
        int, Option(min=1, max=65535, help="The port on which Ray accepts jobs.")
    ] = 8265,
    shell: Annotated[
        str | None, Option(help="A command that runs a command line on {host}. Default: ssh.")
    ] = None,
    python: Annotated[
        str | None, Option(help="The path of Python on the hosts. Default: the same as here.")
    ] = None,
    dry_run: DryRun = False,
    gpus_per_node: Annotated[
        int | None, Option(min=0, max=1024, help="For --dry-run: the number of GPUs on each host.")
    ] = None,
) -> None:
    """Serve on a list of hosts, over ssh, until SIGTERM or Ctrl-C."""
    from ..cluster.launch.host import ServeRequest
    from ..cluster.launch.launcher import SSH, LaunchConfig, run_launch
    from ..core.process import run_until_signalled

    assignments = assignments or []
    settings = None
    serve_request = None
    if file:
        expansion = Expansion()
        settings = _load_checked_settings(file, assignments, expansion)
        serve_request = ServeRequest(
            settings=file.expanduser().read_bytes(),
            assignments=assignments,
            environment=expansion.environment_for_head(),
        )
    elif assignments:
        raise ConfigError("--set: needs a YAML file to change")
    config = LaunchConfig(
        hosts=_parse_hosts(hosts),
        serve_request=serve_request,
        shell=shell or SSH,
        python=python or sys.executable,
        interface=interface,
        port=port,
        dashboard_port=dashboard_port,
    )
    if not dry_run:
        run_until_signalled(run_launch(config))
        return
    names = [host.rpartition("@")[2] for host in config.hosts]
    plan = _rehearse(settings, names, gpus_per_node) if settings else ""
    print(f"{config.describe()}\n{plan}", end="")


@launch.command()
def slurm(
    file: Annotated[Path, Argument(help=_FILE_HELP)],
    nodes: Annotated[int, Option(min=1, help="The number of nodes to request.")],
    options: Annotated[
        list[str] | None, Argument(help="Options for sbatch, after --.", metavar="[-- OPTION...]")
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option(min=1, help="The number of GPUs to request on each node.")
    ] = None,
    assignments: Assignments = None,
    interface: Interface = None,
    port: Port = 6379,
    dry_run: DryRun = False,
) -> None:
    """Submit a Slurm job that serves on its nodes."""
    from ..cluster.launch.launcher import slurm_script

    assignments = assignments or []
    settings = _load_checked_settings(file, assignments)
    arguments = [str(file.expanduser().absolute()), f"--port={port}"]
    arguments += [f"--set={assignment}" for assignment in assignments]
    if interface:
        arguments.append(f"--interface={interface}")
    script = slurm_script(arguments, nodes, gpus_per_node, settings.cluster.stop_seconds)
    command = ["sbatch", *(options or [])]
    if dry_run:
        names = [f"NODE{number}" for number in range(nodes)]
        plan = _rehearse(settings, names, gpus_per_node, has_real_names=False)
        print(f"{script}{plan}# To be given to: {shlex.join(command)}")
        return
    try:
        status = subprocess.run(command, input=script.encode()).returncode
    except OSError as error:
        raise DeploymentError(f"cannot run sbatch: {error.strerror}") from None
    raise typer.Exit(status)


@launch.command(hidden=True)
def host(
    name: str,
    number: Annotated[int, Option()],
    head: Annotated[str, Option()],
    interface: str | None = None,
    dashboard_port: int | None = None,
) -> None:
    """Run one host's agent. `kvspan launch hosts` runs this command on each host."""
    from ..cluster.launch.host import HostConfig, run_host

    config = HostConfig(
        name=name, number=number, head=head, interface=interface, dashboard_port=dashboard_port
    )
    with contextlib.suppress(KeyboardInterrupt):
        raise typer.Exit(run_host(config))


def _rehearse(
    settings: Settings, names: list[str], gpus_per_node: int | None, has_real_names: bool = True
) -> str:
    """Check a launch on these nodes, and return its plan as comments for a shell."""
    from ..cluster.launch.dry_run import PlannedNodes, rehearse

    lines = rehearse(settings, PlannedNodes(names, gpus_per_node, has_real_names))
    return "".join(f"# {line}\n" for line in "\n".join(lines).splitlines())


def _load_checked_settings(
    file: Path, assignments: list[str], expansion: Expansion | None = None
) -> Settings:
    """Load the settings, and refuse now what the head would refuse after the hosts have started."""
    block_torch_import()
    from ..core.settings import load_settings
    from ..router.auth import check_security_settings

    settings = load_settings(file, None, assignments, expansion)
    check_security_settings(settings.router)
    if settings.cluster.address:
        raise ConfigError("cluster.address: a launcher starts its own cluster; leave it out")
    return settings


def _parse_hosts(hosts: str) -> list[str]:
    """Parse --hosts, which is a list or @FILE. In a file, # starts a comment."""
    if hosts.startswith("@"):
        path = hosts.removeprefix("@")
        try:
            text = Path(path).expanduser().read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise ConfigError(f"--hosts: {path}: {error.strerror}") from None
        hosts = " ".join(line.partition("#")[0] for line in text.splitlines())
    return hosts.replace(",", " ").split()
