"""The refusal of missing values, which names every column that has them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.reading.columns import Column
from lifestream_storage.reading.messages import exclude_options, listing, quote
from lifestream_storage.reading.source import Block

Gap = tuple[Sequence[Column], NDArray[np.bool_]]
"""Some columns, and a (rows, columns) mask of their missing or infinite values."""


def incomplete_rows(gaps: Sequence[Gap]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([mask.any(axis=1) for _, mask in gaps])


class Tally:
    """Counts missing values, from the first block that has any."""

    def __init__(self, block: Block, gaps: Sequence[Gap], features: Sequence[Column]) -> None:
        row = int(incomplete_rows(gaps).argmax())
        column = next(columns[mask[row].argmax()] for columns, mask in gaps if mask[row].any())
        self._first = f"{block.where(row)}: column {quote(column.name)} is missing or not finite."
        self._features = set(features)
        self._counts: Counter[Column] = Counter()
        self._incomplete = self._rows = 0
        self.add(block, gaps)

    def add(self, block: Block, gaps: Sequence[Gap]) -> None:
        self._rows = block.start + block.rows
        if gaps:
            self._incomplete += int(incomplete_rows(gaps).sum())
        for columns, mask in gaps:
            counts = mask.sum(axis=0)
            self._counts.update({c: n for c, n in zip(columns, counts.tolist(), strict=True) if n})

    def error(self, *, whole_file: bool, can_exclude: bool) -> InputError:
        worst = self._counts.most_common()
        counts = listing([f"{quote(column.name)} ({count:,})" for column, count in worst])
        remedy = "Pass --drop-nonfinite to drop those rows"
        features = [column.name for column, _ in worst if column in self._features]
        if features and not can_exclude:
            remedy += ", or fill the values in. (--exclude drops a feature only in a new store.)"
        elif not features and not can_exclude and self._incomplete == self._rows:
            remedy = "Fill the values in or, if they are unknown targets, delete that column."
        elif features and len(features) < len(self._features):
            remedy += f", leave columns out, or do some of each: {exclude_options(features)}"
        else:
            remedy += ", or fill the values in."
        return InputError(
            f"{self._first} Of {'its' if whole_file else 'the first'} {self._rows:,} rows, "
            f"{self._incomplete:,} {'has' if self._incomplete == 1 else 'have'} such values, in "
            f"{counts}. {remedy}"
        )
