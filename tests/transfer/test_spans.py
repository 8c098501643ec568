"""A span arrives exactly, between any two layouts, or not at all."""

import dataclasses
import re

import msgspec
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from kvspan.cache.groups import build_groups
from kvspan.cache.span_size import describe_group, span_bytes
from kvspan.core.parallel import ParallelConfig
from kvspan.kernels import fp8
from kvspan.transfer.span.import_plan import plan_import
from kvspan.transfer.span.manifest import (
    Chunk,
    Cut,
    Manifest,
    Piece,
    SpanEntry,
    SpanError,
    SpanPart,
)
from kvspan.transfer.span.reshard import reshard
from support.spans import (
    DirectReader,
    FakeWorker,
    attention,
    deliver,
    latent,
    layouts,
    models,
    random_values,
    recurrent,
    span_rows,
)

BLOCKS = st.sampled_from([16, 32, 48])
HYBRID = (
    (attention(2, 8, reach="sliding", extent=24),),
    (recurrent(4, 8),),
    (attention(1, 16),),
) * 2


def encoded(values, dtype):
    return fp8.quantise(values) if dtype == torch.float8_e4m3fn else [values.to(dtype)]


def check_transfer(data, caches, kv_dtypes, late=False):
    length = data.draw(st.integers(1, 200))
    start = data.draw(st.integers(0, length) | st.just(length)) if late else 0
    starts = (start, data.draw(st.integers(0, start) | st.just(start)))
    sender, receiver = (
        FakeWorker(
            caches,
            length,
            parallel=data.draw(layouts(caches)),
            block=data.draw(BLOCKS),
            kv_dtype=kv_dtype,
            kernels=data.draw(st.sampled_from(["c", "c", "torch"])),
            starts=starts,
        )
        for kv_dtype in kv_dtypes
    )
    values = random_values(caches, length)
    sent = {}
    sender.write(lambda key, dtype: sent.setdefault(key, encoded(values[key], dtype)))
    chunk_bytes = data.draw(st.sampled_from([6_000, 20_000, 200_000]))

    sizes = deliver(DirectReader(sender, receiver, chunk_bytes), receiver)
    arrived = receiver.dump_pages()

    def expected(key, dtype):
        if sent[key][0].dtype == dtype:
            return sent[key]
        return encoded(fp8.dequantise(*sent[key]), dtype)

    # Compare every byte of every rank: its slice where it belongs, and nothing anywhere else.
    receiver.wipe_pages()
    receiver.write(expected, starts)
    assert torch.equal(arrived, receiver.dump_pages())
    for group in sender.groups:
        rows = span_rows(group.spec, length, starts)
        assert sizes[group.name] == len(group.layers) * len(rows) * group.spec.row_bytes
        start = starts[0] if group.spec.reach == "full" else starts[1]
        if start < length:
            assert sizes[group.name] == span_bytes([describe_group(group)], start, length)


@settings(max_examples=100)
@given(st.data(), models())
def test_every_rank_gets_exactly_its_slice(data, caches):
    check_transfer(data, caches, ["auto", "auto"])


@settings(max_examples=60)
@given(st.data(), models(), st.sampled_from(["auto", "auto", "fp8"]))
def test_a_span_that_starts_late_changes_only_the_rows_that_were_lacking(data, caches, kept):
    check_transfer(data, caches, ["auto", kept], late=True)


@pytest.mark.parametrize("sent", ["float32", "bfloat16", "fp8"])
@pytest.mark.parametrize("kept", ["float32", "float16", "fp8"])
@settings(max_examples=10)
@given(data=st.data(), caches=models())
def test_dtypes_convert_on_the_way_in(data, caches, sent, kept):
    check_transfer(data, caches, [sent, kept])


def test_state_and_index_keep_their_dtype_under_fp8():
    groups = build_groups(HYBRID, 16, kv_dtype="fp8")
    dtypes = {t.name: t.dtype for group in groups for t in group.spec.tensors}
    assert dtypes == {"key": "fp8", "value": "fp8", "state": "float32", "tail": "float32"}


@pytest.mark.parametrize(
    "receiver", [ParallelConfig(8), ParallelConfig(8, tp=8), ParallelConfig(8, tp=8, dcp=8)]
)
def test_ranks_with_the_same_data_share_the_sending(receiver):
    parts = reshard(build_groups(((latent(8),),) * 8, 16), ParallelConfig(8, tp=8), receiver)
    work = [0.0] * 8
    for part in parts:
        work[part.sender_rank] += sum(len(piece.layers) / piece.dcp_size for piece in part.pieces)
    assert work == [1.0] * 8


def hybrid_pair(chunk_bytes=8000):
    sender = FakeWorker(HYBRID, 100, ParallelConfig(6, tp=2), block=32)
    receiver = FakeWorker(HYBRID, 100, ParallelConfig(6, tp=2, pp=2, dcp=2))
    values = random_values(HYBRID, 100)
    sender.write(lambda key, dtype: [values[key]])
    return sender, receiver, DirectReader(sender, receiver, chunk_bytes)


def different(value):
    """Return a strategy for a value of the same type that is not this one."""
    if isinstance(value, int):
        far = st.sampled_from([-1, 2**31, 2**63 - 1, 2**64 - 1, -(2**63)])
        return (st.integers(value - 3, value + 17) | far).filter(lambda v: v != value)
    if isinstance(value, str):
        return st.sampled_from(["", "x", "int8", value + "0", value[::-1] + "z"])
    index = st.integers(0, len(value) - 1)
    edits = [
        index.map(lambda i: value[:i] + value[i + 1 :]),
        index.map(lambda i: value[: i + 1] + value[i:]),
        st.just(()),
    ]
    if not isinstance(value[0], msgspec.Struct):
        edits.append(index.flatmap(lambda i: different(value[i]).map(lambda v: put(value, i, v))))
    return st.one_of(edits)


def put(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def damaged(data, struct, path):
    """Return a copy with the field at `path` changed, in any one item of each tuple."""
    value = getattr(struct, path[0])
    if len(path) == 1:
        return replace(struct, **{path[0]: data.draw(different(value))})
    if isinstance(value, tuple):
        index = data.draw(st.integers(0, len(value) - 1))
        return replace(
            struct, **{path[0]: put(value, index, damaged(data, value[index], path[1:]))}
        )
    return replace(struct, **{path[0]: damaged(data, value, path[1:])})


FIELDS = [
    (*prefix, field)
    for prefix, struct in [
        ((), Manifest),
        (("entries",), SpanEntry),
        (("parts",), SpanPart),
        (("parts", "pieces"), Piece),
        (("chunks",), Chunk),
        (("chunks", "cut"), Cut),
    ]
    for field in struct.__struct_fields__
    if field != "cut"
]
CAUSES = {
    ("version",): "format version",
    ("fingerprint",): "fingerprint",
    ("token_hash",): "token hash",
    ("start",): "token range",
    ("stop",): "token range",
    ("entries",): "missing|extra",
    ("chunks",): "gap|overlap",
    ("parts",): "gap|overlap",
    ("chunks", "offsets"): "byte range",
    ("chunks", "sizes"): "byte range",
    **{("entries", f): f"wrong {f}" for f in ("axes", "shape", "dtype", "first_row")},
    **{("chunks", "cut", f): "gap|overlap|outside" for f in Cut.__struct_fields__},
}


@pytest.fixture(scope="module")
def pair():
    return hybrid_pair()


@pytest.mark.parametrize("path", FIELDS, ids=".".join)
@settings(max_examples=30)
@given(data=st.data())
def test_a_damaged_manifest_is_refused_and_changes_no_page(pair, path, data):
    _, receiver, reader = pair
    before = receiver.dump_pages()
    reader.num_fetched = 0
    reader.manifest = damaged(data, reader.plan.manifest, path)
    with pytest.raises(SpanError) as refusal:
        deliver(reader, receiver)
    assert re.match(r"layer -?\d+|every layer|part \d+", str(refusal.value))
    assert re.search(CAUSES.get(path, ""), str(refusal.value))
    assert reader.num_fetched == 0
    assert torch.equal(receiver.dump_pages(), before)


def test_a_square_state_cannot_arrive_transposed():
    _, receiver, reader = hybrid_pair()
    entries = [
        replace(e, axes=("head", "token", "value", "key")) if e.name == "state" else e
        for e in reader.manifest.entries
    ]
    reader.manifest = replace(reader.manifest, entries=tuple(entries))
    with pytest.raises(SpanError, match="layer 1 state: wrong axes"):
        deliver(reader, receiver)


def test_state_is_never_converted():
    _, receiver, reader = hybrid_pair()
    entries = [
        replace(e, dtype="bfloat16") if e.name == "state" else e for e in reader.manifest.entries
    ]
    reader.manifest = replace(reader.manifest, entries=tuple(entries))
    with pytest.raises(SpanError, match="layer 1 state: wrong dtype"):
        deliver(reader, receiver)


def test_parts_that_were_cut_for_another_layout_are_refused():
    sender, receiver, _ = hybrid_pair()
    with pytest.raises(SpanError, match="not cut for the receiver's layout"):
        deliver(DirectReader(sender, sender, 8000), receiver)


def test_only_the_requests_own_pages_are_filled():
    _, receiver, reader = hybrid_pair()

    def plan(req_blocks, max_chunk_bytes=1 << 20):
        return plan_import(reader.manifest, 2, receiver.span, req_blocks, max_chunk_bytes)

    with pytest.raises(SpanError, match="staging takes 100 at once"):
        plan(receiver.req_blocks, max_chunk_bytes=100)
    with pytest.raises(SpanError, match=r"layer 0 .* the request holds range\(0, 1\)"):
        plan(receiver.other_blocks)
    full = receiver.req_blocks._pages[2]
    full[1] = full[0]
    with pytest.raises(SpanError, match=r"layer 2 .* two blocks share a page"):
        plan(receiver.req_blocks)
    full[1] = receiver.other_blocks._pages[2][0]
    with pytest.raises(SpanError, match=r"layer 2 .* does not belong to this request"):
        plan(receiver.req_blocks)


def corrupt(data, segment):
    start = data.draw(st.integers(0, len(segment) - 1))
    size = data.draw(st.integers(1, len(segment) - start))
    stop = start + size
    flipped_bit = bytes([segment[start] ^ 1 << size % 8]) + segment[start + 1 : stop]
    never_written = bytes(size)
    flipped_signs = bytes(b ^ 0x80 if i % 4 == 3 else b for i, b in enumerate(segment))[start:stop]
    misplaced = segment[:size]
    middle = data.draw(st.sampled_from([flipped_bit, never_written, flipped_signs, misplaced]))
    return segment[:start] + middle + segment[stop:]


@settings(max_examples=80)
@given(st.data())
def test_a_damaged_chunk_is_scattered_on_no_rank(data):
    _, receiver, reader = hybrid_pair(chunk_bytes=200_000)
    plan = plan_import(reader.manifest, 2, receiver.span, receiver.req_blocks, 1 << 20)
    bad_chunk = data.draw(st.integers(0, len(plan.rank_chunks) - 1))
    ranks = [rank for rank, work in enumerate(plan.rank_chunks[bad_chunk]) if work.segments]
    bad_rank = data.draw(st.sampled_from(ranks))
    scattered = []

    def damage(chunk, rank, segments):
        if (chunk, rank) == (bad_chunk, bad_rank):
            index = data.draw(st.integers(0, len(segments) - 1))
            corrupted = corrupt(data, segments[index])
            assume(corrupted != segments[index])
            segments[index] = corrupted
        return segments

    def record_scatter(copies):
        scattered.extend(int(bound.copy.rows[0]) for bound in copies)

    for staging in receiver.stagings:
        staging._scatter = record_scatter
    reader.damage = damage
    with pytest.raises(SpanError, match=r"layer \d \w+: wrong checksum"):
        deliver(reader, receiver)
    cut = reader.manifest.chunks[bad_chunk].cut
    assert not any(cut.start <= row < cut.stop for row in scattered)


def test_undamaged_rows_of_another_span_are_not_taken_for_this_one():
    """A late read finds such rows, when the sender has used the buffer again."""
    sender, receiver, reader = hybrid_pair()
    sender.span = dataclasses.replace(sender.span, token_hash="other tokens")
    stale = DirectReader(sender, receiver, 8000)
    stale.manifest = reader.manifest
    before = receiver.dump_pages()
    with pytest.raises(SpanError, match="wrong checksum"):
        deliver(stale, receiver)
    assert torch.equal(receiver.dump_pages(), before)


def test_pages_that_were_given_up_in_mid_transfer_are_not_written():
    _, receiver, reader = hybrid_pair()

    def release_pages(chunk, rank, segments):
        receiver.req_blocks.release()
        return segments

    reader.damage = release_pages
    before = receiver.dump_pages()
    with pytest.raises(SpanError, match="gave up its pages"):
        deliver(reader, receiver)
    assert torch.equal(receiver.dump_pages(), before)
