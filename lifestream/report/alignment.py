"""What `align` does to the learning states, measured on their samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lifestream.adapt.aligning.verdict import Left, Verdict
from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.states import States, Summary
from lifestream.core.states import pooled as pooled_moments
from lifestream.core.summarising.small_groups import SMALLEST_GROUP
from lifestream.core.wording import natural
from lifestream.heldout.rows import has_rows
from lifestream.pipeline.outputs.pool import Pooled

MOST_STATES = 8
_POINTS = 1600
_FEW_VALUES = 10
"""A column with no more distinct values makes stripes, and not a picture."""


@dataclass(frozen=True, eq=False)
class BeforeAndAfter:
    """Distances and points are in the learning rows' standard deviations."""

    summary: str
    verdict: Verdict
    notes: tuple[str, ...]
    n_states: int
    columns: tuple[str, str]
    """The two that are moved most."""
    apart: tuple[float, float]
    """How far apart the states' means are in the first of them, before and after."""
    points: dict[str, tuple[Array, Array]]
    """Some rows of the states that are moved most, as (rows, 2), before and after."""

    @property
    def farthest(self) -> list[tuple[str, Left]]:
        """The states of which most is left."""
        states = sorted(self.verdict.states.items(), key=lambda item: -item[1].distance[1])
        return states[:MOST_STATES]


def before_and_after(pooled: Pooled, states: States, names: Sequence[str]) -> BeforeAndAfter:
    if len(names) < 2:
        raise DataError("A picture of the alignment needs two columns, and the store has one.")
    found = states.total(partial(_moves, pooled), samples=True)
    if not found:
        raise DataError("A picture of the alignment needs rows, and the store has only moments.")
    pool = pooled_moments(states)
    spread = np.sqrt(pool.covariance.diagonal())
    unit = np.where(spread > 0, spread, 1)
    before, after, moves, varied = map(np.array, zip(*found.values(), strict=True))
    moves = moves / unit
    axes = np.lexsort((-moves.mean(axis=0), ~varied.any(axis=0)))[:2].tolist()
    ranked = np.array(list(found), object)[np.argsort(-moves[:, axes].sum(axis=1))]
    drawn = [name for name in ranked if states.rows[name] >= SMALLEST_GROUP][:MOST_STATES]
    if not drawn:
        raise DataError("A picture of states of one or two rows would give those rows away.")
    rows = partial(_rows, pooled, axes, _POINTS // len(drawn))
    points = states.only(drawn).total(rows, samples=True)
    centre, scale = pool.mean[axes], unit[axes]
    return BeforeAndAfter(
        pooled.alignment.summary(),
        pooled.verdict,
        pooled.alignment.notes,
        len(states.rows),
        (names[axes[0]], names[axes[1]]),
        (np.ptp(before[:, axes[0]]) / scale[0], np.ptp(after[:, axes[0]]) / scale[0]),
        {
            name: ((points[name][0] - centre) / scale, (points[name][1] - centre) / scale)
            for name in sorted(points, key=natural)
        },
    )


def _moves(
    pooled: Pooled, name: str, summary: Summary
) -> dict[str, tuple[Array, Array, Array, Array]]:
    """By column: the mean before and after, the typical move, and whether it has many values."""
    if summary.sample is None or not has_rows(summary):
        return {}
    X, state_map = summary.sample.features.astype(float), pooled.maps([name])[name]
    aligned = state_map(X)
    varied = np.count_nonzero(np.diff(np.sort(X, axis=0), axis=0), axis=0) >= _FEW_VALUES
    move = np.abs(aligned - X).mean(axis=0)
    return {name: (X.mean(axis=0), aligned.mean(axis=0), move, varied)}


def _rows(
    pooled: Pooled, axes: list[int], most: int, name: str, summary: Summary
) -> dict[str, tuple[Array, Array]]:
    assert summary.sample is not None
    X = summary.sample.features[:most]
    return {name: (X[:, axes], pooled.maps([name])[name](X)[:, axes])}
