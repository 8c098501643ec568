"""Join a Ray cluster, or start a private one that stays on loopback and leaves nothing behind."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

import psutil

from ...core.errors import ConfigError, DeploymentError
from ...core.settings import ClusterSettings
from .offline import confine_ray, stand_in_home

log = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 80 << 20  # the least that Ray takes; nothing of ours is stored there
_EXIT_SECONDS = 5
_JOB_STOP_SECONDS = 3  # Ray's default


def ray_address(settings: ClusterSettings) -> str | None:
    """None for a private cluster. Outside a job, a stray RAY_ADDRESS does not count."""
    return os.environ["RAY_ADDRESS"] if _in_job() else settings.address


def stop_limit() -> float | None:
    """How many seconds this process has between SIGTERM and SIGKILL, if that is known."""
    if not _in_job():
        return None
    return float(os.environ.get("RAY_JOB_STOP_WAIT_TIME_S", _JOB_STOP_SECONDS))


@contextlib.contextmanager
def connect(settings: ClusterSettings) -> Iterator[None]:
    """Ray can be used for the length of the block. It must not have been imported yet."""
    confine_ray()
    address = ray_address(settings)
    with _joined(address, settings.start_seconds) if address else _embedded():
        yield


def _in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and "RAY_ADDRESS" in os.environ


@contextlib.contextmanager
def _joined(address: str, seconds: float) -> Iterator[None]:
    if address != "auto":
        _await_head(address, seconds)
    os.environ["RAY_ADDRESS"] = address  # or Ray would prefer what that says to "auto"
    import ray

    try:
        try:
            with _own_sigterm():
                ray.init(address=address, logging_level=logging.WARNING)
        except Exception as error:  # Ray has no one kind for these
            raise DeploymentError(
                f"cannot join the Ray cluster at {address}: {error}\n"
                "kvspan must run on one of the cluster's nodes, with the cluster's token."
            ) from None
        yield
    finally:
        ray.shutdown()


def _await_head(address: str, seconds: float) -> None:
    """Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise ConfigError(
            f"cluster.address: expected auto, or the head's HOST:PORT, got {address!r}"
        ) from None
    deadline = time.monotonic() + seconds
    for attempt in itertools.count():
        try:
            return socket.create_connection((parts.hostname, parts.port), min(seconds, 5)).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise DeploymentError(f"no Ray head answers at {address}: {error}") from None
            if not attempt:
                log.info("Waiting up to %g s for a Ray head at %s", seconds, address)
            time.sleep(0.5)


@contextlib.contextmanager
def _embedded() -> Iterator[None]:
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    others = set(psutil.Process().children(recursive=True))
    with stand_in_home() as home:
        try:
            with _environment(**home), _own_sigterm():
                ray.init(
                    address="local",
                    num_cpus=0,  # actors ask for none, and Ray would start a spare process for each
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    logging_level=logging.WARNING,
                )
            yield
        finally:
            ours = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            end_processes(list(ours))


def end_processes(processes: list[psutil.Process]) -> None:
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
