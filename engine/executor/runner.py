"""Runs steps on one rank. The runner decides nothing, and never waits for the device."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ...cache.storage import KVStorage
from ...kernels.device import download, upload
from ...kernels.interface import ForwardBatch, HostLengths
from ...models.decoder import Decoder, GivenEmbeddings
from ...models.dflash import DFlashDrafter
from ...models.drafters import Drafter
from ..step import MAX_CAPTURED_TOKENS, PENDING_TOKEN, SchedulerOutput
from .buckets import StepBuckets
from .drafting import BlockDrafts
from .images import ImageInputs
from .inputs import NO_REQ_SLOT, StepShape, list_sample_rows, locate_inputs, pack_inputs
from .sampler import DeviceOutput, Sampler, SampleRow, gather_logprobs

# Without buckets, steps with drafts take many shapes, so only those up to this size are captured.
_MAX_CAPTURED_DRAFT_TOKENS = 24


@dataclass(frozen=True)
class _Program:
    """The model, bound to views of the input buffer for one shape of step."""

    token_ids: Tensor
    batch: ForwardBatch
    run: Callable[[], object]


class ModelRunner:
    """Runs the model, the drafter and the sampler of one rank.

    Only the last pipeline stage samples. Its TP ranks all sample the same tokens.

    In a step that is not captured, `on_layer_cached` gets the step's id and each layer, as soon as
    the ops that write the layer's cache have been called.
    """

    def __init__(
        self,
        model: Decoder,
        storage: KVStorage,
        max_tokens: int,
        drafter: Drafter | None = None,
        max_drafts: int = 0,
        images: ImageInputs | None = None,
    ) -> None:
        self.on_layer_cached: Callable[[int, int], None] = lambda step_id, layer: None
        self._model = model
        self._drafter = drafter
        self._images = images
        self._first_rope_row = images.first_rope_row if images else None
        self._ops = model.ops
        self._storage = storage
        self._is_last_stage = storage.rank_info.stage == storage.rank_info.parallel.pp - 1
        self._recurrent = any(group.is_recurrent for group in storage.groups)
        self._max_running = len(storage.block_tables[0])
        self._programs: dict[StepShape, _Program] = {}  # The captured ones.
        self._buckets = StepBuckets(
            max_tokens=max_tokens,
            max_seqs=self._max_running,
            max_drafts=max_drafts,
            has_logits=self._is_last_stage,
            drafts_blocks=isinstance(drafter, DFlashDrafter),
        )

        device = self._ops.device
        max_logits = min(self._max_running + max_drafts, max_tokens) if self._is_last_stage else 0
        self._sampler = Sampler(
            self._ops,
            max_running=self._max_running if self._is_last_stage else 0,
            vocab_size=model.spec.vocab_size,
            max_rows=max_logits,
            mark_stops=self._recurrent,
        )
        self._logits = torch.empty(max_logits, model.spec.vocab_size, device=device)
        self._draft_logits = self._logits  # A step either proposes or samples.
        if drafter and drafter.vocab_size != model.spec.vocab_size:
            self._draft_logits = torch.empty(self._max_running, drafter.vocab_size, device=device)
        self._pending_token = torch.tensor(PENDING_TOKEN, dtype=torch.int32, device=device)
        largest = locate_inputs(len(model.hidden), self._max_running, max_logits)
        self._inputs = torch.zeros(largest.rope_positions.stop, dtype=torch.int32, device=device)

    @property
    def captured_shapes(self) -> list[StepShape]:
        return list(self._programs)

    def list_buckets(self) -> list[StepShape]:
        """List the shapes that `capture_buckets` captures, the model's before the drafter's."""
        drafter_shapes = self._buckets.list_shapes(drafter_only=True) if self._drafter else []
        return self._buckets.list_shapes() + drafter_shapes

    def trace_largest_step(self) -> None:
        """Call the ops of the largest step, for `Ops.try_libraries`, which does not run them."""
        max_tokens = self._buckets.max_tokens
        host = HostLengths([], [], []) if max_tokens > MAX_CAPTURED_TOKENS else None
        for drafter_only in (False, True) if self._drafter else (False,):
            shape = self._buckets.mixed_shape(max_tokens, self._max_running, drafter_only)
            self._bind(shape, host).run()

    def run_largest_steps(self) -> None:
        """Run the largest steps on padding, so that scratch memory and the graphs' pool exist."""
        max_tokens = self._buckets.max_tokens
        if max_tokens > MAX_CAPTURED_TOKENS:
            shape = self._buckets.mixed_shape(max_tokens, self._max_running, drafter_only=False)
            self._run_padding(shape, self._bind(shape, host=None))
        shapes = self._buckets.list_shapes()
        largest_decode = next(shape for shape in shapes if shape.max_query_len == 1)
        for shape in (shapes[0], largest_decode):
            self._run_padding(shape, self._capture(shape))

    def capture_buckets(self, on_progress: Callable[[float], None] | None = None) -> None:
        """Capture every bucket, by running it on padding. All ranks must do so together."""
        shapes = self.list_buckets()
        for count, shape in enumerate(shapes, 1):
            self._run_padding(shape, self._capture(shape))
            if on_progress:
                on_progress(count / len(shapes))

    def release_graphs(self) -> None:
        """Forget the captured steps, which point into the cache and hold on to the mesh."""
        self._programs.clear()

    def run(self, step: SchedulerOutput) -> DeviceOutput | None:
        if not self._is_last_stage:
            step = replace(
                step, sampling_indices=[], num_drafts=[], new_requests=[], prompt_targets=[]
            )
        self._update_block_tables(step)
        if step.num_proposals:
            return self._propose(step) if self._is_last_stage else None
        for request in step.new_requests:
            self._sampler.add_request(request)
        rows, logits_indices = list_sample_rows(step)
        program = self._prepare(step, logits_indices)
        if PENDING_TOKEN in step.token_ids:
            self._fill_pending_tokens(program, num_seqs=len(step.req_slots))
        program.run()
        output = None
        if rows:
            output = self._sampler.sample(self._logits[: len(rows)], rows, step.grammar_masks)
        if step.prompt_targets:
            prompt_logprobs = self._compute_prompt_logprobs(step)
            output = (output or DeviceOutput())._replace(prompt_logprobs=prompt_logprobs)
        return output

    def _propose(self, step: SchedulerOutput) -> DeviceOutput:
        """Run the drafter once for each draft. A pass's tokens feed the next on the device."""
        if isinstance(self._drafter, DFlashDrafter):
            return self._propose_blocks(step, self._drafter)
        passes: list[Tensor] = []
        continuing: list[int] = []  # The requests of the previous pass that want another draft.
        while step.req_slots:
            num_seqs = len(step.req_slots)
            last_tokens = [end - 1 for end in itertools.accumulate(step.num_scheduled)]
            program = self._prepare(step, last_tokens)
            if passes:
                program.token_ids[:num_seqs] = passes[-1][self._upload(continuing)]
            program.run()
            lengths = np.add(step.num_computed, step.num_scheduled).tolist()
            rows = list(map(SampleRow, step.req_slots, lengths))
            passes.append(self._sampler.sample_drafts(self._draft_logits[:num_seqs], rows))
            continuing = [i for i, count in enumerate(step.num_proposals) if count > len(passes)]
            step = SchedulerOutput(
                req_slots=[step.req_slots[i] for i in continuing],
                num_computed=[lengths[i] for i in continuing],
                num_scheduled=[1] * len(continuing),
                token_ids=[0] * len(continuing),
                num_proposals=[step.num_proposals[i] for i in continuing],
            )
        return DeviceOutput(download(torch.cat(passes)))

    def _propose_blocks(self, step: SchedulerOutput, drafter: DFlashDrafter) -> DeviceOutput:
        """Run a drafter that gives the logits of all drafts in one pass."""
        drafts = BlockDrafts(step)
        self._prepare(step, drafts.logits_indices).run()
        tokens = drafts.sample(self._draft_logits, self._sampler, drafter.selector)
        return DeviceOutput(download(tokens))

    def _fill_pending_tokens(self, program: _Program, num_seqs: int) -> None:
        """Replace each PENDING_TOKEN with its request's last sample, on the device."""
        token_ids = program.token_ids
        batch = program.batch
        # Padding has slot -1, which reads the last slot. It is never pending.
        last_sampled = self._sampler.last_sampled[batch.token_req_slots]
        torch.where(token_ids == self._pending_token, last_sampled, token_ids, out=token_ids)
        if self._recurrent:
            # State cannot rewind, so a request that has sampled a stop token becomes padding.
            batch.token_req_slots.masked_fill_(token_ids < 0, NO_REQ_SLOT)
            batch.req_slots[:num_seqs] = batch.token_req_slots[batch.query_start_loc[:num_seqs]]
            token_ids.clamp_(min=0)

    def _compute_prompt_logprobs(self, step: SchedulerOutput) -> list[Tensor]:
        query_starts = [0, *itertools.accumulate(step.num_scheduled)]
        token_indices: list[int] = []
        targets: list[int] = []
        for index, request_targets in step.prompt_targets:
            start = query_starts[index]
            token_indices += range(start, start + len(request_targets))
            targets += request_targets
        chunks = []
        chunk_size = len(self._logits)
        for start in range(0, len(targets), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = self._logits[: len(targets[chunk])]
            self._model.logits(logits, self._upload(token_indices[chunk]))
            logprobs = logits.log_softmax(-1)
            chunks.append(gather_logprobs(logprobs, self._upload(targets[chunk]), with_top=True))
        return [download(torch.cat(field)) for field in zip(*chunks, strict=True)]

    def _update_block_tables(self, step: SchedulerOutput) -> None:
        for group, table in enumerate(self._storage.block_tables):
            updates = [update[1:] for update in step.table_updates if update[0] == group]
            if updates:
                req_slots, blocks, pages = self._upload(updates).unbind(1)
                table[req_slots, blocks] = pages

    def _prepare(self, step: SchedulerOutput, logits_indices: list[int]) -> _Program:
        """Upload a step's inputs, and return the program that computes it."""
        exact_shape = StepShape(
            num_tokens=len(step.token_ids),
            num_seqs=len(step.req_slots),
            num_logits=len(logits_indices),
            max_query_len=max(step.num_scheduled),
            drafter_only=bool(step.num_proposals),
            cache_only=not (logits_indices or step.prompt_targets or self._drafter),
        )
        host = HostLengths(step.req_slots, step.num_scheduled, step.num_computed, step.save_offsets)
        if step.images:
            shape = None
            program = self._bind_images(step, exact_shape, host)
        else:
            shape = self._choose_captured_shape(exact_shape, has_drafts=any(step.num_drafts))
            program = self._capture(shape) if shape else self._bind(exact_shape, host, step.id)
        inputs = pack_inputs(step, logits_indices, shape or exact_shape, self._first_rope_row)
        self._load_inputs(program, inputs, host)
        return program

    def _bind_images(self, step: SchedulerOutput, shape: StepShape, host: HostLengths) -> _Program:
        """Encode a step's images. It is never captured, so that no graph need provide for them."""
        assert self._images
        self._images.write_rope_rows(step)
        visible_ends = self._images.find_visible_ends(step)
        return self._bind(shape, host, step.id, self._images.embed(step), visible_ends)

    def _choose_captured_shape(self, shape: StepShape, has_drafts: bool) -> StepShape | None:
        """Return the shape as which a step is captured, or None if it runs from Python."""
        if self._ops.uses_buckets:
            return self._buckets.pad(shape)
        is_decode = shape.max_query_len == 1 and shape.num_logits in (0, shape.num_tokens)
        is_small = shape.num_tokens <= _MAX_CAPTURED_DRAFT_TOKENS
        return shape if is_decode or (is_small and (has_drafts or shape.drafter_only)) else None

    def _run_padding(self, shape: StepShape, program: _Program) -> None:
        """Run a step that is all padding, and so touches no page."""
        inputs = pack_inputs(SchedulerOutput(), [], shape, self._first_rope_row)
        self._load_inputs(program, inputs, HostLengths([], [], []))
        program.run()

    def _load_inputs(self, program: _Program, inputs: np.ndarray, host: HostLengths) -> None:
        self._inputs[: len(inputs)] = upload(inputs, self._ops.device)
        self._ops.prepare(program.batch, host)

    def _capture(self, shape: StepShape) -> _Program:
        if shape not in self._programs:
            program = self._bind(shape, host=None)
            self._programs[shape] = dataclasses.replace(program, run=self._ops.capture(program.run))
        return self._programs[shape]

    def _bind(
        self,
        shape: StepShape,
        host: HostLengths | None,
        step_id: int | None = None,
        embeddings: GivenEmbeddings | None = None,
        visible_ends: Tensor | None = None,
    ) -> _Program:
        where = locate_inputs(shape.num_tokens, shape.num_seqs, shape.num_logits)
        token_ids = self._inputs[where.token_ids]
        logits_indices = self._inputs[where.logits_indices]
        # A drafter knows nothing of images. It reads their tokens as text, which costs only drafts.
        text_batch = ForwardBatch(
            positions=self._inputs[where.positions],
            token_req_slots=self._inputs[where.token_req_slots],
            query_start_loc=self._inputs[where.query_start_loc],
            req_slots=self._inputs[where.req_slots],
            max_query_len=shape.max_query_len,
            save_offsets=self._inputs[where.save_offsets].view(shape.num_seqs, -1),
            host=host,
        )
        batch = text_batch
        if self._images and not shape.drafter_only:
            has_mrope = self._first_rope_row is not None
            rope_positions = self._inputs[where.rope_positions] if has_mrope else None
            batch = dataclasses.replace(
                batch, rope_positions=rope_positions, visible_ends=visible_ends
            )

        def run_drafter() -> None:
            assert self._drafter
            logits = self._draft_logits[: shape.num_logits]
            self._drafter.propose(logits, token_ids, text_batch, logits_indices)

        def run_model() -> None:
            on_cached = None if step_id is None else partial(self.on_layer_cached, step_id)
            self._model.forward(token_ids, batch, shape.cache_only, embeddings, on_cached)
            if shape.num_logits:
                self._model.logits(self._logits[: shape.num_logits], logits_indices)
            if self._drafter:
                self._drafter.extend(token_ids, text_batch)

        return _Program(token_ids, batch, run_drafter if shape.drafter_only else run_model)

    def _upload(self, values: object) -> Tensor:
        return upload(np.array(values, np.int32), self._ops.device)
