"""The verdict on a new stream: a two-sided anomaly score and a test for drift."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream.heldout.bounds import correlation_time, reach
from lifestream.hmm.drift import PERMUTATIONS, Comparison, compare
from lifestream.hmm.model import Model
from lifestream.hmm.profile import FIGURES, MAX_BLOCKS, Profile, Scores, Windows, profile
from lifestream.hmm.smoothing import damping
from lifestream.hmm.stream import SAMPLE_ROWS, Chunk

Verdict = Literal["ok", "anomaly", "drift", "too_few_rows"]

LEVEL = 0.01
MOST_OUTSIDE = 0.02
"""The share of values beyond the cells that passes without remark."""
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


@dataclass(frozen=True, eq=False)
class Reference:
    """What is kept of an ordinary stream, to judge others by: means over windows and blocks."""

    window: int
    block: int
    scores: Array = axes("window")
    figures: Array = axes("window", "figure", "channel")
    densities: Array = axes("block", "feature", "other_feature")

    @classmethod
    def of(cls, usual: Profile) -> Reference:
        windows = usual.windows
        return cls(windows.size, usual.block, windows.scores, windows.figures, usual.densities)

    def followed_by(self, later: Reference) -> Reference:
        """Return the end of both streams together. They must have the same sizes and cells."""
        windows = max(SAMPLE_ROWS // self.window, len(later.scores))
        return replace(
            self,
            scores=np.concatenate([self.scores, later.scores])[-windows:],
            figures=np.concatenate([self.figures, later.figures])[-windows:],
            densities=np.concatenate([self.densities, later.densities])[-MAX_BLOCKS:],
        )


@dataclass(frozen=True, eq=False)
class StreamCheck:
    """What a model makes of a new stream."""

    verdict: Verdict
    """`drift` if the permutation test rejects, else `anomaly` if a window is out of limits."""
    scores: Scores
    windows: Windows
    limits: tuple[float, float] | None
    """The range of ordinary window scores, or None if windows are too few or a channel wanders."""
    comparison: Comparison | None
    """None if either stream is shorter than a block, or a channel wanders."""
    too_predictable: NDArray[np.bool_]
    """The windows under the lower limit, or that hold one value where others never come close."""
    too_surprising: NDArray[np.bool_]
    """The windows over the upper limit, or in which a channel's own figure is out of limits."""
    unusual: NDArray[np.bool_]
    """Which of `windows.figures` are out of limits."""
    wandering: NDArray[np.bool_]
    """The channels whose level had not settled in the reference."""

    def cause(self, window: int) -> tuple[int, str] | None:
        """Return a channel that is unusual in this window, and in which of the `FIGURES`."""
        figures, channels = np.nonzero(self.unusual[window])
        if not len(figures):
            return None
        first = -1 if FIGURES[figures[-1]] == "stuck" else 0
        return int(channels[first]), FIGURES[figures[first]]


def check_level(level: float) -> None:
    """Refuse a chance of false alarms that the permutation test cannot reach."""
    if not 1 / (PERMUTATIONS + 1) <= level <= 0.5:
        raise DataError(f"The level must be from {1 / (PERMUTATIONS + 1)} to 0.5, not {level}.")


def judge(
    model: Model, bandwidth: float, reference: Reference, chunks: Iterable[Chunk], level: float
) -> StreamCheck:
    """Judge a stream against the reference, in windows and blocks of the same size.

    `level` is the chance of a false alarm that each of the two tests aims for.
    """
    check_level(level)
    new = profile(model, chunks, reference.window, reference.block)
    scores, figures = new.windows.scores, new.windows.figures
    wandering = np.array([wanders(levels) for levels in reference.figures[:, 0].T])
    # The cells show neither which of several channels is at fault, nor levels not yet visited.
    by_channel = bool(len(wandering) > 1 or wandering.any())
    limits = comparison = None
    if not wandering.any():
        limits = anomaly_limits(reference.scores, len(scores) * (1 + by_channel), level)
        comparison = _compare(reference, new, bandwidth, model.n_states)
    p_value = comparison.p_value if comparison else None
    lower, upper = figure_limits(reference.figures, len(scores) * (1 + bool(limits)), level)
    unusual = (figures < lower) | (figures > upper)
    unusual[:, :-1] &= by_channel
    least, most = limits or (-np.inf, np.inf)
    # A sensor that sticks at an ordinary value has an ordinary score.
    low = (scores < least) | unusual[:, -1].any(axis=1)
    high = ((scores > most) | unusual.any(axis=(1, 2))) & ~low
    judged = np.isfinite(upper + figures)[:, :-1].any() if by_channel else limits is not None
    verdict: Verdict = "ok"
    if p_value is not None and p_value <= level:
        verdict = "drift"
    elif low.any() or high.any():
        verdict = "anomaly"
    elif not judged and p_value is None:
        verdict = "too_few_rows"
    return StreamCheck(
        verdict, new.scores, new.windows, limits, comparison, low, high, unusual, wandering
    )


def _compare(reference: Reference, new: Profile, bandwidth: float, rank: int) -> Comparison | None:
    factors = damping(new.densities.shape[1], bandwidth)
    kernel, kept = np.outer(factors, factors), len(reference.densities) * reference.block
    thinning = max(len(reference.scores) * reference.window / max(kept, 1), 1)
    return compare(reference.densities * kernel, new.densities * kernel, new.block, rank, thinning)


def range_cautions(outside_share: float) -> list[str]:
    """Say so if more than a stray few values lie beyond the cells."""
    if outside_share <= MOST_OUTSIDE:
        return []
    return [
        f"{outside_share:.1%} of the values lie outside the learned range, and count as its "
        "nearest end. Fit afresh on data that covers them."
    ]


def wandering_cautions(names: list[str]) -> list[str]:
    """Say which channels had not settled, if any."""
    if not names:
        return []
    return [
        f"The level of {listed(names)} wandered in the rows that were learned from, so a new level "
        "is no surprise. Each channel was judged by its level, jumps, roughness and repeats, and "
        "the drift test was not run."
    ]


def restart_cautions(restart_share: float) -> list[str]:
    """Say so if a spectral filter restarts too often to be of use."""
    if restart_share <= 0.2:
        return []
    return [
        f"The spectral filter lost track on {restart_share:.0%} of the rows, so its predictions "
        "are poor. Use the polished model, or fewer states."
    ]


def cautions(scores: Scores) -> list[str]:
    """Say what a stream's scores show to be wrong with the model."""
    return range_cautions(scores.outside_share) + restart_cautions(scores.restart_share)


def wanders(levels: Array) -> bool:
    """Say whether a channel's level moves so slowly that its windows have not shown its range."""
    levels = levels[~np.isnan(levels)]
    if (time := correlation_time(levels)) == 1 or len(levels) / time >= _SETTLED:
        return False
    changes = np.abs(np.diff(levels))
    return bool((np.median(changes) / ndtri(0.75)) ** 2 > _STEPWISE * np.mean(changes**2))


def anomaly_limits(reference: Array, windows: int, level: float) -> tuple[float, float] | None:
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


def figure_limits(reference: Array, windows: int, level: float) -> tuple[Array, Array]:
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


def _student(reference: Array, chance: float, least_spread: float) -> tuple[float, float]:
    """Return Student's prediction limits, for as many values as are independent.

    Each side gets the wider of the standard deviation and the one that its own outer percentile
    implies, because the values are skewed.
    """
    centre = reference.mean()
    # Calm and restless spells make the spread uncertain, even where the values are uncorrelated.
    time = max(correlation_time(reference), correlation_time(np.abs(reference - centre)))
    n = max(len(reference) / time, _LEAST_INDEPENDENT)
    tails = np.abs(np.quantile(reference, [_TAIL, 1 - _TAIL]) - centre) / ndtri(1 - _TAIL)
    below, above = np.maximum(tails, max(reference.std() * np.sqrt(n / (n - 1)), least_spread))
    return float(centre - reach(n, chance) * below), float(centre + reach(n, chance) * above)


def _exponential(reference: Array, chance: float) -> float:
    high = np.quantile(reference, 0.9)
    return float(high + (reference[reference >= high] - high).mean() * np.log(0.1 / chance))
