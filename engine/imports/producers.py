"""A producer, which is another engine that prefills, as a source of spans."""

from __future__ import annotations

import time
from dataclasses import dataclass

from ...core.messages import Peer, Trace
from ...proto import producer_pb2 as pb
from ...transfer.dense.client import request_span
from ...transfer.dense.receiver import DenseReceiver
from ...transfer.protocol import Deadlines
from ...transfer.span.span import Span
from ..scheduler.request import Request
from ..worker import Worker

_IN_STREAM = "grpc"  # the trace's name for bytes that came in the call itself


@dataclass
class ProducerSource:
    """A producer as a KVSource. It has shown the token, so its spans are reused like any other."""

    worker: Worker
    peer: Peer
    deadlines: Deadlines
    limit: int
    trusted: bool = True

    async def fill(self, request: Request, span: Span) -> Trace:
        worker = self.worker
        transport = worker.executor.rank.staging.transport
        token = worker.config.options.producer_token
        assert token
        prompt = pb.SpanRequest(
            token_ids=request.tokens[: span.stop],
            cache_salt=request.prefix.salt,
            request_id=request.id,
            transport=transport.name if transport else "",
        )
        req_blocks = request.req_blocks
        peer = self.peer
        async with request_span(
            peer.name, peer.address, token, prompt, self.deadlines, instance=peer.instance
        ) as call:
            waited_seconds = time.monotonic() - request.times.arrived
            receiver = DenseReceiver(
                call,
                req_blocks,
                worker.staging_allocator,
                executor=worker,
                deadlines=self.deadlines,
            )
            group_bytes = await receiver.receive(span)
        worker.import_rate.add(sum(group_bytes.values()), receiver.seconds)
        # What a producer says about itself must not be able to spoil a trace. NaN fails `> 0`.
        claimed_seconds = call.manifest.compute_seconds
        compute_seconds = min(claimed_seconds, waited_seconds) if claimed_seconds > 0 else 0.0
        return Trace(
            queue_seconds=waited_seconds - compute_seconds,
            prefill_seconds=compute_seconds,
            transfer_seconds=receiver.seconds,
            transport=prompt.transport if receiver.used_transport else _IN_STREAM,
            group_bytes=group_bytes,
            cached_tokens=min(max(call.manifest.cached_tokens, 0), span.stop),
            prefill=peer.name,
        )
