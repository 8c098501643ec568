"""Attention over cached keys and values."""

from __future__ import annotations

from torch import Tensor

from ...kernels.interface import AttentionMask, PagedCache
from ...kernels.parameters import QKNorms, RopeArgs
from ..spec.blocks import Attention, Rope
from .parallel import DcpAttention
from .workspace import ForwardPass, RmsNorm, RotaryEmbedding, Workspace


class AttentionModule:
    """Runs an `Attention` block."""

    def __init__(self, spec: Attention, workspace: Workspace, cache: dict[str, PagedCache]) -> None:
        self.spec = spec
        self.key_cache = cache["key"]
        self.value_cache = cache["value"]
        self.mask = AttentionMask(spec.window, spec.chunk)
        self.qkv_proj = workspace.weights.linear(spec.qkv_proj)
        self.out_proj = workspace.weights.linear(spec.out_proj)
        self.qk_norms = _load_qk_norms(spec, workspace)
        self.rope = _build_rope_args(spec, workspace)
        self.sinks = workspace.weights.floats(spec.sinks) if spec.sinks else None

        num_heads = spec.num_heads
        head_size = spec.head_size
        num_qkv_heads = num_heads + 2 * spec.num_kv_heads
        num_gates = num_heads * head_size if spec.gated else 0
        self.projected = workspace.buffer("projected", num_qkv_heads * head_size + num_gates)
        self.qkv, self.gates = workspace.split(
            self.projected, (num_qkv_heads, head_size), num_gates
        )
        self.queries = workspace.view_heads(self.projected, num_heads, head_size)
        self.output = workspace.buffer("mixer output", num_heads * head_size)
        self.output_heads = workspace.view_heads(self.output, num_heads, head_size)
        self.dcp = None
        if self.key_cache.dcp_size > 1:
            self.dcp = DcpAttention(
                workspace, num_heads, query_size=head_size, value_size=head_size
            )

    def __call__(self, step: ForwardPass, out: Tensor, x: Tensor, add: bool) -> None:
        ops = step.ops
        ops.matmul(step[self.projected], x, self.qkv_proj)
        ops.qk_norm_rope_store(
            step[self.qkv],
            keys=self.key_cache,
            values=self.value_cache,
            batch=step.batch,
            norms=self.qk_norms,
            rope=self.rope,
        )
        if self.dcp:
            partial_out, queries, lse = self.dcp.gather_queries(step, step[self.queries])
            self._attend(step, partial_out, queries, lse=lse)
            self.dcp.merge(step, step[self.output_heads], self.sinks)
        else:
            self._attend(step, step[self.output_heads], step[self.queries], sinks=self.sinks)
        output = step[self.output]
        if self.spec.gated:
            ops.act_and_mul(output, step[self.gates], output, "sigmoid")
        ops.matmul(out, output, self.out_proj, add)

    def _attend(
        self,
        step: ForwardPass,
        out: Tensor,
        queries: Tensor,
        sinks: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        step.ops.attend(
            out,
            queries,
            keys=self.key_cache,
            values=self.value_cache,
            batch=step.batch,
            scale=self.spec.scale,
            mask=self.mask,
            sinks=sinks,
            lse=lse,
        )


def _load_qk_norms(spec: Attention, workspace: Workspace) -> QKNorms | None:
    if not spec.qk_norms:
        return None
    q_norm, k_norm = (RmsNorm(norm, workspace) for norm in spec.qk_norms)
    assert q_norm.epsilon == k_norm.epsilon
    return QKNorms(q_norm.gain, k_norm.gain, q_norm.epsilon)


def _build_rope_args(spec: Attention, workspace: Workspace) -> RopeArgs | None:
    if not spec.rope:
        return None
    rotary = RotaryEmbedding(spec.rope, workspace)
    # A `Temperature` applies only to the queries.
    return RopeArgs(rotary.cos_sin, rotary.interleaved, rotate_keys=isinstance(spec.rope, Rope))
