"""Workers' cache events, published over ZMQ in vLLM's format."""

from __future__ import annotations

import ipaddress
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import zmq

from ...cache.keys import UNIT
from ...core.errors import ConfigError
from ...core.messages import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    CacheEvent,
    GroupReport,
    Key,
    Peer,
)

_BACKLOG = 10_000  # batches for each subscriber; one that falls further behind loses some
_MEDIA = {"device": "GPU", "host": "CPU"}
_KINDS = {
    "full": "full_attention",
    "sliding": "sliding_window",
    "chunked": "chunked_local_attention",
    "recurrent": "mamba",
}
_Event = dict[str, Any]


class KVEventPublisher:
    """One socket and one sequence of numbers for all workers. Publishing never waits."""

    def __init__(self, endpoint: str, model: str, allow_no_key: bool) -> None:
        self._model = model
        self._numbers = itertools.count()
        self._ranks: dict[str, int] = {}
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise ConfigError("router.cache_events: expected tcp://HOST:PORT or ipc://PATH")
        if not (allow_no_key or _is_local(endpoint)):
            raise ConfigError(
                f"router.cache_events: the events hold prompts' tokens, and {endpoint} would give "
                "them to anyone who connects. Use tcp://127.0.0.1:PORT or ipc://PATH, "
                "or set router.allow_no_key"
            )
        self._socket = zmq.Context.instance().socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, _BACKLOG)
        self._socket.setsockopt(zmq.IPV6, "[" in endpoint)
        try:
            self._socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            self.close()
            problem = f"cannot listen on {endpoint}: {zmq.strerror(error.errno or 0)}"
            raise ConfigError(f"router.cache_events: {problem}") from None

    def publish(
        self, peer: Peer, groups: Sequence[GroupReport], events: Sequence[CacheEvent]
    ) -> None:
        batch = [translated for event in events for translated in _translate(event, groups)]
        if batch:
            rank = self._ranks.setdefault(peer.name, len(self._ranks))
            topic = f"kv@{peer.name}@{self._model}".encode()
            payload = msgspec.msgpack.encode([time.time(), batch, rank])
            self._socket.send_multipart([topic, next(self._numbers).to_bytes(8, "big"), payload])

    def close(self) -> None:
        self._socket.close(linger=0)


def _is_local(endpoint: str) -> bool:
    scheme, _, address = endpoint.partition("://")
    host = address.rpartition(":")[0].strip("[]")
    try:
        return scheme == "ipc" or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _translate(event: CacheEvent, groups: Sequence[GroupReport]) -> Iterator[_Event]:
    match event:
        case AllBlocksCleared():
            yield {"type": "AllBlocksCleared"}
        case BlockRemoved():
            blocks = {"block_hashes": [_hash(key) for key in event.keys]}
            for index in event.groups:
                yield {"type": "BlockRemoved", **blocks, **_place(event, index)}
        case BlockStored():
            for blocks, index in itertools.product(_runs(event), event.groups):
                yield (
                    {"type": "BlockStored", **blocks, "lora_id": None, "lora_name": None}
                    | _place(event, index)
                    | _kind(groups[index])
                )


def _runs(event: BlockStored) -> Iterator[_Event]:
    """vLLM's events have one block size each, so a short last unit goes by itself."""
    length, count = event.stop - event.start, len(event.keys)
    regular = count if length == count * UNIT else count - 1
    chain = [_hash(event.parent) if event.start else None, *map(_hash, event.keys)]
    for first, last, size in ((0, regular, UNIT), (regular, count, length - regular * UNIT)):
        if first < last:
            yield {
                "block_hashes": chain[first + 1 : last + 1],
                "parent_block_hash": chain[first],
                "token_ids": event.tokens[first * UNIT : first * UNIT + (last - first) * size],
                "block_size": size,
            }


def _place(event: BlockStored | BlockRemoved, index: int) -> _Event:
    return {"medium": _MEDIA[event.tier], "group_idx": index}


def _kind(group: GroupReport) -> _Event:
    kind = "mla_attention" if group.name.startswith("latent") else _KINDS[group.reach]
    window = group.extent if group.reach == "sliding" else None
    return {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window}


def _hash(key: Key) -> int:
    return int.from_bytes(key[-8:], "big")
