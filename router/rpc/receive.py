"""Receiving a gRPC request within limits on its time, its memory and its number of fields.

gRPC would wait for a request for ever, and then parse it on the event loop. Parsing 32 MiB of empty
messages holds the GIL for seconds, so a long request's fields are first counted on the wire.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from ...core.errors import RequestError
from .. import memory
from ..dispatch.caller import Caller, current_caller, pick_trace_headers
from ..intake.processor import MAX_REQUEST_BYTES
from ..intake.threads import in_thread_if_long
from ..service import RouterService
from .common import abort_on_error

MAX_FIELDS = 1 << 18  # at every depth together. A packed list of numbers is one field

_UNCOUNTED_BYTES = 1 << 16  # a request this short cannot hold too much
_MAX_BYTES_PER_ID = 5
# gRPC does not tell how much of a request has arrived, so a slower one is charged as the largest.
_FREE_SECONDS = 2
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type
_TEXT_TYPES = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


class ReceiveInterceptor(grpc.aio.ServerInterceptor):
    """Reads the request of every call that has a single one, in place of gRPC."""

    def __init__(self, service: RouterService) -> None:
        self._service = service

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: Any,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or handler.request_streaming:
            return handler
        request_type = _find_request_type(handler_call_details.method)

        async def handle(_: object, context: grpc.aio.ServicerContext) -> Any:
            metadata = handler_call_details.invocation_metadata or ()
            current_caller.set(Caller(trace_headers=pick_trace_headers(metadata)))
            async with abort_on_error(self._service, context):
                request = await self._receive(context, request_type, handler.request_deserializer)
            return await (handler.unary_stream or handler.unary_unary)(request, context)

        # On the wire, a single request is a stream of one.
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(handle, None, handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(handle, None, handler.response_serializer)

    async def _receive(
        self,
        context: grpc.aio.ServicerContext,
        request_type: Descriptor,
        deserialize: Callable[[bytes], Any],
    ) -> Any:
        def parse() -> Any:
            try:
                if len(data) > _UNCOUNTED_BYTES:
                    check_field_counts(data, request_type, self._service.model.max_model_len)
                return deserialize(data)
            except (DecodeError, IndexError):
                raise RequestError("request", f"is not a valid {request_type.name}") from None

        async with self._service.memory.lease() as lease:
            charged_from = time.monotonic() + _FREE_SECONDS
            lease.measure = lambda: MAX_REQUEST_BYTES if time.monotonic() > charged_from else 0
            try:
                async with asyncio.timeout(memory.STALL_SECONDS):
                    data: Any = await context.read()
            except TimeoutError:
                data = None
            if not isinstance(data, bytes):
                raise RequestError("request", "did not arrive whole")
            lease.measure = None
            if len(data) > _UNCOUNTED_BYTES:  # so that health checks and aborts always get in
                lease.reserve_body(len(data))
            return await in_thread_if_long(len(data), parse)


def check_field_counts(data: bytes, message_type: Descriptor, max_model_len: int) -> None:
    """Raise RequestError if a serialised message has too many fields or packed numbers.

    A message that is cut short may raise IndexError.
    """
    num_fields = 0
    packed_bytes_left = _MAX_BYTES_PER_ID * max_model_len + _UNCOUNTED_BYTES
    pending = [("request", message_type, 0, len(data))]
    while pending:
        name, message_type, position, end = pending.pop()
        fields = message_type.fields_by_number
        choice_bytes_left = _MAX_BYTES_PER_ID * max_model_len
        while position < end:
            tag, position = _read_varint(data, position)
            field = fields.get(tag >> 3) if tag >> 32 == 0 else None
            num_fields += 1
            if num_fields > MAX_FIELDS:
                name = field.name if field and field.is_repeated else name
                raise RequestError(name, f"a request must have at most {MAX_FIELDS} fields in all")
            size = _FIXED_SIZES.get(tag & 7, 0)
            if tag & 7 == _VARINT:
                _, position = _read_varint(data, position)
            elif tag & 7 == _LENGTH_DELIMITED:
                size, position = _read_varint(data, position)
                if field and field.message_type:
                    pending.append((field.name, field.message_type, position, position + size))
                elif field and field.type not in _TEXT_TYPES:
                    if message_type.name == "ResumedChoice":  # each of n has its own limit
                        choice_bytes_left -= size
                    else:
                        packed_bytes_left -= size
                    if min(packed_bytes_left, choice_bytes_left) < 0:
                        problem = f"has more ids than max_model_len, which is {max_model_len}"
                        raise RequestError(field.name, problem)
            position += size


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the integer at a position, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError("an integer is too long")


@functools.cache
def _find_request_type(method: str) -> Descriptor:
    service, _, name = method.removeprefix("/").partition("/")
    return descriptor_pool.Default().FindServiceByName(service).methods_by_name[name].input_type
