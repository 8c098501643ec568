"""`kvspan shard`, which splits a model's weights into one file for each rank."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import ConfigError
from ..core.process import block_torch_import
from ..core.settings import SpeculationSettings, load_settings, parse_settings


def shard(
    model: Annotated[str, typer.Argument(help="A hub name, a folder, or a YAML file of settings.")],
    folder: Annotated[
        Path, typer.Argument(help="The output folder. It can hold several parallel layouts.")
    ],
    tp: Annotated[int | None, typer.Option(min=1, help="The tensor-parallel size.")] = None,
    pp: Annotated[int | None, typer.Option(min=1, help="The pipeline-parallel size.")] = None,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Give each rank whole experts.")
    ] = False,
    drafter: Annotated[
        str | None,
        typer.Option(help="A drafter to include: mtp, or a DFlash draft's hub name or folder."),
    ] = None,
) -> None:
    """Split a model's weights into one file for each rank, to be served as `model: FOLDER`."""
    if model.endswith((".yaml", ".yml")) or Path(model).is_file():
        if tp or pp or expert_parallel:
            raise ConfigError(
                f"{model}: gives the layouts, so --expert-parallel, --tp and --pp have no use"
            )
        settings = load_settings(Path(model))
    else:
        layout = {"tp": tp or 1, "pp": pp or 1, "expert_parallel": expert_parallel}
        roles = {"prefill": {"replicas": 0}, "decode": layout}
        settings = parse_settings({"model": model, **roles})
    speculation = settings.speculation
    if drafter == "mtp":
        speculation = SpeculationSettings(method="mtp")
    elif drafter:
        speculation = SpeculationSettings(method="dflash", model=drafter)
    block_torch_import()
    from rich.filesize import decimal

    from ..core.parallel import ParallelConfig
    from ..models.loading.attached import open_attached
    from ..models.loading.shard_writer import write_shards
    from ..models.loading.source import ModelSource, open_model
    from ..models.spec.parallel import check_parallel_config

    def list_layouts(source: ModelSource) -> list[ParallelConfig]:
        return [
            ParallelConfig(
                len(source.spec.layers),
                tp=role.tp,
                pp=role.pp,
                dcp=role.dcp,
                expert_parallel=role.expert_parallel,
            )
            for role in settings.roles.values()
        ]

    def precheck(source: ModelSource) -> None:
        for parallel in list_layouts(source):
            check_parallel_config(source.spec, parallel)
        open_attached(speculation, source)

    source = open_model(
        settings.model, settings.dtype, settings.weights, settings.revision, precheck
    )
    parallel_configs = list_layouts(source)
    attached = open_attached(speculation, source)

    def print_file(file: Path) -> None:
        typer.echo(f"{file.name}  {decimal(file.stat().st_size)}")

    write_shards(
        source, parallel_configs, folder.expanduser(), on_written=print_file, drafter=attached
    )
    typer.echo(f"Done. Serve it with `model: {folder}`.")
