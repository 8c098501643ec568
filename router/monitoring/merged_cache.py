"""All workers' caches as one cache, for a gateway that knows the deployment as one pod."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from msgspec import structs

from ...cache.keys import UNIT
from ...core.messages import AllBlocksCleared, BlockRemoved, BlockStored, CacheEvent, Key, Tier

_Place = tuple[Tier, int]  # a tier, and the index of a group


class MergedCache:
    """Turns workers' events into those of one cache, which has a block while any worker has it."""

    def __init__(self) -> None:
        self._keys: dict[str, dict[_Place, set[Key]]] = {}  # by worker name

    def apply(self, worker: str, events: Sequence[CacheEvent]) -> list[CacheEvent]:
        merged: list[CacheEvent] = []
        for event in events:
            match event:
                case BlockStored():
                    merged.extend(self._store(worker, event))
                case BlockRemoved():
                    merged.extend(self._remove(worker, event))
                case AllBlocksCleared():
                    merged.extend(self._clear(worker))
        return merged

    def _store(self, worker: str, event: BlockStored) -> Iterator[BlockStored]:
        for group in event.groups:
            place = (event.tier, group)
            new_keys = self._held_by_none(set(event.keys), place)
            self._keys.setdefault(worker, {}).setdefault(place, set()).update(event.keys)
            start = 0
            for is_new, run in itertools.groupby(event.keys, new_keys.__contains__):
                stop = start + len(list(run))
                if is_new:
                    yield _slice_blocks(event, group, start, stop)
                start = stop

    def _remove(self, worker: str, event: BlockRemoved) -> Iterator[BlockRemoved]:
        for group in event.groups:
            place = (event.tier, group)
            own_keys = self._keys.get(worker, {}).get(place, set())
            removed = own_keys.intersection(event.keys)
            own_keys -= removed
            yield from self._report_gone(removed, place)

    def _clear(self, worker: str) -> Iterator[CacheEvent]:
        own_places = self._keys.pop(worker, {})
        if not self._keys:
            yield AllBlocksCleared()
            return
        for place, keys in own_places.items():
            yield from self._report_gone(keys, place)

    def _report_gone(self, keys: set[Key], place: _Place) -> Iterator[BlockRemoved]:
        tier, group = place
        gone = self._held_by_none(keys, place)
        if gone:
            yield BlockRemoved(list(gone), (group,), tier)

    def _held_by_none(self, keys: set[Key], place: _Place) -> set[Key]:
        for places in self._keys.values():
            if place in places:
                keys = keys - places[place]
        return keys


def _slice_blocks(event: BlockStored, group: int, start: int, stop: int) -> BlockStored:
    """Return the event for one group, and only its keys from index `start` to `stop`."""
    stop_position = event.stop if stop == len(event.keys) else event.start + stop * UNIT
    return structs.replace(
        event,
        parent=event.keys[start - 1] if start else event.parent,
        start=event.start + start * UNIT,
        stop=stop_position,
        keys=event.keys[start:stop],
        groups=(group,),
        tokens=event.tokens[start * UNIT : stop_position - event.start],
    )
