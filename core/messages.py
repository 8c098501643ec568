"""Requests and their results, as they pass between the router and the workers."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]
Tier = Literal["device", "host"]
Key = bytes  # names a prefix: see cache/keys.py

MAX_TOP_LOGPROBS = 20
HEARTBEAT_SECONDS = 1.0  # the longest that a worker whose ranks all answer sends no Update


class SamplingParams(Struct, frozen=True):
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
    min_p: float = 0.0  # after temperature, keep tokens at least this share as likely as the best
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, addend), each token at most once
    grammar: str | None = None  # in llguidance's form; it ends the answer with a stop token
    prompt_logprobs: bool = False  # score the prompt too, which no cache can then stand in for


class Peer(Struct, frozen=True):
    """A worker, and the host:port of its gRPC server."""

    role: Role
    replica: int
    address: str

    @property
    def name(self) -> str:
        return f"{self.role}-{self.replica}"


class PrefixSource(Struct, frozen=True):
    """A worker that is believed to be able to resume a request's tokens at `position`."""

    peer: Peer
    position: int


class RoutingHints(Struct, frozen=True):
    """What the router knows of a prompt from other prompts. A wrong hint costs only time."""

    source: PrefixSource | None = None  # whoever computes the prompt pulls this much first
    fork: int = 0  # where it parts from an earlier prompt: worth a checkpoint
    retention_priority: float = 0.0  # of keeping it: see cache/eviction.py


class Submit(Struct, frozen=True, tag=True):
    """Generate one answer, or the rest of one that has begun with `answered`.

    With `prefill`, what is not cached here of the prompt is pulled from that worker. If that
    fails, the `spares` are tried in turn, and at last the prompt is computed here.
    """

    id: int
    prompt: list[int]
    sampling: SamplingParams
    prefill: Peer | None = None
    fallback_prefills: tuple[Peer, ...] = ()
    salt: str = ""
    hints: RoutingHints = RoutingHints()
    output_tokens: list[int] = []


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. Unknown and finished ids are ignored."""

    id: int


class Pause(Struct, frozen=True, tag=True):
    """End a request between two tokens, and keep its cache for another worker to pull.

    Unless it finishes first, its id comes back in `Update.paused`, after its last token. If it was
    running, this worker is then a Source of all but the last of its tokens.
    """

    id: int


class Resync(Struct, frozen=True, tag=True):
    """Send Cleared, and then all that is cached. Every Exchange begins so without being asked."""


Command = Submit | Abort | Pause | Resync


class Trace(Struct, frozen=True):
    """How a prompt's cache came to be. The three times follow one another."""

    queue_seconds: float
    prefill_seconds: float
    transfer_seconds: float  # from the end of prefill until the last chunk is verified
    transport: str | None = None  # None if the answering worker computed the prompt itself
    group_bytes: dict[str, int] = {}
    cached_tokens: int = 0  # of the prompt, that no worker computed for this request
    prefill: str | None = None  # the name of the worker that in the end handed it over


class PromptLogprob(Struct, frozen=True, array_like=True):
    """A prompt token, as the model saw it coming."""

    logprob: float
    top: list[tuple[int, float]]


class Token(Struct, frozen=True, array_like=True, gc=False):
    """One drawn token. A stop token is delivered too, and carries the finish."""

    id: int  # of the request
    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None  # (token, logprob), likeliest first
    finish: FinishReason | None = None
    trace: Trace | None = None  # on the first token of each Submit
    prompt: list[PromptLogprob] | None = (
        None  # on an answer's first: for all its prompt but token 0
    )


class Failure(Struct, frozen=True):
    """The request has ended without an answer, through no fault of the client."""

    id: int
    message: str


class BlockStored(Struct, frozen=True, tag=True):
    """Every rank now has some groups' cache of a run of tokens, in one tier.

    Groups that grow are stored unit by unit: `keys` names each unit of [start, stop), of which the
    last may be short. A model with no such groups reports the same keys, for no groups. The other
    groups are stored together as a checkpoint: one key, which names `stop`. Once an Update's events
    are all applied, whoever has a key has every unit before it, in one tier or the other.
    """

    parent: Key  # names `start`, a multiple of the unit
    start: int
    stop: int
    keys: list[Key]
    groups: tuple[int, ...]  # places in `Report.groups`
    tier: Tier
    tokens: list[int] = []  # only with `router.cache_events`, and where the worker knows them


class BlockRemoved(Struct, frozen=True, tag=True):
    keys: list[Key]
    groups: tuple[int, ...]
    tier: Tier


class AllBlocksCleared(Struct, frozen=True, tag=True):
    """Forget all that this worker has stored."""


CacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


class WorkerRates(Struct, frozen=True):
    """What a worker has measured of itself lately. None until it has had the occasion."""

    prompt_tokens_per_second: float | None = None
    bytes_per_second: float | None = None  # of spans that it received


class Update(Struct):
    """What a worker tells the router, once per step, or as a heartbeat."""

    tokens: list[Token] = []
    failures: list[Failure] = []
    paused: list[int] = []
    events: list[CacheEvent] = []
    num_earlier_events: int = 0  # how many this Exchange has carried so far
    rates: WorkerRates | None = None


class GroupReport(Struct, frozen=True):
    name: str
    layers: int
    block_size: int
    page_bytes: int
    pages_in_use: int
    reach: str = "full"  # see cache/spec.py. Only full ones grow
    extent: int = 0
    span_bytes_per_token: int = 0  # over all layers; up to `extent` tokens unless it grows
    span_fixed_bytes: int = 0  # recurrent state
    pages_cached: int = 0  # that only the prefix cache keeps
    host_pages: int = 0


class Counters(Struct):
    """Totals since the worker started."""

    prefill_tokens: int = 0  # prompt tokens that this worker computed
    transfer_bytes: int = 0  # span payload that this worker received
    transfers: int = 0
    transfer_failures: int = 0
    preemptions: int = 0
    prefix_pulls: int = 0  # transfers of a prefix that a peer had cached
    device_hit_tokens: int = 0  # found in this worker's own cache
    host_hit_tokens: int = 0
    offloaded_bytes: int = 0  # of each rank, copied to the host tier
    draft_tokens: int = 0
    accepted_tokens: int = 0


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
    identity: str = ""  # of the model, as it enters every key
    fabric: str | None = None  # what the transport really runs on: "rdma", "tcp", "shared memory"
    cache_tokens: int = (
        0  # the longest sequence that an empty cache would hold, were there no limit
    )
    cache_bytes: int = 0  # of each rank's pool
    host_usage: float = 0.0


class SaveResult(Struct, frozen=True):
    """How a worker's cache checkpoint went."""

    files: list[str]
    tokens: int
    bytes: int
    problem: str | None = None  # if set, nothing was replaced
