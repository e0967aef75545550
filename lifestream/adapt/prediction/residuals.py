"""A state's own correction: a Bayesian regression of what the predictor gets wrong there.

With `p(x)` the row-by-row prediction, and `y` a target or a class's indicator,

    y − p(x) = φ(x) w + noise,    w ~ N(δ, diag(λ)),    φ = [1, p(x), z, cos(zW), sin(zW)]

where `z` is the standardised row. That is a mixed model with a random intercept, random slopes and
a Gaussian process. `δ` is what adapting suggests without labels, and `λ` is learned on held-out
states. The labels enter only through the sums `[φ r]ᵀ[φ r]`, for residuals `r`, which merge.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from lifestream.adapt.linear import softmax
from lifestream.adapt.prediction.blending import log, stacked
from lifestream.adapt.prediction.views import Limits
from lifestream.core.arrays import Array, Rows, axes

_HALF_LIVES = 0.5, 2.0, 8.0, np.inf
"""In periods of a stream."""
_AXES, _FREQUENCIES, _BANDS, _BANDWIDTHS = 48, 64, 4, (0.5, 6.0)
_TRIALS, _LABELS, _SCORED = 96, 48, 64
"""How many sets of labels `λ` is learned from, their greatest size, and the rows that score one."""
_PULL, _SPREAD = 0.001, 0.001
"""The penalties on a group's log variance, and on a feature's deviation from its group's."""
_HARM = 4
"""What a loss counts for where the labels did harm, as in the gate."""
_WILDEST = 20
"""A residual is clipped to so many standard deviations of the target."""
_FLOOR = 0.05
"""A correction leaves a class at least this share of its probability."""
_VALIDATED, _SCALES, _STREAM_PULL = 24, (1.0, 10.0), 0.02


@dataclass(frozen=True, eq=False)
class Residuals:
    """The features `φ` and their prior variances `λ`, as multiples of the noise's."""

    limits: Limits
    frequencies: Array = axes("axis", "frequency")
    centre: Array = axes("output")
    units: Array = axes("output")
    variances: Array = axes("term")
    projection: Array | None = axes("feature", "axis", default=None)
    """The leading principal axes, if the rows are wide."""

    @classmethod
    def of(cls, limits: Limits, X: Array, centre: Array, units: Array) -> Residuals:
        """For rows like these, with variances that no state has yet been asked about."""
        from sklearn.utils.extmath import randomized_svd

        reach, leading = limits.high - limits.low, None
        if X.shape[1] > _AXES:
            Z = limits(X[:2048])
            _, sizes, vectors = randomized_svd(Z, min(_AXES, len(Z)), n_iter=2, random_state=0)
            leading = vectors.T * np.sqrt(len(Z) / (np.mean(sizes**2) + 1e-12))
        width = X.shape[1] if leading is None else leading.shape[1]
        frequencies = np.random.default_rng(0).standard_normal((width, _FREQUENCIES))
        frequencies *= np.geomspace(*_BANDWIDTHS, _FREQUENCIES) / np.sqrt(width)
        wider = replace(limits, low=limits.low - reach, high=limits.high + reach)
        blank = cls(wider, frequencies, centre, units, np.zeros(0), leading)
        return replace(blank, variances=0.25 / np.bincount(blank.groups)[blank.groups])

    @property
    def groups(self) -> Rows:
        """For each feature: 0 for the intercept, 1 for `p`, 2 for `z`, and then its band."""
        bands = 3 + np.arange(_FREQUENCIES) * _BANDS // _FREQUENCIES
        sizes = [1, len(self.centre), len(self.frequencies)]
        return np.concatenate([np.repeat([0, 1, 2], sizes), bands, bands])

    def leading(self, Z: Array) -> Array:
        return Z if self.projection is None else Z @ self.projection

    def features(self, X: Array, alone: Array) -> Array:
        """`φ`, from rows that have been through the predictor's frame, and their `p`."""
        Z = self.leading(self.limits(X))
        angles, outputs = Z @ self.frequencies, (alone - self.centre) / self.units
        return np.hstack([0 * Z[:, :1] + 1, outputs, Z, np.cos(angles), np.sin(angles)])

    def sums(self, X: Array, alone: Array, truth: Rows, weights: Array) -> Array:
        """`[φ r]ᵀ[φ r]`, whose first entry is the number of labels."""
        residuals = ((truth - alone) / self.units).clip(-_WILDEST, _WILDEST)
        rows = np.hstack([self.features(X, alone), residuals])
        rows *= np.sqrt(weights)[:, None]
        return rows.T @ rows

    def posterior(self, sums: Array, start: Array | float = 0, scale: float = 1) -> Array:
        """The mean of `w`, (features, outputs), from the prior `N(start, scale · λ)`."""
        size, root = len(self.variances), np.sqrt(scale * self.variances)[:, None]
        precision = sums[:size, :size] * root * root.T + np.eye(size)
        return root * np.linalg.solve(precision, root * sums[:size, size:] + start / root)

    def followed(
        self, periods: Sequence[Array], start: Array, *, same_state: bool
    ) -> tuple[Array, float]:
        """The same for the period after these, and the half-life with most weight in it.

        Each half-life and scale gives a regression. They are blended, with no correction at all, by
        their errors in each recent period when they had seen only the earlier ones. Without such
        evidence, the `same_state`'s labels all count, and other states' count for nothing.
        """
        if len(periods) < 2:
            return self.posterior(periods[0], start) if same_state and periods else start, np.inf
        size, outputs = len(self.variances), len(self.units)
        kept = 0.5 ** (1 / np.array(_HALF_LIVES))[:, None, None]
        running, count = np.zeros((len(kept), *periods[0].shape)), len(kept) * len(_SCALES) + 1
        products = np.zeros((count, count))

        def experts(start: Array | float) -> Array:
            fitted = [self.posterior(sums, start, scale) for sums in running for scale in _SCALES]
            return np.array([np.zeros((size, outputs)) + start, *fitted])

        for age, sums in zip(range(len(periods))[::-1], periods, strict=True):
            if age < min(_VALIDATED, len(periods) - 1):
                errors = np.hstack([experts(0), np.tile(-np.eye(outputs), (count, 1, 1))])
                new = np.tensordot(errors, sums @ errors, ([1, 2], [1, 2]))
                products += new * 0.5 ** (2 * age / _VALIDATED)
            running = running * kept + sums
        weights = np.eye(count)[-len(_SCALES) if same_state else 0]
        if products.any():
            weights = stacked(products, weights, _STREAM_PULL)
        by_life = weights[1:].reshape(len(kept), -1).sum(axis=1)
        half_life = _HALF_LIVES[by_life.argmax()] if by_life.any() else np.inf
        return np.tensordot(weights, experts(start), 1), half_life

    def learned(self, states: Sequence[HeldOut], classes: bool) -> Residuals:
        """With the `λ` by which some of a held-out state's labels best correct its other rows."""
        from scipy.optimize import minimize

        if not (trials := list(self._trials(states, classes))):
            return self
        given, known, scored, wanted = map(np.array, zip(*trials, strict=True))
        groups, total = self.groups, float(np.sum(wanted**2)) + 1e-9
        count, given_t = groups.max() + 1, given.mT.copy()

        def variances(logs: Array) -> Array:
            return self.variances * np.exp(logs[groups] + logs[count:])

        def loss(logs: Array) -> tuple[float, Array]:
            prior = variances(logs)
            inverse = np.linalg.inv((given * prior) @ given_t + np.eye(_LABELS))
            dual = given_t @ (inverse @ known)
            errors = scored @ (prior[:, None] * dual) - wanted
            harm = np.sum(errors**2 - wanted**2, axis=(1, 2), keepdims=True).clip(0)
            back = scored.mT @ errors * np.where(harm > 0, _HARM, 1)
            back -= given_t @ (inverse @ ((given * prior) @ back))
            error = float(np.sum(errors**2) + (_HARM - 1) * harm.sum()) + 1e-3 * total
            slope = 2 * prior * np.sum(dual * back, axis=(0, 2)) / error
            pulls = np.repeat([_PULL, _SPREAD], [count, len(groups)]) * 10 / len(states)
            slopes = np.append(np.bincount(groups, slope), slope) + 2 * pulls * logs
            return np.log(error / total) + pulls @ logs**2, slopes

        logs, options = np.zeros(count + len(groups)), {"maxfun": 20, "ftol": 1e-4}
        best = minimize(loss, logs, jac=True, bounds=[(-6, 6)] * len(logs), options=options)
        return replace(self, variances=variances(best.x))

    def _trials(self, states: Sequence[HeldOut], classes: bool) -> Iterator[list[Array]]:
        """Features and residuals of a few labelled rows, and of others, padded with zeros.

        Half of the sets are random. The rest are runs of neighbours, as consecutive rows would be.
        """
        rng, usable = np.random.default_rng(0), [one for one in states if len(one.X) >= 8]
        most = max(_TRIALS * 16 // max(len(self.units), 16), 4)
        for state in islice(cycle(usable), min(most, sum(len(one.X) for one in usable) // 16)):
            rows = rng.permutation(len(state.X))[:512]
            Z, most = self.limits(state.X[rows]), min(_LABELS, len(rows) // 2)
            size, order = round(most ** rng.uniform(0.4, 1)), np.arange(len(rows))
            if rng.random() < 0.5:
                cells = state.truth[rows].argmax(axis=1) if classes else order % rng.integers(1, 9)
                for cell in np.unique(cells):
                    at = np.flatnonzero(cells == cell)
                    order[at] = np.sum((Z[at] - Z[at[0]]) ** 2, axis=1).argsort().argsort()
            rows, trial = rows[np.argsort(order, stable=True)], []
            others = rng.permutation(rows[max(size, len(rows) // 4) :])[:_SCORED]
            for at, length in (rows[:size], _LABELS), (others, _SCORED):
                residuals = (state.truth[at] - state.adapted[at]) / self.units
                parts = self.features(state.X[at], state.alone[at]), residuals
                trial += [np.pad(part, ((0, length - len(at)), (0, 0))) for part in parts]
            yield trial


@dataclass(frozen=True, eq=False)
class HeldOut:
    """A state's rows, with the predictions of a predictor that has not learned from it."""

    X: Array
    truth: Rows
    alone: Array
    adapted: Array


@dataclass(frozen=True, eq=False)
class Correction:
    """What is added to one state's predictions."""

    residuals: Residuals
    weights: Array
    labels: float
    """How many it was learned from."""

    def __call__(self, X: Array, alone: Array, outputs: Array, classes: bool) -> Array:
        moved = outputs + self.residuals.features(X, alone) @ (self.weights * self.residuals.units)
        return softmax(log(np.maximum(moved, _FLOOR * outputs))) if classes else moved
