"""The file that a command's `--plot` names."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from .errors import ConfigError

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def check_plot_path(file: Path) -> None:
    """Check `--plot` before a run, so that a mistyped path does not waste the run."""
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: expected a .png, .svg or .pdf file, got {file}")
    if not file.parent.is_dir():
        raise ConfigError(f"--plot: there is no folder {file.parent}")


def save_plot(figure: Figure, file: Path) -> None:
    try:
        figure.savefig(file)
    except OSError as error:
        raise ConfigError(f"--plot: {file}: {error.strerror}") from None
