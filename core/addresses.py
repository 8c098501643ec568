"""Writing network addresses."""

from __future__ import annotations


def bracket_host(host: str) -> str:
    """Return a host as it stands before a port, where an IPv6 address needs brackets."""
    return f"[{host}]" if ":" in host else host
