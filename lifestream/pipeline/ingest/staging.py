"""The ingest task: one input, read and written under a fresh name, but not yet committed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from lifestream.compute.progress import Advance, tick
from lifestream.compute.runner import Compute
from lifestream.core.summarising.precision import Precision
from lifestream.pipeline.context import Context
from lifestream.pipeline.ingest.early_moments import EarlyMoments
from lifestream.pipeline.records.tables import KeysRecord, MomentsRecord
from lifestream_storage.ahead import ahead
from lifestream_storage.batch import Batch
from lifestream_storage.errors import StoreError
from lifestream_storage.format.deliveries import Delivery
from lifestream_storage.format.identity import Identity
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.row_keys import Hashed, RowHasher, write_keys
from lifestream_storage.format.shards import Shard, write_shard
from lifestream_storage.reading import Table
from lifestream_storage.roles import Roles

T = TypeVar("T")
Item = TypeVar("Item")

BLOCKS_HELD = 12
"""By a file's reader and the writer behind it."""
HELPERS = 3
"""The threads beside a task that reads ahead. They decode, convert and write."""
_PROBES = 1024
"""The keys of an input that are looked up. Its smallest are a random sample."""
_LEAST_BLOCK, _USUAL_BLOCK = 4 << 20, 32 << 20


def block_size(compute: Compute) -> tuple[int, int]:
    """The bytes in which to read users' files, and the memory that such a task then takes."""
    share = compute.budget.share(BLOCKS_HELD * _LEAST_BLOCK)
    block_bytes = min(share.each // BLOCKS_HELD, _USUAL_BLOCK)
    return block_bytes, BLOCKS_HELD * block_bytes


def has_spare_cores(compute: Compute, tasks: int) -> bool:
    """Whether so few tasks leave cores idle, on which they could read ahead."""
    return tasks < compute.budget.threads


@dataclass(frozen=True)
class Reading:
    """How inputs are read."""

    roles: Roles
    drop_nonfinite: bool = False
    decimal: str | None = None
    block_bytes: int = 32 << 20
    drop_unlabelled: bool = False
    read_ahead: bool = False
    precision: Precision | None = None
    """With one, a large input's moments are formed as it is stored."""

    def open(self, source: Any) -> Table:
        return Table(
            source,
            self.roles,
            drop_nonfinite=self.drop_nonfinite,
            drop_unlabelled=self.drop_unlabelled,
            decimal=self.decimal,
            block_bytes=self.block_bytes,
            read_ahead=self.read_ahead,
        )


@dataclass(frozen=True)
class Staged:
    shard: Shard
    roles: Roles
    """As the input was read, with its features."""
    classes: list[str]
    notes: list[str] = field(default_factory=list)
    keys: KeysRecord | None = None
    """A summary file has none."""
    hashed: Hashed | None = None
    """With only the keys that are to be looked up in the store."""
    grown: Delivery | None = None
    """The whole file, if `shard` holds only the rows that were appended to it."""
    moments: Sequence[MomentsRecord] = ()

    @property
    def folders(self) -> dict[str, str]:
        cached = {f"moments:{one.state}": one.folders["summary"] for one in self.moments}
        return self.shard.folders | (self.keys.folders if self.keys else {}) | cached


class NotGrownError(Exception):
    """A file is not its last delivery with more rows after it."""


class NewRows:
    """A table's batches, less the rows of the `earlier` delivery that it must begin with."""

    def __init__(self, table: Table, earlier: Delivery | None) -> None:
        self.table, self._earlier = table, earlier

    def batches(self) -> Iterator[Batch]:
        earlier, rows = self._earlier, 0
        self._whole = Identity(self.table.roles.features or ())
        for batch in self.table.batches():
            if earlier:
                known, rows = earlier.rows - rows, rows + len(batch)
                if known > 0:
                    self._whole.add(batch.take(slice(known)))
                    if rows >= earlier.rows and self._whole.contents != earlier.contents:
                        raise NotGrownError
                    batch = batch.take(slice(known, None))
                self._whole.add(batch)
            if len(batch):
                yield batch
        if earlier and rows <= earlier.rows:
            raise NotGrownError

    def counted(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Hash those batches as the task takes them, which another thread may have read."""
        self._hasher = RowHasher()
        for batch in ticked(batches):
            self._hasher.add(batch)
            yield batch

    def staged(self, repository: Repository, shard: Shard, classes: list[str]) -> Staged:
        """Complete the shard that was written from these batches, and write its keys."""
        table, earlier, hashed = self.table, self._earlier, self._hasher.finish()
        try:
            keys = keys_record(repository, hashed)
        except StoreError:
            repository.discard(shard.folders.values())
            raise
        dropped = max(table.dropped - (earlier.dropped if earlier else 0), 0)
        grown = earlier and Delivery(self._whole.contents, earlier.rows + shard.rows, table.dropped)
        hashed = replace(hashed, keys=hashed.keys[:_PROBES].copy())
        shard = replace(
            shard,
            dropped=dropped,
            gaps=table.gaps if dropped else {},
            offset=earlier.rows if earlier else 0,
        )
        return Staged(shard, table.roles, classes, list(table.notes), keys, hashed, grown)


def stage_rows(
    repository: Repository, reading: Reading, source: Any, earlier: Delivery | None
) -> Staged:
    rows = NewRows(reading.open(source), earlier)
    features = rows.table.roles.features or ()
    early = EarlyMoments(reading.precision)
    watched = early.watch(rows.batches())
    with closing(
        ahead(watched) if reading.read_ahead and reading.precision else watched
    ) as batches:
        staged = rows.staged(repository, *write_shard(repository, features, rows.counted(batches)))
    try:
        return replace(staged, moments=early.save(repository, staged.shard, len(features)))
    except StoreError:
        repository.discard(staged.folders.values())
        raise


def keys_record(repository: Repository, hashed: Hashed) -> KeysRecord:
    """Write the keys to a new folder, and return the record that owns it."""
    return KeysRecord(
        size=len(hashed.keys),
        share=hashed.share,
        pairs=hashed.pairs,
        digest=hashed.digest,
        folders={"keys": write_keys(repository, [hashed.keys])},
    )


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
    results = context.compute.map(
        partial(_attempt, task),
        items,
        need=memory,
        helpers=helpers,
        advance=advance,
        size=lambda item: 0,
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


def ticked(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Report progress. Only the task's own thread can."""
    for batch in batches:
        tick(len(batch))
        yield batch
