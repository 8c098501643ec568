"""Keeps Ray from contacting anything outside its own cluster.

By default, a Ray head posts a usage report and queries cloud metadata addresses, and every Ray
process finds its own address by looking up a route toward a public DNS resolver.
"""

from __future__ import annotations

import contextlib
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Ray reads these variables when it is imported. They override the user's environment.
_GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # On every system, Linux included, this makes Ray use loopback instead of the route look-up.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# The user's environment overrides these.
_DEFAULTS = {
    "RAY_worker_niceness": "0",  # otherwise actors run at a lower priority than other processes
    "RAY_enable_worker_prestart": "0",  # otherwise Ray starts an idle process for each core
    "RAY_DEDUP_LOGS": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # calls to actors that we killed would log errors
}
_REAL_HOME = "KVSPAN_REAL_HOME"


def confine_ray() -> None:
    """Set the guard variables for this process and its children. Call it before importing Ray."""
    already_confined = all(os.environ.get(name) == value for name, value in _GUARDS.items())
    if "ray" in sys.modules and not already_confined:
        raise RuntimeError("ray was imported before it could be confined")
    os.environ.update(_DEFAULTS | dict(os.environ) | _GUARDS)


@contextlib.contextmanager
def stand_in_home() -> Iterator[dict[str, str]]:
    """Yield environment variables that give a Ray head a temporary HOME.

    A head skips its cloud metadata queries if `~/ray_bootstrap_config.yaml` exists. Ray has no
    other switch for them.
    """
    with tempfile.TemporaryDirectory(prefix="kvspan-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, _REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


def restore_home() -> None:
    """Restore the real HOME in an actor or a job that inherited the one from `stand_in_home`."""
    home = os.environ.get(_REAL_HOME)
    if home:
        os.environ["HOME"] = home
