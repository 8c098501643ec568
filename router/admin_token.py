"""The file through which a router gives a generated admin token to its owner's commands."""

from __future__ import annotations

import ipaddress
import os
import socket
import tempfile
from pathlib import Path


def publish_token(host: str, port: int, token: str) -> Path:
    """Write the token of the router bound to this address, for its user only. Raises OSError."""
    file = _token_path(host, port)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=file.parent)  # with mode 0600
    with os.fdopen(descriptor, "w") as stream:
        stream.write(token)
    os.replace(temporary, file)
    return file


def find_token(address: str) -> str | None:
    """Return the token of this user's router at HOST:PORT, if that is on this machine.

    The address of any other machine gives None, so the token is never sent there.
    """
    host, _, port = address.rpartition(":")
    try:
        resolved = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, ValueError, OverflowError):
        return None
    hosts = [str(entry[4][0]) for entry in resolved]
    if all(ipaddress.ip_address(host).is_loopback for host in hosts):
        hosts += ["0.0.0.0", "::"]  # the router may be bound to all interfaces
    for host in hosts:
        try:
            return _token_path(host, int(port)).read_text()
        except OSError:
            continue
    return None


def _token_path(host: str, port: int) -> Path:
    """The file name includes the host name, since a cluster's nodes often share home folders."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "kvspan", "admin", f"{socket.gethostname()}-{host}-{port}")
