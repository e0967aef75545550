"""When the float32 product, which is twice as fast, is accurate enough."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from lifestream.core.arrays import Array, Rows, input_eps
from lifestream.core.errors import DataError
from lifestream.core.subspace import product_tolerance
from lifestream.core.summarising.kernel import Product

Precision = Literal["auto", "float32", "float64"]

MIN_FEATURES = 256
MIN_NARROW = 64, 2**24
"""Narrower products are quick anyway, unless they have this many features and this many values."""
MIN_ROWS_PER_FEATURE = 32
"""With fewer rows, the pilot costs as much as float32 saves."""
MARGIN = 30
"""How far above float32's rounding error every real eigenvalue must stand."""
MOST_CANCELLATION = 10
"""How much larger than a feature the terms that sum to it may be. Rounding grows in proportion."""
_FULL_BATCH_BYTES = 4 << 20


def choose_product(
    precision: Precision, dtype: np.dtype[Any], shape: tuple[int, int], pilot: Callable[[int], Rows]
) -> Product:
    """The type for the products of rows of this `dtype` and `shape`.

    `pilot(n)` gives about `n` rows from all over the data. It is called only if needed.
    """
    if precision not in ("auto", "float32", "float64"):
        raise DataError(f"precision must be 'auto', 'float32' or 'float64', not {precision!r}.")
    if precision != "auto":
        return precision
    rows, width = shape
    slow = width >= MIN_FEATURES or (width >= MIN_NARROW[0] and rows * width >= MIN_NARROW[1])
    if not (slow and np.can_cast(dtype, np.float32)):
        return "float64"
    if rows < MIN_ROWS_PER_FEATURE * width:
        return "float64"
    return "float32" if _well_conditioned(pilot(3 * max(width, MIN_FEATURES))) else "float64"


def begins_stream(first: Rows) -> bool:
    """Whether a file's first batch is so large that many more rows may follow."""
    return first.nbytes >= _FULL_BATCH_BYTES


def product_for_stream(precision: Precision, first: Rows) -> Product:
    """As `choose_product`, for rows of which only the first batch is known."""
    shape = sys.maxsize if begins_stream(first) else len(first), first.shape[1]
    return choose_product(
        precision, first.dtype, shape, lambda n: first[:: max(len(first) // n, 1)]
    )


def suits_float32(weights: Array, covariance: Array) -> bool:
    """Whether centred rows of this covariance may be multiplied by `weights` in float32."""
    variance = covariance.diagonal()
    if len(weights) < MIN_FEATURES or variance.max() > 1e20 or np.abs(weights).max() > 1e10:
        return False
    features = np.sum(weights * (covariance @ weights), axis=0)
    return bool(np.all(variance @ weights**2 <= MOST_CANCELLATION**2 * features))


def _well_conditioned(rows: Rows) -> bool:
    """Whether each direction of the pilot is either plainly null or plainly real in float32."""
    n, width = rows.shape
    if n < 2 * width or not np.isfinite(rows).all():
        return False
    mean = rows.mean(axis=0, dtype=np.float64)
    centred = rows - mean
    covariance = centred.T @ centred / n
    live = np.flatnonzero(covariance.diagonal() > 0)
    variance = covariance.diagonal()[live]
    if not len(live) or variance.max() > 1e20 or variance.min() < 1e-20:
        return False
    scale = np.sqrt(variance)
    values = np.linalg.eigvalsh(covariance[np.ix_(live, live)] / scale / scale[:, None])
    quantisation = input_eps(rows.dtype) ** 2 * np.mean(1 + mean[live] ** 2 / variance)
    null = quantisation + product_tolerance(0, values[-1], width)
    real = MARGIN * product_tolerance(input_eps(np.dtype("float32")), values[-1], width)
    return not np.any((values > null) & (values < real))
