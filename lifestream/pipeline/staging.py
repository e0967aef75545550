"""The ingest task: one input, read and written under a fresh name, but not yet committed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from lifestream.pipeline.compute import Compute
from lifestream.pipeline.progress import tick
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table
from lifestream_storage.repository import Repository
from lifestream_storage.roles import Roles
from lifestream_storage.shards import Shard, write_shard

_BLOCKS_HELD = 12
"""By a file's reader and the writer behind it."""
_LEAST_BLOCK, _USUAL_BLOCK = 4 << 20, 32 << 20


def block_size(compute: Compute) -> tuple[int, int]:
    """The bytes in which to read users' files, and the memory that such a task then takes."""
    share = compute.budget.share(_BLOCKS_HELD * _LEAST_BLOCK)
    block_bytes = min(share.each // _BLOCKS_HELD, _USUAL_BLOCK)
    return block_bytes, _BLOCKS_HELD * block_bytes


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


def stage(repository: Repository, reading: Reading, source: Any) -> Staged | InputError:
    """A fault of the input is returned and not raised, so that the other inputs go on."""
    try:
        table = reading.open(source)
        shard, classes = write_shard(repository, table.roles.features or (), ticked(table))
    except InputError as error:
        return InputError(str(error))  # without its frames, which hold blocks of rows
    return Staged(replace(shard, dropped=table.dropped), table.roles, classes, list(table.notes))


def ticked(table: Table) -> Iterator[Batch]:
    for batch in table.batches():
        tick(len(batch))
        yield batch
