"""Serve language models with prefill and decode on separate workers.

The names here are the public Python interface. Each is imported on first use, so that a client
does not pay for torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cluster.local import Answer, Engine, import_dense
    from .core.errors import ConfigError, RequestError
    from .prefill.producer import serve_producer
    from .router.client import AsyncClient, Client
    from .transfer.dense.fetch import fetch_span
    from .transfer.span.manifest import SpanError

__all__ = [
    "Answer",
    "AsyncClient",
    "Client",
    "ConfigError",
    "Engine",
    "RequestError",
    "SpanError",
    "fetch_span",
    "import_dense",
    "serve_producer",
]

_HOMES = {
    ".cluster.local": ("Answer", "Engine", "import_dense"),
    ".core.errors": ("ConfigError", "RequestError"),
    ".router.client": ("AsyncClient", "Client"),
    ".prefill.producer": ("serve_producer",),
    ".transfer.dense.fetch": ("fetch_span",),
    ".transfer.span.manifest": ("SpanError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
