"""The ingest task: one input, read and written under a fresh name, but not yet committed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from lifestream.compute.progress import Advance, tick
from lifestream.compute.runner import Compute
from lifestream.pipeline.context import Context
from lifestream_storage.batch import Batch
from lifestream_storage.errors import StoreError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard, write_shard
from lifestream_storage.reading import Table
from lifestream_storage.roles import Roles

T = TypeVar("T")
Item = TypeVar("Item")

BLOCKS_HELD = 12
"""By a file's reader and the writer behind it."""
_LEAST_BLOCK, _USUAL_BLOCK = 4 << 20, 32 << 20


def block_size(compute: Compute) -> tuple[int, int]:
    """The bytes in which to read users' files, and the memory that such a task then takes."""
    share = compute.budget.share(BLOCKS_HELD * _LEAST_BLOCK)
    block_bytes = min(share.each // BLOCKS_HELD, _USUAL_BLOCK)
    return block_bytes, BLOCKS_HELD * block_bytes


@dataclass(frozen=True)
class Reading:
    """How inputs are read."""

    roles: Roles
    drop_nonfinite: bool = False
    decimal: str | None = None
    block_bytes: int = 32 << 20

    def open(self, source: Any) -> Table:
        return Table(
            source,
            self.roles,
            drop_nonfinite=self.drop_nonfinite,
            decimal=self.decimal,
            block_bytes=self.block_bytes,
        )


@dataclass(frozen=True)
class Staged:
    shard: Shard
    roles: Roles
    """As the input was read, with its features."""
    classes: list[str]
    notes: list[str] = field(default_factory=list)

    @property
    def folders(self) -> dict[str, str]:
        return self.shard.folders


def stage_rows(repository: Repository, reading: Reading, source: Any) -> Staged:
    table = reading.open(source)
    shard, classes = write_shard(repository, table.roles.features or (), ticked(table))
    return Staged(replace(shard, dropped=table.dropped), table.roles, classes, list(table.notes))


def write_all(
    context: Context,
    task: Callable[[Item], T],
    items: Sequence[Item],
    memory: int,
    advance: Advance,
) -> list[T]:
    """Run tasks whose results own new `folders`.

    If the store fails one of them, all are deleted, so that a full disk is left as it was found.
    """
    results = context.compute.map(
        partial(_attempt, task), items, need=memory, advance=advance, size=lambda item: 0
    )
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


def ticked(table: Table) -> Iterator[Batch]:
    for batch in table.batches():
        tick(len(batch))
        yield batch
