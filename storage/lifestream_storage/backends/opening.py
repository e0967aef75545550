"""Choosing the backend for a path or a URL."""

from __future__ import annotations

from mmap import mmap

from lifestream_storage.backends.local import LocalBackend, replace_file
from lifestream_storage.backends.protocol import Backend
from lifestream_storage.backends.urls import is_url


def open_backend(location: str) -> Backend:
    location = location.removeprefix("file://")
    if is_url(location):
        from lifestream_storage.backends.object_store import ObjectBackend

        return ObjectBackend(location)
    return LocalBackend(location)


def write_file(location: str, data: bytes | mmap) -> None:
    """Write one small output, at a path or a URL. It appears whole or not at all."""
    if is_url(location):
        folder, _, name = location.rpartition("/")
        open_backend(folder).write(name, data)
    else:
        replace_file(location, data)
