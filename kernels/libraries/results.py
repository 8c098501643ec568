"""The start-up check's results on disk, in one file for each device and set of versions."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import importlib.metadata
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import torch
import triton

from ...core.messages import LibraryCheck
from .check import Results

_FORMAT_VERSION = 1
_KERNEL_SOURCES = Path(__file__).parents[1]


def locate_results(device: torch.device) -> Path:
    """Return the file for this kind of device, these libraries and this source of our kernels."""
    digest = hashlib.sha256(repr(_describe_environment(device)).encode())
    for package in ("triton", "libraries"):
        for source in sorted(_KERNEL_SOURCES.glob(f"{package}/*.py")):
            digest.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "kvspan", f"libraries-v{_FORMAT_VERSION}-{digest.hexdigest()[:20]}.json")


@contextlib.contextmanager
def open_results(path: Path) -> Iterator[Results]:
    """Read the results, and write them back afterwards, even after an error.

    The file stays locked meanwhile. So of the ranks that start together, one runs each trial, and
    no other trial disturbs its timing. A file that is damaged or cannot be written costs only time.
    """
    with contextlib.ExitStack() as stack:
        results: Results = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(_write, file, results)
            file.seek(0)
            for check in msgspec.json.decode(file.read(), type=list[LibraryCheck]):
                results[check.shape, check.call] = check
        yield results


def _write(file: BinaryIO, results: Results) -> None:
    with contextlib.suppress(OSError):
        file.truncate(0)
        file.write(msgspec.json.format(msgspec.json.encode(list(results.values()))))


def _describe_environment(device: torch.device) -> list[object]:
    versions: list[object] = [torch.__version__, triton.__version__]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions.append(importlib.metadata.version("fla-core"))
    if device.type != "cuda":
        return [device.type, *versions]
    gpu = torch.cuda.get_device_properties(device)
    with contextlib.suppress(OSError):
        versions.append(Path("/proc/driver/nvidia/version").read_text())
    with contextlib.suppress(RuntimeError):  # It raises if another cuDNN shadows torch's own.
        versions.append(torch.backends.cudnn.version())
    return [gpu.name, gpu.multi_processor_count, torch.version.cuda, *versions]
