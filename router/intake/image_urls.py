"""Gets an image's file from its URL: a data URL, or an address on a host that the settings list."""

from __future__ import annotations

import asyncio
import binascii
from collections.abc import Callable

import aiohttp
from yarl import URL

from ...core.errors import RequestError
from ...core.settings import ImageSettings

FETCH_SECONDS = 20.0  # for one image, redirects included
MAX_REDIRECTS = 3

_MAX_URL_LENGTH = 8192
_MAX_HEADER_LENGTH = 256  # of a data URL, before its comma
_SLICE_LENGTH = 1 << 20  # decoding holds the GIL
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_REDIRECTS = (301, 302, 303, 307, 308)


def is_data_url(url: str) -> bool:
    return url[:_MAX_HEADER_LENGTH].lstrip().lower().startswith("data:")


def check_file_size(field: str, num_bytes: int, settings: ImageSettings) -> None:
    if num_bytes > settings.max_bytes:
        problem = f"the image has more than the {settings.max_bytes} bytes of images.max_bytes"
        raise RequestError(field, problem)


def decode_data_url(field: str, url: str, settings: ImageSettings) -> bytes:
    """Decode base64 in either alphabet, with or without line breaks and padding.

    The URL's media type is ignored, since clients often guess it. Raises RequestError.
    """
    comma = url.find(",", 0, _MAX_HEADER_LENGTH)
    if comma < 0 or not url[:comma].rstrip().lower().endswith(";base64"):
        raise RequestError(field, "a data URL must begin like data:image/png;base64,")
    pieces = []
    num_bytes = 0
    rest = b""
    try:
        for start in range(comma + 1, len(url), _SLICE_LENGTH):
            text = url[start : start + _SLICE_LENGTH].encode("ascii")
            digits = rest + text.translate(_FROM_URL_SAFE, b"= \t\r\n")
            length = len(digits) // 4 * 4
            rest = digits[length:]
            num_bytes += length // 4 * 3
            check_file_size(field, num_bytes, settings)
            pieces.append(binascii.a2b_base64(digits[:length], strict_mode=True))
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except (binascii.Error, UnicodeEncodeError):
        raise RequestError(field, "the image is not valid base64") from None
    return b"".join(pieces)


def check_address(field: str, text: str, settings: ImageSettings) -> URL:
    """Parse an address as the HTTP client will, and refuse it unless its host is listed."""
    try:
        url = URL(text.strip()) if len(text) <= _MAX_URL_LENGTH else URL()
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise RequestError(field, "must be a data URL, or an http or https address")
    if url.raw_user or url.raw_password:
        raise RequestError(field, "an image's address cannot hold a user name or a password")
    if not _is_listed(url, settings):
        raise RequestError(
            field,
            f"{url.host_port_subcomponent!s:.100} is not in images.allowed_hosts; "
            "send the image as a data URL",
        )
    return url


async def fetch(
    field: str, url: URL, settings: ImageSettings, on_bytes: Callable[[int], None]
) -> bytes:
    """Download a checked address. `on_bytes` is told each piece's size, and may raise.

    No proxy, cookie or credential is used. Raises RequestError.
    """
    session = aiohttp.ClientSession(
        headers={"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "kvspan"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )
    try:
        async with session, asyncio.timeout(FETCH_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS:
                        return await _read_body(field, reply, settings, on_bytes)
                    url = _follow(field, url, reply.headers.get("Location", ""), settings)
    except TimeoutError:
        raise RequestError(field, f"the image did not arrive in {FETCH_SECONDS:g} s") from None
    except aiohttp.ClientError as error:
        problem = f"the image cannot be fetched: {type(error).__name__}"
        raise RequestError(field, problem) from None
    raise RequestError(field, f"the image's host redirects more than {MAX_REDIRECTS} times")


async def _read_body(
    field: str,
    reply: aiohttp.ClientResponse,
    settings: ImageSettings,
    on_bytes: Callable[[int], None],
) -> bytes:
    if reply.status != 200:
        raise RequestError(field, f"the image's host answers with status {reply.status}")
    check_file_size(field, reply.content_length or 0, settings)
    pieces = []
    num_bytes = 0
    async for piece in reply.content.iter_any():
        num_bytes += len(piece)
        check_file_size(field, num_bytes, settings)
        on_bytes(len(piece))
        pieces.append(piece)
    return b"".join(pieces)


def _follow(field: str, url: URL, location: str, settings: ImageSettings) -> URL:
    """Return a redirect's target. It must be on the same host, even if another is listed too."""
    try:
        target = url.join(URL(location))
    except ValueError:
        target = URL()
    if target.raw_host != url.raw_host or not _is_listed(target, settings):
        raise RequestError(field, "the image's host redirects elsewhere, which is not followed")
    return check_address(field, str(target), settings)


def _is_listed(url: URL, settings: ImageSettings) -> bool:
    """A host that is listed without a port is allowed only at its scheme's own port."""
    names = [f"{url.host_subcomponent}:{url.port}"]
    if url.is_default_port():
        names.append(f"{url.host_subcomponent}")
    return any(name in settings.allowed_hosts for name in names)
