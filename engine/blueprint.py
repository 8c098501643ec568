"""Everything that a worker is built from, checked before any worker starts."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..cache.groups import Group, form_groups
from ..cache.pool import longest_sequence
from ..core.errors import ConfigError
from ..core.layout import Layout
from ..core.messages import Role
from ..core.settings import RoleSettings, Settings
from ..models.parallel import check_layout
from ..models.source import Source
from ..transfer.arena import check_staging

log = logging.getLogger(__name__)

MAX_SEATS = 256


@dataclass(frozen=True)
class Policy:
    checkpoint_interval: int = 0
    prompt_seconds: float | None = None  # that a step may spend on prompts beside running answers
    events_with_tokens: bool = False
    checkpoint_dir: Path | None = None
    checkpoint_size: int = 0  # of each rank's file


@dataclass(frozen=True)
class Blueprint:
    source: Source
    settings: RoleSettings
    max_model_len: int
    max_batch_tokens: int
    staging_size: int
    policy: Policy = Policy()

    @property
    def identity(self) -> str:
        """Of all that decides what a cache holds, but for its layout and its rounding."""
        return f"{self.source.fingerprint}/{self.source.dtype}"

    @cached_property
    def groups(self) -> tuple[Group, ...]:
        return _groups(self.source, self.settings)

    @property
    def layout(self) -> Layout:
        return self.groups[0].layout

    @property
    def seats(self) -> int:
        """How many sequences can run at once."""
        return min(MAX_SEATS, self.max_batch_tokens)


def _layout(source: Source, own: RoleSettings) -> Layout:
    return Layout(len(source.spec.layers), own.tp, own.pp, own.dcp)


def _groups(source: Source, own: RoleSettings) -> tuple[Group, ...]:
    return form_groups(source.caches, own.block_size, _layout(source, own), own.kv_dtype)


def draw_blueprints(settings: Settings, source: Source) -> dict[Role, Blueprint]:
    """One per role. Any request that the router accepts fits each role's cache on its own."""
    for role, own in settings.roles.items():
        try:
            check_layout(source.spec, _layout(source, own))
            source.check_weights(_layout(source, own))
        except ConfigError as error:
            raise ConfigError(f"{role}: {error}") from None
    length = _max_model_len(settings, source)
    staging, router = settings.transfer.staging_size, settings.router
    # Without prefill workers, all prompts are decode's own work, and hurrying them pays.
    guarded = "prefill" in settings.roles and router.disaggregate == "auto"
    seconds = router.local_prefill_ms / 1000 if guarded else None
    files = settings.checkpoint_dir, settings.checkpoint_size
    policy = Policy(settings.checkpoint_interval, seconds, router.cache_events is not None, *files)
    blueprints: dict[Role, Blueprint] = {
        role: Blueprint(source, own, length, settings.max_batch_tokens, staging, policy)
        for role, own in settings.roles.items()
    }
    for blueprint in blueprints.values():
        check_staging(staging, blueprint.groups)
    return blueprints


def _max_model_len(settings: Settings, source: Source) -> int:
    limit = source.spec.max_positions
    length = settings.max_model_len or limit
    if length > limit:
        raise ConfigError(f"max_model_len: {length} is above the {limit} that the model allows")
    for role, own in settings.roles.items():
        groups = _groups(source, own)
        fitting = longest_sequence(groups, own.cache_size, settings.max_batch_tokens, length)
        if fitting < (settings.max_model_len or 2):
            raise ConfigError(
                f"{role}.cache_size: {own.cache_size:,} bytes hold a request of at most "
                f"{fitting} tokens, not {length}; raise it, or lower max_model_len"
            )
        if fitting < length:
            log.info("max_model_len is %d, the most that %s.cache_size holds", fitting, role)
            length = fitting
    return length
