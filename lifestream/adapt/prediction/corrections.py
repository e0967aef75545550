"""Corrections that a batch of one state's unlabelled rows suggests for the blend's outputs.

For classes: the blend is moved so that the classes are as common as usual, or the classes are
followed to where they lie in this state, or both. For numbers, the batch's level is estimated.
Which of these to believe is left to the `gate`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lifestream.adapt.linear import Linear, power, softmax
from lifestream.adapt.prediction.views import Context, Views
from lifestream.core.arrays import Array, Rows, axes
from lifestream.heldout.metrics import log_shares
from lifestream.heldout.ridge import Ridge

_MOST_AXES = 128
_RIDGE = 0.03
_ROUNDS = 6
_LEARNED = 0.2
"""The weight of what was learned, against the new state's own class means and covariance."""
_SCALES = 0.3
"""What a state's log variances count for in its level, beside its standardised means."""


@dataclass(frozen=True, eq=False)
class Batch:
    """A sample of the rows that one state sent, and what the heads make of them."""

    count: float
    """Of all its rows."""
    context: Context
    shares: Array
    """Of each sampled row. They sum to 1."""
    own: Rows
    """As `Views.about_state` gives them."""
    relative: Rows
    outputs: Rows
    """(heads, rows, outputs): probabilities, or targets."""


@dataclass(frozen=True, eq=False)
class Part:
    """One way to predict a batch: `scale · blend + linear(relative view) + bias`.

    The blend is of all heads if `adapted`, and otherwise of those that see a row alone. For
    classes, it and the result are logits.
    """

    adapted: bool
    bias: Array
    scale: float = 1.0
    linear: Array | None = None

    def __call__(self, blends: tuple[Array, Array], relative: Rows | None) -> Array:
        outputs = self.scale * blends[self.adapted] + self.bias
        return (
            outputs if self.linear is None or relative is None else outputs + relative @ self.linear
        )

    def tempered(self, scale: float, usual: Array) -> Part:
        linear = None if self.linear is None else scale * self.linear
        return Part(
            self.adapted, scale * self.bias + (1 - scale) * usual, scale * self.scale, linear
        )


@dataclass(frozen=True, eq=False)
class ClassModel:
    """Gaussian classes in the relative view, on axes along which their one covariance is `I`."""

    basis: Array = axes("feature", "axis")
    centres: Array = axes("class", "axis")
    shares: Array = axes("class")
    ridge: Array = axes("axis", "axis_2")
    """The part of the covariance that is the penalty."""

    @classmethod
    def of(cls, ridge: Ridge, shares: Array) -> ClassModel:
        """Wide rows are seen on the axes that tell classes apart, and on the largest others."""
        values, vectors = ridge.spectrum
        basis = vectors
        if len(basis) > _MOST_AXES:
            separating = np.hstack([ridge.solve(_RIDGE)[0], ridge.effects])[:, :_MOST_AXES]
            spanned, sizes, _ = np.linalg.svd(separating, full_matrices=False)
            wanted = np.hstack([spanned[:, sizes > 1e-4 * sizes[0]], basis[:, ::-1]])
            basis = np.linalg.qr(wanted[:, :_MOST_AXES])[0]
        turned = vectors.T @ basis
        basis = basis @ power(turned.T * (values + _RIDGE) @ turned, -0.5)
        return cls(basis, ridge.effects.T @ basis, shares, _RIDGE * basis.T @ basis)

    def parts(self, batch: Batch, blends: tuple[Array, Array]) -> list[Part]:
        """The blend balanced, the classes followed, and that balanced."""
        blend, followed = Part(True, np.zeros(len(self.shares))), self._followed(batch, blends[1])
        first, last = (self._balanced(part, batch, blends) for part in (blend, followed))
        return [first, followed, last]

    def _balanced(self, part: Part, batch: Batch, blends: tuple[Array, Array]) -> Part:
        """With the bias under which the batch has the usual shares, by Sinkhorn's iteration."""
        odds, factors = softmax(part(blends, batch.relative)) + 1e-12, np.ones(len(self.shares))
        for _ in range(2 * _ROUNDS):
            factors = (self.shares + 1e-12) / (batch.shares / (odds @ factors) @ odds)
        return replace(part, bias=part.bias + np.log(factors))

    def _followed(self, batch: Batch, start: Array) -> Part:
        """The mean of the blend's logits and those of a discriminant of the batch's own rows.

        This is expectation–maximisation. Each round labels the rows by that mean, and moves the
        class means and the covariance most of the way to those of the labelled rows.
        """
        n, origin = min(batch.count, len(batch.shares)), batch.shares @ batch.relative
        Z = (batch.relative - origin) @ self.basis
        weighted, eye = Z * batch.shares[:, None], np.eye(Z.shape[1])
        own = (1 - _LEARNED) * n / (n + len(eye))
        inverse = np.linalg.inv(own * (Z.T @ weighted + self.ridge) + (1 - own) * eye)
        logits = start
        for _ in range(_ROUNDS):
            posterior = softmax(logits)
            shares = batch.shares @ posterior + 1e-12
            means = posterior.T @ weighted / shares[:, None]
            expected = self.centres - shares @ self.centres
            step = shares / (shares + _LEARNED * self.shares + 2 / n)
            centres = (expected + step[:, None] * (means - expected)).T
            # Woodbury: the covariance within classes is the total, less that between them.
            between = means.T * np.sqrt(own * shares)
            solved = inverse @ between
            inner = np.eye(len(shares)) - between.T @ solved
            weights = inverse @ centres + solved @ np.linalg.solve(inner, solved.T @ centres)
            bias = log_shares(self.shares) - np.sum(centres * weights, axis=0) / 2
            logits = (start + Z @ weights + bias) / 2
        linear = self.basis @ weights
        return Part(True, (bias - origin @ linear) / 2, 0.5, linear / 2)


@dataclass(frozen=True, eq=False)
class Level:
    """A batch's mean target: a blend of the heads' mean outputs, plus a map of its `profile`."""

    regression: Linear
    weights: Array = axes("head")

    def __call__(self, means: Array, profile: Array) -> Array:
        return self.weights @ means + self.regression(profile)


def profile(views: Views, context: Context) -> Array:
    """A state's means and log variances, relative to the usual ones."""
    spreads = np.log(context.deviation**2 / views.prior.variance)
    return np.append((context.mean - views.own.centre) / views.own.scale, _SCALES * spreads)
