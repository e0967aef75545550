"""Batches and stored rows, as an alignment learns from them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from lifestream.adapt.aligning.rows import Block, Blocks
from lifestream.core.arrays import Array
from lifestream.core.features.encoding import Encoding
from lifestream.core.moments import Moments
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.cache import read_summary
from lifestream.pipeline.moments.spans import Span, divide
from lifestream.pipeline.streaming import ticked
from lifestream_storage.batch import Batch, Labels
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import Shard
from lifestream_storage.messages import Message, Option

T = TypeVar("T")
TASK_MEMORY = 250 << 20
"""For the states' samples, twice over while they merge, and a block of rows."""


@dataclass(frozen=True)
class Weighing:
    """How a batch becomes blocks: which rows are learned from, and with what target."""

    control: str | None = None
    classes: tuple[str, ...] = ()
    targets: int = 0
    timed: bool = False
    """Whether the time follows the features, as their run order."""

    def blocks(self, batch: Batch, states: Collection[str] | None) -> Blocks:
        assert batch.state is not None
        whole, codes = self.block(batch), batch.state.codes
        order = np.argsort(codes, stable=True)
        for rows in (
            np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else ()
        ):
            name = batch.state.names[codes[rows[0]]]
            if states is None or name in states:
                yield name, whole if len(rows) == len(whole) else whole[rows]

    def block(self, batch: Batch) -> Block:
        rows, target = with_time(batch) if self.timed else batch.features, batch.target
        if self.control is not None or self.classes:
            places = {name: i for i, name in enumerate(self.classes or [self.control])}
            numbers = np.full(len(rows), -1.0)
            if isinstance(target, Labels):
                numbers = np.array([*(places.get(name, -1.0) for name in target.names), -1.0])
                numbers = numbers[target.codes]  # the code of no label is -1
            return Block.of(rows, numbers >= 0, numbers[:, None] if self.classes else None)
        if not self.targets:
            return Block.of(rows)
        if isinstance(target, np.ndarray):
            return Block.of(rows, batch.labelled, np.nan_to_num(target))
        return Block.of(rows, np.zeros(len(rows)), np.zeros((len(rows), self.targets)))


def with_time(batch: Batch) -> Array:
    """The features, followed by the time as a number. Dates count in seconds."""
    if (time := batch.time) is None:
        raise InputError(Message(Option("order_column"), " names a time that some rows lack."))
    numbers = time.astype(np.int64) / 1e9 if time.dtype.kind == "M" else time
    return np.hstack([batch.features, numbers[:, None]], dtype=float)


@dataclass(frozen=True)
class StoredRows:
    """Some of the store's rows, as an alignment's `Source`."""

    context: Context
    shards: Mapping[int, Shard]
    rows: Mapping[str, Sequence[int]]
    """The shards of each state."""
    weighing: Weighing
    encoding: Encoding | None = field(repr=False)

    def total(self, task: Callable[[Blocks], T], states: Collection[str] | None = None) -> T:
        wanted: dict[int, set[str]] = {}
        for name in self.rows if states is None else states:
            for number in self.rows[name]:
                wanted.setdefault(number, set()).add(name)
        compute, shards = self.context.compute, [self.shards[number] for number in sorted(wanted)]
        read = partial(_read, self.context.repository, self.weighing, self.encoding, wanted, task)
        with compute.progress("Aligning states", None) as advance:
            spans = divide(shards, compute.slots(TASK_MEMORY))
            totals: list[T] = compute.reduce(read, [spans], need=TASK_MEMORY, advance=advance)
        return totals[0]


def _read(
    repository: Repository,
    weighing: Weighing,
    encoding: Encoding | None,
    wanted: Mapping[int, Collection[str]],
    task: Callable[[Blocks], T],
    spans: Sequence[Span],
) -> T:
    def blocks() -> Blocks:
        for shard, start, stop in spans:
            states = wanted[shard.number]
            if shard.has_rows:
                reader = ShardReader(repository, shard, any_order=True)
                for batch in ticked(reader.batches(start, stop, states=states)):
                    yield from weighing.blocks(batch, states)
            elif not start:
                for name in states:
                    summary = read_summary(repository, [shard.folders[f"summary:{name}"]])
                    for batch, weights in _stand_ins(summary.moments, encoding):
                        block = weighing.block(batch)
                        yield (
                            name,
                            replace(
                                block, weights=block.weights * weights, size=round(weights.sum())
                            ),
                        )

    return task(blocks())


def _stand_ins(moments: Moments, encoding: Encoding | None) -> Iterator[tuple[Batch, np.ndarray]]:
    """For each class, weighted rows that have its mean and the classes' common covariance.

    A column gets back the variance that filling its gaps took. Categories are given as gaps.
    """
    width, targets = moments.n_columns, moments.n_targets
    categories = [category.column for category in encoding.categories] if encoding else []
    used = [*range(width), *range(moments.n_features, moments.n_features + targets)]
    covariance = moments.scatter[np.ix_(used, used)] / moments.count
    scale = np.sqrt(np.maximum(covariance.diagonal(), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(covariance / scale / scale[:, None])
    steps = (scale[:, None] * vectors * np.sqrt(values.clip(0) * len(used))).T
    observed = 1 - moments.missing() / moments.count
    steps[:, :width] /= np.sqrt(np.where(observed > 1e-6, observed, np.nan))
    for i, count in enumerate(moments.counts):
        rows = moments.means[i, used] + np.vstack([steps, -steps])
        rows[:, categories] = np.nan
        labels = (
            Labels(np.full(len(rows), i, np.int32), moments.classes) if moments.classes else None
        )
        batch = Batch(rows[:, :width], target=rows[:, width:] if targets else labels)
        yield batch, np.full(len(rows), count / len(rows))
