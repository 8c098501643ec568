"""Reads request traces: Mooncake's JSON lines, and Azure's CSV, which has lengths alone."""

from __future__ import annotations

import codecs
import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dateutil import parser as dates

from ...core.errors import ConfigError
from ...core.messages import Key

USUAL_BLOCK = 512
_LONGEST = 1 << 24  # tokens

# A field's names, without case, spaces or punctuation.
_FIELDS = {
    "timestamp": "timestamp",
    "inputlength": "input_length",
    "contexttokens": "input_length",
    "outputlength": "output_length",
    "generatedtokens": "output_length",
    "hashids": "hash_ids",
}
_NEEDED = ("timestamp", "input_length", "output_length")
_EXPECTED = (
    "JSON lines with timestamp, input_length, output_length and hash_ids, "
    "or a CSV with TIMESTAMP, ContextTokens and GeneratedTokens"
)

RawRecord = tuple[str, list[tuple[str, Any]]]  # where it is, and its names and values


class BlockChain:
    """A prompt that is known only by its blocks, of which the last may be short."""

    def __init__(self, blocks: list[Key], length: int, unit: int) -> None:
        self.unit, self._blocks, self._length = unit, blocks, length
        self.keys = [b"", *blocks[: length // unit]]

    def __len__(self) -> int:
        return self._length

    def key(self, position: int) -> Key:
        units, rest = divmod(position, self.unit)
        return self._blocks[units] + rest.to_bytes(4) if rest else self.keys[units]


class TraceRequest(NamedTuple):
    arrival: float  # in seconds from the first
    chain: BlockChain
    output_tokens: int


@dataclass(frozen=True)
class WorkloadTrace:
    requests: list[TraceRequest]  # by arrival
    unit: int
    has_prefixes: bool


class _Row(NamedTuple):
    where: str
    time: float | str  # seconds, or a date that is yet to be read
    length: int
    output: int
    ids: list[str] | None


def read_trace(file: Path, block_tokens: int | None = None) -> WorkloadTrace:
    """Raises a ConfigError that names the file, the line and the cause."""
    try:
        text = _text(file.expanduser().read_bytes())
        records = _json_records if text.lstrip()[:1] in ("{", "[") else _csv_records
        return make_trace(list(records(text)), block_tokens)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror or error}") from None
    except (ConfigError, csv.Error, EOFError, zlib.error) as error:
        raise ConfigError(f"{file}: {error}") from None


def make_trace(records: Sequence[RawRecord], block_tokens: int | None = None) -> WorkloadTrace:
    if not (rows := [_row(*record) for record in records]):
        raise ConfigError(f"it has no requests; expected {_EXPECTED}")
    has_prefixes = rows[0].ids is not None
    if odd := next((row for row in rows if (row.ids is not None) != has_prefixes), None):
        raise ConfigError(f"{odd.where}: hash_ids: give them for every request, or for none")
    unit = _block_size(rows, block_tokens) if has_prefixes else block_tokens or USUAL_BLOCK
    times, requests = _seconds(rows), []
    # An id counts only after the same ids, whether or not the trace's maker chained them.
    keys: dict[tuple[Key, object], Key] = {}
    for number, (row, time) in enumerate(zip(rows, times, strict=True)):
        ids: list[object] = list(row.ids or [])
        blocks, key = [], b""
        for block in ids + [number] * (-(-row.length // unit) - len(ids)):
            blocks.append(key := keys.setdefault((key, block), len(keys).to_bytes(8)))
        requests.append(TraceRequest(time, BlockChain(blocks, row.length, unit), row.output))
    return WorkloadTrace(sorted(requests, key=lambda request: request.arrival), unit, has_prefixes)


def _text(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:  # in any other encoding, only titles and notes are likely to be other than ASCII
        text = data.decode("utf-8-sig", "surrogateescape").replace("\udca0", " ")
    if "\0" in text:
        raise ConfigError(f"it is not text; expected {_EXPECTED}")
    text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    return re.sub(r"(?m)^[ \t]*(#|//|```).*", "", text)  # comments, and a pasted block's fences


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any key that it repeats."""


def _json_records(text: str) -> Iterator[RawRecord]:
    """Objects one after another, or in an array, however they are spread over lines."""
    decoder, gap = json.JSONDecoder(object_pairs_hook=_Pairs), re.compile(r"[\s,\[\]]*")
    end, line, counted = 0, 1, 0
    while (found := gap.match(text, end)) and (start := found.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "too large a value"
            raise ConfigError(f"line {line}: it is not valid JSON ({cause})") from None
        if not isinstance(value, _Pairs):
            raise ConfigError(f"line {line}: expected an object, got {text[start:end][:40]}")
        yield f"line {line}", value


def _csv_records(text: str) -> Iterator[RawRecord]:
    """The header is the first line that names a timestamp, and it shows the separator."""
    lines = text.split("\n")
    for first, line in enumerate(lines):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            fields = {_field(name) for name in header}
            if "timestamp" in fields and len(fields - {None}) > 1:
                yield from _table(lines[first + 1 :], first + 1, header, separator)
                return
    raise ConfigError(f"no header was found; expected {_EXPECTED}")


def _table(lines: list[str], above: int, header: list[str], separator: str) -> Iterator[RawRecord]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in rows:
        where = f"line {above + rows.line_num}"
        if "".join(row[len(header) :]).strip():
            raise ConfigError(f"{where}: it has {len(row)} values for {len(header)} columns")
        if "".join(row).strip() and row != header:
            yield where, list(zip(header, row, strict=False))


def _field(name: str) -> str | None:
    return _FIELDS.get(re.sub("[^a-z]", "", name.lower()))


def _row(where: str, pairs: list[tuple[str, Any]]) -> _Row:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if (field := _field(name)) in values:
            raise ConfigError(f"{where}: {name.strip()} is given twice")
        if field:
            try:
                values[field] = _READERS[field](value.strip() if isinstance(value, str) else value)
            except ValueError as error:
                raise ConfigError(f"{where}: {name.strip()}: {error}, got {value!r:.40}") from None
    if missing := [field for field in _NEEDED if field not in values]:
        raise ConfigError(f"{where}: {missing[0]} is missing; expected {_EXPECTED}")
    if not values["input_length"]:
        raise ConfigError(f"{where}: a prompt needs at least one token")
    time, length, output = (values[field] for field in _NEEDED)
    return _Row(where, time, length, output, values.get("hash_ids"))


def _count(value: Any) -> int:
    if isinstance(value, str):
        if re.fullmatch(r"[1-9]\d{0,2}\.000", value):
            raise ValueError("it is not clear whether the dot marks thousands: leave it out")
        if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+(\.0+)?", value):
            value = re.sub(r"\.0{1,2}$|\D", "", value)
        value = _number(value)
    if type(value) not in (int, float) or not 0 <= value <= _LONGEST or value % 1:
        raise ValueError(f"expected a whole number of tokens, up to {_LONGEST:,}")
    return int(value)


def _time(value: Any) -> float | str:
    if isinstance(value, str):
        if re.search(r"\d:\d", value):
            return value
        if re.fullmatch(r"\d{1,3},\d{3}", value):
            raise ValueError("it is not clear whether the comma marks thousands: leave it out")
        value = _number(value)
    if type(value) not in (int, float) or not abs(value) < 1e18:
        raise ValueError("expected milliseconds, or a date with the time of day")
    return value / 1000


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _ids(value: Any) -> list[str]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]\"']+", value)
    if type(value) is not list or any(type(item) not in (int, float, str) for item in value):
        raise ValueError("expected a list of numbers or strings")
    return [str(item).strip().removesuffix(".0") for item in value]


_READERS = {"timestamp": _time, "input_length": _count, "output_length": _count, "hash_ids": _ids}


def _block_size(rows: list[_Row], given: int | None) -> int:
    """A short last block may have an id or not."""

    def misfit(unit: int) -> _Row | None:
        for row in rows:
            if len(row.ids or ()) not in (row.length // unit, -(-row.length // unit)):
                return row
        return None

    candidates = [given] if given else [USUAL_BLOCK, *(1 << power for power in range(15))]
    for unit in candidates:
        if not misfit(unit):
            return unit
    row = misfit(candidates[0])
    assert row
    raise ConfigError(
        f"{row.where}: {len(row.ids or ())} hash_ids do not make {row.length} tokens in blocks of "
        f"{candidates[0]}; --block-tokens gives another size"
    )


def _seconds(rows: list[_Row]) -> list[float]:
    """From the earliest. Dates such as 01/02 are read both ways, and must agree or fail in one."""
    if odd := next((row for row in rows if type(row.time) is not type(rows[0].time)), None):
        raise ConfigError(f"{odd.where}: timestamp: dates and milliseconds are mixed")
    readings = []
    for day_first in (False, True):
        times = [_moment(row, day_first) for row in rows]
        if None not in times:
            earliest = min(time for time in times if time is not None)
            readings.append([time - earliest for time in times if time is not None])
    if not readings:
        raise ConfigError("timestamp: some dates have the day first, and some the month")
    for row, one, other in zip(rows, readings[0], readings[-1], strict=True):
        if abs(one - other) > 1:
            raise ConfigError(
                f"{row.where}: timestamp: {row.time!r} may have the day or the month first; "
                "write it as YYYY-MM-DD"
            )
    return readings[0]


def _moment(row: _Row, day_first: bool) -> float | None:
    """None if it is a date, but not with its day and month in that order."""
    if not isinstance(text := row.time, str):
        return text
    try:
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            if re.fullmatch(r"\d+:\d+[.,]\d+", text):  # how spreadsheets show a precise time
                raise ValueError from None
            short = re.match(r"(\d\d?)[-/.](\d\d?)[-/.]\d", text)
            moment = dates.parse(text, dayfirst=day_first and bool(short))
            if short and int(short[1]) != (moment.day if day_first else moment.month):
                return None
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{row.where}: timestamp: expected a time such as 2023-11-16 18:15:46.68, got {text!r}"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
