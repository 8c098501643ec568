"""Checks of the recurrent, expert and latent ops, and of split and fp8 caches, against TorchOps.

As in op_checks.py, inputs are slices of wider buffers, unused cache holds NaN, and unused table
entries are wild. `steps` holds each sequence's (first position, end), or None to pad.
"""

from dataclasses import dataclass, fields, is_dataclass, replace

import torch

from kvspan.core.parallel import local_seq_len
from kvspan.kernels.interface import PagedCache
from kvspan.kernels.parameters import DecayArgs, HyperConnectionArgs, PoolingArgs, SparseSelection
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
    """A copy of a tensor, or of a dataclass of them, on a device. Anything else as it is."""
    if is_dataclass(value):
        parts = {f.name: moved(getattr(value, f.name), device) for f in fields(value)}
        return replace(value, **parts)
    return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value


def run_both(ops, name, *arguments):
    """Run an op, and the reference on copies. Returns the copies, as the reference left them."""
    copies = [moved(argument, "cpu") for argument in arguments]
    for index, copy in enumerate(copies):
        if isinstance(copy, torch.Tensor) and copy.is_floating_point():
            copies[index] = copy.float()
    getattr(TorchOps(ops.dtype), name)(*copies)
    getattr(ops, name)(*arguments)
    return copies


def batch_of(ops, steps):
    seats = iter(range(len(steps)))
    return make_batch([(next(seats), *step) if step else (-1, 0, 1) for step in steps], ops.device)


def ends(steps):
    return [step[1] for step in steps if step]


def clear_padding(batch, *outs):
    for out in outs:
        out[(batch.token_req_slots < 0).to(out.device)] = 0


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(
        host(found), host(expected), atol=tolerance, rtol=tolerance, equal_nan=True
    )


def assert_same_bits(cache, expected):
    assert torch.equal(bits(cache.data), bits(expected.data))
    assert cache.scales is None or torch.equal(bits(cache.scales), bits(expected.scales))


@dataclass(frozen=True)
class CacheFormat:
    """How a cached tensor is kept."""

    dtype: torch.dtype = torch.float32
    block: int = 16  # rows in a page
    dcp_rank: int = 0
    dcp_size: int = 1

    def empty(self, ops, name, heads, width, lengths):
        """Shuffled pages for each seat's first `length` tokens. Equal lengths give equal tables."""
        rows = [int(local_seq_len(length, self.dcp_rank, self.dcp_size)) for length in lengths]
        blocks = [-(-count // self.block) for count in rows]
        order = iter(noise(sum(blocks) + 1).argsort().tolist())
        table = torch.full((len(blocks), max(blocks) + 1), WILD_PAGE).int()
        for seat, count in enumerate(blocks):
            table[seat, :count] = ints([next(order) for _ in range(count)])
        shape = (sum(blocks) + 1, 2, heads, self.block)
        data = make_pages(ops, name, (*shape, width), self.dtype)[:, 1]
        scales = make_pages(ops, "", (*shape, 1), torch.float32)[:, 1]
        table = table.to(ops.device)
        return PagedCache(
            data, table, scales if self.dtype == FP8 else None, self.dcp_rank, self.dcp_size
        )

    def filled(self, ops, name, heads, width, lengths, seed=0):
        """Holds noise, in rows of differing size. Checks `store` on the way."""
        cache = self.empty(ops, name, heads, width, lengths)
        batch = batch_of(ops, [None, *((0, length) for length in lengths)])
        shape = (len(batch.positions), heads)
        x = noise(*shape, width, seed=seed) * noise(*shape, 1, seed=seed + 50).sigmoid() * 2
        assert_same_bits(cache, run_both(ops, "store", cache, sliced(ops, x), batch)[0])
        return cache


def make_states(ops, heads, width, dtype, steps):
    """One row for each sequence: noise if it resumes, NaN if it begins. One more is nobody's."""
    real = [step for step in steps if step]
    slots = CacheFormat(dtype, block=1).empty(ops, "", heads, width, [1] * len(real))
    for seat, (start, _) in enumerate(real):
        if start:
            slots.data[int(slots.block_table[seat, 0])] = noise(heads, 1, width, seed=seat).to(
                slots.data
            )
    return slots


def check_causal_conv1d(ops, steps, heads=2, size=16, taps=4, bias=False, dtype=torch.float32):
    """`dtype` is the tail's."""
    batch, tail = batch_of(ops, steps), make_states(ops, heads, (taps - 1) * size, dtype, steps)
    shape = (len(batch.positions), heads, size)
    out, x = sliced(ops, torch.zeros(shape)), sliced(ops, noise(*shape))
    weights = noise(taps, heads, size, seed=1).to(ops.device)
    offsets = noise(heads, size, seed=2).to(ops.device) if bias else None
    expected = run_both(ops, "convolve", out, x, weights, offsets, tail, batch)
    clear_padding(batch, out)
    assert_matches(out, expected[0])
    assert_same_bits(tail, expected[4])


@dataclass(frozen=True)
class RecurrenceShape:
    """The shape of a recurrent layer."""

    op: str = "gated_delta"  # or selective_scan
    heads: int = 4
    key_heads: int = 2
    key_size: int = 16
    size: int = 32
    by_row: bool = False  # each row of a state decays by itself
    floor: float = 0.0

    def inputs(self, tokens):
        """Queries, keys, values, forget, and for the delta rule, write. Some forget everything."""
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
    """`gated_delta` or `selective_scan`."""
    batch, state = batch_of(ops, steps), layer.state(ops, steps)
    inputs = [sliced(ops, x) for x in layer.inputs(len(batch.positions))]
    out = sliced(ops, torch.zeros(inputs[2].shape))
    expected = run_both(ops, layer.op, out, *inputs, *layer.parameters(ops), state, batch)
    clear_padding(batch, out)
    assert_matches(out, expected[0])
    assert_close(state.data, expected[-2].data, max(2e-5, 2 * torch.finfo(out.dtype).eps))


def check_grouped_matmul(
    ops, tokens, outputs, inputs, members=5, chosen=2, bias=False, shared=False
):
    """With `chosen` None there are no choices. If `shared`, a token has one input for them all."""
    matrices = noise(members, outputs, inputs, seed=1) / inputs**0.5
    biases = noise(members, outputs, seed=2) if bias else [None] * members
    count = chosen or members
    # The first members are the most popular, and with few tokens some are never chosen.
    ranks = noise(tokens, members, seed=3) + torch.linspace(0, 2, members)
    choices = ranks.argsort()[:, :chosen].int().contiguous() if chosen else None
    x = sliced(ops, noise(tokens, 1 if shared else count, inputs)).expand(-1, count, -1)
    out = sliced(ops, torch.zeros(tokens, count, outputs))
    expected = host(out)
    for each, into, given in ((TorchOps(ops.dtype), expected, host(x)), (ops, out, x)):
        stack = each.stack([each.pack(*pair) for pair in zip(matrices, biases, strict=True)])
        each.grouped_matmul(into, given, stack, moved(choices, each.device))
    assert_matches(out, expected)


def check_route(ops, routing, tokens=9, experts=16, chosen=3):
    """On smooth and on tied logits, and on those that padding may have."""
    smooth, routing = 2 * noise(tokens, experts), moved(routing, ops.device)
    choices = torch.zeros(tokens, chosen, dtype=torch.int32, device=ops.device)
    shares = torch.zeros(tokens, chosen, device=ops.device)
    # Sums of rounded scores tie or not by chance, so groups get only smooth logits.
    for logits in (smooth, smooth.round())[: 1 if routing.groups > 1 else 2]:
        logits = sliced(ops, logits, torch.float32)
        expected = run_both(ops, "route", choices, shares, logits, routing)
        assert choices.tolist() == expected[0].tolist()
        assert_close(shares, expected[1])
    smooth[0::3], smooth[1::3, 1:], smooth[2::3, ::2] = torch.nan, -torch.inf, torch.nan
    ops.route(choices, shares, sliced(ops, smooth, torch.float32), routing)
    assert all(len(set(row) & set(range(experts))) == chosen for row in choices.tolist())


def check_weighted_sum(ops, tokens, outputs, inputs, size, add=False):
    out, x = sliced(ops, noise(tokens, outputs, size)), noise(tokens, inputs, size, seed=1)
    shares = sliced(ops, noise(tokens, outputs, inputs, seed=2), torch.float32)
    assert_matches(out, run_both(ops, "mix", out, sliced(ops, x), shares, add)[0])


def check_hyper_connection_weights(ops, tokens, streams, iterations):
    width = (2 + streams) * streams
    balance = HyperConnectionArgs(noise(width, seed=1), noise(width, seed=2), iterations, 1e-3)
    read, carry = torch.zeros(tokens, streams), torch.zeros(tokens, streams, streams + 1)
    logits = 2 * noise(tokens, width)
    logits[0] *= 100
    arguments = [moved(part, ops.device) for part in (read, carry, logits, balance)]
    expected = run_both(ops, "weigh_streams", *arguments)
    for found, wanted in zip(arguments[:2], expected, strict=False):
        assert_close(found, wanted)


def _check_attending(ops, name, batch, heads, size, *arguments):
    """`arguments` are those between `out` and `totals`."""
    out = sliced(ops, torch.ones(len(batch.positions), heads, size))
    totals = torch.ones(out.shape[:2], device=ops.device)
    expected, *_, expected_totals = run_both(ops, name, out, *arguments, totals)
    clear_padding(batch, out, totals, expected, expected_totals)
    assert_matches(out, expected)
    assert_close(totals, expected_totals, max(2e-5, 2 * torch.finfo(out.dtype).eps))


def check_attend(ops, cache, steps, heads=4, kv_heads=2, size=16, sinks=False, mask=CAUSAL):
    """`store`, and `attend` with totals."""
    keys = cache.filled(ops, "key", kv_heads, size, ends(steps))
    values = replace(cache.filled(ops, "value", kv_heads, size, ends(steps), 1), table=keys.table)
    batch = batch_of(ops, steps)
    queries = sliced(ops, 2 * noise(len(batch.positions), heads, size, seed=2))
    sinks = 3 * noise(heads, seed=3).to(ops.device) if sinks else None
    arguments = (queries, keys, values, batch, size**-0.5, mask, sinks)
    _check_attending(ops, "attend", batch, heads, size, *arguments)


def choose_pools(positions, size, count):
    """A random Selection, in which a token's choice depends on its position alone."""
    pools = torch.full((len(positions), count), -1, dtype=torch.int32)
    for token, position in enumerate(positions.tolist()):
        best = noise((position + 1) // size, seed=position).argsort()[:count]
        pools[token, : len(best)] = best.sort().values
    return SparseSelection(pools.to(positions.device), size)


def check_attend_latent(ops, cache, steps, heads=4, size=32, extra=16, pools=None):
    """`store`, and `attend_latent` with totals. `pools` is a selection's (pool size, count)."""
    latents, batch = cache.filled(ops, "latent", 1, size + extra, ends(steps)), batch_of(ops, steps)
    shape = (len(batch.positions), heads)
    queries = sliced(ops, 2 * noise(*shape, size, seed=1))
    rest = sliced(ops, 2 * noise(*shape, extra, seed=2)) if extra else None
    selection = pools and choose_pools(batch.positions, *pools)
    arguments = (queries, rest, latents, batch, (size + extra) ** -0.5, selection)
    _check_attending(ops, "attend_latent", batch, heads, size, *arguments)


def check_store_fp8(ops, name, size=64):
    """Every tie between two fp8 values and its neighbours; rows of zeros, tiny and huge rows."""
    exact = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (exact[:-1] + exact[1:]) / 2
    values = torch.cat([exact, ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    values = torch.cat([values, -values, torch.zeros(-2 * len(values) % (size - 1))])
    rows = torch.nn.functional.pad(values.view(-1, size - 1), (0, 1), value=448)
    extremes = noise(4, size) * torch.tensor([[0], [1e-35], [1e-28], [1e30]])
    x = torch.cat([rows, rows * 0.37, extremes])[:, None]
    cache, batch = (
        CacheFormat(FP8).empty(ops, name, 1, size, [len(x)]),
        batch_of(ops, [(0, len(x))]),
    )
    assert_same_bits(cache, run_both(ops, "store", cache, sliced(ops, x, torch.float32), batch)[0])


def check_pool_keys(ops, steps, pool=4, size=16, block=4, dtype=torch.float32):
    """`block` is the rows in a page of pooled keys."""
    lengths = ends(steps)
    keys = CacheFormat(dtype).filled(ops, "index_key", 1, size, lengths)
    gates = replace(
        CacheFormat(dtype).filled(ops, "index_gate", 1, size, lengths, 1), table=keys.block_table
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
    for seat, length in enumerate(lengths):
        rows = torch.arange(length, device=ops.device)
        keys = noise(length, size, seed=seat).round().to(pooled.data)
        pooled.data[pooled.block_table[seat, rows // block], 0, rows % block] = keys
    batch = batch_of(ops, steps)
    tokens = len(batch.positions)
    queries = sliced(ops, noise(tokens, heads, size, seed=11).round())
    weights = sliced(ops, (2 * noise(tokens, heads, seed=12)).round(), torch.float32)
    out = torch.full((tokens, count), -7, dtype=torch.int32, device=ops.device)
    expected = run_both(ops, "select_pools", out, queries, weights, pooled, pool, batch)[0]
    clear_padding(batch, out, expected)
    assert out.tolist() == expected.tolist()
