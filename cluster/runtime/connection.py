"""Joins a Ray cluster, or starts a private one that stays on loopback and leaves no process."""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

import psutil

from ...core.errors import ConfigError, DeploymentError
from ...core.settings import ClusterSettings
from .offline import confine_ray, stand_in_home

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 80 << 20  # Ray's minimum; kvspan stores nothing there
_EXIT_SECONDS = 5
_MAX_CAUSE_LENGTH = 600
_JOB_STOP_SECONDS = 3  # Ray's default


def ray_address(settings: ClusterSettings) -> str | None:
    """Return the address of the cluster to join, or None to start a private one.

    RAY_ADDRESS counts only inside a Ray job.
    """
    return os.environ["RAY_ADDRESS"] if _in_job() else settings.address


def stop_grace_seconds() -> float | None:
    """Return how long this process has between SIGTERM and SIGKILL, or None if that is unknown."""
    if not _in_job():
        return None
    return float(os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", _JOB_STOP_SECONDS))


@contextlib.contextmanager
def connect(settings: ClusterSettings) -> Iterator[None]:
    """Connect to Ray for the duration of the block. Ray must not have been imported yet."""
    confine_ray()
    address = ray_address(settings)
    cluster = _join_cluster(address, settings.start_seconds) if address else _private_cluster()
    with cluster:
        yield


def _in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "RAY_ADDRESS" in os.environ


@contextlib.contextmanager
def _join_cluster(address: str, timeout: float) -> Iterator[None]:
    if address != "auto":
        _wait_for_head(address, timeout)
    os.environ["RAY_ADDRESS"] = address  # Ray would prefer an inherited value to "auto"
    import ray

    try:
        try:
            with _keep_sigterm_handler():
                ray.init(address=address, logging_level=logging.WARNING)
        except Exception as error:  # Ray raises several unrelated types here
            raise DeploymentError(
                f"cannot join the Ray cluster at {address}: {error}\n"
                "kvspan must run on one of the cluster's nodes, with the cluster's token."
            ) from None
        yield
    finally:
        ray.shutdown()


def _wait_for_head(address: str, timeout: float) -> None:
    """Wait until the head accepts a connection. `ray.init` would retry for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"cluster.address: expected auto, or the head's HOST:PORT, got {address!r}"
        ) from None
    deadline = time.monotonic() + timeout
    logged = False
    while True:
        try:
            socket.create_connection((parts.hostname, parts.port), min(timeout, 5)).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise DeploymentError(f"no Ray head answers at {address}: {error}") from None
            if not logged:
                log.info("Waiting up to %g s for a Ray head at %s", timeout, address)
                logged = True
            time.sleep(0.5)


@contextlib.contextmanager
def _private_cluster() -> Iterator[None]:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    earlier_children = set(psutil.Process().children(recursive=True))
    with stand_in_home() as home_variables:
        try:
            with _set_environment(**home_variables), _keep_sigterm_handler():
                _start_private_ray()
            yield
        finally:
            ray_processes = set(psutil.Process().children(recursive=True)) - earlier_children
            ray.shutdown()
            kill_processes(list(ray_processes))


def _start_private_ray() -> None:
    import ray

    try:
        ray.init(
            address="local",
            num_cpus=0,  # actors need none, and Ray would start an idle process for each
            include_dashboard=False,
            object_store_memory=OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
        )
    except Exception as error:  # Ray raises several unrelated types here
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].rstrip(".")
        folder = os.path.join(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray")
        raise DeploymentError(
            f"Ray did not start: {cause or type(error).__name__}. "
            f"Its sockets and logs go in {folder}, which RAY_TMPDIR moves"
        ) from None


def kill_processes(processes: list[psutil.Process]) -> None:
    """Kill those of the processes that survived a shutdown, and wait for them to exit."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _EXIT_SECONDS)


@contextlib.contextmanager
def _set_environment(**values: str) -> Iterator[None]:
    previous = {key: os.environ.get(key) for key in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for key, value in previous.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


@contextlib.contextmanager
def _keep_sigterm_handler() -> Iterator[None]:
    """Restore our SIGTERM handler after `ray.init`. Ray's would kill the actors mid-request."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    except SystemExit:  # Ray's handler got the signal during the block, so forward it to ours
        if callable(handler):
            handler(signal.SIGTERM, None)
        raise
    finally:
        signal.signal(signal.SIGTERM, handler)
