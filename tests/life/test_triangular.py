import numpy as np
import pytest
from numpy.testing import assert_allclose

from lifestream.life import triangular


@pytest.mark.parametrize("size", [1, 127, 128, 203])
@pytest.mark.parametrize(("extra", "columns"), [(0, 1), (1, 1), (7, 150)])
@pytest.mark.parametrize("order", "CF")
def test_each_routine_equals_the_general_product(size, extra, columns, order):
    rng = np.random.default_rng(size)
    T = np.triu(rng.normal(size=(size, size + extra))).copy(order)
    B = rng.normal(size=(size + extra, columns)).copy(order)
    assert_allclose(triangular.times(T, B), T @ B, atol=1e-11)
    assert_allclose(triangular.times(T, B.T, right=True), B.T @ T.T, atol=1e-11)

    H, B = (T @ T.T / size + np.eye(size)).copy(order), B[:size]
    L = triangular.inverse_factor(H)
    assert_allclose(L, np.linalg.inv(np.linalg.cholesky(H)), atol=1e-12)
    assert_allclose(triangular.times(L, B, lower=True), L @ B, atol=1e-12)
    assert_allclose(triangular.times(L, B.T, lower=True, right=True), B.T @ L.T, atol=1e-12)
    lower, expected = triangular.gram(L), np.linalg.inv(H) + B @ B.T
    triangular.add_outer(lower, B)
    assert_allclose(triangular.mirrored(lower), expected, atol=1e-11)
    product = triangular.symmetric_operator(lower)
    assert_allclose(product(B[:, 0]), expected @ B[:, 0], atol=1e-10)
