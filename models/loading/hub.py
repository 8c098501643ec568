"""Files from the Hugging Face hub."""

from __future__ import annotations

import io
import logging
import sys
import time
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError

log = logging.getLogger(__name__)

_LOG_SECONDS = 5


def download(
    name: str, files: list[str], revision: str | None = None, progress: bool = False
) -> Path:
    """Fetch top-level files into the hub cache. If the hub is out of reach, use what is there.

    The hub's client draws its bars even for cached files, so `progress` is for missing ones.
    """
    from huggingface_hub import snapshot_download

    bars = None if progress and sys.stderr.isatty() else _undrawn_bars(name, logged=progress)
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=files,
            ignore_patterns="*/*",
            tqdm_class=bars,
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{name}: not a folder, and not available from the hub: {cause}"
        ) from None
    return Path(folder)


def _undrawn_bars(name: str, logged: bool) -> Any:
    """A class of bars that write a line to the log now and then, or nothing at all."""
    from huggingface_hub.utils.tqdm import tqdm

    byte_bars: list[Any] = []  # the hub's client may count the same bytes in two ways
    due = 0.0

    class Undrawn(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": not logged, "file": io.StringIO()})
            if options.get("unit") == "B":
                byte_bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            nonlocal due
            done, total = max(((bar.n, bar.total or 0) for bar in byte_bars), default=(0, 0))
            if total and time.monotonic() >= due:
                due = time.monotonic() + _LOG_SECONDS
                log.info("Downloading %s: %.0f of %.0f MB", name, done / 1e6, total / 1e6)

    return Undrawn
