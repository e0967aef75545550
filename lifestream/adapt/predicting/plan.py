"""From held-out scores to a plan: what to do in a usual state, and in an unusual one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from lifestream.adapt.predicting.predictor import FEWEST_ROWS, Choice, Gate
from lifestream.adapt.predicting.scores import sure_gain
from lifestream.adapt.predicting.trials import Blend, Episode, Trials
from lifestream.core.arrays import Array

_AVERAGED = 3
_THRESHOLDS = (0.0, -1.0, 1.0, -2.0, 2.0, -4.0, 4.0, -1e9, 1e9)
"""On the gate's log odds. Of equally good ones, the first is taken."""
_SLIGHT = 0.001
"""A tenth of a point, which counts as neither gain nor loss."""
_REBALANCED_WEIGHT = 0.5
"""What a rebalanced state counts for, beside one that was really seen."""


@dataclass(frozen=True, eq=False)
class Plan:
    """The choices that will become a `Predictor`, whose fields these mirror."""

    base: Choice
    """The head whose predictions the gate reads."""
    fixed: Blend
    usual: Blend
    unusual: Blend
    gate: Gate | None = None

    def blend(self, trials: Trials, episode: Episode) -> Blend:
        if episode.state.shape.count < FEWEST_ROWS:
            return self.fixed
        mix = self.gate(trials.signs(self.base, episode)) if self.gate else "usual"
        return {"usual": self.usual, "unsure": self.fixed, "unusual": self.unusual}[mix]


def choose(
    trials: Trials, fixed: list[Choice], adapted: list[Choice], episodes: Sequence[Episode]
) -> Plan:
    """The plan that does best on these episodes. It adapts only for a gain beyond their noise."""
    whole = [episode for episode in episodes if episode.kind == "whole"]
    rebalanced = [episode for episode in episodes if episode.kind != "whole"]
    most = 1 if trials.own else _AVERAGED

    def best(choices: list[Choice], against: Blend) -> list[Choice]:
        baseline = trials.utilities(against, whole)
        gains = {c: sure_gain(trials.utilities(((c, 1),), whole) - baseline) for c in choices}
        return sorted((c for c in choices if gains[c] > _SLIGHT), key=lambda c: -gains[c])[:most]

    if trials.task.classes:
        unadapted = trials.averaged(best(fixed, ((fixed[0], 1),)) or fixed[:1])
    else:
        ranked = sorted(fixed, key=lambda choice: -trials.utilities(((choice, 1),), whole).mean())
        unadapted = trials.averaged(ranked[:most])
    helpful = best(adapted, unadapted)
    # If few candidates help, the evidence is thin, so the unadapted model fills the other places.
    spare = [unadapted[0][0]] * (most - len(helpful))
    usual = trials.averaged(helpful + spare) if helpful else unadapted
    if not trials.task.classes:
        return Plan(fixed[0], unadapted, usual, usual)
    if not rebalanced or not adapted:  # nothing shows that adapting would be safe
        return Plan(fixed[0], unadapted, unadapted, unadapted)
    cautious = [trials.averaged([c]) for c in adapted if not c.aligns and "shares" in c.refinement]
    return _gated(trials, Plan(fixed[0], unadapted, usual, unadapted), cautious, whole, rebalanced)


def _gated(
    trials: Trials,
    plan: Plan,
    cautious: list[Blend],
    whole: list[Episode],
    rebalanced: list[Episode],
) -> Plan:
    """Choose the gate's thresholds, and what to do beyond them.

    Adapting must cost nothing on average, either in whole states or in those cut to few classes.
    """
    from scipy.special import ndtr

    episodes = [*whole, *rebalanced]
    kinds = np.array([episode.kind for episode in episodes])
    real, few = kinds == "whole", kinds == "few classes"
    signs = np.array([trials.signs(plan.base, episode) for episode in episodes])
    weights, centre = _discriminant(signs[real], signs[few if few.any() else ~real])
    odds = (signs - centre) @ weights
    baseline = trials.utilities(plan.fixed, episodes)
    usual = trials.utilities(plan.usual, episodes) - baseline

    # New states will not fall just where these did, so each one's odds are blurred.
    blur = max(odds[real].std(), 1) * real.sum() ** -0.2
    below = {edge: ndtr((edge - odds) / blur) for edge in _THRESHOLDS}

    found, most = Plan(plan.base, plan.fixed, plan.fixed, plan.fixed), _SLIGHT
    for blend in (plan.fixed, *cautious):
        unusual = trials.utilities(blend, episodes) - baseline
        for pair in combinations_with_replacement(_THRESHOLDS, 2):
            low, high = sorted(pair)
            gains = below[low] * usual + (1 - below[high]) * unusual
            if min(sure_gain(gains[few]), sure_gain(gains[real])) < -_SLIGHT:
                continue
            if (
                worth := sure_gain(gains[real]) + _REBALANCED_WEIGHT * sure_gain(gains[~real])
            ) > most:
                first = plan.usual if low > min(_THRESHOLDS) else plan.fixed
                last = blend if high < max(_THRESHOLDS) else plan.fixed
                gate = Gate(low, high, weights, centre)
                found, most = Plan(plan.base, plan.fixed, first, last, gate), worth
    return found


def _discriminant(usual: Array, unusual: Array) -> tuple[Array, Array]:
    """Weights and a centre that give the log odds of "unusual", from few examples."""
    means = [signs.mean(axis=0) for signs in (usual, unusual)]
    residuals = np.vstack([usual - means[0], unusual - means[1]])
    n, k = residuals.shape
    gap = means[1] - means[0]
    # Shrunk towards independent signs, of which none is taken to tell the two apart perfectly.
    prior = np.diag(residuals.var(axis=0) + gap**2 / 4 + 1e-9)
    covariance = (residuals.T @ residuals + k * prior) / (n + k)
    return np.linalg.solve(covariance, gap), (means[0] + means[1]) / 2
