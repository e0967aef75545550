"""No output may overwrite an input, or a file that the store has ingested."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import DELIVERIES
from lifestream_storage.reading.locations import normalise


def require_free(
    repository: Repository | None, outputs: Iterable[str], inputs: Iterable[object] = ()
) -> None:
    """Refuse outputs that would destroy users' data. Every step that writes a file calls this.

    Parameters
    ----------
    repository
        The store whose ingested files are protected, if the step has one.
    outputs
        Paths and URLs that are about to be written.
    inputs
        What the step reads, after `expand`. Arrays and frames among them are ignored.
    """
    ingested = repository.read(may_be_new=True)[DELIVERIES] if repository else {}
    protected = dict.fromkeys(ingested, "was ingested into the store, and may be the only copy")
    protected |= {source: "is also an input" for source in inputs if isinstance(source, str)}
    known = {_identity(source): source for source in protected}
    for output in map(normalise, outputs):
        # A Zarr or Delta source is a folder, which an output must neither enter nor contain.
        places = [output, *_folders(output)]
        clashes = [known[place] for place in map(_identity, places) if place and place in known]
        if is_url(output) or Path(output).is_dir():
            clashes += [source for source in protected if source.startswith(f"{output}/")]
        if clashes:
            what = "It" if clashes[0] == output else clashes[0]
            raise InputError(
                f"Cannot write {output}. {what} {protected[clashes[0]]}. Give the output another "
                "name."
            )


def _identity(location: str) -> object:
    """The same for every name of one file, links included. None if there is no such file."""
    if is_url(location):
        return location
    with suppress(OSError):
        status = os.stat(location)  # noqa: PTH116 (a Path costs more than the call)
        return status.st_dev, status.st_ino
    return None


def _folders(location: str) -> list[str]:
    if is_url(location):
        return [location[:end] for end, mark in enumerate(location) if mark == "/"]
    return list(map(str, Path(location).resolve().parents))
