"""Files from the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..core.errors import ConfigError


def download(
    name: str, files: list[str], revision: str | None = None, progress: bool = False
) -> Path:
    """Fetch top-level files into the hub cache. If the hub is out of reach, use what is there.

    The hub's client draws its bars even for cached files, so `progress` is for missing ones.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=files,
            ignore_patterns="*/*",
            tqdm_class=None if progress else Hidden,
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = " ".join(str(error).split())
        raise ConfigError(
            f"{name}: not a folder, and not available from the hub: {cause}"
        ) from None
    return Path(folder)
