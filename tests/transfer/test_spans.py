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
    DirectFeed,
    End,
    attention,
    deliver,
    latent,
    layouts,
    models,
    random_values,
    recurrent,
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
    lacks = start, data.draw(st.integers(0, start) | st.just(start))
    kinds, kernels = st.tuples(layouts(caches), BLOCKS), st.sampled_from(["c", "c", "torch"])
    sender, receiver = (
        End(caches, length, *data.draw(kinds), dtype, data.draw(kernels), lacks)
        for dtype in kv_dtypes
    )
    values, sent = random_values(caches, length), {}
    sender.write(lambda key, dtype: sent.setdefault(key, encoded(values[key], dtype)))
    chunk_bytes = data.draw(st.sampled_from([6_000, 20_000, 200_000]))

    sizes = deliver(DirectFeed(sender, receiver, chunk_bytes), receiver)
    arrived = receiver.snapshot()

    # Every byte of every rank: its slice where it belongs, and nothing anywhere else.
    for storage in receiver.storages:
        storage.pool.fill_(0xFF)
    receiver.write(
        lambda key, dtype: (
            sent[key] if sent[key][0].dtype == dtype else encoded(fp8.dequantise(*sent[key]), dtype)
        ),
        lacks,
    )
    assert torch.equal(arrived, receiver.snapshot())
    for group in sender.groups:
        geometry = group.geometry
        since = {"full": lacks[0], "recurrent": 0}.get(geometry.reach, lacks[1])
        rows = [row for row in geometry.rows_needed(length) if row >= since // geometry.stride]
        assert sizes[group.name] == len(group.layers) * len(rows) * geometry.row_bytes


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
def test_holders_of_the_same_data_share_the_sending(receiver):
    parts = reshard(build_groups(((latent(8),),) * 8, 16), ParallelConfig(8, tp=8), receiver)
    work = [0.0] * 8
    for part in parts:
        work[part.sender_rank] += sum(len(piece.layers) / piece.dcp_size for piece in part.pieces)
    assert work == [1.0] * 8


def hybrid_pair(chunk_bytes=8000):
    sender = End(HYBRID, 100, ParallelConfig(6, tp=2), block=32)
    receiver = End(HYBRID, 100, ParallelConfig(6, tp=2, pp=2, dcp=2))
    values = random_values(HYBRID, 100)
    sender.write(lambda key, dtype: [values[key]])
    return sender, receiver, DirectFeed(sender, receiver, chunk_bytes)


def other(value):
    """Strategies for a value of the same type that is not this one."""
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
        edits.append(index.flatmap(lambda i: other(value[i]).map(lambda v: put(value, i, v))))
    return st.one_of(edits)


def put(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def damaged(data, struct, path):
    """A copy with one field changed. A path goes through tuples by way of any one item."""
    value = getattr(struct, path[0])
    if len(path) == 1:
        return replace(struct, **{path[0]: data.draw(other(value))})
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
    _, receiver, feed = pair
    before, feed.fetched = receiver.snapshot(), 0
    feed.offered = damaged(data, feed.offering.manifest, path)
    with pytest.raises(SpanError) as refusal:
        deliver(feed, receiver)
    assert re.match(r"layer -?\d+|every layer|part \d+", str(refusal.value))
    assert re.search(CAUSES.get(path, ""), str(refusal.value))
    assert feed.fetched == 0
    assert torch.equal(receiver.snapshot(), before)


def test_a_square_state_cannot_arrive_transposed():
    _, receiver, feed = hybrid_pair()
    entries = [
        replace(e, axes=("head", "token", "value", "key")) if e.name == "state" else e
        for e in feed.offered.entries
    ]
    feed.offered = replace(feed.offered, entries=tuple(entries))
    with pytest.raises(SpanError, match="layer 1 state: wrong axes"):
        deliver(feed, receiver)


def test_state_is_never_converted():
    _, receiver, feed = hybrid_pair()
    entries = [
        replace(e, dtype="bfloat16") if e.name == "state" else e for e in feed.offered.entries
    ]
    feed.offered = replace(feed.offered, entries=tuple(entries))
    with pytest.raises(SpanError, match="layer 1 state: wrong dtype"):
        deliver(feed, receiver)


def test_parts_that_were_cut_for_another_layout_are_refused():
    sender, receiver, _ = hybrid_pair()
    with pytest.raises(SpanError, match="not cut for the receiver's layout"):
        deliver(DirectFeed(sender, sender, 8000), receiver)


def test_only_the_requests_own_pages_are_filled():
    _, receiver, feed = hybrid_pair()

    def plan(req_blocks, room=1 << 20):
        return plan_import(feed.offered, 2, receiver.span, req_blocks, room)

    with pytest.raises(SpanError, match="staging takes 100 at once"):
        plan(receiver.req_blocks, room=100)
    with pytest.raises(SpanError, match=r"layer 0 .* the request holds range\(0, 1\)"):
        plan(receiver.neighbour)
    full = receiver.req_blocks._pages[2]
    full[1] = full[0]
    with pytest.raises(SpanError, match=r"layer 2 .* two blocks share a page"):
        plan(receiver.req_blocks)
    full[1] = receiver.neighbour._pages[2][0]
    with pytest.raises(SpanError, match=r"layer 2 .* does not belong to this request"):
        plan(receiver.req_blocks)


def spoil(data, parcel):
    at = data.draw(st.integers(0, len(parcel) - 1))
    size = data.draw(st.integers(1, len(parcel) - at))
    middle = data.draw(
        st.sampled_from(
            [
                bytes([parcel[at] ^ 1 << size % 8]) + parcel[at + 1 : at + size],  # one bit
                bytes(size),  # never written
                bytes(b ^ 0x80 * (i % 4 == 3) for i, b in enumerate(parcel))[
                    at : at + size
                ],  # signs
                parcel[:size],  # misplaced
            ]
        )
    )
    return parcel[:at] + middle + parcel[at + size :]


@settings(max_examples=80)
@given(st.data())
def test_a_damaged_chunk_is_scattered_on_no_rank(data):
    _, receiver, feed = hybrid_pair(chunk_bytes=200_000)
    plan = plan_import(feed.offered, 2, receiver.span, receiver.req_blocks, 1 << 20)
    chunk = data.draw(st.integers(0, len(plan.rank_chunks) - 1))
    ranks = [rank for rank, load in enumerate(plan.rank_chunks[chunk]) if load.segments]
    rank, scattered = data.draw(st.sampled_from(ranks)), []

    def damage(*where_and_parcels):
        *where, segments = where_and_parcels
        if where == [chunk, rank]:
            index = data.draw(st.integers(0, len(segments) - 1))
            spoilt = spoil(data, segments[index])
            assume(spoilt != segments[index])
            segments[index] = spoilt
        return segments

    for staging in receiver.stagings:
        staging._scatter = lambda moves: scattered.extend(int(m.copy.rows[0]) for m in moves)
    feed.damage = damage
    with pytest.raises(SpanError, match=r"layer \d \w+: wrong checksum"):
        deliver(feed, receiver)
    cut = feed.offered.chunks[chunk].cut
    assert not any(cut.start <= row < cut.stop for row in scattered)


def test_sound_rows_of_another_span_are_not_taken_for_this_one():
    """What a late read finds, when the sender has used the buffer again."""
    sender, receiver, feed = hybrid_pair()
    sender.span = dataclasses.replace(sender.span, token_hash="other tokens")
    stale = DirectFeed(sender, receiver, 8000)
    stale.offered = feed.offered
    before = receiver.snapshot()
    with pytest.raises(SpanError, match="wrong checksum"):
        deliver(stale, receiver)
    assert torch.equal(receiver.snapshot(), before)


def test_pages_that_were_given_up_in_mid_transfer_are_not_written():
    _, receiver, feed = hybrid_pair()
    feed.damage = lambda chunk, rank, segments: receiver.req_blocks.release() or segments
    before = receiver.snapshot()
    with pytest.raises(SpanError, match="gave up its pages"):
        deliver(feed, receiver)
    assert torch.equal(receiver.snapshot(), before)
