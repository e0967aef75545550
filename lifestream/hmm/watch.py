"""The verdict on a new stream: a two-sided anomaly score and a test for drift."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.drift import PERMUTATIONS, Blocks, Comparison, compare
from lifestream.hmm.model import Model
from lifestream.hmm.profile import Profile, Scores, Windows, profile

Verdict = Literal["ok", "anomaly", "drift", "too_few_rows"]

REFERENCE_ROWS = 250_000
"""How many of the learning rows a new stream is judged against."""
LEVEL = 0.01
MIN_REFERENCE_WINDOWS = 10
MOST_OUTSIDE = 0.02
"""The share of values beyond the cells that passes without remark."""
_TAIL = 0.01
_MIN_SPREAD = 0.01
"""In nats, so that a perfectly regular reference does not make rounding an anomaly."""


@dataclass(frozen=True, eq=False)
class Reference:
    """What is kept of an ordinary stream, to judge others by."""

    window: int
    restless: bool
    """Whether the value moves at most steps of every window, so that a flat one is a fault."""
    scores: Floats = axes("window")
    blocks: Blocks = axes("block", "pair", "step")

    @classmethod
    def of(cls, usual: Profile) -> Reference:
        windows = usual.windows
        return cls(windows.size, bool(np.all(windows.repeats < 0.5)), windows.scores, usual.blocks)


@dataclass(frozen=True, eq=False)
class StreamCheck:
    """What a model makes of a new stream."""

    verdict: Verdict
    """`drift` if the permutation test rejects, else `anomaly` if a window is out of limits."""
    scores: Scores
    windows: Windows
    limits: tuple[float, float] | None
    """The range of ordinary window scores, or None if there are too few windows to judge."""
    comparison: Comparison | None
    """None if either stream is shorter than a block."""
    too_predictable: NDArray[np.bool_]
    """The windows under the lower limit, or that hold one value where others never come close."""
    too_surprising: NDArray[np.bool_]
    """The windows over the upper limit."""


def anomaly_limits(reference: Floats, windows: int, level: float) -> tuple[float, float] | None:
    """Return limits that `windows` ordinary scores all keep to, but with probability `level`.

    Each side gets the wider of the reference's standard deviation and the one that its own outer
    percentile implies, because scores are skewed. Rare switches of regime give them an upper tail
    that is exponential, so that limit also reaches as far as their top tenth suggests.
    """
    n = len(reference)
    if n < MIN_REFERENCE_WINDOWS or not windows:
        return None
    centre = reference.mean()
    tails = np.abs(np.quantile(reference, [_TAIL, 1 - _TAIL]) - centre) / stats.norm.isf(_TAIL)
    below, above = np.maximum(tails, max(reference.std(ddof=1), _MIN_SPREAD))
    chance = level / (2 * windows)
    reach = stats.t.isf(chance, n - 1) * np.sqrt(1 + 1 / n)
    high = np.quantile(reference, 0.9)
    exponential = high + (reference[reference >= high] - high).mean() * np.log(0.1 / chance)
    return float(centre - reach * below), float(max(centre + reach * above, exponential))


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
    new = profile(model, chunks, reference.window, reference.blocks.shape[1])
    scores = new.windows.scores
    limits = anomaly_limits(reference.scores, len(scores), level)
    comparison = compare(reference.blocks, new.blocks, bandwidth, model.n_states)
    p_value = comparison.p_value if comparison else None
    low = high = np.zeros(len(scores), dtype=np.bool_)
    if limits:
        # A sensor that sticks at an ordinary value has an ordinary score.
        low = (scores < limits[0]) | (reference.restless & (new.windows.repeats == 1))
        high = (scores > limits[1]) & ~low
    verdict: Verdict = "ok"
    if p_value is not None and p_value <= level:
        verdict = "drift"
    elif low.any() or high.any():
        verdict = "anomaly"
    elif limits is None and p_value is None:
        verdict = "too_few_rows"
    return StreamCheck(verdict, new.scores, new.windows, limits, comparison, low, high)


def range_cautions(outside_share: float) -> list[str]:
    """Say so if more than a stray few values lie beyond the cells."""
    if outside_share <= MOST_OUTSIDE:
        return []
    return [
        f"{outside_share:.1%} of the values lie outside the learned range, and count as its "
        "nearest end. Fit afresh on data that covers them."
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
