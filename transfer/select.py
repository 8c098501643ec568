"""Which transport a rank uses, and on which network devices."""

from __future__ import annotations

import torch

from ..core.settings import TransferSettings
from .nixl import NixlTransport
from .staging import Connect


def select_transport(settings: TransferSettings, device: torch.device, host: str) -> Connect:
    """`host` is the address at which the other workers reach this rank's node."""
    return NixlTransport
