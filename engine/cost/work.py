"""What one rank reads and computes for a token, summed from a model's description."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ...core.dtypes import ITEM_SIZE, row_planes
from ...core.parallel import ParallelConfig, RankInfo
from ...models.loading.quant_layout import QuantLayout
from ...models.loading.quant_plan import QuantPlan
from ...models.spec.blocks import Attention, Block, Experts, LatentAttention, Mlp
from ...models.spec.model import Branch, ModelSpec
from ...models.spec.tensor_parallel import shard_block, shard_vocabulary
from ...models.spec.weight_map import WeightSlice, iter_weight_slices
from .profiles import BlockKind

WeightFormat = Literal["plain", "fp8", "mxfp4", "nvfp4", "int4"]
_QUANTISED_BYTES = {"fp8": 1.0, "mxfp4": 0.5 + 1 / 32, "nvfp4": 0.5 + 1 / 16}  # with their scales
# A branch reads the float32 residual for its norm, writes the result, and then adds to it.
_RESIDUAL_BYTES = 14
_UNLIMITED = 1 << 40


class MatrixClass(NamedTuple):
    """Matrices that cost alike."""

    format: WeightFormat
    share: float = 1.0  # the probability that a token is multiplied by one; below 1 for experts


@dataclass
class MatrixTotals:
    """The sums over the matrices of one class."""

    num_values: float = 0
    num_bytes: float = 0
    num_inputs: float = 0  # the sum, over matmuls, of each one's input width


@dataclass
class AttentionTotals:
    """The sums over the layers that attend equally far back. A pair is a query and a key."""

    bytes_per_key: float = 0
    decode_flops_per_pair: float = 0
    prompt_flops_per_pair: float = 0


@dataclass
class RankWork:
    """The work of some blocks on one rank."""

    matrices: dict[MatrixClass, MatrixTotals] = field(
        default_factory=lambda: defaultdict(MatrixTotals)
    )
    # By the most keys that a query reads.
    attention: dict[int, AttentionTotals] = field(
        default_factory=lambda: defaultdict(AttentionTotals)
    )
    state_bytes: float = 0  # of one request's recurrent state
    recurrent_flops: float = 0  # for one token
    activation_bytes: float = 0  # read and written for one token
    blocks: Counter[BlockKind] = field(default_factory=Counter)

    @property
    def weight_bytes(self) -> float:
        return sum(totals.num_bytes for totals in self.matrices.values())

    def add(self, other: RankWork) -> None:
        for matrix_class, matrices in other.matrices.items():
            _add_fields(self.matrices[matrix_class], matrices)
        for max_keys, attention in other.attention.items():
            _add_fields(self.attention[max_keys], attention)
        self.state_bytes += other.state_bytes
        self.recurrent_flops += other.recurrent_flops
        self.activation_bytes += other.activation_bytes
        self.blocks += other.blocks


@dataclass(frozen=True)
class StageWork:
    """The work and the weights of one rank of a pipeline stage."""

    layers: RankWork  # for every token
    head: RankWork  # for every sampled token. It is empty but on the last stage.
    weight_bytes: int
    buffer_bytes_per_token: int  # Layers share their buffers, so this is for the largest.


class ModelWork:
    """Works out each stage's work in any layout that the model can take."""

    def __init__(self, spec: ModelSpec, raw_config: Mapping[str, Any], dtype: str) -> None:
        self.spec = spec
        self.dtype = dtype
        self._quant_plan = QuantPlan(raw_config)
        self._formats: dict[str, tuple[WeightFormat, float]] = {}  # by tensor name
        self._layers: dict[tuple[int, int, bool, str], list[RankWork]] = {}

    def stages(self, parallel: ParallelConfig, kv_dtype: str = "auto") -> list[StageWork]:
        """Describe each stage's last rank, which has the most experts."""
        spec = self.spec
        rank_info = parallel.rank_info(parallel.tp - 1)
        layers = self._measure_layers(rank_info, self.dtype if kv_dtype == "auto" else kv_dtype)
        head = RankWork()
        self._add_matrices(head, shard_vocabulary(spec.head, spec.vocab_size, rank_info))
        embedding_bytes = math.ceil(spec.vocab_size / parallel.tp) * spec.hidden_size
        embedding_bytes *= ITEM_SIZE[self.dtype]
        shares_head = parallel.pp == 1 and spec.head == spec.embedding

        stages = []
        for stage in range(parallel.pp):
            own_layers = [layers[index] for index in parallel.stage_layers(stage)]
            total = RankWork()
            for layer in own_layers:
                total.add(layer)
            own_head = head if stage == parallel.pp - 1 else RankWork()
            weight_bytes = total.weight_bytes + own_head.weight_bytes
            if stage == 0 and not shares_head:
                weight_bytes += embedding_bytes
            buffer_bytes = max(layer.activation_bytes for layer in own_layers)
            stages.append(StageWork(total, own_head, int(weight_bytes), int(buffer_bytes)))
        return stages

    def _measure_layers(self, rank_info: RankInfo, kv_dtype: str) -> list[RankWork]:
        parallel = rank_info.parallel
        key = (parallel.tp, parallel.dcp, parallel.expert_parallel, kv_dtype)
        if key not in self._layers:
            self._layers[key] = []
            for layer in self.spec.layers:
                work = RankWork()
                self._add_branch(work, layer.mixer, rank_info, kv_dtype)
                self._add_branch(work, layer.feed_forward, rank_info, kv_dtype)
                self._layers[key].append(work)
        return self._layers[key]

    def _add_branch(
        self, work: RankWork, branch: Branch[Block], rank_info: RankInfo, kv_dtype: str
    ) -> None:
        spec = self.spec
        work.activation_bytes += _RESIDUAL_BYTES * spec.hidden_size * max(1, spec.num_streams)
        if branch.residual_attention:
            work.activation_bytes += 4 * spec.hidden_size * branch.residual_attention.num_sums
        self._add_matrices(work, branch.connection)
        if isinstance(branch.block, Experts):
            self._add_experts(work, branch.block, rank_info)
            return
        block = shard_block(branch.block, rank_info)
        assert not isinstance(block, Experts)
        self._add_matrices(work, block)
        if isinstance(block, Mlp):
            work.blocks["mlp"] += 1
        elif isinstance(block, Attention):
            _add_attention(work, block, rank_info.parallel.dcp, kv_dtype)
        elif isinstance(block, LatentAttention):
            _add_latent_attention(work, block, rank_info.parallel.dcp, kv_dtype)
        else:
            shape = block.recurrence.shape
            work.blocks["recurrent"] += 1
            work.state_bytes += sum(cache.row_bytes for cache in block.caches(self.dtype))
            # The state is read by the key, updated, and read by the query.
            work.recurrent_flops += 6 * shape.num_heads * shape.key_size * shape.value_size

    def _add_experts(self, work: RankWork, block: Experts, rank_info: RankInfo) -> None:
        """Add an MoE block. Its experts are alike, so only the first is sliced and weighed."""
        num_experts = block.num_experts
        if rank_info.parallel.expert_parallel:
            num_local = len(rank_info.experts(num_experts))
            expert = block.experts[0]
        else:
            num_local = num_experts
            expert = shard_block(block.experts[0], rank_info)
        work.blocks["experts"] += 1
        self._add_matrices(work, expert, num_local, share=block.router.top_k / num_experts)
        self._add_matrices(work, (block.router, block.shared_gate))
        if block.latent:
            sliced = shard_block(replace(block, experts=block.experts[:1]), rank_info)
            assert isinstance(sliced, Experts)
            self._add_matrices(work, sliced.latent)
        if block.shared:
            self._add_matrices(work, shard_block(block.shared, rank_info))

    def _add_matrices(
        self, work: RankWork, description: object, copies: int = 1, share: float = 1.0
    ) -> None:
        item_size = ITEM_SIZE[self.dtype]
        input_widths: set[tuple[MatrixClass, int]] = set()  # Parts of equal width are one matmul.
        for part in dict.fromkeys(iter_weight_slices(description)):
            num_values = math.prod(len(axis) for axis in part.selection if isinstance(axis, range))
            weight_format, bytes_per_value = self._find_format(part)
            matrix_class = MatrixClass(weight_format, share)
            totals = work.matrices[matrix_class]
            totals.num_values += copies * num_values
            totals.num_bytes += copies * num_values * bytes_per_value
            if num_values > part.num_rows:
                input_widths.add((matrix_class, num_values // part.num_rows))
                work.activation_bytes += 2 * item_size * part.num_rows * copies * share
        for matrix_class, width in input_widths:
            work.matrices[matrix_class].num_inputs += width

    def _find_format(self, part: WeightSlice) -> tuple[WeightFormat, float]:
        """Return a matrix's format, and the bytes that each of its values takes."""
        if part.name not in self._formats:
            layout = self._quant_plan.find_layout(part)
            if layout:
                self._formats[part.name] = (layout.format.kind, _count_quantised_bytes(layout))
            else:
                self._formats[part.name] = ("plain", ITEM_SIZE[self.dtype])
        return self._formats[part.name]


def _count_quantised_bytes(layout: QuantLayout) -> float:
    if layout.format.kind != "int4":
        return _QUANTISED_BYTES[layout.format.kind]
    bytes_per_group = 3 if layout.zero_points else 2
    return 0.5 + bytes_per_group / layout.block_sizes[layout.input_axis]


def _add_attention(work: RankWork, block: Attention, dcp: int, kv_dtype: str) -> None:
    # On average, a query of a chunked layer is in the middle of its chunk.
    max_keys = block.window or block.chunk // 2 or _UNLIMITED
    row_bytes = 2 * block.num_kv_heads * _count_row_bytes(kv_dtype, block.head_size)
    # Under DCP a rank has a share of the keys, but all its group's queries: the same arithmetic.
    flops = 4 * block.num_heads * block.head_size
    bytes_per_key = row_bytes / dcp if max_keys == _UNLIMITED else row_bytes
    work.blocks["attention"] += 1
    _add_fields(work.attention[max_keys], AttentionTotals(bytes_per_key, flops, flops))


def _add_latent_attention(work: RankWork, block: LatentAttention, dcp: int, kv_dtype: str) -> None:
    row_size = block.latent_size + block.rope_size
    absorbed_flops = 2 * block.num_heads * (row_size + block.latent_size)
    expanded_flops = 2 * block.num_heads * (block.nope_size + block.rope_size + block.value_size)
    totals = AttentionTotals(
        bytes_per_key=_count_row_bytes(kv_dtype, row_size) / dcp,
        decode_flops_per_pair=absorbed_flops,
        prompt_flops_per_pair=expanded_flops,
    )
    work.blocks["latent"] += 1
    indexer = block.indexer
    if indexer is None:
        _add_fields(work.attention[_UNLIMITED], totals)
        return
    sparse = replace(totals, prompt_flops_per_pair=absorbed_flops)
    _add_fields(work.attention[indexer.topk_pools * indexer.pool_size], sparse)
    index_flops = 2 * indexer.num_heads * indexer.head_size / indexer.pool_size
    index = AttentionTotals(2 * indexer.head_size / indexer.pool_size, index_flops, index_flops)
    _add_fields(work.attention[_UNLIMITED], index)


def _count_row_bytes(dtype: str, width: int) -> int:
    return sum(num_bytes for _, _, num_bytes in row_planes(dtype, width))


def _add_fields(total: object, other: object) -> None:
    for name, value in vars(other).items():
        setattr(total, name, getattr(total, name) + value)
