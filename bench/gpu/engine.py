"""Checks two workers on one device, and a KV transfer between them, against transformers."""

from __future__ import annotations

import asyncio
import contextlib
import random
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...cache.keys import UNIT, TokenChain
from ...core.messages import Failure, SamplingParams, Submit, Token, Trace
from ...core.prompt import Prompt
from ...core.settings import parse_settings
from ...decode.admit import submit
from ...engine.config import WorkerConfig, build_worker_configs
from ...engine.executor.executor import Executor
from ...engine.executor.rank import Rank
from ...engine.imports.importer import KVSource
from ...engine.scheduler.request import Request
from ...engine.worker import Worker
from ...kernels.interface import Ops
from ...models.loading.source import ModelSource, open_model
from ...prefill.exporter import CachedExport
from ...transfer.receiver import receive_span
from ...transfer.span.export_plan import ExportPlan
from ...transfer.span.manifest import Manifest
from ...transfer.span.span import Span
from ...transfer.span.work import RankChunk
from ...transfer.staging.allocator import StagingBuffer
from ...transfer.staging.commands import CopyIn, Gather, TransferExecutor
from .kernels import ToleranceCheck

_VOCAB_SIZE = 512
_FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 300},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    },
}


@dataclass(frozen=True)
class EngineCase:
    """A seeded model to serve.

    With the defaults, a prompt takes several captured steps, which it shares with other requests'
    decoding, and decode attention splits its keys.
    """

    family: str
    dtype: str
    cache_size: str = "64MiB"  # of the receiver
    prompt_len: int = 50 * UNIT + 1  # so that a state is saved just before its last token
    max_tokens: int = 24
    hidden_size: int = 256
    max_batch_tokens: int = 512

    def make_prompts(self) -> list[list[int]]:
        rng = random.Random(0)
        lengths = (self.prompt_len, 2, self.prompt_len // 3)
        return [rng.choices(range(_VOCAB_SIZE), k=length) for length in lengths]


async def check_engine(
    case: EngineCase, make_ops: Callable[[torch.dtype], Ops]
) -> list[ToleranceCheck]:
    """Check a batch of three requests, which pads its steps, and then a KV transfer.

    The second worker is offered a damaged span first, and then a sound one.
    """
    ops = make_ops(getattr(torch, case.dtype))
    prompts = case.make_prompts()
    with tempfile.TemporaryDirectory() as folder:
        reference = ReferenceModel(case, folder)
        source = open_model(folder, case.dtype)
        async with (
            _run_worker(source, ops, case, block_size=16, cache_size="64MiB") as sender,
            _run_worker(
                source, make_ops(ops.dtype), case, block_size=48, cache_size=case.cache_size
            ) as receiver,
        ):
            requests = [generate(sender, prompt, case.max_tokens) for prompt in prompts]
            outputs = await asyncio.gather(*requests)
            relays = [
                _HostRelay(sender, receiver, limit=case.prompt_len - 1, corrupts=corrupts)
                for corrupts in (True, False)
            ]
            resumed = await generate(receiver, prompts[0], case.max_tokens, relays)
    name = f"{case.family}, {case.dtype}, {case.prompt_len}"
    counters = receiver.counters
    miscount = abs(counters.transfers - 1) + abs(counters.transfer_failures - 1)
    return [
        reference.compare(f"{name}: answers", prompts, outputs),
        ToleranceCheck(f"{name}: only the sound span is taken", error=miscount, tolerance=0),
        reference.compare(f"{name}: the answer from it", prompts[:1], [resumed]),
    ]


class ReferenceModel:
    """A seeded transformers model, which is saved to `folder` for the workers to load."""

    def __init__(self, case: EngineCase, folder: str) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            case.family,
            vocab_size=_VOCAB_SIZE,
            hidden_size=case.hidden_size,
            intermediate_size=2 * case.hidden_size,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=case.hidden_size // 2,
            initializer_range=case.hidden_size**-0.5,  # large, so that the cache matters
            **_FAMILIES[case.family],
        )
        torch.manual_seed(0)
        dtype = getattr(torch, case.dtype)
        AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
        self._exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def compare(
        self, name: str, prompts: list[list[int]], outputs: list[list[Token]]
    ) -> ToleranceCheck:
        """Compare logprobs with float32's. They may be off three times as far as transformers'."""
        errors = []
        reference_errors = []
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = [message.token for message in output]
            exact = self._logprobs(self._exact, prompt, tokens)
            rounded = self._logprobs(self._rounded, prompt, tokens)
            actual = torch.tensor([message.logprob for message in output])
            errors.append((actual - exact[range(len(tokens)), tokens]).abs().max())
            reference_errors.append((rounded - exact).abs().max())
        tolerance = 1e-3 + 3 * float(max(reference_errors))
        return ToleranceCheck(name, float(torch.stack(errors).max()), tolerance)

    @staticmethod
    @torch.inference_mode()
    def _logprobs(model: Any, prompt: list[int], tokens: list[int]) -> Tensor:
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        return logits.float().log_softmax(-1)


def configure_worker(
    source: ModelSource, case: EngineCase, on_gpu: bool, **role_settings: int | str
) -> WorkerConfig:
    settings = {
        "model": source.name,
        "max_model_len": case.prompt_len + case.max_tokens,
        "max_batch_tokens": case.max_batch_tokens,
        "prefill": {"replicas": 0},
        "decode": {"max_running": 8, **role_settings},
        "transfer": {"staging_size": "1MiB"},
    }
    return build_worker_configs(parse_settings(settings), source, on_gpu)["decode"]


@contextlib.asynccontextmanager
async def _run_worker(
    source: ModelSource, ops: Ops, case: EngineCase, **role_settings: int | str
) -> AsyncIterator[Worker]:
    config = configure_worker(source, case, ops.device.type == "cuda", **role_settings)
    worker = Worker(config, Executor(Rank(config, ops)))
    task = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        task.cancel()
        await asyncio.wait([task])
        worker.executor.rank.close()


async def generate(
    worker: Worker, prompt: list[int], max_tokens: int, kv_sources: Sequence[KVSource] = ()
) -> list[Token]:
    messages: asyncio.Queue[Token | Failure] = asyncio.Queue()
    sampling = SamplingParams(max_tokens, temperature=1.0, top_p=0.9, logprobs=0)
    submit(worker, Submit(0, Prompt(prompt), sampling), messages.put_nowait, kv_sources)
    output = []
    for _ in range(max_tokens):
        message = await messages.get()
        if isinstance(message, Failure):
            raise RuntimeError(message.message)
        output.append(message)
    return output


@dataclass
class _HostRelay:
    """A `KVSource` and its `ChunkReader`. Bytes pass through the host, in place of a transport."""

    sender: Worker
    receiver: Worker
    limit: int
    corrupts: bool  # flips one bit of every chunk
    trusted: bool = True
    peer: str = "relay"

    async def fill(self, request: Request, span: Span) -> Trace:
        sender = self.sender
        receiver = self.receiver
        allocator = receiver.staging_allocator
        chain = TokenChain(sender.config.identity, request.as_prompt().prefix(span.stop))
        export = CachedExport.of(sender, chain, 1.0)
        assert export, "the sender has not kept its prompt"
        sender_span = sender.describe_span(chain, span.stop)
        self._plan = ExportPlan(sender_span, receiver.config.parallel, allocator.chunk_bytes)
        self._sender_blocks = export.req_blocks
        try:
            sizes = await receive_span(self, span, request.req_blocks, allocator, receiver)
        finally:
            export.release()
        return Trace(0.0, 0.0, 0.0, self.peer, sizes)

    async def offer(self) -> tuple[Manifest, int]:
        return self._plan.manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Return at once, since the sender has every chunk already."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        sender = self.sender
        (sent,) = self._plan.rank_chunks(chunk, self._sender_blocks)
        (received,) = rank_chunks
        staged = await sender.staging_allocator.acquire(self._plan.buffer_sizes[chunk], self.peer)
        try:
            staged.attach_job(sender.execute_transfer([Gather(sent, staged.offset)]))
            await staged.wait_for_job()
            memory = sender.executor.rank.staging.memory[staged.offset :]
            copies = [
                memory[segment.remote_offset :][: segment.size].to("cpu", copy=True)
                for segment in received.segments
            ]
        finally:
            sender.staging_allocator.release(staged)
        if self.corrupts:
            copies[0][0] ^= 1
        command = CopyIn(received, buffer.offset, [copy.numpy().tobytes() for copy in copies])
        buffer.attach_job(executor.execute_transfer([command]))
        await buffer.wait_for_job()
