"""Deleting what no record owns, without harm to a writer that is still running."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass

from lifestream_storage.format import log
from lifestream_storage.format.catalogue import Catalogue, Change
from lifestream_storage.format.repository import GARBAGE, Garbage, Repository

_STAGED_COMMIT_SECONDS = 3600.0


@dataclass(frozen=True)
class Swept:
    folders: int = 0
    bytes: int = 0
    spared: int = 0
    """Uncommitted folders that are still within their grace."""


def sweep(repository: Repository, grace: float) -> Swept:
    """Delete superseded folders, and uncommitted ones that lay untouched for `grace` seconds.

    An uncommitted folder is first fenced: a commit enters it as garbage, so that a writer that is
    still running cannot commit it, and starts again. The grace period only avoids that extra work.
    """
    # Superseded folders go first: fencing needs a commit, for which a full disk has no room.
    first = sweep_superseded(repository, grace=0)
    backend, cutoff = repository.backend, time.time() - grace
    present = [
        f"data/{kind}/{name}"
        for kind in backend.children("data")
        if re.fullmatch(r"[a-z_-]+", kind)
        for name in backend.children(f"data/{kind}")
        if re.fullmatch(r"[0-9a-f]{32}\.zarr", name)
    ]

    def unknown(catalogue: Catalogue) -> set[str]:
        return set(present) - catalogue.folders() - catalogue[GARBAGE].keys()

    def is_idle(path: str) -> bool:
        times = (entry.modified for entry in backend.walk(path))
        return not grace or max(times, default=time.time()) <= cutoff

    idle = set(filter(is_idle, unknown(repository.read())))
    catalogue = repository.commit(
        lambda c: GARBAGE.put_all(dict.fromkeys(sorted(idle & unknown(c)), Garbage(fenced=True)))
    )
    for folder in log.FOLDERS:
        for entry in backend.walk(folder):
            if entry.key.endswith(".tmp") and entry.modified < time.time() - _STAGED_COMMIT_SECONDS:
                backend.delete(entry.key)
    second = _delete(repository, [path for path in present if path in catalogue[GARBAGE]])
    spared = len(unknown(catalogue))
    return Swept(first.folders + second.folders, first.bytes + second.bytes, spared)


def sweep_superseded(repository: Repository, grace: float) -> Swept:
    """The part of `sweep` that needs no listing of the store."""
    cutoff = time.time() - grace if grace else float("inf")
    garbage = repository.read()[GARBAGE].items()
    return _delete(repository, [p for p, r in garbage if r.since and r.since <= cutoff])


def _delete(repository: Repository, paths: list[str]) -> Swept:
    if not paths:
        return Swept()
    size = 0
    for path in paths:
        size += sum(entry.size for entry in repository.backend.walk(path))
        repository.backend.delete_folder(path)

    def forget(catalogue: Catalogue) -> Change:
        # Fences stay for good: a writer may only have been paused.
        garbage = catalogue[GARBAGE]
        return GARBAGE.put_all({p: None for p in paths if p in garbage and garbage[p].since})

    repository.commit(forget)
    return Swept(len(paths), size)
