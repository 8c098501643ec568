"""A private Ray cluster that contacts nothing but loopback, and leaves no process behind."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

# Ray reads these when it is imported. Without them it posts a usage report, and finds its own
# address by a route look-up toward a public resolver.
_LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_DEFAULTS = {
    "RAY_worker_niceness": "0",  # or any other process would outrank the actors
    "RAY_DEDUP_LOGS": "0",
}
_OBJECT_STORE_BYTES = 80 << 20  # the least that Ray takes; nothing of ours is stored there
_EXIT_SECONDS = 5


@contextlib.contextmanager
def embedded_ray() -> Iterator[None]:
    """Start Ray for the length of the block. Ray must not have been imported yet."""
    if "ray" in sys.modules and any(os.environ.get(k) != v for k, v in _LOOPBACK_ONLY.items()):
        raise RuntimeError("ray was imported before it could be confined to loopback")
    os.environ.update(_DEFAULTS | {"UCX_NET_DEVICES": _devices()} | os.environ | _LOOPBACK_ONLY)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    others = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="kvspan-") as home:
        # Unless this file is in its home, a head node queries the cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with _environment(HOME=home, PYTHONUSERBASE=site.getuserbase()), _own_sigterm():
                ray.init(
                    address="local",
                    num_cpus=0,  # actors ask for none, and Ray would start a spare process for each
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.WARNING,
                )
            yield
        finally:
            ours = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            _end(list(ours))


def _devices() -> str:
    """What UCX may use: RDMA ports and loopback. Left alone, it listens on every interface."""
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return ",".join([*(f"{port.parents[1].name}:{port.name}" for port in ports), "lo"])


def _end(processes: list[psutil.Process]) -> None:
    """These have been told to go, or have lost their parent. Make sure of it."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_SECONDS)


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


@contextlib.contextmanager
def _own_sigterm() -> Iterator[None]:
    """Undo the handler that Ray installs, which would kill the actors in mid-answer."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit:  # Ray's handler has taken the signal: pass it on to ours
        if callable(handler):
            handler(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
