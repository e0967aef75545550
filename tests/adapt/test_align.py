"""`Align` takes off planted batch effects, and leaves the rest."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

from lifestream import Align, DataError, LifestreamWarning
from tests.adapt.worlds import classes, misfit, types

pytestmark = pytest.mark.filterwarnings("error")


def blob(seed, states=4, rows=400, width=5):
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(states), rows)
    return rng, rng.normal(size=(len(site), width)) @ rng.normal(size=(width, width)), site


def centred(X, site):
    return X - pd.DataFrame(X).groupby(site).transform("mean").to_numpy()


@pytest.mark.parametrize("size", [0.5, 5, 500])
def test_offsets_of_any_size_are_taken_off(size):
    rng, clean, site = blob(0)
    align = Align()
    aligned = align.fit_transform(clean + size * rng.normal(size=(4, 5))[site], states=site)
    assert misfit(aligned, clean) < 0.15
    assert align.match_ == "means"


def test_it_matches_scales_and_covariances_where_they_differ():
    rng, clean, site = blob(1, rows=2000)
    scaled = clean * rng.uniform(0.5, 2, (4, 5))[site] + site[:, None]
    mixed = np.einsum("ni,nij->nj", clean, (np.eye(5) + 0.3 * rng.normal(size=(4, 5, 5)))[site])
    for X, match in ((scaled, "scales"), (mixed, "covariance")):
        align = Align()
        aligned = align.fit_transform(X, states=site)
        assert align.match_ == match
        own = [np.cov((aligned / aligned.std(axis=0))[site == s].T) for s in range(4)]
        assert np.ptp(own, axis=0).max() < 0.1


def test_a_reference_stays_and_the_others_come_to_it():
    rng, clean, site = blob(2)
    X = clean + 3 * rng.normal(size=(4, 5))[site]
    aligned = Align(reference=2).fit_transform(X, states=site)
    assert_array_equal(aligned[site == 2], X[site == 2])
    assert_allclose(aligned[site == 0].mean(axis=0), X[site == 2].mean(axis=0), atol=0.02)
    with pytest.raises(DataError, match="names no learning state"):
        Align(reference="x").fit(X, states=site)


def test_a_small_state_that_differs_only_by_chance_is_hardly_moved():
    rng = np.random.default_rng(3)
    X, site = rng.normal(size=(1008, 40)), np.repeat([0, 1, 2], [500, 500, 8])
    moved = (Align().fit_transform(X, states=site) - X)[site == 2].mean(axis=0)
    assert np.linalg.norm(moved) < 0.3 * np.linalg.norm(X[site == 2].mean(axis=0))


def test_covariates_that_are_confounded_with_the_state_keep_their_effects():
    rng, clean, site = blob(4)
    age = 30 + 10 * site + 5 * rng.normal(size=len(site))
    sex = np.where(rng.random(len(site)) < 0.2 + 0.2 * site, "f", "m")
    clean += np.outer(age, [0.2, 0, 0, 0.1, 0]) + np.outer(sex == "f", [0, 3, 0, 0, 0])
    X, about = clean + 2 * rng.normal(size=(4, 5))[site], pd.DataFrame({"age": age, "sex": sex})
    old = site < 3
    align = Align().fit(X[old], states=site[old], covariates=about[old])
    aligned = align.transform(X, site, about[["sex", "age"]])
    assert misfit(aligned, clean) < 0.3 < 1 < misfit(centred(X, site), clean)
    assert_allclose(align.inverse_transform(aligned[old], site[old], about[old]), X[old], atol=1e-9)
    with pytest.raises(DataError, match="covariates must hold"):
        align.transform(X, site)
    with pytest.raises(DataError, match="'x', which `fit` did not see"):
        align.transform(X, site, about.assign(sex="x"))


def test_only_control_rows_are_learned_from():
    rng, clean, site = blob(5)
    control = rng.random(len(site)) < 0.5
    clean[~control] += 4 * rng.normal(size=(4, 5))[site[~control]]  # each plate's own treatment
    X, old = clean + 2 * rng.normal(size=(4, 5))[site], site < 3
    align = Align().fit(X[old], states=site[old], controls=control[old])
    assert misfit(align.transform(X, site, controls=control), clean) < 0.25
    with pytest.raises(DataError, match="controls must hold"):
        align.transform(X, site)
    with pytest.raises(DataError, match="no control rows in '3'"):
        align.transform(X, site, controls=control & old)


@pytest.mark.parametrize("shift", [0.5, 2])
def test_states_with_other_mixes_of_types_are_not_mangled(shift):
    X, clean, _, site = types(
        6, [(1, 1, 1), (8, 1, 1), (1, 1, 0), (1, 2, 6), (0, 1, 1)], shift=shift
    )
    old = site < 3
    align = Align().fit(X[old], states=site[old])
    aligned = align.transform(X, site)
    assert misfit(aligned, clean) < 0.2 < 0.6 < misfit(centred(X, site), clean)
    assert_allclose(align.register(X, site).inverse_transform(aligned, site), X, atol=1e-6)


@pytest.mark.parametrize("learned", [2, 4])
def test_a_state_of_one_type_alone_stays_that_type(learned):
    X, clean, _, site = types(7, [(1, 1, 1), (1, 1, 1), (1, 0, 0), (0, 1, 0)])
    old = site < learned
    assert misfit(Align().fit(X[old], states=site[old]).transform(X, site), clean) < 0.2


def test_a_type_that_the_pool_lacks_is_not_merged_into_another():
    X, clean, _, site = types(8, [(1, 1, 0), (1, 1, 0), (1, 1, 1), (0, 0, 1)])
    align = Align().fit(X[site < 2], states=site[site < 2])
    assert misfit(align.transform(X[site < 3], site[site < 3]), clean[site < 3]) < 0.3
    with pytest.warns(LifestreamWarning, match="Left as they are: '3'"):
        assert_array_equal(align.transform(X[site == 3], site[site == 3]), X[site == 3])


def test_far_states_with_other_correlations_are_merged_only_on_request():
    rng = np.random.default_rng(9)
    X = np.vstack([rng.normal(size=(300, 6)) @ rng.normal(size=(6, 6)) + 50 * i for i in range(2)])
    site = np.repeat([0, 1], 300)
    with pytest.warns(LifestreamWarning, match="mix='same'"):
        assert_array_equal(Align().fit_transform(X, states=site), X)
    merged = Align(mix="same").fit_transform(X, states=site)
    assert_allclose(merged[:300].mean(axis=0), merged[300:].mean(axis=0), atol=0.01)


def test_earlier_states_do_not_move_and_their_rows_may_come_one_by_one():
    X, _, _, site = types(10, [(1, 1, 1)] * 3)
    align = Align().fit(X[site < 2], states=site[site < 2])
    before = align.transform(X[:600], site[:600])
    assert_array_equal(align.transform(X, site)[:600], before)
    assert_allclose(align.transform(X[:1], site[:1]), before[:1])
    together = align.transform(X, site)
    assert align.states_ == ["0", "1"]
    assert_allclose(align.register(X, site).transform(X[-1:], site[-1:]), together[-1:])


def gains_from_aligning(seed):
    """A classifier's gain in whole new states, and in states of one class."""
    X, y, site = classes(seed, states=14, shift=1.2)
    old, align = site < 8, Align()
    model = LogisticRegression().fit(align.fit_transform(X[old], y[old], site[old]), y[old])
    plain = LogisticRegression().fit(X[old], y[old])
    return [
        model.score(align.transform(X[rows], site[rows]), y[rows]) - plain.score(X[rows], y[rows])
        for rows in (~old, ~old & (y == site % 3))
    ]


def test_with_classes_it_helps_a_classifier_and_spares_a_state_of_one_class():
    # In about one world of ten the gain is small, and which one depends on the folds.
    whole, one_class = np.transpose([gains_from_aligning(seed) for seed in range(9, 14)])
    assert whole.mean() > 0.05
    assert whole.min() > 0
    assert one_class.min() > -0.05


def test_a_numeric_target_keeps_its_level_in_a_new_state():
    rng, clean, site = blob(12, states=10, rows=200)
    y = 3 * rng.normal(size=10)[site] + rng.normal(size=len(site))
    clean = 0.1 * clean + np.outer(y, [1, 0, 0, 0, 0])
    X, old = clean + np.outer(rng.normal(size=10)[site], [0, 3, 0, 0, 0]), site < 7
    aligned = Align().fit(X[old], y[old], site[old]).transform(X, site)
    assert misfit(aligned, clean) < 0.2 < 1 < misfit(centred(X, site), clean)
