"""Run a Decoder without the engine, on pages scattered through a pool that is full of NaN."""

import itertools
import random

import torch
from zoo import reference_logprobs

from kvspan.cache.groups import PAGE_UNIT, form_groups
from kvspan.cache.storage import Storage
from kvspan.kernels.interface import Batch
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
from kvspan.models.source import open_model

SEATS, MAX_LENGTH = 4, 160


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 400), k=count)


def scattered_storage(groups, ops, seats=SEATS, max_length=MAX_LENGTH):
    """Every seat owns all its pages, in no order."""
    wanted = [
        (index, seat, block)
        for index, group in enumerate(groups)
        for seat in range(seats)
        for block in group.blocks(0, max_length)
    ]
    random.Random(0).shuffle(wanted)
    size = sum(groups[index].page_bytes for index, _, _ in wanted)
    storage = Storage(groups, size, seats, max_length, ops)
    storage.pool.fill_(0xFF)
    page = 0
    for index, seat, block in wanted:
        storage.tables[index][seat, block] = page
        page += groups[index].page_bytes // PAGE_UNIT
    return storage


def make_batch(spans, device="cpu"):
    """From the (seat, first position, tokens) of each sequence."""

    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    return Batch(
        positions=int32(first + i for _, first, count in spans for i in range(count)),
        token_seats=int32(seat for seat, _, count in spans for _ in range(count)),
        starts=int32(itertools.accumulate((count for _, _, count in spans), initial=0)),
        seats=int32(seat for seat, _, _ in spans),
        longest=max(count for _, _, count in spans),
    )


class Driver:
    def __init__(self, folder, dtype="float32", ops=None, block_size=16):
        self.source = open_model(str(folder), dtype)
        self.ops = ops or TorchOps(getattr(torch, self.source.dtype))
        self.storage = scattered_storage(form_groups(self.source.caches, block_size), self.ops)
        self.decoder = Decoder(self.source, self.ops, self.storage, 2 * MAX_LENGTH, MAX_LENGTH)

    def step(self, *chunks):
        """Each chunk is (seat, first position, ids). Gives the logprobs after each of its ids."""
        device = self.ops.device
        batch = make_batch([(seat, first, len(ids)) for seat, first, ids in chunks], device)
        ids = torch.tensor([i for *_, ids in chunks for i in ids], dtype=torch.int32, device=device)
        index = torch.arange(len(ids), dtype=torch.int32, device=device)
        logits = torch.empty(len(ids), self.source.spec.vocab_size, device=device)

        def run():
            self.decoder.forward(ids, batch)
            self.decoder.logits(logits, index)

        self.ops.capture(run)()
        return logits.cpu().log_softmax(-1).split([len(ids) for *_, ids in chunks])


# Three sequences' tokens in each step: fresh beside resumed, chunks beside single tokens.
SCHEDULE = [(37, 0, 1), (1, 70, 1), (2, 1, 1), (30, 1, 0), (1, 1, 1), (1, 0, 19)]


def largest_error(driver, folder, schedule=SCHEDULE):
    """The most that any logprob differs from transformers'. Every step also has padding."""
    texts = [
        token_ids(sum(counts), seed) for seed, counts in enumerate(zip(*schedule, strict=True))
    ]
    found, done = [[] for _ in texts], [0] * len(texts)
    for counts in schedule:
        running = [seat for seat, count in enumerate(counts) if count]
        chunks = [(s, done[s], texts[s][done[s] : done[s] + counts[s]]) for s in running]
        for seat, logprobs in zip(running, driver.step(*chunks, (-1, 0, [0])), strict=False):
            found[seat].append(logprobs)
            done[seat] += counts[seat]
    expected = torch.cat([reference_logprobs(folder, text) for text in texts])
    return float((torch.cat([rows for pieces in found for rows in pieces]) - expected).abs().max())
