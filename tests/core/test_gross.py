"""A few gross values change neither a fit nor a verdict, and are named."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from lifestream import LIFE, DataError, LIFERegressor, LifestreamWarning, evaluate
from lifestream.core.summarising.kernel import Coded, summarise
from lifestream.core.summarising.screening import gross_cells

ROWS = 4100
"""Of each state: one whole block, and four rows more."""


def draw(seed, states=4):
    site = np.repeat(np.arange(states), ROWS)
    X = np.random.default_rng(seed).normal(size=(len(site), 5))
    X[:, 0] += site
    return X, site


@pytest.mark.parametrize("value", [-999.0, 1e12, 1e300])
@pytest.mark.parametrize("rows", [[7], [ROWS - 1], [5, 900, 2000, 9000]])
def test_the_fit_equals_that_without_the_rows(value, rows):
    X, site = draw(0)
    clean = LIFE(priors="uniform").fit(np.delete(X, rows, 0), states=np.delete(site, rows))
    X[rows, 3] = value
    with pytest.warns(LifestreamWarning, match=f"Left out {len(rows)} row.*'x3' in row {rows[0]}"):
        life = LIFE(priors="uniform").fit(X, states=site)
    assert life.n_components_ == clean.n_components_ == 4
    assert np.allclose(life.eigenvalues_, clean.eigenvalues_, atol=1e-5)


def test_a_gross_value_neither_raises_an_alarm_nor_hides_one():
    X, site = draw(0)
    X[7, 3] = -999
    with warnings.catch_warnings(action="ignore"):
        life = LIFE().fit(X, states=site)
    new = draw(1, states=1)[0]
    new[20, 2] = 9999
    found = life.check(new)
    assert found.verdict == life.check(np.delete(new, 20, 0)).verdict != "drift"
    assert any("'x2' in row 20" in note for note in found.notes)
    assert life.check(new + np.array([0, 0, 0, 3, 0])).verdict == "drift"
    new[::10, 2] = 9999
    assert life.check(new).verdict == "drift"


@pytest.mark.parametrize("weights", [None, np.ones(2 * ROWS)])
def test_shrinkage_zero_gives_the_exact_figures(weights):
    X, site = draw(0, states=2)
    X[7, 3] = -999
    with pytest.warns(LifestreamWarning, match="takes in 1 row"):
        life = LIFE(2, shrinkage=0).fit(X, states=site, sample_weight=weights)
    (m0, c0), (m1, c1) = ((x.mean(0), np.cov(x.T, bias=True)) for x in (X[:ROWS], X[ROWS:]))
    gap = np.outer(m0 - m1, m0 - m1)
    both_ways = np.trace(np.linalg.solve(c0, c1 + gap) + np.linalg.solve(c1, c0 + gap)) / 2 - 5
    assert life.dependence_ == pytest.approx(both_ways / 4, rel=1e-9)


def test_gross_rows_keep_their_classes():
    X, site = draw(0, states=1)
    y = Coded(np.arange(ROWS) % 2, ("a", "b"))
    X[7, 3] = -999
    whole = summarise(X, Coded(site, ("s",)), y)["s"].unscreened().moments
    assert np.allclose(whole.means, [X[::2].mean(0), X[1::2].mean(0)])
    assert np.allclose(whole.covariance, np.cov(X.T, bias=True))


@pytest.mark.parametrize("rows", [50, 2000])
def test_heavy_tails_rare_categories_and_counts_are_not_gross(rows):
    rng = np.random.default_rng(0)
    size = rows, 100
    kinds = rng.standard_t(4, size), rng.random(size) < 1 / rows, rng.poisson(0.02, size)
    assert [len(gross_cells(X)[0]) for X in kinds] == [0, 0, 0]


def test_many_values_too_large_to_square_are_refused_by_their_place():
    X, site = draw(0)
    X[5000:6000, 2] = 1e300
    with pytest.raises(DataError, match="row 5000, column 2"):
        LIFE().fit(X, states=site)


@pytest.mark.parametrize("fault", [lambda x: x * 1e13, lambda x: x + 1e13, lambda x: x * 1e4])
def test_a_state_on_another_scale_is_named_and_leaves_the_others_sane(fault):
    X, site = draw(0)
    clean = LIFE(output="columns").fit(X[site != 1], states=site[site != 1])
    X[site == 1, 2] = fault(X[site == 1, 2])
    with pytest.warns(LifestreamWarning, match="Left out state '1', in which 'x2'"):
        life = LIFE(output="columns").fit(X, states=site)
    assert np.allclose(life.transform(X[site != 1]), clean.transform(X[site != 1]))
    assert life.check(X[site == 1]).verdict == "drift"


@pytest.mark.parametrize(
    "learn",
    [
        lambda X, y, site: LIFE().fit(X, y, states=site, sample_weight=1 + site),
        lambda X, y, site: LIFERegressor().fit(X, y, states=site),
        lambda X, y, site: LIFERegressor(Ridge()).fit(X, y, states=site),
        lambda X, y, site: evaluate(LIFE(), X, y, states=site),
    ],
    ids=["weighted", "predictor", "own estimator", "evaluate"],
)
def test_whatever_leaves_out_a_row_or_a_state_names_it(learn):
    X, site = (part[::20].copy() for part in draw(0))
    y = X[:, 1] + np.random.default_rng(1).normal(size=len(X))
    X[site == 1, 2] *= 1e6
    X[700, 3] = -999
    with pytest.warns(LifestreamWarning) as caught:
        learn(X, y, site)
    said = " ".join(str(warning.message) for warning in caught)
    assert "'x3' in row 700" in said
    assert "Left out state '1'" in said
    assert {warning.filename for warning in caught} == {__file__}
