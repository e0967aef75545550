"""Any head composes with any other, and is read back from its stored form."""

from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from lifestream.adapt.head import Head
from lifestream.adapt.linear import Linear
from lifestream.adapt.predicting.heads import Foreign
from lifestream.core.arrays import Array, axes
from lifestream_storage.format import codec

X = np.random.default_rng(0).normal(size=(50, 3))


@dataclass(frozen=True, eq=False)
class Waves(Head, kind="waves"):
    frequencies: Array = axes("feature", "output")

    def __call__(self, X):
        return np.cos(X @ self.frequencies)


def test_a_sum_keeps_the_users_estimators():
    trees = [
        Foreign.fit(DecisionTreeRegressor(), X, X[:, [column]], 1, False) for column in range(2)
    ]
    assert (trees[0] + trees[1])(X)[:, 0] == pytest.approx(X[:, 0] + X[:, 1])


def test_a_new_head_composes_and_is_stored():
    front, line = Linear(np.full(3, 2.0), np.ones(3)), Linear(np.ones((3, 1)), np.zeros(1))
    head = (line + Waves(np.ones((3, 1))).scaled(0.5)).after(front)
    arrays = {}
    stored = codec.to_json(head, arrays)
    document = codec.with_arrays(stored, {path: array for path, (_, array) in arrays.items()})
    total = (2 * X + 1).sum(axis=1, keepdims=True)
    assert codec.from_json(Head, document)(X) == pytest.approx(total + np.cos(total) / 2)
