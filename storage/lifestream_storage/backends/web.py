"""Files on web servers, which need not know HEAD, ranges, lengths or ETags."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

if TYPE_CHECKING:
    import httpx

_PAUSES = 0.1, 0.4, 1.6
"""The seconds between the attempts at a request that the server fails."""


class WebFile(NamedTuple):
    size: int | None
    etag: str | None
    serves_ranges: bool


def describe(url: str) -> WebFile:
    """What the server says of a file when asked for its first byte."""
    with _get(url, {"Range": "bytes=0-0"}) as reply:
        ranged = reply.status_code != 200
        size = reply.headers.get("Content-Range" if ranged else "Content-Length", "").split("/")[-1]
        return WebFile(int(size) if size.isdigit() else None, reply.headers.get("ETag"), ranged)


def read(url: str, start: int = 0, end: int | None = None) -> bytes:
    """The bytes `[start:end]` of a file. A negative `start` counts from its end."""
    wanted = f"{start}" if start < 0 else f"{start}-{'' if end is None else end - 1}"
    with _get(url, {"Range": f"bytes={wanted}"} if start or end else {}) as reply:
        data = b"".join(reply.iter_raw())  # undecoded, as some servers call a .gz file an encoding
        return data if reply.status_code == 206 else data[start:end]


def download(url: str, file: BinaryIO) -> int:
    """Copy the whole file, and return its size."""
    with _get(url, {}) as reply:
        return sum(map(file.write, reply.iter_raw()))


@cache
def _client() -> httpx.Client:
    import httpx

    return httpx.Client(
        headers={"Accept-Encoding": "identity"},
        timeout=httpx.Timeout(60, connect=10),
        follow_redirects=True,
    )


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
    import httpx

    request = _client().build_request("GET", url, headers=headers)
    try:
        for pause in (*_PAUSES, None):
            try:
                reply = _client().send(request, stream=True)
                if not pause or not (reply.is_server_error or reply.status_code == 429):
                    break
                reply.close()
            except httpx.TransportError:
                if not pause:
                    raise
            time.sleep(pause)
        with closing(reply):
            if reply.status_code in (404, 410):
                raise FileNotFoundError(url)
            if reply.is_error and not (reply.status_code == 416 and headers):  # an empty file
                raise ConnectionError(f"the server answered {reply.status_code}")
            yield reply
    except httpx.HTTPError as error:
        raise ConnectionError(str(error) or type(error).__name__) from error
