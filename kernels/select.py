"""The choice of a back end, and with it of the device."""

from __future__ import annotations

import logging
import os

import torch

from ..core.errors import ConfigError
from .interface import Ops
from .reference import TorchOps

log = logging.getLogger(__name__)


def create_gpu_ops(dtype: torch.dtype, meta: bool = False) -> Ops:
    """Create the back end that a GPU serves with. With `meta` it needs none, and runs nothing."""
    from .libraries.ops import LibraryOps

    return LibraryOps(dtype, meta)


def select_ops(dtype: str, name: str | None = None, has_gpu: bool = False) -> Ops:
    """Create the Triton back end if there is a GPU, else the C one if it builds, else torch's.

    `name`, or failing that KVSPAN_KERNELS, forces a back end. `has_gpu` says that this process was
    given a GPU. If CUDA cannot use it, that is an error and no reason to fall back.
    """
    name = name or os.environ.get("KVSPAN_KERNELS") or "auto"
    torch_dtype: torch.dtype = getattr(torch, dtype)
    if has_gpu and name in ("auto", "triton"):
        _check_gpu()
    if name == "triton" or (name == "auto" and torch.cuda.is_available()):
        return create_gpu_ops(torch_dtype)
    if name in ("c", "auto"):
        from .c.build import BuildError
        from .c.ops import COps

        try:
            return COps(torch_dtype)
        except BuildError as error:
            if name == "c":
                raise
            log.warning("Using torch kernels, which are several times slower: %s", error)
    elif name != "torch":
        raise ConfigError(f"KVSPAN_KERNELS: expected auto, triton, c or torch, got {name!r}")
    return TorchOps(torch_dtype)


def _check_gpu() -> None:
    """Raise a ConfigError with CUDA's own reason, which `torch.cuda.is_available` does not give."""
    try:
        torch.cuda.init()  # fails if the driver is missing or too old
        # This fails if the GPU is held exclusively, is full, or is too old or new for this torch.
        torch.ones(1, device="cuda").sum().item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"torch {torch.__version__} cannot use the GPU: {cause}. "
            "To serve on the CPU, set KVSPAN_KERNELS=c"
        ) from None
