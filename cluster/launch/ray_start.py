"""`ray start` for one node of several: python -m kvspan.cluster.launch.ray_start ADDRESS OPTION...

The guard against Ray's route look-up (offline.py) also makes this command refuse to join a cluster.
Here it is lifted for this process alone, and the look-up is answered with the node's address.
The node ends when standard input does, so it cannot outlive whoever started it.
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

    _replace(services, "node_ip_address_from_perspective", lambda _=None: address)
    _replace(ray_constants, "ENABLE_RAY_CLUSTER", True)
    _replace(ray_constants, "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 0)  # we have drained already
    # The only way to do without Ray Client, which would listen on a fixed port.
    _replace(scripts, "get_ray_client_dependency_error", ImportError)
    threading.Thread(target=_end_with_input, daemon=True).start()
    scripts.start(["--block", f"--node-ip-address={address}", *options])


def _replace(module: object, name: str, value: object) -> None:
    if not hasattr(module, name):
        sys.exit(f"This version of Ray has no {name}. Start it yourself, and use `ray job submit`.")
    setattr(module, name, value)


def _end_with_input() -> None:
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main(*sys.argv[1:])
