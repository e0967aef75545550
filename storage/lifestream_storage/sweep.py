"""Deleting what no record owns, without harm to a writer that is still running."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass

from lifestream_storage.catalogue import Catalogue, Change
from lifestream_storage.repository import Repository

GRACE_SECONDS = 3600.0


@dataclass(frozen=True)
class Swept:
    folders: int = 0
    bytes: int = 0


def sweep(repository: Repository, grace: float = GRACE_SECONDS) -> Swept:
    """Delete superseded and uncommitted folders that have lain untouched for `grace` seconds.

    An uncommitted folder is first fenced: entered as garbage by a commit, so that its writer, if
    it lives, cannot commit it and starts again. The grace only spares others that repeated work.
    """
    backend, cutoff = repository.backend, time.time() - grace
    present = [
        f"data/{kind}/{name}"
        for kind in backend.children("data")
        for name in backend.children(f"data/{kind}")
        if re.fullmatch(r"[0-9a-f]{32}\.zarr", name)
    ]

    def unknown(catalogue: Catalogue) -> set[str]:
        return set(present) - catalogue.folders() - catalogue["garbage"].keys()

    idle = {
        path
        for path in unknown(repository.read())
        if not grace or all(entry.modified <= cutoff for entry in backend.walk(path))
    }
    catalogue = repository.commit(
        lambda c: {"garbage": {path: {"fenced": True} for path in idle & unknown(c)}}
    )
    for folder in ("log", "checkpoints"):
        for entry in backend.walk(folder):
            if entry.key.endswith(".tmp") and entry.modified < time.time() - GRACE_SECONDS:
                backend.delete(entry.key)
    fenced = [path for path in present if catalogue["garbage"].get(path, {}).get("fenced")]
    return _delete(repository, fenced + _superseded(catalogue, grace))


def sweep_superseded(repository: Repository, grace: float) -> Swept:
    """The part of `sweep` that needs no listing of the store."""
    return _delete(repository, _superseded(repository.read(), grace))


def _superseded(catalogue: Catalogue, grace: float) -> list[str]:
    cutoff = time.time() - grace if grace else float("inf")
    garbage = catalogue["garbage"].items()
    return [path for path, record in garbage if "since" in record and record["since"] <= cutoff]


def _delete(repository: Repository, paths: list[str]) -> Swept:
    if not paths:
        return Swept()
    size = 0
    for path in paths:
        size += sum(entry.size for entry in repository.backend.walk(path))
        repository.backend.delete_folder(path)

    def forget(catalogue: Catalogue) -> Change:
        # Fences stay for good: a writer may only have been paused.
        return {"garbage": {p: None for p in paths if "since" in catalogue["garbage"].get(p, {})}}

    repository.commit(forget)
    return Swept(len(paths), size)
