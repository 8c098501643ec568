"""The account of the memory that requests hold in the router, each alone and all together.

What a request needs for certain is reserved beforehand. Its answers are not, since most end long
before their limit: a timer measures them, so that a token costs no bookkeeping.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from ..core.errors import RequestError
from .dispatch.generation import ActiveGeneration, Overloaded
from .intake.processor import ProcessedRequest
from .intake.threads import release_in_thread

MAX_REQUEST_MEMORY = 1 << 30
STALL_SECONDS = 60.0  # how long a client may leave a request unsent, or a reply unread

_SWEEP_SECONDS = 0.25
_SLOW_TO_FREE_BYTES = 4 << 20
# Sizes in bytes, as Python objects.
_PER_BODY_BYTE = 8  # the body, its text, the parsed values and the rendered prompt
_PER_ID = 40
_PER_TOKEN = 200  # a Token that waits to be sent, or a PromptLogprob
_PER_ALTERNATIVE = 120  # a (token, logprob) pair
_PER_CHOICE = 4096
_ADVICE = "ask for fewer choices, tokens or logprobs, or stream the reply and read it as it comes"


class Lease:
    """One request's share of the memory."""

    def __init__(self, account: RequestMemory, scope: asyncio.Timeout) -> None:
        self.num_bytes = 0
        # The timer calls this for the request's present size, while that can still grow.
        self.measure: Callable[[], int] | None = None
        self.error: Exception | None = None  # why the request was ended
        self.generation: ActiveGeneration | None = None
        self._account = account
        self._scope = scope

    def reserve_body(self, num_bytes: int) -> None:
        """Reserve what a body of this size takes while it is parsed. Raises Overloaded."""
        self._account.reserve(self, _PER_BODY_BYTE * num_bytes)

    def reserve_more(self, num_bytes: int) -> None:
        """Reserve memory beside the body's, such as for its images. Raises Overloaded."""
        self._account.reserve(self, self.num_bytes + num_bytes)

    def reserve_request(self, request: ProcessedRequest, keeps_tokens: bool) -> None:
        """Reserve what a request needs to run. Raises RequestError or Overloaded.

        With `keeps_tokens`, the answers' tokens stay in the router until the last has come.
        """
        size = _request_bytes(request)
        per_token = _PER_ID + (_token_bytes(request) if keeps_tokens else 0)
        least = size + per_token * _least_num_tokens(request)
        if least > MAX_REQUEST_MEMORY:
            raise _too_large(f"would take {least >> 20} MiB")
        self._account.reserve(self, size)

    def watch(self, generation: ActiveGeneration, keeps_tokens: bool) -> None:
        """Charge for a request's answers from now on, as they grow."""
        reserved = self.num_bytes
        token_bytes = _token_bytes(generation.request)

        def measure() -> int:
            num_tokens = generation.completion_tokens
            num_held = num_tokens
            if not keeps_tokens:
                num_held = sum(len(delta.tokens) for delta in generation.unsent_deltas)
            return reserved + _PER_ID * num_tokens + token_bytes * num_held

        self.measure = measure
        self.generation = generation

    def end_if_unread(self) -> None:
        """Also end the watched request if its client stops reading. For gRPC, which never would."""
        generation = self.generation
        measure = self.measure
        assert generation and measure
        sending = generation.sending
        sending_since = time.monotonic()

        def check_and_measure() -> int:
            nonlocal sending, sending_since
            if not sending or sending is not generation.sending:
                sending = generation.sending
                sending_since = time.monotonic()
            elif time.monotonic() - sending_since > STALL_SECONDS:
                self.end(Overloaded(f"the client has read nothing for {STALL_SECONDS:g} s"))
            return measure()

        self.measure = check_and_measure

    def freeze(self) -> None:
        """Take a last measure, after which nothing interrupts the request."""
        if self.error:
            raise self.error
        if self.measure:
            self._account.set_size(self, self.measure())
        self.measure = None

    def end(self, error: Exception) -> None:
        """Interrupt the request's handler, wherever it waits, with this error."""
        self.measure = None
        if self.error is None:
            self.error = error
            self._scope.reschedule(0)


class RequestMemory:
    """Gives out leases, and ends the requests that outgrow their own limit or the common one."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._leases: set[Lease] = set()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def lease(self) -> AsyncIterator[Lease]:
        """Hold a lease during the block, in which any wait may raise RequestError or Overloaded."""
        scope = asyncio.timeout(None)
        lease = Lease(self, scope)
        self._leases.add(lease)
        self._schedule_sweep()
        try:
            async with scope:
                yield lease
        except TimeoutError:
            if lease.error is None:
                raise
            raise lease.error from None
        finally:
            lease.measure = None
            self._leases.remove(lease)
            self.num_bytes -= lease.num_bytes
            if lease.generation and lease.num_bytes > _SLOW_TO_FREE_BYTES:
                _free_tokens(lease.generation)

    def reserve(self, lease: Lease, num_bytes: int) -> None:
        """Change a lease's size, if that fits. It always fits alone. Raises Overloaded."""
        others = self.num_bytes - lease.num_bytes
        if num_bytes > lease.num_bytes and others and others + num_bytes > self._max_bytes:
            raise self._overloaded()
        self.set_size(lease, num_bytes)

    def set_size(self, lease: Lease, num_bytes: int) -> None:
        self.num_bytes += num_bytes - lease.num_bytes
        lease.num_bytes = num_bytes

    def _schedule_sweep(self) -> None:
        if self._leases and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._timer = None
        self._schedule_sweep()
        grown = []
        for lease in self._leases:
            if lease.measure is None:
                continue
            size = lease.measure()
            if size > MAX_REQUEST_MEMORY:
                lease.end(_too_large(f"has grown to {size >> 20} MiB"))
            elif size > lease.num_bytes and lease.error is None:
                grown.append(lease)
            self.set_size(lease, size)
        if self.num_bytes > self._max_bytes:
            self._end_largest(grown)

    def _end_largest(self, grown: list[Lease]) -> None:
        """End growing requests, largest first, until the rest fit."""
        kept_bytes = sum(lease.num_bytes for lease in self._leases if lease.error is None)
        for lease in sorted(grown, key=lambda lease: -lease.num_bytes):
            if kept_bytes <= max(self._max_bytes, lease.num_bytes):
                return
            lease.end(self._overloaded())
            kept_bytes -= lease.num_bytes

    def _overloaded(self) -> Overloaded:
        limit = f"{self._max_bytes >> 20} MiB"
        return Overloaded(f"the requests in flight fill router.request_memory, which is {limit}")


def _free_tokens(generation: ActiveGeneration) -> None:
    """Free an ended request's tokens now. They are in cycles, which one collection would free."""
    lists: list[list[Any]] = [delta.tokens for delta in generation.unsent_deltas]
    lists += [choice.prompt_logprobs for choice in generation.choices if choice.prompt_logprobs]
    release_in_thread(lists)


def _request_bytes(request: ProcessedRequest) -> int:
    """Estimate a request's size before its first token, with the prompts' logprobs."""
    size = 2 * request.num_bytes
    for prompt in request.prompts:
        size += _PER_ID * len(prompt.token_ids) + _PER_CHOICE * request.n
        size += len(prompt.sampling.grammar or "")
        size += sum(len(image.pixels) for image in prompt.images)
        if prompt.sampling.prompt_logprobs:
            size += _token_bytes(request) * len(prompt.token_ids) * request.n
    return size


def _token_bytes(request: ProcessedRequest) -> int:
    return _PER_TOKEN + _PER_ALTERNATIVE * (request.prompts[0].sampling.logprobs or 0)


def _least_num_tokens(request: ProcessedRequest) -> int:
    """Return how many tokens the answers are certain to have."""
    num_tokens = 0
    for prompt in request.prompts:
        sampling = prompt.sampling
        can_stop = request.stop or sampling.stop_token_ids
        num_tokens += sampling.min_tokens if can_stop else sampling.max_tokens
    return num_tokens * request.n


def _too_large(how_large: str) -> RequestError:
    limit = f"{MAX_REQUEST_MEMORY >> 20} MiB"
    return RequestError(
        "max_tokens", f"the request {how_large} in the router, of at most {limit}: {_ADVICE}"
    )
