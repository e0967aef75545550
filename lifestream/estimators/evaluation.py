"""`evaluate`, for rows in memory."""

from __future__ import annotations

import warnings
from typing import Any

from sklearn.base import clone

from lifestream.core.errors import DataError, LifestreamWarning
from lifestream.core.states import StatesInMemory
from lifestream.estimators.life import LIFE, sound_states
from lifestream.evaluation import Evaluation, evaluate_states


def evaluate(
    life: LIFE, X: Any, y: Any = None, *, states: Any, folds: int | None = None
) -> Evaluation:
    """Does LIFE help here? Hold states out, refit without them, and score them across k.

    Parameters
    ----------
    life : LIFE
        Its settings are evaluated. It need not be fitted, and does not change.
    X : (rows, features) array, data frame, Dask array or xarray DataArray
    y : (rows,) or (rows, targets) array, optional
        Classes or numbers to predict. Without it, only the state is guessed.
    states : (rows,) array
    folds : int, optional
        How many groups of states to hold out in turn. By default 10, or 5 past 100 states.

    Returns
    -------
    Evaluation
        Each of its notes is also given as a warning.

    Examples
    --------
    >>> from lifestream.datasets import make_planted
    >>> problem = make_planted(n_stable=4, n_shifting=2, n_states=6, seed=0)
    >>> evaluate(LIFE(), problem.X, states=problem.states).recommended_k
    4
    """
    if not isinstance(life, LIFE):
        raise DataError("The first argument gives the settings: evaluate(LIFE(), X, y, states=…).")
    settings = life._settings()
    # A conditional estimator keeps the target in its summaries, which the scores need.
    reader = clone(life).set_params(conditional=life.conditional or y is not None)
    summaries, _ = reader._summarise(X, y, states, None, reset=True)
    found = evaluate_states(
        StatesInMemory(sound_states(summaries, settings).summaries), settings, folds
    )
    for note in found.notes:
        warnings.warn(note, LifestreamWarning, stacklevel=2)
    return found
