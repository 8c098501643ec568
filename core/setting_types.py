"""The types of settings' values, which take a value as people write it."""

from __future__ import annotations

import os
import re
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SecretStr,
)

from .documents import read_list

MiB = 1 << 20
GiB = 1 << 30
MAX_CACHE_SIZE = 512 * GiB
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "fp8_e4m3": "fp8",
}


def parse_size(value: Any) -> Any:
    """Parse `8GiB`, `8 GB` or `8g` as bytes. Only kB, MB, GB and TB are powers of 1,000."""
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d*\.?\d+)\s*([kmgt])(ib|i|b)?|(\d+)\s*b?", value.strip().lower())
    if not match:
        raise ValueError("expected a size such as 512MiB or 8GB")
    number, prefix, suffix, plain = match.groups()
    if plain:
        return int(plain)
    base = 1000 if suffix == "b" else 1024
    power = "kmgt".index(prefix) + 1
    return int(Fraction(number) * base**power)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would take it as 0 or 1
        raise ValueError("expected a number")
    return value


def _require_plain_integer(value: Any) -> Any:
    """Refuse text such as 4.000, which means four in some locales and four thousand in others."""
    if isinstance(value, str) and not re.fullmatch(r"[-+]?\d+(_\d+)*(\.0)?", value.strip()):
        raise ValueError("expected a number of plain digits")
    return _reject_boolean(value)


def _normalise_word(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    word = value.strip().lower().replace("-", "_").removeprefix("torch.")
    return _ALIASES.get(word, word)


def _reject_null(value: Any) -> Any:
    if value is None:
        raise ValueError("has no value")
    return value


def _auto_to_none(value: Any) -> Any:
    return None if _normalise_word(_reject_null(value)) == "auto" else value


def _parse_path(value: Any) -> Any:
    if not isinstance(value, str | Path) or value == "":
        raise ValueError("expected a path")
    try:
        os.fsencode(value)
        return Path(value).expanduser().absolute()
    except UnicodeEncodeError:
        raise ValueError("this locale cannot spell the path; set LC_ALL=C.UTF-8") from None
    except RuntimeError:
        raise ValueError("there is no such home folder") from None


def _parse_origin(value: str) -> str:
    """Return an origin as a browser spells it, which is how it is compared."""
    origin = value.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#@*,]+", origin):
        raise ValueError("expected * or an origin with no path, such as https://chat.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def parse_traces_url(value: str) -> str:
    url = urlsplit(value)
    if url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc:
        raise ValueError(
            "expected an OTLP/HTTP address with no password, such as http://collector:4318"
        )
    return value if url.path.strip("/") else url._replace(path="/v1/traces").geturl()


def parse_host(value: str) -> str:
    host = value.strip().lower()
    if not re.fullmatch(r"([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?", host, re.ASCII):
        raise ValueError("expected a host such as images.example.com, or a host and a port")
    return host


Integer = Annotated[int, BeforeValidator(_require_plain_integer)]
Number = Annotated[float, BeforeValidator(_reject_boolean), Field(allow_inf_nan=False)]
Size = Annotated[Integer, BeforeValidator(parse_size)]
CacheSize = Annotated[
    Annotated[Size, Field(gt=0, le=MAX_CACHE_SIZE)] | None, BeforeValidator(_auto_to_none)
]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Location = Annotated[Path, BeforeValidator(_parse_path)]
# A blank secret is most likely an unset variable, so it must not silently disable authentication.
Secret = Annotated[Annotated[SecretStr, Field(min_length=1)] | None, BeforeValidator(_reject_null)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[tuple[Name, ...], BeforeValidator(read_list)]
Origin = Annotated[str, AfterValidator(_parse_origin)]
Word = BeforeValidator(_normalise_word)
