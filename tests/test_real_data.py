"""Prediction and alignment on the real tables that scikit-learn ships, beside plain baselines.

Those tables name no states. Either a real column gives them, or rows are dealt among instruments
that each add a gain and an offset of their own.
"""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import scale

from lifestream import Align, LIFEClassifier, LIFERegressor


def through_instruments(X, count):
    rng = np.random.default_rng(0)
    states, shape = rng.permutation(len(X)) % count, (count, X.shape[1])
    gains, offsets = rng.lognormal(0, 0.2, shape), rng.normal(0, 1.5, shape)
    return X * gains[states] + offsets[states], states


@pytest.mark.parametrize("load", [load_breast_cancer, load_digits])
def test_adapting_wins_back_most_of_what_new_instruments_cost(load):
    X, y = load(return_X_y=True)
    clean = (X - X.mean(axis=0)) / (X.std(axis=0) + (load is load_digits))
    measured, states = through_instruments(clean, 12)
    old = states < 8

    def plain(rows):
        return LogisticRegression(max_iter=1000).fit(rows[old], y[old]).score(rows[~old], y[~old])

    model = LIFEClassifier().fit(measured[old], y[old], states=states[old])
    ours = np.mean(model.predict(measured[~old], states=states[~old]) == y[~old])
    assert plain(measured) < plain(clean) - 0.05
    assert ours > (plain(measured) + plain(clean)) / 2


def test_patients_of_a_new_age_are_predicted_about_as_well_as_by_ridge_regression():
    X, y = load_diabetes(return_X_y=True)
    ages, X = X[:, 0].argsort(kind="stable").argsort() * 8 // len(X), scale(X[:, 1:])
    ours, ridge = np.empty_like(y), np.empty_like(y)
    for fold in range(4):
        new = ages % 4 == fold
        model = LIFERegressor().fit(X[~new], y[~new], states=ages[~new])
        ours[new] = model.predict(X[new], states=ages[new])
        ridge[new] = Ridge().fit(X[~new], y[~new]).predict(X[new])
    assert r2_score(y, ours) > r2_score(y, ridge) - 0.03


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_aligning_without_labels_lets_labels_transfer_between_instruments(load):
    X, y = load(return_X_y=True)
    measured, states = through_instruments(scale(X), 3)

    def transfer(rows):
        models = (KNeighborsClassifier(15).fit(rows[states == s], y[states == s]) for s in range(3))
        return np.mean([m.score(rows[states != s], y[states != s]) for s, m in enumerate(models)])

    assert transfer(measured) < transfer(scale(X)) - 0.05
    assert transfer(Align().fit_transform(measured, states=states)) > transfer(scale(X)) - 0.03
