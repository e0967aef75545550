"""Rows in memory with their states, as the estimators that adapt take them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import _check_sample_weight

from lifestream.adaptation.export import Portable
from lifestream.core.arrays import Array, Rows, input_eps
from lifestream.core.errors import DataError, LifestreamWarning
from lifestream.core.indicators import with_indicators
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample, capacity
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Coded, Target
from lifestream.core.summarising.screening import gross_cells
from lifestream.core.summarising.tags import encode
from lifestream.estimators import blocks
from lifestream_storage.levels import Levels, level_codes

ONE_STATE = "all"


def require_length(name: str, column: Coded | Array, rows: int) -> None:
    """Refuse states or a target that do not have one entry for each row."""
    length = len(column.codes if isinstance(column, Coded) else column)
    if length != rows:
        raise DataError(f"X has {rows} rows, but {name} has {length}.")


def state_tags(states: ArrayLike | None, rows: int) -> Coded:
    """Each row's state. Without any, all rows are one state."""
    if states is None:
        return Coded(np.zeros(rows, np.int32), (ONE_STATE,))
    tags = encode(states, "states")
    require_length("states", tags, rows)
    return tags


def warn_of_no_states(consequence: str) -> None:
    warnings.warn(
        f"No states were given, so {consequence}. Call fit(X, y, states=...). In a Pipeline, call "
        "sklearn.set_config(enable_metadata_routing=True) and pass states= to its fit.",
        LifestreamWarning,
        stacklevel=3,
    )


def by_state(tags: Coded) -> Iterator[tuple[str, Rows]]:
    """Each state's name and the numbers of its rows."""
    order = np.argsort(tags.codes, stable=True)
    ends = np.cumsum(np.bincount(tags.codes, minlength=len(tags.names)))
    for name, rows in zip(tags.names, np.split(order, ends[:-1]), strict=True):
        if len(rows):
            yield name, rows


def summaries_of(
    X: Rows,
    tags: Coded,
    target: Target = None,
    sample_weight: ArrayLike | None = None,
    *,
    levels: Levels | None = None,
    all_rows: bool = False,
) -> dict[str, Summary]:
    """Each state's summary. With `all_rows`, its sample has as many rows as the state.

    A weight counts as that many copies of its row. The moments are exact, and the sample is drawn
    in proportion to the weights.
    """
    if sample_weight is None and not all_rows:
        return blocks.summarise_any(X, tags, target, "float64", levels)
    blocks.refuse_infinity(X := blocks.dense(X))
    names = {
        j: dict(zip(level_codes(own).tolist(), own, strict=True))
        for j, own in (levels or {}).items()
    }
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise DataError("Every sample weight is zero, so there is nothing to learn from.")
    weights = weights / min(weights[weights > 0].mean(), 1)  # shares stand for no fewer rows
    found = {}
    for name, rows in by_state(tags):
        if len(rows := rows[weights[rows] > 0]):
            rows = np.delete(rows, gross_cells(X[rows], names)[0])
            most = max(capacity(X.shape[1]), len(rows) * all_rows)
            own = Coded(target.codes[rows], target.names) if isinstance(target, Coded) else target
            own = own[rows] if isinstance(own, np.ndarray) else own
            found[name] = _weighted(X[rows], names, own, weights[rows], most)
    return found


def _weighted(
    X: Rows, levels: Mapping[int, Mapping[float, str]], target: Target, weights: Array, most: int
) -> Summary:
    numbers = target if isinstance(target, np.ndarray) else np.empty((len(X), 0))
    wide, indicators = with_indicators(X, levels)
    values, cells = np.hstack([wide, numbers], dtype=float), np.zeros(len(X), int)
    classes = np.empty(0, object)
    if isinstance(target, Coded):
        classes, cells = np.unique(
            np.array(target.names, object)[target.codes], return_inverse=True
        )
    counts = np.asarray(np.bincount(cells, weights), float)
    means = np.array([np.bincount(cells, weights * column) for column in values.T], float).T
    means /= counts[:, None]
    centred = (values - means[cells]) * np.sqrt(weights)[:, None]
    moments = Moments(
        counts,
        means,
        centred.T @ centred,
        tuple(classes),
        numbers.shape[1],
        input_eps=input_eps(X.dtype),
        indicators=indicators,
    )
    size = min(max(round(weights.sum()), 1), most)
    drawn = np.searchsorted(np.cumsum(weights), (np.arange(size) + 0.5) * weights.sum() / size)
    drawn = np.random.default_rng(0).permutation(drawn)
    labels = classes[cells[drawn]] if len(classes) else None
    keys = np.random.default_rng(1).integers(2**64, size=size, dtype=np.uint64)
    sample = Sample(np.sort(keys), X[drawn], labels, numbers[drawn] if numbers.size else None)
    return Summary(moments, sample)


def write(portable: Portable, path: str | os.PathLike[str]) -> None:
    Path(path).write_bytes(portable.encoded(os.fspath(path)))
