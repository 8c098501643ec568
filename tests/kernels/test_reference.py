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
HEADS = 4
KEY_HEADS = 2
KEY_SIZE = 8
VALUE_SIZE = 6
LENGTHS = (150, 5)
# Each sequence is (request slot, first position, tokens). The steps mix new and resumed sequences,
# single tokens and chunks, and padding.
STEPS = [[(0, 0, 1)], [(1, 0, 2), (-1, 0, 1), (0, 1, 148)], [(0, 149, 1), (1, 2, 3), (-1, 7, 2)]]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_states(width, dtype=torch.float32):
    data = torch.full((4, HEADS, 1, width), torch.nan, dtype=dtype)
    return PagedCache(data, torch.tensor([[2], [0], [1]], dtype=torch.int32))


def run_in_steps(op, cache, *shapes):
    """Run op(out, inputs, batch) over STEPS. Yields each sequence's inputs, outputs and state."""
    inputs = [[torch.randn(length, *shape) for shape in shapes] for length in LENGTHS]
    outputs = [[], []]
    for spans in STEPS:
        pieces = []
        for req_slot, first, n in spans:
            pieces.append([x[first : first + n] for x in inputs[max(req_slot, 0)]])
        counts = [n for *_, n in spans]
        out = torch.empty(sum(counts), HEADS, VALUE_SIZE)
        op(out, [torch.cat(xs) for xs in zip(*pieces, strict=True)], make_batch(spans))
        for (req_slot, *_), rows in zip(spans, out.split(counts), strict=True):
            if req_slot >= 0:
                outputs[req_slot].append(rows)
    assert cache.data[[1, 3]].isnan().all(), "padding touched a state"
    states = [cache.data[page, :, 0] for page in (2, 0)]
    return zip(inputs, map(torch.cat, outputs), states, strict=True)


def recur_token_by_token(queries, keys, values, decays, strengths, delta):
    state = torch.zeros(HEADS, KEY_SIZE, VALUE_SIZE, dtype=torch.float64)
    outputs = []
    queries, keys = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (queries, keys))
    for q, k, v, g, strength in zip(queries, keys, values, decays, strengths, strict=True):
        state = state * g.exp()[..., None]
        update = v - (k[..., None] * state).sum(1) if delta else v
        state = state + k[..., None] * (strength[:, None] * update)[:, None]
        outputs.append((q[..., None] * state).sum(1))
    return torch.stack(outputs).float(), state.flatten(1).float()


def assert_close(actual, expected):
    """Compare relative to the largest value: terms cancel, so a small sum has a large error."""
    assert (actual - expected).abs().max() < 1e-6 * expected.abs().max()


RATES = torch.tensor([0.002, 0.1, 2.0, 300.0])
QKV = (KEY_HEADS, KEY_SIZE), (KEY_HEADS, KEY_SIZE), (HEADS, VALUE_SIZE)


@pytest.mark.parametrize(("rows", "floor"), [(1, 0.0), (KEY_SIZE, 0.0), (KEY_SIZE, -5.0)])
def test_gated_delta(rows, floor):
    decay = DecayArgs(RATES, torch.randn(HEADS, rows), floor)
    cache = make_states(KEY_SIZE * VALUE_SIZE)

    def op(out, inputs, batch):
        OPS.gated_delta(out, *inputs, decay, cache, batch)

    for (q, k, v, forget, beta), out, state in run_in_steps(
        op, cache, *QKV, (HEADS, rows), (HEADS,)
    ):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        x = forget + decay.bias
        rate = RATES[:, None]
        g = floor * torch.sigmoid(rate * x) if floor else -rate * F.softplus(x)
        expected, final = recur_token_by_token(
            q / math.sqrt(KEY_SIZE), k, v, g, beta.sigmoid(), delta=True
        )
        assert_close(out, expected)
        assert_close(state, final)


def test_selective_scan():
    decay = DecayArgs(RATES, torch.randn(HEADS, 1))
    skip = torch.randn(HEADS)
    cache = make_states(KEY_SIZE * VALUE_SIZE)

    def op(out, inputs, batch):
        OPS.selective_scan(out, *inputs, skip, decay, cache, batch)

    for (q, k, v, forget), out, state in run_in_steps(op, cache, *QKV, (HEADS, 1)):
        step = F.softplus(forget + decay.bias)
        expected, final = recur_token_by_token(
            q, k, v, -RATES[:, None] * step, step[..., 0], delta=False
        )
        assert_close(out, expected + skip[:, None] * v)
        assert_close(state, final)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_causal_conv1d(dtype):
    taps = torch.randn(4, HEADS, VALUE_SIZE)
    bias = torch.randn(HEADS, VALUE_SIZE)
    cache = make_states(3 * VALUE_SIZE, dtype)

    def op(out, inputs, batch):
        OPS.causal_conv1d(out, *inputs, taps, bias, cache, batch)

    for (x,), out, conv_state in run_in_steps(op, cache, (HEADS, VALUE_SIZE)):
        padded = torch.cat([torch.zeros(3, HEADS, VALUE_SIZE), x.to(dtype)])
        sums = torch.stack([(padded[t : t + 4] * taps).sum(0) for t in range(len(x))])
        assert_close(out, F.silu(sums + bias))
        assert torch.equal(conv_state, x[-3:].transpose(0, 1).flatten(1).to(dtype))


def route(logits, routing, count=2):
    topk_ids = torch.empty(1, count, dtype=torch.int32)
    topk_weights = torch.empty(1, count)
    OPS.route(topk_ids, topk_weights, torch.tensor([logits]), routing)
    return topk_ids[0].tolist(), topk_weights[0].tolist()


def test_route():
    assert route([0.0, 1.0, 1.0, 1.0], RoutingArgs("softmax", scale=3.0)) == ([1, 2], [1.5, 1.5])
    saturated = RoutingArgs("sigmoid", renormalise=False)
    assert route([30.0, 0.0, 40.0], saturated) == ([2, 0], [1.0, 1.0])
    # The best expert is in the worse group, and the bias affects ranking but not weights.
    grouped = RoutingArgs("sigmoid", torch.tensor([3.0, 0.0, 1.75, 2.0]), 2, 1, renormalise=False)
    assert route([0.0] * 4, grouped) == ([3, 2], [0.5, 0.5])
    topk_ids, _ = route([math.nan] * 4, grouped)
    assert len(set(topk_ids)) == 2 and set(topk_ids) <= {0, 1, 2, 3}


def make_cache(rows, block_rows):
    """Make a cache of one request's rows[n, D], with pages in reverse and NaN after the end."""
    padded = F.pad(rows, (0, 0, 0, -len(rows) % block_rows), value=torch.nan)
    data = padded.unflatten(0, (-1, 1, block_rows)).flip(0)
    return PagedCache(data, torch.arange(len(data), dtype=torch.int32).flip(0)[None])


def test_sparse_latent_attention():
    length = 27
    size = 4
    budget = 3
    latents = torch.randn(length, 10)
    pooled = torch.randn(length // size, KEY_SIZE)
    index_queries = torch.randn(length, 2, KEY_SIZE)
    weights = torch.randn(length, 2)
    queries = torch.randn(length, HEADS, 10)
    out = torch.empty(length, HEADS, 8)
    batch = make_batch([(0, 0, length)])
    pools = torch.empty(length, budget, dtype=torch.int32)
    OPS.select_pools(pools, index_queries, weights, make_cache(pooled, 4), size, batch)
    selection = SparseSelection(pools, size)
    OPS.attend_latent(
        out, *queries.split([8, 2], 2), make_cache(latents, 16), batch, 0.3, selection
    )
    for t in range(length):
        num_complete = (t + 1) // size
        scores = [
            float(weights[t] @ (index_queries[t] @ row).relu()) for row in pooled[:num_complete]
        ]
        best = sorted(sorted(range(num_complete), key=lambda i: -scores[i])[:budget])
        assert pools[t].tolist() == best + [-1] * (budget - len(best))
        rows = latents[[i for i in range(t + 1) if i // size in (*best, num_complete)]]
        assert_close(out[t], (queries[t] @ rows.T * 0.3).softmax(-1) @ rows[:, :8])
