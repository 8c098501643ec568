"""Writing a response of /v1/responses, whole or as events. Each block is one output item."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from ...dispatch.generation import ActiveGeneration, ChoiceDelta
from ...intake.defaults import ServedModel
from ...text.tokenizer import Tokenizer
from ..blocks import BlockWriter, OutputBlock, named_event
from ..errors import ApiError
from ..json_output import encode
from .request import ResponsesRequest

_ID_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_DELTA_EVENTS = {
    "reasoning": "response.reasoning_text.delta",
    "text": "response.output_text.delta",
    "call": "response.function_call_arguments.delta",
}
_BYTES_PER_TOKEN_OF_WORK = 64  # copying encoded bytes is far cheaper than writing a token


class _NumberedEvents:
    """Numbers a stream's events. It outlives the request, so that it can report a failure."""

    def __init__(self, header: dict[str, Any]) -> None:
        self.header = header
        self._numbers = itertools.count()
        self._delta_start = b""

    def write(self, event_type: str, **fields: Any) -> bytes:
        return named_event({"type": event_type, "sequence_number": next(self._numbers), **fields})

    def prepare_deltas(self, event_type: str, **fields: Any) -> None:
        """Encode what the next deltas have in common, since there is one for every token."""
        self._delta_start = named_event({"type": event_type, **fields}).removesuffix(b"}\n\n")

    def write_delta(self, text: str) -> bytes:
        values = (self._delta_start, next(self._numbers), encode(text))
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % values

    def write_error(self, error: ApiError) -> bytes:
        """Write both events of a failure, since clients differ in which one they look for."""
        details = error.openai_body()["error"]
        cause = {"code": details["code"] or details["type"], "message": error.message}
        response = self.header | {"status": "failed", "error": cause, "output": []}
        first = self.write("error", error=details, param=error.param, **cause)
        return first + self.write("response.failed", response=response)


class ResponsesWriter(BlockWriter):
    """Writes the response to one request."""

    def __init__(
        self,
        api_request: ResponsesRequest,
        generation: ActiveGeneration,
        model: ServedModel,
        tokenizer: Tokenizer,
    ) -> None:
        super().__init__(generation)
        self._api_request = api_request
        header = {
            "id": generation.request.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
        self._events = _NumberedEvents(header)
        self.write_error = self._events.write_error

    def measure(self, deltas: list[ChoiceDelta]) -> int:
        size = super().measure(deltas)
        if deltas[0].is_first or deltas[0].finish_reason:
            size += sum(map(len, self._api_request.repeated.values())) // _BYTES_PER_TOKEN_OF_WORK
        return size

    def _build_unfinished_reply(self) -> dict[str, Any]:
        return {
            **self._events.header,
            **self._api_request.repeated,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _build_reply(self, last: ChoiceDelta) -> dict[str, Any]:
        generation = self._generation
        reply = self._build_unfinished_reply()
        reply["status"] = "completed"
        if last.finish_reason == "length":
            reply["status"] = "incomplete"
            reply["incomplete_details"] = {"reason": "max_output_tokens"}
        reply["output"] = [self._build_item(block, has_ended=True) for block in self._blocks]
        reply["usage"] = {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": generation.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": generation.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
        }
        return reply

    def _build_item(self, block: OutputBlock, has_ended: bool) -> dict[str, Any]:
        item: dict[str, Any] = {"id": _item_id(block), "status": "in_progress"}
        if has_ended:
            item["status"] = "completed" if block.is_complete else "incomplete"
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": f"call_{block.unique_id[:24]}"}
            item["name"] = block.name
            if namespace := self._api_request.namespaces.get(block.name):
                item |= {"namespace": namespace, "name": block.name.removeprefix(f"{namespace}.")}
            return item | {"arguments": block.text if has_ended else ""}
        item["content"] = [_build_part(block, block.text)] if has_ended else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _write_start(self) -> Iterator[bytes]:
        for event_type in ("response.created", "response.in_progress"):
            yield self._events.write(event_type, response=self._build_unfinished_reply())

    def _write_block_start(self, block: OutputBlock) -> Iterator[bytes]:
        write = self._events.write
        item = self._build_item(block, has_ended=False)
        yield write("response.output_item.added", output_index=block.index, item=item)
        place = _locate(block)
        if block.kind != "call":
            yield write("response.content_part.added", part=_build_part(block, ""), **place)
        if block.kind == "text":
            place["logprobs"] = ()
        self._events.prepare_deltas(_DELTA_EVENTS[block.kind], **place)

    def _write_block_text(self, block: OutputBlock, text: str) -> bytes:
        return self._events.write_delta(text)

    def _write_block_end(self, block: OutputBlock) -> Iterator[bytes]:
        write = self._events.write
        place = _locate(block)
        text = block.text
        item = self._build_item(block, has_ended=True)
        if block.kind == "call":
            done = "response.function_call_arguments.done"
            yield write(done, name=item["name"], arguments=text, **place)
        else:
            if block.kind == "text":
                yield write("response.output_text.done", text=text, logprobs=(), **place)
            else:
                yield write("response.reasoning_text.done", text=text, **place)
            yield write("response.content_part.done", part=item["content"][0], **place)
        yield write("response.output_item.done", output_index=block.index, item=item)

    def _write_end(self, last: ChoiceDelta) -> Iterator[bytes]:
        reply = self._build_reply(last)
        yield self._events.write(f"response.{reply['status']}", response=reply)


def _item_id(block: OutputBlock) -> str:
    return _ID_PREFIXES[block.kind] + block.unique_id


def _locate(block: OutputBlock) -> dict[str, Any]:
    """Return the fields by which an event refers to a block's text."""
    place = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    return place


def _build_part(block: OutputBlock, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
