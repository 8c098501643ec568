"""The sender's plan: cut a span into chunks that fit both sides' staging, and describe it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from ...cache.groups import round_up
from ...cache.request_blocks import RequestBlocks
from ...core.parallel import STRIPE, ParallelConfig
from .import_plan import loads_of
from .manifest import VERSION, Chunk, Cut, Manifest
from .reshard import reshard
from .routes import Routes, get_routes, largest_buffers
from .span import Dtypes, Span, cache_dtypes
from .work import RankChunk


class ExportPlan:
    """A span on its way out. By default it leaves in the layout and dtypes of its own groups.

    No chunk reaches across one of the `breaks`, which are multiples of a stripe.
    """

    def __init__(
        self,
        span: Span,
        receiver: ParallelConfig,
        chunk_bytes: int,
        sender: ParallelConfig | None = None,
        dtypes: Dtypes | None = None,
        breaks: Iterable[int] = (),
    ) -> None:
        sender, dtypes = sender or span.groups[0].parallel, dtypes or cache_dtypes(span.groups)
        parts = reshard(span.groups, sender, receiver)
        self._span = span
        self._routes = routes = get_routes(span.groups, dtypes, parts, sender.world_size, receiver)
        cuts = list(_cuts(span, routes, chunk_bytes, breaks))
        sizes = routes.sizes(span, cuts)
        self.buffer_sizes: list[int] = largest_buffers(sizes, routes.sent + routes.read).tolist()
        ranges = zip(cuts, routes.offsets(sizes).tolist(), sizes.tolist(), strict=True)
        chunks = tuple(Chunk(cut, tuple(offsets), tuple(own)) for cut, offsets, own in ranges)
        header = VERSION, span.fingerprint, span.token_hash, span.start, span.stop
        self.manifest = Manifest(*header, span.entries(dtypes), parts, chunks)

    def rank_chunks(self, chunk: int, req_blocks: RequestBlocks) -> list[RankChunk]:
        """For each sending rank, once the chunk's tokens have pages."""
        chunks = self.manifest.chunks[chunk : chunk + 1]
        return loads_of(self._span, self._routes, self._routes.sent, chunks, req_blocks)[0]


def _cuts(span: Span, routes: Routes, limit: int, breaks: Iterable[int]) -> Iterator[Cut]:
    """Each has at most `limit` bytes on any rank, unless one token of one layer has more."""
    layers = span.groups[0].parallel.num_layers

    def buffers(cuts: list[Cut]) -> np.ndarray:
        return largest_buffers(routes.sizes(span, cuts), routes.sent + routes.read)

    stops = _stops(span, routes, limit, breaks)
    slices = [Cut(*tokens, 0, layers) for tokens in itertools.pairwise(stops)]
    for whole, size in zip(slices, buffers(slices), strict=True):
        first = 0
        while size > limit and first < layers:  # recurrent state, as a rule
            longer = [Cut(whole.start, whole.stop, first, n + 1) for n in range(first, layers)]
            cut = longer[max(0, int(np.searchsorted(buffers(longer), limit, "right")) - 1)]
            yield cut
            first = cut.stop_layer
        if size <= limit:
            yield whole


def _stops(span: Span, routes: Routes, limit: int, breaks: Iterable[int]) -> list[int]:
    """Token boundaries. Slices get shorter from where a window begins to add to each token."""
    begins = {span.first_token(g) // STRIPE * STRIPE for g in range(len(span.groups))}
    begins = begins - {span.stop} or {span.stop - 1}  # a span with no rows still has one chunk
    begins |= {at for at in breaks if min(begins) < at < span.stop}
    stops = []
    for begin, end in itertools.pairwise([*sorted(begins), span.stop]):
        most, unit = routes.tokens_within(span, end, limit)
        slices = -(-(end - begin) // most)
        stops += range(begin, end, round_up(-(-(end - begin) // slices), unit))  # of like sizes
    return [*stops, span.stop]
