"""The prefill of the gated delta rule and of KDA by fla, on the segments that segments.py plans."""

# Triton unwraps constants in ways that its annotations do not allow.
# pyright: reportArgumentType=false

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import ForwardBatch, Ops, PagedCache
from ..parameters import DecayArgs
from ..triton import recurrence
from ..triton.device import TritonDevice, ceil_div
from ..triton.pages import CacheArgs, state_row
from .segments import FlaCall, FlaPlan
from .trials import Problem, Thresholds, Trial, TrialInputs, name_dtype

_MIN_SAFE_FLOOR = -5.0  # fla has a faster kernel for a KDA whose log decay stays above this
_COPIED_ELEMENTS = tl.constexpr(2048)  # of a state, by one program
# fla's own 8 kernels, about 15 that list its chunks, and the copies around them.
_LAUNCHES = 31
_TRIAL_SAVES = 4


@dataclass(frozen=True)
class DeltaRule:
    """The arguments of `Ops.gated_delta`."""

    out: Tensor
    queries: Tensor
    keys: Tensor
    values: Tensor
    forget: Tensor
    beta: Tensor
    decay: DecayArgs
    state: PagedCache
    batch: ForwardBatch
    thresholds: Thresholds

    @property
    def shape(self) -> str | None:
        return self._describe(is_captured=self.batch.host is None) if self._suits_fla else None

    def list_trials(self, ops: Ops) -> Iterator[Trial]:
        if self._suits_fla:
            for is_captured in (True,) if self.batch.host is None else (True, False):
                make_problems = functools.partial(self._make_problems, ops, is_captured)
                yield Trial(self._describe(is_captured), ("fla",), make_problems, is_captured)

    def run(self, device: TritonDevice, plan: FlaPlan) -> None:
        _, num_heads, value_dim = self.values.shape
        for call in plan.calls:
            shape = (len(call.states), num_heads, self.keys.shape[2], value_dim)
            states = device.scratch("fla states", torch.float32, *shape)
            self._copy_states(device, states, call, to_cache=False)
            device.call("fla", functools.partial(self._advance, states, call), _LAUNCHES)
            self._copy_states(device, states, call, to_cache=True)
        # This goes last, because a call in a graph also overwrites the outputs of other tokens.
        recurrence.scan(
            device,
            self.out,
            self.queries,
            self.keys,
            self.values,
            forget=self.forget,
            decay=self.decay,
            state=self.state,
            batch=self.batch,
            beta=self.beta,
            num_done=plan.num_done,
        )

    @property
    def _is_kda(self) -> bool:
        return self.forget.shape[2] > 1

    @property
    def _suits_fla(self) -> bool:
        is_long = self.batch.max_query_len > 1 and len(self.out) >= self.thresholds.min_fla_call
        has_gate = self._is_kda or not self.decay.floor
        return is_long and has_gate and self.queries.element_size() == 2

    def _describe(self, is_captured: bool) -> str:
        _, num_key_heads, key_dim = self.keys.shape
        _, num_heads, value_dim = self.values.shape
        rule = "KDA" if self._is_kda else "gated delta"
        floor = f" with floor {self.decay.floor:g}" if self.decay.floor else ""
        heads = f"{num_heads}/{num_key_heads} x {key_dim}/{value_dim}"
        steps = "in graphs" if is_captured else "in larger steps"
        return f"{rule} {heads}{floor}, {name_dtype(self.queries.dtype)}, {steps}"

    def _advance(self, states: Tensor, call: FlaCall) -> None:
        """Call fla, which replaces `states` and writes the outputs of the call's tokens."""
        # Importing fla takes seconds, which only a model with such layers should spend.
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.kda import chunk_kda

        chunk_rule: Any = chunk_kda if self._is_kda else chunk_gated_delta_rule
        floor = self.decay.floor
        options = {"lower_bound": floor, "safe_gate": floor >= _MIN_SAFE_FLOOR} if floor else {}
        forget = self.forget if self._is_kda else self.forget[..., 0]
        inputs = (self.queries, self.keys, self.values, forget, self.beta)
        q, k, v, g, beta = (tensor.index_select(0, call.tokens)[None] for tensor in inputs)
        out, final_states = chunk_rule(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            A_log=self.decay.rate.log(),
            dt_bias=self.decay.bias.flatten(),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            # fla remembers what it derived from a tensor object, so it gets a new one each time.
            cu_seqlens=call.cu_seqlens.view(-1),
            # Without this, fla reads the lengths on the host, even outside a graph.
            use_graph=True,
            max_num_seqs=len(states),
            **options,
        )
        self.out.index_copy_(0, call.tokens, out[0])
        states.copy_(final_states)

    def _copy_states(
        self, device: TritonDevice, states: Tensor, call: FlaCall, to_cache: bool
    ) -> None:
        num_segments, num_heads, key_dim, value_dim = states.shape
        device.launch(
            _copy_segment_states,
            (num_segments, num_heads, ceil_div(key_dim * value_dim, _COPIED_ELEMENTS.value)),
            states=states,
            cache=CacheArgs.of(self.state),
            segments=call.states,
            TO_CACHE=to_cache,
            STATE_SIZE=key_dim * value_dim,
        )

    def _make_problems(self, ops: Ops, is_captured: bool) -> list[Problem]:
        """Return a whole prompt, and a mixed step. fla chooses other kernels for larger steps."""
        inputs = TrialInputs(ops)
        unit = self.thresholds.min_fla_call
        if is_captured:
            prompt = inputs.batch([(0, 2 * unit)], {0: [2 * unit - 1]}, _TRIAL_SAVES)
            lengths = [(5, 1), (7, unit + 3), (0, 2), (0, unit + 1)]
            mixed = inputs.batch(lengths, {1: [unit - 1, unit + 2]}, _TRIAL_SAVES, 4 * unit)
        else:
            prompt = inputs.batch([(0, 16 * unit)], {0: [8 * unit, 16 * unit - 1]}, _TRIAL_SAVES)
            lengths = [(5, 1), (7, 2 * unit + 7), (0, unit + 1)]
            mixed = inputs.batch(lengths, {1: [3, unit + 4, 2 * unit + 5]}, _TRIAL_SAVES)
        return [self._make_problem(ops, inputs, batch, is_captured) for batch in (prompt, mixed)]

    def _make_problem(
        self, ops: Ops, inputs: TrialInputs, batch: ForwardBatch, is_captured: bool
    ) -> Problem:
        assert batch.host
        num_real_tokens = sum(batch.host.query_lens)
        layer_tensors = (self.out, self.queries, self.keys, self.values, self.forget, self.beta)
        tensors = [inputs.like(tensor, len(batch.positions)) for tensor in layer_tensors]
        for tensor in tensors:
            tensor[num_real_tokens:] = torch.nan
        # These decays are weak, so that a wrong first state still shows many tokens later.
        decay = DecayArgs(
            rate=0.75 + inputs.uniform(*self.decay.rate.shape) / 2,
            bias=inputs.uniform(*self.decay.bias.shape) - 6,
            floor=self.decay.floor,
        )
        state = inputs.cache(self.state, inputs.block_table(len(batch.req_slots), 1 + _TRIAL_SAVES))
        state.data.mul_(0.25)  # about as large as the states that the step computes
        step = dataclasses.replace(batch, host=None) if is_captured else batch
        run = functools.partial(ops.gated_delta, *tensors, decay=decay, state=state, batch=step)
        return Problem(run, [tensors[0][:num_real_tokens], state.data], batch)


@triton.jit
def _copy_segment_states(
    states: tl.tensor,
    cache: CacheArgs,
    segments: tl.tensor,
    TO_CACHE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
) -> None:
    segment = tl.program_id(0).to(tl.int64)
    req_slot = tl.load(segments + 3 * segment).to(tl.int64)
    if req_slot < 0:
        return
    head = tl.program_id(1).to(tl.int64)
    elements = tl.program_id(2) * _COPIED_ELEMENTS + tl.arange(0, _COPIED_ELEMENTS)
    mask = elements < STATE_SIZE
    dense_ptrs = states + (segment * tl.num_programs(1) + head) * STATE_SIZE + elements
    cached_ptrs = state_row(cache, req_slot, head, 0) + elements
    if TO_CACHE:
        state = tl.load(dense_ptrs, mask)
        tl.store(cached_ptrs, state, mask)
        save_block = tl.load(segments + 3 * segment + 2)
        if save_block > 0:
            tl.store(state_row(cache, req_slot, head, save_block) + elements, state, mask)
    else:
        is_fresh = tl.load(segments + 3 * segment + 1)
        tl.store(dense_ptrs, tl.load(cached_ptrs, mask & (is_fresh == 0), 0.0), mask)
