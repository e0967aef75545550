"""Scores from moments and samples, against scikit-learn on the raw rows."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from lifestream import LIFE, DataError, LifestreamWarning, evaluate
from lifestream.life import validation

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


PENALTY = 0.1


@pytest.fixture
def one_penalty(monkeypatch):
    monkeypatch.setattr(validation, "PENALTIES", (PENALTY,))


class Penalised:
    """A covariance estimator for scikit-learn's discriminant."""

    def fit(self, X):
        self.covariance_ = np.atleast_2d(np.cov(X.T, bias=True)) + PENALTY * np.eye(X.shape[1])


def discriminant(**settings):
    return LinearDiscriminantAnalysis("lsqr", covariance_estimator=Penalised(), **settings)


def oracle(X, filters, y, learn):
    """The score from an orthonormal basis of the filters, in standardised columns."""
    scale = X[learn].std(axis=0)
    Z = X / scale @ np.linalg.qr(filters * scale[:, None])[0]
    if y.ndim == 1:
        return discriminant().fit(Z[learn], y[learn]).score(Z[~learn], y[~learn])
    errors = Ridge(PENALTY * learn.sum()).fit(Z[learn], y[learn]).predict(Z[~learn]) - y[~learn]
    return 1 - np.mean(np.mean(errors**2, axis=0) / y[learn].var(axis=0))


@pytest.mark.usefixtures("one_penalty")
@pytest.mark.parametrize("conditional", [True, False])
@pytest.mark.parametrize("numeric", [True, False])
def test_every_method_scores_as_scikit_learn_does(numeric, conditional):
    X, y, states = problem(numeric)
    found = evaluate(LIFE(conditional=conditional), X, y, states=states)
    assert found.metric == ("r2" if numeric else "accuracy")
    means = np.array([X[states == s].mean(axis=0) for s in range(len(SIZES))])

    for held in range(len(SIZES)):
        learn = states != held
        life = LIFE(7, conditional, whiten=True).fit(X[learn], y[learn], states=states[learn])
        pca = PCA().fit(X[learn])
        axes = pca.components_.T / np.sqrt(pca.explained_variance_)
        shifts = (np.delete(means, held, axis=0) - pca.mean_) @ axes
        features = {
            "life": [(X, life.components_[:k].T) for k in range(1, 8)],
            "pca": [(X, axes[:, :k]) for k in range(1, 8)],
            "raw": [(X, np.eye(7))],
            "centred": [(X - means[states], np.eye(7))],
            "erased": [(X, axes @ np.linalg.svd(shifts)[2][len(shifts) - 1 :].T)],
        }
        for method, each in features.items():
            expected = [oracle(*own, y, learn) for own in each]
            assert getattr(found, method).scores[held] == pytest.approx(expected, abs=1e-6)
    assert found.erased.k == (5,)
    assert found.life.worst == pytest.approx(found.life.scores.min(axis=0))


def test_the_guess_is_that_of_a_quadratic_discriminant():
    X, _, states = problem(numeric=False)
    found = evaluate(LIFE(), X, states=states)
    for held in range(len(SIZES)):
        learn = states != held
        Z = LIFE(7, whiten=True).fit(X[learn], states=states[learn]).transform(X)
        qda = QuadraticDiscriminantAnalysis(priors=[0.5, 0.5])
        expected = [
            cross_val_score(qda, Z[:, :k], learn, scoring="balanced_accuracy", cv=3).mean()
            for k in (2, 5, 7)
        ]
        # Both are estimates from some hundred rows, with a standard error of about 0.02.
        assert found.life.guesses[held, [1, 4, 6]] == pytest.approx(expected, abs=0.07)
    assert found.life.guess[1] < 0.55 < 0.65 < found.raw.guess[0]


def test_the_variance_held_is_what_the_features_explain_of_the_standardised_columns():
    X, _, states = problem(numeric=False)

    def explained(rows, Z):
        return LinearRegression().fit(Z, rows).score(Z, rows)

    parts = [X[states != s] for s in range(len(SIZES))]
    expected = np.mean([explained(rows, PCA(3).fit_transform(rows)) for rows in parts])
    assert evaluate(LIFE(), X, states=states).pca.variance[2] == pytest.approx(expected)
    life = LIFE(3).fit(X, states=states)
    assert life.variance_kept_ == pytest.approx(explained(X, life.transform(X)))


def skewed(seed=0):
    rng, states = np.random.default_rng(seed), np.repeat(range(5), 400)
    y = np.where(rng.random(len(states)) < 0.08, "mine", "clear")
    X = rng.normal(size=(len(y), 3)) + 0.5 * (y == "mine")[:, None]
    return X + 0.3 * rng.normal(size=(5, 3))[states], y, states


def held_out(estimator, X, y, states, scoring):
    steps = make_pipeline(StandardScaler(), estimator)
    return cross_val_score(steps, X, y, groups=states, cv=LeaveOneGroupOut(), scoring=scoring)


@pytest.mark.usefixtures("one_penalty")
def test_skewed_classes_lead_with_the_auc_beside_the_trivial_baseline():
    X, y, states = skewed()
    found = evaluate(LIFE(), X, y, states=states)
    auc, balanced, accuracy = found.scores
    assert (found.metric, auc.trivial.mean, balanced.trivial.mean) == ("roc_auc", 0.5, 0.5)
    assert accuracy.trivial.mean == pytest.approx(np.mean(y == "clear"))
    assert accuracy.raw.mean == pytest.approx(accuracy.trivial.mean, abs=0.005)
    expected = held_out(discriminant(), X, y, states, "roc_auc")
    assert found.raw.scores[:, 0] == pytest.approx(expected)
    ends = stats.ttest_1samp(expected, 0).confidence_interval(0.95)
    assert (auc.raw.low, auc.raw.high) == pytest.approx(tuple(ends))
    even = held_out(discriminant(priors=[0.5, 0.5]), X, y, states, "balanced_accuracy")
    assert balanced.raw.mean == pytest.approx(even.mean(), abs=0.01)  # it pools covariances evenly
    assert found.to_dict()["scores"]["roc_auc"]["raw"]["low"] == auc.raw.low


def test_a_penalty_is_chosen_that_suits_many_columns_and_few_rows():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    X, states = rng.normal(size=(200, 150)) + 0.25 * y[:, None], np.arange(200) // 40
    plain = held_out(LinearDiscriminantAnalysis(), X, y, states, "accuracy").mean()
    assert evaluate(LIFE(), X, y, states=states).raw.mean[0] > plain + 0.15


def f1(estimator, X, y):
    return metrics.f1_score(y, estimator.predict(X), average="macro")


@pytest.mark.parametrize(
    ("estimator", "scoring", "name"),
    [
        (DecisionTreeClassifier(max_depth=3, random_state=0), None, "roc_auc"),
        (DecisionTreeClassifier(max_depth=3, random_state=0), f1, "f1"),
        (None, "neg_log_loss", "neg_log_loss"),
    ],
)
def test_the_users_estimator_and_scorer_give_what_cross_validation_gives(estimator, scoring, name):
    X, y, states = skewed()
    found = evaluate(LIFE(), X, y, states=states, estimator=estimator, scoring=scoring)
    expected = held_out(estimator or LogisticRegression(), X, y, states, scoring or name)
    assert (found.metric, found.verdict) == (name, "keep_everything")
    assert found.raw.scores[:, 0] == pytest.approx(expected, abs=1e-6)
    assert found.life.scores[:, -1] == pytest.approx(expected, abs=1e-6)
    assert found.predictor in found.method
    assert found.headline in found._repr_html_()


def test_the_users_regressor_is_scored_against_the_learning_variance():
    X, y, states = problem(numeric=True)
    own = evaluate(LIFE(), X, y, states=states, estimator=LinearRegression())
    errors = LinearRegression().fit(X[states > 0], y[states > 0]).predict(X) - y
    expected = 1 - np.mean(np.mean(errors[states == 0] ** 2, axis=0) / y[states > 0].var(axis=0))
    assert own.raw.scores[0, 0] == pytest.approx(expected)


def test_forward_folds_learn_nothing_from_later_states():
    X, y, states = skewed()
    days = np.array([7, 8, 9, 10, 11])[states]
    found = evaluate(LIFE(), X, y, states=days, forward=True)
    before = dict(zip(found.states, found.life.scores, strict=True))
    assert {name for name, own in before.items() if np.isnan(own).all()} == {"7", "8"}
    X[days == 11] = -3 * X[days == 11]
    found = evaluate(LIFE(), X, y, states=days, forward=True)
    after = dict(zip(found.states, found.life.scores, strict=True))
    assert [np.allclose(before[day], after[day]) for day in ("9", "10", "11")] == [1, 1, 0]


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
        ignored = evaluate(LIFE(conditional=False), X, y, states=states)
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
def test_constant_columns_and_units_change_nothing(numeric):
    X, y, states = problem(numeric)
    messy = np.column_stack([X * np.geomspace(1e-5, 1e5, 7), np.ones(len(X))])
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
    for wrong, message in (
        ({"scoring": "best"}, "get_scorer_names"),
        ({"scoring": "roc_auc"}, "for this target"),
        ({"estimator": PCA()}, "classifier or a regressor"),
    ):
        with pytest.raises(DataError, match=message):
            evaluate(life, X, y, states=states, **wrong)
    with pytest.raises(DataError, match="need a target"):
        evaluate(life, X, states=states, scoring="accuracy")
    with pytest.raises(DataError, match="three states"):
        evaluate(life, X, y, states=states % 2, forward=True)
    with pytest.raises(DataError, match="first argument"):
        evaluate(X, y, states=states)
    with pytest.raises(DataError, match="at least two"):
        evaluate(life, X, states=states * 0)
