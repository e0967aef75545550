"""Other ways to predict in a new state, each a `Method` of the protocol.

skada and neuroCombat come with the `adapt-benchmarks` dependency group.
"""

from __future__ import annotations

import contextlib
import io
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from benchmarks.accuracy.protocol import folds, plain, plain_model, score


def tuned(learning):
    """The plain model, with its penalty chosen on held-out learning states."""

    def fitted(strength, rows):
        penalty = {"alpha": strength} if rows.metric == "r2" else {"C": 1 / strength}
        return plain_model(rows.metric).set_params(**penalty).fit(rows.X, rows.y)

    def held_out(strength):
        scores = []
        for seen, held in folds(learning.states):
            model = fitted(strength, rest := learning[np.isin(learning.states, seen)])
            scores += [score(model, learning[learning.states == name], rest) for name in held]
        return np.mean(scores)

    strengths = [1, 10, 100, 1e3, 1e4, 1e5] if learning.metric == "r2" else [0.1, 1, 10, 100, 1e3]
    return fitted(max(strengths, key=held_out), learning)


def trees(metric):
    kind = HistGradientBoostingRegressor if metric == "r2" else HistGradientBoostingClassifier
    return kind(max_iter=60, early_stopping=False, max_bins=63, random_state=0)


def boosting(learning):
    return trees(learning.metric).fit(learning.X, learning.y)


class Mapped:
    """A model that is given each new state after `onto` has moved it to the learning rows."""

    def __init__(self, model, onto):
        self.model, self.onto = model, onto

    def predict(self, X):
        return self.model.predict(self.onto(X))

    def predict_proba(self, X):
        return self.model.predict_proba(self.onto(X))


def _skada(learning, adapter):
    def onto(X):
        domains = np.repeat([1, -1], [len(X), len(learning.X)])
        both = np.vstack([X, learning.X])
        return adapter.fit_transform(both, sample_domain=domains)[: len(X)]

    return Mapped(plain(learning), onto)


def coral(learning):
    from skada import CORALAdapter

    return _skada(learning, CORALAdapter())


def linear_transport(learning):
    """With a ridge, as skada's default of 1e-8 cannot serve states with fewer rows than columns."""
    from skada import LinearOTMappingAdapter

    return _skada(learning, LinearOTMappingAdapter(reg=0.01))


def combat_rows(X, states, **covariates):
    """neuroCombat's output. Columns that are constant in a state are left as they are."""
    from neuroCombat import neuroCombat

    codes = np.unique(states, return_inverse=True)[1]
    varies = (pd.DataFrame(X).groupby(codes).std() > 1e-9).all().to_numpy()
    out, frame = X.copy(), pd.DataFrame({"batch": codes, **covariates})
    with contextlib.redirect_stdout(io.StringIO()):
        found = neuroCombat(X[:, varies].T, frame, "batch", continuous_cols=list(covariates))
    out[:, varies] = found["data"].T
    return out


def combat(learning):
    """The learning states are harmonised, and then each new one with their pool, which stays put.

    neuroCombat's own `ref_batch` fails with NumPy 2.
    """
    pool = combat_rows(learning.X, learning.states)

    def onto(X):
        batches = np.repeat([0, 1], [len(pool), len(X)])
        moved, new = np.split(combat_rows(np.vstack([pool, X]), batches), [len(pool)])
        return (new - moved.mean(0)) * (pool.std(0) + 1e-9) / (moved.std(0) + 1e-9) + pool.mean(0)

    return Mapped(plain(replace(learning, X=pool)), onto)
