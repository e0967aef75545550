"""A bounded sample of a state's rows that does not depend on the order of arrival.

Every row gets a pseudo-random key, and the rows with the smallest keys are the sample. Merging
two samples therefore gives the sample of all their rows, in whatever order they are merged.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Rows, axes

_STRIDE = 0x9E3779B97F4A7C15
_SPLITMIX = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def capacity(n_features: int) -> int:
    """How many rows are kept of each state: about half a million values."""
    return min(max(2**19 // n_features, 512), 4096)


def row_keys(first_column: Rows, start: int) -> NDArray[np.uint64]:
    """Keys for consecutive rows of one state in one shard, the first being its row `start`.

    The position is hashed with the value, so that repeated rows are drawn independently.
    """
    keys = first_column.astype(np.float64).view(np.uint64)
    keys += np.arange(start + 1, start + 1 + len(keys), dtype=np.uint64) * _STRIDE
    for shift, factor in _SPLITMIX:
        keys ^= keys >> shift
        keys *= factor
    return keys


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows in ascending order of key, so that any prefix is a random sample too."""

    keys: NDArray[np.uint64] = axes("sample")
    features: Rows = axes("sample", "feature")
    labels: NDArray[Any] | None = axes("sample", default=None)
    """The class of each row, as Python strings."""
    targets: NDArray[np.float64] | None = axes("sample", "target", default=None)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: Any) -> Sample:
        parts: list[Any] = [None if part is None else part[rows] for part in self._parts]
        return Sample(*parts)

    def __add__(self, other: Sample) -> Sample:
        return Sample.merge([self, other])

    def positions(self) -> NDArray[np.uint64]:
        """Each row's place among its state's rows in its shard, by undoing `row_keys`.

        A row whose first value has changed since, as by a prefilter, gets a huge random number.
        """
        keys = self.keys.copy()
        for shift, factor in reversed(_SPLITMIX):
            keys *= pow(factor, -1, 2**64)
            keys ^= (keys >> shift) ^ (keys >> 2 * shift)
        keys -= self.features[:, 0].astype(np.float64).view(np.uint64)
        return keys * np.uint64(pow(_STRIDE, -1, 2**64)) - np.uint64(1)

    @staticmethod
    def merge(samples: list[Sample]) -> Sample:
        """The sample of all these rows. Targets survive only if every row has them."""
        parts: list[Any] = [
            None if any(part is None for part in same) else np.concatenate(same)
            for same in zip(*(sample._parts for sample in samples), strict=True)
        ]
        joined = Sample(*parts)
        order = np.argsort(joined.keys)
        if np.any(np.diff(joined.keys[order]) == 0):
            order = np.lexsort((np.nansum(joined.features, axis=1, dtype=np.float64), joined.keys))
        return joined[order[: capacity(joined.features.shape[1])]]

    @property
    def _parts(self) -> tuple[Any, ...]:
        return self.keys, self.features, self.labels, self.targets
