"""The service vllm.grpc.engine.VllmEngine, which gateways speak. It deals in token ids."""

from __future__ import annotations

import asyncio
import hashlib
import importlib.metadata
import io
import json
import time
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer

from ...cache.keys import UNIT
from ...core.errors import RequestError
from ...core.messages import Token
from ...core.options import RequestOptions
from ..dispatch.generation import Choice
from ..intake.defaults import read_generation_defaults
from ..intake.processor import GenerationRequest
from ..monitoring.collector import answering, cache_usage
from ..service import RouterService
from .common import read_id, read_shape, refusals, refuse_unknown_fields

_TOKENIZER_FILES = ("tokenizer*", "*.jinja", "*_tokens*.json", "config.json", "generation_*.json")
_CHUNK_BYTES = 1 << 20
_UNSUPPORTED = {
    "mm_inputs": "only text is served",
    "extra_mm_inputs": "only text is served",
    "media_refs": "only text is served",
    "kv_transfer_params": "kvspan moves caches itself, so register it as a regular worker",
    "kv_transfer_params_json": "kvspan moves caches itself, so register it as a regular worker",
    "data_parallel_rank": "the deployment is one engine, of rank 0",
    "structural_tag": "use json_schema, regex, choice or grammar",
    "truncate_prompt_tokens": "shorten the prompt instead",
}


class VllmEngineRpc(VllmEngineServicer):
    def __init__(self, service: RouterService) -> None:
        self._service = service
        self._defaults = read_generation_defaults(service.model, service.tokenizer.eos_token_id)

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        async with refusals(self._service, context):
            job = await self._service.processor.process(_read_request(request))
            replies = _Replies(request)
            with self._service.dispatcher.run(job) as generation:
                async for deltas in generation.deltas():
                    for delta in deltas:
                        replies.tokens[delta.choice.index] += delta.tokens
                        if request.stream and delta.tokens:
                            await context.write(replies.chunk(delta.choice, delta.tokens))
                        if delta.finish_reason:
                            await context.write(replies.complete(delta.choice))

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortResponse:
        for request_id in request.request_ids:
            self._service.dispatcher.abort(request_id)
        return pb.AbortResponse()

    async def HealthCheck(self, request: object, context: object) -> pb.HealthCheckResponse:
        problem = self._service.dispatcher.problem
        return pb.HealthCheckResponse(healthy=problem is None, message=problem or "healthy")

    async def GetModelInfo(self, request: object, context: object) -> pb.GetModelInfoResponse:
        model, defaults = self._service.model, self._defaults
        config = json.loads((model.folder / "config.json").read_bytes())
        text_config = config | (config.get("text_config") or {})
        sampling = ("temperature", "top_p", "top_k", "repetition_penalty")
        return pb.GetModelInfoResponse(
            model_path=model.name,
            served_model_name=model.name,
            tokenizer_path=str(model.folder),
            is_generation=True,
            max_context_length=model.max_model_len,
            max_req_input_len=model.max_model_len - 1,
            vocab_size=model.vocab_size,
            model_type=config.get("model_type"),
            architectures=config.get("architectures"),
            eos_token_ids=sorted(defaults.eos_token_ids),
            pad_token_id=text_config.get("pad_token_id"),
            bos_token_id=text_config.get("bos_token_id"),
            default_sampling_params_json=json.dumps({k: getattr(defaults, k) for k in sampling}),
        )

    async def GetServerInfo(self, request: object, context: object) -> pb.GetServerInfoResponse:
        activity = self._service.metrics.activity
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",  # names the protocol
            active_requests=len(activity.live),
            uptime_seconds=time.monotonic() - activity.started_at,
            data_parallel_size=1,
            block_size=UNIT,
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, request: pb.GetLoadsRequest, context: object) -> pb.GetLoadsResponse:
        await self._service.refresh()
        activity, reports = self._service.metrics.activity, answering(self._service.dispatcher)
        running, waiting = activity.load()
        usage, totals = cache_usage(reports), activity.totals
        capacity = min(sum(report.cache_tokens for report in reports), 2**31 - 1)
        load = pb.SchedulerLoad(
            num_running_reqs=running,
            num_waiting_reqs=waiting,
            num_total_reqs=running + waiting,
            num_used_tokens=int(usage * capacity),
            max_total_num_tokens=capacity,
            token_usage=usage,
            utilization=usage,
            gen_throughput=activity.rates()["completion_tokens"],
            cache_hit_rate=totals["cached_tokens"] / max(1, totals["prompt_tokens"]),
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=f"kvspan {importlib.metadata.version('kvspan')}",
            dp_rank_count=1,
            loads=[] if request.dp_rank else [load],
        )

    async def GetTokenizer(self, request: object, context: grpc.aio.ServicerContext) -> None:
        data = await asyncio.to_thread(_zip_tokenizer, self._service.model.folder)
        for start in range(0, len(data), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            digest = hashlib.sha256(data).hexdigest() if end >= len(data) else ""
            await context.write(common_pb2.GetTokenizerChunk(data=data[start:end], sha256=digest))

    async def _unserved(self, request: object, context: grpc.aio.ServicerContext) -> None:
        """The inherited methods would log a traceback for each call."""
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "kvspan does not serve this call")

    Embed = FlushCache = StartProfile = StopProfile = SubscribeKvEvents = _unserved  # pyright: ignore[reportAssignmentType]


class _Replies:
    def __init__(self, request: pb.GenerateRequest) -> None:
        self._asked = request.sampling_params
        self.tokens: defaultdict[int, list[Token]] = defaultdict(list)  # so far, by choice

    def chunk(self, choice: Choice, tokens: list[Token]) -> pb.GenerateResponse:
        first = len(tokens) == len(self.tokens[choice.index])
        ids, shared = [token.token for token in tokens], self._shared(choice, tokens, first)
        return pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=ids, **shared))

    def complete(self, choice: Choice) -> pb.GenerateResponse:
        tokens = self.tokens.pop(choice.index)
        reply = pb.GenerateComplete(
            output_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            **self._shared(choice, tokens, with_prompt=True),
        )
        if choice.detokenizer.matched_stop is not None:
            reply.matched_stop_str = choice.detokenizer.matched_stop
        elif choice.finish_reason == "stop" and choice.token_ids[-1] in self._asked.stop_token_ids:
            reply.matched_token_id = choice.token_ids[-1]
        return pb.GenerateResponse(complete=reply)

    def _shared(self, choice: Choice, tokens: list[Token], with_prompt: bool) -> dict[str, Any]:
        asked, prompt = self._asked, choice.prompt.token_ids
        fields: dict[str, Any] = {
            "index": choice.index,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": choice.cached_tokens,
        }
        if asked.HasField("logprobs"):
            fields["output_logprobs"] = pb.OutputLogProbs(
                token_ids=[token.token for token in tokens],
                token_logprobs=[token.logprob or 0 for token in tokens],
                top_logprobs=_tops((token.top or [] for token in tokens), asked.logprobs),
            )
        if with_prompt and (scores := choice.prompt_logprobs) is not None:
            values = [None, *(score.logprob for score in scores)]
            fields["input_logprobs"] = pb.InputLogProbs(
                token_ids=prompt,
                token_logprobs=[pb.InputTokenLogProb(value=value) for value in values],
                top_logprobs=_tops([[], *(score.top for score in scores)], asked.prompt_logprobs),
            )
        return fields


def _tops(tops: Iterable[Sequence[tuple[int, float]]], count: int) -> list[pb.TopLogProbs]:
    return [
        pb.TopLogProbs(
            token_ids=[token for token, _ in top[:count]],
            values=[logprob for _, logprob in top[:count]],
        )
        for top in (tops if count else ())
    ]


def _read_request(request: pb.GenerateRequest) -> GenerationRequest:
    asked = request.sampling_params
    for name, message in (("request", request), ("sampling_params", asked)):
        refuse_unknown_fields(name, message)
        for field, value in message.ListFields():
            if field.name in _UNSUPPORTED and value:
                raise RequestError(field.name, f"is not supported: {_UNSUPPORTED[field.name]}")
    if request.WhichOneof("input") is None:
        raise RequestError("input", "is required: set tokenized or text")
    prompt = request.text if request.HasField("text") else list(request.tokenized.input_ids)
    # Like vLLM's engine, end an answer with the context rather than refuse a generous limit.
    limit = asked.max_tokens if asked.HasField("max_tokens") else None
    generous = limit is not None and limit >= max(1, asked.min_tokens)
    options = _read_options(asked, None if generous else limit)
    return GenerationRequest(
        read_id(request.request_id), [prompt], options, request.ByteSize(), limit
    )


def _read_options(asked: pb.SamplingParams, max_tokens: int | None) -> RequestOptions:
    """The gateway has applied the model's defaults, so an unset field is neutral."""
    counts = {f: getattr(asked, f) for f in ("logprobs", "prompt_logprobs") if asked.HasField(f)}
    for field, count in counts.items():
        if count < 0:
            raise RequestError(field, "cannot be had for the whole vocabulary")
    return RequestOptions(
        max_tokens=max_tokens,
        min_tokens=asked.min_tokens,
        temperature=asked.temperature if asked.HasField("temperature") else 1.0,
        top_p=asked.top_p or 1.0,
        top_k=asked.top_k,
        min_p=asked.min_p,
        seed=asked.seed if asked.HasField("seed") else None,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        repetition_penalty=asked.repetition_penalty or 1.0,
        n=asked.n or 1,
        stop=tuple(asked.stop),
        stop_token_ids=tuple(asked.stop_token_ids),
        ignore_eos=asked.ignore_eos,
        logprobs=max(counts.values(), default=None),
        prompt_logprobs="prompt_logprobs" in counts,
        logit_bias=tuple(sorted(asked.logit_bias.items())),
        skip_special_tokens=asked.skip_special_tokens,
        structured_output=read_shape(asked),
    )


def _zip_tokenizer(folder: Path) -> bytes:
    files = {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(filter(Path.is_file, files)):
            # A bare ZipInfo has no date, so the digest depends on the contents alone.
            archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return data.getvalue()
