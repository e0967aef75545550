"""A new feature map needs one class and one registration, in memory and in a store."""

import pickle
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression

from lifestream import LIFE, DataError, Store, evaluate
from lifestream.core.arrays import Array, axes
from lifestream.core.features.feature_map import STEPS, FeatureMap
from lifestream.core.features.step import Scaling, Space
from lifestream.core.states import pooled
from lifestream.pipeline.moments import basis

SETTINGS = {"priors": "uniform", "whiten": True}


@dataclass(frozen=True, eq=False)
class Squares(Space):
    """Each standardised column beside its square. Uniform priors stand in for its setting."""

    offset: Array = axes("input")

    @property
    def width(self):
        return 2 * len(self.offset)

    def __call__(self, X):
        return np.hstack([X, X**2 - self.offset])

    @classmethod
    def width_for(cls, settings, inputs):
        return 2 * inputs if settings.priors == "uniform" else None

    @classmethod
    def learn(cls, states, settings):
        scaling = FeatureMap().scaling(pooled(states))
        return scaling, cls(np.ones(scaling.width))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(STEPS, "squares", Squares)


def table(seed, sites):
    """The class is whether `b` is far from 0, which no linear model sees. Sites differ in `a`."""
    rng = np.random.default_rng(seed)
    site = np.repeat(sites, 400)
    rows = pd.DataFrame(rng.normal(size=(len(site), 3)), columns=list("abc"))
    rows["a"] += np.repeat(rng.normal(size=len(sites)), 400)
    rows.loc[::50, "c"] = np.nan
    return rows.assign(site=site, far=np.where(rows.b.abs() > 0.7, "yes", "no"))


FIRST, LATER = table(0, list("pqrs")), table(1, ["t"])
X = FIRST[list("abc")]


def by_hand(rows):
    filled = X.fillna(X.mean())
    Z = ((rows[list("abc")].fillna(X.mean()) - filled.mean()) / filled.std(ddof=0)).to_numpy()
    return np.hstack([Z, Z**2 - 1])


def oracle(rows):
    """Plain LIFE on features that were made by hand. The states have equal sizes."""
    return LIFE(4, whiten=True).fit(by_hand(rows), rows.far, rows.site)


@pytest.mark.parametrize("weights", [None, np.ones(len(X))])
def test_a_registered_map_is_fitted_in_memory(weights):
    life, expected = LIFE(4, **SETTINGS).fit(X, FIRST.far, FIRST.site, weights), oracle(FIRST)
    assert_allclose(life.transform(X), expected.transform(by_hand(FIRST)), atol=1e-7)
    faulty = LATER[list("abc")] * [1, 4, 1]
    assert life.check(faulty).verdict == "drift"
    with pytest.raises(DataError, match="linear in the columns"):
        life.inverse_transform(life.transform(X))

    life = pickle.loads(pickle.dumps(life)).partial_fit(LATER[list("abc")], LATER.far, LATER.site)
    assert_allclose(life.eigenvalues_, oracle(pd.concat([FIRST, LATER])).eigenvalues_, rtol=1e-7)


def test_the_user_s_estimator_is_evaluated_on_the_mapped_rows():
    how = {"states": FIRST.site, "folds": 2, "estimator": LogisticRegression()}
    assert evaluate(LIFE(**SETTINGS), X, FIRST.far, **how).raw.mean[0] > 0.9
    assert evaluate(LIFE(), X, FIRST.far, **how).raw.mean[0] < 0.6


def test_a_registered_map_is_fitted_in_a_store_whose_refit_reads_only_new_rows(tmp_path):
    store = Store(tmp_path / "store", workers=1)
    store.ingest(FIRST, state_column="site", target="far")
    plain, model = store.fit(2), store.fit(4, **SETTINGS)
    assert_allclose(model.transform(X), oracle(FIRST).transform(by_hand(FIRST)), atol=1e-7)
    assert store.verify().ok
    assert store.evaluate().raw.scores.mean() > 0.7  # chance is 0.52

    LATER.to_parquet(later := tmp_path / "later.parquet")
    store.predict(later, to=tmp_path / "predicted.parquet")
    assert (
        pd.read_parquet(tmp_path / "predicted.parquet").far == LATER.far
    ).mean() > 0.7  # chance is 0.52
    store.report(tmp_path / "report.html")
    for refused in (
        lambda: store.align(later, to=tmp_path / "aligned.parquet"),
        lambda: store.export(tmp_path / "model.npz"),
        lambda: store.compare(plain.number),
    ):
        with pytest.raises(DataError, match=r"linear in the columns|different spaces"):
            refused()

    shutil.rmtree(tmp_path / "store" / "data" / "shards")
    store.ingest(LATER)
    assert store.check().verdict != "drift"
    refit = Store(tmp_path / "store", workers=1).fit(4, **SETTINGS)
    assert_allclose(refit.eigenvalues, oracle(pd.concat([FIRST, LATER])).eigenvalues_, rtol=1e-7)


def test_a_registered_map_follows_the_prefilter_of_wide_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(basis, "WIDE", 30)
    rows = np.random.default_rng(0).normal(size=(600, 40))
    store = Store(tmp_path, workers=1)
    store.ingest({"x": rows, "site": np.arange(600) % 3}, state_column="site")
    model = store.fit(3, rank=4, **SETTINGS)
    assert model.components.shape == (3, 2 * (4 + 16))
    assert_allclose(np.cov(model.transform({"x": rows}).T), np.eye(3), atol=0.01)


def test_maps_share_an_identity_only_if_they_are_equal():
    scaling = Scaling(np.zeros(2), np.ones(2))
    steps = [scaling, replace(scaling, bound=6.0), replace(scaling, centre=np.ones(2))]
    maps = [FeatureMap(), FeatureMap(prefilter=np.eye(2)), *map(FeatureMap().then, steps)]
    assert len({one.identity for one in maps}) == len(maps)
    assert [pickle.loads(pickle.dumps(one)).identity for one in maps] == [m.identity for m in maps]
