"""One fold: features learned without some states, and each of those states' scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.model import Model
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.settings import state_priors
from lifestream.core.states import States, Summary
from lifestream.core.subspace import deviations, find_subspace, reciprocal
from lifestream.evaluation.guessing import FEWEST_ROWS, guess
from lifestream.evaluation.predictors import Predictors, Regression
from lifestream.evaluation.rows import Expectation, generator, rows_of, whiten

GUESS_ROWS = 1024
GUESS_WIDTH = 256
"""Beyond the model's own rank, the state is guessed from at most this many leading axes."""

Scores = dict[str, dict[str, tuple[Array, Array]]]
"""By state and then by method: the (metrics, ks) task scores, and the guess for each k."""
TRIVIAL = "trivial"


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """One method's features, with all that was fitted on them."""

    ks: tuple[int, ...]
    basis: Array
    """The first k columns span the features for that k."""
    variance: Array
    """For each k, the share of the standardised columns' variance that the features hold."""
    predictors: Predictors | None
    guess_weights: Array
    centred: bool
    """Whether each state's own mean is subtracted first."""


@dataclass(frozen=True, eq=False)
class FoldReference:
    """A small sample of the pool, against which states are guessed."""

    rows: Sample
    states: np.ndarray
    offsets: Array
    """For each row, the mean of its state."""

    def among(self, names: Sequence[str]) -> FoldReference:
        keep = np.isin(self.states, np.array(names, object))
        return FoldReference(self.rows[keep], self.states[keep], self.offsets[keep])


@dataclass(frozen=True, eq=False)
class Fold:
    """All that was fitted without one fold's states. Calling it scores one of those states."""

    methods: dict[str, FeatureMap]
    expectation: Expectation
    reference: FoldReference
    scale: Array
    """Each feature's deviation among the learning rows."""
    metrics: tuple[str, ...]
    trivial: Predictors | None

    def __call__(self, name: str, summary: Summary) -> Scores:
        """Score one held-out state."""
        moments, rows = summary.moments, rows_of(name, summary)
        mean, reference = moments.mean[: moments.n_features], self.reference
        n = min(len(rows), len(reference.rows), GUESS_ROWS)
        picked = generator(name).choice(len(reference.rows), n, replace=False)
        samples, offsets = (rows[:n], reference.rows[picked]), (mean, reference.offsets[picked])
        residuals = [self.expectation.residuals(sample) for sample in samples]
        designs = [np.column_stack([np.ones(n), self.expectation.design(s)]) for s in samples]

        def task(predictors: Predictors | None, count: int) -> Array:
            if predictors and moments.labelled:
                return predictors.score(moments, rows, self.metrics)
            return np.full((len(self.metrics) or 1, count), np.nan)

        found = {TRIVIAL: (task(self.trivial, 1), np.full(1, np.nan))}
        for method, features in self.methods.items():
            own = features.predictors
            scores = task(own.shifted(mean) if own and features.centred else own, len(features.ks))
            guesses = np.full(len(features.ks), np.nan)
            if n >= FEWEST_ROWS:
                weights, sides = features.guess_weights, []
                for z, offset, design in zip(residuals, offsets, designs, strict=True):
                    shift = offset - self.expectation.mean if features.centred else 0
                    sides.append(((z - shift) @ weights, design))
                guesses = guess(sides, np.minimum(features.ks, weights.shape[1]).tolist())
            found[method] = scores, guesses
        return {name: found}


def learn_fold(
    model: Model,
    states: States,
    ks: Sequence[int],
    reference: FoldReference,
    metrics: tuple[str, ...],
    penalty: float | None,
) -> Fold:
    """Fit every method from these states alone, and with a `penalty`, a predictor on each."""
    priors = state_priors(model.settings, states.rows)
    pools, means = states.total(partial(_pools, priors))
    total = pools["all"]
    covariance, conditional = total.covariance, model.settings.conditional
    expectation = Expectation.of(pools["labelled"] if conditional else total)

    scale = deviations(total)
    plain, of_centred = (
        Regression.of(pools[name]) if penalty and name in pools else None
        for name in ("labelled", "centred labelled")
    )

    def predictors(own: Regression | None, basis: Array, ks: Sequence[int]) -> Predictors | None:
        return own.by_k(basis, ks, penalty) if own and penalty else None

    def features(basis: Array, wanted: Sequence[int], centred: bool = False) -> FeatureMap:
        """`basis` whitens the total covariance."""
        own, factors = tuple(min(k, basis.shape[1]) for k in wanted), reciprocal(scale) ** 2
        if centred:
            held = np.array([factors @ pools["centred"].covariance.diagonal()])
        else:
            held = np.cumsum(factors @ (covariance @ basis) ** 2)[np.array(own) - 1]
        return FeatureMap(
            ks=own,
            basis=basis,
            variance=np.minimum(held / np.count_nonzero(scale), 1),
            predictors=predictors(of_centred if centred else plain, basis, own),
            guess_weights=whiten(basis[:, : max(ks[-1], GUESS_WIDTH)], expectation.covariance),
            centred=centred,
        )

    axes = _principal_axes(total)
    directions = model.directions[:, : model.pool.rank]
    spreads = np.sqrt(np.sum(directions * (covariance @ directions), axis=0))
    everything = [axes.shape[1]]
    methods = {
        "life": features(whiten(directions / spreads, covariance), ks),
        "pca": features(axes, [*ks, max(ks[-1], *everything)]),
        "centred": features(axes, everything, centred=True),
    }
    if len(means) <= axes.shape[1]:
        shifts = (np.array(list(means.values())) - total.mean) @ axes
        methods["erased"] = features(axes @ _complement(shifts), everything)
    among = reference.among(list(states.rows))
    return Fold(methods, expectation, among, scale, metrics, predictors(plain, axes, [0]))


def _pools(
    priors: Mapping[str, float], name: str, summary: Summary
) -> tuple[dict[str, Moments], dict[str, Array]]:
    own = summary.moments.weighted(priors[name])
    mean = own.mean[: own.n_features]
    centred = replace(own, means=own.means - np.append(mean, np.zeros(own.n_targets)))
    pools = {"all": own.marginal(), "centred": centred.marginal()}
    if own.labelled:
        pools |= {"labelled": own, "centred labelled": centred}
    return pools, {name: mean}


def _principal_axes(total: Moments) -> Array:
    """Every principal axis that is not null, largest first, scaled to unit variance."""
    basis = find_subspace(total, None).basis
    # Turning a whitener keeps it exact, even where the smallest axes are lost in rounding.
    factor = total.covariance @ basis
    return basis @ np.linalg.eigh(factor.T @ factor)[1][:, ::-1]


def _complement(shifts: Array) -> Array:
    """An orthonormal basis of what the centred state means do not span, leading axes first."""
    spanned = np.linalg.svd(shifts, full_matrices=False)[2][: len(shifts) - 1].T
    return np.linalg.qr(np.hstack([spanned, np.eye(len(spanned))]))[0][:, spanned.shape[1] :]
