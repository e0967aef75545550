"""States and targets as users give them, turned into what the kernel takes."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.summarising.kernel import Coded
from lifestream.core.wording import as_text

TargetType = Literal["class", "numeric"]

MOST_INFERRED_CLASSES = 32
"""Whole numbers with more distinct values than this are taken for a quantity."""


def encode(values: Any, what: str) -> Coded:
    """States or classes as codes of sorted names. `what` names them in an error."""
    array = _array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{what} must hold one value per row, but its shape is {array.shape}.")
    runs = _run_starts(array)
    codes, distinct = pd.factorize(array if runs is None else array[runs])
    if len(codes) and codes.min() < 0:
        raise DataError(f"{what} is missing (None or NaN) in row {np.argmin(codes)}.")
    names, same = np.unique(np.array([as_text(v) for v in distinct], object), return_inverse=True)
    codes = same.astype(np.int32)[codes]
    if runs is not None:
        codes = codes.repeat(np.diff(runs, append=len(array)))
    return Coded(codes, tuple(names))


def _run_starts(array: Any) -> Any:
    """Where each run of equal whole numbers begins, if the runs are long. Otherwise None."""
    if array.dtype.kind not in "iu":
        return None
    changes = array[1:] != array[:-1]
    long = np.count_nonzero(changes) < len(array) // 64
    return np.append(0, np.flatnonzero(changes) + 1) if long else None


def infer_target_type(y: Any) -> TargetType:
    array = _array(y)
    if array.ndim == 2 and array.shape[1] > 1:
        return "numeric"
    if array.dtype == object:
        array = pd.Series(array.ravel()).infer_objects().to_numpy()
    if array.dtype.kind not in "iuf" or isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        return "class"
    distinct = pd.unique(array.ravel())
    whole = np.all(distinct == np.round(distinct))
    return "class" if whole and len(distinct) <= MOST_INFERRED_CLASSES else "numeric"


def encode_target(y: Any, kind: TargetType) -> Coded | Array:
    if kind == "class":
        return encode(y, "y")
    try:
        numbers = np.asarray(y, dtype=np.float64)
    except ValueError as error:
        raise DataError(f"A numeric target must hold numbers: {error}") from None
    numbers = numbers.reshape(len(numbers), -1)
    if not (finite := np.isfinite(numbers).all(axis=1)).all():
        raise DataError(f"y is NaN or infinite in row {np.argmin(finite)}.")
    return numbers


def _array(values: Any) -> Any:
    # A list of text and NaN would otherwise become all text, and the NaN a name.
    array = np.asarray(values)
    return (
        np.asarray(values, object)
        if array.dtype.kind in "US" and not isinstance(values, np.ndarray)
        else array
    )
