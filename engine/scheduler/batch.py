"""A scheduled step, together with the requests that it is for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..step import PENDING_TOKEN, SchedulerOutput
from .request import Request


@dataclass
class ScheduledBatch:
    """What one call of the scheduler decided. The ranks get only `step`."""

    step: SchedulerOutput = field(default_factory=SchedulerOutput)
    requests: list[Request] = field(default_factory=list)  # In the step's order.
    # The requests that were admitted, preempted or given a prompt chunk.
    progressed: list[Request] = field(default_factory=list)
    # The requests whose proposed drafts must be checked against their grammars.
    unchecked_drafts: list[Request] = field(default_factory=list)
    num_ready: int = 0  # How many requests could have run.
    proposal: ScheduledBatch | None = None  # A step of the drafter alone, queued ahead of this one.
    overrunning: Request | None = None  # The one that exceeds the budget, to finish an image.

    def add(self, request: Request, num_tokens: int) -> None:
        """Compute a request's next `num_tokens` tokens in this step."""
        step = self.step
        start = request.num_scheduled
        if start < len(request.tokens):
            step.token_ids += request.tokens[start : start + num_tokens]
        else:
            step.token_ids.append(PENDING_TOKEN)
        for group, block, page in request.req_blocks.take_table_updates():
            step.table_updates.append((group, request.req_slot, block, page))
        step.req_slots.append(request.req_slot)
        step.num_computed.append(start)
        step.num_scheduled.append(num_tokens)
        self.requests.append(request)

    def add_block(self, request: Request, block: list[int]) -> None:
        """Run a block drafter on tokens that begin with the request's last."""
        self.add(request, num_tokens=1)
        step = self.step
        step.token_ids[-1:] = block
        step.num_computed[-1] = len(request.tokens) - 1
        step.num_scheduled[-1] = len(block)

    def add_sampling(self, request: Request, drafts: list[int]) -> None:
        """Sample after the request that was added last, and after each of its drafts."""
        step = self.step
        if request.output.mask:
            masks = [request.output.mask, *(request.spec.masks or [])[: len(drafts)]]
            first_row = len(step.num_drafts) + sum(step.num_drafts)
            step.grammar_masks += enumerate(masks, first_row)
        step.sampling_indices.append(len(step.req_slots) - 1)
        step.num_drafts.append(len(drafts))
        step.token_ids += drafts
        step.num_scheduled[-1] += len(drafts)

    def add_decode(self, request: Request) -> None:
        """Schedule one decode token, for a request that is short of its `fast_until`.

        This is the scheduler's one fast path. It saves a third of the host's time in a step of 64
        requests, and a property test holds it equal to the general path.
        """
        step = self.step
        step.sampling_indices.append(len(self.requests))
        step.num_drafts.append(0)
        step.token_ids.append(PENDING_TOKEN if request.num_pending_tokens else request.tokens[-1])
        step.req_slots.append(request.req_slot)
        step.num_computed.append(request.num_scheduled)
        step.num_scheduled.append(1)
        self.requests.append(request)
        request.num_scheduled += 1
        request.num_pending_tokens += 1

    def accepted_rows(self, sampled: list[int]) -> Iterator[tuple[Request, Sequence[int], int]]:
        """Yield each sampling request, its valid rows of `sampled`, and its number of drafts."""
        step = self.step
        ends = list(itertools.accumulate(step.num_scheduled))
        row = 0
        for index, num_drafts in zip(step.sampling_indices, step.num_drafts, strict=True):
            rows = [row]
            if num_drafts:
                drafts = step.token_ids[ends[index] - num_drafts : ends[index]]
                for draft in drafts:
                    if sampled[rows[-1]] != draft:
                        break
                    rows.append(rows[-1] + 1)
            yield self.requests[index], rows, num_drafts
            row += num_drafts + 1

    def split_proposals(self, tokens: list[int]) -> list[list[int]]:
        """Sort the tokens of a proposal step, which come pass by pass, into drafts by request."""
        remaining = iter(tokens)
        counts = self.step.num_proposals
        proposals: list[list[int]] = [[] for _ in counts]
        for pass_index in range(max(counts)):
            for drafts, count in zip(proposals, counts, strict=True):
                if pass_index < count:
                    drafts.append(next(remaining))
        return proposals
