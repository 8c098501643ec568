"""`kvspan serve`, which runs a deployment in the foreground."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import ConfigError
from ..core.process import block_torch_import

log = logging.getLogger(__name__)

Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a setting, such as decode.tp=2. Repeatable."
    ),
]


def serve(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[FILE|MODEL]", help="A YAML file of settings, a hub name or a model folder."
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a model folder.")] = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on: router.host.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The HTTP port: router.http_port.")
    ] = None,
    assignments: Assignments = None,
    address: Annotated[
        str | None, typer.Option(help="Join a running Ray cluster: the head's HOST:PORT, or auto.")
    ] = None,
    allow_no_key: Annotated[
        bool, typer.Option("--allow-no-key", help="Listen beyond loopback without an API key.")
    ] = False,
) -> None:
    """Serve a model until SIGTERM or Ctrl-C."""
    start_time = time.monotonic()
    block_torch_import()
    from ..cluster.runtime.offline import restore_home
    from ..core.settings import load_settings

    restore_home()
    if target is None and model is None and not assignments:
        raise ConfigError("give a YAML file, a model, or --model NAME")
    file = None
    if target is not None and _is_settings_file(target):
        file = Path(target)
    elif target is not None:
        if model is not None:
            raise ConfigError(f"{target}: no such file of settings, and --model names the model")
        model = target
    overrides: dict[str, Any] = {}
    if model is not None:
        overrides["model"] = model
    if address is not None:
        overrides["cluster"] = {"address": address}
    router = {"host": host, "http_port": port, "allow_no_key": allow_no_key or None}
    given = {key: value for key, value in router.items() if value is not None}
    if given:
        overrides["router"] = given
    settings = load_settings(file, overrides, assignments or ())
    try:
        from ..cluster.deployment import deploy

        with deploy(settings) as deployment:
            log.info(
                "Serving %s after %.0f s: OpenAI API at %s://%s/v1, gRPC at %s",
                settings.model,
                time.monotonic() - start_time,
                "https" if settings.router.tls_certificate else "http",
                deployment.http_address,
                deployment.grpc_address,
            )
            deployment.watch()
    except KeyboardInterrupt:
        log.info("Stopped")


def _is_settings_file(target: str) -> bool:
    """Tell a file from a model. A YAML file that is missing must not be looked for on the hub."""
    path = os.path.expanduser(target)
    if os.path.exists(path):
        return not os.path.isdir(path)
    return path.lower().endswith((".yaml", ".yml", ".json"))
