import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import eigh

from lifestream import DataError
from lifestream.algebra import (
    Embedding,
    dependence,
    expectation,
    expected_ratio,
    jeffreys,
    kl,
    ratio,
)
from tests.planted import random_covariance

seeds, sizes, columns = st.integers(0, 10**6), st.integers(1, 6), st.integers(1, 3)


def draw(seed, count, m, n=1):
    rng = np.random.default_rng(seed)
    return [Embedding(random_covariance(rng, m), rng.normal(size=(m, n))) for _ in range(count)]


def spectrum(embedding):
    return np.linalg.eigvalsh(embedding.matrix)


def textbook_kl(a, b):
    inverse, shift = np.linalg.inv(b.H), (a.G - b.G)[:, 0]
    volume = np.log(np.linalg.det(b.H) / np.linalg.det(a.H))
    return (np.trace(inverse @ a.H) + shift @ inverse @ shift - len(shift) + volume) / 2


@given(seeds, sizes, columns)
def test_the_identity_is_neutral_and_anything_over_itself(seed, m, n):
    (phi,), identity = draw(seed, 1, m, n), Embedding(np.eye(m), np.zeros((m, n)))
    assert_allclose(ratio(phi, identity).matrix, phi.matrix, atol=1e-12)
    assert_allclose(ratio(phi, phi).matrix, np.eye(m + n), atol=1e-12)


@given(seeds, sizes, columns)
def test_a_ratio_has_the_eigenvalues_of_the_pencil_and_its_reverse_their_reciprocals(seed, m, n):
    a, b = draw(seed, 2, m, n)
    assert_allclose(spectrum(ratio(a, b)), eigh(a.matrix, b.matrix)[0], rtol=1e-9)
    assert_allclose(spectrum(ratio(a, b)), 1 / spectrum(ratio(b, a))[::-1], rtol=1e-9)


@given(seeds, sizes)
def test_divergences_equal_the_textbook_formula(seed, m):
    a, b = draw(seed, 2, m)
    assert kl(a, b) == pytest.approx(textbook_kl(a, b))
    assert jeffreys(a, b) == pytest.approx(textbook_kl(a, b) + textbook_kl(b, a))


@given(seeds, sizes, columns)
def test_the_expectation_is_the_mean_of_the_matrices(seed, m, n):
    states, priors = draw(seed, 3, m, n), [0.2, 0.5, 0.3]
    mean = np.average([state.matrix for state in states], axis=0, weights=priors)
    assert_allclose(expectation(states, priors).matrix, mean, atol=1e-12)


@given(seeds, sizes)
def test_dependence_is_the_mean_divergence_between_two_states(seed, m):
    states, priors = draw(seed, 3, m), [0.2, 0.5, 0.3]
    pairs = np.array([[textbook_kl(a, b) for a in states] for b in states])
    assert dependence(states, priors) == pytest.approx(priors @ pairs @ priors)


def test_the_two_state_example():
    states = [Embedding(np.eye(2), [0, 0]), Embedding([[1, 0.6], [0.6, 1]], [1.2, 0])]
    assert dependence(states) == pytest.approx(0.601875, abs=1e-12)
    assert_allclose(
        spectrum(expected_ratio(states)), [0.94053277, 1.17682909, 2.08638814], atol=1e-8
    )


@pytest.mark.parametrize("d", [-0.7, 0.01, 0.3])
def test_the_perturbed_pair_has_its_closed_form(d):
    first = Embedding(np.diag([1 - d**2, 1]), [1, d / 2])
    second = Embedding(np.diag([1, 1 + d**2]), [1, -d / 2])
    turn = abs(d) / np.sqrt(1 + d**2)
    assert_allclose(spectrum(ratio(first, second)), sorted([1 - d**2, 1 - turn, 1 + turn]))


def test_shapes_and_priors_are_checked():
    with pytest.raises(DataError, match="m×m"):
        Embedding(np.eye(2), [1, 2, 3])
    with pytest.raises(DataError, match="differ in shape"):
        ratio(*draw(0, 1, 2), *draw(0, 1, 3))
    with pytest.raises(DataError, match="prior"):
        expectation(draw(0, 2, 2), [1, -1])
