"""The pages and staging of all the ranks of a worker, with one integer in place of each row.

Each integer lies at its row's real address, and names the row's layer, head and token prefix. So
a page that is shared wrongly, freed early or filled from the wrong bytes is seen at the next read.
"""

import numpy as np

from kvspan.cache.groups import PAGE_UNIT
from kvspan.core.parallel import STRIPE, local_seq_len
from kvspan.transfer.span.copies import plan_copies
from kvspan.transfer.span.manifest import SpanError
from kvspan.transfer.span.span import rows_in_range

from .loop import Violation

_CELL_BYTES = 64  # no row is smaller
_CELLS_PER_UNIT = PAGE_UNIT // _CELL_BYTES
WORD_BYTES = 4  # staging has an integer for each of these, since checksums are that small
_TAG_BITS = 8


class _GroupLayout:
    """Where a group's rows lie in a page. A lane is one head of one layer on one rank."""

    def __init__(self, group, max_length):
        (tensor,) = group.spec.tensors
        self.row_bytes = tensor.row_bytes
        self.lane_offsets = {}  # by (rank, layer, head)
        for rank_info in group.parallel.rank_infos():
            for layer_index, layer in enumerate(group.layers_at(rank_info)):
                for head_index, head in enumerate(rank_info.heads(tensor.num_heads)):
                    offset = layer_index * group.layer_bytes
                    offset += head_index * group.page_rows * tensor.row_bytes
                    self.lane_offsets[rank_info.rank, layer, head] = offset // _CELL_BYTES
        ranks, layers, heads = np.array(list(self.lane_offsets)).T[..., None]
        self.ranks = ranks
        self.layers = layers
        self.tags = layers * 8 + heads
        self.offsets = np.array(list(self.lane_offsets.values()))[:, None]

        positions = np.arange(max_length)
        owners = positions // STRIPE % group.dcp_size
        self.holds = ranks % group.dcp_size == owners  # [lane, position]
        self.blocks = positions // group.block_size * (not group.is_recurrent)
        self.row_offsets = local_seq_len(positions, owners, group.dcp_size) % group.page_rows


class RankMemory:
    """Reads and writes rows for steps, page copies and transfers."""

    def __init__(self, config):
        self._groups = config.groups
        max_length = config.max_model_len + 1
        self._layouts = [_GroupLayout(group, max_length) for group in config.groups]
        self._block_tables = np.zeros((len(config.groups), config.max_running, max_length), int)
        num_ranks = config.parallel.world_size
        sizes = {"device": config.settings.cache_size, "host": config.settings.host_cache_size}
        self._tiers = {
            tier: np.zeros((num_ranks, size // _CELL_BYTES), int) for tier, size in sizes.items()
        }
        self._device = self._tiers["device"]
        self.staging = np.zeros((num_ranks, config.staging_size // WORD_BYTES), int)

    def update_block_tables(self, updates):
        for group, req_slot, block, page in updates:
            self._block_tables[group, req_slot, block] = page

    def copy_pages(self, copies):
        for source_tier, source, target_tier, target, size in copies:
            cells = np.arange(size // _CELL_BYTES)
            values = self._tiers[source_tier][:, source * _CELLS_PER_UNIT + cells]
            self._tiers[target_tier][:, target * _CELLS_PER_UNIT + cells] = values

    def read_context(self, req_slot, length, prefixes):
        """Return the digests of a request's first `length` tokens, after checking every row.

        The last row names the prefix, by its key in `prefixes`. All the others must agree.
        """
        digests = None
        for g, (group, layout) in enumerate(zip(self._groups, self._layouts, strict=True)):
            rows = slice(group.spec.rows_needed(length).start, length)
            found = self._device[self._locate(g, req_slot, rows)]
            holds = layout.holds[:, rows]
            if digests is None:
                digests = prefixes.get(found[holds[:, -1].argmax(), -1] >> _TAG_BITS, ())
            if len(digests) != length:
                raise Violation(f"wrong row: {group.name} has no prefix of {length} tokens")
            wrong = holds & (found != (digests[rows] << _TAG_BITS) + layout.tags)
            if wrong.any():
                position = rows.start + wrong.any(0).argmax()
                raise Violation(f"wrong row: {group.name} at position {position} of {length}")
        return digests

    def plan_writes(self, req_slot, start, digests):
        """Yield [4, rows] for each group: each new row's layer, rank, cell and value."""
        for g, (group, layout) in enumerate(zip(self._groups, self._layouts, strict=True)):
            rows = slice(len(digests) - 1 if group.is_recurrent else start, len(digests))
            ranks, cells = self._locate(g, req_slot, rows)
            values = (digests[rows] << _TAG_BITS) + layout.tags
            lanes, columns = layout.holds[:, rows].nonzero()
            layers = layout.layers[lanes, 0]
            yield np.array([layers, ranks[lanes, 0], cells[lanes, columns], values[lanes, columns]])

    def plan_saved_state(self, req_slot, block, digest):
        """Yield writes like `plan_writes`, for a state that a step saves in the page of `block`."""
        for g, (group, layout) in enumerate(zip(self._groups, self._layouts, strict=True)):
            if group.is_recurrent:
                cells = self._block_tables[g, req_slot, block] * _CELLS_PER_UNIT + layout.offsets
                values = (digest << _TAG_BITS) + layout.tags
                yield np.array([layout.layers, layout.ranks, cells, values])[..., 0]

    def write_layer(self, writes, layer):
        _, ranks, cells, values = writes[:, writes[0] == layer]
        self._device[ranks, cells] = values

    def locate_chunk(self, rank, rank_chunk, offset):
        """Return [4, rows]: each row's cell, its word and checksum in staging, and its identity."""
        located = [np.zeros((4, 0), int)]
        cut = rank_chunk.cut
        for segment in rank_chunk.segments:
            for copy in plan_copies(segment, rank_chunk, self._groups):
                g = copy.tensor_slice.group
                layout = self._layouts[g]
                rows = rows_in_range(self._groups[g], rank_chunk.first_rows[g], cut.start, cut.stop)
                blocks = layout.blocks[copy.rows] - layout.blocks[rows.start]
                cells = np.array(rank_chunk.pages[g])[blocks] * _CELLS_PER_UNIT
                cells += layout.row_offsets[copy.rows]
                piece = copy.tensor_slice.piece
                base = offset + segment.local_offset
                for layer, (start, checksums, salt) in zip(
                    copy.layers, copy.offsets[0], strict=True
                ):
                    for head_index in range(piece.num_heads):
                        head = piece.first_head + head_index
                        index = np.arange(len(cells)) + head_index * len(cells)
                        columns = [
                            cells + layout.lane_offsets[rank, layer, head],
                            (base + start + index * layout.row_bytes) // WORD_BYTES,
                            (base + checksums) // WORD_BYTES + index,
                            (salt << 16) + (head << 12) + copy.rows.astype(int),
                        ]
                        located.append(np.array(columns))
        return np.concatenate(located, axis=1)

    def gather(self, rank, located):
        cells, words, checksums, identities = located
        self.staging[rank, words] = self._device[rank, cells]
        self.staging[rank, checksums] = self._device[rank, cells] ^ identities

    def verify(self, rank, located):
        _, words, checksums, identities = located
        if (self.staging[rank, words] ^ identities != self.staging[rank, checksums]).any():
            raise SpanError("wrong checksum")

    def scatter(self, rank, located):
        cells, words, _, _ = located
        self._device[rank, cells] = self.staging[rank, words]

    def _locate(self, g, req_slot, rows):
        layout = self._layouts[g]
        pages = self._block_tables[g, req_slot, layout.blocks[rows]]
        return layout.ranks, pages * _CELLS_PER_UNIT + layout.row_offsets[rows] + layout.offsets
