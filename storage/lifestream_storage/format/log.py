"""The numbered log of commits, which alone says what a store holds."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lifestream_storage.backends.protocol import Backend
from lifestream_storage.errors import DamagedStoreError, StoreError
from lifestream_storage.format.catalogue import Catalogue, Change, now
from lifestream_storage.format.documents import encode, verified, with_checksum

CHECKPOINT_EVERY = 32
FOLDERS = LOG, COPIES, CHECKPOINTS = "log", "copies", "checkpoints"

_RESTORE = "Restore it from a backup, or ingest the files into a new store."
_REPAIR = "`lifestream verify --repair` mends it, and nothing is lost."


def key(folder: str, number: int) -> str:
    return f"{folder}/{number:012d}.json"


class Log:
    """`log/` holds the commits. `copies/` and `checkpoints/` can be lost without harm.

    A reader starts from the newest checkpoint and applies the later commits. Every commit since the
    second-newest checkpoint has a copy, so losing one file neither breaks the store nor makes it
    look older than it is.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def catch_up(self, catalogue: Catalogue) -> Catalogue:
        """The newest catalogue, given an earlier one."""
        head = max(self.numbers(COPIES) or self.numbers(LOG) + self.numbers(CHECKPOINTS) or [0])
        if not self._continues(catalogue):
            catalogue = Catalogue()
        if head - catalogue.version >= CHECKPOINT_EVERY // 2:
            catalogue = self._newest_checkpoint(catalogue)
        while True:
            number = catalogue.version + 1
            if number > head and not self._exists(number):
                return catalogue
            catalogue = _applied(catalogue, self._commit(number))

    def append(self, catalogue: Catalogue, change: Change) -> Catalogue | None:
        """Commit `change` directly after `catalogue`. None if another writer got there first."""
        number = catalogue.version + 1
        body = {"commit": number, "id": uuid.uuid4().hex, "time": now(), "change": change}
        # Through JSON and back, so that this process sees just what any other would.
        data = encode(with_checksum(json.loads(encode(body))))
        if not self._backend.create(key(LOG, number), data):
            return None
        catalogue = _applied(catalogue, json.loads(data))
        with suppress(StoreError):  # the commit stands, whatever happens to these
            self._backend.create(key(COPIES, number), data)
            if number % CHECKPOINT_EVERY == 0:
                self._checkpoint(catalogue)
        return catalogue

    def numbers(self, folder: str) -> list[int]:
        names = self._backend.children(folder)
        return [int(name[:12]) for name in names if re.fullmatch(r"\d{12}\.json", name)]

    def damage(self, catalogue: Catalogue) -> Iterator[DamagedStoreError]:
        """The damaged files of the log. All can be mended, since `catalogue` could be read."""
        for folder in FOLDERS:
            whole = folder == LOG
            for number in range(1, catalogue.version + 1) if whole else self.numbers(folder):
                try:
                    self._read(folder, number)
                except FileNotFoundError:
                    if whole:
                        yield DamagedStoreError(key(LOG, number), "is missing", remedy=_REPAIR)
                except DamagedStoreError as error:
                    yield DamagedStoreError(error.key, error.problem, remedy=_REPAIR)

    def mend(self, name: str) -> None:
        """Mend a file that `damage` named."""
        folder, number = name.partition("/")[0], int(name.partition("/")[2][:12])
        if folder == CHECKPOINTS:
            self._backend.delete(name)
            return
        try:
            body = self._commit(number)
        except DamagedStoreError:
            # Only history is lost. The name must stay taken, or a slow writer could commit to it.
            body = {"commit": number, "id": "", "time": now(), "change": None}
        self._backend.write(name, encode(with_checksum(body)))
        self._backend.sync(folder)

    def _continues(self, catalogue: Catalogue) -> bool:
        """False if the store has been deleted or restored since `catalogue` was read."""
        with suppress(DamagedStoreError):
            return not catalogue.version or self._commit(catalogue.version)["id"] == catalogue.id
        return False

    def _exists(self, number: int) -> bool:
        try:
            self._backend.read(key(LOG, number))
        except FileNotFoundError:
            return False
        return True

    def _commit(self, number: int) -> dict[str, Any]:
        problems = []
        for folder in (LOG, COPIES):
            try:
                if (body := self._read(folder, number))["change"] is not None:
                    return body
                problems.append("was lost")
            except FileNotFoundError:
                problems.append("is missing")
            except DamagedStoreError as error:
                problems.append(error.problem)
        raise DamagedStoreError(key(LOG, number), problems[0], remedy=_RESTORE)

    def _read(self, folder: str, number: int) -> dict[str, Any]:
        name = key(folder, number)
        document = verified(name, self._backend.read(name))
        if document["commit"] != number:
            raise DamagedStoreError(name, f"holds commit {document['commit']}")
        return document

    def _newest_checkpoint(self, catalogue: Catalogue) -> Catalogue:
        for number in reversed(self.numbers(CHECKPOINTS)):
            if number > catalogue.version:
                with suppress(FileNotFoundError, DamagedStoreError):
                    body = self._read(CHECKPOINTS, number)
                    return Catalogue(number, body["tables"], body["id"], body["format"])
        return catalogue

    def _checkpoint(self, catalogue: Catalogue) -> None:
        body = {"commit": catalogue.version, "id": catalogue.id, "tables": catalogue.tables}
        self._backend.create(key(CHECKPOINTS, catalogue.version), encode(with_checksum(body)))
        checkpoints = self.numbers(CHECKPOINTS)
        for number in checkpoints[:-2]:
            self._backend.delete(key(CHECKPOINTS, number))
        for number in self.numbers(COPIES) if len(checkpoints) > 1 else ():
            if number <= checkpoints[-2]:
                self._backend.delete(key(COPIES, number))


def _applied(catalogue: Catalogue, commit: dict[str, Any]) -> Catalogue:
    return replace(catalogue.after(commit["change"]), id=commit["id"], format=commit["format"])
