"""Every bound that a `Perturbation` states, against SciPy's angles and eigenvalues."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import eigh, subspace_angles

from lifestream import LIFE
from lifestream.algebra import Embedding, jeffreys
from lifestream.core.settings import Settings
from lifestream.life.ratio import state_term
from lifestream.life.solver import solve
from lifestream.monitor.perturbation import perturb, prior_masses
from tests.monitor.worlds import KEPT, WIDTH, draw, fitted, learning, summaries

SLACK = 1e-9


def problem(seed, rank, size, tied):
    rng = np.random.default_rng(seed)
    steps = rng.exponential(size=rank) * (rng.random(rank) > (0.5 if tied else 0))
    eigenvalues, k = 1 + np.cumsum(steps), int(rng.integers(1, rank))
    change = rng.standard_normal((rank, rank)) * (rng.random((rank, rank)) < rng.uniform(0.2, 1))
    return eigenvalues, k, np.diag(eigenvalues) + size * (change + change.T), rng.uniform(0.01, 1)


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.integers(2, 9), st.floats(-4, 1), st.booleans())
def test_every_stated_bound_holds(seed, rank, log_size, tied):
    eigenvalues, k, new, share = problem(seed, rank, 10**log_size, tied)
    found = perturb(eigenvalues, k, new, share)
    E = share * (new - np.diag(eigenvalues))
    moved = np.diag(eigenvalues) + E
    values, vectors = eigh(moved)
    angles = subspace_angles(np.eye(rank)[:, :k], vectors[:, :k])

    assert found.frobenius == pytest.approx(np.linalg.norm(E))
    assert found.spectral == pytest.approx(np.linalg.norm(E, 2))
    assert np.abs(values - eigenvalues).max() <= found.spectral + SLACK
    assert found.kept_dependence == pytest.approx((np.trace(moved[:k, :k]) - k) / 2)
    assert found.kept_dependence <= found.kept_dependence_bound + SLACK
    assert found.kept_dependence - found.gain == pytest.approx((values[:k].sum() - k) / 2)
    if values[k] - values[k - 1] > 1e-6:
        assert found.angle == pytest.approx(np.degrees(angles.max()), abs=1e-4)
    assert (found.sin_bound is None) == (found.gap == 0)
    if found.sin_bound is not None:
        assert np.linalg.norm(np.sin(angles)) <= found.sin_bound + 1e-7
    assert (found.tan_bound is not None) == found.sharp_condition
    if found.sharp_condition:
        assert np.linalg.norm(np.tan(angles)) <= found.tan_bound + 1e-7
    if found.paper_condition:
        assert found.sharp_condition


def test_the_problems_meet_and_fail_both_conditions():
    found = [perturb(*problem(seed, 5, 10 ** (seed % 4 - 3), False)) for seed in range(200)]
    outcomes = {(p.paper_condition, p.sharp_condition) for p in found}
    assert outcomes == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("shrinkage", [0, "auto"])
@pytest.mark.parametrize("conditional", [False, True])
def test_learning_states_average_to_the_model(conditional, shrinkage):
    rng = np.random.default_rng(1)
    X, tags = learning(rng, 4, 200)
    y = X[:, :1] + rng.standard_normal((len(X), 1))
    states = summaries(X[50:], tags[50:], y[50:] if conditional else None)
    model = solve(states, Settings(KEPT, conditional, shrinkage=shrinkage))
    terms = [state_term(model, states.summaries[name].moments) for name in model.states]
    average = np.tensordot(model.priors, terms, 1)
    if conditional and shrinkage:  # denoised directions are only near the eigenvectors
        average = np.diag(np.linalg.eigvalsh(average))
    np.testing.assert_allclose(average, np.diag(model.eigenvalues), atol=1e-9)
    assert min(np.linalg.eigvalsh(term)[0] for term in terms) >= 1 - SLACK


def test_a_term_holds_the_jeffreys_divergence_from_the_pool():
    rng = np.random.default_rng(2)
    X, tags = learning(rng, 4, 200)
    model, new = solve(summaries(X, tags), Settings(KEPT, shrinkage=0)), draw(rng, 300, shift=1)
    term = state_term(model, summaries(new, np.zeros(300)).summaries["0.0"].moments)
    own, pool = (Embedding(np.cov(rows.T, bias=True), rows.mean(axis=0)) for rows in (new, X))
    assert (np.trace(term) - WIDTH) / 2 == pytest.approx(jeffreys(own, pool))


def test_the_angle_is_within_a_factor_of_two_of_a_real_refit():
    rng = np.random.default_rng(3)
    (X, tags), new = learning(rng, 12), draw(rng, shift=2)
    before = LIFE(KEPT).fit(X, states=tags)
    after = LIFE(KEPT).fit(np.vstack([X, new]), states=np.r_[tags, np.full(len(new), 99)])
    white = np.linalg.cholesky(np.cov(X.T)).T
    real = subspace_angles(white @ before.components_.T, white @ after.components_.T).max()
    assert np.degrees(real) > 3
    # A refit also moves the pool, which the perturbation holds still.
    assert 0.5 < before.check(new).together.angle / np.degrees(real) < 2


def test_states_together_weigh_as_their_rows_and_a_drift_is_left_out_of_the_advice():
    life, rng = fitted(), np.random.default_rng(4)
    X = np.vstack([draw(rng, 1000), draw(rng, 3000, shift=2)])
    found = life.check(X, states=np.repeat(["calm", "moved"], [1000, 3000]))
    calm, moved = (state.perturbation for state in found.states.values())
    assert (calm.share, moved.share) == pytest.approx((1 / 9, 3 / 11))
    assert found.together.share == pytest.approx(1 / 3)
    assert found.together.distance <= (calm.distance + 3 * moved.distance) / 4
    assert found.harmless == calm
    assert not found.refit_advised
    assert "Find the cause in 'moved'" in found.advice


def test_a_refit_is_advised_when_harmless_states_favour_other_features():
    rng = np.random.default_rng(5)

    def states(count, spread):
        means = np.repeat(rng.normal(0, spread, (count, 3)), 500, axis=0)
        return rng.standard_normal(means.shape) + means, np.repeat(np.arange(count), 500)

    X, tags = states(8, [0.2, 0.6, 2])
    life = LIFE(1).fit(X, states=tags)
    for spread, advised in ([0.2, 0.6, 2], False), ([0.7, 0, 2], True):
        new, names = states(30, spread)
        found = life.check(new, states=names, floor=10)
        assert found.refit_advised is advised
        assert ("A refit is advised" in found.advice) is advised


def test_keeping_every_direction_leaves_no_gap():
    found = fitted(n_components=WIDTH).check(draw(np.random.default_rng(6)))
    assert (found.together.gap, found.together.sin_bound, found.together.angle) == (None, None, 0)
    assert "keeps every direction" in found.advice


@pytest.mark.parametrize(
    ("priors", "masses"),
    [
        ("rows", {"0": 1 / 6, "new": 1 / 2}),
        ("uniform", {"0": 1 / 9, "new": 1 / 3}),
        ({"0": 2, "1": 1, "2": 1, "new": 3}, {"0": 1 / 6, "new": 3 / 4}),
    ],
)
def test_new_rows_get_the_prior_that_a_refit_would_give_them(priors, masses):
    states = summaries(*learning(np.random.default_rng(7), 3, 100))
    model = solve(states, Settings(KEPT, priors=priors))
    assert prior_masses(model, {"0": 50, "new": 150}) == pytest.approx(masses)
