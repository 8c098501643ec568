"""Terminal output that several commands share."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator

import msgspec
from rich.console import Console
from rich.progress import Progress
from rich.table import Table


def plain_console() -> Console:
    """Return a console that prints text as it is, without markup, emoji or highlighting."""
    return Console(highlight=False, markup=False, emoji=False)


def plain_table(*headers: str) -> Table:
    return Table(*headers, box=None, pad_edge=False)


def key_value_table(rows: list[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for key, value in rows:
        table.add_row(key, value)
    return table


@contextlib.contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar if standard error is a terminal. Yields a function that advances it."""
    stderr = Console(stderr=True)
    with Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def replace_control_characters(text: str) -> str:
    """Make text from a server or a model safe to print, so that it cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def format_size(num_bytes: int) -> str:
    """Format a size in binary units, to four significant digits."""
    value, unit = scale_bytes(num_bytes)
    return f"{value:.4g} {unit}"


def scale_bytes(num_bytes: float) -> tuple[float, str]:
    """Return a size as a number and a binary unit, such as (1.5, "KiB")."""
    value = num_bytes
    for unit in ("B", "KiB", "MiB", "GiB"):
        if value < 1024:
            return value, unit
        value /= 1024
    return value, "TiB"
