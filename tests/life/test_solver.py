"""What the mathematics promises, through `LIFE` on rows with exactly known moments."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import block_diag

from lifestream import LIFE, DataError
from tests.planted import degrees, mixed_rows, plain_spectrum, random_covariance, with_moments

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")
seeds, few = st.integers(0, 10**6), settings(max_examples=15)


def exact(X, states, y=None, **options):
    return LIFE(shrinkage=0, conditional=y is not None, **options).fit(X, y, states=states)


def planted(seed, signs=(1,)):
    """Three stable and four changing coordinates, mixed. Means are multiplied by the sign."""
    rng = np.random.default_rng(seed)
    mixing, mean, stable = rng.normal(size=(7, 7)), rng.normal(size=3), random_covariance(rng, 3)
    cells = []
    for state in range(4):
        own, covariance = (
            np.r_[mean, rng.normal(size=4)],
            block_diag(stable, random_covariance(rng, 4)),
        )
        for sign in signs:
            rows = int(rng.integers(20, 60))
            cells.append(
                (with_moments(rng, rows, sign * own, covariance), [state] * rows, [sign] * rows)
            )
    latent, states, y = map(np.concatenate, zip(*cells, strict=True))
    return latent @ mixing, states, y, np.linalg.inv(mixing)[:, :3]


def test_the_two_state_example():
    rng = np.random.default_rng(0)
    first = with_moments(rng, 50, [0, 0], np.eye(2))
    X = np.vstack([first, with_moments(rng, 50, [1.2, 0], [[1, 0.6], [0.6, 1]])])
    states = np.repeat(["a", "b"], 50)
    life = exact(X, states)
    assert life.dependence_ == pytest.approx(0.601875, abs=1e-12)
    assert_allclose(life.eigenvalues_, [1.11227418, 2.09147582], atol=1e-8)
    literal = exact(X, states, method="paper").eigenvalues_
    assert_allclose(literal, [0.94053277, 1.17682909, 2.08638814], atol=1e-8)


@few
@given(seeds, st.sampled_from(["rows", "uniform", {"s0": 1, "s1": 5, "s2": 2, "s3": 0.5}]))
def test_the_spectrum_equals_the_plain_formula_and_sums_to_the_dependence(seed, priors):
    X, states, _ = mixed_rows(seed, rows=60)
    weights = (
        {"rows": None, "uniform": [1] * 4}[priors]
        if isinstance(priors, str)
        else [*priors.values()]
    )
    life = exact(X, states, priors=priors)
    assert_allclose(life.eigenvalues_, plain_spectrum(X, states, weights), rtol=1e-9)
    assert life.eigenvalues_[0] >= 1 - 1e-12
    assert life.dependence_ == pytest.approx((life.eigenvalues_ - 1).sum() / 2)


@few
@given(seeds, st.booleans(), st.sampled_from([0, "auto"]))
def test_affine_maps_row_order_and_state_names_change_nothing(seed, conditional, shrinkage):
    X, states, y, _ = planted(seed, signs=(1, -1))
    rng = np.random.default_rng(seed + 1)
    order, mapped = (
        rng.permutation(len(X)),
        X @ random_covariance(rng, 7) * np.logspace(-3, 3, 7) + 50,
    )
    life = LIFE(3, conditional, shrinkage=shrinkage)
    before = life.fit(X, y, states=states).eigenvalues_, life.transform(X)
    life.fit(mapped[order], y[order], states=np.array(list("zyxw"))[states[order]])
    assert_allclose(life.eigenvalues_, before[0], rtol=1e-6)
    if not (conditional and shrinkage):  # denoising uses the principal axes
        assert degrees(life.transform(mapped), before[1]) < 1e-2


@few
@given(seeds)
def test_the_planted_subspace_is_recovered(seed):
    X, states, _, weights = planted(seed)
    life = exact(X, states, n_components=3)
    assert degrees(life.components_.T, weights) < 1e-4
    assert_allclose(life.eigenvalues_[:3], 1, atol=1e-7)


def test_the_literal_algorithm_misses_the_planted_subspace():
    X, states, _, weights = planted(0)
    assert degrees(exact(X, states, n_components=3, method="paper").components_.T, weights) > 5


@few
@given(seeds, st.sampled_from(["class", "numeric"]))
def test_conditional_mode_recovers_it_although_the_class_balance_changes(seed, kind):
    X, states, y, weights = planted(seed, signs=(1, -1))
    life = exact(X, states, y, n_components=3, target_type=kind)
    assert degrees(life.components_.T, weights) < 1e-4
    assert_allclose(life.eigenvalues_[:3], 1, atol=1e-7)
    assert exact(X, states).eigenvalues_[2] > 1 + 1e-6


@few
@given(seeds)
def test_the_chain_rule_holds_when_the_target_does_not_change(seed):
    rng = np.random.default_rng(seed)
    target_mean, target_covariance, blocks = rng.normal(size=2), random_covariance(rng, 2), []
    for _ in range(3):
        covariance = block_diag(random_covariance(rng, 3), target_covariance)
        noise, y = np.split(
            with_moments(rng, 40, np.r_[rng.normal(size=3), target_mean], covariance), [3], 1
        )
        blocks.append(np.hstack([y @ rng.normal(size=(2, 3)) + noise, y]))
    joint, states = np.vstack(blocks), np.repeat([0, 1, 2], 40)
    given_target = exact(joint[:, :3], states, joint[:, 3:], n_components=1).dependence_
    of_target = exact(joint[:, 3:], states, n_components=1).dependence_
    assert exact(joint, states, n_components=1).dependence_ == pytest.approx(
        of_target + given_target
    )


@pytest.mark.parametrize(("n_states", "stable"), [(2, 4), (5, 3), (40, 1), (5, 6)])
def test_automatic_k_finds_the_planted_number(n_states, stable):
    found = [
        LIFE().fit(X, states=states).n_components_
        for X, states, _ in (mixed_rows(seed, n_states, 3000, stable=stable) for seed in range(6))
    ]
    assert found.count(stable) >= 5


def test_no_independent_direction_is_an_answer():
    X, states, _ = mixed_rows(0, rows=3000, stable=0)
    assert any(
        "No direction is state-independent" in n for n in LIFE().fit(X, states=states).notes_
    )


def test_null_directions_are_dropped_reported_and_never_ranked():
    X, states, _ = mixed_rows(0)
    padded = pd.DataFrame(X, columns=list("abcdef")).assign(
        flat=7.0, twin=X[:, 0], sum=X[:, 1] + X[:, 2]
    )
    life = exact(padded, states)
    assert_allclose(life.eigenvalues_, plain_spectrum(X, states), rtol=1e-8)
    assert "'flat'" in life.notes_[0]
    assert "2 null direction" in life.notes_[1]


@pytest.mark.parametrize("precision", ["auto", "float32", "float64"])
def test_layer_normalised_embeddings_lose_exactly_one_direction(precision):
    X, states, _ = mixed_rows(0, rows=2200, features=256, stable=250)
    X = ((X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)).astype(np.float32)
    life = exact(X, states, precision=precision)
    assert_allclose(life.eigenvalues_, plain_spectrum(X[:, 1:], states), rtol=2e-3)


def test_a_rank_cut_is_a_fit_on_the_principal_components():
    X, states, _ = mixed_rows(0, features=8)
    leading = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:5]
    assert_allclose(exact(X, states, rank=5).eigenvalues_, plain_spectrum(X @ leading.T, states))


def test_shrinkage_is_a_fit_of_the_shrunk_states():
    X, states, _ = mixed_rows(0)
    rng, pool, shrunk = np.random.default_rng(0), np.cov(X.T, bias=True), X.copy()
    for own in (states == name for name in np.unique(states)):
        covariance = 0.7 * np.cov(X[own].T, bias=True) + 0.3 * pool
        shrunk[own] = with_moments(rng, own.sum(), X[own].mean(axis=0), covariance)
    found = LIFE(shrinkage=0.3).fit(X, states=states).eigenvalues_
    assert_allclose(found, plain_spectrum(shrunk, states), rtol=1e-9)


def test_cleaned_columns_keep_the_features_and_lose_the_dependence():
    X, states, _, _ = planted(0)
    cleaned = exact(X, states, n_components=3, output="columns").transform(X)
    features = exact(X, states, n_components=3)
    assert_allclose(features.transform(cleaned), features.transform(X), atol=1e-8)
    for state in range(1, 4):
        assert_allclose(cleaned[states == state].mean(axis=0), X.mean(axis=0), atol=1e-8)
        own, first = (np.cov(cleaned[states == s].T, bias=True) for s in (state, 0))
        assert_allclose(own, first, atol=1e-8)


def test_a_state_of_one_row_is_shrunk_and_named_or_else_refused():
    X, states, _ = mixed_rows(0)
    states[0] = "x"
    life = LIFE().fit(X, states=states)
    assert np.isfinite(life.eigenvalues_).all()
    assert any("'x'" in note for note in life.notes_)
    with pytest.raises(DataError, match=r"'x'.*shrinkage"):
        exact(X, states)


def test_a_direction_that_the_target_predicts_exactly_is_kept():
    X, states, _ = mixed_rows(0)
    y = np.random.default_rng(1).normal(size=len(X))
    life = LIFE(conditional=True).fit(np.column_stack([X, 3 * y]), y, states=states)
    assert len(life.eigenvalues_) == 7
    assert life.eigenvalues_[0] == pytest.approx(1, abs=1e-2)
    assert any("without noise" in note for note in life.notes_)
