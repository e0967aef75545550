"""From the paths, globs and URLs that users type to the sources that they mean."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lifestream_storage.backends import web
from lifestream_storage.backends.opening import open_backend
from lifestream_storage.backends.urls import (
    check_url,
    connect,
    is_addressable,
    is_http,
    is_url,
    objects,
)
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.messages import decodable
from lifestream_storage.reading.formats import FORMATS, SUFFIXES
from lifestream_storage.reading.messages import NoRowsError, reading
from lifestream_storage.reading.source import Source

_KNOWN = ", ".join(SUFFIXES)
_MARKERS = {name: format_.marker for name, format_ in FORMATS.items() if format_.marker}
_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".inprogress")
_WILDCARD = re.compile(r"[*?\[]")
_IN_A_STORE = re.compile(r"[/\\]data[/\\][\w-]+[/\\][0-9a-f]{32}\.zarr$")


def split_name(location: str) -> tuple[str, str | None]:
    """A file's name without its suffix, and the format that the suffix stands for."""
    name = _parts(location)[-1]
    for suffix, kind in SUFFIXES.items():
        if name.lower().endswith(suffix):
            return name[: -len(suffix)], kind
    return name, None


def open_location(location: str) -> Source:
    """Open a file with the reader for its suffix, or a folder with that for its marker."""
    if name := (_is_folder(location) and _marked_format(location)) or split_name(location)[1]:
        return FORMATS[name].open(location)
    raise InputError(
        f"{location} is not of a known format. Export it as one of {_KNOWN}, or give it the "
        "suffix of the format that it has."
    )


def annotations_of(locations: Sequence[str]) -> list[str]:
    """The columns that label the rows of all these sources, as AnnData's `obs` and an index do."""
    found = []
    for location in locations:
        with suppress(NoRowsError), reading(location):
            fields = open_location(location).fields
            found.append([field.name for field in fields if field.is_index and not field.width])
    return [name for name in (found or [[]])[0] if all(name in own for own in found)]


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


def expand(patterns: Sequence[str]) -> list[str]:
    """The sources that files, folders, globs and URLs name.

    Parameters
    ----------
    patterns
        Folders are searched recursively for the known suffixes. Hidden and unfinished files,
        and a store's own arrays, are taken only when named in full. A `.zarr` is one source,
        and so is a folder that a format marks as one table.

    Returns
    -------
    list of str
        Absolute paths and URLs, each once, sorted within each pattern.

    Raises
    ------
    InputError
        If a pattern matches nothing.
    """
    found: dict[str, None] = {}
    for pattern in map(os.fspath, patterns):
        if not pattern:
            raise InputError("A file name is empty. Check for an unset shell variable.")
        location = normalise(pattern)
        with reading(location):
            matches = _remote(location) if is_url(location) else _local(pattern, location)
            locations = sorted(m for m in matches if m == location or not _IN_A_STORE.search(m))
        if not locations:
            raise InputError(
                f"No file matches {pattern}. Check the spelling; folders are searched for "
                f"{', '.join(filter(_is_searched, SUFFIXES))}, leaving out hidden and temporary "
                "names."
            )
        found.update(dict.fromkeys(locations))
    _refuse_parts_of_tables(found)
    return list(found)


def sources_of(keys: Iterable[str]) -> dict[str, tuple[str, bool]]:
    """For each file's path within a listing, its source's path, and whether it is of a format."""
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
        return "/".join(parts), _is_searched(parts[-1])

    return {key: source(parts) for key, parts in paths.items()}


def _marked_format(folder: str, kinds: Iterable[str] = _MARKERS) -> str | None:
    for name in kinds:
        within, _, pattern = _MARKERS[name].rpartition("/")
        with suppress(StoreError, InputError):  # A folder above the user's may not be readable.
            if any(fnmatchcase(one, pattern) for one in open_backend(folder).children(within)):
                return name
    return None


def _refuse_parts_of_tables(locations: Iterable[str]) -> None:
    """Only a table's own log says which of its Parquet files still count."""
    seen = set()
    for location in locations:
        if split_name(location)[1] == "parquet" and not is_http(location):
            folder = location
            while (folder := os.path.dirname(folder)) not in seen and folder != "s3:":  # noqa: PTH120
                seen.add(folder)
                if name := _marked_format(folder, ["Delta", "Hudi", "Iceberg"]):
                    raise InputError(
                        f"{location} is a part of the {name} table {folder}, and may hold rows "
                        "that were deleted from it. Name the table's folder instead."
                    )


def _is_folder(location: str) -> bool:
    if not is_url(location):
        return Path(location).is_dir()
    return not is_http(location) and _head(location) is None


def _head(url: str) -> str | None:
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


def _is_searched(name: str) -> bool:
    """Whether a search of folders takes a file of this name."""
    return (kind := split_name(name)[1]) is not None and FORMATS[kind].is_searched


def is_hidden(name: str) -> bool:
    """Whether a search of folders passes over this name, as hidden or unfinished."""
    marker = name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)
    return marker or split_name(name)[0].lower().endswith(_UNFINISHED)


def _local(pattern: str, location: str) -> Iterator[str]:
    if Path(location).exists():
        yield from _walk(Path(location))
        return
    # The working folder's own name may hold glob characters, so match the pattern as typed.
    typed = location if pattern.startswith(("file://", "~")) else pattern
    for match in glob.iglob(typed, recursive=True):  # noqa: PTH207 (Path.glob is relative only)
        path = Path(normalise(match))
        matched = Path(match).parts[len(_fixed(Path(typed).parts)) :]
        if any(map(is_hidden, matched)) or any(split_name(p)[1] == "zarr" for p in matched[:-1]):
            continue
        if path.is_dir() or _is_searched(path.name) or not typed.endswith("*"):
            yield from _walk(path)


def _fixed(parts: Sequence[str]) -> Sequence[str]:
    """The leading parts that hold no wildcard."""
    return parts[: next((i for i, p in enumerate(parts) if _WILDCARD.search(p)), len(parts))]


def _walk(path: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if not path.is_dir() or split_name(path.name)[1] == "zarr" or _marked_format(str(path)):
        yield str(path)
    elif (real := path.resolve()) not in above:  # A link may lead back up the tree.
        for child in path.iterdir():
            if not is_hidden(child.name) and (child.is_dir() or _is_searched(child.name)):
                yield from _walk(child, (*above, real))


def _remote(url: str) -> set[str]:
    if is_http(url):
        return {url}  # A web server cannot be listed.
    key = connect(url)[1]
    if not is_addressable(key) or _head(url) is not None:
        return {url}
    pattern = key.split("/") if key else []
    fixed = _fixed(pattern)
    root = "/".join([url.removesuffix(key).rstrip("/"), *fixed])
    if split_name(root)[1] == "zarr":
        return {root} if any(objects(root)) else set()
    is_named = fixed != pattern and not key.endswith("*")  # as by *.txt
    return {
        f"{root}/{path}" if path else root
        for path, is_known in set(sources_of(one.key for one in objects(root)).values())
        if (is_known or (is_named and fnmatchcase(path.rpartition("/")[2], pattern[-1])))
        and not any(map(is_hidden, parts := path.split("/")))
        and (not path or _matches(parts, pattern[len(fixed) :]))
    }


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a key, or a folder above it, matches a glob."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def fingerprint(location: str) -> str:
    """A cheap token that changes whenever a source's content might have.

    It is empty where a server offers no ETag, and then says nothing.
    """
    location = normalise(location)
    with reading(location):
        if is_http(location):
            return "" if split_name(location)[1] == "zarr" else _etag(*web.describe(location)[:2])
        if is_url(location):
            if (token := _head(location)) is not None:
                return token
            key = connect(location)[1]
            tokens = [f"{key}/{one.key} {_etag(one.size, one.etag)}" for one in objects(location)]
        else:
            if not (path := Path(location)).is_dir():
                return _stat(path)
            tokens = [f"{file} {_stat(file)}" for file in [path, *path.rglob("*")]]
    return hashlib.sha256(os.fsencode("\n".join(sorted(tokens)))).hexdigest()[:32]


def _stat(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def _etag(size: int | None, etag: str | None) -> str:
    return f"{size}-{etag}" if etag else ""
