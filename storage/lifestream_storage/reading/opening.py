"""Opening a path or a URL with the reader for its format."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lifestream_storage.backends.urls import (
    is_http,
    is_url,
)
from lifestream_storage.errors import InputError
from lifestream_storage.reading.fingerprints import object_fingerprint
from lifestream_storage.reading.formats import FORMATS, SUFFIXES
from lifestream_storage.reading.locations import marked_format, split_name
from lifestream_storage.reading.messages import NoRowsError, reading
from lifestream_storage.reading.source import Source


def open_location(location: str) -> Source:
    """Open a file with the reader for its suffix, or a folder with that for its marker."""
    if name := (_is_folder(location) and marked_format(location)) or split_name(location)[1]:
        return FORMATS[name].open(location)
    raise InputError(
        f"{location} is not of a known format. Export it as one of {', '.join(SUFFIXES)}, or give "
        "it the suffix of the format that it has."
    )


def annotations_of(locations: Sequence[str]) -> list[str]:
    """The columns that label the rows of all these sources, as AnnData's `obs` and an index do."""
    found = []
    for location in locations:
        with suppress(NoRowsError), reading(location):
            fields = open_location(location).fields
            found.append([field.name for field in fields if field.is_index and not field.width])
    return [name for name in (found or [[]])[0] if all(name in own for own in found)]


def _is_folder(location: str) -> bool:
    if not is_url(location):
        return Path(location).is_dir()
    return not is_http(location) and object_fingerprint(location) is None
