"""The labels of stored rows: reading them, and changing them.

A shard's rows are never written again for their labels. The shard gains a folder "labels" with
the current target of every row, which readers take in place of the one that the rows came with.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.batch import Batch, Labels
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SCANNED_ROWS, LabelWriter, Shard, counted_labels

Values: TypeAlias = NDArray[Any]
"""Labels as objects, in which "" is none; or as (rows, targets) numbers, in which NaN is none."""
Numbers: TypeAlias = NDArray[np.intp]


class Relabelled(NamedTuple):
    """A shard with a new folder of labels, which is not yet committed."""

    shard: Shard
    states: Sequence[str]
    """Those whose labels changed."""
    added: int
    corrected: int


def state_rows(repository: Repository, shard: Shard, state: str) -> Iterator[Batch]:
    """One state's rows in a shard, in the input's order, with their current labels and keys.

    `Batch.places` numbers them within the shard. A shard of moments has no rows to give.
    """
    reader = ShardReader(repository, shard) if shard.has_rows else None
    for batch in reader.batches(states=[state], keys=True) if reader else ():
        assert batch.state is not None
        rows = np.flatnonzero(batch.state.codes == batch.state.names.index(state))
        yield replace(batch.take(rows), places=batch.places + rows)


def as_values(column: Labels | Values) -> Values:
    if isinstance(column, Labels):
        return np.array([*column.names, ""], object)[column.codes]
    return column


def as_column(values: Values) -> Labels | Values:
    """The reverse of `as_values`."""
    import pandas as pd

    if values.dtype != object:
        return values
    codes, names = pd.factorize(np.where(values == "", np.array(None), values))
    return Labels(codes.astype(np.int32), tuple(names))


def is_given(values: Values) -> NDArray[np.bool_]:
    """Which rows have a label. With several targets, that takes all of them."""
    return np.asarray(values != "" if values.dtype == object else ~np.isnan(values).any(axis=1))


def differ(first: Values, second: Values) -> NDArray[np.bool_]:
    """The rows whose labels are not the same, of which one may be none."""
    unequal = (first != second).any(axis=tuple(range(1, first.ndim)))
    return np.asarray(unequal & (is_given(first) | is_given(second)))


def read_values(reader: ShardReader, start: int, stop: int, like: Values) -> Values:
    """The labels of some rows. If the shard has none, they are blanks of the kind of `like`."""
    if (target := reader.column("target", start, stop)) is not None:
        return as_values(target)
    shape = min(stop, reader.shard.rows) - start, *like.shape[1:]
    return np.full(shape, "" if like.dtype == object else np.nan, like.dtype)


def relabel(
    repository: Repository, shard: Shard, rows: Numbers, values: Values, *, correct: bool = True
) -> Relabelled | None:
    """Give these rows these labels, or return None if they have them. Of two, the later wins.

    Without `correct`, a row that has a label keeps it.
    """
    rows, last = np.unique(rows[::-1], return_index=True)
    values, reader = values[::-1][last], ShardReader(repository, shard)
    states, added, corrected = set[str](), 0, 0
    with repository.new_folder("labels") as folder:
        writer = LabelWriter(folder, "target")
        for start in range(0, shard.rows, SCANNED_ROWS):
            stop = start + SCANNED_ROWS
            current, span = read_values(reader, start, stop, values).copy(), (start, stop)
            within = slice(*rows.searchsorted(span))
            at, new = rows[within] - start, values[within]
            if len(at):
                had = is_given(current[at])
                changed = differ(current[at], new) & (correct | ~had)
                current[at[changed]] = new[changed]
                added += int(np.sum(changed & ~had))
                corrected += int(np.sum(changed & had))
                if (tags := reader.column("state", *span)) is not None:
                    states.update(tags[at[changed]].compact().names)
            writer.append(as_column(current))
        writer.finish()
    if not added + corrected:
        repository.discard([folder.path])
        return None
    shard = replace(shard, folders=shard.folders | {"labels": folder.path})
    return Relabelled(counted_labels(repository, shard), sorted(states), added, corrected)
