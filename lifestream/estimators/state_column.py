"""States that travel as a column of `X`, through tools that pass an estimator nothing else."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from lifestream.core.errors import DataError
from lifestream.estimators import inputs


def split(estimator: Any, X: Any, states: Any, *, reset: bool = False) -> tuple[Any, Any]:
    """`X` without the estimator's `state_column`, and each row's state.

    After the fit, an array has the column where the fit's frame had it, as MAPIE and SHAP turn
    frames into arrays. Rows that come without the column keep the `states` that were given.
    """
    if (column := estimator.state_column) is None:
        return X, states
    X = inputs.as_pandas(X)
    if not isinstance(X, pd.DataFrame):
        X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
    if X.ndim != 2:
        return X, states
    if reset:
        estimator._state_place = _place(X, column)
    place = vars(estimator).get("_state_place")
    if isinstance(X, pd.DataFrame) and isinstance(column, str):
        place = X.columns.get_loc(column) if column in X.columns else None
    elif not reset and X.shape[1] == getattr(estimator, "n_features_in_", None):
        place = None
    if place is None or place >= X.shape[1]:
        return X, states
    if states is not None:
        raise DataError(f"The states are given twice: as states, and in the column {column!r}.")
    others = np.delete(np.arange(X.shape[1]), place)
    if isinstance(X, pd.DataFrame):
        return X.iloc[:, others], X.iloc[:, place]
    states = X[:, [place]].toarray()[:, 0] if sparse.issparse(X) else X[:, place]
    if states.dtype.kind == "f" and np.all(states % 1 == 0):  # as a frame's integers in an array
        states = states.astype(np.int64)
    return X[:, others], states


def _place(X: Any, column: str | int) -> int:
    if isinstance(column, Integral) and -X.shape[1] <= column < X.shape[1]:
        return int(column) % X.shape[1]
    names = list(getattr(X, "columns", ()))
    if names.count(column) != 1:
        raise DataError(
            f"state_column={column!r} must name one column of a data frame, or be the position of "
            f"one of the {X.shape[1]} columns of X."
        )
    return names.index(column)
