"""The receiver's plan: check a manifest against what it needs, before any byte is copied."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...cache.request_blocks import RequestBlocks
from ...core.dtypes import CACHE_DTYPES
from .manifest import VERSION, Chunk, Manifest, SpanEntry, SpanError
from .routes import Routes, get_routes, largest_buffers, name_of, pack
from .span import Dtypes, Span, cache_dtypes, layer_order, rows_in_range
from .work import RankChunk, Segment


@dataclass(frozen=True)
class ImportPlan:
    rank_chunks: list[list[RankChunk]]  # by chunk, then by receiving rank
    buffer_sizes: list[int]  # by chunk
    group_bytes: dict[str, int]


def plan_import(
    manifest: Manifest,
    num_senders: int,
    span: Span,
    req_blocks: RequestBlocks,
    max_chunk_bytes: int,
) -> ImportPlan:
    """The reads and copies of every rank, or a SpanError. It changes nothing.

    `holders` ranks send the span. `room` is the most that one chunk may take of a rank's staging.
    """
    _check_header(manifest, span)
    dtypes = check_entries(manifest.entries, span)
    layout = span.groups[0].parallel
    routes = get_routes(span.groups, dtypes, manifest.parts, num_senders, layout)
    _check_cuts(manifest.chunks, span)
    sizes = routes.sizes(span, [chunk.cut for chunk in manifest.chunks])
    _check_byte_ranges(manifest, routes.offsets(sizes), sizes)
    buffer_sizes = largest_buffers(sizes, routes.read).tolist()
    for index, size in enumerate(buffer_sizes):
        if size > max_chunk_bytes:
            where = f"layer {manifest.chunks[index].cut.first_layer}: chunk {index}"
            raise SpanError(
                f"{where} has {size} bytes, but staging takes {max_chunk_bytes} at once"
            )
    _check_pages(span, req_blocks)
    loads = loads_of(span, routes, routes.read, manifest.chunks, req_blocks)
    return ImportPlan(loads, buffer_sizes, routes.group_bytes(span))


def loads_of(
    span: Span,
    routes: Routes,
    ranks: list[list[int]],
    chunks: Sequence[Chunk],
    req_blocks: RequestBlocks,
) -> list[list[RankChunk]]:
    """By chunk and rank. `ranks` has each rank's parts: those that it sends, or reads."""
    sizes = np.array([chunk.sizes for chunk in chunks])
    packed = [pack(sizes, parts).tolist() for parts in ranks]
    loads, firsts = [], [rows.start for rows in span.rows]
    for index, chunk in enumerate(chunks):
        pages = []
        for g, group in enumerate(span.groups):
            rows = rows_in_range(group, firsts[g], chunk.cut.start, chunk.cut.stop)
            pages.append(req_blocks.pages(g, group.blocks_of_rows(rows)) if rows else [])
        loads.append([])
        for parts, bounds in zip(ranks, packed, strict=True):
            segments = [
                Segment(
                    routes.strips[p], routes.parts[p].sender_rank, chunk.offsets[p], local, size
                )
                for p, local in zip(parts, bounds[index], strict=False)
                if (size := chunk.sizes[p])
            ]
            loads[-1].append(RankChunk(span.checksum_seed, firsts, chunk.cut, segments, pages))
    return loads


def _check_header(manifest: Manifest, span: Span) -> None:
    for what, given, needed in [
        ("format version", manifest.version, VERSION),
        ("model fingerprint", manifest.fingerprint, span.fingerprint),
        ("token range", (manifest.start, manifest.stop), (span.start, span.stop)),
        ("token hash", manifest.token_hash, span.token_hash),
    ]:
        if given != needed:
            raise SpanError(f"every layer: the span's {what} is {given}, expected {needed}")


def check_entries(entries: tuple[SpanEntry, ...], span: Span) -> Dtypes:
    """Returns the dtypes that the sender uses. Only keys, values and latents may have others."""
    dtypes = [list(own) for own in cache_dtypes(span.groups)]
    for entry, (layer, g, t) in zip(entries, layer_order(span.groups), strict=False):
        group = span.groups[g]
        convertible = group.spec.follows_kv_dtype and entry.dtype in CACHE_DTYPES
        if convertible and layer == group.layers[0]:
            dtypes[g][t] = entry.dtype
    sent = tuple(map(tuple, dtypes))
    for given, needed in itertools.zip_longest(entries, span.entries(sent)):
        if given != needed:
            raise SpanError(_entry_problem(given, needed))
    return sent


def _entry_problem(given: SpanEntry | None, needed: SpanEntry | None) -> str:
    if needed is None:
        assert given
        return f"layer {given.layer} {given.name}: extra entry, after the model's last"
    where = f"layer {needed.layer} {needed.name}"
    if given is None:
        return f"{where}: missing from the span"
    if (given.layer, given.name) != (needed.layer, needed.name):
        return f"{where}: missing or out of order, found layer {given.layer} {given.name} instead"
    field = next(f for f in SpanEntry.__struct_fields__ if getattr(given, f) != getattr(needed, f))
    return f"{where}: wrong {field}: {getattr(given, field)}, expected {getattr(needed, field)}"


def _check_cuts(chunks: tuple[Chunk, ...], span: Span) -> None:
    """The cuts must tile tokens and layers exactly, so that each row arrives once."""
    layers = span.groups[0].parallel.num_layers
    start = min(map(span.first_token, range(len(span.groups))))
    start = min(max(chunks[0].cut.start, 0), start) if chunks else min(start, span.stop - 1)
    stop, layer = start, 0
    for index, chunk in enumerate(chunks):
        cut, fault = chunk.cut, None
        if cut.start < start or cut.first_layer < layer or (layer and cut.stop > stop):
            fault = "overlap in coverage"
        elif cut.start > start or cut.first_layer > layer or (layer and cut.stop < stop):
            fault = "gap in coverage"
        elif not (start < cut.stop <= span.stop and layer < cut.stop_layer <= layers):
            fault = "empty or outside the span"
        if fault:
            raise SpanError(
                f"layer {layer}: chunk {index} has tokens [{cut.start}, {cut.stop}) of layers "
                f"[{cut.first_layer}, {cut.stop_layer}): {fault}"
            )
        stop, layer = cut.stop, cut.stop_layer
        if layer == layers:
            start, layer = stop, 0
    if start != span.stop:
        raise SpanError(
            f"layer {layer}: gap in coverage, nothing has tokens [{start}, {span.stop})"
        )


def _check_byte_ranges(manifest: Manifest, offsets: np.ndarray, sizes: np.ndarray) -> None:
    expected = zip(manifest.chunks, offsets.tolist(), sizes.tolist(), strict=True)
    for index, (chunk, starts, lengths) in enumerate(expected):
        if (list(chunk.offsets), list(chunk.sizes)) == (starts, lengths):
            continue
        given = itertools.zip_longest(chunk.offsets, chunk.sizes)
        ranges = itertools.zip_longest(given, zip(starts, lengths, strict=True))
        part, (found, needed) = next((p, r) for p, r in enumerate(ranges) if r[0] != r[1])
        where = name_of(manifest.parts[min(part, len(starts) - 1)].pieces[0])
        raise SpanError(
            f"{where}: wrong byte range in chunk {index}: offset and size are {found}, "
            f"expected {needed}"
        )


def _check_pages(span: Span, req_blocks: RequestBlocks) -> None:
    for index, (group, rows) in enumerate(zip(span.groups, span.rows, strict=True)):
        if not rows:
            continue
        where = f"layer {group.layers[0]} (group {group.name})"
        blocks, held = group.blocks_of_rows(rows), req_blocks.held_blocks(index)
        if blocks.start < held.start or blocks.stop > held.stop:
            raise SpanError(f"{where}: the span fills blocks {blocks}, the request holds {held}")
        pages = req_blocks.pages(index, blocks)
        for page in pages:
            if not req_blocks.pool.is_exclusive(page, index, req_blocks):
                raise SpanError(f"{where}: page {page} does not belong to this request")
        if len(set(pages)) != len(pages):
            raise SpanError(f"{where}: two blocks share a page")
