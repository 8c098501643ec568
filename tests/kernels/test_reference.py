"""The recurrent, expert and latent ops in torch, against their token-by-token definitions."""

import math

import pytest
import torch
import torch.nn.functional as F

from kvspan.kernels.interface import PagedCache
from kvspan.kernels.parameters import DecayArgs, RoutingArgs, SparseSelection
from kvspan.kernels.reference import TorchOps
from support.driver import make_batch

OPS = TorchOps(torch.float32)
HEADS, SHARED, KEY, VALUE = 4, 2, 8, 6
LENGTHS = (150, 5)
# (seat, first position, tokens): fresh beside resumed, single tokens beside chunks, and padding.
STEPS = [[(0, 0, 1)], [(1, 0, 2), (-1, 0, 1), (0, 1, 148)], [(0, 149, 1), (1, 2, 3), (-1, 7, 2)]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def slots(width, dtype=torch.float32):
    data = torch.full((4, HEADS, 1, width), torch.nan, dtype=dtype)
    return PagedCache(data, torch.tensor([[2], [0], [1]], dtype=torch.int32))


def run_in_steps(op, cache, *shapes):
    """Random inputs for each sequence, and what op(out, inputs, batch) makes of them."""
    inputs = [[torch.randn(length, *shape) for shape in shapes] for length in LENGTHS]
    outputs = [[], []]
    for spans in STEPS:
        pieces = [[x[first : first + n] for x in inputs[max(seat, 0)]] for seat, first, n in spans]
        counts = [n for *_, n in spans]
        out = torch.empty(sum(counts), HEADS, VALUE)
        op(out, [torch.cat(xs) for xs in zip(*pieces, strict=True)], make_batch(spans))
        for (seat, *_), rows in zip(spans, out.split(counts), strict=True):
            if seat >= 0:
                outputs[seat].append(rows)
    assert cache.data[[1, 3]].isnan().all(), "padding touched a slot"
    states = [cache.data[page, :, 0] for page in (2, 0)]
    return zip(inputs, map(torch.cat, outputs), states, strict=True)


def recur(queries, keys, values, decays, strengths, delta):
    state, outputs = torch.zeros(HEADS, KEY, VALUE, dtype=torch.float64), []
    queries, keys = (x.repeat_interleave(HEADS // SHARED, 1) for x in (queries, keys))
    for q, k, v, g, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = state * g.exp()[..., None]
        update = v - (k[..., None] * state).sum(1) if delta else v
        state = state + k[..., None] * (strength[:, None] * update)[:, None]
        outputs.append((q[..., None] * state).sum(1))
    return torch.stack(outputs).float(), state.flatten(1).float()


def close(found, expected):
    """Terms cancel, so float32's error goes with the size of the terms, not of each sum."""
    assert (found - expected).abs().max() < 1e-6 * expected.abs().max()


RATES = torch.tensor([0.002, 0.1, 2.0, 300.0])
QKV = (SHARED, KEY), (SHARED, KEY), (HEADS, VALUE)


@pytest.mark.parametrize(("rows", "floor"), [(1, 0.0), (KEY, 0.0), (KEY, -5.0)])
def test_gated_delta(rows, floor):
    decay, cache = DecayArgs(RATES, torch.randn(HEADS, rows), floor), slots(KEY * VALUE)

    def op(out, inputs, batch):
        OPS.gated_delta(out, *inputs, decay, cache, batch)

    for (q, k, v, forget, write), out, state in run_in_steps(
        op, cache, *QKV, (HEADS, rows), (HEADS,)
    ):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        x, rate = forget + decay.bias, RATES[:, None]
        g = floor * torch.sigmoid(rate * x) if floor else -rate * F.softplus(x)
        expected, final = recur(q / math.sqrt(KEY), k, v, g, write.sigmoid(), delta=True)
        close(out, expected)
        close(state, final)


def test_selective_scan():
    decay, skip, cache = (
        DecayArgs(RATES, torch.randn(HEADS, 1)),
        torch.randn(HEADS),
        slots(KEY * VALUE),
    )

    def op(out, inputs, batch):
        OPS.selective_scan(out, *inputs, skip, decay, cache, batch)

    for (q, k, v, forget), out, state in run_in_steps(op, cache, *QKV, (HEADS, 1)):
        step = F.softplus(forget + decay.bias)
        expected, final = recur(q, k, v, -RATES[:, None] * step, step[..., 0], delta=False)
        close(out, expected + skip[:, None] * v)
        close(state, final)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_convolve(dtype):
    taps, bias = torch.randn(4, HEADS, VALUE), torch.randn(HEADS, VALUE)
    cache = slots(3 * VALUE, dtype)

    def op(out, inputs, batch):
        OPS.causal_conv1d(out, *inputs, taps, bias, cache, batch)

    for (x,), out, tail in run_in_steps(op, cache, (HEADS, VALUE)):
        padded = torch.cat([torch.zeros(3, HEADS, VALUE), x.to(dtype)])
        sums = torch.stack([(padded[t : t + 4] * taps).sum(0) for t in range(len(x))])
        close(out, F.silu(sums + bias))
        assert torch.equal(tail, x[-3:].transpose(0, 1).flatten(1).to(dtype))


def route(logits, routing, count=2):
    choices, shares = torch.empty(1, count, dtype=torch.int32), torch.empty(1, count)
    OPS.route(choices, shares, torch.tensor([logits]), routing)
    return choices[0].tolist(), shares[0].tolist()


def test_route():
    assert route([0.0, 1.0, 1.0, 1.0], RoutingArgs("softmax", scale=3.0)) == ([1, 2], [1.5, 1.5])
    saturated = RoutingArgs("sigmoid", renormalise=False)
    assert route([30.0, 0.0, 40.0], saturated) == ([2, 0], [1.0, 1.0])
    # The best expert is in the worse group, and the bias ranks but does not weigh.
    grouped = RoutingArgs("sigmoid", torch.tensor([3.0, 0.0, 1.75, 2.0]), 2, 1, renormalise=False)
    assert route([0.0] * 4, grouped) == ([3, 2], [0.5, 0.5])
    choices, _ = route([math.nan] * 4, grouped)
    assert len(set(choices)) == 2 and set(choices) <= {0, 1, 2, 3}


def paged(rows, block_rows):
    """One seat's rows [n, D], in pages that lie in reverse, with NaN after the last."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % block_rows), value=torch.nan)
    data = padded.unflatten(0, (-1, 1, block_rows)).flip(0)
    return PagedCache(data, torch.arange(len(data), dtype=torch.int32).flip(0)[None])


def test_sparse_latent_attention():
    length, size, budget = 27, 4, 3
    latents, pooled = torch.randn(length, 10), torch.randn(length // size, KEY)
    probes, weights = torch.randn(length, 2, KEY), torch.randn(length, 2)
    queries, out = torch.randn(length, HEADS, 10), torch.empty(length, HEADS, 8)
    batch, pools = make_batch([(0, 0, length)]), torch.empty(length, budget, dtype=torch.int32)
    OPS.select_pools(pools, probes, weights, paged(pooled, 4), size, batch)
    selection = SparseSelection(pools, size)
    OPS.attend_latent(out, *queries.split([8, 2], 2), paged(latents, 16), batch, 0.3, selection)
    for t in range(length):
        ended = (t + 1) // size
        scores = [float(weights[t] @ (probes[t] @ row).relu()) for row in pooled[:ended]]
        best = sorted(sorted(range(ended), key=lambda i: -scores[i])[:budget])
        assert pools[t].tolist() == best + [-1] * (budget - len(best))
        rows = latents[[i for i in range(t + 1) if i // size in (*best, ended)]]
        close(out[t], (queries[t] @ rows.T * 0.3).softmax(-1) @ rows[:, :8])
