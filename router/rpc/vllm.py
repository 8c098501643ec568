"""The service vllm.grpc.engine.VllmEngine, for gateways. Its replies hold token ids, not text."""

from __future__ import annotations

import asyncio
import hashlib
import importlib.metadata
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineServicer

from ...cache.keys import UNIT
from ...core.errors import ConfigError, RequestError
from ...core.messages import Token
from ...core.options import RequestOptions
from ..dispatch.generation import Choice, ChoiceDelta
from ..intake.defaults import read_generation_defaults
from ..intake.processor import GenerationRequest
from ..intake.threads import in_thread_if_long
from ..monitoring.collector import decode_reports, mean_cache_usage
from ..service import RouterService
from .common import (
    abort_on_error,
    measure_reply,
    read_request_id,
    read_structured_output,
    refuse_unknown_fields,
    run_request,
)

_TOKENIZER_FILES = ("tokenizer*", "*.jinja", "*_tokens*.json", "config.json", "generation_*.json")
_CHUNK_BYTES = 1 << 20
_MAX_INT32 = 2**31 - 1
_UNSUPPORTED = {
    "mm_inputs": "send images to kvspan.v1.Router or over HTTP",
    "extra_mm_inputs": "send images to kvspan.v1.Router or over HTTP",
    "media_refs": "send images to kvspan.v1.Router or over HTTP",
    "kv_transfer_params": "kvspan moves caches itself, so register it as a regular worker",
    "kv_transfer_params_json": "kvspan moves caches itself, so register it as a regular worker",
    "data_parallel_rank": "the deployment is one engine, of rank 0",
    "truncate_prompt_tokens": "shorten the prompt instead",
}


class VllmEngineRpc(VllmEngineServicer):
    """Presents the whole deployment as one vLLM engine."""

    def __init__(self, service: RouterService) -> None:
        self._service = service
        self._defaults = read_generation_defaults(service.model, service.tokenizer.eos_token_id)
        self._config = json.loads((service.model.folder / "config.json").read_bytes())
        service.model.check_files()

    async def Generate(
        self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> None:
        replies = _ReplyBuilder(request)
        keeps_tokens = request.sampling_params.HasField("logprobs")
        async with (
            abort_on_error(self._service, context),
            run_request(self._service, request, _read_request, keeps_tokens) as generation,
        ):
            async for deltas in generation.deltas():
                for delta in deltas:
                    choice = delta.choice
                    if keeps_tokens:
                        replies.tokens[choice.index] += delta.tokens
                    if request.stream and delta.tokens:
                        size = measure_reply(delta, len(delta.tokens), with_prompt=delta.is_first)
                        build = partial(replies.build_chunk, delta)
                        await context.write(await in_thread_if_long(size, build))
                    if delta.finish_reason:
                        size = measure_reply(delta, len(choice.token_ids), with_prompt=True)
                        build = partial(replies.build_complete, choice)
                        await context.write(await in_thread_if_long(size, build))

    async def Abort(self, request: pb.AbortRequest, context: object) -> pb.AbortResponse:
        for request_id in request.request_ids:
            await self._service.abort(request_id)
        return pb.AbortResponse()

    async def HealthCheck(self, request: object, context: object) -> pb.HealthCheckResponse:
        problem = self._service.dispatcher.problem
        return pb.HealthCheckResponse(healthy=problem is None, message=problem or "healthy")

    async def GetModelInfo(self, request: object, context: object) -> pb.GetModelInfoResponse:
        model = self._service.model
        defaults = self._defaults
        config = self._config
        text_config = config | (config.get("text_config") or {})
        default_sampling = {
            "temperature": defaults.temperature,
            "top_p": defaults.top_p,
            "top_k": defaults.top_k,
            "min_p": defaults.min_p,
            "repetition_penalty": defaults.repetition_penalty,
        }
        return pb.GetModelInfoResponse(
            model_path=model.path or model.name,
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
            default_sampling_params_json=json.dumps(default_sampling),
        )

    async def GetServerInfo(self, request: object, context: object) -> pb.GetServerInfoResponse:
        overview = await self._service.overview()
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",  # names the protocol
            active_requests=overview.requests_in_flight,
            uptime_seconds=overview.uptime_seconds,
            data_parallel_size=1,
            block_size=UNIT,
            constrained_decoding_start="first_token",
        )

    async def GetLoads(self, request: pb.GetLoadsRequest, context: object) -> pb.GetLoadsResponse:
        overview = await self._service.overview()
        totals = overview.totals
        running = overview.running
        waiting = overview.waiting
        reports = decode_reports(self._service.dispatcher)
        usage = mean_cache_usage(reports)
        capacity = min(sum(report.cache_tokens for report in reports), _MAX_INT32)
        load = pb.SchedulerLoad(
            num_running_reqs=running,
            num_waiting_reqs=waiting,
            num_total_reqs=running + waiting,
            num_used_tokens=int(usage * capacity),
            max_total_num_tokens=capacity,
            token_usage=usage,
            utilization=usage,
            gen_throughput=overview.rates()["completion_tokens"],
            cache_hit_rate=totals["cached_tokens"] / max(1, totals["prompt_tokens"]),
        )
        return pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(),
            version=f"kvspan {importlib.metadata.version('kvspan')}",
            dp_rank_count=1,
            loads=[] if request.dp_rank else [load],
        )

    async def GetTokenizer(self, request: object, context: grpc.aio.ServicerContext) -> None:
        data = await asyncio.to_thread(_zip_tokenizer, self._service)
        try:
            await asyncio.to_thread(self._service.model.check_files)
        except ConfigError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        for start in range(0, len(data), _CHUNK_BYTES):
            end = start + _CHUNK_BYTES
            digest = hashlib.sha256(data).hexdigest() if end >= len(data) else ""
            await context.write(common_pb2.GetTokenizerChunk(data=data[start:end], sha256=digest))

    async def _unimplemented(self, request: object, context: grpc.aio.ServicerContext) -> None:
        """Refuse a call quietly. The inherited methods would log a traceback each time."""
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "kvspan does not serve this call")

    Embed = FlushCache = StartProfile = StopProfile = SubscribeKvEvents = _unimplemented  # pyright: ignore[reportAssignmentType]


class _ReplyBuilder:
    """Builds the responses to one Generate call."""

    def __init__(self, request: pb.GenerateRequest) -> None:
        self._params = request.sampling_params
        # Each choice's tokens so far. They are kept only if their logprobs were asked for.
        self.tokens: defaultdict[int, list[Token]] = defaultdict(list)

    def build_chunk(self, delta: ChoiceDelta) -> pb.GenerateResponse:
        tokens = delta.tokens
        chunk = pb.GenerateStreamChunk(
            token_ids=[token.token for token in tokens],
            completion_tokens=len(tokens),
            **self._common_fields(delta.choice, tokens, with_prompt=delta.is_first),
        )
        return pb.GenerateResponse(chunk=chunk)

    def build_complete(self, choice: Choice) -> pb.GenerateResponse:
        tokens = self.tokens.pop(choice.index, [])
        reply = pb.GenerateComplete(
            output_ids=choice.token_ids,
            finish_reason=choice.finish_reason,
            completion_tokens=len(choice.token_ids),
            **self._common_fields(choice, tokens, with_prompt=True),
        )
        if choice.detokenizer.matched_stop is not None:
            reply.matched_stop_str = choice.detokenizer.matched_stop
        elif choice.finish_reason == "stop" and choice.token_ids[-1] in self._params.stop_token_ids:
            reply.matched_token_id = choice.token_ids[-1]
        return pb.GenerateResponse(complete=reply)

    def _common_fields(
        self, choice: Choice, tokens: list[Token], with_prompt: bool
    ) -> dict[str, Any]:
        """Return the fields that a chunk and a complete response both have."""
        params = self._params
        prompt = choice.prompt.token_ids
        fields: dict[str, Any] = {
            "index": choice.index,
            "prompt_tokens": len(prompt),
            "cached_tokens": choice.cached_tokens,
        }
        if params.HasField("logprobs"):
            tops = (token.top or [] for token in tokens)
            fields["output_logprobs"] = pb.OutputLogProbs(
                token_ids=[token.token for token in tokens],
                token_logprobs=[token.logprob or 0 for token in tokens],
                top_logprobs=_build_top_logprobs(tops, params.logprobs),
            )
        if with_prompt and choice.prompt_logprobs is not None:
            # The first prompt token has no logprob.
            values = [None, *(entry.logprob for entry in choice.prompt_logprobs)]
            tops = [[], *(entry.top for entry in choice.prompt_logprobs)]
            fields["input_logprobs"] = pb.InputLogProbs(
                token_ids=prompt,
                token_logprobs=[pb.InputTokenLogProb(value=value) for value in values],
                top_logprobs=_build_top_logprobs(tops, params.prompt_logprobs),
            )
        return fields


def _build_top_logprobs(
    tops: Iterable[Sequence[tuple[int, float]]], count: int
) -> list[pb.TopLogProbs]:
    """Keep the first `count` alternatives at each position."""
    if not count:
        return []
    return [
        pb.TopLogProbs(
            token_ids=[token for token, _ in top[:count]],
            values=[logprob for _, logprob in top[:count]],
        )
        for top in tops
    ]


def _read_request(request: pb.GenerateRequest) -> GenerationRequest:
    params = request.sampling_params
    for name, message in (("request", request), ("sampling_params", params)):
        refuse_unknown_fields(name, message)
        for field, value in message.ListFields():
            if field.name in _UNSUPPORTED and value:
                raise RequestError(field.name, f"is not supported: {_UNSUPPORTED[field.name]}")
    if request.WhichOneof("input") is None:
        raise RequestError("input", "is required: set tokenized or text")
    prompt = request.text if request.HasField("text") else list(request.tokenized.input_ids)
    max_tokens = None
    if params.HasField("max_tokens"):
        max_tokens = min(params.max_tokens, 2**31 - 1)  # the field is unsigned, and only a cap
    return GenerationRequest(
        id=read_request_id(request.request_id),
        prompts=[prompt],
        options=_read_options(params, max_tokens),
    )


def _read_options(params: pb.SamplingParams, max_tokens: int | None) -> RequestOptions:
    """Read the options. An unset one is neutral, as the gateway applied the model's defaults."""
    logprob_counts = {
        field: getattr(params, field)
        for field in ("logprobs", "prompt_logprobs")
        if params.HasField(field)
    }
    for field, count in logprob_counts.items():
        if count < 0:
            raise RequestError(field, "cannot be had for the whole vocabulary")
    return RequestOptions(
        max_tokens=max_tokens,
        min_tokens=params.min_tokens,
        temperature=params.temperature if params.HasField("temperature") else 1.0,
        top_p=params.top_p or 1.0,
        top_k=params.top_k,
        min_p=params.min_p,
        seed=params.seed if params.HasField("seed") else None,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=params.repetition_penalty or 1.0,
        n=params.n or 1,
        stop=tuple(params.stop),
        stop_token_ids=tuple(params.stop_token_ids),
        ignore_eos=params.ignore_eos,
        logprobs=max(logprob_counts.values(), default=None),
        prompt_logprobs="prompt_logprobs" in logprob_counts,
        logit_bias=tuple(sorted(params.logit_bias.items())),
        skip_special_tokens=params.skip_special_tokens,
        structured_output=read_structured_output(params),
    )


def _zip_tokenizer(service: RouterService) -> bytes:
    """Zip the tokenizer's files, with the tokenizer and the template that the router uses."""
    folder = service.model.folder
    files = {file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}
    contents = {file.name: file.read_bytes() for file in filter(Path.is_file, files)}
    # With a tekken.json beside it, the router has corrected how tokenizer.json splits words.
    if "tokenizer.json" not in contents or (folder / "tekken.json").is_file():
        contents["tokenizer.json"] = service.tokenizer.as_json().encode()
    if template := service.tokenizer.sole_template:
        contents = {name: data for name, data in contents.items() if not name.endswith(".jinja")}
        contents["chat_template.jinja"] = template.encode()
        config = json.loads(contents.get("tokenizer_config.json", b"{}"))
        if config.get("chat_template", template) != template:  # a gateway may look there first
            config["chat_template"] = template
            contents["tokenizer_config.json"] = json.dumps(config).encode()
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in sorted(contents.items()):
            # A bare ZipInfo has no date, so the digest depends on the contents alone.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()
