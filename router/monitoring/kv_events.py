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

_MAX_BACKLOG = 10_000  # in batches. A subscriber that falls further behind loses some
_MEDIA = {"device": "GPU", "host": "CPU"}
_SPEC_KINDS = {
    "full": "full_attention",
    "sliding": "sliding_window",
    "chunked": "chunked_local_attention",
    "recurrent": "mamba",
}
_Event = dict[str, Any]


class KVEventPublisher:
    """Publishes all workers' events on one socket, in one numbered sequence. It never blocks."""

    def __init__(self, endpoint: str, model: str, allow_no_key: bool) -> None:
        self._model = model
        self._sequence_numbers = itertools.count()
        self._ranks: dict[str, int] = {}  # vLLM's data_parallel_rank, by worker name
        if not endpoint.startswith(("tcp://", "ipc://")):
            raise ConfigError("router.cache_events: expected tcp://HOST:PORT or ipc://PATH")
        if not (allow_no_key or _is_local(endpoint)):
            raise ConfigError(
                f"router.cache_events: the events hold prompts' tokens, and {endpoint} would give "
                "them to anyone who connects. Use tcp://127.0.0.1:PORT or ipc://PATH, "
                "or set router.allow_no_key"
            )
        self._socket = zmq.Context.instance().socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, _MAX_BACKLOG)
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
        batch: list[_Event] = []
        for event in events:
            batch.extend(_to_vllm_events(event, groups))
        if not batch:
            return
        rank = self._ranks.setdefault(peer.name, len(self._ranks))
        topic = f"kv@{peer.name}@{self._model}".encode()
        payload = msgspec.msgpack.encode([time.time(), batch, rank])
        sequence_number = next(self._sequence_numbers).to_bytes(8, "big")
        self._socket.send_multipart([topic, sequence_number, payload])

    def close(self) -> None:
        self._socket.close(linger=0)


def _is_local(endpoint: str) -> bool:
    scheme, _, address = endpoint.partition("://")
    host = address.rpartition(":")[0].strip("[]")
    try:
        return scheme == "ipc" or host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _to_vllm_events(event: CacheEvent, groups: Sequence[GroupReport]) -> Iterator[_Event]:
    """Translate an event. In vLLM's format each group has events of its own."""
    match event:
        case AllBlocksCleared():
            yield {"type": "AllBlocksCleared"}
        case BlockRemoved():
            hashes = [_block_hash(key) for key in event.keys]
            for index in event.groups:
                yield {"type": "BlockRemoved", "block_hashes": hashes, **_location(event, index)}
        case BlockStored():
            for blocks in _split_by_block_size(event):
                for index in event.groups:
                    yield {
                        "type": "BlockStored",
                        **blocks,
                        "lora_id": None,
                        "lora_name": None,
                        **_location(event, index),
                        **_spec_fields(groups[index]),
                    }


def _split_by_block_size(event: BlockStored) -> Iterator[_Event]:
    """Yield the whole units, and then any short last unit. A vLLM event has one block size."""
    num_tokens = event.stop - event.start
    num_blocks = len(event.keys)
    num_whole = num_blocks if num_tokens == num_blocks * UNIT else num_blocks - 1
    hashes = [_block_hash(key) for key in event.keys]
    parent_hashes = [_block_hash(event.parent) if event.start else None, *hashes]
    runs = [(0, num_whole, UNIT), (num_whole, num_blocks, num_tokens - num_whole * UNIT)]
    for start, stop, block_size in runs:
        if start < stop:
            first_token = start * UNIT
            yield {
                "block_hashes": hashes[start:stop],
                "parent_block_hash": parent_hashes[start],
                "token_ids": event.tokens[first_token : first_token + (stop - start) * block_size],
                "block_size": block_size,
            }


def _location(event: BlockStored | BlockRemoved, group_index: int) -> _Event:
    return {"medium": _MEDIA[event.tier], "group_idx": group_index}


def _spec_fields(group: GroupReport) -> _Event:
    kind = "mla_attention" if group.name.startswith("latent") else _SPEC_KINDS[group.reach]
    window = group.extent if group.reach == "sliding" else None
    return {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window}


def _block_hash(key: Key) -> int:
    return int.from_bytes(key[-8:], "big")
