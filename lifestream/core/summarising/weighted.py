"""Summaries of rows in memory that have weights, or that must all be kept in the sample.

A weight counts as that many copies of its row. The moments are exact, and the sample is drawn in
proportion to the weights.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from lifestream.core.arrays import Array, Rows, input_eps
from lifestream.core.gross import GrossRows, GrossValues
from lifestream.core.indicators import with_indicators
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample, capacity
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Coded, Target
from lifestream.core.summarising.running import SOUND, UnsquarableError, gross_columns
from lifestream.core.summarising.screening import squarable
from lifestream_storage.levels import Levels, level_codes


def weighted_summary(
    X: Rows, target: Target, weights: Array, rows: Rows, levels: Levels, *, all_rows: bool
) -> Summary:
    """The summary of the numbered `rows`. With `all_rows`, its sample is as large as they are."""
    names = {j: dict(zip(level_codes(own).tolist(), own, strict=True)) for j, own in levels.items()}

    def moments(own: Rows) -> Moments:
        return _moments(X[own], names, None if target is None else target[own], weights[own])

    columns, gross = gross_columns(X[rows], names), None
    if (aside := columns != SOUND).any():
        cells = [(0, *cell) for cell in np.column_stack([rows, columns])[aside].tolist()]
        if aside.all():
            raise UnsquarableError(0, int(rows[0]), int(columns[0]), "float64")
        usable = rows[aside][squarable(X[rows[aside]])]
        gross = GrossRows(GrossValues.of(cells), moments(usable) if len(usable) else None)
        rows = rows[~aside]

    own, most = weights[rows], max(capacity(X.shape[1]), len(rows) * all_rows)
    size = min(max(round(own.sum()), 1), most)
    drawn = rows[np.searchsorted(np.cumsum(own), (np.arange(size) + 0.5) * own.sum() / size)]
    drawn = np.random.default_rng(0).permutation(drawn)
    keys = np.sort(np.random.default_rng(1).integers(2**64, size=size, dtype=np.uint64))
    labels = _labels(target[drawn]) if isinstance(target, Coded) else None
    numbers = target[drawn] if isinstance(target, np.ndarray) else None
    return Summary(moments(rows), Sample(keys, X[drawn], labels, numbers), gross)


def _moments(
    X: Rows, levels: Mapping[int, Mapping[float, str]], target: Target, weights: Array
) -> Moments:
    numbers = target if isinstance(target, np.ndarray) else np.empty((len(X), 0))
    wide, indicators = with_indicators(X, levels)
    values = np.hstack([wide, numbers], dtype=float)
    classes, cells = np.empty(0, object), np.zeros(len(X), int)
    if isinstance(target, Coded):
        classes, cells = np.unique(_labels(target), return_inverse=True)
    counts = np.asarray(np.bincount(cells, weights), float)
    means = np.array([np.bincount(cells, weights * column) for column in values.T], float).T
    means /= counts[:, None]
    centred = (values - means[cells]) * np.sqrt(weights)[:, None]
    return Moments(
        counts,
        means,
        centred.T @ centred,
        tuple(classes),
        numbers.shape[1],
        input_eps=input_eps(X.dtype),
        indicators=indicators,
    )


def _labels(target: Coded) -> Rows:
    return np.array(target.names, object)[target.codes]
