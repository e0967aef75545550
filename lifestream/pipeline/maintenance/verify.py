"""The verify step: every stored byte against its checksum, and every record against its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lifestream.compute.progress import tick
from lifestream.core.states import Summary
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.maintenance.verify_moments import wrong_moments
from lifestream.pipeline.records.schema import stored_roles
from lifestream.pipeline.records.tables import MODELS
from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Catalogue, Change, Owner, combine
from lifestream_storage.format.chunks import CHUNK_BYTES
from lifestream_storage.format.folder import Folder
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS, RowCounts, Shard, count_states
from lifestream_storage.format.sweep import sweep_superseded

_Faults = list[tuple[str, str]]
"""Files, each with what is wrong with it."""
_FOLDERS_PER_TASK = 64


@dataclass(frozen=True)
class Damage:
    file: str
    """Its path within the store."""
    problem: str
    owner: str
    """Whose file it is, such as "shard 3 (march.csv)"."""
    shard: int | None
    remedy: str
    repaired: bool = False


@dataclass(frozen=True)
class Verified(Result):
    """What was checked, and what was wrong."""

    commits: int
    shards: int
    folders: int
    recomputed: int
    """How many stored moments were computed again from their rows."""
    damage: tuple[Damage, ...]

    @property
    def ok(self) -> bool:
        """Whether no damage remains."""
        return all(damage.repaired for damage in self.damage)

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | super().to_dict()


def verify(context: Context, *, repair: bool = False) -> Verified:
    """Read the whole store, and list every file that is not what was written.

    It checks the log, all checksums, each shard's counts and content hash, and the stored moments
    against their rows. Damage is returned, not raised: see `ok`.

    Parameters
    ----------
    repair
        Mend the log, and drop damaged data that can be computed again. Rows are never dropped.
    """
    repository = context.repository
    catalogue = repository.read()
    damage = [
        Damage(error.key, error.problem, "the log", None, error.remedy)
        for error in repository.log.damage(catalogue)
    ]
    folders = {p: o for p, o in catalogue.owners() if not _is_lost(catalogue, o)}
    faults = _faulty_folders(context, catalogue, folders)
    recomputed, wrong = repository.retrying(partial(wrong_moments, context, faults.keys()))
    faults |= {path: [(path, "does not match the rows")] for path in wrong}

    # What another process has meanwhile retired and deleted is no damage.
    latest = repository.read()
    live = {path: owner for path, owner in latest.owners() if path in faults}
    mended: set[str] = set()
    if repair:
        for item in damage:
            repository.log.mend(item.file)
        damage = [replace(item, repaired=True) for item in damage]
        repository.commit(partial(_repairs, repository, live, mended))
        sweep_superseded(repository, grace=0)
    for path, owner in live.items():
        shard = owner.key if owner.table is SHARDS else None
        for key, problem in faults[path]:
            error = latest.explained(owner, key, problem)
            damage.append(Damage(key, problem, error.owner, shard, error.remedy, path in mended))
    shards = len(catalogue[SHARDS])
    return Verified(catalogue.version, shards, len(folders), recomputed, tuple(damage))


def _is_lost(catalogue: Catalogue, owner: Owner) -> bool:
    return owner.table is MODELS and catalogue[MODELS][owner.key].lost


def _faulty_folders(
    context: Context, catalogue: Catalogue, folders: Mapping[str, Owner]
) -> dict[str, _Faults]:
    shards, roles = catalogue[SHARDS], stored_roles(catalogue)
    work = [
        (path, owner.role, shards[owner.key] if owner.table is SHARDS else None)
        for path, owner in folders.items()
    ]
    groups = [[item] for item in work if item[1] == "rows"]
    small = [item for item in work if item[1] != "rows"]
    groups += [small[i : i + _FOLDERS_PER_TASK] for i in range(0, len(small), _FOLDERS_PER_TASK)]
    task = partial(_check_folders, context.repository, (roles and roles.features) or ())
    with context.compute.progress("Checking files", len(work)) as advance:
        found = context.compute.map(task, groups, need=8 * CHUNK_BYTES, advance=advance, size=len)
    return {path: faults for group in found for path, faults in group.items() if faults}


def _check_folders(
    repository: Repository, columns: Sequence[str], work: Sequence[tuple[str, str, Shard | None]]
) -> dict[str, _Faults]:
    return {item[0]: _check_folder(repository, columns, *item) for item in work}


def _check_folder(
    repository: Repository, columns: Sequence[str], path: str, role: str, shard: Shard | None
) -> _Faults:
    try:
        folder = Folder(repository.backend, path)
    except DamagedStoreError as error:
        return [(error.key, error.problem)]
    # Hashing checks the features' chunks too, so a sound shard is read only once.
    errors = list(folder.damage(skip=["features"] if shard else []))
    if shard and not errors:
        try:
            if problem := _disagreement(repository, columns, folder, role, shard):
                return [(path, problem)]
        except DamagedStoreError as error:
            errors = [error]
    if errors and role == "rows":
        errors = list(folder.damage()) or errors
    tick(1)
    return [(error.key, error.problem) for error in errors]


def _disagreement(
    repository: Repository, columns: Sequence[str], folder: Folder, role: str, shard: Shard
) -> str | None:
    """How a folder whose files are each sound differs from its shard's record."""
    if role == "rows":
        counts = RowCounts(columns)
        for batch in ShardReader(repository, shard.as_ingested).batches():
            counts.add(batch)
            tick(0)
        found = counts.shard({})
        if found.contents != (shard.remains or shard.contents):
            return "does not hold the rows that were ingested"
        counted = len(folder.arrays["features"]) == shard.rows and (
            shard.is_tagged or found.states == shard.states
        )
    elif role == "tags":
        counted = count_states(folder) == shard.states
    else:
        state = role.removeprefix("summary:")
        counted = repository.load(folder.path, Summary).rows == shard.states[state]
    return None if counted else "does not hold as many rows as its record says"


def _repairs(
    repository: Repository, damaged: Mapping[str, Owner], mended: set[str], catalogue: Catalogue
) -> Change:
    """Each record's repair. The folders that this deals with are added to `mended`."""
    change: Change = {}
    for path, owner in damaged.items():
        record = catalogue[owner.table].get(owner.key)
        if record and record.owned().get(owner.role) == path:
            if not (one := record.repaired(owner, repository, catalogue)):
                continue
            change = combine(change, one)
            catalogue = replace(catalogue.after(one), version=catalogue.version)
        mended.add(path)
    return change
