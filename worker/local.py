"""A worker inside the caller's process. It needs neither Ray nor NIXL, nor a tokenizer."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from ..core.errors import RequestError
from ..core.messages import Failure, SamplingParams, Submit, Token
from ..core.options import RequestOptions, check_options, check_token_ids
from ..core.process import LoopThread
from ..core.settings import parse_settings
from ..decode.admit import submit
from ..decode.dense import DenseSource, check_dense
from ..engine.config import build_worker_configs
from ..engine.executor.executor import Executor
from ..engine.executor.rank import Rank
from ..engine.imports.importer import KVSource
from ..engine.worker import Worker
from ..kernels.select import select_ops
from ..models.loading.source import open_model


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    logprobs: list[float]
    imported_bytes: dict[str, int]  # by group; empty if the whole prompt was computed here


class Engine:
    """Continues token ids. Calls from several threads are batched together."""

    def __init__(
        self,
        model: str,
        *,
        dtype: str = "auto",
        max_model_len: int | None = None,
        block_size: int = 16,
        cache_size: int | str = "auto",
    ) -> None:
        settings = parse_settings(
            {
                "model": str(model),
                "dtype": dtype,
                "max_model_len": max_model_len,
                "prefill": {"replicas": 0},
                "decode": {"block_size": block_size, "cache_size": cache_size},
            }
        )
        source = open_model(settings.model, settings.dtype)
        ops = select_ops(source.dtype)
        ops.num_threads = torch.get_num_threads()
        config = build_worker_configs(settings, source, int(ops.device.type == "cuda"))["decode"]
        self._worker = Worker(config, Executor(Rank(config, ops)))
        self._loop = LoopThread("kvspan-loop")
        self._running = self._loop.run(self._start())

    def generate(self, prompt: Sequence[int], **options: Any) -> Answer:
        """Options: max_tokens (16), temperature (0), top_p, top_k, seed, stop_token_ids."""
        return self._answer(list(prompt), None, **options)

    def close(self) -> None:
        if not self._running.cancelled():
            self._loop.run(self._stop())
            self._worker.executor.rank.close()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        prompt: list[int],
        origin: KVSource | None,
        *,
        max_tokens: int = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        stop_token_ids: Sequence[int] = (),
    ) -> Answer:
        config = self._worker.config
        # Types are checked too: a step that meets a wrong one fails for every request.
        given = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "seed": seed,
            "stop_token_ids": stop_token_ids,
        }
        sampling = _typed("options", given | {"logprobs": 0}, SamplingParams)
        check_options(_typed("options", given, RequestOptions), config.source.spec.vocab_size)
        check_token_ids(
            "prompt", _typed("prompt", prompt, list[int]), config.source.spec.vocab_size
        )
        room = config.max_model_len - max_tokens
        if not 0 < len(prompt) <= room:
            raise RequestError("prompt", f"has {len(prompt)} tokens, expected 1 to {room}")
        sampling = msgspec.structs.replace(sampling, top_k=max(top_k, 0))
        return self._loop.run(self._collect(prompt, sampling, origin))

    async def _collect(
        self, prompt: list[int], sampling: SamplingParams, origin: KVSource | None
    ) -> Answer:
        messages: asyncio.Queue[Token | Failure] = asyncio.Queue()
        request = Submit(0, prompt, sampling)
        sequence = submit(self._worker, request, messages.put_nowait, [origin] if origin else [])
        answer = Answer([], [], {})
        try:
            while isinstance(message := await messages.get(), Token):
                assert message.logprob is not None
                answer.token_ids.append(message.token)
                answer.logprobs.append(message.logprob)
                if message.trace:
                    answer.imported_bytes.update(message.trace.group_bytes)
                if message.finish:
                    return answer
            raise RuntimeError(message.message)
        finally:
            self._worker.remove(sequence)

    async def _start(self) -> asyncio.Task[None]:
        return asyncio.create_task(self._worker.run())

    async def _stop(self) -> None:
        self._running.cancel()
        await asyncio.wait([self._running])


def import_dense(engine: Engine, prompt: Sequence[int], kv: Tensor, **options: Any) -> Answer:
    """Continue a prompt from a cache that another program computed.

    `kv` is [layers, 2, KV heads, tokens, head size]: for each layer in the model's order, keys
    (after RoPE) and values of the prompt's first tokens. Sliding layers are given in full; only
    their window is kept. Any tokens that it lacks, and always the prompt's last, are computed.

    A tensor that cannot be this model's cache raises SpanError before any page changes. That it
    was computed from these tokens, by these weights, is the caller's word.
    """
    worker = engine._worker
    check_dense(kv, worker.config.groups, len(prompt))
    return engine._answer(list(prompt), DenseSource(worker, kv.detach(), kv.shape[3]), **options)


def _typed(field: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(field, str(error)) from None
