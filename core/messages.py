"""Requests and their results, as they pass between the router and the workers."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from .prompt import Prompt

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]
Tier = Literal["device", "host"]
Key = bytes  # the hash of a prefix: see cache/keys.py

MAX_TOP_LOGPROBS = 20
STORE_MARK_TOKENS = 512
HEARTBEAT_SECONDS = 1.0  # while all its ranks respond, a worker sends an Update at least this often


class SamplingParams(Struct, frozen=True):
    """How one answer is sampled. The router has resolved every default and checked every value."""

    max_tokens: int
    min_tokens: int = 0  # until then, stop_token_ids cannot be sampled
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # any 64-bit integer, signed or not
    choice: int = 0  # which of the request's n answers this is
    presence_penalty: float = 0.0  # counts the answer's tokens
    frequency_penalty: float = 0.0  # counts the answer's tokens
    repetition_penalty: float = 1.0  # counts the prompt's tokens too
    stop_token_ids: tuple[int, ...] = ()  # includes the model's EOS ids, unless `ignore_eos`
    logprobs: int | None = None  # how many alternatives to report beside the chosen token
    min_p: float = 0.0  # after temperature, the least probability to keep, relative to the highest
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token, addend), each token at most once
    grammar: str | None = None  # in llguidance's format; it ends the answer with a stop token
    prompt_logprobs: bool = False  # if set, the whole prompt is computed, cached or not


class Peer(Struct, frozen=True):
    """A worker's role and replica number, and the host:port of its gRPC server."""

    role: Role
    replica: int
    address: str
    is_producer: bool = False  # another engine, which only prefills: see proto/producer.proto
    instance: str = ""  # a producer's random id, which its manifests must repeat

    @property
    def name(self) -> str:
        return f"{self.role}-{self.replica}"


class PrefixSource(Struct, frozen=True):
    """A worker that the router believes has cached a request's first `position` tokens."""

    peer: Peer
    position: int
    moves: bool = False  # whether the conversation leaves that worker, which need not keep it


class RoutingHints(Struct, frozen=True):
    """What the router knows about a prompt from earlier ones. A wrong hint costs only time."""

    source: PrefixSource | None = (
        None  # the worker that computes the prompt pulls this prefix first
    )
    fork: int = 0  # where the prompt diverges from an earlier one: save state there
    retention_priority: float = 0.0  # how long to keep the prompt cached: see cache/eviction.py


class Submit(Struct, frozen=True, tag=True):
    """Generate one answer, or the rest of one that began with `output_tokens`.

    With `prefill`, the part of the prompt that is not cached here is pulled from that worker. If
    that fails, the `fallback_prefills` are tried in turn. If all fail, the prompt is computed here.

    With `at_front`, the request goes to the head of the queue. It replaces one that had already
    been admitted here, and was waiting for another prefill worker.
    """

    id: int
    prompt: Prompt
    sampling: SamplingParams
    prefill: Peer | None = None
    fallback_prefills: tuple[Peer, ...] = ()
    hints: RoutingHints = RoutingHints()
    output_tokens: list[int] = []
    at_front: bool = False


class Abort(Struct, frozen=True, tag=True):
    """Drop a request. Unknown and finished ids are ignored."""

    id: int


class Pause(Struct, frozen=True, tag=True):
    """End a request between two tokens, and keep its cache for another worker to pull.

    Unless the request finishes first, its id is reported in `Update.paused`, after its last token.
    If it was running, this worker is then a PrefixSource for all its tokens but the last.
    """

    id: int


class Resync(Struct, frozen=True, tag=True):
    """Ask for AllBlocksCleared and then the whole cache's events, as when an Exchange begins."""


Command = Submit | Abort | Pause | Resync


class Trace(Struct, frozen=True):
    """Where a prompt's cache came from, and how long it took. The three times are consecutive."""

    queue_seconds: float
    prefill_seconds: float
    transfer_seconds: float  # from the end of prefill until the last chunk is verified
    transport: str | None = None  # None if the answering worker computed the prompt itself
    group_bytes: dict[str, int] = {}
    cached_tokens: int = 0  # prompt tokens that no worker had to compute for this request
    prefill: str | None = None  # the name of the worker whose transfer succeeded


class PromptLogprob(Struct, frozen=True, array_like=True):
    """A prompt token's logprob, and the likeliest (token, logprob) pairs at its position."""

    logprob: float
    top: list[tuple[int, float]]


class Token(Struct, frozen=True, array_like=True, gc=False):
    """One sampled token. A stop token is delivered too, and carries the finish reason."""

    id: int  # the request's id
    token: int
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None  # (token, logprob), likeliest first
    finish: FinishReason | None = None
    trace: Trace | None = None  # on the first token of each Submit
    prompt: list[PromptLogprob] | None = None  # on an answer's first token; omits prompt token 0


class Failure(Struct, frozen=True):
    """A request has ended without an answer, for a reason that is not the client's fault."""

    id: int
    message: str


class BlockStored(Struct, frozen=True, tag=True):
    """Every rank of a worker now has tokens [start, stop) cached, for some groups, in one tier.

    Full groups are stored unit by unit. `keys` then has a key for each unit, and the last unit may
    be short. A model with no full groups reports the same keys, with empty `groups`.

    Window and recurrent groups are stored together as a saved state. `keys` then has one key, that
    of position `stop`.

    Once all of an Update's events are applied, a worker that has a key also has every unit before
    it, in one tier or the other.
    """

    parent: Key  # the key of position `start`, which is a multiple of the unit
    start: int
    stop: int
    keys: list[Key]
    groups: tuple[int, ...]  # indices into `Report.groups`
    tier: Tier
    tokens: list[int] = []  # only with `router.cache_events`, and where the worker knows them


class BlockRemoved(Struct, frozen=True, tag=True):
    """Some groups' cache for these keys has been evicted from one tier."""

    keys: list[Key]
    groups: tuple[int, ...]
    tier: Tier


class AllBlocksCleared(Struct, frozen=True, tag=True):
    """The router must forget every key that this worker has reported."""


CacheEvent = BlockStored | BlockRemoved | AllBlocksCleared


class StoredPrefix(Struct, frozen=True):
    """A prefix that a worker has just written to the store, or found there.

    The times are those of the store's files, in nanoseconds.
    """

    marks: list[Key]  # the keys of position 0 and of each multiple of STORE_MARK_TOKENS
    ends: list[tuple[int, Key]]  # the positions of its saved states, or else of its end
    used_at: int
    evicted_until: int  # the store has evicted whatever was last used up to this time


class WorkerRates(Struct, frozen=True):
    """A worker's recently measured speeds. Each is None until there has been work to measure."""

    prompt_tokens_per_second: float | None = None
    bytes_per_second: float | None = None  # of the transfers that it received
    store_bytes_per_second: float | None = None  # of its reads from the store


class WorkerQueue(Struct, frozen=True):
    """The requests that wait on a worker, and the room that it has for more."""

    waiting: list[int]  # ids from the head of the queue, those of prompts to export included
    free_req_slots: int
    cache_usage: float  # the fraction of the cache that requests hold


class Update(Struct):
    """A worker's message to the router, sent once per step or as a heartbeat."""

    tokens: list[Token] = []
    failures: list[Failure] = []
    paused: list[int] = []
    events: list[CacheEvent] = []
    num_earlier_events: int = 0  # the cache events that this Exchange has carried so far
    stored: list[StoredPrefix] = []
    rates: WorkerRates | None = None
    queue: WorkerQueue | None = None  # sent with each heartbeat


class GroupReport(Struct, frozen=True):
    """One KV cache group in a Report. The field names are public, as keys of `/status`."""

    name: str
    layers: int
    block_size: int
    page_bytes: int
    pages_in_use: int
    reach: str = "full"  # `reach` and `extent` are those of KVCacheSpec, in cache/spec.py
    extent: int = 0
    span_bytes_per_token: int = 0  # over all layers; a window sends at most `extent` tokens
    span_fixed_bytes: int = 0  # recurrent state
    pages_cached: int = 0  # pages that only the prefix cache keeps
    host_pages: int = 0
    stride: int = 1  # the tokens that one row of the cache stands for


class Counters(Struct):
    """Totals since the worker started. The field names are public, in `/status` and in metrics."""

    prefill_tokens: int = 0  # prompt tokens that this worker computed
    transfer_bytes: int = 0  # span payload that this worker received
    transfers: int = 0
    transfer_failures: int = 0
    preemptions: int = 0
    prefix_pulls: int = 0  # transfers of a prefix that a peer had cached
    device_hit_tokens: int = 0  # tokens found in this worker's own cache
    host_hit_tokens: int = 0
    offloaded_bytes: int = 0  # bytes that each rank copied to the host tier
    draft_tokens: int = 0
    accepted_tokens: int = 0
    store_hit_tokens: int = 0
    device_evicted_bytes: int = 0  # over all ranks
    host_evicted_bytes: int = 0
    store_evicted_bytes: int = 0
    store_read_bytes: int = 0
    store_written_bytes: int = 0
    store_skipped: int = 0  # prefixes that were not written whole, for lack of time or room
    store_failures: int = 0  # lookups, reads and writes
    store_damaged_files: int = 0


class TierReport(Struct, frozen=True):
    """One tier of the prefix cache in a Report. The field names are public, as keys of `/status`.

    Bytes count all ranks. The store's size is that of its whole folder, which workers share.
    """

    name: Literal["device", "host", "store"]
    hit_tokens: int
    used_bytes: int
    capacity_bytes: int
    evicted_bytes: int


class WorkerLayout(Struct, frozen=True):
    """How a worker splits the model and its cache. The field names are public, in `/status`."""

    tp: int
    pp: int
    dcp: int
    expert_parallel: bool
    block_size: int
    kv_dtype: str


class LibraryCheck(Struct, frozen=True):
    """What the start-up check found for one library call at one shape: see docs/libraries.md."""

    call: str
    shape: str
    outcome: Literal["used", "passed", "slower", "disagrees", "raises", "unsupported"]
    detail: str = ""
    error: float | None = None  # against our own kernel, if the call agrees with it
    microseconds: float | None = None


class Report(Struct, frozen=True):
    """A worker's current state. The field names are public, as keys of `/status`."""

    pids: list[int]
    device: str
    kernels: str
    transport: str | None
    running: int
    waiting: int
    pages_in_use: int  # pages and staging buffers held by requests
    cache_usage: float  # the fraction of the cache that those pages take
    bytes_per_token: list[int]  # per rank
    groups: list[GroupReport]
    counters: Counters
    identity: str = ""  # the model's identity, which is hashed into every prefix key
    fabric: str | None = None  # what the transport really runs on: "rdma", "tcp", "shared memory"
    cache_tokens: int = 0  # the longest sequence that fits an empty cache, ignoring max_model_len
    cache_bytes: int = 0  # the size of each rank's pool
    host_usage: float = 0.0
    libraries: list[LibraryCheck] = []
    nodes: tuple[str, ...] = ()  # the name of each rank's node, if Ray placed the worker
    layout: WorkerLayout | None = None
    tiers: list[TierReport] = []


class CheckResult(Struct, frozen=True):
    """The result of comparing a producer's span with a worker's own."""

    problem: str | None


class SaveResult(Struct, frozen=True):
    """The result of saving a worker's cache snapshot."""

    files: list[str]
    tokens: int
    bytes: int
    problem: str | None = None  # if set, the save failed and the previous snapshot is untouched
