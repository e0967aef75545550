import numpy as np
import pytest
from numpy.testing import assert_allclose

from lifestream.algebra import Embedding
from lifestream.core.solving.ratio import ratio_block


@pytest.mark.parametrize("spread", [0, 0.1, 1, 4])
@pytest.mark.parametrize("means", ["one", "three", "many", "zero", "equal", "axis"])
def test_the_term_equals_that_of_the_known_root(spread, means):
    rng, size = np.random.default_rng(0), 400
    values = np.logspace(-spread, spread, size)
    vectors = np.eye(size) if means == "axis" else np.linalg.qr(rng.normal(size=(size, size)))[0]
    G = rng.normal(size=(size, {"one": 1, "three": 3, "many": 30}.get(means, 2)))
    G = {"zero": 0 * G, "equal": G[:, [0, 0]], "axis": np.eye(size)[:, :1]}.get(means, G)
    H, root = vectors * values @ vectors.T, vectors / np.sqrt(values) @ vectors.T
    block, whitener = ratio_block(Embedding(H, G))
    expected = root @ (np.eye(size) + G @ G.T) @ root
    error = 1e-12 + 1e-14 * values[-1] / values[0]
    assert_allclose(block, expected, rtol=0, atol=error * expected.max())
    assert_allclose(whitener @ H @ whitener.T, np.eye(size), atol=error)


@pytest.mark.parametrize("size", [3, 200])
def test_a_singular_covariance_is_refused(size):
    for seed in range(10):
        factor = np.random.default_rng(seed).normal(size=(size, size - 1))
        with pytest.raises(np.linalg.LinAlgError):
            ratio_block(Embedding(factor @ factor.T, np.ones(size)))
