"""Columns that go missing, and levels of a category that were never learned."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.features.encoding import Filled
from lifestream.core.states import Summary
from lifestream.monitor.view import FEWEST_ROWS

_MUCH = 0.25
"""By how much a column's share of gaps must pass that of every learning state, to be a fault."""
_CERTAIN = 3.0
"""In standard errors of that share."""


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
        seen = {(c.column, level) for c in encoding.categories for level in (*c.known, *c.rare)}
        unseen: dict[int, dict[str, float]] = {}
        for one, count in raw.indicator_counts().items():
            if one.level is not None and (one.column, one.level) not in seen:
                unseen.setdefault(first[one.column], {})[one.level] = count / raw.count
        missing = {first[j]: float(shares[j]) for j in faults.tolist()}
        return cls(encoding.gaps(raw).diagonal(), missing, unseen)
