"""The sender's plan, which cuts a span into chunks that fit the staging of both sides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from ...cache.groups import round_up
from ...cache.request_blocks import RequestBlocks
from ...core.parallel import STRIPE, ParallelConfig
from .import_plan import build_rank_chunks
from .manifest import VERSION, Chunk, Cut, Manifest
from .reshard import reshard
from .routes import Routes, get_routes, max_buffer_sizes
from .span import Dtypes, Span, cache_dtypes
from .work import RankChunk


class ExportPlan:
    """The manifest of an outgoing span, and each sending rank's work for each chunk.

    `sender` and `dtypes` default to those of the span's own groups. No chunk crosses one of the
    `breaks`, which are token positions and multiples of STRIPE. A chunk has as many layers as fit
    or, with `by_layer`, as many tokens.
    """

    def __init__(
        self,
        span: Span,
        receiver: ParallelConfig,
        chunk_bytes: int,
        sender: ParallelConfig | None = None,
        dtypes: Dtypes | None = None,
        breaks: Iterable[int] = (),
        by_layer: bool = False,
    ) -> None:
        sender = sender or span.groups[0].parallel
        dtypes = dtypes or cache_dtypes(span.groups)
        parts = reshard(span.groups, sender, receiver)
        routes = get_routes(span.groups, dtypes, parts, sender.world_size, receiver)
        bounds = _token_bounds(span, routes, chunk_bytes, breaks, by_layer)
        cuts = list(_plan_cuts(span, routes, chunk_bytes, bounds))
        sizes = routes.sizes(span, cuts)
        offsets = routes.offsets(sizes)
        chunks = tuple(
            Chunk(cut, tuple(offsets[index].tolist()), tuple(sizes[index].tolist()))
            for index, cut in enumerate(cuts)
        )
        self._span = span
        self._routes = routes
        self.buffer_sizes: list[int] = max_buffer_sizes(sizes, routes.parts_by_rank).tolist()
        self.manifest = Manifest(
            version=VERSION,
            fingerprint=span.fingerprint,
            token_hash=span.token_hash,
            start=span.start,
            stop=span.stop,
            entries=span.entries(dtypes),
            parts=parts,
            chunks=chunks,
        )

    def rank_chunks(self, chunk: int, req_blocks: RequestBlocks) -> list[RankChunk]:
        """Return each sending rank's share of a chunk, whose tokens must already have pages."""
        (rank_chunks,) = build_rank_chunks(
            span=self._span,
            routes=self._routes,
            parts_by_rank=self._routes.parts_by_sender,
            chunks=[self.manifest.chunks[chunk]],
            req_blocks=req_blocks,
        )
        return rank_chunks


def _plan_cuts(span: Span, routes: Routes, max_bytes: int, bounds: list[int]) -> Iterator[Cut]:
    """Yield cuts of at most `max_bytes` on any rank, unless one token of one layer is larger.

    The tokens between two `bounds` are split by layers if they are too large for one cut.
    """
    num_layers = span.groups[0].parallel.num_layers
    whole_cuts = [Cut(start, stop, 0, num_layers) for start, stop in itertools.pairwise(bounds)]
    whole_sizes = max_buffer_sizes(routes.sizes(span, whole_cuts), routes.parts_by_rank)
    for whole, size in zip(whole_cuts, whole_sizes, strict=True):
        if size <= max_bytes:
            yield whole
            continue
        # [layers + 1, parts]: the bytes that lie below each layer
        prefixes = [Cut(whole.start, whole.stop, 0, layer) for layer in range(num_layers + 1)]
        bytes_before = routes.sizes(span, prefixes)
        first_layer = 0
        while first_layer < num_layers:
            candidates = bytes_before[first_layer + 1 :] - bytes_before[first_layer]
            buffer_sizes = max_buffer_sizes(candidates, routes.parts_by_rank)
            num_fitting = int(np.searchsorted(buffer_sizes, max_bytes, "right"))
            stop_layer = first_layer + max(1, num_fitting)
            yield Cut(whole.start, whole.stop, first_layer, stop_layer)
            first_layer = stop_layer


def _token_bounds(
    span: Span, routes: Routes, max_bytes: int, breaks: Iterable[int], by_layer: bool
) -> list[int]:
    """Return the positions at which chunks begin, followed by the span's end.

    Each token costs more bytes from where a window group begins, so chunks get shorter there.
    That is not so for chunks that need to hold only one layer.
    """
    starts = {span.first_token(g) // STRIPE * STRIPE for g in range(len(span.groups))}
    starts.discard(span.stop)
    if not starts:  # a span with no rows still has one chunk
        starts = {span.stop - 1}
    if by_layer:
        starts = {min(starts)}
    starts |= {position for position in breaks if min(starts) < position < span.stop}
    bounds = []
    for start, stop in itertools.pairwise([*sorted(starts), span.stop]):
        max_tokens, alignment = routes.max_chunk_tokens(
            span, before=stop, max_bytes=max_bytes, one_layer=by_layer
        )
        # Make the chunks about equally long.
        num_chunks = math.ceil((stop - start) / max_tokens)
        chunk_tokens = round_up(math.ceil((stop - start) / num_chunks), alignment)
        bounds += range(start, stop, chunk_tokens)
    return [*bounds, span.stop]
