"""A store as a transactional catalogue over immutable folders."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from lifestream_storage.backends.opening import open_backend
from lifestream_storage.errors import ConflictError, DamagedStoreError, InputError, StoreError
from lifestream_storage.format import codec
from lifestream_storage.format.catalogue import Catalogue, Change, Record, Table, combine, owned
from lifestream_storage.format.folder import Folder, FolderWriter
from lifestream_storage.format.log import FOLDERS, Log
from lifestream_storage.format.migrations import decoded, migrated

T = TypeVar("T")

_OWN_FOLDERS = {*FOLDERS, "data", "lost+found"}
_ATTEMPTS = 10


@dataclass(frozen=True)
class Garbage(Record):
    """A folder that no record owns, by its path."""

    since: float | None = None
    """When it lost its record, in Unix time."""
    fenced: bool = False
    """It was never committed. This record stops its writer from committing it after all."""


GARBAGE = Table("garbage", str, Garbage)


class Repository:
    """Write folders first, then commit records that own them. Readers trust only the records.

    It pickles as its location, so that workers connect with their own credentials.
    """

    def __init__(self, location: str) -> None:
        self.backend = open_backend(location)
        self.location = self.backend.location
        self.log = Log(self.backend)
        self._known = Catalogue()

    def __reduce__(self) -> tuple[Any, ...]:
        return Repository, (self.location,)

    def read(self, *, may_be_new: bool = False) -> Catalogue:
        """The newest catalogue."""
        return migrated(self._read(may_be_new))[0]

    def _read(self, may_be_new: bool) -> Catalogue:
        catalogue = self._known = self.log.catch_up(self._known)
        if not catalogue.version:
            if not may_be_new:
                raise InputError(f"There is no store at {self.location}. `ingest` makes one.")
            names = self.backend.children("")
            if foreign := [n for n in names if n not in _OWN_FOLDERS and not n.startswith(".")]:
                raise InputError(
                    f"{self.location} is not a store, and already holds {foreign[0]!r}. "
                    "Name a new or empty folder."
                )
        return catalogue

    def commit(
        self, decide: Callable[[Catalogue], Change] | Change, new_folders: Collection[str] = ()
    ) -> Catalogue:
        """Atomically apply `decide(newest catalogue)`, and give the catalogue after it.

        `decide` is called again whenever another writer commits first. It must check that what
        the caller worked from still holds, and raise `ConflictError` if not. A change that holds
        whatever the catalogue says may be given as it is.

        Folders that lose their record become garbage, for `sweep`. Those of `new_folders` that
        gain none are deleted, unless an error leaves it unknown whether the commit landed.
        """
        try:
            catalogue = self._commit(decide if callable(decide) else lambda _: decide)
        except (ConflictError, DamagedStoreError, ValueError):
            self.discard(new_folders)
            raise
        if new_folders:
            self.discard(set(new_folders) - catalogue.folders())
        return catalogue

    def _commit(self, decide: Callable[[Catalogue], Change]) -> Catalogue:
        while True:
            catalogue, migration = migrated(self._read(may_be_new=True))
            change = combine(decide(catalogue))
            if not change:
                return catalogue
            before: set[str] = set()
            for table, records in change.items():
                for key, record in records.items():
                    old = catalogue.tables.get(table, {}).get(key, {})
                    before |= owned([old])
                    if record is not None:  # fields that this version does not know are kept
                        records[key] = {**old, **record}
            after = owned(record for records in change.values() for record in records.values())
            if swept := after and after & catalogue[GARBAGE].keys():
                raise ConflictError(f"{min(swept)} was cleaned up before it was committed.")
            retired = GARBAGE.put_all(dict.fromkeys(before - after, Garbage(time.time())))
            if committed := self.log.append(catalogue, combine(migration, change, retired)):
                self._known = committed
                return committed
            time.sleep(random.uniform(0, 0.02))

    def discard(self, folders: Iterable[str]) -> None:
        """Delete folders that were never committed."""
        for path in folders:
            self.backend.delete_folder(path)

    def new_folder(self, kind: str) -> FolderWriter:
        return FolderWriter(self.backend, f"data/{kind}/{uuid.uuid4().hex}.zarr")

    def folder(self, path: str) -> Folder:
        return Folder(self.backend, path, partial(self._damaged, path))

    def save(self, kind: str, value: Any) -> str:
        """Write a dataclass to a new folder, for the caller to commit. Returns its path."""
        arrays: codec.Arrays = {}
        sizes: dict[str, int] = {}
        with self.new_folder(kind) as folder:
            folder.values = codec.to_json(value, arrays)
            for name, (dims, array) in arrays.items():
                # Two parts of one value may use a dimension's name for different lengths.
                shape = zip(dims, array.shape, strict=True)
                names = [
                    dim if sizes.setdefault(dim, n) == n else f"{name}.{dim}" for dim, n in shape
                ]
                folder.append(name, names, array)
        return folder.path

    def load(self, path: str, kind: type[T], *, skip: Collection[str] = ()) -> T:
        """The dataclass in a folder. Fields in `skip` are not read, and take their defaults."""
        folder = self.folder(path)
        values = {name: value for name, value in folder.values.items() if name not in skip}
        arrays = {name: folder[name] for name in folder.arrays if name.split(".")[0] not in skip}
        try:
            return decoded(kind, codec.with_arrays(values, arrays), folder.format)
        except codec.MissingFieldError as error:
            raise StoreError(f"{path} lacks {error}, which this lifestream needs.") from None

    def _damaged(self, path: str, key: str, problem: str) -> DamagedStoreError:
        with suppress(StoreError):
            catalogue = self.read(may_be_new=True)
            if owner := dict(catalogue.owners()).get(path):
                return catalogue.explained(owner, key, problem)
        return DamagedStoreError(key, problem)

    def retrying(self, step: Callable[[], T]) -> T:
        """Run `step`, and run it again if another process changed or deleted what it was using."""
        for attempt in range(_ATTEMPTS - 1):
            try:
                return step()
            except ConflictError:
                pass
            except DamagedStoreError as error:
                folder = "/".join(error.key.split("/")[:3])
                if not folder.startswith("data/") or folder in self.read().folders():
                    raise
            time.sleep(random.uniform(0, 0.05 * attempt))
        return step()
