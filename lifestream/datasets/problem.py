"""What every generator returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError

Labels: TypeAlias = NDArray[np.int64]
Seed: TypeAlias = int | np.random.Generator | None


@dataclass(frozen=True, eq=False)
class Problem:
    """Rows to learn from, rows to test on, and the answer.

    Attributes
    ----------
    X : (rows, features) array
    y : (rows,) array of 0 and 1, or None if the problem is unsupervised
    states : (rows,) array
        The state of each row, counted from 0.
    X_test, y_test : arrays
        Rows in which the stable features behave as before and the others do not.
    oracle : callable
        The linear map from rows to their stable features. `oracle(np.eye(features))` is its matrix.
    """

    X: Rows
    y: Labels | None
    states: Labels
    X_test: Rows
    y_test: Labels | None
    oracle: Callable[[Rows], Rows] = field(repr=False)


def require_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, Integral) or value < least:
        raise DataError(f"{name} must be a whole number from {least}, not {value!r}.")
