"""scikit-learn's conventions."""

import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from lifestream import Align, LIFEClassifier, LIFERegressor

pytestmark = pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")


@parametrize_with_checks([Align(), LIFEClassifier(), LIFERegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
