"""A released import path for `SpanError`, which `transfer/span/manifest.py` defines."""

from .span.manifest import SpanError

__all__ = ["SpanError"]
