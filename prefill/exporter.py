"""The prefill role: send the span that a peer asks for, computing what is not cached of it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence as Items

from ..cache.keys import KeyChain, TokenChain
from ..cache.prefix import CacheHandle
from ..cache.request_blocks import RequestBlocks
from ..core.messages import Failure, Token
from ..core.parallel import STRIPE
from ..engine.imports.importer import SpanImport
from ..engine.imports.peers import Peers
from ..engine.scheduler.request import PrefixState, Request, RequestStatus
from ..engine.worker import Worker
from ..transfer.protocol import Pull, Refusal, TransferStream
from ..transfer.span.manifest import SpanError
from .sender import Sender

# Only what the last step computes has to wait for a prompt to end. So a long one ends with a short
# step, and its chunks get smaller: they end this many tokens before it does.
_TAPER = (96, 384, 960)


class Exporter:
    def __init__(self, peers: Peers) -> None:
        self._worker, self._peers = peers.worker, peers

    async def export(self, link: TransferStream) -> None:
        """Serve one hand-over. Cancelling it frees its pages and its staging."""
        worker, pull = self._worker, await link.read()
        if not isinstance(pull, Pull):
            return
        if problem := self._problem(pull):
            await link.write(Refusal(problem))
            return
        # The span is named by the tokens that were asked for, whatever the router has hinted.
        chain = TokenChain(worker.config.identity, pull.salt, pull.tokens)
        supply = CachedExport.of(worker, chain, pull.hints.retention_priority, counted=pull.compute)
        if not (supply or pull.compute):
            await link.write(Refusal(f"these {len(chain)} tokens are not cached here"))
            return
        supply = supply or PrefillExport(self._peers, pull)
        try:
            sender = Sender(link, pull, worker.staging_allocator, worker, self._peers.deadlines)
            await sender.send(worker.describe_span(chain, len(chain), pull.starts), supply)
        finally:
            supply.release()

    def _problem(self, pull: Pull) -> str | None:
        config, tokens = self._worker.config, pull.tokens
        if not 0 < len(tokens) <= config.max_model_len:
            return f"{len(tokens)} tokens, expected 1 to {config.max_model_len}"
        if min(tokens) < 0 or max(tokens) >= config.source.spec.vocab_size:
            return "a token is outside the vocabulary"
        if not 0 <= pull.starts[1] <= pull.starts[0] <= len(tokens):
            return f"a span of {len(tokens)} tokens cannot start at {pull.starts}"
        return None


class CachedExport:
    """Cached pages, pinned as the supply of a span.

    It takes no seat and never queues. Two workers that each wait for the other's cache, with all
    their seats taken, would otherwise wait for good.
    """

    breaks: Items[int] = ()

    def __init__(self, worker: Worker, claim: CacheHandle) -> None:
        self._worker, self._claim, self._began = worker, claim, time.monotonic()
        self.req_blocks = claim.req_blocks

    @classmethod
    def of(
        cls, worker: Worker, chain: KeyChain, retention_priority: float, counted: bool = False
    ) -> CachedExport | None:
        """None unless all of the chain is cached, and on the device or able to get there now."""
        match = worker.cache.match(chain, len(chain))
        claim = CacheHandle(chain, RequestBlocks(worker.pool), retention_priority)
        if match.position < len(chain):
            return None
        if not worker.cache.resume(claim, match, len(chain), len(chain)):
            return None
        if counted:
            worker.scheduler.count_hit(match)
        return cls(worker, claim)

    def is_computed(self, num_tokens: int) -> bool:
        return True

    async def wait_for_progress(self) -> None:
        raise AssertionError("a loan covers all its tokens")

    def compute_stats(self) -> tuple[float, float, int]:
        return 0.0, time.monotonic() - self._began, len(self._claim.chain)

    def release(self) -> None:
        self._worker.cache.release(self._claim)
        self.req_blocks.release()
        self._worker.wake()


class PrefillExport:
    """A sequence that draws nothing, as the supply of a span."""

    def __init__(self, peers: Peers, pull: Pull) -> None:
        self._worker = worker = peers.worker
        self._changed = asyncio.Event()
        self._failure = "the sequence was dropped"
        reuse, end = PrefixState(pull.salt, pull.hints), len(pull.tokens) // STRIPE * STRIPE
        self.breaks: Items[int] = ()
        if end - pull.starts[0] >= 2 * _TAPER[-1]:
            self.breaks = [end - tokens for tokens in _TAPER]
            reuse.cut = self.breaks[0]
        self._sequence = Request(0, pull.tokens, None, self._failed, self._watch, prefix=reuse)
        origins = peers.cached(pull.hints, len(pull.tokens))
        self._import = SpanImport(worker, self._sequence, origins, self._changed.set)
        worker.add(self._sequence)
        self.req_blocks = self._sequence.req_blocks

    def is_computed(self, num_tokens: int) -> bool:
        return self._sequence.num_scheduled >= num_tokens

    async def wait_for_progress(self) -> None:
        if self._sequence.status is RequestStatus.FINISHED:
            raise SpanError(self._failure)
        self._changed.clear()
        await self._changed.wait()

    def compute_stats(self) -> tuple[float, float, int]:
        sequence, now = self._sequence, time.monotonic()
        computed = sequence.times.computed or now
        spent = computed - (sequence.times.started or computed)
        return spent, now - computed, min(sequence.prefix.computed_from, len(sequence.tokens))

    def release(self) -> None:
        self._worker.remove(self._sequence)

    def _watch(self) -> None:
        self._import.follow()
        self._changed.set()

    def _failed(self, message: Token | Failure) -> None:
        assert isinstance(message, Failure)
        self._failure = message.message
