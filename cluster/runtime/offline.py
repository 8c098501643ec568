"""What keeps Ray from contacting anything outside its own cluster.

Left alone, a head posts a usage report and queries cloud metadata addresses, and every process
finds its own address by a route look-up toward a public resolver.
"""

from __future__ import annotations

import contextlib
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Ray reads these when it is imported.
_GUARDS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: answers the look-up with loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_DEFAULTS = {
    "RAY_worker_niceness": "0",  # or any other process would outrank the actors
    "RAY_enable_worker_prestart": "0",  # or each core gets a spare process
    "RAY_DEDUP_LOGS": "0",
    "RAY_IGNORE_UNHANDLED_ERRORS": "1",  # those of calls to actors that we have ended
}
_REAL_HOME = "KVSPAN_REAL_HOME"


def confine_ray() -> None:
    """For this process and those that it starts. Ray must not have been imported yet."""
    if "ray" in sys.modules and any(os.environ.get(k) != v for k, v in _GUARDS.items()):
        raise RuntimeError("ray was imported before it could be confined")
    os.environ.update(_DEFAULTS | dict(os.environ) | _GUARDS)


@contextlib.contextmanager
def stand_in_home() -> Iterator[dict[str, str]]:
    """Variables to start a head with, which has no other switch for its metadata queries."""
    with tempfile.TemporaryDirectory(prefix="kvspan-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, _REAL_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


def restore_home() -> None:
    """For an actor or a job, which may have inherited the stand-in."""
    if home := os.environ.get(_REAL_HOME):
        os.environ["HOME"] = home
