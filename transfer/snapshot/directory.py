"""The folder of cache snapshots: which generations are complete, and who restores which."""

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
from ..span.file_format import (
    SnapshotHeader,
    SnapshotIndex,
    as_span_error,
    is_of_model,
    prune,
    read_header,
    read_index,
)
from ..span.manifest import SpanError

log = logging.getLogger(__name__)

# The headers of one worker's files, by generation and then by file name.
_Generations = dict[int, dict[str, SnapshotHeader]]


class WorkerName(NamedTuple):
    """A worker's role and replica number, which together own its snapshot files."""

    role: Role
    replica: int

    @classmethod
    def parse(cls, text: str) -> WorkerName:
        """Parse a name such as `decode-1`, or a file's owner such as `cache-decode-dp1-...`."""
        role, replica, *_ = text.removeprefix("cache-").split("-")
        return cls(cast(Role, role), int(replica.removeprefix("dp")))

    def file_names(self, parallel: ParallelConfig, generation: int) -> list[str]:
        """Return the names of this worker's files of one generation, by rank."""
        return [
            str(FileName(cache_owner(self.role, self.replica, rank_info), generation))
            for rank_info in parallel.rank_infos()
        ]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One generation of one worker's files, all of which are present and complete."""

    owner: WorkerName
    paths: list[str]  # by rank
    header: SnapshotHeader  # of any one file
    index: SnapshotIndex


def next_generation(folder: Path, name: WorkerName) -> int:
    """Return a generation above all of this worker's, whatever their layout and model."""
    generations = [
        file.generation for file in _list_files(folder) if WorkerName.parse(file.owner) == name
    ]
    return max(generations, default=0) + 1


def find_snapshots(
    folder: Path, model: str, name: WorkerName, workers: Collection[WorkerName]
) -> list[Snapshot]:
    """Return the snapshots that worker `name` should restore, the most important first.

    `workers` are those with which the deployment started.
    """
    saved: dict[WorkerName, _Generations] = defaultdict(lambda: defaultdict(dict))
    for file in _list_files(folder):
        path = folder / str(file)
        owner = WorkerName.parse(file.owner)
        if file.temporary:
            if owner == name:
                log.warning("%s was never finished, and is not restored", path)
            continue
        try:
            header = read_header(path)
        except SpanError as error:
            log.warning("A snapshot file is left alone, and not restored: %s", error)
            continue
        if is_of_model(header, model):
            saved[owner][file.generation][path.name] = header
    owners = assign_snapshots(name, workers, saved)
    snapshots = [_open_newest(folder, owner, saved[owner]) for owner in owners]
    return [snapshot for snapshot in snapshots if snapshot]


def assign_snapshots(
    name: WorkerName, workers: Collection[WorkerName], saved: Iterable[WorkerName]
) -> list[WorkerName]:
    """Return the `saved` workers whose snapshots worker `name` restores.

    Each snapshot goes to one of the `workers`: the one with the same name, or else one of the same
    role, or one of the other role if its role is gone. In addition, the workers of a role that has
    saved nothing divide all the snapshots among themselves.
    """
    saved = sorted(saved)
    assigned = [name] if name in saved else []
    if name not in workers:  # it was added while the deployment ran, so the others have the rest
        return assigned
    if any(owner.role == name.role for owner in saved):
        other_roles = {worker.role for worker in workers} - {name.role}
        spare = [owner for owner in saved if owner not in workers and owner.role not in other_roles]
    else:
        spare = saved
    # Workers that have no snapshot of their own are served first.
    peers = [worker for worker in workers if worker.role == name.role]
    peers.sort(key=lambda worker: (worker in saved, worker))
    return assigned + spare[peers.index(name) :: len(peers)]


def remove_snapshot(snapshot: Snapshot) -> None:
    """Remove a snapshot and the generations before it, unless its names now hold another save."""
    for path in map(Path, snapshot.paths):
        with as_span_error(path):
            if path.exists() and read_header(path).save == snapshot.header.save:
                prune(path, snapshot.header)
                path.unlink(missing_ok=True)


def _list_files(folder: Path) -> Iterator[FileName]:
    with as_span_error(folder):
        names = sorted(file.name for file in folder.iterdir()) if folder.exists() else []
    return (file for file in map(parse_file_name, names) if file and file.kind == "cache")


def _open_newest(folder: Path, name: WorkerName, generations: _Generations) -> Snapshot | None:
    for generation in sorted(generations, reverse=True):
        try:
            return _open_generation(folder, name, generation, generations[generation])
        except SpanError as error:
            log.warning("A snapshot is not restored: %s", error)
    return None


def _open_generation(
    folder: Path, name: WorkerName, generation: int, headers: dict[str, SnapshotHeader]
) -> Snapshot:
    """Raise SpanError unless every rank's file is complete, and all come from the same save."""
    first_file, first = next(iter(headers.items()))
    try:
        index = msgspec.json.decode(read_index(folder / first_file, first), type=SnapshotIndex)
    except msgspec.DecodeError as error:
        raise SpanError(f"{folder / first_file}: its index cannot be read: {error}") from None
    # File names do not depend on the number of layers, so one layer a stage will do.
    parallel = ParallelConfig(num_layers=index.pp, tp=index.tp, pp=index.pp, dcp=index.dcp)
    files = name.file_names(parallel, generation)
    for rank, file in enumerate(files):
        header = headers.get(file)
        if header is None:
            raise SpanError(f"{folder / file}: missing or unusable")
        same_save = header.save == first.save and header.index_sha256 == first.index_sha256
        if header.rank != rank or not same_save:
            raise SpanError(f"{folder / file}: written by another rank, or at another time")
        if file != first_file:
            read_index(folder / file, header)
    return Snapshot(name, [str(folder / file) for file in files], first, index)
