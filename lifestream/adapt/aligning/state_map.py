"""One state's alignment, as a frozen map of rows."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from lifestream.adapt.linear import Linear, softmax
from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError

_MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class Drift:
    """A polynomial in the run order, which is held level outside the run that it was fitted to."""

    column: int
    span: Array
    """The run's first and last order."""
    coefficients: Array
    """(powers, columns), of the order as it goes from -1 to 1."""

    def __call__(self, X: Rows) -> Array:
        order = progress(X[:, [self.column]], self.span)
        return order ** np.arange(len(self.coefficients)) @ self.coefficients


def progress(order: Rows, span: Array) -> Array:
    return (order.clip(*span) - span.mean()) / (np.ptp(span) / 2 or 1)


@dataclass(frozen=True, eq=False)
class StateMap:
    """`linear(x)`, plus `softmax(membership(x)) @ offsets` where rows fall into types.

    Any `drift` is taken off `x` first.
    """

    linear: Linear
    membership: Linear | None = field(default=None, metadata={"stored": "gate"})
    """Gives each row's logit of being of each type."""
    offsets: Array | None = None
    """(components, columns)."""
    refused: bool = False
    """Whether the state was left as it is, as too unlike the others to be aligned safely."""
    drift: Drift | None = None
    keep_zeros: bool = False
    nonnegative: bool = False

    @classmethod
    def identity(cls, width: int, *, refused: bool = False) -> StateMap:
        return cls(Linear.shift(np.zeros(width)), refused=refused)

    def __call__(self, X: Rows) -> Array:
        return self.constrained(self.unconstrained(X), X)

    def unconstrained(self, X: Rows) -> Array:
        X = X - self.drift(X) if self.drift else X.astype(float, copy=False)
        aligned = self.linear(X)
        if self.membership is not None and self.offsets is not None:
            aligned += softmax(self.membership(X)) @ self.offsets
        return aligned

    def constrained(self, aligned: Array, X: Rows) -> Array:
        """The aligned rows with the zeros of `X` kept, and no new negative values, if asked."""
        if self.keep_zeros:
            aligned = np.where(X == 0, 0, aligned)
        if self.nonnegative:
            aligned = np.where((X >= 0) & (aligned < 0), 0, aligned)
        return aligned

    def inverse(self, aligned: Rows) -> Array:
        """Rows that this map takes to `aligned`. A value that was stopped at zero is lost."""
        X = self._before_offsets(aligned)
        return self.constrained(X + self.drift(X) if self.drift else X, aligned)

    def _before_offsets(self, aligned: Rows) -> Array:
        back = self.linear.inverse()
        X = back(aligned)
        if self.membership is None or self.offsets is None:
            return X
        # Newton's method on the components' weights, damped as it may overshoot between two.
        turn = self.membership.times(back.times(self.offsets))
        free, eye = self.membership(X), np.eye(len(turn))
        weights = softmax(free - turn.diagonal())
        for step in range(_MOST_STEPS):
            found = softmax(free - weights @ turn)
            if not len(rows := np.flatnonzero(np.abs(found - weights).max(axis=1) > 1e-9)):
                return X - back.times(weights @ self.offsets)
            p, gap = found[rows], (found - weights)[rows, :, None]
            slope = eye + p[:, :, None] * (turn.T - (p @ turn.T)[:, None, :])
            change = np.linalg.solve(slope, gap)[..., 0] if step % 8 < 4 else gap[..., 0] / 2
            weights[rows] += change / np.maximum(4 * np.abs(change).max(axis=1, keepdims=True), 1)
        raise DataError(
            "This state's alignment moves types of rows onto one another, so it cannot be undone."
        )
