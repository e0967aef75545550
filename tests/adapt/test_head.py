"""Any head goes behind an affine map, and is read back from its stored form."""

from dataclasses import dataclass

import numpy as np
import pytest

from lifestream.adapt.head import Head
from lifestream.adapt.linear import Linear
from lifestream.core.arrays import Array, axes
from lifestream_storage.format import codec

X = np.random.default_rng(0).normal(size=(50, 3))


@dataclass(frozen=True, eq=False)
class Waves(Head, kind="waves"):
    frequencies: Array = axes("feature", "output")

    def __call__(self, X):
        return np.cos(X @ self.frequencies)


def test_a_new_head_composes_and_is_stored():
    head = Waves(np.ones((3, 1))).after(Linear(np.full(3, 2.0), np.ones(3)))
    arrays = {}
    stored = codec.to_json(head, arrays)
    document = codec.with_arrays(stored, {path: array for path, (_, array) in arrays.items()})
    total = (2 * X + 1).sum(axis=1, keepdims=True)
    assert codec.from_json(Head, document)(X) == pytest.approx(np.cos(total))
