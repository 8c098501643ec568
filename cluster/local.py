"""A released import path for the in-process engine, which `worker/local.py` defines."""

from ..worker.local import Answer, Engine, import_dense

__all__ = ["Answer", "Engine", "import_dense"]
