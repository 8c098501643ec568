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

MAX_RUNNING = 4
MAX_LENGTH = 160


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(3, 400), k=count)


def scattered_storage(groups, ops, max_running=MAX_RUNNING, max_length=MAX_LENGTH, rank=0):
    """Build a KVStorage in which every request slot owns all its pages, in random order."""
    entries = [
        (index, req_slot, block)
        for index, group in enumerate(groups)
        for req_slot in range(max_running)
        for block in group.blocks(0, max_length)
    ]
    random.Random(0).shuffle(entries)
    size = sum(groups[index].page_bytes for index, _, _ in entries)
    storage = KVStorage(
        groups, size, max_running=max_running, max_length=max_length, ops=ops, rank=rank
    )
    storage.pool.fill_(0xFF)
    page = 0
    for index, req_slot, block in entries:
        storage.block_tables[index][req_slot, block] = page
        page += groups[index].page_bytes // PAGE_UNIT
    return storage


def make_batch(spans, device="cpu"):
    """Build a ForwardBatch from each sequence's (request slot, first position, token count)."""

    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32, device=device)

    return ForwardBatch(
        positions=int32(first + i for _, first, count in spans for i in range(count)),
        token_req_slots=int32(req_slot for req_slot, _, count in spans for _ in range(count)),
        query_start_loc=int32(itertools.accumulate((count for _, _, count in spans), initial=0)),
        req_slots=int32(req_slot for req_slot, _, _ in spans),
        max_query_len=max(count for _, _, count in spans),
    )


class Driver:
    """Runs one rank of a model, which is given as a folder or as a ModelSource."""

    def __init__(self, model, dtype="float32", ops=None, block_size=16, mesh=None):
        self.source = model if isinstance(model, ModelSource) else open_model(str(model), dtype)
        self.ops = ops or TorchOps(getattr(torch, self.source.dtype))
        rank_info = mesh.rank_info if mesh else ParallelConfig(len(self.source.caches)).rank_info(0)
        groups = build_groups(self.source.caches, block_size, rank_info.parallel)
        self.storage = scattered_storage(groups, self.ops, rank=rank_info.rank)
        self.decoder = Decoder(
            self.source,
            self.ops,
            self.storage,
            max_batch_tokens=2 * MAX_LENGTH,
            max_model_len=MAX_LENGTH,
            mesh=mesh,
        )
        self.is_last_stage = rank_info.stage == rank_info.parallel.pp - 1

    def step(self, *chunks):
        """Run (request slot, first position, ids) chunks, and return the logprobs after each id."""
        device = self.ops.device
        batch = make_batch([(req_slot, first, len(ids)) for req_slot, first, ids in chunks], device)
        flat_ids = [token for *_, ids in chunks for token in ids]
        input_ids = torch.tensor(flat_ids, dtype=torch.int32, device=device)
        logits_indices = torch.arange(len(flat_ids), dtype=torch.int32, device=device)
        logits = torch.empty(len(flat_ids), self.source.spec.vocab_size, device=device)

        def run():
            self.decoder.forward(input_ids, batch)
            if self.is_last_stage:
                self.decoder.logits(logits, logits_indices)

        self.ops.capture(run)()
        if not self.is_last_stage:
            return None
        return logits.cpu().log_softmax(-1).split([len(ids) for *_, ids in chunks])


class Ranks:
    """Runs a Driver for each rank of a layout, each on its own thread. Use it in a `with`."""

    def __init__(self, model, ops=TorchOps, **sizes):
        source = model if isinstance(model, ModelSource) else open_model(str(model), "float32")
        self.parallel = ParallelConfig(len(source.caches), **sizes)
        check_parallel_config(source.spec, self.parallel)
        self.threads = ThreadPoolExecutor(self.parallel.world_size)
        store = HashStore()
        self.meshes = self.each(
            lambda rank_info: join_mesh(rank_info, store, torch.device("cpu")),
            self.parallel.rank_infos(),
        )
        dtype = getattr(torch, source.dtype)
        self.drivers = [Driver(source, ops=ops(dtype), mesh=mesh) for mesh in self.meshes]

    def each(self, call, items):
        """Call a function on all items at once, one thread each, and return the results."""
        futures = [self.threads.submit(call, item) for item in items]
        for future in as_completed(futures, timeout=120):
            future.result()  # Raise the first failure, since the other ranks would wait for good.
        return [future.result() for future in futures]

    def step(self, *chunks):
        results = self.each(lambda driver: driver.step(*chunks), self.drivers)
        first, *others = results[-self.parallel.tp :]
        for other in others:
            torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)
        return first

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for mesh in self.meshes:
            mesh.close()
        self.threads.shutdown()


# The token counts of three sequences in each step. The steps mix fresh sequences with resumed ones,
# and chunks with single tokens.
SCHEDULE = [(37, 0, 1), (1, 70, 1), (2, 1, 1), (30, 1, 0), (1, 1, 1), (1, 0, 19)]


def scheduled_texts(schedule=SCHEDULE):
    return [token_ids(sum(counts), seed) for seed, counts in enumerate(zip(*schedule, strict=True))]


def largest_error(driver, folder, schedule=SCHEDULE):
    """Return the largest difference of any logprob from transformers'."""
    expected = torch.cat([reference_logprobs(folder, text) for text in scheduled_texts(schedule)])
    return float((run_schedule(driver, schedule) - expected).abs().max())


def run_schedule(driver, schedule=SCHEDULE):
    """Return the logprobs after every token of `scheduled_texts`. Every step has padding."""
    texts = scheduled_texts(schedule)
    logprobs = [[] for _ in texts]
    num_computed = [0] * len(texts)
    padding = (-1, 0, [0])
    for counts in schedule:
        running = [req_slot for req_slot, count in enumerate(counts) if count]
        chunks = []
        for req_slot in running:
            start = num_computed[req_slot]
            chunks.append((req_slot, start, texts[req_slot][start : start + counts[req_slot]]))
            num_computed[req_slot] += counts[req_slot]
        for req_slot, rows in zip(running, driver.step(*chunks, padding), strict=False):
            logprobs[req_slot].append(rows)
    return torch.cat([rows for pieces in logprobs for rows in pieces])
