"""One state's alignment, as a frozen map of rows."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from lifestream.adapt.linear import Linear
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError

_MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class StateMap:
    """`linear(x)`, plus `softmax(membership(x)) @ offsets` where rows fall into types."""

    linear: Linear
    membership: Linear | None = field(default=None, metadata={"stored": "gate"})
    """Gives each row's logit of being of each type."""
    offsets: Array | None = None
    """(components, columns)."""
    refused: bool = False
    """Whether the state was left as it is, as too unlike the others to be aligned safely."""

    @classmethod
    def identity(cls, width: int, *, refused: bool = False) -> StateMap:
        return cls(Linear.shift(np.zeros(width)), refused=refused)

    def __call__(self, X: Rows) -> Array:
        aligned = self.linear(X)
        if self.membership is not None and self.offsets is not None:
            aligned += softmax(self.membership(X), axis=1) @ self.offsets
        return aligned

    def inverse(self, aligned: Rows) -> Array:
        """Rows that this map takes to `aligned`."""
        back = self.linear.inverse()
        X = back(aligned)
        if self.membership is None or self.offsets is None:
            return X
        # Newton's method on the components' weights, damped as it may overshoot between two.
        turn = self.membership.times(back.times(self.offsets))
        free, eye = self.membership(X), np.eye(len(turn))
        weights = softmax(free - turn.diagonal(), axis=1)
        for step in range(_MOST_STEPS):
            found = softmax(free - weights @ turn, axis=1)
            if not len(rows := np.flatnonzero(np.abs(found - weights).max(axis=1) > 1e-9)):
                return X - back.times(weights @ self.offsets)
            p, gap = found[rows], (found - weights)[rows, :, None]
            slope = eye + p[:, :, None] * (turn.T - (p @ turn.T)[:, None, :])
            change = np.linalg.solve(slope, gap)[..., 0] if step % 8 < 4 else gap[..., 0] / 2
            weights[rows] += change / np.maximum(4 * np.abs(change).max(axis=1, keepdims=True), 1)
        raise DataError(
            "This state's alignment moves types of rows onto one another, so it cannot be undone."
        )
