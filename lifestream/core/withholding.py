"""Summaries that can leave the process: they hold no row, and none can be worked out from them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lifestream.core.gross import GrossRows
from lifestream.core.states import Summary


def without_rows(summaries: Mapping[str, Summary]) -> dict[str, Summary]:
    """The moments alone, less what is a row by another name.

    The mean of a class with one row in a state is that row. Two rows can be had from their mean
    and covariance, if they are all that their state has.
    """
    kept = {}
    for name, summary in summaries.items():
        moments = summary.moments
        shared = moments.counts > 1
        if moments.counts[shared].sum() > 2:
            classes = tuple(c for c, keep in zip(moments.classes, shared, strict=False) if keep)
            counts, means = moments.counts[shared], moments.means[shared]
            gross = summary.gross and GrossRows(summary.gross.values)
            kept[name] = Summary(
                replace(moments, counts=counts, means=means, classes=classes), None, gross
            )
    return kept
