"""Clients of the gRPC API. Replies are the messages of proto/router.proto.

A call that the server refuses or cannot finish raises `grpc.RpcError`.
"""

from __future__ import annotations

import asyncio
import json
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import grpc

from ..core.channels import Tls, bearer_metadata, open_channel
from ..proto import router_pb2 as pb
from ..proto.router_pb2_grpc import RouterStub
from .resuming import RETRY_SECONDS, StreamProgress

_DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompt = str | Sequence[int]
# A user's `content` may also be a list: of texts, and of image files as bytes.
Messages = Sequence[Mapping[str, str | Sequence[str | bytes]]]
_StartCall = Callable[..., Any]  # takes a request and `timeout`, and returns a Generate call


class Stream:
    """The replies to one request. Closing it cancels the request.

    If the router is lost, the stream resumes the request on another, and no reply is missed.
    """

    def __init__(self, start_call: _StartCall, progress: StreamProgress) -> None:
        self.request_id = progress.request.request_id
        self._start_call = start_call
        self._progress = progress
        self._call = start_call(progress.request, timeout=progress.timeout)
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateReply:
        progress = self._progress
        while not self._closed:
            try:
                reply = next(self._call)
            except grpc.RpcError as error:
                if progress.is_complete:
                    break
                if not progress.prepare_retry(error):
                    raise
                time.sleep(RETRY_SECONDS)
                if not self._closed:
                    self._call = self._start_call(progress.request, timeout=progress.timeout)
            else:
                progress.record(reply)
                return reply
        raise StopIteration

    def close(self) -> None:
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream:
    """`Stream` for asyncio."""

    def __init__(self, start_call: _StartCall, progress: StreamProgress) -> None:
        self.request_id = progress.request.request_id
        self._start_call = start_call
        self._progress = progress
        self._call = start_call(progress.request, timeout=progress.timeout)
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateReply:
        progress = self._progress
        while not self._closed:
            try:
                reply = await self._call.read()
            except grpc.RpcError as error:
                if progress.is_complete:
                    break
                if not progress.prepare_retry(error):
                    raise
                await asyncio.sleep(RETRY_SECONDS)
                if not self._closed:
                    self._call = self._start_call(progress.request, timeout=progress.timeout)
            else:
                if reply is grpc.aio.EOF:  # pyright: ignore[reportAttributeAccessIssue]
                    break
                progress.record(reply)
                return reply
        raise StopAsyncIteration

    async def close(self) -> None:
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Client:
    """A blocking client of the service kvspan.v1.Router."""

    def __init__(
        self, address: str = _DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False
    ) -> None:
        self._channel = open_channel(address, tls)
        self._metadata = bearer_metadata(api_key)
        self._stub = RouterStub(self._channel)

    def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Stream:
        """Start a request for a text, token ids or chat `messages`, and return its stream.

        `options` are `request_id`, `cache_salt` and the fields of SamplingOptions.
        """
        request = _build_request(prompt, messages, **options)
        start_call = partial(self._stub.Generate, metadata=self._metadata)
        return Stream(start_call, StreamProgress(request, timeout))

    def place(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> pb.PlaceReply:
        """Report where `generate` would send the same request now."""
        request = _build_request(prompt, messages, **options)
        return self._stub.Place(request, timeout=timeout, metadata=self._metadata)

    def abort(self, request_id: str, timeout: float | None = None) -> bool:
        """Abort a request. Returns whether it was running."""
        request = pb.AbortRequest(request_id=request_id)
        return self._stub.Abort(request, timeout=timeout, metadata=self._metadata).found

    def status(self, timeout: float | None = None) -> pb.StatusReply:
        return self._stub.Status(pb.StatusRequest(), timeout=timeout, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Create and use it on one event loop."""

    def __init__(
        self, address: str = _DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls = False
    ) -> None:
        self._channel = open_channel(address, tls, grpc.aio)
        self._metadata = bearer_metadata(api_key)
        self._stub = RouterStub(self._channel)

    def generate(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> AsyncStream:
        request = _build_request(prompt, messages, **options)
        start_call = partial(self._stub.Generate, metadata=self._metadata)
        return AsyncStream(start_call, StreamProgress(request, timeout))

    async def place(
        self,
        prompt: Prompt | None = None,
        *,
        messages: Messages | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> pb.PlaceReply:
        request = _build_request(prompt, messages, **options)
        return await self._stub.Place(request, timeout=timeout, metadata=self._metadata)

    async def abort(self, request_id: str, timeout: float | None = None) -> bool:
        request = pb.AbortRequest(request_id=request_id)
        reply = await self._stub.Abort(request, timeout=timeout, metadata=self._metadata)
        return reply.found

    async def status(self, timeout: float | None = None) -> pb.StatusReply:
        return await self._stub.Status(pb.StatusRequest(), timeout=timeout, metadata=self._metadata)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _build_request(
    prompt: Prompt | None,
    messages: Messages | None,
    request_id: str | None = None,
    cache_salt: str | None = None,
    stop: str | Sequence[str] | None = None,
    **sampling: Any,
) -> pb.GenerateRequest:
    request = pb.GenerateRequest(
        request_id=request_id or uuid.uuid4().hex,
        cache_salt=cache_salt,
        sampling=_build_sampling(stop, sampling),
    )
    if messages is not None and prompt is None:
        chat_messages = [_build_message(**message) for message in messages]
        request.chat.CopyFrom(pb.Chat(messages=chat_messages))
    elif prompt is None or messages is not None:
        raise TypeError("give either a prompt or messages")
    elif isinstance(prompt, str):
        request.text = prompt
    else:
        request.token_ids.CopyFrom(pb.TokenIds(ids=prompt))
    return request


def _build_message(content: Any = None, **fields: Any) -> pb.ChatMessage:
    if not isinstance(content, list | tuple):
        return pb.ChatMessage(content=content, **fields)
    parts = [
        pb.ChatPart(image=part) if isinstance(part, bytes) else pb.ChatPart(text=part)
        for part in content
    ]
    return pb.ChatMessage(parts=parts, **fields)


def _build_sampling(
    stop: str | Sequence[str] | None, options: dict[str, Any]
) -> pb.SamplingOptions:
    constraints = pb.SamplingOptions.DESCRIPTOR.oneofs_by_name["constraint"].fields
    given = [field.name for field in constraints if options.get(field.name) is not None]
    if len(given) > 1:  # protobuf would silently keep the last
        raise TypeError(f"give only one of {' and '.join(given)}")
    if isinstance(options.get("json_schema"), Mapping):
        options["json_schema"] = json.dumps(options["json_schema"])
    if isinstance(options.get("choice"), list | tuple):
        options["choice"] = pb.Choices(texts=options["choice"])
    if isinstance(stop, str):  # protobuf would take it for a list of characters
        stop = [stop]
    return pb.SamplingOptions(stop=stop, **options)
