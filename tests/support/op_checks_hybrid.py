"""Checks of the recurrent, expert and latent ops, and of DCP and fp8 caches, against TorchOps.

Inputs and caches are built to catch stray accesses, as in op_checks.py. `steps` always holds each
sequence's (start, stop), or None for padding.
"""

from dataclasses import dataclass, fields, is_dataclass, replace

import torch

from kvspan.cache.save_points import MAX_STEP_SAVES
from kvspan.core.parallel import local_seq_len
from kvspan.kernels.interface import Convolution, PagedCache
from kvspan.kernels.parameters import (
    DecayArgs,
    HyperConnectionArgs,
    PoolingArgs,
    RoutingArgs,
    SparseSelection,
)
from kvspan.kernels.reference import TorchOps
from support.op_checks import (
    CAUSAL,
    WILD_PAGE,
    assert_matches,
    bits,
    host,
    ints,
    make_batch,
    make_pages,
    noise,
    sliced,
)

FP8 = torch.float8_e4m3fn


def moved(value, device):
    """Copy a tensor, or a dataclass of tensors, to a device. Other values are returned as is."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if is_dataclass(value):
        parts = {f.name: moved(getattr(value, f.name), device) for f in fields(value)}
        return replace(value, **parts)
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def run_both(ops, name, *arguments):
    """Run an op, and the reference on copies of its arguments. Returns those copies afterwards."""
    copies = [moved(argument, "cpu") for argument in arguments]
    for index, copy in enumerate(copies):
        if isinstance(copy, torch.Tensor) and copy.is_floating_point():
            copies[index] = copy.float()
    getattr(TorchOps(ops.dtype), name)(*copies)
    getattr(ops, name)(*arguments)
    return copies


def batch_of(ops, steps):
    req_slots = iter(range(len(steps)))
    spans = [(next(req_slots), *step) if step else (-1, 0, 1) for step in steps]
    return make_batch(spans, ops.device)


def saving_batch_of(ops, steps):
    """Make a batch that saves states near each sequence's ends, and in and between chunks of 16."""
    rows = []
    for step in steps:
        length = step[1] - step[0] if step else 0
        offsets = sorted({n for n in (1, 2, 16, 21, 26, length - 1) if 0 < n < length})
        rows.append(offsets + [0] * (MAX_STEP_SAVES - len(offsets)))
    return replace(batch_of(ops, steps), save_offsets=ints(rows, ops.device))


def ends(steps):
    return [step[1] for step in steps if step]


def clear_padding(batch, *outs):
    for out in outs:
        out[(batch.token_req_slots < 0).to(out.device)] = 0


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(
        host(actual), host(expected), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def assert_same_bits(cache, expected):
    assert torch.equal(bits(cache.data), bits(expected.data))
    assert cache.scales is None or torch.equal(bits(cache.scales), bits(expected.scales))


@dataclass(frozen=True)
class CacheFormat:
    """The dtype, page size and DCP share of a cached tensor."""

    dtype: torch.dtype = torch.float32
    block: int = 16  # rows in a page
    dcp_rank: int = 0
    dcp_size: int = 1

    def empty(self, ops, name, heads, width, lengths):
        """Make a cache with shuffled pages for `lengths` tokens. Equal lengths get equal tables."""
        rows = [int(local_seq_len(length, self.dcp_rank, self.dcp_size)) for length in lengths]
        blocks = [-(-count // self.block) for count in rows]
        order = iter(noise(sum(blocks) + 1).argsort().tolist())
        table = torch.full((len(blocks), max(blocks) + 1), WILD_PAGE).int()
        for req_slot, count in enumerate(blocks):
            table[req_slot, :count] = ints([next(order) for _ in range(count)])
        shape = (sum(blocks) + 1, 2, heads, self.block)
        data = make_pages(ops, name, (*shape, width), self.dtype)[:, 1]
        scales = make_pages(ops, "", (*shape, 1), torch.float32)[:, 1]
        table = table.to(ops.device)
        return PagedCache(
            data=data,
            block_table=table,
            scales=scales if self.dtype == FP8 else None,
            dcp_rank=self.dcp_rank,
            dcp_size=self.dcp_size,
        )

    def filled(self, ops, name, heads, width, lengths, seed=0):
        """Make a cache of random rows of varying magnitude, and check `store` while filling it."""
        cache = self.empty(ops, name, heads, width, lengths)
        batch = batch_of(ops, [None, *((0, length) for length in lengths)])
        shape = (len(batch.positions), heads)
        x = noise(*shape, width, seed=seed) * noise(*shape, 1, seed=seed + 50).sigmoid() * 2
        assert_same_bits(cache, run_both(ops, "store", cache, sliced(ops, x), batch)[0])
        return cache


def make_states(ops, heads, width, dtype, steps):
    """Make each sequence's state: noise if it resumes, NaN if it starts. Other pages are NaN."""
    unpadded = [step for step in steps if step]
    num_blocks = [1 + MAX_STEP_SAVES] * len(unpadded)
    states = CacheFormat(dtype, block=1).empty(ops, "", heads, width, num_blocks)
    for req_slot, (start, _) in enumerate(unpadded):
        if start:
            page = int(states.block_table[req_slot, 0])
            states.data[page] = noise(heads, 1, width, seed=req_slot).to(states.data)
    return states


def check_causal_conv1d(ops, steps, heads=2, size=16, taps=4, bias=False, dtype=torch.float32):
    """`dtype` is that of the convolution's state."""
    batch = saving_batch_of(ops, steps)
    conv_state = make_states(ops, heads, (taps - 1) * size, dtype, steps)
    shape = (len(batch.positions), heads, size)
    out = sliced(ops, torch.zeros(shape))
    x = sliced(ops, noise(*shape))
    weights = noise(taps, heads, size, seed=1).to(ops.device)
    bias_values = noise(heads, size, seed=2).to(ops.device) if bias else None
    expected = run_both(ops, "causal_conv1d", out, x, weights, bias_values, conv_state, batch)
    clear_padding(batch, out)
    assert_matches(out, expected[0])
    assert_same_bits(conv_state, expected[4])


def check_causal_conv1d_many(ops, steps, shapes, taps=4):
    """`shapes` holds each convolution's (heads, head size)."""
    batch = saving_batch_of(ops, steps)
    convolutions = []
    for seed, (heads, size) in enumerate(shapes):
        shape = (len(batch.positions), heads, size)
        conv = Convolution(
            out=sliced(ops, torch.zeros(shape)),
            x=sliced(ops, noise(*shape, seed=seed)),
            taps=noise(taps, heads, size, seed=seed + 10).to(ops.device),
            bias=None,
            state=make_states(ops, heads, (taps - 1) * size, ops.dtype, steps),
        )
        convolutions.append(conv)
    expected, _ = run_both(ops, "causal_conv1d_many", convolutions, batch)
    for conv, reference in zip(convolutions, expected, strict=True):
        clear_padding(batch, conv.out)
        assert_matches(conv.out, host(reference.out))
        assert_same_bits(conv.state, reference.state)


@dataclass(frozen=True)
class RecurrenceShape:
    """The shape of a recurrent layer."""

    op: str = "gated_delta"  # or selective_scan
    heads: int = 4
    key_heads: int = 2
    key_size: int = 16
    size: int = 32
    by_row: bool = False  # each row of a state has its own decay
    floor: float = 0.0

    def inputs(self, tokens):
        """Make queries, keys, values, forget and (delta rule) beta. Some decays are extreme."""
        shape = (tokens, self.key_heads, self.key_size)
        queries, keys = (noise(*shape, seed=seed) * self.key_size**-0.5 for seed in (1, 2))
        forget = 2 * noise(tokens, self.heads, self.key_size if self.by_row else 1, seed=3)
        inputs = [queries, keys, noise(tokens, self.heads, self.size, seed=4), forget]
        forget[3::11, -1] = -200
        if self.op == "selective_scan":
            return inputs
        forget[5::11, 0] = 200
        return [*inputs, 2 * noise(tokens, self.heads, seed=5)]

    def parameters(self, ops):
        """The arguments between the inputs and the state."""
        rate = (1.5 * noise(self.heads, seed=6) - 2).exp()
        bias = noise(self.heads, self.key_size if self.by_row else 1, seed=7)
        skip = [noise(self.heads, seed=8)] if self.op == "selective_scan" else []
        return [moved(part, ops.device) for part in (*skip, DecayArgs(rate, bias, self.floor))]

    def state(self, ops, steps):
        return make_states(ops, self.heads, self.key_size * self.size, torch.float32, steps)


def check_recurrence(ops, layer, steps):
    """Check `gated_delta` or `selective_scan`."""
    batch = saving_batch_of(ops, steps)
    state = layer.state(ops, steps)
    inputs = [sliced(ops, x) for x in layer.inputs(len(batch.positions))]
    out = sliced(ops, torch.zeros(inputs[2].shape))
    expected = run_both(ops, layer.op, out, *inputs, *layer.parameters(ops), state, batch)
    clear_padding(batch, out)
    assert_matches(out, expected[0])
    assert_close(state.data, expected[-2].data, max(2e-5, 2 * torch.finfo(out.dtype).eps))


def check_grouped_matmul(
    ops, tokens, outputs, inputs, members=5, chosen=2, bias=False, shared=False
):
    """`chosen=None` uses every expert. With `shared`, a token's experts all get the same input."""
    matrices = noise(members, outputs, inputs, seed=1) / inputs**0.5
    biases = noise(members, outputs, seed=2) if bias else [None] * members
    count = chosen or members
    # The first experts are the most popular, and with few tokens some are never chosen.
    ranks = noise(tokens, members, seed=3) + torch.linspace(0, 2, members)
    topk_ids = ranks.argsort()[:, :chosen].int().contiguous() if chosen else None
    x = sliced(ops, noise(tokens, 1 if shared else count, inputs)).expand(-1, count, -1)
    out = sliced(ops, torch.zeros(tokens, count, outputs))
    expected = host(out)
    for backend, result, source in ((TorchOps(ops.dtype), expected, host(x)), (ops, out, x)):
        stack = backend.stack([backend.pack(*pair) for pair in zip(matrices, biases, strict=True)])
        backend.grouped_matmul(result, source, stack, moved(topk_ids, backend.device))
    assert_matches(out, expected)


def check_route(ops, routing, tokens=9, experts=16, chosen=3):
    """Check `route` on smooth logits, on tied ones, and on the NaN that padding may have."""
    smooth = 2 * noise(tokens, experts)
    routing = moved(routing, ops.device)
    topk_ids = torch.zeros(tokens, chosen, dtype=torch.int32, device=ops.device)
    topk_weights = torch.zeros(tokens, chosen, device=ops.device)
    # Sums of rounded scores tie or not by chance, so groups get only smooth logits.
    cases = [smooth] if routing.num_groups > 1 else [smooth, smooth.round()]
    for logits in cases:
        logits = sliced(ops, logits, torch.float32)
        expected = run_both(ops, "route", topk_ids, topk_weights, logits, routing)
        assert topk_ids.tolist() == expected[0].tolist()
        assert_close(topk_weights, expected[1])
    smooth[0::3] = torch.nan
    smooth[1::3, 1:] = -torch.inf
    smooth[2::3, ::2] = torch.nan
    ops.route(topk_ids, topk_weights, sliced(ops, smooth, torch.float32), routing)
    assert all(len(set(row) & set(range(experts))) == chosen for row in topk_ids.tolist())


def check_shared_expert(ops, tokens=3, experts=6, chosen=2):
    """Check that a shared expert only adds a last column to what `route` gives without it."""
    logits = sliced(ops, noise(tokens, experts + 1), torch.float32)
    routing = RoutingArgs("softmax", scale=2.5, local_experts=range(1, 5))

    def route(num_ids, num_weights, num_logits, shared_expert):
        topk_ids = torch.zeros(tokens, num_ids, dtype=torch.int32, device=ops.device)
        topk_weights = torch.zeros(tokens, num_weights, device=ops.device)
        options = replace(routing, shared_expert=shared_expert)
        ops.route(topk_ids, topk_weights, logits[:, :num_logits], options)
        return topk_ids.tolist(), topk_weights.cpu()

    routed_ids, routed_weights = route(chosen, chosen, experts, None)
    ids, weights = route(chosen + 1, chosen + 1, experts + 1, "gated")
    assert ids == [[*row, 4] for row in routed_ids]
    assert_close(weights, torch.cat([routed_weights, host(logits)[:, -1:].sigmoid()], 1))
    ids, weights = route(chosen, chosen + 1, experts, "ungated")
    assert ids == routed_ids
    assert_close(weights, torch.cat([routed_weights, torch.ones(tokens, 1)], 1))


def check_local_experts(ops, tokens=5, size=40):
    """Run a rank's share of an MoE block, through buffers whose unused rows hold NaN."""
    matrices = noise(7, size, size, seed=1) / size**0.5
    logits = noise(tokens, 7, seed=2)
    logits[0, 2:5] = -9  # the first token chooses no local expert
    x = noise(tokens, 1, size, seed=3).to(ops.dtype).float()
    scores, chosen = logits.softmax(-1).topk(3)
    is_local = (chosen >= 2) & (chosen < 5)
    terms = (matrices.to(ops.dtype).float()[chosen] @ x[..., None])[..., 0]
    expected = (scores * is_local)[:, None] @ terms

    stack = ops.stack([ops.pack(matrix) for matrix in matrices[2:5]])
    routing = RoutingArgs("softmax", renormalise=False, local_experts=range(2, 5))
    for count in (1, tokens):
        topk_ids = torch.zeros(count, 3, dtype=torch.int32, device=ops.device)
        topk_weights = torch.zeros(count, 3, device=ops.device)
        outputs = sliced(ops, torch.full((count, 3, size), torch.nan))
        out = sliced(ops, torch.ones(count, 1, size))
        ops.route(topk_ids, topk_weights, sliced(ops, logits[:count], torch.float32), routing)
        ops.grouped_matmul(
            outputs, sliced(ops, x[:count]).expand(-1, 3, -1), stack, topk_ids, 3 / 7
        )
        ops.weighted_sum(out, outputs, topk_weights[:, None])
        assert topk_ids.tolist() == torch.where(is_local, chosen - 2, -1)[:count].tolist()
        assert outputs.isnan().all(-1).tolist() == (~is_local[:count]).tolist()
        assert_close(out, expected[:count], max(2e-5, 4 * torch.finfo(out.dtype).eps))


def check_weighted_sum(ops, tokens, outputs, inputs, size, add=False):
    out = sliced(ops, noise(tokens, outputs, size))
    x = noise(tokens, inputs, size, seed=1)
    weights = sliced(ops, noise(tokens, outputs, inputs, seed=2), torch.float32)
    assert_matches(out, run_both(ops, "weighted_sum", out, sliced(ops, x), weights, add)[0])


def check_hyper_connection_weights(ops, tokens, streams, iterations):
    width = (2 + streams) * streams
    params = HyperConnectionArgs(noise(width, seed=1), noise(width, seed=2), iterations, 1e-3)
    read = torch.zeros(tokens, streams)
    carry = torch.zeros(tokens, streams, streams + 1)
    logits = 2 * noise(tokens, width)
    logits[0] *= 100
    arguments = [moved(part, ops.device) for part in (read, carry, logits, params)]
    expected = run_both(ops, "hyper_connection_weights", *arguments)
    for actual, reference in zip(arguments[:2], expected, strict=False):
        assert_close(actual, reference)


def _check_attending(ops, name, batch, heads, size, *arguments):
    """`arguments` are those between `out` and `lse`."""
    out = sliced(ops, torch.ones(len(batch.positions), heads, size))
    lse = torch.ones(out.shape[:2], device=ops.device)
    expected, *_, expected_lse = run_both(ops, name, out, *arguments, lse)
    clear_padding(batch, out, lse, expected, expected_lse)
    assert_matches(out, expected)
    assert_close(lse, expected_lse, max(2e-5, 2 * torch.finfo(out.dtype).eps))


def check_attend(ops, cache, steps, heads=4, kv_heads=2, size=16, sinks=False, mask=CAUSAL):
    """Check `store`, and `attend` with its log-sum-exp."""
    keys = cache.filled(ops, "key", kv_heads, size, ends(steps))
    values = replace(
        cache.filled(ops, "value", kv_heads, size, ends(steps), 1), block_table=keys.block_table
    )
    batch = batch_of(ops, steps)
    queries = sliced(ops, 2 * noise(len(batch.positions), heads, size, seed=2))
    sinks = 3 * noise(heads, seed=3).to(ops.device) if sinks else None
    arguments = (queries, keys, values, batch, size**-0.5, mask, sinks)
    _check_attending(ops, "attend", batch, heads, size, *arguments)


def check_attend_within_images(ops, cache, mask=CAUSAL):
    """Check `attend` with `visible_ends`. The last sequence resumes inside an image."""
    steps = [(0, 30), None, (7, 8), (250, 275)]
    keys = cache.filled(ops, "key", 1, 16, ends(steps))
    values = replace(
        cache.filled(ops, "value", 1, 16, ends(steps), 1), block_table=keys.block_table
    )
    batch = batch_of(ops, steps)
    visible_ends = batch.positions + 1
    for first, stop, end in [(2, 21, 21), (23, 30, 30), (32, 52, 270)]:
        visible_ends[first:stop] = end
    batch = replace(batch, visible_ends=visible_ends)
    queries = sliced(ops, 2 * noise(len(batch.positions), 3, 16, seed=2))
    _check_attending(ops, "attend", batch, 3, 16, queries, keys, values, batch, 0.25, mask, None)


def choose_pools(positions, size, count):
    """Make a random selection, in which a token's choice depends only on its position."""
    pools = torch.full((len(positions), count), -1, dtype=torch.int32)
    for token, position in enumerate(positions.tolist()):
        best = noise((position + 1) // size, seed=position).argsort()[:count]
        pools[token, : len(best)] = best.sort().values
    return SparseSelection(pools.to(positions.device), size)


def check_attend_latent(ops, cache, steps, heads=4, size=32, extra=16, pools=None):
    """Check `store` and `attend_latent`. `pools` is a sparse selection's (pool size, count)."""
    latents = cache.filled(ops, "latent", 1, size + extra, ends(steps))
    batch = batch_of(ops, steps)
    shape = (len(batch.positions), heads)
    queries = sliced(ops, 2 * noise(*shape, size, seed=1))
    rope_queries = sliced(ops, 2 * noise(*shape, extra, seed=2)) if extra else None
    selection = choose_pools(batch.positions, *pools) if pools else None
    arguments = (queries, rope_queries, latents, batch, (size + extra) ** -0.5, selection)
    _check_attending(ops, "attend_latent", batch, heads, size, *arguments)


def check_store_fp8(ops, name, size=64):
    """Check every tie between two fp8 values and its neighbours, and zero, tiny and huge rows."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % (size - 1))])
    rows = torch.nn.functional.pad(values.view(-1, size - 1), (0, 1), value=448)
    extremes = noise(4, size) * torch.tensor([[0], [1e-35], [1e-28], [1e30]])
    x = torch.cat([rows, rows * 0.37, extremes])[:, None]
    cache = CacheFormat(FP8).empty(ops, name, 1, size, [len(x)])
    batch = batch_of(ops, [(0, len(x))])
    assert_same_bits(cache, run_both(ops, "store", cache, sliced(ops, x, torch.float32), batch)[0])


def check_pool_keys(ops, steps, pool=4, size=16, block=4, dtype=torch.float32):
    """`block` is the number of rows in a page of pooled keys."""
    lengths = ends(steps)
    keys = CacheFormat(dtype).filled(ops, "index_key", 1, size, lengths)
    gates = replace(
        CacheFormat(dtype).filled(ops, "index_gate", 1, size, lengths, 1),
        block_table=keys.block_table,
    )
    pooled = CacheFormat(dtype, block).empty(
        ops, "pooled_key", 1, size, [n // pool for n in lengths]
    )
    pooling = PoolingArgs(noise(size, seed=2), noise(size, seed=3), 0.01, noise(pool, size, seed=4))
    arguments = (pooled, keys, gates, moved(pooling, ops.device), batch_of(ops, steps))
    expected = run_both(ops, "pool_keys", *arguments)[0]
    assert_close(pooled.data, expected.data, max(2e-5, 2 * torch.finfo(dtype).eps))


def check_select_pools(ops, steps, pool=4, count=5, heads=3, size=16, block=4, dtype=torch.float32):
    """Inputs are small whole numbers, so that scores are exact in any order, and often tie."""
    lengths = [length // pool for length in ends(steps)]
    pooled = CacheFormat(dtype, block).empty(ops, "pooled_key", 1, size, lengths)
    for req_slot, length in enumerate(lengths):
        rows = torch.arange(length, device=ops.device)
        keys = noise(length, size, seed=req_slot).round().to(pooled.data)
        pooled.data[pooled.block_table[req_slot, rows // block], 0, rows % block] = keys
    batch = batch_of(ops, steps)
    tokens = len(batch.positions)
    queries = sliced(ops, noise(tokens, heads, size, seed=11).round())
    weights = sliced(ops, (2 * noise(tokens, heads, seed=12)).round(), torch.float32)
    out = torch.full((tokens, count), -7, dtype=torch.int32, device=ops.device)
    expected = run_both(ops, "select_pools", out, queries, weights, pooled, pool, batch)[0]
    clear_padding(batch, out, expected)
    assert out.tolist() == expected.tolist()
