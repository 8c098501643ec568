"""Cache and transfer sizes of a model, worked out with the engine's groups and pool."""

from __future__ import annotations

import bisect
import re

from msgspec import Struct

from ..cache.groups import KVCacheGroup, build_groups
from ..cache.pool import PagePool, max_sequence_length
from ..cache.spec import INDEX, INDEX_TAIL
from ..core.errors import ConfigError
from ..core.settings import Settings
from ..models.loading.survey import ModelSurvey, survey_model
from .config import MAX_SEATS

_LINK = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kKmMgGtT])(i?))?(b|B|(?i:bit|byte)s?)(/s|ps)")


class GroupSizing(Struct, frozen=True):
    """A page is one rank's share of a block. The other sizes are the whole model's."""

    name: str
    kind: str
    layers: tuple[int, ...]
    block_size: int | None  # None: one slot, however long the request
    page_bytes: int
    bytes_per_token: int
    fixed_bytes: int
    span_bytes: int
    pages_per_request: int


class SizingPlan(Struct, frozen=True):
    """The fields are those of `kvspan plan --json`; docs/plan.md describes them."""

    model: str
    model_type: str
    servable: bool
    reason: str | None
    dtype: str
    kv_dtype: str
    tp: int
    pp: int
    dcp: int
    groups: list[GroupSizing]
    kv_bytes_per_token: int
    fixed_bytes_per_request: int
    index_bytes_per_token: int
    index_fixed_bytes_per_request: int
    rank_bytes_per_token: list[int]
    prompt_tokens: int
    span_bytes: int
    link_bytes_per_second: float
    min_transfer_seconds: float
    cache_size: int
    requests_that_fit: int
    max_model_len: int
    notes: list[str]


def parse_link(text: str) -> float:
    """Bytes a second. A unit that could mean either bits or bytes is refused."""
    match = _LINK.fullmatch(text.strip())
    # People write gbps for bits only, but gb/s for both.
    if not match or (match[0].islower() and match.group(4, 5) == ("b", "/s")):
        raise ConfigError(
            f"--link: expected bits a second, such as 100Gb/s, or bytes, such as 12.5GB/s; "
            f"got {text!r}"
        )
    number, prefix, binary, unit, _ = match.groups()
    if not float(number):
        raise ConfigError(f"--link: expected a speed above 0, got {text!r}")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    in_bits = unit == "b" or unit.lower().startswith("bit")
    return float(number) * (1024 if binary else 1000) ** power / (8 if in_bits else 1)


def make_plan(settings: Settings, prompt_tokens: int, link_bytes_per_second: float) -> SizingPlan:
    """For the decode worker of `settings`, and a link of so many bytes a second."""
    model = survey_model(settings.model, settings.dtype)
    role, step = settings.decode, settings.max_batch_tokens
    layout = model.parallel_config(role.tp, role.pp, role.dcp)
    groups = build_groups(model.caches, role.block_size, layout, role.kv_dtype)
    planned = [_plan_group(group, prompt_tokens) for group in groups]
    index = [group for group in planned if group.kind in (INDEX, INDEX_TAIL)]
    main = [group for group in planned if group not in index]
    span_bytes = sum(group.span_bytes for group in planned)
    if role.cache_size is None:
        raise ConfigError("--cache-size: expected a size; auto is known only once a worker starts")
    fitting = requests_that_fit(groups, role.cache_size, prompt_tokens, step)
    return SizingPlan(
        model=settings.model,
        model_type=model.model_type,
        servable=model.refusal is None,
        reason=model.refusal,
        dtype=model.dtype,
        kv_dtype=model.dtype if role.kv_dtype == "auto" else role.kv_dtype,
        tp=role.tp,
        pp=role.pp,
        dcp=role.dcp,
        groups=planned,
        kv_bytes_per_token=sum(group.bytes_per_token for group in main),
        fixed_bytes_per_request=sum(group.fixed_bytes for group in main),
        index_bytes_per_token=sum(group.bytes_per_token for group in index),
        index_fixed_bytes_per_request=sum(group.fixed_bytes for group in index),
        rank_bytes_per_token=[
            sum(g.bytes_per_token(p) for g in groups) for p in layout.rank_infos()
        ],
        prompt_tokens=prompt_tokens,
        span_bytes=span_bytes,
        link_bytes_per_second=link_bytes_per_second,
        min_transfer_seconds=span_bytes / link_bytes_per_second,
        cache_size=role.cache_size,
        requests_that_fit=fitting,
        max_model_len=max_sequence_length(groups, role.cache_size, step, model.max_positions),
        notes=_notes(model, prompt_tokens, fitting),
    )


def requests_that_fit(
    groups: tuple[KVCacheGroup, ...], size: int, prompt_tokens: int, step: int
) -> int:
    """How many handed-over prompts an idle worker admits at once, if it has the seats."""
    if max_sequence_length(groups, size, step, prompt_tokens + 1) <= prompt_tokens:
        return 0  # it could not compute one by itself, so the router would turn it away
    pool = PagePool(groups, size)

    def too_many(requests: int) -> bool:
        # The scheduler admits one only if each earlier answer can still start a new page.
        spare = [0 if group.is_recurrent else requests - 1 for group in groups]
        held = [requests * _pages(group, prompt_tokens) for group in groups]
        return not pool.fits([own + extra for own, extra in zip(held, spare, strict=True)])

    return bisect.bisect_left(range(1, size), True, key=too_many)


def _pages(group: KVCacheGroup, prompt_tokens: int) -> int:
    """What a request holds as it computes its last prompt token."""
    return len(group.blocks(prompt_tokens - 1, prompt_tokens))


def _plan_group(group: KVCacheGroup, prompt_tokens: int) -> GroupSizing:
    geometry, layers = group.spec, len(group.layers)
    return GroupSizing(
        name=group.name,
        kind=geometry.kind,
        layers=group.layers,
        block_size=None if group.is_recurrent else group.block_size,
        page_bytes=group.page_bytes,
        bytes_per_token=layers * geometry.bytes_per_token,
        fixed_bytes=layers * geometry.fixed_bytes,
        # The last prompt token is not in the span: the decode worker computes it.
        span_bytes=layers * len(geometry.rows_needed(prompt_tokens - 1)) * geometry.row_bytes,
        pages_per_request=_pages(group, prompt_tokens),
    )


def _notes(model: ModelSurvey, prompt_tokens: int, fitting: int) -> list[str]:
    notes = []
    if model.config_dtype not in (None, model.dtype):
        notes.append(
            f"The config's dtype is {model.config_dtype}, which `kvspan serve` uses by default; "
            "--dtype auto plans for that."
        )
    if prompt_tokens >= model.max_positions:
        notes.append(f"The model allows only {model.max_positions:,} tokens, answer included.")
    if fitting > MAX_SEATS:
        notes.append(f"A worker runs at most {MAX_SEATS} requests at once.")
    return notes
