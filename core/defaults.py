"""The defaults that depend on the device or the role. docs/configuration.md has the same table."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from .messages import Role
from .setting_types import GiB, MiB
from .settings import Settings

log = logging.getLogger(__name__)

DRAIN_SECONDS = 60.0  # How long a drain waits for its answers to move.
CPU_CACHE_SIZE = GiB  # What `cache_size: auto` means without a GPU.
MIN_STAGING_SIZE = 256 * MiB
MAX_STAGING_SIZE = 2 * GiB


@dataclass(frozen=True)
class BatchLimits:
    """How much work one worker takes on at a time."""

    max_batch_tokens: int
    max_running: int


_CPU_LIMITS = BatchLimits(max_batch_tokens=512, max_running=256)
# Each step reads all the weights, so a GPU needs thousands of tokens to be bound by arithmetic.
# Each running request costs two rows of the vocabulary, which a prefill worker rarely uses.
_GPU_PREFILL_LIMITS = BatchLimits(max_batch_tokens=8192, max_running=128)
_GPU_DECODE_LIMITS = BatchLimits(max_batch_tokens=2048, max_running=512)
_GPU_COLOCATED_LIMITS = BatchLimits(max_batch_tokens=8192, max_running=512)


def resolve_batch_limits(settings: Settings, role: Role, on_gpu: bool) -> BatchLimits:
    """Return a role's limits. A default gives way where it would conflict with a given value."""
    if not on_gpu:
        default = _CPU_LIMITS
    elif role == "prefill":
        default = _GPU_PREFILL_LIMITS
    elif "prefill" in settings.roles:
        default = _GPU_DECODE_LIMITS
    else:
        default = _GPU_COLOCATED_LIMITS
    max_running = getattr(settings, role).max_running
    max_batch_tokens = settings.max_batch_tokens_of(role)
    if max_batch_tokens is None:
        max_batch_tokens = max(default.max_batch_tokens, max_running or 0)
    return BatchLimits(max_batch_tokens, max_running or min(default.max_running, max_batch_tokens))


def resolve_staging_size(settings: Settings, step_span_bytes: int, on_gpu: bool) -> int:
    """Return each rank's staging size, given the bytes of cache that it computes in a prefill step.

    On a GPU, the half of staging that one peer may hold takes a whole step's span, so that the span
    can leave while the next step runs.
    """
    if settings.transfer.staging_size:
        return settings.transfer.staging_size
    if not on_gpu:
        return MIN_STAGING_SIZE
    size = -(-2 * step_span_bytes // MiB) * MiB
    return min(max(size, MIN_STAGING_SIZE), MAX_STAGING_SIZE)


def resolve_roles(settings: Settings, num_gpus: int) -> Settings:
    """Drop the default prefill worker if there is only one GPU, unless the settings ask to split.

    Two workers on one GPU hold the weights twice, and take turns to compute.
    """
    asked_to_split = (
        settings.prefill.model_fields_set
        or "disaggregate" in settings.router.model_fields_set
        or settings.cluster.mps
    )
    if num_gpus != 1 or asked_to_split:
        return settings
    log.info("There is one GPU, so no prefill worker starts. To split, set prefill.replicas")
    prefill = settings.prefill.model_copy(update={"replicas": 0})
    return settings.model_copy(update={"prefill": prefill})
