"""Array types and the few matrix routines that everything shares."""

from __future__ import annotations

from dataclasses import field
from math import gcd
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
Rows: TypeAlias = NDArray[Any]
"""Data as users hold it: (rows, features), of any real type."""

EPS = float(np.finfo(np.float64).eps)


def axes(*dims: str, **options: Any) -> Any:
    """A dataclass field that holds an array. A store keeps it under these dimension names."""
    return field(metadata={"dims": dims}, repr=False, **options)


def input_eps(dtype: np.dtype[Any]) -> float:
    """The rounding of values of this type, once they are float64."""
    return max(float(np.finfo(dtype).eps), EPS) if dtype.kind == "f" else EPS


def folded(X: Rows) -> Rows:
    """The same memory as fewer, longer rows, each of which holds several of `X`.

    NumPy works along one row at a time, and so is slow on short ones.
    """
    n, m = X.shape
    fold = gcd(n, 32) if X.flags.c_contiguous and m < 1024 else 1
    return X.reshape(n // fold, fold * m) if fold > 1 else X


def taken(X: Rows, rows: NDArray[np.intp]) -> Rows:
    """`X[rows]`. `take` is several times quicker on short rows, but first makes `X` contiguous."""
    return X.take(rows, axis=0) if X.flags.c_contiguous else X[rows]


def symmetric(matrix: Array) -> Array:
    return (matrix + matrix.T) / 2


def outer(rows: Array) -> Array:
    """`rows.T @ rows`. For one or two rows, NumPy's own product takes twice as long."""
    return np.einsum("ki,kj->ij", rows, rows) if len(rows) <= 2 else rows.T @ rows


def inverse_root(matrix: Array) -> Array:
    """The symmetric `matrix^-½`. Raises `LinAlgError` unless `matrix` is positive definite."""
    values, vectors = np.linalg.eigh(matrix)
    if values[0] <= len(values) * EPS * values[-1]:
        raise np.linalg.LinAlgError("the matrix is not positive definite")
    half = vectors * values**-0.25
    return half @ half.T
