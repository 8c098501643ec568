"""The one path that a request to any generating route takes, from its body to its reply."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from ...core.errors import RequestError
from ..dispatch.generation import ActiveGeneration, ChoiceDelta
from ..intake.defaults import ServedModel
from ..intake.threads import MAX_INLINE_SIZE, in_thread_if_long
from ..text.tokenizer import Tokenizer
from .errors import ApiError
from .exchange import Exchange
from .options import ApiRequest

_Request = TypeVar("_Request", bound=ApiRequest)


class ReplyWriter(Protocol):
    """Writes the reply to one request in an API's format, either whole or as server-sent events."""

    @property
    def write_error(self) -> Callable[[ApiError], bytes]:
        """The writer of a failed stream's last events. It must not keep the request alive."""
        ...

    def measure(self, deltas: list[ChoiceDelta]) -> int:
        """Return the size of the work of writing these deltas, as `in_thread_if_long` takes it."""
        ...

    def build_response(self, deltas: list[ChoiceDelta]) -> dict[str, Any]: ...

    def write_events(self, deltas: list[ChoiceDelta]) -> bytes: ...

    def write_long_events(self, deltas: list[ChoiceDelta]) -> Iterator[bytes]: ...

    def write_final_events(self) -> bytes: ...


async def generate(
    exchange: Exchange,
    parse: Callable[[bytes, ServedModel], _Request],
    make_writer: Callable[[_Request, ActiveGeneration, ServedModel, Tokenizer], ReplyWriter],
) -> None:
    service = exchange.service
    body = await exchange.read_body()
    api_request = await in_thread_if_long(len(body), lambda: parse(body, service.model))
    try:
        processed = await service.processor.process(api_request.request, exchange.reserve_more)
    except RequestError as error:
        api_request.rename_error_field(error)
        raise
    with exchange.run(processed, api_request.stream) as generation:
        writer = make_writer(api_request, generation, service.model, service.tokenizer)
        if api_request.stream:
            await _send_stream(exchange, generation, writer)
        else:
            deltas = await generation.wait_finished()
            size = writer.measure(deltas)
            response = await in_thread_if_long(size, lambda: writer.build_response(deltas))
            await exchange.send_json(response, size)


async def _send_stream(
    exchange: Exchange, generation: ActiveGeneration, writer: ReplyWriter
) -> None:
    await exchange.start_events(writer.write_error)
    async for deltas in generation.deltas():
        size = writer.measure(deltas)
        if size > MAX_INLINE_SIZE:
            await exchange.send_pieces(writer.write_long_events(deltas), size)
        elif events := writer.write_events(deltas):
            await exchange.send_chunk(events)
    await exchange.send_chunk(writer.write_final_events(), is_last=True)
