"""A pickled estimator holds no rows, and goes on working."""

import copy
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest

from lifestream import LIFE, LifestreamWarning


def draw(seed, rows=900):
    rng = np.random.default_rng(seed)
    site, y = np.arange(rows) % 6, rng.integers(0, 2, rows)
    return rng.standard_t(5, (rows, 4)) + np.outer(site, [1, 0, 0, 0]), y, site


def floats_in(data):
    """Every float64 that starts at any byte."""
    found = [np.frombuffer(data, "<f8", (len(data) - i) // 8, i) for i in range(8)]
    return np.sort(np.concatenate(found))


def rows_in(data, X):
    floats = floats_in(data)
    near = np.searchsorted(floats, X + 1e-11) > np.searchsorted(floats, X - 1e-11)
    return np.flatnonzero(near.all(axis=1)).tolist()


@pytest.mark.parametrize("conditional", [False, True])
def test_no_row_is_in_a_pickle_not_even_as_a_mean(conditional):
    X, y, site = draw(0)
    y[:6], y[6:12], site[0], X[50, 1] = 2, [0, 2, 2, 2, 2, 2], 99, -999
    y[7] = 0  # rows 0 and 1 are alone in their state, or in their class there
    with warnings.catch_warnings(action="ignore"):
        life = LIFE(conditional=conditional).fit(X, y, states=site)
    assert len(rows_in(pickle.dumps(vars(life)), X)) == len(X)
    assert rows_in(pickle.dumps(life), X) == []
    with pytest.warns(LifestreamWarning, match=f"without {1 + conditional} earlier row"):
        pickle.loads(pickle.dumps(life)).partial_fit(X[100:], y[100:], states=site[100:])


def test_a_loaded_model_gives_the_same_verdicts_and_learns_on():
    (X, _, site), (more, _, _) = draw(0), draw(1)
    life = LIFE(3).fit(X, states=site)
    loaded = pickle.loads(pickle.dumps(life))
    assert np.array_equal(loaded.transform(more), life.transform(more))
    assert loaded.check(more, states=site).to_dict() == life.check(more, states=site).to_dict()
    for model in life, loaded:
        model.partial_fit(more, states=site)
    assert np.allclose(loaded.eigenvalues_, life.eigenvalues_)
    assert loaded.check(more + np.array([0, 5, 0, 0])).verdict == "drift"


def test_a_model_of_one_state_so_far_can_be_saved_and_copied():
    X, _, site = draw(0)
    begun = LIFE(3).partial_fit(X[site == 0], states=site[site == 0])
    whole = LIFE(3).fit(X, states=site)
    for twin in pickle.loads(pickle.dumps(begun)), copy.deepcopy(begun):
        twin.partial_fit(X[site > 0], states=site[site > 0])
        assert np.allclose(twin.eigenvalues_, whole.eigenvalues_)
    assert twin.noise_floor_ == pytest.approx(whole.noise_floor_)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickle_of_the_first_release_gives_what_it_gave_and_goes_on():
    """It is `LIFE(2, True)` after a fit and a check on these rows, with their features."""
    rng, site = np.random.default_rng(0), np.arange(240) % 4
    y = rng.integers(0, 2, 240)
    X = rng.normal(size=(240, 3)) * [1, 2, 3] + np.outer(site, [2, 0, 0]) + y[:, None]
    file = Path(__file__).parents[1] / "fixtures" / "life-0.1.0.pickle"
    life, features = pickle.loads(file.read_bytes())
    assert np.allclose(life.transform(X), features)
    assert life.check(X + np.array([0, 20, 0])).verdict == "drift"
    twice = LIFE(2, True, whiten=True).fit(np.tile(X, (2, 1)), [*y, *y], states=[*site, *site])
    assert np.allclose(life.partial_fit(X, y, states=site).transform(X), twice.transform(X))


def test_the_held_out_score_survives_pickling_and_follows_new_rows():
    X, y, site = draw(0)
    X[:, 1] += y
    life = LIFE(3).fit(X, y, states=site)
    loaded = pickle.loads(pickle.dumps(life))
    assert loaded.held_out_ == LIFE(3).fit(X, y, states=site).held_out_
    assert life.partial_fit(X, 1 - y, states=site).held_out_.raw < loaded.held_out_.raw - 0.1
