import numpy as np
import pytest
from scipy.linalg import subspace_angles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from lifestream import LIFE, DataError
from lifestream.algebra import Embedding, dependence
from lifestream.datasets import (
    make_coloured_images,
    make_joined_images,
    make_planted,
    make_unit_test,
)


def accuracy(problem, features=lambda X: X):
    fitted = LinearDiscriminantAnalysis().fit(features(problem.X), problem.y)
    return fitted.score(features(problem.X_test), problem.y_test)


def dependence_of(X, states):
    parts = [X[states == state] for state in np.unique(states)]
    return dependence([Embedding(np.cov(part.T), part.mean(axis=0)) for part in parts])


def numbered(n):
    """Images whose two pixels are their own number (from 1) and class (1 or 2)."""
    labels = np.arange(n) % 2
    return np.column_stack([np.arange(n) + 1.0, labels + 1]), labels


def test_only_the_oracles_features_are_the_same_in_every_planted_state():
    problem = make_planted(4, 3, rows=5000, seed=0)
    assert problem.y is None
    assert dependence_of(problem.oracle(problem.X), problem.states) < 0.01
    assert dependence_of(problem.X, problem.states) > 0.5


@pytest.mark.parametrize("supervised", [False, True])
def test_life_recovers_the_planted_subspace(supervised):
    problem = make_planted(4, 3, rows=5000, supervised=supervised, seed=1)
    life = LIFE(conditional=supervised).fit(problem.X, problem.y, states=problem.states)
    assert life.n_components_ == 4
    assert subspace_angles(life.components_.T, problem.oracle(np.eye(7))).max() < 0.1


@pytest.mark.parametrize(("stable", "shifting"), [(0, 3), (3, 0)])
def test_either_planted_part_may_be_empty(stable, shifting):
    problem = make_planted(stable, shifting, 2, 10, seed=0)
    assert problem.X.shape == (20, 3)
    assert problem.oracle(problem.X).shape == (20, stable)


def test_the_planted_shortcut_fails_in_the_test():
    problem = make_planted(supervised=True, seed=2)
    assert accuracy(problem) < 0.5
    assert accuracy(problem, problem.oracle) == pytest.approx(0.841, abs=0.03)  # Φ(1)


@pytest.mark.parametrize(("example", "error"), [("2s", 0), ("3s", 0.0127), ("3s'", 0.0127)])
def test_the_unit_tests_oracle_has_the_bayes_error(example, error):
    problem = make_unit_test(example, 4, seed=0)
    assert 1 - accuracy(problem, problem.oracle) == pytest.approx(error, abs=0.002)  # Φ(−√5)


def test_shuffling_defeats_the_spurious_columns():
    assert accuracy(make_unit_test("3s", 2, 2000, seed=0)) < 0.6


def test_cows_and_camels_changes_the_class_balance():
    problem = make_unit_test("2s", seed=0)
    assert problem.y.reshape(3, -1).mean(axis=1) == pytest.approx([0.3, 0.5, 0.7], abs=0.02)


def test_colours_and_labels_follow_their_rates():
    images, labels = numbered(40_000)
    problem = make_coloured_images(images, labels, agreement=(0.6, 0.8, 1), n_test=10_000, seed=0)
    agrees = (problem.X[:, 2] > 0) == problem.y
    assert agrees.reshape(3, -1).mean(axis=1) == pytest.approx([0.6, 0.8, 1], abs=0.015)
    assert np.mean((problem.X_test[:, 2] > 0) == problem.y_test) == pytest.approx(0.1, abs=0.015)

    seen = problem.oracle(problem.X)
    assert np.mean(seen[:, 1] - 1 != problem.y) == pytest.approx(0.25, abs=0.01)
    np.testing.assert_array_equal(np.sort(seen[:, 0]), images[:30_000, 0])
    np.testing.assert_array_equal(problem.oracle(problem.X_test), images[30_000:])
    assert seen[problem.states == 0, 0].mean() == pytest.approx(15_000, rel=0.03)


def test_cues_follow_their_rates_and_never_reach_both_sides():
    problem = make_joined_images(*numbered(24_000), *numbered(600), seed=0)
    agrees = problem.X[:, 3] - 1 == problem.y
    assert agrees.reshape(2, -1).mean(axis=1) == pytest.approx([0.999, 0.7], abs=0.015)
    assert np.mean(problem.X_test[:, 3] - 1 == problem.y_test) == pytest.approx(0.1, abs=0.015)
    assert not set(problem.X[:, 2]) & set(problem.X_test[:, 2])
    np.testing.assert_array_equal(problem.oracle(problem.X_test), numbered(24_000)[0][20_000:])


def test_bytes_are_scaled_and_labels_may_be_text():
    images = np.full((12, 2, 2), 255, np.uint8)
    problem = make_coloured_images(images, ["cat", "dog"] * 6, seed=0)
    np.testing.assert_array_equal(problem.oracle(problem.X), np.ones((10, 4)))


@pytest.mark.parametrize(
    "make",
    [
        lambda seed: make_planted(rows=20, seed=seed),
        lambda seed: make_unit_test("3s'", rows=20, seed=seed),
        lambda seed: make_coloured_images(*numbered(60), seed=seed),
        lambda seed: make_joined_images(*numbered(60), *numbered(20), seed=seed),
    ],
)
def test_the_seed_decides_the_rows(make):
    np.testing.assert_array_equal(make(3).X, make(3).X)
    assert not np.array_equal(make(3).X, make(4).X)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_planted(rows=0), "rows must be"),
        (lambda: make_planted(0, 0), "n_stable"),
        (lambda: make_unit_test("1s"), "example must be"),
        (lambda: make_coloured_images(np.ones((9, 4)), np.arange(9)), "two values"),
        (lambda: make_coloured_images(np.ones((9, 4)), [0, 1]), "one label for each"),
        (lambda: make_coloured_images(*numbered(12), agreement=(80, 90)), "from 0 to 1"),
        (lambda: make_coloured_images(*numbered(12), agreement=0.8), "each state"),
        (lambda: make_coloured_images(*numbered(12), n_test=12), "too few"),
        (lambda: make_joined_images(*numbered(12), *numbered(3)), "two cues"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(DataError, match=message):
        make()
