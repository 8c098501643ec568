"""The `kvspan` command. Subcommands import heavy modules only when run, so `--help` is quick."""

from __future__ import annotations

import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from ..bench.micro.suite import SMALL_MODEL
from ..core.errors import ConfigError, DeploymentError
from ..core.process import block_torch_import, start_logging
from . import admin
from .bench import bench
from .chat import chat
from .doctor import doctor
from .launch import launch
from .plan import plan
from .replay import replay
from .serve import serve
from .shard import shard
from .status import status

app = typer.Typer(
    help="Serve language models with prefill and decode on separate workers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
Model = Annotated[str, typer.Option(help="A name on the Hugging Face hub, or a model folder.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kvspan {metadata.version('kvspan')}")
        raise typer.Exit


@app.callback()
def _take_common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


app.command()(serve)


@app.command()
def demo(
    model: Model = SMALL_MODEL,
    prompt: Annotated[str, typer.Option(help="The question to ask.")] = "Why is the sky blue?",
) -> None:
    """Start a prefill and a decode worker, stream one answer, and show what happened."""
    block_torch_import()
    from .demo import run_demo

    run_demo(model, prompt)


for command in (doctor, chat, status, *admin.COMMANDS, plan, replay, shard):
    app.command()(command)
app.add_typer(launch, name="launch")
app.add_typer(bench, name="bench")


def main() -> None:
    start_logging()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _raise_interrupt)
    try:
        app()
    except (ConfigError, DeploymentError) as error:
        sys.exit(f"kvspan: {error}")


def _raise_interrupt(*_: object) -> None:
    """Raise KeyboardInterrupt, unless one is being handled: that would cut the clean-up short."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if not error:
        raise KeyboardInterrupt
