"""From the divergences of held-out states to a limit for the next harmless one."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from lifestream.core.arrays import Array
from lifestream.monitor.noise import LEVEL

LEAST_FLOOR = 0.02
"""In nats: a feature's mean moved by 0.14σ. Less than this is never a drift."""
_MOST_HEADROOM = 4.0
_ODD = 3.0


def predict_floor(excess: Array, noise: float) -> float:
    """What the next state's divergence beyond its noise stays under, 99 times in 100.

    A divergence is a sum of squares, so about gamma distributed, and its cube root about normal
    (Wilson and Hilferty). That gives a Student prediction limit: close above the states if they
    are many and alike, far above if not. It is kept within 1 to 4 times the largest excess.

    Parameters
    ----------
    excess
        Each state's divergence less its expected sampling noise.
    noise
        The expected sampling noise of a typical state.
    """
    count, largest = len(excess), float(excess.max(initial=0.0))
    limit = np.inf
    if count > 2:
        roots = np.cbrt(np.maximum(excess + noise, 0))
        reach = stdtrit(count - 1, LEVEL) * np.sqrt(1 + 1 / count)
        limit = (roots.mean() + reach * roots.std(ddof=1)) ** 3 - noise
    return max(LEAST_FLOOR, float(np.clip(limit, largest, _MOST_HEADROOM * largest)))


def find_odd(excess: Array, noise: float) -> NDArray[np.bool_]:
    """The states, a fifth at most, that the others would call a drift three times over."""
    descending = np.sort(excess)[::-1]
    for count in range(len(excess) // 5, 0, -1):
        if descending[count - 1] > _ODD * predict_floor(descending[count:], noise):
            return excess >= descending[count - 1]
    return np.zeros(len(excess), bool)


def weigh_directions(excess: Array) -> Array:
    """Weights of at most 1 that stop restless features from hiding a shift in the calm ones.

    `excess` is (states, features). A refit has features of its own, which match the model's only
    by their place in the order of dependence, so their spread is fitted as rising along it.
    """
    from scipy.optimize import isotonic_regression

    spread = isotonic_regression(excess.mean(axis=0)).x
    calm = max(LEAST_FLOOR, 2 * spread[0])
    return calm / np.maximum(spread, calm)
