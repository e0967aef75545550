"""The predictors adapt where it helps, and know what to expect."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.neighbors import NearestCentroid
from sklearn.tree import DecisionTreeClassifier

from lifestream import LIFEClassifier, LIFERegressor
from lifestream.adapt.prediction.learners import Logistic
from lifestream.adapt.prediction.learning import learn
from lifestream.core.states import StatesInMemory, Summary
from lifestream.core.summarising.kernel import summarise
from lifestream.core.summarising.tags import encode
from lifestream.heldout import ridge
from lifestream.heldout.metrics import Expected, Task
from tests.adapt.worlds import classes

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def fitted():
    X, y, site = classes(0, states=30)
    old = site < 10
    model = LIFEClassifier().fit(X[old], y[old], site[old])
    return model, LogisticRegression().fit(X[old], y[old]), X[~old], y[~old], site[~old]


def test_adapting_beats_the_plain_model_as_it_said_it_would(fitted):
    model, plain, X, y, site = fitted
    assert model.score(X, y, states=site) > max(0.9, plain.score(X, y) + 0.15)
    assert model.score(X, y) > plain.score(X, y) - 0.05
    assert model.expected_.mean == pytest.approx(model.score(X, y, states=site), abs=0.05)
    assert model.expected_.mean > model.plain_.mean + 0.1
    assert sorted(model.expected_.scores) == sorted(map(str, range(10)))


def test_a_state_of_one_class_loses_nothing(fitted):
    model, _, X, y, site = fitted
    one = y == site % 3
    assert model.score(X[one], y[one], states=site[one]) >= model.score(X[one], y[one]) - 0.02


def test_a_state_depends_on_its_own_rows_alone_and_a_single_row_is_not_adapted_to(fitted):
    model, _, X, _, site = fitted
    order = np.random.default_rng(0).permutation(len(X))
    shuffled = model.predict_proba(X[order], site[order])[np.argsort(order)]
    assert_allclose(model.predict_proba(X[:150], site[:150]), shuffled[:150], atol=1e-8)
    assert_allclose(model.predict_proba(X[:1], site[:1]), model.predict_proba(X[:1]))


def test_probabilities_are_calibrated_in_new_states(fitted):
    model, _, X, y, site = fitted
    found = model.predict_proba(X, site)
    assert found.max(axis=1).mean() == pytest.approx(np.mean(found.argmax(1) == y), abs=0.04)


@pytest.mark.parametrize("own", [DecisionTreeClassifier(max_depth=4), NearestCentroid()])
def test_the_users_own_model_is_aligned_for(own):
    X, y, site = classes(1, states=12)
    old = site < 8
    model = LIFEClassifier(own).fit(X[old], y[old], site[old])
    alone = own.fit(X[old], y[old]).score(X[~old], y[~old])
    assert model.score(X[~old], y[~old], states=site[~old]) > alone + 0.1
    assert model.score(X[~old], y[~old]) == pytest.approx(alone, abs=0.02)


def numbers(seed, offsets, levels):
    """The states differ by offsets that mean nothing, or by levels that carry the target."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(30), 80)
    true = rng.normal(size=(len(site), 3)) + levels * rng.normal(size=(30, 3))[site]
    y = true @ [1, -1, 0.5] + 0.3 * rng.normal(size=len(site))
    return true + offsets * rng.normal(size=(30, 3))[site], y, site, site < 20


@pytest.mark.parametrize("own", [None, LinearRegression()])
@pytest.mark.parametrize(("offsets", "levels"), [(2, 0), (0, 2)])
def test_a_regressor_centres_states_only_if_their_means_say_nothing(offsets, levels, own):
    X, y, site, old = numbers(2, offsets, levels)
    model = LIFERegressor(own).fit(X[old], y[old], site[old])
    assert model.score(X[~old], y[~old], states=site[~old]) > 0.9
    assert (Ridge().fit(X[old], y[old]).score(X[~old], y[~old]) < 0.4) == bool(offsets)


def test_weights_count_as_copies_with_several_states_and_targets():
    X, y, site, _ = numbers(3, 1, 1)
    y, copies = np.column_stack([y, -y + X[:, 0]]), np.random.default_rng(0).integers(0, 3, len(X))
    weighted = LIFERegressor().fit(X, y, site, sample_weight=copies)
    repeated = LIFERegressor().fit(*(np.repeat(part, copies, 0) for part in (X, y, site)))
    assert_allclose(weighted.predict(X, site), repeated.predict(X, site), atol=0.02)


def test_moments_alone_are_enough():
    X, y, site = classes(4, states=9)
    found = summarise(X, encode(site, "states"), encode(y, "y"))
    bare = {name: Summary(summary.moments) for name, summary in found.items()}
    predictor = learn(StatesInMemory(bare).only(map(str, range(8)))).predictor
    right = predictor.rule_for(Summary(bare["8"].moments.marginal()))(X[site == 8]).argmax(axis=1)
    assert np.mean(right == y[site == 8]) > 0.88


@pytest.mark.parametrize("k", [2, 4])
def test_the_logistic_head_is_scikit_learns(k):
    X, y, _ = classes(5, states=2, k=k, shift=1)
    (summary,) = summarise(X, encode(y * 0, "states"), encode(y, "y")).values()
    path = ridge.Ridge.of(summary.moments, Task("accuracy", summary.moments.classes))
    logits = Logistic(X, y, np.ones(len(X)), path)(1 / 0.1)(X)
    theirs = LogisticRegression(C=0.1, tol=1e-8).fit(X, y).predict_log_proba(X)
    assert_allclose(np.diff(logits), np.diff(theirs), atol=0.05)


@pytest.mark.parametrize("states", [2, 10])
def test_the_interval_holds_nine_new_states_in_ten(states):
    draws = np.random.default_rng(7).normal(0.5, 0.02, (2000, states + 1))
    found = [Expected.of("r2", dict(enumerate(own[1:]))) for own in draws]
    inside = [e.low <= own[0] <= e.high for e, own in zip(found, draws, strict=True)]
    assert np.mean(inside) == pytest.approx(0.9, abs=0.025)


@pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")
@pytest.mark.parametrize("case", ["one class", "a class each", "tiny", "constant", "many classes"])
def test_awkward_data_gives_probabilities(case):
    X, y, site = classes(8, states=3, rows=100)
    y = {"one class": y * 0, "a class each": site, "many classes": np.arange(300) % 70}.get(case, y)
    if case == "tiny":
        site = np.arange(300) // 2
    if case == "constant":
        X = np.column_stack([X, X[:, 0], np.ones(300), site])
    found = LIFEClassifier().fit(X, y, site).predict_proba(X, site)
    assert_allclose(found.sum(axis=1), 1)
