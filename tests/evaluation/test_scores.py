"""Scores from moments and samples, against scikit-learn on the raw rows."""

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

from lifestream import LIFE, DataError, LifestreamWarning, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")

SIZES = [300, 500, 400, 350]


def problem(numeric):
    rng = np.random.default_rng(0)
    states = np.repeat(np.arange(len(SIZES)), SIZES)
    if numeric:
        y = rng.normal(size=(len(states), 2)) * [1, 30] + [0, 500] + 0.3 * states[:, None]
        X = (y - [0, 500]) / [1, 30] @ rng.normal(size=(2, 7)) * 0.5
    else:
        y = (rng.integers(0, 3, len(states)) + (rng.random(len(states)) < 0.1 * states)) % 3
        X = rng.normal(size=(3, 7))[y] * 0.6
    X += rng.normal(size=X.shape)
    X[:, :2] = X[:, :2] * (1 + 0.4 * states[:, None]) + rng.normal(size=(len(SIZES), 2))[states]
    return X @ rng.normal(size=(7, 7)) + 100, y, states


def oracle(Z, y, learn):
    if y.ndim == 1:
        return LinearDiscriminantAnalysis().fit(Z[learn], y[learn]).score(Z[~learn], y[~learn])
    errors = LinearRegression().fit(Z[learn], y[learn]).predict(Z[~learn]) - y[~learn]
    return 1 - np.mean(np.mean(errors**2, axis=0) / y[learn].var(axis=0))


@pytest.mark.parametrize("conditional", [True, False])
@pytest.mark.parametrize("numeric", [True, False])
def test_every_method_scores_as_scikit_learn_does(numeric, conditional):
    X, y, states = problem(numeric)
    found = evaluate(LIFE(conditional=conditional), X, y, states=states)
    assert found.metric == ("r2" if numeric else "accuracy")
    means = np.array([X[states == s].mean(axis=0) for s in range(len(SIZES))])

    for held in range(len(SIZES)):
        learn = states != held
        life = LIFE(7, conditional).fit(X[learn], y[learn], states=states[learn]).transform(X)
        pca = PCA(whiten=True).fit(X[learn]).transform(X)
        shifts = np.array([pca[states == s].mean(axis=0) for s in set(states[learn])])
        erased = pca @ np.linalg.svd(shifts)[2][len(shifts) - 1 :].T
        features = {
            "life": [life[:, :k] for k in range(1, 8)],
            "pca": [pca[:, :k] for k in range(1, 8)],
            "raw": [X],
            "centred": [X - means[states]],
            "erased": [erased],
        }
        # scikit-learn divides the covariance by rows − classes, which may flip a borderline row.
        tolerance = 1e-4 if numeric else 1.01 / SIZES[held]
        for method, each in features.items():
            expected = [oracle(Z, y, learn) for Z in each]
            assert getattr(found, method).scores[held] == pytest.approx(expected, abs=tolerance)
    assert found.erased.k == (5,)
    assert found.life.worst == pytest.approx(found.life.scores.min(axis=0))


def test_the_guess_is_that_of_a_quadratic_discriminant():
    X, _, states = problem(numeric=False)
    found = evaluate(LIFE(), X, states=states)
    for held in range(len(SIZES)):
        learn = states != held
        Z = LIFE(7).fit(X[learn], states=states[learn]).transform(X)
        qda = QuadraticDiscriminantAnalysis(priors=[0.5, 0.5])
        expected = [
            cross_val_score(qda, Z[:, :k], learn, scoring="balanced_accuracy", cv=3).mean()
            for k in (2, 5, 7)
        ]
        # Both are estimates from some hundred rows, with a standard error of about 0.02.
        assert found.life.guesses[held, [1, 4, 6]] == pytest.approx(expected, abs=0.07)
    assert found.life.guess[1] < 0.55 < 0.65 < found.raw.guess[0]


def test_the_variance_held_by_pca_is_its_explained_variance():
    X, _, states = problem(numeric=False)
    ratios = [PCA().fit(X[states != s]).explained_variance_ratio_ for s in range(len(SIZES))]
    found = evaluate(LIFE(), X, states=states)
    assert found.pca.variance == pytest.approx(np.cumsum(np.mean(ratios, axis=0)), abs=1e-5)
    assert np.all(found.life.variance <= found.pca.variance + 1e-6)


def test_many_features_and_few_rows_do_not_give_away_identical_states():
    X = np.random.default_rng(0).normal(size=(12 * 80, 60))
    found = evaluate(LIFE(), X, states=np.repeat(range(12), 80))
    assert found.raw.guess == pytest.approx(0.5, abs=0.04)
    assert found.verdict == "keep_everything"


def test_a_change_in_class_balance_gives_the_state_away_only_without_the_target():
    rng, states = np.random.default_rng(0), np.repeat(range(4), 800)
    y = (rng.random(len(states)) < np.array([0.05, 0.1, 0.9, 0.95])[states]) * 1
    X = rng.normal(size=(len(y), 4)) + 3 * y[:, None]
    with pytest.warns(LifestreamWarning, match="confounded"):
        given = evaluate(LIFE(conditional=True), X, y, states=states)
    with pytest.warns(LifestreamWarning, match="confounded"):
        ignored = evaluate(LIFE(), X, y, states=states)
    assert given.raw.guess[0] < 0.56 < 0.7 < ignored.raw.guess[0]
    explained = LinearRegression().fit(np.eye(4)[states], y).score(np.eye(4)[states], y)
    assert [given.confounding, ignored.confounding] == pytest.approx([explained] * 2)


def test_a_class_that_only_the_held_out_state_has_is_missed():
    X, y, states = problem(numeric=False)
    y = np.where(states == 0, 9, y)
    found = evaluate(LIFE(conditional=True), X, y, states=states)
    assert not found.life.scores[0].any()
    assert found.to_dict()["methods"]["raw"][0]["worst_state"] == "0"


@pytest.mark.parametrize("numeric", [True, False])
def test_null_columns_and_units_change_nothing(numeric):
    X, y, states = problem(numeric)
    messy = np.column_stack([X * np.geomspace(1e-5, 1e5, 7), X[:, 0], np.ones(len(X))])
    plain, found = (evaluate(LIFE(conditional=True), A, y, states=states) for A in (X, messy))
    assert found.life.scores == pytest.approx(plain.life.scores, abs=0.004)
    assert found.raw.scores == pytest.approx(plain.raw.scores, abs=0.004)


def test_a_column_that_names_the_state_or_the_target_is_scored():
    X, y, states = problem(numeric=False)
    found = evaluate(LIFE(conditional=True), np.c_[X, np.eye(4)[states], y], y, states=states)
    assert found.raw.worst[0] == 1
    assert found.raw.guess[0] > 0.8


def test_the_estimator_is_left_alone_and_bad_arguments_are_named():
    X, y, states = problem(numeric=False)
    life = LIFE()
    assert len(evaluate(life, X, y, states=states, folds=2).to_frame()) == 7 + 7 + 3
    assert vars(life) == vars(LIFE())
    with pytest.raises(DataError, match="folds"):
        evaluate(life, X, states=states, folds=1)
    with pytest.raises(DataError, match="first argument"):
        evaluate(X, y, states=states)
    with pytest.raises(DataError, match="at least two"):
        evaluate(life, X, states=states * 0)
