"""Decides from a prompt's costs which worker computes it and which decodes, and says why."""

from __future__ import annotations

from msgspec import Struct

from ...core.messages import RoutingHints
from ...core.settings import RouterSettings
from .cost import CostEstimate
from .load import LoadTable, cheapest
from .ranking import WorkerRanking
from .reuse_predictor import ReusePrediction

_MAX_FALLBACK_PREFILLS = 2


class Selection(Struct, frozen=True):
    """The slots of the chosen workers."""

    decode: int
    compute: int  # the worker that computes the prompt
    prefills: list[int]  # the chosen prefill worker, then the fallbacks
    local_reason: str | None = None  # why no prefill worker is used

    @classmethod
    def local(cls, slot: int, reason: str | None = None) -> Selection:
        """Select one worker that both computes the prompt and decodes."""
        return cls(slot, slot, [], reason)


def select_workers(
    load: LoadTable,
    settings: RouterSettings,
    cost: CostEstimate,
    avoided: set[int],
    prompt_logprobs: bool,
    prediction: ReusePrediction,
) -> Selection:
    """Choose the cheapest workers. Those in `avoided` are used only if there is no other."""
    in_rotation = load.in_rotation
    mode = settings.disaggregate
    decode_mask, num_decodes = load.find_available("decode", avoided)
    prefill_mask, num_prefills = load.find_available("prefill", avoided)
    ranking = WorkerRanking(load, settings.policy, cost, prediction)
    compute_costs = ranking.compute_costs

    if not num_decodes:
        mask = prefill_mask & ~load.is_producer
        if not mask.any():
            mask = (in_rotation["decode"] | in_rotation["prefill"]) & ~load.is_producer
        slot = ranking.choose(compute_costs, mask)
        return Selection.local(slot, "no other decode worker is available")
    if mode == "never" or not num_prefills:
        return Selection.local(ranking.choose(compute_costs, decode_mask))
    if prompt_logprobs:
        slot = ranking.choose(compute_costs, decode_mask)
        return Selection.local(slot, "its logprobs are wanted")

    prefills = [ranking.choose(compute_costs, prefill_mask)]
    # Evictions take long to estimate, so they count only if a decode worker may be used at all.
    local = cheapest(compute_costs, decode_mask)
    # A producer cannot pull a prefix, and would compute it again.
    wastes_hit = load.is_producer.item(prefills[0]) and cost.compute_start.item(local) > 0
    if (mode == "auto" or wastes_hit) and cost.local_prefill_reason(local, prefills[0]):
        local = ranking.choose(compute_costs, decode_mask)
        reason = cost.local_prefill_reason(local, prefills[0])
        if reason:
            return Selection.local(local, reason)
    for _ in range(min(_MAX_FALLBACK_PREFILLS, num_prefills - 1)):
        prefill_mask[prefills[-1]] = False
        prefills.append(cheapest(compute_costs, prefill_mask))
    decode = ranking.choose(ranking.receive_costs, decode_mask)
    needs_transfer = cost.cached.item(decode) < cost.num_tokens
    return Selection(decode, prefills[0] if needs_transfer else decode, prefills)


def explain(
    load: LoadTable,
    settings: RouterSettings,
    cost: CostEstimate,
    selection: Selection,
    hints: RoutingHints,
) -> str:
    """Put a decision into one sentence."""
    slot = selection.compute
    hit = int(cost.local_hit.item(slot))
    verb = "will have" if hit > cost.cached.item(slot) else "has"
    text = f"{load.peers[slot].name} {verb} {hit:,} of {cost.num_tokens + 1:,} tokens cached"
    if cost.compute_start.item(slot) > cost.pull_start.item(slot):
        text += f", reads {int(cost.compute_start.item(slot)) - hit:,} more from the store,"
    elif hints.source:
        text += f", pulls {hints.source.position - hit:,} more from {hints.source.peer.name},"
    elif cost.longest_hit > hit:
        best = load.peers[int(cost.cached.argmax())]
        text += f", where {best.name} has {cost.longest_hit:,},"
    text += f" and has {int(load.queued_tokens.item(slot)):,} queued"

    decode = selection.decode
    if selection.local_reason:
        text += f"; it computes the prompt itself because {selection.local_reason}"
    elif slot != decode:
        text += f"; {load.peers[decode].name} has {int(cost.cached.item(decode)):,} cached"
        text += f" and {int(load.num_running.item(decode)):,} running"
    elif selection.prefills:
        prefill = load.peers[selection.prefills[0]]
        text += f"; it lacks nothing that {prefill.name} could send"
    return f"{text} (policy {settings.policy})."
