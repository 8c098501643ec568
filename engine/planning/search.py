"""Searches the layouts of both roles, and the ratio between them, for the highest request rate."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from ...core.errors import ConfigError
from ...core.messages import Role
from ...core.settings import Settings
from ..cost.worker import WorkerEstimator
from .capacity import CandidateDeployment, WorkerCapacity, find_max_rate, is_within
from .traffic import Traffic

_PP_SIZES = (1, 2, 3, 4, 8, 16)
_MAX_LISTED = 8


class RoleChoice(Struct, frozen=True):
    """One role of a planned deployment. Its fields are keys of the role's settings."""

    replicas: int = 0
    tp: int = 1
    pp: int = 1
    dcp: int = 1

    def describe(self) -> str:
        if not self.replicas:
            return "none"
        others = "".join(f" {name}{n}" for name, n in (("pp", self.pp), ("dcp", self.dcp)) if n > 1)
        return f"{self.replicas} x tp{self.tp}{others}"


class PlannedDeployment(Struct, frozen=True):
    """An entry of `deployments` in `kvspan plan --json`. docs/plan.md describes the fields."""

    prefill: RoleChoice
    decode: RoleChoice
    gpus: int
    requests_per_second: float
    output_tokens_per_second: float
    first_token_ms: float
    per_token_ms: float
    longest_gap_ms: float


class RatedCandidate(NamedTuple):
    """A deployment, with the most requests a second at which it meets the objectives."""

    candidate: CandidateDeployment
    rate: float

    @classmethod
    def of(cls, candidate: CandidateDeployment) -> RatedCandidate:
        return cls(candidate, find_max_rate(candidate.meets_objectives))

    def report(self) -> PlannedDeployment:
        candidate, rate = self
        first_token, per_token = candidate.latencies(rate)
        stall = 0.0 if candidate.prefill else candidate.decode.longest_step
        return PlannedDeployment(
            prefill=_describe_role(candidate.prefill, candidate.num_prefill),
            decode=_describe_role(candidate.decode, candidate.num_decode),
            gpus=candidate.num_gpus,
            requests_per_second=rate,
            output_tokens_per_second=rate * candidate.traffic.output_tokens,
            first_token_ms=1000 * first_token,
            per_token_ms=1000 * per_token,
            longest_gap_ms=1000 * max(per_token, stall),
        )


class DeploymentSearch:
    """Rates deployments of one model, on one kind of device, for some traffic."""

    def __init__(
        self, estimator: WorkerEstimator, settings: Settings, traffic: Traffic, link: float
    ) -> None:
        self._estimator = estimator
        self._settings = settings
        self._traffic = traffic
        self._link = link

    def rate_as_configured(self) -> list[RatedCandidate]:
        """Rate the settings' own deployment. The list is empty if a worker does not fit."""
        settings = self._settings
        workers = {role: self._build_worker(settings, role) for role in settings.roles}
        decode = workers["decode"]
        if decode is None or None in workers.values():
            return []
        candidate = CandidateDeployment(self._traffic, self._link, decode, settings.decode.replicas)
        if "prefill" in workers:
            num_prefill = settings.prefill.replicas
            candidate = candidate._replace(prefill=workers["prefill"], num_prefill=num_prefill)
        return [RatedCandidate.of(candidate)]

    def search(
        self, num_gpus: int, tp: int | None = None, pp: int | None = None
    ) -> list[RatedCandidate]:
        """Rate every layout, or pair of layouts, at its best ratio. The best comes first.

        `tp` and `pp` fix those sizes. Deployments that meet the objectives at no rate come last.
        """
        layouts = list(self._list_layouts(num_gpus, tp, pp))
        rated = []
        for worker in self._build_workers("decode", layouts, is_split=False):
            replicas = num_gpus // worker.estimate.parallel.world_size
            rated.append(
                RatedCandidate.of(CandidateDeployment(self._traffic, self._link, worker, replicas))
            )
        plain_layouts = [layout for layout in layouts if layout["dcp"] == 1]
        prefills = list(self._build_workers("prefill", plain_layouts, is_split=True))
        for decode in self._build_workers("decode", layouts, is_split=True):
            rated += self._find_best_ratios(prefills, decode, num_gpus)
        return sorted(rated, key=lambda entry: (-entry.rate, entry.candidate.num_gpus))

    def _list_layouts(
        self, num_gpus: int, fixed_tp: int | None, fixed_pp: int | None
    ) -> Iterator[dict[str, int]]:
        per_node = self._estimator.device.devices_per_node
        powers = [1 << n for n in range(max(4, 2 * per_node).bit_length())]
        for tp in [fixed_tp] if fixed_tp else powers:
            for pp in [fixed_pp] if fixed_pp else _PP_SIZES:
                size = tp * pp
                fills_nodes = per_node % size == 0 or size % per_node == 0
                if size <= num_gpus and (fills_nodes or fixed_tp or fixed_pp):
                    yield from ({"tp": tp, "pp": pp, "dcp": dcp} for dcp in powers if tp % dcp == 0)

    def _build_workers(
        self, role: Role, layouts: list[dict[str, int]], is_split: bool
    ) -> Iterator[WorkerCapacity]:
        """Yield a worker in each layout that the model can take, and that fits."""
        base = self._settings
        settings = base.model_copy(
            update={
                "prefill": base.prefill.model_copy(update={"replicas": int(is_split)}),
                "router": base.router.model_copy(update={"disaggregate": "always"}),
            }
        )
        for layout in layouts:
            own = getattr(settings, role).model_copy(update=layout | {"cache_size": None})
            worker = None
            with contextlib.suppress(ConfigError):
                worker = self._build_worker(settings.model_copy(update={role: own}), role)
            if worker:
                yield worker

    def _build_worker(self, settings: Settings, role: Role) -> WorkerCapacity | None:
        estimate = self._estimator.estimate(settings, role)
        if not estimate.fits or estimate.max_model_len < self._traffic.longest:
            return None
        return WorkerCapacity(estimate, self._traffic)

    def _find_best_ratios(
        self, prefills: list[WorkerCapacity], decode: WorkerCapacity, num_gpus: int
    ) -> Iterator[RatedCandidate]:
        """Yield the best split of the GPUs between `decode` and each kind of prefill worker."""
        traffic = self._traffic
        decode_size = decode.estimate.parallel.world_size

        @functools.cache
        def decode_rate(num_decode: int) -> float:
            split = CandidateDeployment(traffic, self._link, decode, num_decode, prefill=decode)
            return find_max_rate(lambda r: is_within(split.per_token_seconds(r), traffic.per_token))

        def split_with(prefill: WorkerCapacity, num_decode: int) -> CandidateDeployment:
            num_left = num_gpus - num_decode * decode_size
            num_prefill = num_left // prefill.estimate.parallel.world_size
            return CandidateDeployment(
                traffic, self._link, decode, num_decode, prefill, num_prefill
            )

        def is_short_of_prefill(prefill: WorkerCapacity, num_decode: int) -> bool:
            seconds = split_with(prefill, num_decode).first_token_seconds(decode_rate(num_decode))
            return not is_within(seconds, traffic.first_token)

        for prefill in prefills:
            most = (num_gpus - prefill.estimate.parallel.world_size) // decode_size
            counts = range(1, most + 1)
            # More decode workers raise decode's limit and lower prefill's. The best is where the
            # two cross, or a little past it, since requests that wait take room on decode workers.
            is_past = functools.partial(is_short_of_prefill, prefill)
            crossing = bisect.bisect_left(counts, True, key=is_past)
            near = counts[max(0, crossing - 1) : crossing + 2]
            rated = [RatedCandidate.of(split_with(prefill, count)) for count in near]
            if rated:
                yield max(rated, key=lambda entry: (entry.rate, entry.candidate.num_gpus))


def shortlist(rated: list[RatedCandidate]) -> list[RatedCandidate]:
    """Keep the best few that meet the objectives, with the best split and colocated among them."""
    good = [entry for entry in rated if entry.rate]
    kept = good[:_MAX_LISTED]
    for is_split in (False, True):
        same_kind = [entry for entry in good if bool(entry.candidate.prefill) == is_split]
        kept += [entry for entry in same_kind[:1] if entry not in kept]
    return kept


def advise(rated: list[RatedCandidate]) -> list[str]:
    """Put the result of a search into sentences."""
    if not rated:
        return ["No layout on these GPUs holds the weights and the longest request."]
    best, best_rate = rated[0]
    if not best_rate:
        idle = [entry.candidate.latencies(1e-4) for entry in rated]
        return [
            "No deployment meets the objectives, even for a lone request. The lowest latencies are "
            f"{1000 * min(each.first_token for each in idle):,.0f} ms to the first token, and "
            f"{1000 * min(each.per_token for each in idle):,.1f} ms per token."
        ]
    notes = []
    others = [rate for candidate, rate in rated if bool(candidate.prefill) != bool(best.prefill)]
    if others:
        advice = "Split the roles" if best.prefill else "Do not split the roles"
        other_kind = "colocated" if best.prefill else "split"
        share = others[0] / best_rate
        notes.append(f"{advice}: the best {other_kind} deployment takes {share:.0%} of this rate.")
    device = best.decode.estimate.cost.device
    router_cores = best_rate * best.traffic.output_tokens * device.router_token_seconds
    if router_cores > 1:
        notes.append(
            f"Streaming this many tokens takes at least {math.ceil(router_cores):,} routers."
        )
    return notes


def build_document(base: dict[str, Any], choice: PlannedDeployment) -> dict[str, Any]:
    """Return a deployment's YAML values with a choice of layouts.

    Cache sizes and node labels are dropped, since they were for other layouts.
    """
    document = dict(base)
    for name, role in (("prefill", choice.prefill), ("decode", choice.decode)):
        kept = {
            key: value
            for key, value in (base.get(name) or {}).items()
            if key not in ("cache_size", "node_labels", *RoleChoice.__struct_fields__)
        }
        layout = {"replicas": role.replicas, "tp": role.tp, "pp": role.pp, "dcp": role.dcp}
        document[name] = layout | kept if role.replicas else {"replicas": 0}
    if choice.prefill.replicas:
        document["router"] = (base.get("router") or {}) | {"disaggregate": "always"}
    return document


def _describe_role(worker: WorkerCapacity | None, replicas: int) -> RoleChoice:
    if worker is None:
        return RoleChoice()
    parallel = worker.estimate.parallel
    return RoleChoice(replicas, parallel.tp, parallel.pp, parallel.dcp)
