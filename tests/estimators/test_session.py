"""Showing an estimator in a notebook, or completing its names, is quick and cannot fail."""

import numpy as np
import pytest

from lifestream import LIFE, NonparametricHMM

X = np.random.default_rng(0).normal(size=(400, 3))
SITE = np.arange(400) % 4


@pytest.mark.parametrize(
    "begun", [LIFE().partial_fit(X, states=0 * SITE), NonparametricHMM().partial_fit(X[:5, 0])]
)
def test_an_estimator_with_too_few_rows_so_far_can_be_shown(begun):
    assert "partial_fit" in dir(begun)
    assert type(begun).__name__ in begun._repr_html_()


def test_showing_a_fit_does_not_calibrate_it():
    life = LIFE(2).fit(X, X[:, 0] > X[:, 1], states=SITE)
    assert "components_" in life._repr_html_()
    assert "_calibration" not in vars(life)
    life.check(X)
    assert "_calibration" in vars(life)
