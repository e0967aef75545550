"""Problems whose state-independent features are known, to learn with and to test against.

Examples
--------
>>> from lifestream import LIFE
>>> problem = make_planted(n_stable=4, n_shifting=2, seed=0)
>>> LIFE().fit(problem.X, states=problem.states).n_components_
4
"""

from lifestream.datasets.images import make_coloured_images, make_joined_images
from lifestream.datasets.linear import make_planted, make_unit_test
from lifestream.datasets.problem import Problem

__all__ = [
    "Problem",
    "make_coloured_images",
    "make_joined_images",
    "make_planted",
    "make_unit_test",
]
