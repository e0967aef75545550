"""Finding gross values: the odd −999 or 1e300, which alone would outweigh a column's variance.

A value is gross if a wide gap separates it from all the column's others. How wide depends on the
column's own tail, so that a heavy tail is not mistaken for errors. Values that many rows share
are never gross: they are a fault for the monitor to raise, or part of the data.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Rows, folded

_MOST_SQUARABLE = 1e150
_LEAST_ROWS = 20
_SAMPLED_ROWS = 64
_TAIL_ROWS = 32
_SURPRISE = 12
"""In a power-law tail, the gaps between the logarithms of the largest values are exponential. One
that is this many times their scale comes about once in 25,000 columns."""
_LEAST_GAP, _MOST_GAP, _SPARSE_GAP = 6.0, 15.0, 100.0
"""As ratios of distances from the median. The last is for a column that mostly holds one value."""


def most_gross(rows: int) -> int:
    """How many values of one column still count as a few."""
    return max(rows // 200, min(3, rows // 50), 1)


def squarable(X: Rows) -> Rows:
    """Whether each row is small enough to be squared in float64."""
    return ~np.any(np.abs(X, dtype=np.float64) >= _MOST_SQUARABLE, axis=1)


def gross_cells(
    X: Rows, skip: Collection[int] = (), ends: tuple[Rows, Rows] | None = None
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The rows and the columns of the gross values in a block, whose gaps are NaN.

    `skip` lists the columns that hold categories. `ends` are the `extremes`, if they are known.
    """
    low, high = ends or extremes(X)
    found = [_beyond_fences(X, low, high)]
    for column in np.flatnonzero(np.isnan(low)).tolist():  # each is judged on its own values
        present = np.flatnonzero(~np.isnan(X[:, column]))
        if len(present) and column not in skip:
            values = X[present, column, None]
            rows, columns, ratios = _beyond_fences(values, *extremes(values))
            found.append((present[rows], columns + column, ratios))
    rows, columns, ratios = map(np.concatenate, zip(*found, strict=True))
    if not len(rows):
        return rows, columns
    if skip:
        ratios[np.isin(columns, list(skip))] = 0
    # If many rows each hold one, such values belong to the data, except for the very farthest.
    for least in 1, _SPARSE_GAP:
        gross = ratios > least
        few = len(np.unique(rows[gross])) <= max(len(X) // 50, most_gross(len(X)))
        if few or len(X) < _LEAST_ROWS:
            return rows[gross], columns[gross]
    return rows[:0], columns[:0]


def _beyond_fences(X: Rows, low: Rows, high: Rows) -> tuple[Rows, Rows, Rows]:
    """The rows and columns of far values, and how many times too far each is.

    Columns with gaps are passed over.
    """
    none = np.empty(0, np.intp)
    if len(X) < _LEAST_ROWS:
        rows, columns = np.nonzero(np.isfinite(X) & (np.abs(X, dtype=np.float64) > _MOST_SQUARABLE))
        return rows, columns, np.full(len(rows), np.inf)
    with np.errstate(all="ignore"):
        sampled = np.sort(X[:: -(-len(X) // _SAMPLED_ROWS)].T.astype(np.float64, order="C"))
        median, trim = sampled[:, sampled.shape[1] // 2], min(3, len(X) // 20)
        inner = np.maximum(sampled[:, -1 - trim] - median, median - sampled[:, trim])
        farthest = np.maximum(high - median, median - low)
        suspects = np.flatnonzero((farthest > _LEAST_GAP * inner) & np.isfinite(farthest))
        if not len(suspects):
            return none, none, np.empty(0)
        distances = np.abs(X[:, suspects].T - median[suspects, None], order="C")
        beyond = distances / _fences(distances)[:, None]
    columns, rows = np.nonzero(beyond > 1)
    return rows, suspects[columns], beyond[columns, rows]


def extremes(X: Rows) -> tuple[Rows, Rows]:
    """Each column's least and greatest value, or NaN."""
    long, m = folded(X), X.shape[1]
    return long.min(axis=0).reshape(-1, m).min(axis=0), long.max(axis=0).reshape(-1, m).max(axis=0)


def _fences(distances: Rows) -> Rows:
    """Each column's largest ordinary distance from its median, or infinity if all are ordinary.

    `distances` has a row for each column.
    """
    n = distances.shape[1]
    few, tail = most_gross(n), min(_TAIL_ROWS, n // 4)
    ordered = np.sort(distances)[:, ::-1]
    logs = np.log(ordered[:, : few + tail + 1])
    gaps = logs[:, :-1] - logs[:, 1:]
    # Hill's estimate of the tail's scale, from the values below any that could be gross.
    scale = np.mean(gaps[:, few:] * np.arange(few + 1, few + tail + 1), axis=1)
    needed = np.fmin(np.maximum(_SURPRISE * scale, np.log(_LEAST_GAP)), np.log(_MOST_GAP))
    needed[ordered[:, n // 2] == 0] = np.log(_SPARSE_GAP)
    # One value among equals may be a rare category, unless it is past any count or measurement.
    wide = (gaps[:, :few] > needed[:, None]) & (np.isfinite(gaps[:, :few]) | (logs[:, :few] > 34))
    last = few - np.argmax(wide[:, ::-1], axis=1)
    return np.where(wide.any(axis=1), ordered[np.arange(len(ordered)), last], np.inf)
