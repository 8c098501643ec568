"""Checks of one back end's ops against TorchOps, at whatever sizes the caller can afford.

To catch stray reads and writes, inputs are slices of wider buffers, unused cache rows hold NaN, and
unused block table entries point far outside the cache.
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
from kvspan.kernels.reference import TorchOps, first_visible

WILD_PAGE = 2**30
CAUSAL = AttentionMask()


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def sliced(ops, values, dtype=None):
    """Copy `values` to the back end's device, into the middle of a wider buffer of NaN."""
    shape = [size + 2 for size in values.shape[:-1]] + [values.shape[-1] + 16]
    buffer = torch.full(shape, torch.nan, dtype=dtype or ops.activation_dtype, device=ops.device)
    outer_slices = [slice(1, -1)] * (len(shape) - 1)
    inner = buffer[(*outer_slices, slice(8, -8))]
    return inner.copy_(values)


def host(tensor):
    return tensor.to("cpu", torch.float32, copy=True)


def assert_matches(out, expected, precision=None):
    """Assert that a `sliced` output is as close as its dtype allows, and its margin untouched."""
    tolerance = max(2e-5, 2 * torch.finfo(precision or out.dtype).eps)
    torch.testing.assert_close(host(out), expected, atol=tolerance, rtol=tolerance)
    assert int((~out._base.isnan()).sum()) == out.numel()


def check_matmul(ops, tokens, outputs, inputs, bias=False, add=False, source=torch.float32):
    matrix = (noise(outputs, inputs, seed=1) / inputs**0.5).to(source)
    bias_values = noise(outputs, seed=2).to(source) if bias else None
    x = sliced(ops, noise(tokens, inputs))
    out = sliced(ops, noise(tokens, outputs, seed=3))
    reference = TorchOps(ops.dtype)
    expected = host(out)
    reference.matmul(expected, host(x), reference.pack(matrix, bias_values), add)
    ops.matmul(out, x, ops.pack(matrix, bias_values), add)
    assert_matches(out, expected)


def check_embed(ops, vocabulary, size):
    matrix = noise(vocabulary, size)
    ids = ints([vocabulary - 1, 0, vocabulary // 2, 0, 9])
    out = sliced(ops, torch.zeros(len(ids), size))
    reference = TorchOps(ops.dtype)
    expected = host(out)
    reference.embed(expected, reference.pack(matrix), ids, 1.7)
    ops.embed(out, ops.pack(matrix), ids.to(ops.device), 1.7)
    assert_matches(out, expected)


def check_rms_norm(ops, shape, add=False, in_place=False):
    x = sliced(ops, 3 * noise(*shape))
    gain = noise(shape[-1], seed=1)
    out = x if in_place else sliced(ops, noise(*shape, seed=2))
    expected = host(out)
    TorchOps(ops.dtype).rms_norm(expected, host(x), gain, 0.01, add)
    ops.rms_norm(out, x, gain.to(ops.device), 0.01, add)
    assert_matches(out, expected)


def check_add_rms_norm(ops, tokens, num_terms, size):
    """One term has the weight 0 and holds NaN, like the row of another rank's expert."""
    terms = noise(tokens, num_terms, size)
    weights = noise(tokens, num_terms, seed=1)
    terms[0, -1] = torch.nan
    weights[0, -1] = 0
    gain = noise(size, seed=2)
    out = sliced(ops, torch.zeros(tokens, size))
    residual = sliced(ops, noise(tokens, size, seed=3), torch.float32)
    tensors = [out, residual, sliced(ops, terms), sliced(ops, weights, torch.float32)]
    expected = [host(tensor) for tensor in tensors]
    TorchOps(ops.dtype).add_rms_norm(*expected, gain, 0.01)
    ops.add_rms_norm(*tensors, gain.to(ops.device), 0.01)
    assert_matches(out, expected[0])
    assert_matches(residual, expected[1])


def check_attend_residuals(ops, tokens, num_sums, size):
    """The sums differ in size, and one token's scores are too large to exponentiate."""
    sums = noise(tokens, num_sums, size) * torch.arange(1, num_sums + 1)[:, None]
    query = noise(size, seed=1) * size**-0.5
    query[0] = 200 / size**0.5
    sums[:, :, 0] = 0
    sums[0, -1, 0] = 1000
    out = sliced(ops, torch.zeros(tokens, size), torch.float32)
    expected = host(out)
    TorchOps(ops.dtype).attend_residuals(expected, sums, query, 0.01)
    ops.attend_residuals(out, sliced(ops, sums, torch.float32), query.to(ops.device), 0.01)
    assert_matches(out, expected)


def check_gated_rms_norm(ops, tokens, heads, size, activation):
    x, gates = (sliced(ops, 3 * noise(tokens, heads * size, seed=seed)) for seed in range(2))
    x, gates = (rows.unflatten(1, (heads, size)) for rows in (x, gates))
    gain = noise(size, seed=2)
    expected = host(x)
    TorchOps(ops.dtype).gated_rms_norm(expected, host(gates), gain, 0.01, activation)
    ops.gated_rms_norm(x, gates, gain.to(ops.device), 0.01, activation)
    assert_matches(x, expected)


def check_rope(ops, tokens, heads, size, pairs, interleaved=False):
    x = sliced(ops, noise(tokens, heads, size))
    angles = 3 * noise(50, pairs, seed=1)
    cos_sin = torch.stack([angles.cos(), angles.sin()], 1)
    positions = ints([49 - 7 * token % 50 for token in range(tokens)])
    expected = host(x)
    TorchOps(ops.dtype).rope(expected, cos_sin, positions, interleaved)
    ops.rope(x, cos_sin.to(ops.device), positions.to(ops.device), interleaved)
    assert_matches(x, expected)


def check_act_and_mul(ops, tokens, size, activation, in_place=False, **options):
    values = 4 * noise(tokens, size)
    values[0, :4] = torch.tensor([-1000.0, -90.0, 90.0, 1000.0])
    gate = sliced(ops, values)
    up = sliced(ops, noise(tokens, size, seed=1))
    out = gate if in_place else sliced(ops, torch.zeros(tokens, size))
    expected = host(out)
    TorchOps(ops.dtype).act_and_mul(expected, host(gate), host(up), activation, **options)
    ops.act_and_mul(out, gate, up, activation, **options)
    assert_matches(out, expected)


def check_index_select(ops, rows, size):
    x = sliced(ops, noise(rows, size))
    index = ints([rows - 1, 0, 0, rows // 2])
    out = sliced(ops, torch.zeros(len(index), size))
    ops.index_select(out, x, index.to(ops.device))
    assert_matches(out, host(x)[index])


def make_batch(spans, device="cpu"):
    """`spans` holds each sequence's (request slot, start, stop). A negative slot is padding."""
    positions = []
    token_req_slots = []
    query_start_loc = [0]
    for req_slot, start, stop in spans:
        positions += range(start, stop)
        token_req_slots += [req_slot] * (stop - start)
        query_start_loc.append(len(positions))
    return ForwardBatch(
        positions=ints(positions, device),
        token_req_slots=ints(token_req_slots, device),
        query_start_loc=ints(query_start_loc, device),
        req_slots=ints([req_slot for req_slot, _, _ in spans], device),
        max_query_len=max(stop - start for _, start, stop in spans),
    )


def make_pages(ops, name, shape, dtype):
    """Make NaN-filled pages [..., R, D], in the back end's layout for the tensor of that name."""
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
        """Empty keys and values, with shuffled pages for each request's range of positions."""
        blocks = [range(r.start // self.block, -(-r.stop // self.block)) for r in held]
        count = sum(map(len, blocks)) + 1
        pages = iter(noise(count).argsort().tolist())
        table = torch.full((len(held), max(r.stop for r in blocks) + 1), WILD_PAGE).int()
        for req_slot, needed in enumerate(blocks):
            table[req_slot, needed.start : needed.stop] = ints([next(pages) for _ in needed])
        shape = (count, 2, self.kv_heads, self.block, self.size)
        table = table.to(ops.device)
        return [
            PagedCache(make_pages(ops, name, shape, self.dtype)[:, 1], table)
            for name in ("key", "value")
        ]


def on_host(cache):
    return PagedCache(cache.data.cpu().clone(), cache.block_table.cpu())


def check_attention(ops, layer, steps, sinks=False):
    """Check `store` and `attend`. `steps` holds each sequence's (start, stop), or None to pad."""
    reference = TorchOps(ops.dtype)
    unpadded = [step for step in steps if step]
    held = [range(int(first_visible(ints(start), layer.mask)), stop) for start, stop in unpadded]
    caches = layer.caches(ops, held)
    expected_caches = [on_host(cache) for cache in caches]

    history = [(-1, 0, 2)] + [(req_slot, r.start, r.stop) for req_slot, r in enumerate(held)]
    batch = make_batch(history)
    for seed, (cache, expected) in enumerate(zip(caches, expected_caches, strict=True)):
        x = sliced(ops, noise(len(batch.positions), layer.kv_heads, layer.size, seed=seed))
        reference.store(expected, host(x), batch)
        ops.store(cache, x, make_batch(history, ops.device))
        assert torch.equal(bits(cache.data), bits(expected.data))

    req_slots = iter(range(len(unpadded)))
    spans = [(next(req_slots), *step) if step else (-1, 0, 1) for step in steps]
    batch = make_batch(spans)
    shape = (len(batch.positions), layer.heads, layer.size)
    queries = sliced(ops, 2 * noise(*shape, seed=2))
    out = sliced(ops, torch.zeros(shape))
    expected = host(out)
    scale = layer.size**-0.5
    sinks = 3 * noise(layer.heads, seed=3) if sinks else None
    reference.attend(
        expected,
        host(queries),
        *expected_caches,
        batch=batch,
        scale=scale,
        mask=layer.mask,
        sinks=sinks,
    )
    sinks = None if sinks is None else sinks.to(ops.device)
    device_batch = make_batch(spans, ops.device)
    ops.attend(out, queries, *caches, batch=device_batch, scale=scale, mask=layer.mask, sinks=sinks)
    out[(batch.token_req_slots < 0).to(ops.device)] = 0
    assert_matches(out, expected)


def make_sampling_metadata(settings, device="cpu", seed=0):
    """`settings` holds each row's (temperature, top_k, top_p)."""
    temperature, top_k, top_p = zip(*settings, strict=True)
    generator = torch.Generator().manual_seed(seed)
    keys = torch.randint(-(2**31), 2**31, (len(settings), 2), generator=generator)
    return SamplingMetadata(
        temperature=torch.tensor(temperature, dtype=torch.float32, device=device),
        top_k=ints(top_k, device),
        top_p=torch.tensor(top_p, dtype=torch.float32, device=device),
        noise_keys=keys.to(device, torch.int32),
    )


def check_sample(ops, vocabulary, seed=0):
    """Check every combination of settings, on smooth, tied, mostly banned and invalid logits."""
    settings = [
        (temperature, top_k, top_p)
        for temperature in (0, 1e-30, 0.7, 5)
        for top_k in (0, 1, 5, vocabulary + 3)
        for top_p in (1, 0.9, 0.31, 1e-6)
    ]
    smooth = 2 * noise(len(settings), vocabulary, seed=seed)
    banned = smooth.masked_fill(smooth < smooth.topk(3).values[:, -1:], -torch.inf)
    invalid = smooth.clone()
    invalid[0::3, -1] = torch.nan
    invalid[1::3, 0] = torch.inf
    invalid[2::3] = -torch.inf
    for logits in (smooth, smooth.round(), banned, invalid):
        expected = ints([-2] * len(settings))
        out = ints([-2] * len(settings), ops.device)
        TorchOps(ops.dtype).sample(expected, logits, make_sampling_metadata(settings, seed=seed))
        ops.sample(
            out,
            sliced(ops, logits, torch.float32),
            make_sampling_metadata(settings, ops.device, seed),
        )
        assert out.tolist() == expected.tolist()


def check_transfer(ops, name, dtype, indices, layers=2, heads=2, block=16, width=16):
    """Check `gather`, `verify` and `scatter` of a sequence's rows at `indices`, on random bits."""
    pages = max(indices) // block + 2
    count = heads * len(indices)
    data = make_pages(ops, name, (pages, layers, heads + 1, block, width), dtype)[:, :, 1:]
    generator = torch.Generator().manual_seed(0)
    random = torch.randint(256, (*data.shape[:-1], width * dtype.itemsize), generator=generator)
    data.copy_(random.byte().view(dtype))
    order = noise(pages).argsort().tolist()
    size = count * width * dtype.itemsize
    stride = size + 4 * count + 12
    locations = ints([[order[i // block], i % block, i] for i in indices])
    offsets = [[4 + n * stride, 8 + n * stride + size, 0xFEDCBA98 + n] for n in range(layers)]
    on_cpu = StagedRows(data.cpu().clone(), locations, torch.tensor(offsets), first_head=3)
    rows = StagedRows(data, locations.to(ops.device), on_cpu.layers.to(ops.device), first_head=3)

    reference = TorchOps(ops.dtype)
    expected = torch.full((layers * stride,), 7, dtype=torch.uint8)
    staging = expected.to(ops.device, copy=True)
    reference.gather(expected, on_cpu)
    ops.gather(staging, rows)
    assert torch.equal(staging.cpu(), expected)

    def count_damaged(staging, rows):
        counts = ints([10] * layers, ops.device)
        ops.verify(counts, staging, rows)
        return (counts - 10).tolist()

    assert count_damaged(staging, rows) == [0] * layers
    assert count_damaged(staging, replace(rows, first_head=4)) == [count] * layers
    for byte in (offsets[-1][0], offsets[-1][0] + size - 1, offsets[-1][1] + 4 * count - 1):
        damaged = staging.clone()
        damaged[byte] ^= 0x80
        assert count_damaged(damaged, rows) == [0] * (layers - 1) + [1]

    data.zero_()
    on_cpu.data.zero_()
    reference.scatter(expected, on_cpu)
    ops.scatter(staging, rows)
    assert torch.equal(bits(data), bits(on_cpu.data))
