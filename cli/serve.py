"""`kvspan serve`, which runs a deployment in the foreground."""

from __future__ import annotations

import logging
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
    file: Annotated[Path | None, typer.Argument(help="A YAML file of settings.")] = None,
    model: Annotated[str | None, typer.Option(help="A hub name or a model folder.")] = None,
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
    if file is None and model is None and not assignments:
        raise ConfigError("give a YAML file, or --model NAME")
    overrides: dict[str, Any] = {}
    if model is not None:
        overrides["model"] = model
    if address is not None:
        overrides["cluster"] = {"address": address}
    if allow_no_key:
        overrides["router"] = {"allow_no_key": True}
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
