"""`evaluate`, for rows in memory."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone

from lifestream.core.errors import DataError
from lifestream.core.features.encoding import learn_encoding
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.summarising.tags import encode
from lifestream.core.wording import METRICS, as_text
from lifestream.estimators import blocks, inputs
from lifestream.estimators.base import warn
from lifestream.estimators.life import LIFE
from lifestream.estimators.scoring import EstimatorScorer, Scoring
from lifestream.life.evaluation import Evaluation, evaluate_states


def evaluate(
    life: LIFE,
    X: ArrayLike,
    y: ArrayLike | None = None,
    *,
    states: ArrayLike,
    folds: int | None = None,
    forward: bool = False,
    scoring: Scoring | None = None,
    estimator: BaseEstimator | None = None,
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
        How many groups of states to hold out in turn. By default 5, as in a fit.
    forward : bool
        Let each fold learn only from the states before it, in the sorted order of their values.
    scoring : str or callable, optional
        A scikit-learn scorer, or its name. Higher must be better. By default it is accuracy, the
        AUC or balanced accuracy where classes are skewed, or "r2" for numbers. That name stands
        for `1 − MSE / variance`, with the variance of the learning states.
    estimator : scikit-learn classifier or regressor, optional
        A copy is fitted to each method's features in each fold, about 20 times a fold, with all
        rows in memory. By default a regularised linear predictor is fitted from moments, or
        logistic or ridge regression if `scoring` needs an estimator.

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
    screened, kind = reader._summarise(X, y, states, None, reset=True)
    summarised = replace(screened.states, threaded=False)
    named = scoring if isinstance(scoring, str) and scoring in METRICS else None
    scorer, order = None, None
    if y is None and (scoring is not None or estimator is not None):
        raise DataError("scoring and estimator need a target: pass y.")
    if estimator is not None or scoring != named:
        rows = blocks.dense(inputs.validated_lazily(reader, X, reset=False).rows)
        features = reader._feature_map
        rows = (FeatureMap(learn_encoding(summarised)) if features.by_column else features)(rows)
        tags = encode(states, "states")
        scorer = EstimatorScorer(estimator, scoring, rows, np.asarray(y), tags, kind == "class")
    if forward:
        column = states if isinstance(states, pd.Series | pd.Categorical) else np.ravel(states)
        # Named as `encode` names them, which is by their values in a NumPy array.
        names = map(as_text, np.asarray(pd.factorize(column, sort=True)[1]))
        order = [name for name in dict.fromkeys(names) if name in summarised.summaries]
    columns = inputs.column_names(reader) if reader._feature_map.by_column else ()
    found = evaluate_states(
        summarised, settings, folds, scoring=named, order=order, scorer=scorer, columns=columns
    )
    notes = (*found.notes, *screened.oddities.notes(inputs.column_names(reader)))
    warn(notes)
    return replace(found, notes=notes)
