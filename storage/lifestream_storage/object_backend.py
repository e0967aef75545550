"""The backend for S3-compatible object stores."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, NotSupportedError

from lifestream_storage.backend import Entry
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.remote import connect

_CREATE_ATTEMPTS = 4


class ObjectBackend:
    """Transient errors are retried, and listings paged, by obstore."""

    def __init__(self, url: str) -> None:
        self.location = url.rstrip("/")
        self._store, self._prefix = connect(url)
        self._conditional = False

    def read(self, key: str) -> bytes:
        with self._reported("read", key) as path:
            return bytes(self._store.get(path).bytes())

    def read_into(self, key: str, *buffers: memoryview) -> int:
        with self._reported("read", key) as path:
            rest = memoryview(self._store.get(path).bytes())
        size = len(rest)
        for buffer in buffers:
            part, rest = rest[: len(buffer)], rest[len(buffer) :]
            buffer[: len(part)] = part
        return size

    def write(self, key: str, *parts: Any) -> None:
        with self._reported("write", key) as path:
            self._store.put(path, b"".join(parts), use_multipart=False)

    def sync(self, folder: str) -> None:
        """A put is durable when it returns."""

    def create(self, key: str, data: bytes) -> bool:
        self._require_conditional_puts()
        for _ in range(_CREATE_ATTEMPTS):
            try:
                with self._reported("write", key) as path:
                    self._store.put(path, data, mode="create", use_multipart=False)
                return True
            except StoreError as error:
                failure = error
            # Even "already exists" may be our own put, retried after its answer was lost.
            with suppress(FileNotFoundError):
                return self.read(key) == data
        raise failure

    def children(self, folder: str) -> list[str]:
        with self._reported("list", folder) as path:
            listing = self._store.list_with_delimiter(path or None)
        paths = [*listing["common_prefixes"], *(item["path"] for item in listing["objects"])]
        return sorted(found.rpartition("/")[2] for found in paths if found != path)

    def walk(self, folder: str) -> Iterator[Entry]:
        with self._reported("list", folder) as path:
            for page in self._store.list(path):
                for item in page:
                    key = item["path"].removeprefix(self._prefix).lstrip("/")
                    yield Entry(key, item["size"], item["last_modified"].timestamp())

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._reported("delete", key) as path:
            self._store.delete(path)

    def delete_folder(self, folder: str) -> None:
        paths = [self._path(entry.key) for entry in self.walk(folder)]
        with suppress(FileNotFoundError), self._reported("delete", folder):
            self._store.delete(paths)

    def prune(self) -> None:
        """Object stores have no empty folders."""

    def _require_conditional_puts(self) -> None:
        """Some servers ignore the condition, and would let two writers both win."""
        if self._conditional:
            return
        key = f"log/.{uuid.uuid4().hex}.tmp"
        self.write(key, b"")
        with self._reported("write", key) as path:
            try:
                self._store.put(path, b"", mode="create")
            except AlreadyExistsError:
                self._conditional = True
            except BaseError as error:
                if not isinstance(error, NotSupportedError) and "NotImplemented" not in str(error):
                    raise
            finally:
                self.delete(key)
        if not self._conditional:
            raise InputError(
                f"{self.location} does not honour conditional puts (If-None-Match), without "
                "which two writers could overwrite each other. Use a server that does."
            )

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    @contextmanager
    def _reported(self, action: str, key: str) -> Iterator[str]:
        try:
            yield self._path(key)
        except (BaseError, OSError) as error:
            if isinstance(error, FileNotFoundError) and action in ("read", "delete"):
                raise
            reason = str(error).partition("\n\nDebug source")[0]
            raise StoreError(f"Cannot {action} {self.location}/{key}: {reason}") from error
