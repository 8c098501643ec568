"""Runs `ray start` for one node of a multi-node cluster.

    python -m kvspan.cluster.launch.ray_start ADDRESS OPTION...

The guard against Ray's route look-up (cluster/runtime/offline.py) also makes `ray start` refuse to
join a cluster. This module lifts that refusal for its own process only, and answers the look-up
with ADDRESS. The node stops when standard input closes, so it cannot outlive its parent.
"""

from __future__ import annotations

import os
import signal
import sys
import threading

from ..runtime.offline import confine_ray


def main(address: str, *options: str) -> None:
    confine_ray()
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    _patch(services, "node_ip_address_from_perspective", lambda _=None: address)
    _patch(ray_constants, "ENABLE_RAY_CLUSTER", True)
    # kvspan has drained its own requests before a node is stopped.
    _patch(ray_constants, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 0)
    # This is the only way to turn off Ray Client, which would listen on a fixed port.
    _patch(scripts, "get_ray_client_dependency_error", ImportError)
    threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    scripts.start(["--block", f"--node-ip-address={address}", *options])


def _patch(module: object, name: str, value: object) -> None:
    """Replace one of Ray's private names, or exit if this version of Ray lacks it."""
    if not hasattr(module, name):
        sys.exit(f"This version of Ray has no {name}. Start it yourself, and use `ray job submit`.")
    setattr(module, name, value)


def _stop_when_stdin_closes() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(*sys.argv[1:])
