"""The files of a store, as docs/internals/store.md specifies them. Every call here blocks.

There is no index. A run of full-attention rows is named after the key of its first unit, so a
prompt's own keys lead from one run to the next. A saved state is named after the run that it
follows. Each file is a snapshot file with one record, which holds the parts of all ranks.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import hashlib
import logging
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ...cache.keys import UNIT, KeyChain
from ...core.messages import Key
from ...core.names import TEMPORARY
from ..span.file_format import (
    HEADER_BYTES,
    KEY_BYTES,
    SnapshotHeader,
    SnapshotIndex,
    SnapshotRecord,
    read_header,
    read_index,
    temporary_path,
)
from ..span.manifest import SpanError
from .budget import SHARD_DIGITS, Budget

log = logging.getLogger(__name__)

VERSION = "v1"  # The name of the sub-folder that has this format's files.
# No run crosses a multiple of this, so a walk can begin at any of them.
MAX_RUN_TOKENS = 2048
_ABANDONED_SECONDS = 10  # An unfinished file that is unchanged for this long has lost its writer.
_MAX_CACHED_INDEXES = 4096
# What follows the final name in the name of an unfinished file.
_UNFINISHED_SUFFIX = re.compile(rf"\.w[0-9a-f]+{re.escape(TEMPORARY)}$")


class BeingWritten(Exception):
    """Another worker is writing the same file."""


@dataclass(frozen=True)
class StoreFile:
    """A finished file, whose header and index are intact."""

    path: Path
    layout: SnapshotIndex  # Without its records.
    record: SnapshotRecord


class Run(NamedTuple):
    """A file of rows, and the position up to which they are those of a given prompt."""

    file: StoreFile
    stop: int


@dataclass(frozen=True)
class StoreMatch:
    """What a store has of one prompt, from position `start` on."""

    start: int
    runs: list[Run]
    state: StoreFile | None
    position: int  # Where a request can resume, or 0.

    @property
    def full_length(self) -> int:
        """The end of the full groups' rows, which may lie beyond `position`."""
        return self.runs[-1].stop if self.runs else 0


def name_namespace(conditions: Sequence[object]) -> str:
    """Name all that decides the rows of a prefix. Files of other namespaces are never read."""
    return "store/" + hashlib.sha256(msgspec.json.encode(conditions)).hexdigest()


class StoreFolder:
    """One namespace of a store. Its methods may raise OSError."""

    def __init__(self, folder: Path, size: int, namespace: str) -> None:
        self.path = folder / VERSION
        self.namespace = namespace
        self.budget = Budget(self.path, size)
        self.num_damaged = 0

    def match(self, chain: KeyChain, after: int, needs_state: bool) -> StoreMatch:
        """Find the longest stored prefix of a chain, for a worker that can resume at `after`."""
        start = max(0, after - UNIT) // MAX_RUN_TOKENS * MAX_RUN_TOKENS
        runs = list(self.walk(chain, start))
        if not needs_state:
            return StoreMatch(start, runs, None, position=runs[-1].stop if runs else 0)
        for run in reversed(runs):
            for stop, path in self.list_states(run, chain):
                is_finished = not path.name.endswith(TEMPORARY)
                state = self._open(path) if is_finished and stop > after else None
                if state is None:
                    continue
                if (state.record.stop, state.record.key) == (stop, chain.key(stop)):
                    return StoreMatch(start, runs, state, position=stop)
                self.remove_damaged(path, f"{path}: holds another prefix")
        return StoreMatch(start, runs, None, position=0)

    def walk(self, chain: KeyChain, start: int) -> Iterator[Run]:
        """Yield the consecutive runs of a chain, of which the first begins at `start`."""
        keys = chain.keys
        while start + UNIT <= len(chain):
            file = self._open(self.run_path(keys[start // UNIT + 1]))
            if file is None:
                return
            stop = _common_stop(file.record, keys)
            if file.record.start != start or stop <= start:
                self.remove_damaged(file.path, f"{file.path}: holds another prefix")
                return
            yield Run(file, stop)
            start = stop

    def list_states(self, run: Run, chain: KeyChain) -> list[tuple[int, Path]]:
        """List a chain's states whose last whole unit is in a run, the deepest first.

        This goes by names alone, and includes the states that are being written.
        """
        shard = run.file.path.parent
        prefix = f"{run.file.path.name}."
        states = []
        for name in os.listdir(shard):
            digits = name.removeprefix(prefix).partition(".")[0]
            if not (name.startswith(prefix) and digits.isdecimal()):
                continue
            stop = int(digits)
            if stop > len(chain) or not run.file.record.start < stop // UNIT * UNIT <= run.stop:
                continue
            if _final_name(name) == self.state_path(run, stop, chain.key(stop)).name:
                states.append((stop, shard / name))
        return sorted(states, reverse=True)

    def run_path(self, first_key: Key) -> Path:
        name = self._digest(first_key)
        return self.path / name[:SHARD_DIGITS] / name

    def state_path(self, run: Run, stop: int, key: Key) -> Path:
        path = run.file.path
        return path.with_name(f"{path.name}.{stop}.{self._digest(key)}")

    def begin(self, path: Path, size: int, keep_from: int) -> Path | None:
        """Create an unfinished file for `path`, or return None if the budget has no room for it.

        The result is its path without the temporary suffix. No other writer has that path, so one
        that stalls and is taken for dead cannot write into its successor's file.
        """
        for unfinished in _list_unfinished(path):
            if is_abandoned(unfinished):
                log.warning("A writer has died or stalled, so its file is removed: %s", unfinished)
                self.budget.remove(unfinished)

        def check_is_unclaimed() -> None:
            if path.exists() or _list_unfinished(path):
                raise BeingWritten

        own_path = path.with_name(f"{path.name}.w{secrets.token_hex(8)}")
        created = self.budget.create(temporary_path(own_path), size, keep_from, check_is_unclaimed)
        return own_path if created else None

    def finish(self, own_path: Path, header: SnapshotHeader, index: bytes, used_at: int) -> None:
        """Complete a file from `begin` whose rows are written, and give it its final name.

        Nothing is synced. What a power cut tears fails its checksums like any other damage.
        """
        temporary = temporary_path(own_path)
        with temporary.open("r+b") as stream:
            stream.write(header.encode())
            stream.seek(HEADER_BYTES + header.rows_bytes)
            stream.write(index)
        path = temporary.with_name(_final_name(temporary.name))
        self.budget.rename(temporary, path)
        touch(path, used_at)  # Any sooner, this would make the file look abandoned.

    def discard(self, own_path: Path) -> None:
        """Remove a file from `begin`."""
        self.budget.remove(temporary_path(own_path))

    def remove_unreadable(self, file: StoreFile, problem: str) -> None:
        """Remove a file whose rows could not be read, unless another has taken its place."""
        if self._open(file.path) == file:
            self.remove_damaged(file.path, problem)

    def remove_damaged(self, path: Path, problem: str) -> None:
        """Remove a file, so that its prefix is written again. Readers never wait for the lock."""
        with contextlib.suppress(FileNotFoundError):  # It was not damaged, but evicted.
            path.unlink()
            self.num_damaged += 1
            log.warning("A file is dropped from the store: %s", problem)

    def _digest(self, key: Key) -> str:
        return hashlib.sha256(self.namespace.encode() + key).hexdigest()[:32]

    def _open(self, path: Path) -> StoreFile | None:
        try:
            with path.open("rb", buffering=0) as stream:
                header_bytes = stream.read(HEADER_BYTES)
            return _read_file(path, header_bytes, self.namespace)
        except FileNotFoundError:
            return None
        except SpanError as error:
            self.remove_damaged(path, str(error))
            return None


def touch(path: Path, used_at: int) -> None:
    """Record a file's time of use, in nanoseconds, unless it has been evicted."""
    with contextlib.suppress(FileNotFoundError):
        os.utime(path, ns=(used_at, used_at))


def is_abandoned(temporary: Path) -> bool:
    try:
        return abs(time.time() - temporary.stat().st_mtime) > _ABANDONED_SECONDS
    except FileNotFoundError:
        return False


def _final_name(name: str) -> str:
    return _UNFINISHED_SUFFIX.sub("", name)


def _list_unfinished(path: Path) -> list[Path]:
    """List the unfinished files that are to be named `path`."""
    try:
        names = os.listdir(path.parent)
    except FileNotFoundError:
        return []
    unfinished = (name for name in names if name.endswith(TEMPORARY))
    return [path.with_name(name) for name in unfinished if _final_name(name) == path.name]


@functools.lru_cache(maxsize=_MAX_CACHED_INDEXES)
def _read_file(path: Path, header_bytes: bytes, namespace: str) -> StoreFile:
    """Read a file's index. `header_bytes` has its digest, and so tells when to read it again."""
    header = read_header(path)
    if header.model != namespace or header.encode() != header_bytes:
        raise SpanError(f"{path}: is of another model, or has just been replaced")
    try:
        index = msgspec.json.decode(read_index(path, header), type=SnapshotIndex)
        (record,) = index.records
    except (msgspec.DecodeError, ValueError) as error:
        raise SpanError(f"{path}: its index cannot be read: {error}") from None
    return StoreFile(path, _share(replace(index, records=())), record)


@functools.lru_cache(maxsize=64)
def _share(layout: SnapshotIndex) -> SnapshotIndex:
    """Return one object for equal layouts, which are most of an index's memory."""
    return layout


def _common_stop(record: SnapshotRecord, keys: Sequence[Key]) -> int:
    """Return the position up to which a run has the prefix that `keys` name."""
    first = record.start // UNIT

    def differs(depth: int) -> bool:
        offset = (depth - first) * KEY_BYTES
        return record.keys[offset : offset + KEY_BYTES] != keys[depth]

    depths = range(first + 1, min(record.stop // UNIT + 1, len(keys)))
    return record.start + UNIT * bisect.bisect(depths, False, key=differs)
