"""Download a model's files from the Hugging Face hub."""

from __future__ import annotations

import io
import logging
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...core.errors import ConfigError
from .checkpoint import TensorForm

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 5
_MAX_HEADER_REQUESTS = 8


class HubUnreachable(ConfigError):
    """The hub gave no answer about a model, which is not in its cache either."""


def download(
    name: str, files: list[str], revision: str | None = None, show_progress: bool = False
) -> Path:
    """Fetch a repository's top-level files into the hub cache, and return their folder.

    If the hub cannot be reached, the cached files are used. The hub's client shows progress bars
    even for cached files, so set `show_progress` only when some are known to be missing.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    if show_progress and sys.stderr.isatty():
        tqdm_class = None  # the hub's own bars
    else:
        tqdm_class = _make_hidden_bar_class(name, log_progress=show_progress)
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=files,
            ignore_patterns="*/*",
            tqdm_class=tqdm_class,
        )
    except Exception as error:  # the hub's own errors, and those of its HTTP client
        cause = " ".join(str(error).split())
        error_type = HubUnreachable if isinstance(error, LocalEntryNotFoundError) else ConfigError
        raise error_type(f"{name}: not a folder, and not available from the hub: {cause}") from None
    return Path(folder)


def fetch_tensor_forms(name: str, files: list[str], revision: str) -> dict[str, TensorForm] | None:
    """Return the dtype and shape of each tensor in some weight files, by reading only headers.

    The result is None if the hub does not give them all. A download would then say why, or succeed.
    """
    from huggingface_hub import parse_safetensors_file_metadata

    def fetch(file: str) -> dict[str, TensorForm]:
        tensors = parse_safetensors_file_metadata(name, file, revision=revision).tensors
        return {key: TensorForm(info.dtype, tuple(info.shape)) for key, info in tensors.items()}

    try:
        with ThreadPoolExecutor(_MAX_HEADER_REQUESTS) as threads:
            return {key: form for forms in threads.map(fetch, files) for key, form in forms.items()}
    except Exception as error:  # as in `download`
        log.info("%s: cannot check the tensors before they are downloaded: %s", name, error)
        return None


def _make_hidden_bar_class(name: str, log_progress: bool) -> Any:
    """Make a tqdm class that shows no bar. With `log_progress`, it logs a line now and then."""
    from huggingface_hub.utils.tqdm import tqdm

    byte_bars: list[Any] = []  # the hub's client may count the same bytes in two bars
    next_log_time = 0.0

    class HiddenBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.update(disable=not log_progress, file=io.StringIO())
            super().__init__(*args, **kwargs)
            if kwargs.get("unit") == "B":
                byte_bars.append(self)

        def display(self, *args: Any, **kwargs: Any) -> None:
            nonlocal next_log_time
            done, total = max(((bar.n, bar.total or 0) for bar in byte_bars), default=(0, 0))
            if total and time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
                log.info("Downloading %s: %.0f of %.0f MB", name, done / 1e6, total / 1e6)

    return HiddenBar
