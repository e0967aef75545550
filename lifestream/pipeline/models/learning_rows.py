"""A store's labelled rows as a predictor learns from them, and the sums that spare it old ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import TypeVar

import numpy as np

from lifestream.adapt.prediction.examples import Block, Reading, sampled_block
from lifestream.adapt.prediction.learning import Reader, Sums
from lifestream.compute.budget import MB
from lifestream.compute.progress import tick
from lifestream.heldout.metrics import Task
from lifestream.heldout.rows import positions
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.moments.spans import Span, divide, length
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream.pipeline.records.tables import PREDICTOR_SUMS, PredictorSumsRecord
from lifestream_storage.batch import Labels
from lifestream_storage.errors import DamagedStoreError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS

T = TypeVar("T")

_FEWEST_ROWS, _MOST_ROWS = 2**15, 2**21
"""The rows that are worth a task, and the most that a lost worker should cost."""


@dataclass(frozen=True, eq=False)
class StoredRows:
    """The `Source` of some shards of each state. Dask reads them, and returns only sums."""

    context: Context
    catalogue: Catalogue
    model: Model
    rows: Selection
    task: Task
    names: Sequence[str]

    def total(self, term: Callable[[Iterable[Block]], T]) -> T:
        compute, shards = self.context.compute, self.catalogue[SHARDS]
        wanted: dict[int, dict[str, int]] = {}
        for number, name in enumerate(self.names):
            for shard in self.rows.get(name, ()):
                wanted.setdefault(shard, {})[name] = number
        if not wanted:
            return term(())
        chosen = [shards[number] for number in sorted(wanted)]
        rows = sum(shard.rows for shard in chosen)
        need = min(100 * MB + 32 * rows * len(self.model.encoder.fill), 300 * MB)
        count = min(compute.slots(need), max(rows // _FEWEST_ROWS, 1))
        partitions = divide(chosen, max(count, rows // _MOST_ROWS) if compute.cluster else count)
        reading = Reading(self.model.feature_map, self.model.bounds)
        blocks = partial(_blocks, self.context.repository, reading, self.task, wanted)
        with compute.progress("Learning the predictor", rows) as advance:
            task = partial(_applied, term, blocks)
            return compute.reduce(task, [partitions], need=need, advance=advance, size=length)[0]


def _applied(
    term: Callable[[Iterable[Block]], T],
    blocks: Callable[[Sequence[Span]], Iterable[Block]],
    partition: Sequence[Span],
) -> T:
    return term(blocks(partition))


def _blocks(
    repository: Repository,
    reading: Reading,
    task: Task,
    wanted: Mapping[int, Mapping[str, int]],
    partition: Sequence[Span],
) -> Iterator[Block]:
    """`wanted` holds, for each shard, the number of each state whose rows are to be read."""
    for shard, start, stop in partition:
        numbers = wanted[shard.number]
        if not shard.has_rows:
            for name, number in numbers.items() if start == 0 else ():
                summary = read_summary(repository, [shard.folders[f"summary:{name}"]])
                yield sampled_block(reading.feature_map.summary(summary), task, number)
            continue
        only = None if len(numbers) == len(shard.states) else numbers
        for batch in ShardReader(repository, shard, any_order=True).batches(
            start, stop, states=only
        ):
            assert batch.state is not None
            states = np.array([numbers.get(name, -1) for name in batch.state.names])
            states, y = np.where(batch.labelled, states[batch.state.codes], -1), batch.target
            if isinstance(y, Labels):
                y = np.append(positions(y.names, task.classes), 0)[y.codes]
            elif y is not None:
                y = np.nan_to_num(y)
            yield from reading.blocks(
                batch.features, np.asarray(y), states, np.where(states < 0, 0.0, 1.0)
            )
            tick(len(batch))


def earlier_sums(
    context: Context, catalogue: Catalogue, model: Model, rows: Selection
) -> tuple[Sums, Reader] | None:
    """The stored sums, if they are of these features and some of these rows; and the other rows."""
    record = catalogue[PREDICTOR_SUMS]
    if not record or record.features != _features(model):
        return None
    if row_status.without(record.shards, rows):
        return None
    try:
        sums = context.repository.load(record.folders["sums"], Sums)
    except DamagedStoreError:
        return None
    unread = row_status.without(rows, record.shards)
    return sums, partial(StoredRows, context, catalogue, model, unread)


def saved_sums(
    repository: Repository, sums: Sums, model: Model, rows: Selection
) -> PredictorSumsRecord:
    shards = {name: list(rows[name]) for name in sums.names}
    folders = {"sums": repository.save("moments", sums)}
    return PredictorSumsRecord(folders=folders, shards=shards, features=_features(model))


def _features(model: Model) -> str:
    """What the features are. The values that fill gaps may move without changing that."""
    feature_map = model.feature_map
    if not feature_map.by_column:
        return feature_map.identity
    return sha256(repr(model.encoder.categories).encode(errors="replace")).hexdigest()[:32]
