"""`kvspan plan`: a model's memory and transfer sizes, calculated with the real groups and pool."""

from __future__ import annotations

import bisect
import re

from msgspec import Struct

from ..cache.groups import KVCacheGroup, build_groups
from ..cache.pool import PagePool, max_sequence_length
from ..cache.span_size import describe_group, span_bytes
from ..cache.spec import INDEX, INDEX_TAIL
from ..core.defaults import resolve_batch_limits
from ..core.errors import ConfigError
from ..core.parallel import ParallelConfig
from ..core.settings import Settings
from ..models.loading.survey import ModelSurvey
from .cost.work import ModelWork
from .cost.worker import WorkerEstimator

_LINK = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kKmMgGtT])(i?))?(b|B|(?i:bit|byte)s?)(/s|ps)")


class GroupSizing(Struct, frozen=True):
    """One cache group's sizes. `page_bytes` is for one rank, and the others for the whole model."""

    name: str
    kind: str
    layers: tuple[int, ...]
    block_size: int | None  # None for recurrent state, which is one page per request
    page_bytes: int
    bytes_per_token: int
    fixed_bytes: int
    span_bytes: int
    pages_per_request: int


class SizingPlan(Struct, frozen=True):
    """The output of `kvspan plan --json`. docs/plan.md describes the fields."""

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
    weight_bytes_per_rank: int | None  # None for a model that cannot be served
    device: str | None  # This and the next two are None unless a device is given.
    working_bytes_per_rank: int | None
    fits: bool | None
    notes: list[str]


def parse_link(text: str, option: str = "--link") -> float:
    """Parse a link speed as bytes a second. Refuse a unit that could mean bits or bytes."""
    match = _LINK.fullmatch(text.strip())
    # People write gbps for bits only, but gb/s for both.
    if not match or (match[0].islower() and match.group(4, 5) == ("b", "/s")):
        raise ConfigError(
            f"{option}: expected bits a second, such as 100Gb/s, or bytes, such as 12.5GB/s; "
            f"got {text!r}"
        )
    number, prefix, binary, unit, _ = match.groups()
    if not float(number):
        raise ConfigError(f"{option}: expected a speed above 0, got {text!r}")
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    in_bits = unit == "b" or unit.lower().startswith("bit")
    base = 1024 if binary else 1000
    speed = float(number) * base**power
    return speed / 8 if in_bits else speed


def make_plan(
    model: ModelSurvey,
    settings: Settings,
    prompt_tokens: int,
    link_bytes_per_second: float,
    estimator: WorkerEstimator | None = None,
) -> SizingPlan:
    """Calculate the sizes for the decode worker that `settings` describes, maybe on a device."""
    role = settings.decode
    estimate = estimator.estimate(settings, "decode") if estimator else None
    limits = estimate.limits if estimate else resolve_batch_limits(settings, "decode", on_gpu=False)
    step_tokens = limits.max_batch_tokens
    parallel = model.parallel_config(role.tp, role.pp, role.dcp, role.expert_parallel)
    groups = build_groups(model.caches, role.block_size, parallel, role.kv_dtype)
    sizings = [_size_group(group, prompt_tokens) for group in groups]
    index_groups = [group for group in sizings if group.kind in (INDEX, INDEX_TAIL)]
    kv_groups = [group for group in sizings if group not in index_groups]
    total_span_bytes = sum(group.span_bytes for group in sizings)
    cache_size = estimate.cache_size if estimate else role.cache_size
    if cache_size is None:
        raise ConfigError("--cache-size: expected a size; auto needs a --gpu or a --profile")
    usable_size = 0 if estimate and not estimate.fits else cache_size
    num_fitting = requests_that_fit(groups, usable_size, prompt_tokens, step_tokens)
    longest = model.limit_length(settings.max_model_len)
    rank_bytes_per_token = [
        sum(group.bytes_per_token(rank_info) for group in groups)
        for rank_info in parallel.rank_infos()
    ]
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
        groups=sizings,
        kv_bytes_per_token=sum(group.bytes_per_token for group in kv_groups),
        fixed_bytes_per_request=sum(group.fixed_bytes for group in kv_groups),
        index_bytes_per_token=sum(group.bytes_per_token for group in index_groups),
        index_fixed_bytes_per_request=sum(group.fixed_bytes for group in index_groups),
        rank_bytes_per_token=rank_bytes_per_token,
        prompt_tokens=prompt_tokens,
        span_bytes=total_span_bytes,
        link_bytes_per_second=link_bytes_per_second,
        min_transfer_seconds=total_span_bytes / link_bytes_per_second,
        cache_size=cache_size,
        requests_that_fit=num_fitting,
        max_model_len=max_sequence_length(groups, usable_size, step_tokens, longest),
        weight_bytes_per_rank=estimate.memory.weights if estimate else _weigh_rank(model, parallel),
        device=estimator.device.name if estimator else None,
        working_bytes_per_rank=estimate.memory.working if estimate else None,
        fits=estimate.fits if estimate else None,
        notes=_build_notes(model, prompt_tokens, num_fitting, limits.max_running),
    )


def requests_that_fit(
    groups: tuple[KVCacheGroup, ...], size: int, prompt_tokens: int, step_tokens: int
) -> int:
    """Count the transferred prompts that an idle worker's cache admits at once."""
    if max_sequence_length(groups, size, step_tokens, prompt_tokens + 1) <= prompt_tokens:
        return 0  # the worker could not compute such a prompt, so the router would refuse it
    pool = PagePool(groups, size)

    def too_many(num_requests: int) -> bool:
        pages = []
        for group in groups:
            # The scheduler admits a request only if each earlier one can still start a new page.
            reserve = 0 if group.is_recurrent else num_requests - 1
            pages.append(num_requests * _pages_per_request(group, prompt_tokens) + reserve)
        return not pool.fits(pages)

    return bisect.bisect_left(range(1, size), True, key=too_many)


def _weigh_rank(model: ModelSurvey, parallel: ParallelConfig) -> int | None:
    """Return the size of the fullest rank's weights, if the model can be served."""
    if model.spec is None or model.refusal:
        return None
    stages = ModelWork(model.spec, model.raw_config, model.dtype).stages(parallel)
    return max(stage.weight_bytes for stage in stages)


def _pages_per_request(group: KVCacheGroup, prompt_tokens: int) -> int:
    """Count the pages that a request holds while it computes its last prompt token."""
    return len(group.blocks(prompt_tokens - 1, prompt_tokens))


def _size_group(group: KVCacheGroup, prompt_tokens: int) -> GroupSizing:
    spec = group.spec
    num_layers = len(group.layers)
    return GroupSizing(
        name=group.name,
        kind=spec.kind,
        layers=group.layers,
        block_size=None if group.is_recurrent else group.block_size,
        page_bytes=group.page_bytes,
        bytes_per_token=num_layers * spec.bytes_per_token,
        fixed_bytes=num_layers * spec.fixed_bytes,
        # The last prompt token is not in the span: the decode worker computes it.
        span_bytes=int(span_bytes([describe_group(group)], 0, prompt_tokens - 1)),
        pages_per_request=_pages_per_request(group, prompt_tokens),
    )


def _build_notes(
    model: ModelSurvey, prompt_tokens: int, num_fitting: int, max_running: int
) -> list[str]:
    notes = []
    if model.config_dtype not in (None, model.dtype):
        notes.append(
            f"The config's dtype is {model.config_dtype}, which `kvspan serve` uses by default; "
            "--dtype auto plans for that."
        )
    if prompt_tokens >= model.max_positions:
        notes.append(f"The model allows only {model.max_positions:,} tokens, answer included.")
    if num_fitting > max_running:
        notes.append(f"A worker runs at most {max_running} requests at once.")
    return notes
