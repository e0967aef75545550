"""States in a column of `X` survive the tools that pass an estimator nothing else."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from lifestream import Align, DataError, LIFEClassifier, LIFERegressor, LifestreamWarning


@pytest.fixture(scope="module")
def sites():
    """Each site adds an offset that swamps the signal, so only a model that adapts does well."""
    rng = np.random.default_rng(0)
    site, y = np.repeat(np.arange(12), 80), rng.integers(0, 2, 960)
    X = rng.normal(size=(960, 2)) + 3 * y[:, None] + 8 * rng.normal(size=(12, 1))[site]
    frame = pd.DataFrame({"a": X[:, 0], "site": [f"s{i}" for i in site], "b": X[:, 1]})
    return frame.assign(kind=rng.choice(["u", "v"], 960)), y


@pytest.fixture(scope="module")
def model(sites):
    return LIFEClassifier(heads="linear", state_column="site").fit(*sites)


def test_the_column_gives_what_states_give(sites, model):
    frame, y = sites
    X, states = frame.drop(columns="site"), frame["site"]
    apart = LIFEClassifier(heads="linear").fit(X, y, states=states).predict_proba(X, states)
    for given in frame, frame.to_numpy(), frame[["site", "a", "b", "kind"]]:
        np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).predict_proba(given), apart)
    np.testing.assert_allclose(model.predict_proba(X, states), apart)


def test_a_model_of_categories_passes_the_probe_by_which_mapie_sees_that_it_is_fitted(model):
    with pytest.warns(LifestreamWarning, match="no column names"):
        assert model.predict(np.zeros((1, model.n_features_in_)))[0] in model.classes_


def test_scorers_and_searches_adapt(sites, model):
    frame, y = sites
    folds = list(GroupKFold(2).split(frame, groups=frame["site"]))
    assert cross_val_score(model, frame, y, cv=folds, scoring="accuracy").mean() > 0.9
    assert np.mean(cross_val_predict(model, frame, y, cv=folds) == y) > 0.9
    search = GridSearchCV(model, {"threshold": [0.5]}, cv=folds, scoring="roc_auc", refit=False)
    assert search.fit(frame, y).best_score_ > 0.95


def test_a_model_that_adapts_warns_without_states(sites, model):
    frame, y = sites
    with pytest.warns(LifestreamWarning, match="one by one.*state_column="):
        assert model.score(frame.drop(columns="site"), y) < 0.8
    with warnings.catch_warnings(action="error"):
        assert model.score(frame, y) > 0.9


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_a_position_names_a_column_of_an_array(sites, form):
    frame, y = sites
    X, states = frame[["a", "b"]].to_numpy(), frame["site"].factorize()[0]
    apart = LIFERegressor(heads="linear").fit(X, y, states=states).predict(X, states)
    both = form(np.column_stack([X, states]))
    model = LIFERegressor(heads="linear", state_column=-1).fit(both, y)
    np.testing.assert_allclose(model.predict(both), apart, atol=1e-6)
    assert set(model.estimate_scores(both)) == set(map(str, range(12)))


def test_align_takes_the_column_and_leaves_it_out(sites):
    frame, y = sites
    apart = Align().fit_transform(frame.drop(columns="site"), states=frame["site"])
    pd.testing.assert_frame_equal(Align(state_column="site").fit_transform(frame), apart)
    numbers, old = frame.drop(columns="kind"), frame.index < 640
    pipeline = make_pipeline(Align(state_column="site"), LogisticRegression())
    assert pipeline.fit(numbers[old], y[old]).score(numbers[~old], y[~old]) > 0.9
    assert list(pipeline[:1].get_feature_names_out(numbers.columns)) == ["a", "b"]


def test_a_column_that_is_absent_or_given_twice_is_refused(sites, model):
    frame, y = sites
    with pytest.raises(DataError, match="'clinic' must name one column"):
        LIFEClassifier(state_column="clinic").fit(frame, y)
    with pytest.raises(DataError, match="given twice"):
        model.predict(frame, states=frame["site"])
