"""Deleting the uncommitted folders of work that fails, so that it leaves the store as it was."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from lifestream.compute.progress import Advance
from lifestream.pipeline.context import Context
from lifestream_storage.errors import StoreError
from lifestream_storage.format.repository import Repository

T = TypeVar("T")
Item = TypeVar("Item")


@contextmanager
def discarded_on_error(repository: Repository, folders: Mapping[str, str]) -> Iterator[None]:
    """If the block raises, delete the folders that `folders` names by then."""
    try:
        yield
    except BaseException:
        with suppress(StoreError):
            repository.discard(folders.values())
        raise


def write_all(
    context: Context,
    task: Callable[[Item], T],
    items: Sequence[Item],
    memory: int,
    advance: Advance,
    helpers: int = 0,
) -> list[T]:
    """Run tasks whose results own new `folders`.

    If the store fails one of them, all are deleted, so that a full disk is left as it was found.
    """
    attempt = partial(_attempt, task)
    results = context.compute.map(attempt, items, need=memory, helpers=helpers, advance=advance)
    written = [result for result in results if not isinstance(result, StoreError)]
    for error in results:
        if isinstance(error, StoreError):
            for result in written:
                context.repository.discard(getattr(result, "folders", {}).values())
            raise error
    return written


def _attempt(task: Callable[[Item], T], item: Item) -> T | StoreError:
    try:
        return task(item)
    except StoreError as error:
        return type(error)(*error.args)  # without its frames, which hold blocks of rows
