"""Watches what a worker's drafter computes."""

import collections
import itertools

import torch


class Spy:
    """Records each proposal of a worker, as its text and the logits that its drafts came from.

    A random draft is hardly ever right. So if an answer is among `texts`, some of its own tokens
    replace the drafts, and the next block then reads rows that a verify step cached.
    """

    def __init__(self, worker, texts=()):
        self.proposals = []
        self._texts = texts
        self._num_right = itertools.cycle((2, 0, 3, 1))
        self._logits = collections.defaultdict(dict)
        sampler = worker.ranks[-1].runner._sampler
        speculator = worker.worker.scheduler.speculator
        self._sample_drafts = sampler.sample_drafts
        self._on_proposed = speculator.on_proposed
        sampler.sample_drafts = self.sample_drafts
        speculator.on_proposed = self.on_proposed

    def sample_drafts(self, logits, rows):
        for values, row in zip(logits, rows, strict=True):
            self._logits[row.req_slot][row.position] = values.clone()
        return self._sample_drafts(logits, rows)

    def on_proposed(self, request, drafts):
        text = list(request.tokens)
        if request.spec.base is not None:  # or it was preempted meanwhile
            rows = self._logits[request.req_slot]
            logits = torch.stack([rows.pop(len(text) + index) for index in range(len(drafts))])
            assert request.sampling.temperature or drafts == logits.argmax(1).tolist()
            self.proposals.append((text, logits))
        for known in self._texts:
            if known[: len(text)] == text:
                right = known[len(text) :][: min(next(self._num_right), len(drafts))]
                drafts = right + drafts[len(right) :]
        self._on_proposed(request, drafts)
