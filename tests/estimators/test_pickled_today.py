"""Every attribute that a fit makes today is in the pickle's document."""

import pickle

import numpy as np
import pytest

from tests.estimators.test_pickles import modules_named
from tests.fixtures.make_pickles import cases, output


@pytest.mark.filterwarnings("ignore::lifestream.LifestreamWarning")
def test_a_fitted_estimator_names_only_its_class_and_loads_the_same():
    for name, fitted, calls in cases():
        data = pickle.dumps(fitted)
        assert modules_named(data) == {type(fitted).__module__}, name
        loaded = pickle.loads(data)
        for call in calls:
            np.testing.assert_array_equal(output(loaded, *call), output(fitted, *call), name)
