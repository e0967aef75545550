"""Rows that cannot be used: those with an infinite value, or without their target or time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option
from lifestream_storage.reading.columns import Column
from lifestream_storage.reading.messages import DROP_NONFINITE, listing, quote, refusal
from lifestream_storage.reading.source import Block

Gap = tuple[Sequence[Column], NDArray[np.bool_]]
"""Some columns, and a (rows, columns) mask of their missing or infinite values."""

DROP_UNLABELLED = Option("drop_unlabelled", True)


def incomplete_rows(gaps: Sequence[Gap]) -> NDArray[np.bool_]:
    return np.logical_or.reduce([mask.any(axis=1) for _, mask in gaps])


class MissingCounts:
    """Counts such values, block by block."""

    def __init__(self, target: Collection[Column]) -> None:
        self.rows = self.incomplete = 0
        self._target = set(target)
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

    @property
    def only_targets(self) -> bool:
        return self._target.issuperset(self._counts)

    def emptiest(self) -> dict[str, int]:
        """The ten columns with the most such values, and how many each has."""
        return {column.name: count for column, count in self._counts.most_common(10)}

    def _by_column(self) -> str:
        return listing([f"{quote(c.name)} ({n:,})" for c, n in self._counts.most_common()])

    def losses(self) -> str:
        """Why rows were dropped, and what would keep them."""
        text = f"Of {self.rows:,} rows, values are missing in {self._by_column()}."
        if self.only_targets:
            return text
        return Message(text, " Without ", DROP_NONFINITE, ", rows with gaps are kept.")

    def error(self, *, whole_file: bool) -> InputError:
        if not self.only_targets:
            remedy = Message(
                "A feature may be empty, but not infinite, and every row needs its time. Mend ",
                "those cells, or pass ",
                DROP_NONFINITE,
                " to drop every row that has such a value or a gap.",
            )
        elif self.incomplete == self.rows:
            remedy = Message("Fill the targets in or, if they are unknown, delete that column.")
        else:
            remedy = Message("Pass ", DROP_UNLABELLED, " to drop those rows, or fill them in.")
        return refusal(
            f"{self._first} Of {'its' if whole_file else 'the first'} {self.rows:,} rows, "
            f"{self.incomplete:,} {'has' if self.incomplete == 1 else 'have'} such values, in "
            f"{self._by_column()}. ",
            remedy,
        )
