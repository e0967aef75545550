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
from lifestream.core.subspace import find_subspace
from lifestream.evaluation.guessing import FEWEST_ROWS, guess
from lifestream.evaluation.predictors import Predictor, fit_predictor
from lifestream.evaluation.rows import Expectation, generator, rows_of, whiten

GUESS_ROWS = 1024
GUESS_WIDTH = 256
"""Beyond the model's own rank, the state is guessed from at most this many leading axes."""

Scores = dict[str, dict[str, tuple[Array, Array]]]
"""By state and then by method: the task score and the guess, for each k."""


@dataclass(frozen=True, eq=False)
class Features:
    """One method's features, with all that was fitted on them."""

    ks: tuple[int, ...]
    variance: Array
    """For each k, the share of the learning rows' variance that the features hold."""
    predictor: Predictor | None
    origin: Array
    """What the predictor subtracts from the rows."""
    guess_weights: Array
    centred: bool
    """Whether each state's own mean is subtracted first."""


@dataclass(frozen=True, eq=False)
class Reference:
    """A small sample of the pool, against which states are guessed."""

    rows: Sample
    states: np.ndarray
    offsets: Array
    """For each row, the mean of its state."""

    def among(self, names: Sequence[str]) -> Reference:
        keep = np.isin(self.states, np.array(names, object))
        return Reference(self.rows[keep], self.states[keep], self.offsets[keep])


@dataclass(frozen=True, eq=False)
class Fold:
    methods: dict[str, Features]
    expectation: Expectation
    reference: Reference

    def __call__(self, name: str, summary: Summary) -> Scores:
        """Score one held-out state."""
        moments, rows = summary.moments, rows_of(name, summary)
        mean, reference = moments.mean[: moments.n_features], self.reference
        n = min(len(rows), len(reference.rows), GUESS_ROWS)
        picked = generator(name).choice(len(reference.rows), n, replace=False)
        samples, offsets = (rows[:n], reference.rows[picked]), (mean, reference.offsets[picked])
        residuals = [self.expectation.residuals(sample) for sample in samples]
        designs = [np.column_stack([np.ones(n), self.expectation.design(s)]) for s in samples]

        found = {}
        for method, features in self.methods.items():
            scores, guesses = np.full((2, len(features.ks)), np.nan)
            if features.predictor and moments.labelled:
                origin = features.origin + mean if features.centred else features.origin
                scores = features.predictor.score(moments, rows, origin, features.ks)
            if n >= FEWEST_ROWS:
                weights, sides = features.guess_weights, []
                for z, offset, design in zip(residuals, offsets, designs, strict=True):
                    shift = offset - self.expectation.mean if features.centred else 0
                    sides.append(((z - shift) @ weights, design))
                guesses = guess(sides, np.minimum(features.ks, weights.shape[1]).tolist())
            found[method] = scores, guesses
        return {name: found}


def learn_fold(model: Model, states: States, ks: Sequence[int], reference: Reference) -> Fold:
    """Fit every method, and a predictor on each, from these states alone."""
    priors = state_priors(model.settings, states.rows)
    pools, means = states.total(partial(_pools, priors))
    total = pools["all"]
    covariance, conditional = total.covariance, model.settings.conditional
    expectation = Expectation.of(pools["labelled"] if conditional else total)

    def features(basis: Array, wanted: Sequence[int], centred: bool = False) -> Features:
        """`basis` whitens the total covariance."""
        own = tuple(min(k, basis.shape[1]) for k in wanted)
        pooled = pools.get("centred labelled" if centred else "labelled")
        if centred:
            held = np.array([pools["centred"].covariance.trace()])
        else:
            held = np.cumsum(np.sum((covariance @ basis) ** 2, axis=0))[np.array(own) - 1]
        return Features(
            ks=own,
            variance=np.minimum(held / covariance.trace(), 1),
            predictor=fit_predictor(pooled, basis) if pooled else None,
            origin=(pooled or total).mean[: total.n_features],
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
    return Fold(methods, expectation, reference.among(list(states.rows)))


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
