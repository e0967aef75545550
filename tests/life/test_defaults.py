"""What a default fit with a target keeps, and the geometry of its features."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy import protocol
from lifestream import LIFE, DataError, LifestreamWarning, evaluate
from lifestream.core.settings import Settings
from lifestream.core.states import StatesInMemory
from lifestream.datasets import make_planted, make_unit_test
from lifestream.life import decision
from lifestream.life.decision import fit_model

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


def ordinary(seed=0, n_states=6, rows=300, width=8):
    """States that differ a little in everything, as people and sites do."""
    rng, states = np.random.default_rng(seed), np.repeat(range(n_states), rows)
    y = rng.integers(3, size=len(states))
    means = rng.normal(size=(3, width)) + 0.4 * rng.normal(size=(n_states, 3, width))
    X = means[states, y] + rng.normal(size=(len(y), width))
    return X * np.geomspace(0.01, 100, width) + 5, y, states


def with_shortcut(seed=0, strengths=(1, 3), rows=3000, width=12, coding=(-1, 1), stable=0.3):
    """The first column follows the label with the state's own strength, and the rest are stable."""
    rng, states = np.random.default_rng(seed), np.repeat(range(len(strengths)), rows)
    y = rng.integers(2, size=len(states))
    X = rng.normal(size=(len(y), width))
    X[:, 0] += np.take(coding, y) * np.take(strengths, states)
    X[:, 1:6] += stable * (2 * y[:, None] - 1)
    return X, y, states


@pytest.mark.parametrize("n_states", [2, 3, 6])
def test_ordinary_differences_leave_the_standardised_columns(n_states):
    for seed in range(4):
        X, y, states = ordinary(seed, n_states)
        life = LIFE().fit(X, y, states=states)
        assert life.transform(X) == pytest.approx(StandardScaler().fit_transform(X))
    assert life.summary_.startswith("Nothing was dropped")
    assert life.held_out_.features == life.held_out_.raw > life.held_out_.trivial
    assert LIFE("independent").fit(X, y, states=states).n_components_ < 8


def test_collinear_columns_pass_through_and_constant_ones_do_not():
    X, y, states = ordinary()
    messy = np.column_stack([X, X[:, 0] + X[:, 1], np.ones(len(X))])
    life = LIFE().fit(messy, y, states=states)
    assert life.transform(messy) == pytest.approx(StandardScaler().fit_transform(messy[:, :9]))
    assert life.n_components_ == len(life.get_feature_names_out()) == 9
    assert LIFE(8).fit_transform(messy, y, states=states).shape[1] == 8


def test_features_are_an_orthonormal_basis_of_what_whitening_gives():
    X, y, states = ordinary()
    plain, white = (LIFE(5, whiten=w).fit(X, y, states=states).components_ for w in (False, True))
    basis = plain * X.std(axis=0)
    assert basis @ basis.T == pytest.approx(np.eye(5))
    assert subspace_angles(basis.T, (white * X.std(axis=0)).T).max() < 1e-9
    Z = LIFE(5, whiten=True, shrinkage=0).fit_transform(X, states=states)
    assert np.cov(Z.T, bias=True) == pytest.approx(np.eye(5))


@pytest.mark.parametrize(
    "how", [{}, {"strengths": (-2, 2)}, {"coding": (0, 2)}, {"strengths": (1, 2, 3, 4)}], ids=str
)
@pytest.mark.parametrize("target_type", ["class", "numeric"])
def test_a_shortcut_is_dropped_and_the_other_columns_stay_unmixed(how, target_type):
    X, y, states = with_shortcut(**how)
    life = LIFE(target_type=target_type).fit(X, y, states=states)
    assert life.components_ * X.std(axis=0) == pytest.approx(np.eye(12)[1:], abs=0.1)
    assert "Dropped 1 direction, mostly in 'x0', as a shortcut" in life.summary_


def test_what_only_looks_like_a_shortcut_is_kept():
    def kept(X, y, states):
        return LIFE().fit(X, y, states=states).n_components_

    assert kept(*with_shortcut(stable=0)) == 12  # nothing else predicts the target
    X, y, states = with_shortcut(strengths=(1, 1))
    assert kept(X + np.outer(3 * states, np.eye(12)[0]), y, states) == 12  # an offset
    X[:, 11] *= 1 + 9 * states
    assert kept(X, y, states) == 12  # a change of scale in a column without signal


def test_an_offset_is_not_taken_for_a_change_of_effect_where_states_lack_classes():
    rng, states = np.random.default_rng(0), np.repeat(range(3), 2000)
    y = (states + rng.integers(3, size=len(states))) % 4
    X = rng.normal(size=(len(y), 12)) + rng.normal(size=(4, 12))[y]
    X[:, 0] += 6 * states + 3 * y
    assert "shortcut:" not in LIFE().fit(X, y, states=states).summary_


@pytest.mark.parametrize(("example", "n_states"), [("2s", 3), ("3s", 6), ("3s'", 2), ("3s'", 3)])
def test_the_unit_tests_keep_only_their_independent_directions(example, n_states):
    p = make_unit_test(example, n_states, seed=1)
    default, strict = (LIFE(k).fit(p.X, p.y, states=p.states) for k in ("auto", "independent"))
    assert default.components_ == pytest.approx(strict.components_)
    assert default.n_components_ < 10


@pytest.mark.parametrize("faint_signal", [False, True])
def test_wide_rows_need_no_rank(faint_signal):
    """The faint columns are pure noise, which only a cut spares, or hold signal worth keeping."""
    X, y, states = with_shortcut(strengths=(0.7, 1.5), rows=1500, width=300, stable=0.2)
    X[:, 280:] += 0.2 * faint_signal * (2 * y[:, None] - 1)
    X *= np.geomspace(1, 0.01, 300)
    life = LIFE().fit(X, y, states=states)
    assert (life.n_components_ == 299) == faint_signal
    assert ("leading principal axes" in life.summary_) != faint_signal
    classifier = LogisticRegression().fit(life.transform(X), y)
    X[:, 0] *= -1
    assert classifier.score(life.transform(X), y) > 0.6
    assert evaluate(LIFE(), X, y, states=states).recommended_k == life.n_components_


def test_it_decides_from_moments_alone():
    for (X, y, states), k in ((with_shortcut(), 11), (ordinary(), 8)):
        life = LIFE().fit(X, y, states=states)
        bare = {name: replace(own, sample=None) for name, own in life._summaries.items()}
        model = fit_model(StatesInMemory(bare), Settings())
        assert model.k == k
        assert model.score.raw == pytest.approx(life.held_out_.raw, abs=0.04)


def test_no_state_is_refitted_unless_something_may_gain(monkeypatch):
    monkeypatch.setattr(decision, "refit", None)
    X, y, states = ordinary()
    assert LIFE().fit(X, y, states=states).n_components_ == 8


def test_without_a_target_auto_means_independent():
    p = make_planted(4, 2, seed=0)
    for life, y in ((LIFE(), None), (LIFE(conditional=False), p.X[:, 0] > 0)):
        assert life.fit(p.X, y, states=p.states).n_components_ == 4
        assert life.held_out_ is None
    assert LIFE("all").fit(p.X, states=p.states).n_components_ == 6


def test_the_first_batch_settles_whether_the_target_is_used():
    X, y, states = ordinary()
    life = LIFE().partial_fit(X[::2], y[::2], states=states[::2])
    with pytest.raises(DataError, match="requires y"):
        life.partial_fit(X[1::2], states=states[1::2])
    life = LIFE().partial_fit(X[::2], states=states[::2])
    life.partial_fit(X[1::2], y[1::2], states=states[1::2])
    assert life.eigenvalues_ == pytest.approx(LIFE().fit(X, states=states).eigenvalues_)


def test_a_target_that_the_state_settles_is_said_and_costs_no_column():
    X, _, states = ordinary()
    with pytest.warns(LifestreamWarning, match="state settles the target"):
        life = LIFE().fit(X, states == 0, states=states)
    assert (life.n_components_, life.held_out_.metric) == (8, "accuracy")


@pytest.mark.parametrize("name", ["vowel", "emg_gestures", "parkinsons"])
def test_real_tables_keep_their_columns(shared_data, name):
    data = protocol.load(shared_data, name)
    for names, _ in [*protocol.folds(data.states)[:1], *protocol.pairs(data.states)]:
        own = data[np.isin(data.states, names)]
        assert LIFE().fit(own.X, own.y, states=own.states).variance_kept_ == 1
