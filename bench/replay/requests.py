"""A trace's request in the real scheduler, which knows its prefix keys but not its tokens."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from ...cache.keys import KeyChain
from ...core.messages import Key, RoutingHints, SamplingParams
from ...engine.scheduler.prefix_policy import PrefixCachePolicy
from ...engine.scheduler.request import PrefixState, Request, RolePolicy


def _do_nothing(*arguments: object) -> None:
    pass


@dataclass(eq=False, slots=True, kw_only=True)
class SimulatedRequest(Request):
    """A request whose tokens are all zero. `chain` names its prompt in their place."""

    chain: KeyChain
    # Called after the step that samples its first token, or that ends a prefill-only request.
    on_prefilled: Callable[[], None] = _do_nothing
    on_finish: Callable[[], None] = _do_nothing
    last_token_time: float = 0.0
    last_chunk_start: int = 0  # Where the latest step that computed its prompt began.

    @classmethod
    def create(
        cls,
        request_id: int,
        chain: KeyChain,
        hints: RoutingHints,
        policy: RolePolicy,
        max_tokens: int,
    ) -> SimulatedRequest:
        """Build a request. A prefill-only one holds the prompt without its last token."""
        length = len(chain) if policy.samples else len(chain) - 1
        return cls(
            id=request_id,
            # As a list, the queue of an overloaded deployment would take gigabytes.
            tokens=cast(list[int], bytearray(length)),
            sampling=SamplingParams(max_tokens),
            policy=policy,
            emit=_do_nothing,
            prefix=PrefixState(hints=hints),
            chain=chain,
        )

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class TracePrefixPolicy(PrefixCachePolicy):
    """The real policy, with a trace's keys. A finished answer is not cached.

    A trace does not say which later prompt holds an answer, so no request could find it.
    """

    def add_request(self, request: Request) -> None:
        assert isinstance(request, SimulatedRequest)
        super().add_request(request)
        request.prefix.cache_handle.chain = _AnswerChain(request)

    def on_release(self, request: Request) -> None:
        # The last token of an answer has no cache, so a single token leaves only its prompt.
        if request.finish_reason and request.sampling.max_tokens > 1:
            self._release_handle(request)
        else:
            super().on_release(request)


class _AnswerChain:
    """A KeyChain of a prompt's keys, followed by keys that only this request's answer has."""

    def __init__(self, request: SimulatedRequest) -> None:
        self.unit = request.chain.unit
        self._prompt = request.chain
        self._tokens = request.tokens
        self._name = b"answer %d " % request.id
        self._keys = list(request.chain.keys)

    @property
    def keys(self) -> list[Key]:
        while len(self._keys) * self.unit <= len(self._tokens):
            self._keys.append(self.key(len(self._keys) * self.unit))
        return self._keys

    def __len__(self) -> int:
        return len(self._tokens)

    def key(self, position: int) -> Key:
        if position <= len(self._prompt):
            return self._prompt.key(position)
        return self._name + position.to_bytes(4)
