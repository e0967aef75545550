"""From the divergences of held-out states to a limit for the next harmless one."""

from __future__ import annotations

import numpy as np

from lifestream.core.arrays import Array
from lifestream.heldout.bounds import next_value
from lifestream.monitor.budget import LEAST_FLOOR
from lifestream.monitor.noise import LEVEL

_LEAST_HEADROOM = {"mean": 2.0, "covariance": 1.5}
"""As multiples of the largest excess. The mean's part sums far fewer terms, so it has the longer
tail among real states."""
_RESTLESS = 6.63
"""The 99th percentile of one squared shift, over its mean."""
_MOST_HEADROOM = 4.0
_USUAL = 0.8
_FENCE = 3.0


def predict_floor(excess: Array, noise: float, part: str) -> float:
    """What the next state's divergence beyond its expected noise is expected to stay under.

    The limit is close above the states if they are many and alike, and far above if not.

    Parameters
    ----------
    excess
        Each state's divergence less its expected sampling noise.
    noise
        The expected sampling noise of a typical state.
    part
        "mean" or "covariance".
    """
    most = fence(excess, noise)
    excess = np.minimum(excess, most)
    largest = float(excess.max(initial=0.0))
    limit = prediction_limit(excess + noise, LEVEL) - noise
    limit = np.clip(limit, _LEAST_HEADROOM[part] * largest, min(_MOST_HEADROOM * largest, 2 * most))
    return max(LEAST_FLOOR, float(limit))


def prediction_limit(divergences: Array, level: float) -> float:
    """Student's upper limit for one more divergence, which is infinite with fewer than three.

    It is taken on logarithms, as real states have a longer tail than a χ² with their variance.
    """
    if len(divergences) < 3:
        return np.inf
    logs = np.log(np.maximum(divergences, 1e-3 * np.abs(divergences).mean() + 1e-12))
    return float(np.exp(min(next_value(logs, 1 - level)[1], 700)))


def fence(excess: Array, noise: float) -> float:
    """The most that one state may count for, so that a wild one cannot blind the monitor.

    States beyond it are pulled in to it, and not dropped. The floor is then continuous in each
    state's divergence, and one more state cannot tip another out of the reckoning.
    """
    usual = np.exp(np.quantile(np.log(np.maximum(excess + noise, 1e-12)), _USUAL))
    return max(float(_FENCE * usual - noise), LEAST_FLOOR)


def weigh_directions(excess: Array) -> Array:
    """Weights of at most 1 that stop restless features from hiding a shift in the calm ones.

    `excess` is (states, features). A refit has features of its own, which match the model's only
    by their place in the order of dependence, so their spread is fitted as rising along it. One
    feature's shifts have a far longer tail than a sum has, so it is their large ones that count.
    """
    from scipy.optimize import isotonic_regression

    spread = isotonic_regression(excess.mean(axis=0)).x
    calm = max(LEAST_FLOOR, 2 * spread[0])
    return calm / (calm + _RESTLESS * np.maximum(spread - calm, 0))
