"""The receiver's plan, which checks a manifest against what it needs before any byte is copied."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...cache.request_blocks import RequestBlocks
from ...core.dtypes import CACHE_DTYPES
from .manifest import VERSION, Chunk, Manifest, SpanEntry, SpanError
from .routes import Routes, describe_piece, get_routes, max_buffer_sizes, pack_parts
from .span import Dtypes, Span, cache_dtypes, layer_order, rows_in_range
from .work import RankChunk, Segment


@dataclass(frozen=True)
class ImportPlan:
    """The reads and copies with which every rank receives a span."""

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
    """Plan the import of `span` into a request's pages, or raise SpanError. Nothing is changed.

    `num_senders` ranks send the span. A chunk may take `max_chunk_bytes` of each rank's staging.
    """
    _check_header(manifest, span)
    dtypes = check_entries(manifest.entries, span)
    routes = get_routes(span.groups, dtypes, manifest.parts, num_senders, span.groups[0].parallel)
    _check_cuts(manifest.chunks, span)
    sizes = routes.sizes(span, [chunk.cut for chunk in manifest.chunks])
    _check_byte_ranges(manifest, routes.offsets(sizes), sizes)
    buffer_sizes = max_buffer_sizes(sizes, routes.parts_by_receiver).tolist()
    for index, size in enumerate(buffer_sizes):
        if size > max_chunk_bytes:
            where = f"layer {manifest.chunks[index].cut.first_layer}: chunk {index}"
            raise SpanError(
                f"{where} has {size} bytes, but staging takes {max_chunk_bytes} at once"
            )
    check_pages(span, req_blocks)
    rank_chunks = build_rank_chunks(
        span=span,
        routes=routes,
        parts_by_rank=routes.parts_by_receiver,
        chunks=manifest.chunks,
        req_blocks=req_blocks,
    )
    return ImportPlan(rank_chunks, buffer_sizes, routes.group_bytes(span))


def build_rank_chunks(
    span: Span,
    routes: Routes,
    parts_by_rank: list[list[int]],
    chunks: Sequence[Chunk],
    req_blocks: RequestBlocks,
) -> list[list[RankChunk]]:
    """Return the work of one side's ranks, by chunk and then by rank."""
    sizes = np.array([chunk.sizes for chunk in chunks])
    bounds_by_rank = [pack_parts(sizes, parts).tolist() for parts in parts_by_rank]
    first_rows = [rows.start for rows in span.rows]
    by_chunk = []
    for index, chunk in enumerate(chunks):
        pages = []
        for g, group in enumerate(span.groups):
            rows = rows_in_range(group, first_rows[g], chunk.cut.start, chunk.cut.stop)
            pages.append(req_blocks.pages(g, group.blocks_of_rows(rows)) if rows else [])
        by_rank = []
        for parts, bounds in zip(parts_by_rank, bounds_by_rank, strict=True):
            segments = [
                Segment(
                    slices=routes.slices[part],
                    sender_rank=routes.parts[part].sender_rank,
                    remote_offset=chunk.offsets[part],
                    local_offset=local_offset,
                    size=chunk.sizes[part],
                )
                for part, local_offset in zip(parts, bounds[index], strict=False)
                if chunk.sizes[part]
            ]
            rank_chunk = RankChunk(
                checksum_seed=span.checksum_seed,
                first_rows=first_rows,
                cut=chunk.cut,
                segments=segments,
                pages=pages,
            )
            by_rank.append(rank_chunk)
        by_chunk.append(by_rank)
    return by_chunk


def check_entries(entries: tuple[SpanEntry, ...], span: Span) -> Dtypes:
    """Check a manifest's entries against the span, and return the dtypes that the sender uses.

    Only keys, values and latents may arrive in another dtype than the receiver's.
    """
    dtypes = [list(group_dtypes) for group_dtypes in cache_dtypes(span.groups)]
    for entry, (layer, g, t) in zip(entries, layer_order(span.groups), strict=False):
        group = span.groups[g]
        convertible = group.spec.follows_kv_dtype and entry.dtype in CACHE_DTYPES
        if convertible and layer == group.layers[0]:
            dtypes[g][t] = entry.dtype
    sender_dtypes = tuple(map(tuple, dtypes))
    for actual, expected in itertools.zip_longest(entries, span.entries(sender_dtypes)):
        if actual != expected:
            raise SpanError(_describe_mismatch(actual, expected))
    return sender_dtypes


def _check_header(manifest: Manifest, span: Span) -> None:
    for what, actual, expected in [
        ("format version", manifest.version, VERSION),
        ("model fingerprint", manifest.fingerprint, span.fingerprint),
        ("token range", (manifest.start, manifest.stop), (span.start, span.stop)),
        ("token hash", manifest.token_hash, span.token_hash),
    ]:
        if actual != expected:
            raise SpanError(f"every layer: the span's {what} is {actual}, expected {expected}")


def _describe_mismatch(actual: SpanEntry | None, expected: SpanEntry | None) -> str:
    if expected is None:
        assert actual
        return f"layer {actual.layer} {actual.name}: extra entry, after the model's last"
    where = f"layer {expected.layer} {expected.name}"
    if actual is None:
        return f"{where}: missing from the span"
    if (actual.layer, actual.name) != (expected.layer, expected.name):
        return f"{where}: missing or out of order, found layer {actual.layer} {actual.name} instead"
    fields = SpanEntry.__struct_fields__
    field = next(name for name in fields if getattr(actual, name) != getattr(expected, name))
    return f"{where}: wrong {field}: {getattr(actual, field)}, expected {getattr(expected, field)}"


def _check_cuts(chunks: tuple[Chunk, ...], span: Span) -> None:
    """Check that the cuts tile the span's tokens and layers, so that each row arrives once."""
    num_layers = span.groups[0].parallel.num_layers
    first_token = min(span.first_token(g) for g in range(len(span.groups)))
    # The next cut must begin at token `start` and at `layer`. If that is not layer 0, the cut
    # continues the tokens of the previous one, and so must end at `stop`. The first cut may begin
    # before the span's first token, since senders round down to a stripe.
    start = min(first_token, max(chunks[0].cut.start, 0) if chunks else span.stop - 1)
    stop = start
    layer = 0
    for index, chunk in enumerate(chunks):
        cut = chunk.cut
        fault = None
        if cut.start < start or cut.first_layer < layer or (layer > 0 and cut.stop > stop):
            fault = "overlap in coverage"
        elif cut.start > start or cut.first_layer > layer or (layer > 0 and cut.stop < stop):
            fault = "gap in coverage"
        elif not (start < cut.stop <= span.stop and layer < cut.stop_layer <= num_layers):
            fault = "empty or outside the span"
        if fault:
            raise SpanError(
                f"layer {layer}: chunk {index} has tokens [{cut.start}, {cut.stop}) of layers "
                f"[{cut.first_layer}, {cut.stop_layer}): {fault}"
            )
        stop = cut.stop
        layer = cut.stop_layer
        if layer == num_layers:
            start = stop
            layer = 0
    if start != span.stop:
        raise SpanError(
            f"layer {layer}: gap in coverage, nothing has tokens [{start}, {span.stop})"
        )


def _check_byte_ranges(manifest: Manifest, offsets: np.ndarray, sizes: np.ndarray) -> None:
    """Check the manifest's byte ranges against those that the receiver has computed itself."""
    by_chunk = zip(manifest.chunks, offsets.tolist(), sizes.tolist(), strict=True)
    for index, (chunk, expected_offsets, expected_sizes) in enumerate(by_chunk):
        if list(chunk.offsets) == expected_offsets and list(chunk.sizes) == expected_sizes:
            continue
        actual_ranges = itertools.zip_longest(chunk.offsets, chunk.sizes)
        expected_ranges = zip(expected_offsets, expected_sizes, strict=True)
        pairs = itertools.zip_longest(actual_ranges, expected_ranges)
        for part, (actual, expected) in enumerate(pairs):
            if actual != expected:
                nearest_part = manifest.parts[min(part, len(manifest.parts) - 1)]
                raise SpanError(
                    f"{describe_piece(nearest_part.pieces[0])}: wrong byte range in chunk {index}: "
                    f"offset and size are {actual}, expected {expected}"
                )


def check_pages(span: Span, req_blocks: RequestBlocks) -> None:
    """Check that each block that the span fills has a page that only this request uses."""
    for g, (group, rows) in enumerate(zip(span.groups, span.rows, strict=True)):
        if not rows:
            continue
        where = f"layer {group.layers[0]} (group {group.name})"
        blocks = group.blocks_of_rows(rows)
        held = req_blocks.held_blocks(g)
        if blocks.start < held.start or blocks.stop > held.stop:
            raise SpanError(f"{where}: the span fills blocks {blocks}, the request holds {held}")
        pages = req_blocks.pages(g, blocks)
        for page in pages:
            if not req_blocks.pool.is_exclusive(page, g, req_blocks):
                raise SpanError(f"{where}: page {page} does not belong to this request")
        if len(set(pages)) != len(pages):
            raise SpanError(f"{where}: two blocks share a page")
