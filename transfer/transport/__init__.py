"""Transports, which read a peer's staging memory: NIXL and UCX."""
