"""Requests and their results, as they pass between the router and the workers."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Role = Literal["prefill", "decode"]
Finish = Literal["stop", "length"]

MAX_TOP_LOGPROBS = 20


class Sampling(Struct, frozen=True):
    """How one answer is drawn. Every default is already resolved and every value checked."""

    max_tokens: int
    min_tokens: int = 0  # until then, stop_token_ids cannot be drawn
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # any 64-bit integer, signed or not
    choice: int = 0  # which of the request's n answers this is
    presence_penalty: float = 0.0  # counts the answer's tokens
    frequency_penalty: float = 0.0  # counts the answer's tokens
    repetition_penalty: float = 1.0  # counts the prompt's tokens too
    stop_token_ids: tuple[int, ...] = ()  # the model's EOS ids included, unless ignored
    logprobs: int | None = None  # how many alternatives to report beside the chosen token


class Peer(Struct, frozen=True):
    """A worker, and the host:port of its gRPC server."""

    role: Role
    replica: int
    address: str

    @property
    def name(self) -> str:
        return f"{self.role}-{self.replica}"


class Submit(Struct, frozen=True, tag=True):
    """Generate one answer. With `prefill`, the prompt's cache is pulled from that worker."""

    id: int
    prompt: list[int]
    sampling: Sampling
    prefill: Peer | None = None


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. Unknown and finished ids are ignored."""

    id: int


class Trace(Struct, frozen=True):
    """How a prompt's cache came to be. The three times follow one another."""

    queue_seconds: float
    prefill_seconds: float
    transfer_seconds: float  # from the end of prefill until the last chunk is verified
    transport: str | None = None  # None if the answering worker computed the prompt itself
    group_bytes: dict[str, int] = {}


class Token(Struct, frozen=True, array_like=True):
    """One drawn token. A stop token is delivered too, and carries the finish."""

    id: int  # of the request
    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None  # (token, logprob), likeliest first
    finish: Finish | None = None
    trace: Trace | None = None  # on a request's first token


class Failure(Struct, frozen=True):
    """The request has ended without an answer, through no fault of the client."""

    id: int
    message: str


class Update(Struct, frozen=True):
    """What a worker tells the router, once per step."""

    tokens: list[Token] = []
    failures: list[Failure] = []


class GroupReport(Struct, frozen=True):
    name: str
    layers: int
    block_size: int
    page_bytes: int
    pages_in_use: int


class Counters(Struct):
    """Totals since the worker started."""

    prefill_tokens: int = 0  # prompt tokens that this worker computed
    transfer_bytes: int = 0  # span payload that this worker received
    transfers: int = 0
    transfer_failures: int = 0
    preemptions: int = 0


class Report(Struct, frozen=True):
    """A worker's state at the moment it was asked."""

    pids: list[int]
    device: str
    kernels: str
    transport: str | None
    running: int
    waiting: int
    pages_in_use: int  # pages and staging buffers held by requests
    cache_usage: float  # share of the cache that those pages take
    bytes_per_token: list[int]  # per rank
    groups: list[GroupReport]
    counters: Counters
