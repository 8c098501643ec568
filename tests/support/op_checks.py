"""Checks of one back end's ops against TorchOps, at whatever sizes the caller can afford.

Inputs are slices of wider buffers, unused cache holds NaN, and unused table entries are wild.
"""

from dataclasses import dataclass, replace

import torch

from kvspan.kernels.interface import (
    AttentionMask,
    ForwardBatch,
    PagedCache,
    SamplingMetadata,
    StagedRows,
)
from kvspan.kernels.reference import TorchOps, _first_seen

WILD_PAGE = 2**30
CAUSAL = AttentionMask()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def sliced(ops, values, dtype=None):
    """`values` on the back end's device, inside a wider buffer of NaN."""
    shape = [size + 2 for size in values.shape[:-1]] + [values.shape[-1] + 16]
    buffer = torch.full(shape, torch.nan, dtype=dtype or ops.activation, device=ops.device)
    inner = buffer[(*(slice(1, -1) for _ in shape[:-1]), slice(8, -8))]
    return inner.copy_(values)


def host(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def assert_matches(out, expected, precision=None):
    """`out` came from `sliced`. It is as close as its dtype allows, and its margin is untouched."""
    tolerance = max(2e-5, 2 * torch.finfo(precision or out.dtype).eps)
    torch.testing.assert_close(host(out), expected, atol=tolerance, rtol=tolerance)
    assert int((~out._base.isnan()).sum()) == out.numel()


def check_matmul(ops, tokens, outputs, inputs, bias=False, add=False, source=torch.float32):
    matrix = (noise(outputs, inputs, seed=1) / inputs**0.5).to(source)
    offsets = noise(outputs, seed=2).to(source) if bias else None
    x, out = sliced(ops, noise(tokens, inputs)), sliced(ops, noise(tokens, outputs, seed=3))
    reference, expected = TorchOps(ops.dtype), host(out)
    reference.matmul(expected, host(x), reference.pack(matrix, offsets), add)
    ops.matmul(out, x, ops.pack(matrix, offsets), add)
    assert_matches(out, expected)


def check_embed(ops, vocabulary, size):
    matrix, ids = noise(vocabulary, size), ints([vocabulary - 1, 0, vocabulary // 2, 0, 9])
    out = sliced(ops, torch.zeros(len(ids), size))
    reference, expected = TorchOps(ops.dtype), host(out)
    reference.embed(expected, reference.pack(matrix), ids, 1.7)
    ops.embed(out, ops.pack(matrix), ids.to(ops.device), 1.7)
    assert_matches(out, expected)


def check_rms_norm(ops, shape, add=False, is_recurrent=False):
    x, gain = sliced(ops, 3 * noise(*shape)), noise(shape[-1], seed=1)
    out = x if is_recurrent else sliced(ops, noise(*shape, seed=2))
    expected = host(out)
    TorchOps(ops.dtype).rms_norm(expected, host(x), gain, 0.01, add)
    ops.rms_norm(out, x, gain.to(ops.device), 0.01, add)
    assert_matches(out, expected)


def check_rope(ops, tokens, heads, size, pairs, interleaved=False):
    x, turns = sliced(ops, noise(tokens, heads, size)), 3 * noise(50, pairs, seed=1)
    angles = torch.stack([turns.cos(), turns.sin()], 1)
    positions, expected = ints([49 - 7 * token % 50 for token in range(tokens)]), host(x)
    TorchOps(ops.dtype).rope(expected, angles, positions, interleaved)
    ops.rope(x, angles.to(ops.device), positions.to(ops.device), interleaved)
    assert_matches(x, expected)


def check_act_and_mul(ops, tokens, size, activation, is_recurrent=False, **options):
    values = 4 * noise(tokens, size)
    values[0, :4] = torch.tensor([-1000.0, -90.0, 90.0, 1000.0])
    gate, up = sliced(ops, values), sliced(ops, noise(tokens, size, seed=1))
    out = gate if is_recurrent else sliced(ops, torch.zeros(tokens, size))
    expected = host(out)
    TorchOps(ops.dtype).act_and_mul(expected, host(gate), host(up), activation, **options)
    ops.gate(out, gate, up, activation, **options)
    assert_matches(out, expected)


def check_index_select(ops, rows, size):
    x, index = sliced(ops, noise(rows, size)), ints([rows - 1, 0, 0, rows // 2])
    out = sliced(ops, torch.zeros(len(index), size))
    ops.take(out, x, index.to(ops.device))
    assert_matches(out, host(x)[index])


def make_batch(spans, device="cpu"):
    """`spans` holds each sequence's (seat, first position, end). A negative seat is padding."""
    counts = [stop - start for _, start, stop in spans]
    return ForwardBatch(
        positions=ints([p for _, start, stop in spans for p in range(start, stop)], device),
        token_req_slots=ints(
            [seat for seat, start, stop in spans for _ in range(start, stop)], device
        ),
        query_start_loc=ints([sum(counts[:index]) for index in range(len(spans) + 1)], device),
        req_slots=ints([seat for seat, _, _ in spans], device),
        max_query_len=max(counts),
    )


def make_pages(ops, name, shape, dtype):
    """NaN-filled [..., R, D], laid out as the back end wants the tensor of that name."""
    if name in ops.token_minor:
        return make_pages(ops, "", (*shape[:-2], shape[-1], shape[-2]), dtype).transpose(-1, -2)
    filler = torch.nan if dtype.is_floating_point else 0
    return torch.full(shape, filler, dtype=dtype, device=ops.device)


@dataclass(frozen=True)
class AttentionShape:
    """The shape of an attention layer."""

    heads: int = 4
    kv_heads: int = 2
    size: int = 16
    block: int = 16
    dtype: torch.dtype = torch.float32  # of the cache
    mask: AttentionMask = CAUSAL

    def caches(self, ops, held):
        """Empty keys and values, with shuffled pages for each seat's range of positions."""
        blocks = [range(r.start // self.block, -(-r.stop // self.block)) for r in held]
        count = sum(map(len, blocks)) + 1
        pages = iter(noise(count).argsort().tolist())
        table = torch.full((len(held), max(r.stop for r in blocks) + 1), WILD_PAGE).int()
        for seat, needed in enumerate(blocks):
            table[seat, needed.start : needed.stop] = ints([next(pages) for _ in needed])
        shape, table = (count, 2, self.kv_heads, self.block, self.size), table.to(ops.device)
        return [
            PagedCache(make_pages(ops, name, shape, self.dtype)[:, 1], table)
            for name in ("key", "value")
        ]


def on_host(cache):
    return PagedCache(cache.data.cpu().clone(), cache.table.cpu())


def check_attention(ops, layer, steps, sinks=False):
    """`store` and `attend`. `steps` holds each sequence's (first position, end), or None to pad."""
    reference, real = TorchOps(ops.dtype), [step for step in steps if step]
    held = [range(int(_first_seen(ints(start), layer.sight)), stop) for start, stop in real]
    caches = layer.caches(ops, held)
    expected_caches = [on_host(cache) for cache in caches]

    history = [(-1, 0, 2)] + [(seat, r.start, r.stop) for seat, r in enumerate(held)]
    batch = make_batch(history)
    for seed, (cache, expected) in enumerate(zip(caches, expected_caches, strict=True)):
        x = sliced(ops, noise(len(batch.positions), layer.kv_heads, layer.size, seed=seed))
        reference.store(expected, host(x), batch)
        ops.store(cache, x, make_batch(history, ops.device))
        assert torch.equal(bits(cache.data), bits(expected.data))

    seats = iter(range(len(real)))
    spans = [(next(seats), *step) if step else (-1, 0, 1) for step in steps]
    batch = make_batch(spans)
    shape = (len(batch.positions), layer.heads, layer.size)
    queries, out = sliced(ops, 2 * noise(*shape, seed=2)), sliced(ops, torch.zeros(shape))
    expected, scale = host(out), layer.size**-0.5
    sinks = 3 * noise(layer.heads, seed=3) if sinks else None
    reference.attend(expected, host(queries), *expected_caches, batch, scale, layer.sight, sinks)
    sinks = None if sinks is None else sinks.to(ops.device)
    ops.attend(out, queries, *caches, make_batch(spans, ops.device), scale, layer.sight, sinks)
    out[(batch.token_req_slots < 0).to(ops.device)] = 0
    assert_matches(out, expected)


def make_sampling_metadata(settings, device="cpu", seed=0):
    """`settings` holds each row's (temperature, top_k, top_p)."""
    temperature, top_k, top_p = zip(*settings, strict=True)
    generator = torch.Generator().manual_seed(seed)
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), generator=generator)
    return SamplingMetadata(
        torch.tensor(temperature, dtype=torch.float32, device=device),
        ints(top_k, device),
        torch.tensor(top_p, dtype=torch.float32, device=device),
        keys.to(device, torch.int32),
    )


def check_sample(ops, vocabulary, seed=0):
    """Every mix of settings, on smooth, tied, mostly banned and broken logits."""
    settings = [
        (temperature, top_k, top_p)
        for temperature in (0, 1e-30, 0.7, 5)
        for top_k in (0, 1, 5, vocabulary + 3)
        for top_p in (1, 0.9, 0.31, 1e-6)
    ]
    smooth = 2 * noise(len(settings), vocabulary, seed=seed)
    banned = smooth.masked_fill(smooth < smooth.topk(3).values[:, -1:], -torch.inf)
    broken = smooth.clone()
    broken[0::3, -1], broken[1::3, 0], broken[2::3] = torch.nan, torch.inf, -torch.inf
    for logits in (smooth, smooth.round(), banned, broken):
        expected, out = (ints([-2] * len(settings), device) for device in ("cpu", ops.device))
        TorchOps(ops.dtype).sample(expected, logits, make_sampling_metadata(settings, seed=seed))
        ops.draw(
            out,
            sliced(ops, logits, torch.float32),
            make_sampling_metadata(settings, ops.device, seed),
        )
        assert out.tolist() == expected.tolist()


def check_transfer(ops, name, dtype, indices, layers=2, heads=2, block=16, width=16):
    """`gather`, `verify` and `scatter` of the rows at `indices` of a sequence, on random bits."""
    pages, count = max(indices) // block + 2, heads * len(indices)
    data = make_pages(ops, name, (pages, layers, heads + 1, block, width), dtype)[:, :, 1:]
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(256, (*data.shape[:-1], width * dtype.itemsize), generator=generator)
    data.copy_(random.byte().view(dtype))
    order, size = noise(pages).argsort().tolist(), count * width * dtype.itemsize
    stride = size + 4 * count + 12
    places = ints([[order[i // block], i % block, i] for i in indices])
    offsets = [[4 + n * stride, 8 + n * stride + size, 0xFEDCBA98 + n] for n in range(layers)]
    on_cpu = StagedRows(data.cpu().clone(), places, torch.tensor(offsets), first_head=3)
    rows = StagedRows(data, places.to(ops.device), on_cpu.layers.to(ops.device), first_head=3)

    reference, expected = TorchOps(ops.dtype), torch.full((layers * stride,), 7, dtype=torch.uint8)
    staging = expected.to(ops.device, copy=True)
    reference.gather(expected, on_cpu)
    ops.gather(staging, rows)
    assert torch.equal(staging.cpu(), expected)

    def damage(staging, rows):
        counts = ints([10] * layers, ops.device)
        ops.verify(counts, staging, rows)
        return (counts - 10).tolist()

    assert damage(staging, rows) == [0] * layers
    assert damage(staging, replace(rows, first_head=4)) == [count] * layers
    for byte in (offsets[-1][0], offsets[-1][0] + size - 1, offsets[-1][1] + 4 * count - 1):
        damaged = staging.clone()
        damaged[byte] ^= 0x80
        assert damage(damaged, rows) == [0] * (layers - 1) + [1]

    data.zero_()
    on_cpu.data.zero_()
    reference.scatter(expected, on_cpu)
    ops.scatter(staging, rows)
    assert torch.equal(bits(data), bits(on_cpu.data))
