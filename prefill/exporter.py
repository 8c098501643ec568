"""The prefill role: compute the tokens that a peer asks for, and send their span."""

from __future__ import annotations

import asyncio
import time

from ..core.messages import Failure, Token
from ..engine.sequence import Sequence, Stage
from ..engine.worker import Worker
from ..transfer.manifest import SpanError
from ..transfer.protocol import Deadlines, Link, Pull, Refusal
from ..transfer.sender import Sender


class Exporter:
    def __init__(self, worker: Worker, deadlines: Deadlines) -> None:
        self._worker, self._deadlines = worker, deadlines

    async def export(self, link: Link) -> None:
        """Serve one hand-over. Cancelling it frees its pages and its staging."""
        worker, pull = self._worker, await link.read()
        if not isinstance(pull, Pull):
            return
        if problem := self._problem(pull.tokens):
            await link.write(Refusal(problem))
            return
        sender = Sender(link, pull, worker.arena, worker.crew, self._deadlines)
        span, computation = worker.span(pull.tokens), _Computation(worker, pull.tokens)
        try:
            await sender.send(span, computation)
        finally:
            computation.release()

    def _problem(self, tokens: list[int]) -> str | None:
        blueprint = self._worker.blueprint
        if not 0 < len(tokens) <= blueprint.max_model_len:
            return f"{len(tokens)} tokens, expected 1 to {blueprint.max_model_len}"
        if min(tokens) < 0 or max(tokens) >= blueprint.source.spec.vocab_size:
            return "a token is outside the vocabulary"
        return None


class _Computation:
    """A sequence that draws nothing, as the supply of a span."""

    def __init__(self, worker: Worker, tokens: list[int]) -> None:
        self._worker = worker
        self._changed = asyncio.Event()
        self._failure = "the sequence was dropped"
        self._sequence = Sequence(0, tokens, None, self._failed, self._changed.set)
        worker.add(self._sequence)
        self.holding = self._sequence.holding

    def covers(self, tokens: int) -> bool:
        return self._sequence.scheduled >= tokens

    async def changed(self) -> None:
        if self._sequence.stage is Stage.ENDED:
            raise SpanError(self._failure)
        self._changed.clear()
        await self._changed.wait()

    def timing(self) -> tuple[float, float]:
        clock, now = self._sequence.clock, time.monotonic()
        computed = clock.computed or now
        return computed - clock.started, now - computed

    def release(self) -> None:
        self._worker.remove(self._sequence)

    def _failed(self, message: Token | Failure) -> None:
        assert isinstance(message, Failure)
        self._failure = message.message
