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
from ...core.names import FileName, cache_owner, parse_file_name
from ...core.parallel import ParallelConfig
from ..span.file_format import SnapshotHeader, SnapshotIndex, blaming, read_index, read_label
from ..span.manifest import SpanError

log = logging.getLogger(__name__)


class WorkerName(NamedTuple):
    """A worker's."""

    role: Role
    replica: int

    @classmethod
    def parse(cls, text: str) -> WorkerName:
        """From `decode-1`, or from an owner such as `cache-decode-dp1-pp0of1-...`."""
        role, replica, *_ = text.removeprefix("cache-").split("-")
        return cls(cast(Role, role), int(replica.removeprefix("dp")))

    def file_names(self, parallel: ParallelConfig, generation: int) -> list[str]:
        """By rank."""
        owners = (cache_owner(self.role, self.replica, place) for place in parallel.rank_infos())
        return [str(FileName(owner, generation)) for owner in owners]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What one worker saved at one time. Each of its files is there, and whole."""

    paths: list[str]  # by rank
    index: SnapshotIndex


def next_generation(folder: Path, name: WorkerName) -> int:
    """Above all of this worker's, whatever their layout and model."""
    own = (file.generation for file in _listing(folder) if WorkerName.parse(file.owner) == name)
    return max(own, default=0) + 1


def find_snapshots(
    folder: Path, model: str, name: WorkerName, workers: Collection[WorkerName]
) -> list[Snapshot]:
    """What one of a deployment's workers is to restore, the most important first."""
    saved: dict[WorkerName, dict[int, dict[str, SnapshotHeader]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for file in _listing(folder):
        path, saver = folder / str(file), WorkerName.parse(file.owner)
        if file.temporary:
            if saver == name:
                log.warning("%s was never finished, and is not restored", path)
            continue
        try:
            if (label := read_label(path)).model == model:
                saved[saver][file.generation][path.name] = label
        except SpanError as error:
            log.warning("A checkpoint file is left alone, and not restored: %s", error)
    found = (_newest(folder, own, saved[own]) for own in assign_snapshots(name, workers, saved))
    return [generation for generation in found if generation]


def assign_snapshots(
    name: WorkerName, workers: Collection[WorkerName], saved: Iterable[WorkerName]
) -> list[WorkerName]:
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
    return (file for file in map(parse_file_name, names) if file and file.kind == "cache")


def _newest(
    folder: Path, name: WorkerName, labels: dict[int, dict[str, SnapshotHeader]]
) -> Snapshot | None:
    for generation in sorted(labels, reverse=True):
        try:
            return _open(folder, name, generation, labels[generation])
        except SpanError as error:
            log.warning("A checkpoint is not restored: %s", error)
    return None


def _open(
    folder: Path, name: WorkerName, generation: int, labels: dict[str, SnapshotHeader]
) -> Snapshot:
    some, label = next(iter(labels.items()))
    try:
        index = msgspec.json.decode(read_index(folder / some, label), type=SnapshotIndex)
    except msgspec.DecodeError as error:
        raise SpanError(f"{folder / some}: its index cannot be read: {error}") from None
    files = name.file_names(ParallelConfig(index.pp, index.tp, index.pp, index.dcp), generation)
    for rank, file in enumerate(files):
        if (own := labels.get(file)) is None:
            raise SpanError(f"{folder / file}: missing or unusable")
        if (own.save, own.rank, own.index_sha256) != (label.save, rank, label.index_sha256):
            raise SpanError(f"{folder / file}: written by another rank, or at another time")
        if file != some:
            read_index(folder / file, own)
    return Snapshot([str(folder / file) for file in files], index)
