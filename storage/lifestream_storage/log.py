"""The numbered log of commits, which alone says what a store holds."""

from __future__ import annotations

import json
import re
import uuid
from contextlib import suppress

from lifestream_storage.backend import Backend
from lifestream_storage.catalogue import Catalogue, Change, now
from lifestream_storage.errors import DamagedStoreError, StoreError
from lifestream_storage.seal import encode, seal, unseal

CHECKPOINT_EVERY = 32


def key(folder: str, number: int) -> str:
    return f"{folder}/{number:012d}.json"


class Log:
    """`log/` holds the commits. `checkpoints/` and `heads/` can be lost without harm.

    A checkpoint spares readers the commits up to it. A head is an empty file that witnesses the
    newest commit, so that losing that commit cannot pass for an older store.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def catch_up(self, catalogue: Catalogue) -> Catalogue:
        """The newest catalogue, given an earlier one."""
        head = max(self.numbers("heads"), default=0)
        if head < catalogue.version or not head:
            head = max(self.numbers("log"), default=0)
        if head < catalogue.version:
            catalogue = Catalogue()  # the store was deleted, and perhaps begun again
        if head - catalogue.version >= CHECKPOINT_EVERY // 2:
            catalogue = self._newest_checkpoint(catalogue)
        while True:
            try:
                catalogue = catalogue.after(self.commit(catalogue.version + 1))
            except FileNotFoundError:
                if catalogue.version < head:
                    missing = key("log", catalogue.version + 1)
                    raise DamagedStoreError(missing, "is missing") from None
                return catalogue

    def append(self, catalogue: Catalogue, change: Change) -> Catalogue | None:
        """Commit `change` directly after `catalogue`. None if another writer got there first."""
        number = catalogue.version + 1
        body = {"commit": number, "id": uuid.uuid4().hex, "time": now(), "change": change}
        # Through JSON and back, so that this process sees just what any other would.
        body = json.loads(encode(body))
        if not self._backend.create(key("log", number), encode(seal(body))):
            return None
        catalogue = catalogue.after(body["change"])
        with suppress(StoreError):  # the commit stands, whatever happens to these
            self._backend.write(key("heads", number))
            self._keep_newest("heads", 1)
            if number % CHECKPOINT_EVERY == 0:
                checkpoint = seal({"commit": number, "tables": catalogue.tables})
                self._backend.create(key("checkpoints", number), encode(checkpoint))
                self._keep_newest("checkpoints", 2)
        return catalogue

    def commit(self, number: int) -> Change:
        return self._read("log", number, "change")

    def checkpoint(self, number: int) -> Catalogue:
        return Catalogue(number, self._read("checkpoints", number, "tables"))  # type: ignore[arg-type]

    def numbers(self, folder: str) -> list[int]:
        names = self._backend.children(folder)
        return [int(name[:12]) for name in names if re.fullmatch(r"\d{12}\.json", name)]

    def _read(self, folder: str, number: int, part: str) -> Change:
        name = key(folder, number)
        document = unseal(name, self._backend.read(name))
        if document["commit"] != number:
            raise DamagedStoreError(name, f"holds commit {document['commit']}")
        return document[part]

    def _newest_checkpoint(self, catalogue: Catalogue) -> Catalogue:
        for number in reversed(self.numbers("checkpoints")):
            if number > catalogue.version:
                with suppress(FileNotFoundError, DamagedStoreError):
                    return self.checkpoint(number)
        return catalogue

    def _keep_newest(self, folder: str, count: int) -> None:
        for number in self.numbers(folder)[:-count]:
            self._backend.delete(key(folder, number))
