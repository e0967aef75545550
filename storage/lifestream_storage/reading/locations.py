"""What a path or a URL says: its full form, its format, and the source that it is part of."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lifestream_storage.backends.opening import open_backend
from lifestream_storage.backends.urls import check_url, is_http, is_url
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.messages import decodable
from lifestream_storage.reading.formats import FORMATS, SUFFIXES

_MARKERS = {name: format_.marker for name, format_ in FORMATS.items() if format_.marker}
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".inprogress")


def split_name(location: str) -> tuple[str, str | None]:
    """A file's name without its suffix, and the format that the suffix stands for."""
    name = _parts(location)[-1]
    for suffix, kind in SUFFIXES.items():
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], kind
    return name, None


def folder_values(location: str) -> dict[str, str]:
    """The `key=value` folders of a path. Writers of such folders percent-encode both halves."""
    pairs = (part.split("=", 1) for part in _parts(decodable(location))[:-1] if "=" in part)
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }


def _parts(location: str) -> list[str]:
    if is_http(location):
        location = unquote(urlsplit(location).path)
    return location.replace(os.sep, "/").rstrip("/").split("/")


def normalise(location: str) -> str:
    """An absolute path, or a URL. Links stay unresolved, as a name may give the state."""
    if location.startswith("file://"):
        location = unquote(urlsplit(location).path)
    if is_url(location):
        check_url(location)
        return location.rstrip("/")
    path = Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (Path's raises on ~$a.csv)
    return str(path.parent.resolve() / path.name if ".." in path.parts[:-1] else path)


def sources_of(keys: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """For each file of a listing, the source that it belongs to, and whether searches take that.

    A file is its own source, unless it lies in a Zarr folder or a table such as Delta's.
    """
    paths = {key: key.split("/") for key in keys}
    tables = {
        "/".join(parts[:-depth])
        for marker in _MARKERS.values()
        for parts in paths.values()
        if fnmatchcase("/".join(parts[-(depth := marker.count("/") + 1) :]), marker)
    }

    def source(parts: list[str]) -> tuple[str, bool]:
        for path in ("/".join(parts[:end]) for end in range(len(parts))):
            if path in tables or split_name(path)[1] == "zarr":
                return path, True
        return "/".join(parts), is_searched(parts[-1])

    return {key: source(parts) for key, parts in paths.items()}


def marked_format(folder: str, kinds: Iterable[str] = _MARKERS) -> str | None:
    """The format, such as Delta, whose marker file shows that this whole folder is one table."""
    for name in kinds:
        within, _, pattern = _MARKERS[name].rpartition("/")
        with suppress(StoreError, InputError):  # A folder above the user's may not be readable.
            if any(fnmatchcase(one, pattern) for one in open_backend(folder).children(within)):
                return name
    return None


def is_searched(name: str) -> bool:
    """Whether a search of folders takes a file of this name."""
    return (kind := split_name(name)[1]) is not None and FORMATS[kind].is_searched


def is_hidden(name: str) -> bool:
    """Whether a search of folders passes over this name, as hidden or unfinished."""
    marker = name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
    return marker or split_name(name)[0].lower().endswith(_UNFINISHED)
