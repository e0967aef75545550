"""A path or a URL as a seekable binary file."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from lifestream_storage.backends.urls import connect, is_http, is_url
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from obstore.store import ObjectStore


class File:
    """One file, which can be opened any number of times."""

    def __init__(self, location: str) -> None:
        self.label = location
        self.path = None if is_url(location) else Path(location)
        """Where the bytes lie on this machine, if they do."""
        if self.path is None:
            self._store, self._key = connect(location)
            self.size = self._store.head(self._key)["size"]
            if self.size and is_http(location) and not self._serves_ranges():
                self.path = self._download()
        else:
            self.size = self.path.stat().st_size
        if not self.size:
            raise InputError(
                f"{location} is empty. If it is still being written, run again when it is "
                "complete; otherwise export it again."
            )

    def open(self, buffer_size: int = 1 << 20) -> BinaryIO:
        if self.path is not None:
            return self.path.open("rb")
        return io.BufferedReader(_Ranges(self._store, self._key, self.size, buffer_size))

    def _serves_ranges(self) -> bool:
        from obstore.exceptions import BaseError

        try:
            self._store.get_range(self._key, start=0, end=1)
        except BaseError:
            return False
        return True

    def _download(self) -> Path:
        descriptor, name = tempfile.mkstemp(prefix="lifestream-")
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as copy:
            for piece in self._store.get(self._key).stream():
                copy.write(piece)
        return Path(name)


class _Ranges(io.RawIOBase):
    """A remote object, fetched at least `window` bytes at a time.

    A `BufferedReader` alone would not do: text is read through `read1`, which passes each small
    read straight on.
    """

    def __init__(self, store: ObjectStore, key: str, size: int, window: int) -> None:
        self._store, self._key, self._size, self._window = store, key, size, window
        self._position = self._held_from = 0
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        if start >= self._size:
            return 0
        if not 0 <= start - self._held_from < len(self._held):
            end = min(start + max(len(buffer), self._window), self._size)
            self._held = memoryview(self._store.get_range(self._key, start=start, end=end))
            self._held_from = start
        data = self._held[start - self._held_from :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
