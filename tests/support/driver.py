"""Run a Decoder without the engine, on pages scattered through a pool that is full of NaN."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch
from torch.distributed import HashStore

from kvspan.cache.groups import PAGE_UNIT, build_groups
from kvspan.cache.storage import KVStorage
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels.interface import ForwardBatch
from kvspan.kernels.mesh import join_mesh
from kvspan.kernels.reference import TorchOps
from kvspan.models.decoder import Decoder
from kvspan.models.loading.source import ModelSource, open_model
from kvspan.models.spec.parallel import check_parallel_config
from support.zoo import reference_logprobs

SEATS, MAX_LENGTH = 4, 160


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 400), k=count)


def scattered_storage(groups, ops, seats=SEATS, max_length=MAX_LENGTH, rank=0):
    """Every seat owns all its pages, in no order."""
    wanted = [
        (index, seat, block)
        for index, group in enumerate(groups)
        for seat in range(seats)
        for block in group.blocks(0, max_length)
    ]
    random.Random(0).shuffle(wanted)
    size = sum(groups[index].page_bytes for index, _, _ in wanted)
    storage = KVStorage(groups, size, seats, max_length, ops, rank)
    storage.pool.fill_(0xFF)
    page = 0
    for index, seat, block in wanted:
        storage.block_tables[index][seat, block] = page
        page += groups[index].page_bytes // PAGE_UNIT
    return storage


def make_batch(spans, device="cpu"):
    """From the (seat, first position, tokens) of each sequence."""

    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    return ForwardBatch(
        positions=int32(first + i for _, first, count in spans for i in range(count)),
        token_req_slots=int32(seat for seat, _, count in spans for _ in range(count)),
        query_start_loc=int32(itertools.accumulate((count for _, _, count in spans), initial=0)),
        req_slots=int32(seat for seat, _, _ in spans),
        max_query_len=max(count for _, _, count in spans),
    )


class Driver:
    """One rank, of a folder or a Source."""

    def __init__(self, model, dtype="float32", ops=None, block_size=16, mesh=None):
        self.source = model if isinstance(model, ModelSource) else open_model(str(model), dtype)
        self.ops = ops or TorchOps(getattr(torch, self.source.dtype))
        place = mesh.rank_info if mesh else ParallelConfig(len(self.source.caches)).rank_info(0)
        groups = build_groups(self.source.caches, block_size, place.parallel)
        self.storage = scattered_storage(groups, self.ops, rank=place.rank)
        sizes = 2 * MAX_LENGTH, MAX_LENGTH
        self.decoder = Decoder(self.source, self.ops, self.storage, *sizes, mesh)
        self.last = place.stage == place.parallel.pp - 1

    def step(self, *chunks):
        """Each chunk is (seat, first position, ids). Gives the logprobs after each of its ids."""
        device = self.ops.device
        batch = make_batch([(seat, first, len(ids)) for seat, first, ids in chunks], device)
        ids = torch.tensor([i for *_, ids in chunks for i in ids], dtype=torch.int32, device=device)
        index = torch.arange(len(ids), dtype=torch.int32, device=device)
        logits = torch.empty(len(ids), self.source.spec.vocab_size, device=device)

        def run():
            self.decoder.forward(ids, batch)
            if self.last:
                self.decoder.logits(logits, index)

        self.ops.capture(run)()
        if not self.last:
            return None
        return logits.cpu().log_softmax(-1).split([len(ids) for *_, ids in chunks])


class Ranks:
    """A Driver for each rank of a layout, on a thread of its own. Use it in a `with`."""

    def __init__(self, model, ops=TorchOps, **layout):
        source = model if isinstance(model, ModelSource) else open_model(str(model), "float32")
        self.layout = ParallelConfig(len(source.caches), **layout)
        check_parallel_config(source.spec, self.layout)
        self.threads, store = ThreadPoolExecutor(self.layout.world_size), HashStore()
        self.meshes = self.each(
            lambda place: join_mesh(place, store, torch.device("cpu")), self.layout.rank_infos()
        )
        dtype = getattr(torch, source.dtype)
        self.drivers = [Driver(source, ops=ops(dtype), mesh=mesh) for mesh in self.meshes]

    def each(self, call, items):
        futures = [self.threads.submit(call, item) for item in items]
        for future in as_completed(futures, timeout=120):
            future.result()  # the first failure, for which the other ranks would wait
        return [future.result() for future in futures]

    def step(self, *chunks):
        results = self.each(lambda driver: driver.step(*chunks), self.drivers)
        first, *others = results[-self.layout.tp :]
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
        return first

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for mesh in self.meshes:
            mesh.close()
        self.threads.shutdown()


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
