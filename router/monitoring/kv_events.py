"""Workers' cache events, published over ZMQ in vLLM's format."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ...cache.keys import UNIT
from ...core.messages import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    CacheEvent,
    GroupReport,
    Key,
    Peer,
)
from ...core.settings import RouterSettings
from .event_sockets import EventSockets
from .merged_cache import MergedCache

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

    def __init__(self, settings: RouterSettings, model: str) -> None:
        self._model = model
        self._pod = settings.cache_events_pod
        self._merged_cache = MergedCache()  # used only if there is a pod
        self._ranks: dict[str, int] = {}  # vLLM's data_parallel_rank, by publisher name
        self._sockets = EventSockets(settings)

    def publish(
        self, peer: Peer, groups: Sequence[GroupReport], events: Sequence[CacheEvent]
    ) -> None:
        if self._pod:
            events = self._merged_cache.apply(peer.name, events)
        batch: list[_Event] = []
        for event in events:
            batch.extend(_to_vllm_events(event, groups))
        if not batch:
            return
        name = self._pod or peer.name
        rank = self._ranks.setdefault(name, len(self._ranks))
        payload = msgspec.msgpack.encode([time.time(), batch, rank])
        self._sockets.send(f"kv@{name}@{self._model}".encode(), payload)

    def close(self) -> None:
        self._sockets.close()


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
