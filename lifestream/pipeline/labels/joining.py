"""Finding the stored rows that labels belong to, without reading the whole store.

A row is known by a hash of some of its parts: its key, state, sequence, time or features. The row
index and the shards' time ranges say which shards could hold it, and only those are read.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.pipeline.labels.stored import Numbers, Values, as_values
from lifestream_storage.batch import Batch
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.row_keys import Keys, identities
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import Shard

PARTS = "key", "state", "sequence", "time"
"""The parts of a batch that name a row."""


@dataclass(frozen=True, eq=False)
class LabelSet:
    """Labels, each with what names its row. Parts that their file lacked are None."""

    by: tuple[str, ...]
    """The parts that `ids` hash."""
    ids: Keys = axes("label")
    arrival: NDArray[np.int64] = axes("label")
    """Ascending with the order in which the labels came."""
    key: NDArray[Any] | None = axes("label", default=None)
    state: NDArray[Any] | None = axes("label", default=None)
    time: NDArray[Any] | None = axes("label", default=None)
    classes: Values | None = axes("label", default=None)
    numbers: Values | None = axes("label", "target", default=None)

    @property
    def values(self) -> Values:
        return cast(Values, self.classes if self.numbers is None else self.numbers)

    @staticmethod
    def of(batch: Batch, by: Sequence[str]) -> LabelSet:
        assert batch.target is not None
        keys = batch.key.fill_null("").to_numpy(False) if "key" in by and batch.key else None
        state = as_values(batch.state) if "state" in by and batch.state else None
        time = batch.time if "time" in by else None
        ids, arrival = identities(batch, by), np.zeros(len(batch), np.int64)
        values = as_values(batch.target)
        target = (values, None) if values.dtype == object else (None, values)
        return LabelSet(tuple(by), ids, arrival, keys, state, time, *target)

    @staticmethod
    def joined(sets: Sequence[LabelSet]) -> LabelSet:
        arrays: Any = {n: np.concatenate([getattr(s, n) for s in sets]) for n in sets[0]._arrays}
        return replace(sets[0], **arrays)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, rows: Any) -> LabelSet:
        return replace(self, **{name: array[rows] for name, array in self._arrays.items()})

    @property
    def _arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def names(self) -> list[str]:
        """Each label's state, key and time, as a user would look them up."""
        time: Any = self.time
        if time is not None and time.dtype.kind == "M":
            time = np.datetime_as_string(time, "auto")
        parts = [part for part in (self.state, self.key, time) if part is not None]
        return [" ".join(map(str, row)) for row in zip(*parts, strict=True)]


class Pairs(NamedTuple):
    """Every stored row that agrees with an input's row: the input's, its shard, its place there."""

    inputs: Numbers
    shards: Numbers
    rows: Numbers

    def where(self, kept: Any) -> Pairs:
        return Pairs(*(part[kept] for part in self))

    def per_input(self, length: int) -> Numbers:
        return np.bincount(self.inputs, minlength=length)

    def by_shard(self) -> Iterator[tuple[int, Pairs]]:
        for number in np.unique(self.shards).tolist():
            yield number, self.where(self.shards == number)


def parts_of(batch: Batch) -> tuple[str, ...]:
    return tuple(part for part in PARTS if getattr(batch, part) is not None)


def scanned(reader: ShardReader, by: Collection[str]) -> Iterator[Batch]:
    """All a shard's rows, with their features and keys only if those are among these parts."""
    if "features" in by:
        return reader.batches(keys="key" in by)
    return reader.without_features(keys="key" in by)


def pair(
    repository: Repository,
    shards: Iterable[Shard],
    by: Sequence[str],
    ids: Keys,
    *,
    in_order: bool = False,
) -> Pairs:
    """The rows of these shards that have these `identities`.

    With `in_order`, the nth of several equal rows goes with the nth such row of the input alone.
    """
    import pandas as pd

    wanted, hits = pd.DataFrame({"id": ids, "input": np.arange(len(ids))}), []
    for shard in shards:
        for batch in scanned(ShardReader(repository, shard.as_ingested), by):
            if any(getattr(batch, part) is None for part in by):
                break
            stored = pd.DataFrame({"id": identities(batch, by), "shard": shard.number})
            stored["row"] = batch.places + np.arange(len(batch))
            hits.append(stored[stored["id"].isin(ids)])
    if not hits:
        return Pairs(*np.empty((3, 0), np.intp))
    stored = pd.concat(hits, ignore_index=True)
    stored["turn"] = stored.groupby("id").cumcount()
    if in_order:
        wanted["turn"] = wanted.groupby("id").cumcount()
    else:  # two rows show that a key is ambiguous, and all could make a huge product
        stored = stored[stored.pop("turn") < 2]
    return Pairs(*wanted.merge(stored)[["input", "shard", "row"]].to_numpy(np.intp).T)


def within_times(shards: Iterable[Shard], times: NDArray[Any]) -> list[Shard]:
    """The shards whose time range holds one of these times."""
    ordered = np.sort(times.view(np.int64) if times.dtype.kind == "M" else times)
    timed = [shard for shard in shards if shard.time_range]
    first, last = np.reshape([shard.time_range or [] for shard in timed], (-1, 2)).T
    holds = ordered.searchsorted(last, "right") > ordered.searchsorted(first)
    return [timed[i] for i in np.flatnonzero(holds)]
