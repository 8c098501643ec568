"""`kvspan shard`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ConfigError
from ..core.process import block_torch_import
from ..core.settings import load_settings, parse_settings


def shard(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, or a YAML file of settings.")],
    folder: Annotated[Path, typer.Argument(help="Where to write. It can hold several layouts.")],
    tp: Annotated[int | None, typer.Option(min=1, help="Tensor-parallel ranks.")] = None,
    pp: Annotated[int | None, typer.Option(min=1, help="Pipeline stages.")] = None,
) -> None:
    """Split a model's weights into one file for each rank, to be served as `model: FOLDER`."""
    if model.endswith((".yaml", ".yml")) or Path(model).is_file():
        if tp or pp:
            raise ConfigError(f"{model}: gives the layouts, so --tp and --pp have no use")
        settings = load_settings(Path(model))
    else:
        roles = {"prefill": {"replicas": 0}, "decode": {"tp": tp or 1, "pp": pp or 1}}
        settings = parse_settings({"model": model, **roles})
    block_torch_import()
    from rich.filesize import decimal

    from ..core.parallel import ParallelConfig
    from ..models.loading.shard_writer import write_shards
    from ..models.loading.source import open_model

    source = open_model(settings.model, settings.dtype)
    layers = len(source.spec.layers)
    layouts = [
        ParallelConfig(layers, role.tp, role.pp, role.dcp) for role in settings.roles.values()
    ]

    def written(file: Path) -> None:
        typer.echo(f"{file.name}  {decimal(file.stat().st_size)}")

    write_shards(source, layouts, folder.expanduser(), written)
    typer.echo(f"Done. Serve it with `model: {folder}`.")
