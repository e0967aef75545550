"""Telling whether a file has changed, without reading it."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from lifestream_storage.backends import web
from lifestream_storage.backends.urls import (
    connect,
    is_addressable,
    is_http,
    is_url,
    objects,
)
from lifestream_storage.errors import InputError
from lifestream_storage.reading.locations import normalise, split_name
from lifestream_storage.reading.messages import reading


def fingerprint(location: str) -> str:
    """A cheap token that changes whenever a source's content might have.

    It is empty where a server offers no ETag, and then says nothing.
    """
    location = normalise(location)
    with reading(location):
        if is_http(location):
            return "" if split_name(location)[1] == "zarr" else _etag(*web.describe(location)[:2])
        if is_url(location):
            if (token := object_fingerprint(location)) is not None:
                return token
            key = connect(location)[1]
            tokens = [f"{key}/{one.key} {_etag(one.size, one.etag)}" for one in objects(location)]
        else:
            if not (path := Path(location)).is_dir():
                return _stat(path)
            tokens = [f"{file} {_stat(file)}" for file in [path, *path.rglob("*")]]
    return hashlib.sha256(os.fsencode("\n".join(sorted(tokens)))).hexdigest()[:32]


def object_fingerprint(url: str) -> str | None:
    """The fingerprint of an S3 object, or None if there is no object of that very name."""
    store, key = connect(url)
    if not is_addressable(key):
        raise InputError(
            f"{url} cannot be read, as its key has an empty part (//), a part . or .., or a "
            "control character. Rename it, for example with `aws s3 mv`."
        )
    with suppress(FileNotFoundError):
        return _etag((head := store.head(key))["size"], head["e_tag"]) if key else None
    return None


def _stat(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _etag(size: int | None, etag: str | None) -> str:
    return f"{size}-{etag}" if etag else ""
