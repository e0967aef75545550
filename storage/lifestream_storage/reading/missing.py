"""The refusal of missing values, which names every column that has them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message
from lifestream_storage.reading.columns import Column
from lifestream_storage.reading.messages import DROP_NONFINITE, excluding, listing, quote, refusal
from lifestream_storage.reading.source import Block

Gap = tuple[Sequence[Column], NDArray[np.bool_]]
"""Some columns, and a (rows, columns) mask of their missing or infinite values."""

_SPARSE = 1 / 3
"""A column that is missing in a larger share of the rows costs more rows than it is worth."""


def incomplete_rows(gaps: Sequence[Gap]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([mask.any(axis=1) for _, mask in gaps])


class MissingCounts:
    """Counts the missing values of a table, block by block.

    `can_exclude` says whether the features may still change, as they may only for a new store.
    """

    def __init__(self, features: Sequence[Column], *, can_exclude: bool) -> None:
        self.rows = self.incomplete = 0
        self._features = features
        self._can_exclude = can_exclude
        self._first = ""
        self._counts: Counter[Column] = Counter()

    def add(self, block: Block, gaps: Sequence[Gap]) -> None:
        self.rows += block.rows
        if not gaps:
            return
        incomplete = incomplete_rows(gaps)
        self.incomplete += int(incomplete.sum())
        if not self._first:
            row = int(incomplete.argmax())
            name = next(cs[mask[row].argmax()].name for cs, mask in gaps if mask[row].any())
            self._first = f"{block.where(row)}: column {quote(name)} is missing or not finite."
        for columns, mask in gaps:
            counts = mask.sum(axis=0)
            self._counts.update({c: n for c, n in zip(columns, counts.tolist(), strict=True) if n})

    def _by_column(self) -> str:
        return listing([f"{quote(c.name)} ({n:,})" for c, n in self._counts.most_common()])

    def _excludable(self, share: float) -> list[str]:
        """The features that over this share of the rows lack, unless that is all of them."""
        features = set(self._features)
        worst = self._counts.most_common()
        found = [c.name for c, n in worst if c in features and n > share * self.rows]
        return found if len(found) < len(features) else []

    def losses(self) -> str:
        """Why rows were dropped, and what would keep them."""
        text = f"Of {self.rows:,} rows, values are missing in {self._by_column()}."
        if sparse := self._excludable(_SPARSE):
            return Message(text, " To keep more rows, start a new store with ", excluding(sparse))
        return f"{text} To keep more rows, fill the values in."

    def error(self, *, whole_file: bool) -> InputError:
        return refusal(
            f"{self._first} Of {'its' if whole_file else 'the first'} {self.rows:,} rows, "
            f"{self.incomplete:,} {'has' if self.incomplete == 1 else 'have'} such values, in "
            f"{self._by_column()}. ",
            self._remedy(),
        )

    def _remedy(self) -> str:
        sparse, affected = self._excludable(_SPARSE), self._excludable(0)
        if sparse:
            where = "" if self._can_exclude else ", in a new store,"
            rest = (" ", DROP_NONFINITE) if len(sparse) < len(self._counts) else ()
            advice = f"Dropping them would lose much. Leave the emptiest columns out{where} with "
            return Message(advice, excluding(sparse), *rest)
        if self.incomplete == self.rows:
            return "Fill the values in or, if they are unknown targets, delete that column."
        drop = Message("Pass ", DROP_NONFINITE, " to drop those rows, or ")
        if affected and self._can_exclude and len(affected) == len(self._counts):
            return Message(drop, "leave the columns out with ", excluding(affected))
        return Message(drop, "fill the values in.")
