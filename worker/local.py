"""`kvspan.Engine`, a worker inside the caller's process. It needs no Ray, NIXL or tokenizer."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import torch
from torch import Tensor

from ..core.errors import RequestError
from ..core.messages import Failure, SamplingParams, Submit, Token
from ..core.options import RequestOptions, check_options, check_token_ids
from ..core.process import LoopThread
from ..core.prompt import Prompt
from ..core.settings import parse_settings
from ..decode.admit import submit
from ..decode.dense import DenseSource, check_dense
from ..engine.config import build_worker_configs, fit_to_measured_cache
from ..engine.executor.executor import Executor
from ..engine.executor.rank import Rank
from ..engine.imports.importer import KVSource
from ..engine.worker import Worker
from ..kernels.select import select_ops
from ..models.loading.source import open_model


@dataclass(frozen=True)
class Answer:
    """The tokens that an `Engine` generated for one prompt."""

    token_ids: list[int]
    logprobs: list[float]
    imported_bytes: dict[str, int]  # by cache group; empty if nothing was imported


class Engine:
    """An in-process engine that takes and returns token ids.

    Calls from several threads are batched together.
    """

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
                "images": {"max_count": 0},
                "decode": {"block_size": block_size, "cache_size": cache_size},
            }
        )
        source = open_model(settings.model, settings.dtype)
        ops = select_ops(source.dtype)
        ops.num_threads = torch.get_num_threads()
        config = build_worker_configs(settings, source, ops.device.type == "cuda")["decode"]
        rank = Rank(config, ops)
        config = replace(config, max_model_len=fit_to_measured_cache(config, rank.cache_tokens))
        self._worker = Worker(config, Executor(rank))
        self._loop = LoopThread("kvspan-loop")
        self._run_task = self._loop.run(self._start())

    def generate(self, prompt: Sequence[int], **options: Any) -> Answer:
        """Generate a continuation of the prompt.

        The options are max_tokens (16), temperature (0), top_p, top_k, seed and stop_token_ids.
        """
        return self._generate(list(prompt), None, **options)

    def close(self) -> None:
        if not self._run_task.cancelled():
            self._loop.run(self._stop())
            self._worker.executor.rank.close()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self,
        prompt: list[int],
        kv_source: KVSource | None,
        *,
        max_tokens: int = 16,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        stop_token_ids: Sequence[int] = (),
    ) -> Answer:
        config = self._worker.config
        vocab_size = config.source.spec.vocab_size
        options = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
            "seed": seed,
            "stop_token_ids": stop_token_ids,
        }
        # Check types as well as ranges: a wrong type would fail the step for every request in it.
        sampling = _convert("options", options | {"logprobs": 0}, SamplingParams)
        check_options(_convert("options", options, RequestOptions), vocab_size)
        check_token_ids("prompt", _convert("prompt", prompt, list[int]), vocab_size)
        max_length = config.max_model_len - max_tokens
        if not 0 < len(prompt) <= max_length:
            raise RequestError("prompt", f"has {len(prompt)} tokens, expected 1 to {max_length}")
        sampling = msgspec.structs.replace(sampling, top_k=max(top_k, 0))
        return self._loop.run(self._run_request(prompt, sampling, kv_source))

    async def _run_request(
        self, prompt: list[int], sampling: SamplingParams, kv_source: KVSource | None
    ) -> Answer:
        outputs: asyncio.Queue[Token | Failure] = asyncio.Queue()
        kv_sources = [kv_source] if kv_source else []
        request = submit(
            self._worker, Submit(0, Prompt(prompt), sampling), outputs.put_nowait, kv_sources
        )
        answer = Answer(token_ids=[], logprobs=[], imported_bytes={})
        try:
            while True:
                output = await outputs.get()
                if isinstance(output, Failure):
                    raise RuntimeError(output.message)
                assert output.logprob is not None
                answer.token_ids.append(output.token)
                answer.logprobs.append(output.logprob)
                if output.trace:
                    answer.imported_bytes.update(output.trace.group_bytes)
                if output.finish:
                    return answer
        finally:
            self._worker.remove(request)

    async def _start(self) -> asyncio.Task[None]:
        return asyncio.create_task(self._worker.run())

    async def _stop(self) -> None:
        self._run_task.cancel()
        await asyncio.wait([self._run_task])


def import_dense(engine: Engine, prompt: Sequence[int], kv: Tensor, **options: Any) -> Answer:
    """Continue a prompt from a KV cache that another program computed.

    `kv` has the shape [layers, 2, KV heads, tokens, head size]. For each layer, in the model's
    order, it holds the keys (after RoPE) and the values of the prompt's first tokens. Give
    sliding-window layers in full; only their window is kept. The engine computes any tokens that
    `kv` lacks, and always the prompt's last token. `options` are those of `Engine.generate`.

    A tensor that cannot be this model's cache raises SpanError before any page changes. Nothing
    checks that it was computed from these tokens with these weights.
    """
    worker = engine._worker
    check_dense(kv, worker.config.groups, len(prompt))
    kv_source = DenseSource(worker, kv.detach(), kv.shape[3])
    return engine._generate(list(prompt), kv_source, **options)


def _convert(field: str, value: Any, target_type: Any) -> Any:
    """Return `value` as `target_type`, or raise a RequestError that names `field`."""
    try:
        return msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        raise RequestError(field, str(error)) from None
