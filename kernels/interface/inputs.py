"""How ops are told about a step: its batch, its caches, and the rows to sample or to stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class HostLengths:
    """A step's sequences as the host knows them, in the batch's order and without the padding."""

    req_slots: Sequence[int]
    query_lens: Sequence[int]
    context_lens: Sequence[int]  # the tokens that were cached before this step
    # The rows of `ForwardBatch.save_offsets` that have entries, by index and without their zeros.
    save_offsets: Mapping[int, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class ForwardBatch:
    """The tokens of one step, sequence after sequence. All tensors are dense and int32.

    Sequence s owns tokens [query_start_loc[s], query_start_loc[s + 1]). If `max_query_len` is 1,
    it owns token s. Otherwise a padding sequence may be empty, and the tokens after the last
    sequence are padding.
    """

    positions: Tensor  # [T], consecutive within a sequence
    token_req_slots: Tensor  # [T] each token's row in the block tables
    query_start_loc: Tensor  # [S + 1]
    req_slots: Tensor  # [S] each sequence's row in the block tables
    max_query_len: int  # no sequence owns more tokens than this
    # [S, any]: after how many of its tokens a sequence saves its recurrent state. A row ascends,
    # stays below the sequence's query length, and is filled up with zeros.
    save_offsets: Tensor | None = None
    # Ops get this only in a step that is not captured, since a graph is replayed at other lengths.
    host: HostLengths | None = None
    # [T] each token's row in RoPE's table, for a model in which that may differ from its position.
    rope_positions: Tensor | None = None
    # [T] the position after the last token that each token attends to, if attention is not causal
    # in this step. Within a sequence it never falls, and never passes the sequence's last token.
    visible_ends: Tensor | None = None

    @property
    def rope_rows(self) -> Tensor:
        """Each token's row in RoPE's table."""
        return self.positions if self.rope_positions is None else self.rope_positions


@dataclass(frozen=True)
class PagedCache:
    """One cached tensor of a layer, such as its keys.

    A request's row `i` is `data[block_table[req_slot, i // R], :, i % R]`.

    Under DCP, a rank holds only every `dcp_size`-th stripe of tokens, starting at stripe
    `dcp_rank`, in consecutive rows (see `local_seq_len` in core/parallel.py). `store` skips the
    other tokens. Attention does not see them, and supports no window or chunk.
    """

    data: Tensor  # [pages, H, R, D], strided; offsets into it need 64 bits
    block_table: Tensor  # [request slots, blocks] int32
    scales: Tensor | None = None  # float32 [pages, H, R, 1], if `data` is fp8: see fp8.py
    dcp_rank: int = 0
    dcp_size: int = 1


@dataclass(frozen=True)
class Convolution:
    """The arguments of one `causal_conv1d`."""

    out: Tensor
    x: Tensor
    taps: Tensor
    bias: Tensor | None
    state: PagedCache


@dataclass(frozen=True)
class AttentionMask:
    """Which earlier tokens a query attends to, besides itself. The default is all of them."""

    window: int = 0  # if set, the last `window` tokens, the query's own included
    chunk: int = 0  # if set, the tokens since the last multiple of `chunk`


@dataclass(frozen=True)
class StagedRows:
    """Rows of one cached tensor, and where they lie in the staging buffer.

    The same n rows are taken from each of L layers and H heads. In staging, a layer's rows are
    dense [H, n, width], and its checksums are dense [H, n] uint32. A row's checksum is computed
    modulo 2**32 over its little-endian 32-bit words w[0], w[1], ...:

        sum((w[i] ^ (w[i] >> 16)) * (2 * i + 1) * 0x9E3779B1)
            + mix(mix(salt + head) + row index)

    `mix` is MurmurHash3's 32-bit finaliser. Any change to a single word changes the checksum, and
    an intact row from another span, layer, head or position fails it too.
    """

    data: Tensor  # [pages, L, H, R, width], strided; a row is a whole number of words
    locations: Tensor  # [n, 3] int32: page, row within the page, row index in the sequence
    layers: Tensor  # [L, 3] int64: byte offset of the rows, of the checksums (multiples of 4), salt
    first_head: int = 0  # the model's index of head 0


@dataclass(frozen=True)
class SamplingMetadata:
    """How to sample one token from each of S rows of logits."""

    temperature: Tensor  # [S] float32; 0 takes the largest logit, and the first in a tie
    top_k: Tensor  # [S] int32; 0 keeps every token
    top_p: Tensor  # [S] float32; 1 keeps every token
    noise_keys: Tensor  # [S, 2] int32, which determine a row's Gumbel noise
    # Hints that hold for every row, so that a back end may skip work.
    all_greedy: bool = False
    no_top_k_top_p: bool = False
