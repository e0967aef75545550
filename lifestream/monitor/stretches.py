"""How much more a short stretch of a state varies than a random draw of as many of its rows.

Held-out states show what harmless variation is at their own size. Where rows are correlated in
time, a shorter window strays further. So the learning states' samples are put back in order and cut
into stretches, and the same cuts of the shuffled rows are the control.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array, axes
from lifestream.core.states import States, Summary
from lifestream.monitor.floor import prediction_limit
from lifestream.monitor.noise import LEVEL
from lifestream.monitor.view import FEWEST_ROWS, View, separate_parts

MOST_STATES = 20
_MOST_STRETCHES = 32
"""Of one length, from one state."""
_FEWEST_SAMPLED = 5
_SIGNIFICANT = 3.0
"""In standard errors."""


@dataclass(frozen=True, eq=False)
class Stretches:
    """What the order of rows adds, by length of stretch. The last is a whole state: nothing."""

    lengths: Array = axes("length")
    kept: Array = axes("length", "part")
    """To each part's limit, in nats."""
    columns: Array = axes("length", "statistic", "feature")
    """To the variances of a column's mean (as a share of its own) and of its log spread."""

    def at(self, rows: float) -> tuple[Array, Array]:
        """`kept` and `columns` for a window of this many rows."""
        places = np.arange(len(self.lengths))
        place = np.interp(np.log(rows), np.log(self.lengths), places)
        # Below the shortest stretch, assume the worst: that all of it grows as sampling noise does.
        shares = np.maximum(1 - np.abs(places - place), 0) * max(self.lengths[0] / rows, 1)
        return shares @ self.kept, np.tensordot(shares, self.columns, 1)


@dataclass(frozen=True, eq=False)
class _Cuts:
    """One state's stretches of one length. The first axis is in order, then shuffled."""

    kept: Array
    """(2, stretches, part)."""
    columns: Array
    """(2, stretches, statistic, column), each squared."""
    shards: float
    """A stretch mixes the rows of this many shards, which dilutes what their order adds."""


def in_order(summary: Summary) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The sampled rows whose places are known, as indices in order of place; and those places."""
    places = np.empty(0, np.uint64) if summary.sample is None else summary.sample.positions()
    known = np.flatnonzero(places < summary.rows)
    known = known[np.argsort(places[known], kind="stable")]
    return known, places[known].astype(np.intp)


def measure_stretches(states: States, view: View, weights: Array) -> Stretches | None:
    """Measure what the order of rows adds at half a state's length, a quarter, and so on.

    `view` holds the kept features. The result is None if no state has enough sampled rows.
    """
    whole = float(np.median(list(states.rows.values())))
    lengths = [n for n in (int(whole / 2**i) for i in range(24, 0, -1)) if n >= FEWEST_ROWS]
    cuts = states.total(partial(_cut, view, weights, lengths), samples=True)
    if not cuts:
        return None
    kept, columns = [], []
    for length in sorted(cuts):
        of_length = [cuts[length][name] for name in sorted(cuts[length])]
        shards = np.median([cut.shards for cut in of_length])
        parts = np.concatenate([cut.kept for cut in of_length], axis=1)
        limits = np.apply_along_axis(_limit, 1, parts)
        kept.append(shards * np.where(_adds(parts), limits[0] - limits[1], 0).clip(0))
        squares = np.concatenate([cut.columns for cut in of_length], axis=1)
        added = np.mean(squares[0] - squares[1], axis=0, dtype=float)
        columns.append(shards * np.where(_adds(squares), added, 0))
    return Stretches(
        np.array([*sorted(cuts), whole]),
        # What shows in long stretches is there in short ones too, even where noise hides it.
        np.maximum.accumulate([0 * kept[0], *kept[::-1]])[::-1],
        np.maximum.accumulate([0 * columns[0], *columns[::-1]])[::-1],
    )


def _limit(divergences: Array) -> float:
    """The prediction limit of these divergences, or their top quantile if they are too few."""
    predicted, seen = prediction_limit(divergences, LEVEL), float(np.quantile(divergences, LEVEL))
    return max(predicted, seen) if np.isfinite(predicted) else seen


def _adds(values: Array) -> NDArray[np.bool_]:
    """Whether the ordered stretches' mean is clearly above that of the shuffled ones."""
    ordered, shuffled = values
    chance = _SIGNIFICANT * shuffled.std(axis=0) * np.sqrt(2 / len(shuffled))
    return np.mean(ordered - shuffled, axis=0) > chance


def _cut(
    view: View, weights: Array, lengths: Sequence[int], name: str, summary: Summary
) -> dict[int, dict[str, _Cuts]]:
    order, places = in_order(summary)
    x = view.column_residuals(summary.sample)
    if len(x) == 0 or len(order) < 2 * _FEWEST_SAMPLED:
        return {}
    k, rng = len(weights), np.random.default_rng(0)
    x = np.hstack([x @ view.weights.T, x])[order]
    x -= x.mean(axis=0)
    spread = np.where(x.std(axis=0) > 0, x.std(axis=0), 1)
    both = np.stack([x, rng.permutation(x)]) / spread
    zero = np.zeros((2, 1, x.shape[1]))
    sums, squares = (np.concatenate([zero, v.cumsum(axis=1)], axis=1) for v in (both, both**2))
    extent, cuts = places[-1] + 1, {}
    for length in lengths:
        count = min(round(extent / length), _MOST_STRETCHES)
        starts = np.linspace(0, extent - length, count)
        first, last = np.searchsorted(places, [starts, starts + length])
        enough = last - first >= _FEWEST_SAMPLED
        if count < 2 or enough.mean() < 0.5:
            continue
        first, last = first[enough], last[enough]
        n = (last - first)[:, None]
        means = (sums[:, last] - sums[:, first]) / n
        variances = ((squares[:, last] - squares[:, first]) / n - means**2).clip(0)
        kept = separate_parts(variances[..., :k], (means[..., :k] * spread[:k]) ** 2, n) @ weights
        columns = np.stack([means[..., k:], np.log(variances[..., k:] + 1 / n) / 2], axis=2) ** 2
        shards = max(round(summary.moments.count / extent), 1)
        cuts[length] = {name: _Cuts(kept, columns.astype(np.float32), shards)}
    return cuts
