"""Learning an encoding from the states' summaries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from zlib import crc32

import numpy as np

from lifestream.core.arrays import Array, Rows
from lifestream.core.coding.completion import learn_reference
from lifestream.core.coding.encoding import Category, Encoding
from lifestream.core.indicators import Indicator
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary, pooled
from lifestream_storage.levels import Levels, level_codes
from lifestream_storage.limits import MOST_USED_LEVELS

FEWEST_ROWS = 5
"""A level with fewer rows gets no feature, which would only single those rows out."""


@dataclass(frozen=True, eq=False)
class Census:
    """What some rows hold, column by column."""

    observed: Array
    sums: Array
    most_missing: Array
    indicators: Mapping[Indicator, float]

    @classmethod
    def of_rows(cls, X: Rows, levels: Levels) -> Census:
        """For rows that are too wide for moments. No share of gaps is known to be usual."""
        observed = len(X) - np.isnan(X).sum(axis=0)
        sums = np.asarray(np.nansum(X, axis=0, dtype=np.float64))
        counts = {
            Indicator(column, name): float(count)
            for column, names in levels.items()
            for name, code in zip(names, level_codes(names), strict=True)
            if (count := np.count_nonzero(X[:, column] == code))
        }
        return cls(observed, sums, np.zeros(len(sums)), counts)

    def __add__(self, other: Census) -> Census:
        a, b = self.indicators, other.indicators
        return Census(
            self.observed + other.observed,
            self.sums + other.sums,
            np.maximum(self.most_missing, other.most_missing),
            {one: a.get(one, 0) + b.get(one, 0) for one in {*a, *b}},
        )

    def encoding(self) -> Encoding:
        levels: dict[int, dict[str, float]] = {}
        for one, count in self.indicators.items():
            if one.level is not None:
                levels.setdefault(one.column, {})[one.level] = count
        means = self.sums / np.where(self.observed > 0, self.observed, np.inf)
        categories, fills = [], [[mean] for mean in means]
        for column, counts in sorted(levels.items()):
            categories.append(category := _category(column, counts))
            known = sum(counts[level] for level in category.known)
            fills[column] = [counts[level] / known for level in category.levels]
        return Encoding(np.concatenate(fills), self.most_missing, tuple(categories))


def learn_encoding(states: States) -> Encoding | None:
    """None if the states have neither gaps nor categories."""
    if not states.rows or not (census := states.total(_census)).indicators:
        return None
    encoding = census.encoding()
    # States with the same columns empty are taken together, in as many groups as memory allows.
    most = int(np.clip(2**22 // len(encoding.fill) ** 2, 1, 32))
    groups = states.total(partial(_group, encoding, most))
    shares = [(own, gaps / own.count) for _, (own, gaps) in sorted(groups.items())]
    return replace(encoding, reference=learn_reference(shares, encoding.fill))


def any_encoding(states: States) -> Encoding:
    """The learned encoding or, for plain numbers, one that fills the gaps of later rows."""
    if encoding := learn_encoding(states):
        return encoding
    total = pooled(states)
    return Encoding.plain(total.mean, total.covariance)


def _category(column: int, counts: Mapping[str, float]) -> Category:
    commonest, *others = sorted(counts, key=lambda level: (-counts[level], level))
    levels = [level for level in others[: MOST_USED_LEVELS - 1] if counts[level] >= FEWEST_ROWS]
    rare = tuple(sorted(others[len(levels) :]))
    if not levels:  # a constant feature stands for the column, as for a constant number
        return Category(column, (commonest,), None, rare)
    return Category(column, tuple(sorted(levels)), commonest, rare)


def _census(name: str, summary: Summary) -> Census:
    moments = summary.moments
    counts, missing = moments.indicator_counts(), moments.missing()
    observed, fills = (moments.count - missing).round(4), np.zeros(moments.n_columns)
    for one in moments.indicators:
        fills[one.column] += one.fill
    means = moments.mean[: moments.n_columns]
    sums = (observed > 0) * (observed * fills + moments.count * (means - fills))
    return Census(observed, sums, 1 - observed / round(moments.count, 4), counts)


def _group(
    encoding: Encoding, most: int, name: str, summary: Summary
) -> dict[int, tuple[Moments, Array]]:
    raw = summary.moments
    gaps = encoding.gaps(raw)
    key = crc32((gaps.diagonal() > 0.5).tobytes()) % most if gaps.any() else -1
    return {key: (encoding.moments(raw), raw.count * gaps)}
