"""Reads request traces: Mooncake's JSON lines, and the CSVs of Azure and BurstGPT."""

from __future__ import annotations

import codecs
import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dateutil import parser as dates

from ...cache.groups import ceil_div
from ...core.errors import ConfigError
from ...core.messages import Key
from .time_units import TICKS_PER_SECOND, TimeUnit, doubt_time_unit

_DEFAULT_BLOCK_TOKENS = 512
_HOURS_PER_DAY = 24
_MAX_TOKENS = 1 << 24
_SPREADSHEET_ERROR = r"#(N/A|[A-Z/0]+[!?]|#+)[,;\t|]"  # such as #REF!, and then a separator

# Maps a column's name, in lower case and without spaces or punctuation, to its field.
_FIELDS = {
    "timestamp": "timestamp",
    "inputlength": "input_length",
    "contexttokens": "input_length",
    "requesttokens": "input_length",
    "outputlength": "output_length",
    "generatedtokens": "output_length",
    "responsetokens": "output_length",
    "hashids": "hash_ids",
}
_BURSTGPT_COLUMN = "requesttokens"
_REQUIRED_FIELDS = ("timestamp", "input_length", "output_length")
_EXPECTED = (
    "JSON lines with timestamp, input_length, output_length and hash_ids, "
    "or a CSV with TIMESTAMP, ContextTokens and GeneratedTokens, "
    "or with Timestamp, Request tokens and Response tokens"
)

RawRecord = tuple[str, list[tuple[str, Any]]]  # its place in the file, and its (name, value) pairs


class BlockChain:
    """A KeyChain for a prompt that is known only by its block hashes. The last may be partial."""

    def __init__(self, blocks: list[Key], length: int, unit: int) -> None:
        self.unit = unit
        self._blocks = blocks
        self._length = length
        self.keys = [b"", *blocks[: length // unit]]

    def __len__(self) -> int:
        return self._length

    def key(self, position: int) -> Key:
        num_units, remainder = divmod(position, self.unit)
        if remainder:
            return self._blocks[num_units] + remainder.to_bytes(4)
        return self.keys[num_units]


class TraceRequest(NamedTuple):
    """One request of a trace."""

    arrival: float  # seconds after the first request
    chain: BlockChain
    output_tokens: int


@dataclass(frozen=True)
class WorkloadTrace:
    """A parsed trace."""

    requests: list[TraceRequest]  # in order of arrival
    unit: int  # tokens per block hash
    has_prefixes: bool  # whether the file has block hashes
    notes: tuple[str, ...] = ()  # what the user should know about how the file was read

    def at_speed(self, speed: float) -> WorkloadTrace:
        """Return the trace with its requests arriving `speed` times as fast."""
        requests = [request._replace(arrival=request.arrival / speed) for request in self.requests]
        return replace(self, requests=requests)

    def with_swing(self, swing: float) -> WorkloadTrace:
        """Return the trace as one day, whose rate at noon is `swing` times that at midnight.

        Each twenty-fourth of the requests is stretched as a whole. So their bursts remain, and the
        trace's own slow changes of rate do not add to the swing.
        """
        arrivals = np.array([request.arrival for request in self.requests])
        shares = np.linspace(0, 1, _HOURS_PER_DAY + 1)
        progress = np.interp(arrivals, np.quantile(arrivals, shares), shares)
        day = np.linspace(0, 1, 1000)
        amplitude = (swing - 1) / (swing + 1)
        arrived_by = day - amplitude * np.sin(2 * np.pi * day) / (2 * np.pi)  # a cosine's integral
        times = np.interp(progress, arrived_by, day) * arrivals[-1]
        pairs = zip(self.requests, times.tolist(), strict=True)
        return replace(self, requests=[request._replace(arrival=time) for request, time in pairs])


class _Row(NamedTuple):
    where: str
    time: float | str  # in the trace's time unit, or a date that is not parsed yet
    length: int
    output: int
    ids: list[str] | None


def read_trace(
    file: Path, block_tokens: int | None = None, time_unit: TimeUnit | None = None
) -> WorkloadTrace:
    """Read a trace file. A ConfigError names the file, the line and the cause."""
    try:
        text = _decode_text(file.expanduser().read_bytes())
        read_records = _read_json if text.lstrip()[:1] in ("{", "[") else _read_csv
        return make_trace(list(read_records(text)), block_tokens, time_unit)
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror or error}") from None
    except (ConfigError, csv.Error, EOFError, zlib.error) as error:
        raise ConfigError(f"{file}: {error}") from None


def make_trace(
    records: Sequence[RawRecord], block_tokens: int | None = None, time_unit: TimeUnit | None = None
) -> WorkloadTrace:
    """Build a trace from records. The block size and the time unit default to the format's own."""
    notes = []
    rows = [_parse_row(where, pairs) for where, pairs in records]
    is_burstgpt = bool(records) and any(
        _plain_name(name) == _BURSTGPT_COLUMN for name, _ in records[0][1]
    )
    if is_burstgpt:  # it logs some failed requests with no tokens at all
        rows = [row for row in rows if row.length or row.output]
        if len(rows) < len(records):
            notes.append(
                f"Failed requests with no tokens are left out: {len(records) - len(rows):,}."
            )
    if not rows:
        raise ConfigError(f"it has no requests; expected {_EXPECTED}")
    for row in rows:
        if not row.length:
            raise ConfigError(f"{row.where}: a prompt needs at least one token")

    assumed_unit = time_unit or ("s" if is_burstgpt else "ms")
    arrivals = _arrival_seconds(rows, assumed_unit)
    numbers = [row.time for row in rows if not isinstance(row.time, str)]
    if numbers and not time_unit and (doubt := doubt_time_unit(numbers, assumed_unit)):
        notes.append(doubt)

    has_prefixes = rows[0].ids is not None
    for row in rows:
        if (row.ids is not None) != has_prefixes:
            raise ConfigError(f"{row.where}: hash_ids: give them for every request, or for none")
    if has_prefixes:
        unit = _infer_block_size(rows, block_tokens)
    else:
        unit = block_tokens or _DEFAULT_BLOCK_TOKENS
    return WorkloadTrace(_build_requests(rows, arrivals, unit), unit, has_prefixes, tuple(notes))


def _build_requests(rows: list[_Row], arrivals: list[float], unit: int) -> list[TraceRequest]:
    # A block's key depends on all earlier blocks, whether or not the trace's own ids are chained.
    keys: dict[tuple[Key, object], Key] = {}
    requests = []
    for row_index, (row, arrival) in enumerate(zip(rows, arrivals, strict=True)):
        ids: list[object] = list(row.ids or [])
        # A block with no id gets one that no other request has.
        ids += [row_index] * (ceil_div(row.length, unit) - len(ids))
        block_keys = []
        key = b""
        for block_id in ids:
            key = keys.setdefault((key, block_id), len(keys).to_bytes(8))
            block_keys.append(key)
        requests.append(TraceRequest(arrival, BlockChain(block_keys, row.length, unit), row.output))
    return sorted(requests, key=lambda request: request.arrival)


def _decode_text(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", "replace")
    else:  # in any other encoding, only titles and notes are likely to be other than ASCII
        text = data.decode("utf-8-sig", "surrogateescape").replace("\udca0", " ")
    if "\0" in text:
        raise ConfigError(f"it is not text; expected {_EXPECTED}")
    text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    # Drop comments and a pasted block's fences, but not a row that starts with an error cell.
    return re.sub(rf"(?m)^[ \t]*(?!{_SPREADSHEET_ERROR})(#|//|```).*", "", text)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as a list of pairs, so that a repeated key can be noticed."""


def _read_json(text: str) -> Iterator[RawRecord]:
    """Read JSON objects, in sequence or in an array, however they are spread over lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs)
    separators = re.compile(r"[\s,\[\]]*")
    line = 1
    start = 0
    end = 0
    while True:
        gap = separators.match(text, end)
        if not gap or gap.end() == len(text):
            return
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else "too large a value"
            raise ConfigError(f"line {line}: it is not valid JSON ({cause})") from None
        if not isinstance(value, _Pairs):
            raise ConfigError(f"line {line}: expected an object, got {text[start:end][:40]}")
        yield f"line {line}", value


def _read_csv(text: str) -> Iterator[RawRecord]:
    """Read a CSV. The first line that names a timestamp is the header, and sets the separator."""
    lines = text.split("\n")
    for first, line in enumerate(lines):
        for separator in ",;\t|":
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            fields = {_canonical_field(name) for name in header}
            if "timestamp" in fields and len(fields - {None}) > 1:
                yield from _read_csv_rows(lines[first + 1 :], first + 1, header, separator)
                return
    raise ConfigError(f"no header was found; expected {_EXPECTED}")


def _read_csv_rows(
    lines: list[str], header_line: int, header: list[str], separator: str
) -> Iterator[RawRecord]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in rows:
        where = f"line {header_line + rows.line_num}"
        if "".join(row[len(header) :]).strip():
            raise ConfigError(f"{where}: it has {len(row)} values for {len(header)} columns")
        if "".join(row).strip() and row != header:
            yield where, list(zip(header, row, strict=False))


def _plain_name(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _canonical_field(name: str) -> str | None:
    return _FIELDS.get(_plain_name(name))


def _parse_row(where: str, pairs: list[tuple[str, Any]]) -> _Row:
    values: dict[str, Any] = {}
    for name, value in pairs:
        field = _canonical_field(name)
        if field in values:
            raise ConfigError(f"{where}: {name.strip()} is given twice")
        if field:
            try:
                values[field] = _PARSERS[field](value.strip() if isinstance(value, str) else value)
            except ValueError as error:
                raise ConfigError(f"{where}: {name.strip()}: {error}, got {value!r:.40}") from None
    for field in _REQUIRED_FIELDS:
        if field not in values:
            raise ConfigError(f"{where}: {field} is missing; expected {_EXPECTED}")
    return _Row(
        where=where,
        time=values["timestamp"],
        length=values["input_length"],
        output=values["output_length"],
        ids=values.get("hash_ids"),
    )


def _parse_count(value: Any) -> int:
    if isinstance(value, str):
        if re.fullmatch(r"[1-9]\d{0,2}\.000", value):
            raise ValueError("it is not clear whether the dot marks thousands: leave it out")
        if re.fullmatch(r"[1-9]\d{0,2}([,.'’\s]\d{3})+(\.0+)?", value):
            value = re.sub(r"\.0{1,2}$|\D", "", value)
        value = _parse_number(value)
    if type(value) not in (int, float) or not 0 <= value <= _MAX_TOKENS or value % 1:
        raise ValueError(f"expected a whole number of tokens, up to {_MAX_TOKENS:,}")
    return int(value)


def _parse_time(value: Any) -> float | str:
    if isinstance(value, str):
        if re.search(r"\d:\d", value):
            return value
        if re.fullmatch(r"\d{1,3},\d{3}", value):
            raise ValueError("it is not clear whether the comma marks thousands: leave it out")
        # Marks for thousands are clear if they are spaces, repeat, or differ from the decimal mark.
        grouped = re.fullmatch(r"\d{1,3}([,.'’\s])\d{3}(\1\d{3})*((?!\1)[,.]\d+)?", value)
        if grouped and (grouped[1] != "." or grouped[2] or grouped[3]):
            value = value.replace(grouped[1], "")
        value = _parse_number(value)
    if type(value) not in (int, float) or not abs(value) < 1e19:
        raise ValueError("expected a number, or a date with the time of day")
    return float(value)


def _parse_number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _parse_ids(value: Any) -> list[str]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]\"']+", value)
    if type(value) is not list or any(type(item) not in (int, float, str) for item in value):
        raise ValueError("expected a list of numbers or strings")
    return [str(item).strip().removesuffix(".0") for item in value]


_PARSERS = {
    "timestamp": _parse_time,
    "input_length": _parse_count,
    "output_length": _parse_count,
    "hash_ids": _parse_ids,
}


def _infer_block_size(rows: list[_Row], given: int | None) -> int:
    """Return a block size that fits every row. A partial last block may have an id or not."""

    def find_misfit(unit: int) -> _Row | None:
        for row in rows:
            if len(row.ids or ()) not in (row.length // unit, ceil_div(row.length, unit)):
                return row
        return None

    candidates = [given] if given else [_DEFAULT_BLOCK_TOKENS, *(1 << power for power in range(15))]
    for unit in candidates:
        if not find_misfit(unit):
            return unit
    row = find_misfit(candidates[0])
    assert row
    raise ConfigError(
        f"{row.where}: {len(row.ids or ())} hash_ids do not make {row.length} tokens in blocks of "
        f"{candidates[0]}; --block-tokens gives another size"
    )


def _arrival_seconds(rows: list[_Row], time_unit: TimeUnit) -> list[float]:
    """Return each row's seconds after the earliest.

    Dates such as 01/02 are read both month first and day first. If both readings are valid for the
    whole file, they must agree.
    """
    for row in rows:
        if type(row.time) is not type(rows[0].time):
            raise ConfigError(f"{row.where}: timestamp: dates and numbers are mixed")
    readings = []
    for day_first in (False, True):
        parsed = [_parse_timestamp(row, time_unit, day_first) for row in rows]
        times = [time for time in parsed if time is not None]
        if len(times) == len(rows):
            earliest = min(times)
            readings.append([time - earliest for time in times])
    if not readings:
        raise ConfigError("timestamp: some dates have the day first, and some the month")
    for row, one, other in zip(rows, readings[0], readings[-1], strict=True):
        if abs(one - other) > 1:
            raise ConfigError(
                f"{row.where}: timestamp: {row.time!r} may have the day or the month first; "
                "write it as YYYY-MM-DD"
            )
    return readings[0]


def _parse_timestamp(row: _Row, time_unit: TimeUnit, day_first: bool) -> float | None:
    """Return a row's time in seconds, or None if its day and month are not in the given order."""
    text = row.time
    if not isinstance(text, str):
        return text / TICKS_PER_SECOND[time_unit]
    try:
        try:
            timestamp = datetime.fromisoformat(text)
        except ValueError:
            if re.fullmatch(r"\d+:\d+[.,]\d+", text):  # how spreadsheets show a precise time
                raise ValueError from None
            numeric_date = re.match(r"(\d\d?)[-/.](\d\d?)[-/.]\d", text)
            timestamp = dates.parse(text, dayfirst=day_first and bool(numeric_date))
            leading = timestamp.day if day_first else timestamp.month
            if numeric_date and int(numeric_date[1]) != leading:
                return None
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{row.where}: timestamp: expected a time such as 2023-11-16 18:15:46.68, got {text!r}"
        ) from None
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
