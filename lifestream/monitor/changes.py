"""What happened to the input columns in one set of rows, as values and in words."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.features.encoding import Filled
from lifestream.core.states import Summary
from lifestream.monitor.calibration import Calibration
from lifestream.monitor.columns import column_reach
from lifestream.monitor.results import Change, ColumnChange
from lifestream.monitor.values import is_constant
from lifestream.monitor.view import FEWEST_ROWS, View

_LARGEST = 1e100
_Findings = dict[int, tuple[Change, float | None]]
_MUCH = 0.25
"""By how much a column's share of gaps must pass that of every learning state, to be a fault."""
_CERTAIN = 3.0
"""In standard errors of that share."""


@dataclass(frozen=True, eq=False)
class Changes:
    """Every column of one set of rows against the learning states. Columns go by position."""

    level: Array
    """The mean less what the pool expects, in the column's own units."""
    shift: Array
    scale: Array
    faults: _Findings
    """What is wrong with a column, and in what share of the rows."""
    novel: _Findings
    """The most unusual first."""
    outside: list[int]
    """Columns whose level lies clearly past that of every learning state, the farthest first."""
    levels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """Of categories, those that are unseen."""

    def describe(
        self, columns: Iterable[int], name: Callable[[int], str]
    ) -> dict[str, ColumnChange]:
        described: dict[str, ColumnChange] = {}
        for column in columns:
            plain: Change = "outside" if column in self.outside else "moved"
            kind, share = self.faults.get(column) or self.novel.get(column) or (plain, None)
            shift, scale = float(self.shift[column]), float(self.scale[column])
            levels = self.levels.get(column, ())
            described.setdefault(name(column), ColumnChange(kind, shift, scale, share, levels))
        return described


@dataclass(frozen=True, eq=False)
class Presence:
    """The gaps and new levels in some rows. A column goes by the position of its first feature."""

    filled: Array
    """For each feature, the share of the rows in which it was filled."""
    missing: dict[int, float] = field(default_factory=dict)
    """The share of gaps, where it is a fault."""
    unseen: dict[int, dict[str, float]] = field(default_factory=dict)
    """New levels, each with its share of the rows."""

    @classmethod
    def of(cls, summary: Summary) -> Presence:
        if not isinstance(summary, Filled):
            return cls(np.zeros(summary.moments.n_features))
        raw, encoding = summary.raw.moments, summary.encoding
        first = np.searchsorted(encoding.sources, np.arange(raw.n_columns)).tolist()
        shares, usual = raw.missing() / raw.count, encoding.most_missing
        allowed = usual + _MUCH + _CERTAIN * np.sqrt(usual * (1 - usual) / raw.count)
        # A column that is gone altogether is a fault if its learned gaps could hardly do that.
        gone = (shares == 1) & (usual**raw.count < 1e-3)
        faults = np.flatnonzero(((shares > allowed) | gone) & (raw.count >= FEWEST_ROWS))
        known = {(c.column, level) for c in encoding.categories for level in (*c.known, *c.rare)}
        unseen: dict[int, dict[str, float]] = {}
        for one, count in raw.indicator_counts().items():
            if one.level is not None and (one.column, one.level) not in known:
                unseen.setdefault(first[one.column], {})[one.level] = count / raw.count
        missing = {first[j]: float(shares[j]) for j in faults.tolist()}
        return cls(encoding.gaps(raw).diagonal(), missing, unseen)


def find_changes(
    calibration: Calibration, view: View, summary: Summary, floor: float | None
) -> Changes | None:
    """Test each column of these rows for faults, and for values that no learning state had.

    It gives None if the calibration does not know the columns, as behind a prefilter. A change
    that a user's `floor` would tolerate in a kept feature is not novel in a column.
    """
    presence = Presence.of(summary)
    changes = _in_values(calibration, view, summary, floor, presence.filled)
    if not (presence.missing or presence.unseen):
        return changes
    none = np.zeros_like(presence.filled)
    changes = changes or Changes(none, none, none + 1, {}, {}, [])
    faults: _Findings = {column: ("missing", share) for column, share in presence.missing.items()}
    novel: _Findings = {c: ("unseen", sum(new.values())) for c, new in presence.unseen.items()}
    # These come first in the order, and replace any other finding on their columns.
    return replace(
        changes,
        faults=faults | changes.faults | faults,
        novel=novel | changes.novel | novel,
        levels={column: tuple(new) for column, new in presence.unseen.items()},
    )


def _in_values(
    calibration: Calibration, view: View, summary: Summary, floor: float | None, filled: Array
) -> Changes | None:
    watch, ranges = calibration.watch(view.embedder.conditional), calibration.ranges
    if ranges is None or (limits := watch.columns) is None:
        return None
    moments, rows = summary.moments, summary.moments.count
    level, variance = view.columns(moments)
    faults: _Findings = {}
    novel: _Findings = {}
    outside: list[int] = []

    def note(findings: _Findings, kind: Change, shares: Array) -> None:
        for column in np.argsort(-shares, kind="stable").tolist():
            if (share := float(shares[column])) != 0:
                findings.setdefault(column, (kind, None if np.isnan(share) else share))

    note(faults, "impossible", ranges.impossible(summary))
    if rows >= FEWEST_ROWS:
        stuck = ranges.stuck(summary)
        note(faults, "stuck", stuck * (stuck > 2 * filled))  # filled gaps are equal too
        note(faults, "varying", np.where(ranges.woken(moments), np.nan, 0))
        _, added = watch.added(rows)
        deviations = limits.deviations(level, variance, rows)
        tolerated = np.sqrt(floor or 0)
        least = [tolerated * limits.unit, np.full(len(level), np.arcsinh(tolerated / 2**0.5))]
        scores = np.abs(deviations) / np.maximum(limits.limits(rows, added), least)
        scores *= ranges.spread > 0
        scores[1, is_constant(moments)] = 0  # not stuck, so a run as long was seen while learning
        for column in np.argsort(-scores.max(axis=0), kind="stable").tolist():
            if scores[:, column].max() > 1:
                novel[column] = "level" if scores[0, column] > 1 else "spread", None
        note(novel, "level", np.where(ranges.reset(moments), np.nan, 0))
        if floor is None:
            _, marginal = calibration.watch(False).added(rows)
            note(novel, "range", ranges.out_of_range(summary, marginal[0]))
        past = np.maximum(level - limits.highest[0], limits.lowest[0] - level)
        past -= column_reach(np.inf, len(level)) * np.sqrt(limits.noise(rows, added)[0])
        past *= (ranges.spread > 0) / limits.unit
        outside = np.argsort(-past)[: np.count_nonzero(past > 0)].tolist()
    within = np.where(limits.within > 0, limits.within, limits.unit**2)
    return Changes(
        level=level,
        shift=np.clip(level / limits.unit, -_LARGEST, _LARGEST),
        scale=np.fmin(np.sqrt(variance / within), _LARGEST),
        faults=faults,
        novel={column: what for column, what in novel.items() if column not in faults},
        outside=outside,
    )
