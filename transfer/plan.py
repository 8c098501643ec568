"""Check a manifest against what the receiver needs, before any byte is copied."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ..cache.holding import Holding
from .manifest import VERSION, Chunk, Entry, Manifest, SpanError
from .span import Copy, SpanLayout, blocks_of, offsets_of


@dataclass(frozen=True)
class Load:
    """One chunk's way in: read `size` bytes, verify them, then make the copies."""

    size: int
    copies: tuple[Copy, ...]


def plan_import(
    manifest: Manifest, layout: SpanLayout, holding: Holding, room: int
) -> tuple[Load, ...]:
    """One load per chunk, each of at most `room` bytes, or a SpanError. Changes nothing."""
    _check_header(manifest, layout)
    for given, needed in itertools.zip_longest(manifest.entries, layout.entries):
        if given != needed:
            raise SpanError(_entry_problem(given, needed))
    _check_coverage(manifest.chunks, layout)
    _check_pages(layout, holding)
    loads = []
    for index, chunk in enumerate(manifest.chunks):
        _check_offsets(index, chunk, layout)
        if (size := layout.staged_bytes(chunk)) > room:
            where = _name(layout.entries[chunk.first_entry])
            raise SpanError(f"{where}: chunk {index} has {size} bytes, but staging takes {room}")
        loads.append(Load(size, tuple(layout.copies(chunk, holding))))
    return tuple(loads)


def _name(entry: Entry) -> str:
    return f"layer {entry.layer} {entry.name}"


def _check_header(manifest: Manifest, layout: SpanLayout) -> None:
    for what, given, needed in [
        ("format version", manifest.version, VERSION),
        ("model fingerprint", manifest.fingerprint, layout.fingerprint),
        ("token range", (manifest.start, manifest.stop), (0, layout.stop)),
        ("token hash", manifest.token_hash, layout.token_hash),
    ]:
        if given != needed:
            raise SpanError(f"every layer: the span's {what} is {given}, expected {needed}")


def _entry_problem(given: Entry | None, needed: Entry | None) -> str:
    if needed is None:
        assert given
        return f"{_name(given)}: extra entry, after the model's last"
    if given is None:
        return f"{_name(needed)}: missing from the span"
    if (given.layer, given.name) != (needed.layer, needed.name):
        return f"{_name(needed)}: missing or out of order, found {_name(given)} in its place"
    field = next(f for f in Entry.__struct_fields__ if getattr(given, f) != getattr(needed, f))
    found, expected = getattr(given, field), getattr(needed, field)
    return f"{_name(needed)}: wrong {field}: {found}, expected {expected}"


def _check_coverage(chunks: tuple[Chunk, ...], layout: SpanLayout) -> None:
    """The chunks must tile tokens and entries exactly, so that each row arrives once."""
    count = len(layout.entries)
    start = min(max(chunks[0].start, 0), layout.first_token) if chunks else layout.first_token
    stop, entry = start, 0
    for index, chunk in enumerate(chunks):
        where = f"{_name(layout.entries[entry])}: chunk {index}"
        if chunk.start != start or (entry and chunk.stop != stop):
            fault = "overlap" if chunk.start < start or (entry and chunk.stop > stop) else "gap"
            raise SpanError(
                f"{where} has tokens [{chunk.start}, {chunk.stop}): {fault} in token coverage, "
                f"which had reached {start}"
            )
        if not chunk.start < chunk.stop <= layout.stop:
            raise SpanError(f"{where} has tokens [{chunk.start}, {chunk.stop}), not in the span")
        if chunk.first_entry != entry:
            fault = "overlap" if chunk.first_entry < entry else "gap"
            raise SpanError(f"{where} starts at entry {chunk.first_entry}: {fault} in coverage")
        if not entry < chunk.entries.stop <= count:
            ranges = len(chunk.offsets) - 1
            raise SpanError(f"{where} has {ranges} byte ranges for {count - entry} entries left")
        stop, entry = chunk.stop, chunk.entries.stop
        if entry == count:
            start, entry = stop, 0
    if start != layout.stop:
        where = _name(layout.entries[entry])
        raise SpanError(f"{where}: gap in coverage, no chunk has tokens [{start}, {layout.stop})")


def _check_offsets(index: int, chunk: Chunk, layout: SpanLayout) -> None:
    needed = offsets_of(layout.sizes(chunk.start, chunk.stop)[0][chunk.entries])
    if chunk.offsets == needed:
        return
    ranges = zip(itertools.pairwise(chunk.offsets), itertools.pairwise(needed), strict=True)
    for entry, (given, expected) in zip(layout.entries[chunk.entries], ranges, strict=True):
        if given != expected:
            raise SpanError(
                f"{_name(entry)}: wrong byte range in chunk {index}: {given}, expected {expected}"
            )


def _check_pages(layout: SpanLayout, holding: Holding) -> None:
    for index, (group, rows) in enumerate(zip(layout.groups, layout.rows, strict=True)):
        if not rows:
            continue
        where = f"layer {group.layers[0]} (group {group.name})"
        blocks, held = blocks_of(group, rows), holding.held(index)
        if blocks.start < held.start or blocks.stop > held.stop:
            raise SpanError(f"{where}: the span fills blocks {blocks}, the request holds {held}")
        pages = holding.pages(index, blocks)
        for page in pages:
            if not holding.pool.belongs(page, index, holding):
                raise SpanError(f"{where}: page {page} does not belong to this request")
        if len(set(pages)) != len(pages):
            raise SpanError(f"{where}: two blocks share a page")
