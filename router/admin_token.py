"""The file through which a router gives a generated admin token to its owner's commands."""

from __future__ import annotations

import ipaddress
import os
import socket
import tempfile
from pathlib import Path


def publish_token(host: str, port: int, token: str) -> Path:
    """`host` is the address that the router is bound to. Raises OSError."""
    file = _file(host, port)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=file.parent)  # with mode 0600
    with os.fdopen(descriptor, "w") as stream:
        stream.write(token)
    os.replace(draft, file)
    return file


def find_token(address: str) -> str | None:
    """The token of this user's router at HOST:PORT of this machine. No other host is sent it."""
    host, _, port = address.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    except (OSError, ValueError, OverflowError):
        return None
    hosts = [str(entry[4][0]) for entry in found]
    if all(ipaddress.ip_address(host).is_loopback for host in hosts):
        hosts += ["0.0.0.0", "::"]
    for host in hosts:
        try:
            return _file(host, int(port)).read_text()
        except OSError:
            continue
    return None


def _file(host: str, port: int) -> Path:
    """Names the machine too, since the nodes of a cluster often share home folders."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache, "kvspan", "admin", f"{socket.gethostname()}-{host}-{port}")
