"""A step, together with the sequences that it is for."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

from ..step import Step
from .request import Sequence


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)  # those of the step, in its order
    changed: list[Sequence] = field(default_factory=list)  # admitted, preempted or given a chunk
    batch: int = 0  # how many sequences could run
    proposal: Plan | None = None  # a step of the drafter alone, to be queued ahead of this one

    def add(self, sequence: Sequence, first: int, count: int) -> None:
        step, seat = self.step, sequence.seat
        if first < len(sequence.tokens):
            step.ids += sequence.tokens[first : first + count]
        else:
            step.fed.append(len(step.seats))
            step.ids.append(0)
        for group, block, page in sequence.holding.announce():
            step.entries.append((group, seat, block, page))
        step.seats.append(seat)
        step.firsts.append(first)
        step.counts.append(count)
        self.sequences.append(sequence)

    def draw(self, sequence: Sequence, drafts: list[int]) -> None:
        """Draw after the sequence that was added last, and after each of some drafts."""
        step = self.step
        if sequence.reply.mask:
            masks = [sequence.reply.mask, *sequence.guess.masks[: len(drafts)]]
            step.masks += enumerate(masks, len(step.drafts) + sum(step.drafts))
        step.drawing.append(len(step.seats) - 1)
        step.drafts.append(len(drafts))
        step.ids += drafts
        step.counts[-1] += len(drafts)

    def go_on(self, sequence: Sequence) -> None:
        """A routine step of one token: `add` and `draw` in short, as most of a batch takes it."""
        step, index = self.step, len(self.sequences)
        if sequence.draws_in_flight:
            step.fed.append(index)
        step.ids.append(0 if sequence.draws_in_flight else sequence.tokens[-1])
        step.seats.append(sequence.seat)
        step.firsts.append(sequence.scheduled)
        step.counts.append(1)
        step.drawing.append(index)
        step.drafts.append(0)
        self.sequences.append(sequence)
        sequence.scheduled += 1
        sequence.draws_in_flight += 1

    def outcomes(self, tokens: list[int]) -> Iterator[tuple[Sequence, Items[int], int]]:
        """Each drawing sequence, its draws that count, and how many drafts it tried."""
        step, row = self.step, 0
        if not any(step.drafts):
            for row, index in enumerate(step.drawing):
                yield self.sequences[index], (row,), 0
            return
        ends = list(itertools.accumulate(step.counts))
        for index, tried in zip(step.drawing, step.drafts, strict=True):
            accepted, first_draft = 0, ends[index] - tried
            while accepted < tried and tokens[row + accepted] == step.ids[first_draft + accepted]:
                accepted += 1
            yield self.sequences[index], range(row, row + accepted + 1), tried
            row += tried + 1

    def proposals(self, tokens: list[int]) -> list[list[int]]:
        """What the drafter gave, by sequence."""
        wishes, given = self.step.proposing, iter(tokens)
        found: list[list[int]] = [[] for _ in wishes]
        for place in range(max(wishes)):
            for own, wanted in zip(found, wishes, strict=True):
                if place < wanted:
                    own.append(next(given))
        return found
