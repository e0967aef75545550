"""Limits on a figure of windows, which allow for windows that resemble their neighbours."""

from __future__ import annotations

import numpy as np
from scipy import signal, stats

from lifestream.hmm.chunks import Floats

MIN_REFERENCE_WINDOWS = 10
_TAIL = 0.01
_MIN_SPREAD = 0.01
"""In nats, so that a perfectly regular reference does not make rounding an anomaly."""
_LEAST_INDEPENDENT = 3.0
_SETTLED = 20
"""The independent levels that show a channel's range."""
_STEPWISE = 0.05
"""Of the variance of a level's changes, the share that the median one implies. A Gaussian walk's
is one, and it is far less if a few switches of regime make all the movement."""


def correlation_time(series: Floats) -> float:
    """Return how many consecutive values are worth one independent value.

    It sums the autocorrelations up to the first that is negative. If the first is within chance,
    the answer is one.
    """
    if len(series) < 4 or not (centred := series - series.mean()).any():
        return 1.0
    correlations = signal.correlate(centred, centred)[len(series) :] / (centred @ centred)
    if correlations[0] < 2 / np.sqrt(len(series)):
        return 1.0
    return float(1 + 2 * correlations[: np.argmax(correlations < 0)].sum())


def wanders(levels: Floats) -> bool:
    """Say whether a channel's level moves so slowly that its windows have not shown its range."""
    levels = levels[~np.isnan(levels)]
    if (time := correlation_time(levels)) == 1 or len(levels) / time >= _SETTLED:
        return False
    changes = np.abs(np.diff(levels))
    return bool((np.median(changes) / stats.norm.isf(0.25)) ** 2 > _STEPWISE * np.mean(changes**2))


def anomaly_limits(reference: Floats, windows: int, level: float) -> tuple[float, float] | None:
    """Return limits that `windows` ordinary scores all keep to, but with probability `level`.

    Rare switches of regime give scores an upper tail that is exponential, so that limit also
    reaches as far as their top tenth suggests.
    """
    reference = reference[~np.isnan(reference)]
    if len(reference) < MIN_REFERENCE_WINDOWS or not windows:
        return None
    chance = level / (2 * windows)
    lower, upper = _student(reference, chance, _MIN_SPREAD)
    return lower, max(upper, _exponential(reference, chance))


def figure_limits(reference: Floats, windows: int, level: float) -> tuple[Floats, Floats]:
    """Return the lower and the upper limit of each of the windows' figures, (figures, channels).

    The last figure is the share of repeats. A window of nothing else is out of limits, if the
    channel moves at most steps of every ordinary window. A limit that is not known is infinite.
    """
    _, figures, channels = reference.shape
    lower, upper = np.full((figures, channels), -np.inf), np.full((figures, channels), np.inf)
    chance = level / (2 * max(windows, 1) * (figures - 1) * channels)
    for figure, channel in np.ndindex(figures, channels):
        values = reference[:, figure, channel]
        if len(values := values[~np.isnan(values)]) < MIN_REFERENCE_WINDOWS:
            continue
        if figure == figures - 1:
            upper[figure, channel] = np.nextafter(1, 0) if values.max() < 0.5 else np.inf
            continue
        low, high = _student(values, chance, 1e-9 * np.abs(values).max())
        lower[figure, channel] = min(low, -_exponential(-values, chance))
        upper[figure, channel] = max(high, _exponential(values, chance))
    return lower, upper


def _student(reference: Floats, chance: float, least_spread: float) -> tuple[float, float]:
    """Return Student's prediction limits, for as many values as are independent.

    Each side gets the wider of the standard deviation and the one that its own outer percentile
    implies, because the values are skewed.
    """
    centre = reference.mean()
    # Calm and restless spells make the spread uncertain, even where the values are uncorrelated.
    time = max(correlation_time(reference), correlation_time(np.abs(reference - centre)))
    n = max(len(reference) / time, _LEAST_INDEPENDENT)
    tails = np.abs(np.quantile(reference, [_TAIL, 1 - _TAIL]) - centre) / stats.norm.isf(_TAIL)
    below, above = np.maximum(tails, max(reference.std() * np.sqrt(n / (n - 1)), least_spread))
    reach = stats.t.isf(chance, n - 1) * np.sqrt(1 + 1 / n)
    return float(centre - reach * below), float(centre + reach * above)


def _exponential(reference: Floats, chance: float) -> float:
    high = np.quantile(reference, 0.9)
    return float(high + (reference[reference >= high] - high).mean() * np.log(0.1 / chance))
