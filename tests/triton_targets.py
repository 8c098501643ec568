"""Compile the Triton back end for GPUs that this machine does not have.

TritonOps runs on meta tensors of real models' sizes, against a driver that only names a target.
Triton itself binds, specialises and compiles each launch, so these are the kernels a GPU gets.
To cover a new kernel, call its op from one of WORKLOADS.

    python tests/triton_targets.py 90 121 [--wide]

prints one JSON line per kernel. `--wide` tries every variant and many more, at minutes a target.
`--libraries` compiles the kernels of kernels/libraries/ instead.
"""

import argparse
import dataclasses
import importlib
import itertools
import json
import pkgutil
import re
import subprocess
import tempfile
import typing
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import kvspan.kernels.triton as package
from kvspan.cache.save_points import MAX_STEP_SAVES
from kvspan.kernels.interface import (
    Activation,
    AttentionMask,
    Convolution,
    ForwardBatch,
    PagedCache,
    SamplingMetadata,
    StagedRows,
)
from kvspan.kernels.libraries import cudnn, fp8_matmul
from kvspan.kernels.libraries.delta_rule import DeltaRule
from kvspan.kernels.libraries.segments import FlaCall, FlaPlan
from kvspan.kernels.libraries.trials import Thresholds
from kvspan.kernels.parameters import (
    DecayArgs,
    HyperConnectionArgs,
    PoolingArgs,
    QKNorms,
    RopeArgs,
    RoutingArgs,
    SparseSelection,
)
from kvspan.kernels.quantised import Quantised
from kvspan.kernels.triton.assignment import Assignment, sort_tokens
from kvspan.kernels.triton.device import TritonDevice
from kvspan.kernels.triton.ops import TritonOps

# Compute capability: the shared memory limit of one program in KiB, and the number of SMs.
TARGETS = {80: (163, 108), 90: (227, 132), 100: (227, 148), 121: (99, 48)}
TOKEN_COUNTS = (1, 2, 16, 17, 48, 255, 1024, 8192)
BF16 = torch.bfloat16
F16 = torch.float16
F32 = torch.float32
FP8 = torch.float8_e4m3fn


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape, dtype=torch.int32):
    """Return a slice of a larger buffer, whose alignment changes with its length."""
    return empty(2 * shape[0], *shape[1:], dtype=dtype)[shape[0] :]


def matrix(format, outputs, inputs):
    if format == "plain":
        return empty(outputs, inputs, dtype=F32)
    if format.startswith("int4"):  # Its name may go on with "bfloat16", "zeros" and "order".
        scales = empty(outputs, inputs // 128, dtype=BF16 if "bfloat16" in format else F16)
        return Quantised(
            "int4",
            codes=empty(outputs, inputs // 2, dtype=torch.uint8),
            scales=scales,
            group_size=128,
            zero_points=empty(*scales.shape, dtype=torch.uint8) if "zeros" in format else None,
            column_order=torch.arange(inputs, dtype=torch.int32) if "order" in format else None,
        )
    group = {"fp8": 128, "mxfp4": 32, "nvfp4": 16}[format]
    codes = empty(outputs, inputs if format == "fp8" else inputs // 2, dtype=torch.uint8)
    scales = empty(outputs, -(-inputs // group), dtype=F32 if format == "fp8" else torch.uint8)
    row_scales = empty(outputs, dtype=F32) if format == "nvfp4" else None
    return Quantised(format, codes, scales, group, row_scales)


def projection(
    ops,
    tokens,
    outputs=4096,
    inputs=14336,
    format="plain",
    bias=False,
    add=False,
    x_dtype=None,
    out_dtype=None,
):
    biases = empty(outputs, dtype=F32) if bias else None
    weight = ops.pack_quantised([matrix(format, outputs, inputs)], biases)
    result = empty(tokens, outputs, dtype=F32 if add else (out_dtype or ops.dtype))
    ops.matmul(result, empty(tokens, inputs, dtype=x_dtype or ops.dtype), weight, add)


def stacked(ops, tokens, num_experts=288, top_k=8, outputs=4096, inputs=4096, format="plain"):
    """With `top_k` None, every expert has an input of its own."""
    (part,) = ops.pack_quantised([matrix(format, outputs, inputs)], None)
    # This stands in for `ops.stack`, which is slow on the meta device.
    fields = (x.expand(num_experts, *x.shape[1:]) if torch.is_tensor(x) else x for x in part)
    count = top_k or num_experts
    topk_ids = empty(tokens, top_k, dtype=torch.int32) if top_k else None
    x = empty(tokens, 1 if top_k else count, inputs, dtype=ops.dtype).expand(-1, count, -1)
    out = empty(tokens, count, outputs, dtype=ops.dtype)
    ops.grouped_matmul(out, x, ((part._make(fields),),), topk_ids)


def mixing(ops, tokens, experts=256, groups=8, score="sigmoid", hidden=7168):
    topk_ids = empty(tokens, 8, dtype=torch.int32)
    topk_weights = empty(tokens, 8, dtype=F32)
    routing = RoutingArgs(
        score, bias=empty(experts, dtype=F32), num_groups=groups, topk_groups=groups // 2 or 1
    )
    ops.route(topk_ids, topk_weights, empty(tokens, experts, dtype=F32), routing)
    results = empty(tokens, 8, hidden, dtype=ops.dtype)
    ops.weighted_sum(empty(tokens, 1, hidden, dtype=F32), results, topk_weights[:, None], add=True)
    normed = empty(tokens, hidden, dtype=ops.dtype)
    residual = empty(tokens, hidden, dtype=F32)
    ops.add_rms_norm(normed, residual, results, topk_weights, empty(hidden, dtype=F32), 1e-6)
    ops.attend_residuals(residual, empty(tokens, 9, hidden, dtype=F32), residual[0], 1e-6)
    gated = RoutingArgs("softmax", shared_expert="gated")
    ops.route(topk_ids, topk_weights, empty(tokens, experts + 1, dtype=F32), gated)
    read, carry, logits = (empty(tokens, *shape, dtype=F32) for shape in ([4], [4, 5], [24]))
    ops.hyper_connection_weights(
        read, carry, logits, HyperConnectionArgs(logits[0], logits[0], 20, 1e-6)
    )


def rowwise(ops, tokens, hidden=5376, heads=32, width=128):
    residual = empty(tokens, hidden, dtype=F32)
    x = empty(tokens, hidden, dtype=ops.dtype)
    ops.embed(residual, ops.pack(empty(262208, hidden, dtype=F32)), indices(tokens), 73.3)
    ops.index_select(residual[: -(-tokens // 3)], residual, indices(-(-tokens // 3)))
    ops.rms_norm(x, residual, empty(hidden, dtype=F32), 1e-6)
    ops.rms_norm(residual, x, empty(hidden, dtype=F32), 1e-6, add=True)
    queries = empty(tokens, 2 * heads, width, dtype=ops.dtype)[:, :heads]
    ops.rms_norm(queries, queries, empty(width, dtype=F32), 1e-6)
    ops.gated_rms_norm(queries, queries, empty(width, dtype=F32), 1e-6, "silu")
    for interleaved in (False, True):
        ops.rope(queries, empty(131072, 2, width // 2, dtype=F32), indices(tokens), interleaved)
    gate, up = empty(tokens, 8 * hidden, dtype=ops.dtype).chunk(2, 1)
    for activation in typing.get_args(Activation):
        ops.act_and_mul(gate, gate, up, activation)


def pool(heads, rows, width, dtype):
    """Return the keys or values of 32 layers in some 64 GiB, laid out as in a real cache."""
    tensor = heads * rows * width
    return empty(2**37 // dtype.itemsize, dtype=dtype).as_strided(
        (2**28, 32, heads, rows, width), (256 // dtype.itemsize, 2 * tensor, rows * width, width, 1)
    )


def paged(heads, rows, width, dtype, dcp_size=1):
    scales = pool(heads, rows, 1, F32)[:, 3] if dtype == FP8 else None
    table = empty(256, 8191, dtype=torch.int32)
    return PagedCache(
        pool(heads, rows, width, dtype)[:, 3],
        table,
        scales,
        dcp_rank=dcp_size - 1,
        dcp_size=dcp_size,
    )


def batch_of(tokens):
    count = -(-tokens // 5)
    return ForwardBatch(
        positions=indices(tokens),
        token_req_slots=indices(tokens),
        query_start_loc=indices(count + 1),
        req_slots=indices(count),
        max_query_len=tokens,
        save_offsets=indices(count, MAX_STEP_SAVES),
    )


def attention(
    ops, tokens, heads=8, sharing=4, width=128, rows=16, cache=None, sinks=False, dcp_size=1
):
    cache = paged(heads, rows, width, cache or ops.dtype, dcp_size)
    batch = batch_of(tokens)
    fused = empty(tokens, heads * (sharing + 2), width, dtype=ops.dtype)
    out = empty(tokens, heads * sharing, width, dtype=ops.dtype)
    sinks = empty(heads * sharing, dtype=F32) if sinks else None
    lse = empty(tokens, heads * sharing, dtype=F32) if dcp_size > 1 else None
    ops.store(cache, fused[:, -heads:], batch)
    gain = empty(width, dtype=F32)
    cos_sin = empty(131072, 2, width // 2, dtype=F32)
    ops.qk_norm_rope_store(fused, cache, cache, batch, QKNorms(gain, gain, 1e-6), RopeArgs(cos_sin))
    ops.qk_norm_rope_store(
        fused, cache, cache, batch, None, RopeArgs(cos_sin, interleaved=True, rotate_keys=False)
    )
    for mask in (AttentionMask(), AttentionMask(window=1023), AttentionMask(chunk=8192)):
        ops.attend(out, fused[:, : heads * sharing], cache, cache, batch, 0.1, mask, sinks, lse)


def image_attention(ops, tokens, width=256):
    cache = paged(4, 16, width, ops.dtype, 1)
    rows = indices(tokens)
    batch = dataclasses.replace(batch_of(tokens), rope_positions=rows, visible_ends=rows)
    fused = empty(tokens, 16, width, dtype=ops.dtype)
    gain = empty(width, dtype=F32)
    rope = RopeArgs(empty(131072, 2, width // 8, dtype=F32))
    ops.qk_norm_rope_store(fused, cache, cache, batch, QKNorms(gain, gain, 1e-6), rope)
    out = empty(tokens, 8, width, dtype=ops.dtype)
    ops.attend(out, fused[:, :8], cache, cache, batch, 0.1, AttentionMask(window=1024))


def latent(ops, tokens, heads=128, rope_dim=64, pools=0, cache=None, dcp_size=1):
    cache = paged(1, 16, 512 + rope_dim, cache or ops.dtype, dcp_size)
    batch = batch_of(tokens)
    queries = empty(tokens, heads, 512, dtype=ops.dtype)
    rope_queries = (
        empty(tokens, heads, 128 + rope_dim, dtype=ops.dtype)[..., 128:] if rope_dim else None
    )
    selection = SparseSelection(empty(tokens, pools, dtype=torch.int32), 4) if pools else None
    lse = empty(tokens, heads, dtype=F32) if dcp_size > 1 else None
    ops.attend_latent(queries, queries, rope_queries, cache, batch, 0.1, selection, lse)


def index(ops, tokens, heads=32, width=128):
    pooled = paged(1, 4, width, ops.dtype)
    keys = paged(1, 16, width, ops.dtype)
    offsets = empty(4, width, dtype=F32)
    batch = batch_of(tokens)
    ops.pool_keys(pooled, keys, keys, PoolingArgs(offsets[0], offsets[1], 1e-6, offsets), batch)
    out = empty(tokens, 512, dtype=torch.int32)
    weights = empty(tokens, heads, dtype=F32)
    ops.select_pools(out, empty(tokens, heads, width, dtype=ops.dtype), weights, pooled, 4, batch)


def convolution(ops, tokens, head_counts=(16, 16, 32), width=128):
    convolutions = []
    for x in empty(tokens, sum(head_counts), width, dtype=ops.dtype).split(head_counts, 1):
        taps = empty(4, x.shape[1], width, dtype=F32)
        state = paged(x.shape[1], 1, 3 * width, ops.dtype)
        convolutions.append(Convolution(torch.empty_like(x), x, taps, taps[0], state))
    ops.causal_conv1d_many(convolutions, batch_of(tokens))


def recurrence(ops, tokens, heads=32, key_heads=16, rows=128, width=128, num_decays=1, mamba=False):
    keys = empty(tokens, key_heads, rows, dtype=ops.dtype)
    values = empty(tokens, heads, width, dtype=ops.dtype)
    forget = empty(tokens, heads, num_decays, dtype=F32)
    rate = empty(heads, dtype=F32)
    op = ops.selective_scan if mamba else ops.gated_delta
    beta_or_skip = rate if mamba else forget[..., 0].clone()
    state = paged(heads, 1, rows * width, F32)
    op(
        values,
        keys,
        keys,
        values,
        forget,
        beta_or_skip,
        DecayArgs(rate, forget[0]),
        state,
        batch_of(tokens),
    )


def spans(ops, tokens, width=128, cache=None):
    layers = indices(tokens % 32 + 1, 3, dtype=torch.int64)
    data = pool(8, 16, width, cache or ops.dtype)[:, : len(layers)]
    rows = StagedRows(data, indices(tokens, 3), layers, first_head=tokens % 8)
    staging = empty(2**33, dtype=torch.uint8)[4 * tokens :]
    ops.gather(staging, rows)
    ops.verify(indices(len(layers)), staging, rows)
    ops.scatter(staging, rows)


def sampling(ops, tokens, vocabulary=262208):
    floats = indices(tokens, dtype=F32)
    metadata = SamplingMetadata(
        temperature=floats, top_k=indices(tokens), top_p=floats, noise_keys=indices(tokens, 2)
    )
    ops.sample(indices(tokens), empty(tokens, vocabulary, dtype=F32), metadata)


WORKLOADS = [
    (BF16, workload) for workload in (rowwise, spans, mixing, convolution, index, sampling)
]
# The kernels that are slow to compile. Each target gets all of them, but in variants of its own.
VARIANTS = {
    80: [
        (BF16, partial(stacked, format="fp8")),
        (BF16, partial(attention, cache=FP8, dcp_size=2)),
        (BF16, partial(latent, heads=64, rope_dim=0, pools=512)),
        (BF16, partial(recurrence, heads=64, key_heads=1, width=64, mamba=True)),
    ],
    90: [
        (BF16, stacked),
        (F16, partial(projection, format="int4 zeros")),
        (BF16, attention),
        (BF16, partial(latent, cache=FP8, dcp_size=8)),
        (BF16, recurrence),
    ],
    100: [
        (BF16, partial(stacked, num_experts=32, outputs=5760, inputs=2880, format="mxfp4")),
        (F32, partial(attention, heads=3, sharing=3, width=64, sinks=True)),
        (BF16, latent),
        (BF16, recurrence),
    ],
    121: [
        (BF16, partial(stacked, format="nvfp4")),
        (BF16, partial(attention, heads=4, sharing=2, width=256, rows=48)),
        (BF16, latent),
        (BF16, partial(recurrence, key_heads=32, num_decays=128)),
    ],
}
WIDE = [
    *itertools.chain(*VARIANTS.values()),
    (BF16, partial(projection, bias=True, add=True)),
    (BF16, partial(projection, format="fp8", add=True)),
    (F32, partial(projection, add=True)),
    (BF16, partial(stacked, format="int4 bfloat16")),
    (BF16, partial(projection, format="int4 zeros order", add=True)),
    (BF16, partial(stacked, num_experts=128, top_k=None, outputs=512, inputs=128)),
    (BF16, partial(mixing, experts=512, groups=1, score="softmax")),
    (BF16, partial(spans, cache=FP8)),
    (BF16, partial(latent, heads=16)),
    (BF16, partial(sampling, vocabulary=50257)),
    (F32, latent),
    *(
        (dtype, partial(attention, width=width, sharing=sharing, rows=rows, cache=cache))
        for dtype, cache, width, sharing, rows in (
            (BF16, BF16, 16, 1, 16),
            (BF16, BF16, 96, 7, 48),
            (BF16, BF16, 192, 5, 32),
            (F16, F16, 128, 16, 64),
            (BF16, F16, 128, 4, 16),
            (BF16, F32, 128, 4, 16),
            (BF16, F32, 256, 4, 16),
            (F32, F32, 128, 4, 16),
            (F32, F32, 256, 2, 16),
            (F32, BF16, 80, 1, 16),
        )
    ),
    (BF16, partial(projection, outputs=50257, inputs=768, out_dtype=F32)),
    (F16, projection),
    (F16, partial(projection, outputs=1, inputs=1, bias=True)),
    (F16, partial(rowwise, hidden=1, heads=1, width=2)),
    (F16, partial(attention, heads=1, sharing=19, width=24)),
    (BF16, image_attention),
    (BF16, partial(image_attention, width=128)),
    (BF16, partial(projection, x_dtype=F32)),
    (BF16, partial(attention, sharing=8, width=64, sinks=True)),
    (F16, partial(rowwise, hidden=16384, heads=128, width=256)),
    *((F32, partial(spans, width=width)) for width in (1, 3, 128 * 128)),
]


def fp8_products(ops, tokens, outputs=1536, inputs=7168, num_experts=256, top_k=8):
    device = ops._device
    (part,) = ops.pack_quantised([matrix("fp8", outputs, inputs)], None)
    x = empty(tokens, 1, inputs, dtype=ops.dtype)
    dense = Assignment(tokens, num_experts=1, top_k=1)
    fp8_matmul.multiply(device, empty(tokens, 1, outputs, dtype=F32), x, part, dense, add=True)
    lists = sort_tokens(device, empty(tokens, top_k, dtype=torch.int32), num_experts)
    routed = Assignment(tokens, num_experts, top_k, lists)
    out = empty(tokens, top_k, outputs, dtype=ops.dtype)
    fp8_matmul.multiply(device, out, x.expand(-1, top_k, -1), part, routed, add=False)


def gathered_rows(ops, tokens):
    chunk = cudnn.PromptChunk(0, tokens, slice(tokens), context_len=tokens, query_len=tokens)
    for cache in (paged(8, 16, 128, BF16), paged(1, 16, 576, FP8)):
        cudnn.gather_rows(ops._device, cache, chunk, range(tokens, 2 * tokens), ops.dtype)


def around_fla(ops, tokens, heads=32, size=128, num_decays=1):
    x = empty(tokens, heads, size, dtype=ops.dtype)
    forget = empty(tokens, heads, num_decays, dtype=F32)
    decay = DecayArgs(empty(heads, dtype=F32), forget[0])
    state = paged(heads, 1, size * size, F32)
    beta = empty(tokens, heads, dtype=F32)
    rule = DeltaRule(x, x, x, x, forget, beta, decay, state, batch_of(tokens), Thresholds())
    call = FlaCall(tokens=None, cu_seqlens=None, states=empty(2, 3, dtype=torch.int32))
    with mock.patch.object(TritonDevice, "call"):
        rule.run(ops._device, FlaPlan([call], num_done=indices(tokens)))


def library_workloads(arch):
    workloads = [gathered_rows, around_fla, partial(around_fla, num_decays=128)]
    return [(BF16, workload) for workload in workloads + [fp8_products] * (arch >= 89)]


def compile_for(arch, workloads):
    """Yield a description of each distinct kernel that the workloads launch."""
    target = GPUTarget("cuda", arch, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: arch,
            get_current_stream=lambda device: 0,
        )
    )
    launched = []
    known = set()

    def compile_only(kernel, grid):
        return lambda *args, **options: launched.append(kernel.warmup(*args, grid=grid, **options))

    for dtype, workload in workloads:
        kibibytes, num_sms = TARGETS[arch]
        device = TritonDevice(torch.device("meta"), kibibytes * 1024, num_sms, is_hopper=arch == 90)
        with mock.patch(f"{TritonOps.__module__}.find_device", return_value=device):
            ops = TritonOps(dtype)
        for tokens in TOKEN_COUNTS:
            with device.recording() as launches:  # The meta device would not call them.
                workload(ops, tokens)
            with mock.patch.object(triton.JITFunction, "__getitem__", compile_only):
                for launch in launches:
                    launch()
            for kernel in launched:
                if kernel.hash not in known:
                    known.add(kernel.hash)
                    sizes = str(getattr(workload, "keywords", ""))
                    yield describe(kernel) | {"dtype": str(dtype), "sizes": sizes, "tokens": tokens}
            launched.clear()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "arch": kernel.metadata.target.arch,
        "warps": kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": kernel.metadata.shared,
        "tensor_memory": kernel.metadata.tmem_size or 0,
        "products": sorted(set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)", ptx))),
        "prefetches": "cp.async" in ptx,
    }


def find_unreached(launched):
    """Name the Triton functions that were neither launched nor called by one that was."""
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    functions = {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, triton.JITFunction)
    }
    reached = {function for function in functions if function.__name__ in launched}
    for _ in functions:
        called = {name for function in reached for name in function.fn.__code__.co_names}
        reached |= {function for function in functions if function.__name__ in called}
    return sorted(function.__name__ for function in functions - reached)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+", type=int, choices=TARGETS)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--libraries", action="store_true")
    arguments = parser.parse_args()
    for arch in arguments.targets:
        if arguments.libraries:
            print(*map(json.dumps, compile_for(arch, library_workloads(arch))), sep="\n")
            continue
        names = set()
        variants = WIDE if arguments.wide else VARIANTS[arch]
        for kernel in compile_for(arch, WORKLOADS + variants):
            names.add(kernel["name"])
            print(json.dumps(kernel), flush=True)
        missed = find_unreached(names)
        if missed:
            raise SystemExit(f"No workload launches {', '.join(missed)} on sm_{arch}")
