"""A step, together with the sequences that it is for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

from ..step import SchedulerOutput
from .request import Request


@dataclass
class ScheduledBatch:
    step: SchedulerOutput = field(default_factory=SchedulerOutput)
    requests: list[Request] = field(default_factory=list)  # those of the step, in its order
    changed: list[Request] = field(default_factory=list)  # admitted, preempted or given a chunk
    batch: int = 0  # how many sequences could run
    proposal: ScheduledBatch | None = (
        None  # a step of the drafter alone, to be queued ahead of this one
    )

    def add(self, sequence: Request, first: int, count: int) -> None:
        step, seat = self.step, sequence.req_slot
        if first < len(sequence.tokens):
            step.token_ids += sequence.tokens[first : first + count]
        else:
            step.from_last_sample.append(len(step.req_slots))
            step.token_ids.append(0)
        for group, block, page in sequence.req_blocks.take_table_updates():
            step.table_updates.append((group, seat, block, page))
        step.req_slots.append(seat)
        step.num_computed.append(first)
        step.num_scheduled.append(count)
        self.requests.append(sequence)

    def draw(self, sequence: Request, drafts: list[int]) -> None:
        """Draw after the sequence that was added last, and after each of some drafts."""
        step = self.step
        if sequence.output.mask:
            masks = [sequence.output.mask, *sequence.spec.masks[: len(drafts)]]
            step.grammar_masks += enumerate(masks, len(step.num_drafts) + sum(step.num_drafts))
        step.sampling_indices.append(len(step.req_slots) - 1)
        step.num_drafts.append(len(drafts))
        step.token_ids += drafts
        step.num_scheduled[-1] += len(drafts)

    def go_on(self, sequence: Request) -> None:
        """A routine step of one token: `add` and `draw` in short, as most of a batch takes it."""
        step, index = self.step, len(self.requests)
        if sequence.num_pending_tokens:
            step.from_last_sample.append(index)
        step.token_ids.append(0 if sequence.num_pending_tokens else sequence.tokens[-1])
        step.req_slots.append(sequence.req_slot)
        step.num_computed.append(sequence.num_scheduled)
        step.num_scheduled.append(1)
        step.sampling_indices.append(index)
        step.num_drafts.append(0)
        self.requests.append(sequence)
        sequence.num_scheduled += 1
        sequence.num_pending_tokens += 1

    def outcomes(self, tokens: list[int]) -> Iterator[tuple[Request, Items[int], int]]:
        """Each drawing sequence, its draws that count, and how many drafts it tried."""
        step, row = self.step, 0
        if not any(step.num_drafts):
            for row, index in enumerate(step.sampling_indices):
                yield self.requests[index], (row,), 0
            return
        ends = list(itertools.accumulate(step.num_scheduled))
        for index, tried in zip(step.sampling_indices, step.num_drafts, strict=True):
            accepted, first_draft = 0, ends[index] - tried
            while (
                accepted < tried
                and tokens[row + accepted] == step.token_ids[first_draft + accepted]
            ):
                accepted += 1
            yield self.requests[index], range(row, row + accepted + 1), tried
            row += tried + 1

    def proposals(self, tokens: list[int]) -> list[list[int]]:
        """What the drafter gave, by sequence."""
        wishes, given = self.step.num_proposals, iter(tokens)
        found: list[list[int]] = [[] for _ in wishes]
        for place in range(max(wishes)):
            for own, wanted in zip(found, wishes, strict=True):
                if place < wanted:
                    own.append(next(given))
        return found
