"""Two workers of a seeded model on one device, and a span between them, against transformers."""

from __future__ import annotations

import asyncio
import contextlib
import random
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...cache.keys import UNIT, TokenChain
from ...core.messages import Failure, SamplingParams, Submit, Token, Trace
from ...core.settings import parse_settings
from ...decode.admit import submit
from ...engine.config import build_worker_configs
from ...engine.executor.executor import Executor
from ...engine.executor.rank import Rank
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
from .kernels import Verdict

_VOCABULARY = 512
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
class Trial:
    """By default, prompts span several steps, and decode splits their keys."""

    family: str
    dtype: str
    cache_size: str = "64MiB"  # of the receiver
    prompt: int = 50 * UNIT + 1  # so that all but its last token end on a checkpoint
    answer: int = 24
    hidden: int = 256


async def try_engine(trial: Trial, make_ops: Callable[[torch.dtype], Ops]) -> list[Verdict]:
    """Three answers together, which pads their steps; then one from a span, damaged and sound."""
    rng, ops = random.Random(0), make_ops(getattr(torch, trial.dtype))
    prompts = [rng.choices(range(_VOCABULARY), k=n) for n in (trial.prompt, 2, trial.prompt // 3)]
    with tempfile.TemporaryDirectory() as folder:
        judge = _Judge(trial, folder)
        source = open_model(folder, trial.dtype)
        async with (
            _worker(source, ops, trial, 16, "64MiB") as sender,
            _worker(source, make_ops(ops.dtype), trial, 48, trial.cache_size) as receiver,
        ):
            answers = await asyncio.gather(*(_answer(sender, p, trial.answer) for p in prompts))
            relays = [_Relay(sender, receiver, trial.prompt - 1, bad) for bad in (True, False)]
            resumed = await _answer(receiver, prompts[0], trial.answer, relays)
    name, counters = f"{trial.family}, {trial.dtype}", receiver.counters
    surprises = abs(counters.transfers - 1) + abs(counters.transfer_failures - 1)
    return [
        judge(f"{name}: answers", prompts, list(answers)),
        Verdict(f"{name}: only the sound span is taken", surprises, 0),
        judge(f"{name}: the answer from it", prompts[:1], [resumed]),
    ]


class _Judge:
    """Writes the model. Logprobs may stray thrice as far as transformers' own in that dtype."""

    def __init__(self, trial: Trial, folder: str) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            trial.family,
            vocab_size=_VOCABULARY,
            hidden_size=trial.hidden,
            intermediate_size=2 * trial.hidden,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=trial.hidden // 2,
            initializer_range=trial.hidden**-0.5,  # or the cache would hardly matter
            **_FAMILIES[trial.family],
        )
        torch.manual_seed(0)
        dtype = getattr(torch, trial.dtype)
        AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
        self._models: list[Any] = [
            AutoModelForCausalLM.from_pretrained(folder, dtype=d) for d in (torch.float32, dtype)
        ]

    def __call__(self, name: str, prompts: list[list[int]], answers: list[list[Token]]) -> Verdict:
        errors, theirs = [], []
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens = [message.token for message in answer]
            exact, rounded = (self._logprobs(model, prompt, tokens) for model in self._models)
            found = torch.tensor([message.logprob for message in answer])
            errors.append((found - exact[range(len(tokens)), tokens]).abs().max())
            theirs.append((rounded - exact).abs().max())
        return Verdict(name, float(torch.stack(errors).max()), 1e-3 + 3 * float(max(theirs)))

    @staticmethod
    @torch.inference_mode()
    def _logprobs(model: Any, prompt: list[int], tokens: list[int]) -> Tensor:
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        return logits.float().log_softmax(-1)


@contextlib.asynccontextmanager
async def _worker(
    source: ModelSource, ops: Ops, trial: Trial, block_size: int, cache_size: str
) -> AsyncIterator[Worker]:
    values = {
        "model": source.name,
        "max_model_len": trial.prompt + trial.answer,
        "prefill": {"replicas": 0},
        "decode": {"block_size": block_size, "cache_size": cache_size},
        "transfer": {"staging_size": "1MiB"},
    }
    gpus = int(ops.device.type == "cuda")
    config = build_worker_configs(parse_settings(values), source, gpus)["decode"]
    worker = Worker(config, Executor(Rank(config, ops)))
    running = asyncio.create_task(worker.run())
    try:
        yield worker
    finally:
        running.cancel()
        await asyncio.wait([running])
        worker.executor.rank.close()


async def _answer(
    worker: Worker, prompt: list[int], length: int, origins: list[_Relay] | None = None
) -> list[Token]:
    messages: asyncio.Queue[Token | Failure] = asyncio.Queue()
    sampling = SamplingParams(length, temperature=1.0, top_p=0.9, logprobs=0)
    submit(worker, Submit(0, prompt, sampling), messages.put_nowait, origins or ())
    answer = []
    for _ in range(length):
        if isinstance(message := await messages.get(), Failure):
            raise RuntimeError(message.message)
        answer.append(message)
    return answer


@dataclass
class _Relay:
    """An origin and its feed. The bytes pass through the host, in place of a transport."""

    sender: Worker
    receiver: Worker
    limit: int
    damages: bool
    trusted: bool = True
    peer: str = "relay"

    async def fill(self, sequence: Request, span: Span) -> Trace:
        sender, receiver = self.sender, self.receiver
        chain = TokenChain(sender.config.identity, "", sequence.tokens[: span.stop])
        loan = CachedExport.of(sender, chain, 1.0)
        assert loan, "the sender has not kept its prompt"
        layout, chunk_bytes = receiver.config.parallel, receiver.staging_allocator.chunk_bytes
        self._offering = ExportPlan(sender.describe_span(chain, span.stop), layout, chunk_bytes)
        self._holding = loan.req_blocks
        try:
            sizes = await receive_span(
                self, span, sequence.req_blocks, receiver.staging_allocator, receiver
            )
        finally:
            loan.release()
        return Trace(0.0, 0.0, 0.0, self.peer, sizes)

    async def offer(self) -> tuple[Manifest, int]:
        return self._offering.manifest, 1

    async def wait_for_chunk(self, chunk: int) -> None:
        """Every chunk is at hand."""

    async def fetch(
        self,
        chunk: int,
        rank_chunks: list[RankChunk],
        buffer: StagingBuffer,
        executor: TransferExecutor,
    ) -> None:
        sender, (sent,), (load,) = (
            self.sender,
            self._offering.rank_chunks(chunk, self._holding),
            rank_chunks,
        )
        staged = await sender.staging_allocator.acquire(
            self._offering.buffer_sizes[chunk], self.peer
        )
        try:
            staged.attach_job(sender.execute_transfer([Gather(sent, staged.offset)]))
            await staged.wait_for_job()
            memory = sender.executor.rank.staging.memory[staged.offset :]
            segments = [
                memory[p.remote_offset :][: p.size].to("cpu", copy=True) for p in load.segments
            ]
        finally:
            sender.staging_allocator.release(staged)
        segments[0][0] ^= int(self.damages)
        order = CopyIn(load, buffer.offset, [parcel.numpy().tobytes() for parcel in segments])
        buffer.attach_job(executor.execute_transfer([order]))
        await buffer.wait_for_job()
