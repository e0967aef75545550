"""JSON documents that name their format version and carry their own checksum."""

from __future__ import annotations

import json
from typing import Any

from google_crc32c import value as crc32c

from lifestream_storage.errors import DamagedStoreError, StoreError

FORMAT = 3


def with_checksum(document: dict[str, Any]) -> dict[str, Any]:
    """The document with its checksum, and with today's format number unless it has its own."""
    body = {"format": FORMAT, **document}
    return {**body, "checksum": _checksum(body)}


def sealed(document: dict[str, Any]) -> bytes:
    """`encode(with_checksum(document))`, in half the time."""
    body = encode({"format": FORMAT, **document})
    return body[:-1] + _ending(body)


def verified(key: str, data: bytes, *within: str) -> dict[str, Any]:
    """The document that the file `key` holds, or holds under the nested keys `within`."""
    try:
        document = json.loads(data)
        for name in within:
            document = document[name]
        stated, end = document.pop("checksum"), len(_ending(b""))
        # A large file is checked as it lies, which is quicker than to encode it again.
        intact = data.endswith(_ending(data[:-end] + b"}")) or stated == _checksum(document)
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise DamagedStoreError(key, "does not match its checksum")
    if (version := document["format"]) > FORMAT:
        raise StoreError(
            f"{key} is in store format {version}, and this lifestream reads up to {FORMAT}. "
            "Upgrade lifestream."
        )
    return document


def encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def _ending(body: bytes) -> bytes:
    return b',"checksum":"%08x"}' % crc32c(body)


def _checksum(body: dict[str, Any]) -> str:
    return f"{crc32c(encode(body)):08x}"
