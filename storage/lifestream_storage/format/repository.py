"""A store as a transactional catalogue over immutable folders."""

from __future__ import annotations

import random
import time
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from lifestream_storage.backends.opening import open_backend
from lifestream_storage.errors import ConflictError, DamagedStoreError, InputError, StoreError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, owned
from lifestream_storage.format.folder import Folder, FolderWriter
from lifestream_storage.format.log import FOLDERS, Log
from lifestream_storage.format.remedies import explained, owners

T = TypeVar("T")

_OWN_FOLDERS = {*FOLDERS, "data", "lost+found"}
_ATTEMPTS = 10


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

    def commit(self, decide: Callable[[Catalogue], Change]) -> Catalogue:
        """Atomically apply `decide(newest catalogue)`, and give the catalogue after it.

        `decide` is called again whenever another writer commits first. It must check that what
        the caller worked from still holds, and raise `ConflictError` if not. Folders that lose
        their record become garbage, for `sweep`.
        """
        while True:
            catalogue = self.read(may_be_new=True)
            change = combine(decide(catalogue))
            if not change:
                return catalogue
            touched = [(table, key) for table, records in change.items() for key in records]
            before = owned(catalogue[table].get(key) for table, key in touched)
            after = owned(change[table][key] for table, key in touched)
            if swept := after & catalogue["garbage"].keys():
                raise ConflictError(f"{min(swept)} was cleaned up before it was committed.")
            retired: Change = {"garbage": {p: {"since": time.time()} for p in before - after}}
            if committed := self.log.append(catalogue, combine(change, retired)):
                self._known = committed
                return committed
            time.sleep(random.uniform(0, 0.02))

    def commit_or_discard(
        self, folders: Iterable[str], decide: Callable[[Catalogue], Change]
    ) -> Catalogue:
        """`commit`, then delete whichever of these new folders were not taken up.

        If the outcome is unknown, they are left for `sweep`.
        """
        try:
            catalogue = self.commit(decide)
        except (ConflictError, ValueError):
            self.discard(folders)
            raise
        self.discard(set(folders) - catalogue.folders())
        return catalogue

    def discard(self, folders: Iterable[str]) -> None:
        """Delete folders that were never committed."""
        for path in folders:
            self.backend.delete_folder(path)

    def new_folder(self, kind: str) -> FolderWriter:
        return FolderWriter(self.backend, f"data/{kind}/{uuid.uuid4().hex}.zarr")

    def folder(self, path: str) -> Folder:
        return Folder(self.backend, path, partial(self._damaged, path))

    def _damaged(self, path: str, key: str, problem: str) -> DamagedStoreError:
        with suppress(StoreError):
            catalogue = self.read(may_be_new=True)
            if owner := owners(catalogue).get(path):
                return explained(catalogue, owner, key, problem)
        return DamagedStoreError(key, problem)

    def retrying(self, step: Callable[[], T]) -> T:
        """Run `step`, and again if another process removed something from under it."""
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
