"""From the divergences of held-out states to a limit for the next harmless one."""

from __future__ import annotations

from math import comb

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from lifestream.core.arrays import Array

LEAST_FLOOR = 0.02
"""In nats: a feature's mean moved by 0.14σ. Less than this is never a drift."""
_RULES = {"mean": (0.99, 2.0), "covariance": (0.98, 1.0)}
"""Each part's level, and its least multiple of the largest excess. The mean's part sums far fewer
terms, so it has the longer tail among real states."""
_MOST_HEADROOM = 3.0
_FEWEST_FOR_OUTLIERS = 10
_OUTLIER_LEVEL = 0.05
_ODD = 3.0


def predict_floor(excess: Array, noise: float, part: str) -> float:
    """What the next state's divergence beyond its expected noise is expected to stay under.

    The limit is close above the states if they are many and alike, and far above if not. It is
    at most 3 times the largest excess.

    Parameters
    ----------
    excess
        Each state's divergence less its expected sampling noise.
    noise
        The expected sampling noise of a typical state.
    part
        "mean" or "covariance".
    """
    (level, least), largest = _RULES[part], float(excess.max(initial=0.0))
    limit = _prediction_limit(excess, noise, level)
    return max(LEAST_FLOOR, float(np.clip(limit, least * largest, _MOST_HEADROOM * largest)))


def _prediction_limit(excess: Array, noise: float, level: float) -> float:
    """Student's, on cube roots: those of a sum of squares are about normal (Wilson, Hilferty)."""
    count = len(excess)
    if count < 3:
        return np.inf
    roots = np.cbrt(np.maximum(excess + noise, 0))
    reach = stdtrit(count - 1, level) * np.sqrt(1 + 1 / count)
    return float((roots.mean() + reach * roots.std(ddof=1)) ** 3 - noise)


def find_odd(excess: Array, noise: float) -> NDArray[np.bool_]:
    """The states, a fifth at most, that stand too far out to set the floor for the rest.

    Among ten or more, that is Grubbs's test. Fewer cannot show the shape of their
    distribution, so the others would have to call the state a drift three times over.
    """
    descending, count = np.sort(excess)[::-1], len(excess)
    for odd in range(count // 5, 0, -1):
        rest = descending[odd:]
        limit = _ODD * predict_floor(rest, noise, "mean")
        if count >= _FEWEST_FOR_OUTLIERS:
            grubbs = _prediction_limit(rest, noise, 1 - _OUTLIER_LEVEL / comb(count, min(odd, 3)))
            limit = min(limit, max(grubbs, LEAST_FLOOR))
        if descending[odd - 1] > limit:
            return excess >= descending[odd - 1]
    return np.zeros(count, bool)


def weigh_directions(excess: Array) -> Array:
    """Weights of at most 1 that stop restless features from hiding a shift in the calm ones.

    `excess` is (states, features). A refit has features of its own, which match the model's only
    by their place in the order of dependence, so their spread is fitted as rising along it.
    """
    from scipy.optimize import isotonic_regression

    spread = isotonic_regression(excess.mean(axis=0)).x
    calm = max(LEAST_FLOOR, 2 * spread[0])
    return calm / np.maximum(spread, calm)
