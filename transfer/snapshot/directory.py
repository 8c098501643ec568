"""A folder of checkpoints: which generations are whole, and which worker restores which."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import msgspec

from ...core.messages import Role
from ...core.names import FileName, cache_owner, recognise
from ...core.parallel import Layout
from ..span.file_format import Index, Label, blaming, read_index, read_label
from ..span.manifest import SpanError

log = logging.getLogger(__name__)


class Name(NamedTuple):
    """A worker's."""

    role: Role
    replica: int

    @classmethod
    def parse(cls, text: str) -> Name:
        """From `decode-1`, or from an owner such as `cache-decode-dp1-pp0of1-...`."""
        role, replica, *_ = text.removeprefix("cache-").split("-")
        return cls(cast(Role, role), int(replica.removeprefix("dp")))

    def files(self, layout: Layout, generation: int) -> list[str]:
        """By rank."""
        owners = (cache_owner(self.role, self.replica, place) for place in layout.places())
        return [str(FileName(owner, generation)) for owner in owners]


@dataclass(frozen=True, eq=False)
class Generation:
    """What one worker saved at one time. Each of its files is there, and whole."""

    paths: list[str]  # by rank
    index: Index


def next_generation(folder: Path, name: Name) -> int:
    """Above all of this worker's, whatever their layout and model."""
    own = (file.generation for file in _listing(folder) if Name.parse(file.owner) == name)
    return max(own, default=0) + 1


def find(folder: Path, model: str, name: Name, workers: Collection[Name]) -> list[Generation]:
    """What one of a deployment's workers is to restore, the most important first."""
    saved: dict[Name, dict[int, dict[str, Label]]] = defaultdict(lambda: defaultdict(dict))
    for file in _listing(folder):
        path, saver = folder / str(file), Name.parse(file.owner)
        if file.temporary:
            if saver == name:
                log.warning("%s was never finished, and is not restored", path)
            continue
        try:
            if (label := read_label(path)).model == model:
                saved[saver][file.generation][path.name] = label
        except SpanError as error:
            log.warning("A checkpoint file is left alone, and not restored: %s", error)
    found = (_newest(folder, own, saved[own]) for own in inheritance(name, workers, saved))
    return [generation for generation in found if generation]


def inheritance(name: Name, workers: Collection[Name], saved: Iterable[Name]) -> list[Name]:
    """Whose checkpoints a worker restores. Each that was saved goes to one of the `workers`.

    That is its namesake, or else a worker of the same role, or of the other if that role is gone.
    A role that has saved nothing shares the other's as well.
    """
    saved = sorted(saved)
    taken = [name] if name in saved else []
    if name not in workers:  # added while the deployment ran: the others have the rest
        return taken
    # Those that have nothing of their own are served first.
    peers = sorted((w for w in workers if w.role == name.role), key=lambda w: (w in saved, w))
    roles, new = {w.role for w in workers}, all(own.role != name.role for own in saved)
    spare = [
        own
        for own in saved
        if new or (own not in workers and (own.role == name.role or own.role not in roles))
    ]
    return taken + spare[peers.index(name) :: len(peers)]


def _listing(folder: Path) -> Iterator[FileName]:
    with blaming(folder):
        names = sorted(file.name for file in folder.iterdir()) if folder.exists() else []
    return (file for file in map(recognise, names) if file and file.kind == "cache")


def _newest(folder: Path, name: Name, labels: dict[int, dict[str, Label]]) -> Generation | None:
    for generation in sorted(labels, reverse=True):
        try:
            return _open(folder, name, generation, labels[generation])
        except SpanError as error:
            log.warning("A checkpoint is not restored: %s", error)
    return None


def _open(folder: Path, name: Name, generation: int, labels: dict[str, Label]) -> Generation:
    some, label = next(iter(labels.items()))
    try:
        index = msgspec.json.decode(read_index(folder / some, label), type=Index)
    except msgspec.DecodeError as error:
        raise SpanError(f"{folder / some}: its index cannot be read: {error}") from None
    files = name.files(Layout(index.pp, index.tp, index.pp, index.dcp), generation)
    for rank, file in enumerate(files):
        if (own := labels.get(file)) is None:
            raise SpanError(f"{folder / file}: missing or unusable")
        if (own.save, own.rank, own.index_sha256) != (label.save, rank, label.index_sha256):
            raise SpanError(f"{folder / file}: written by another rank, or at another time")
        if file != some:
            read_index(folder / file, own)
    return Generation([str(folder / file) for file in files], index)
