"""The verdict on a new stream: a two-sided anomaly score and a test for drift."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.core.wording import listed
from lifestream.hmm.checks.drift import PERMUTATIONS, Comparison, compare
from lifestream.hmm.checks.limits import anomaly_limits, figure_limits, wanders
from lifestream.hmm.checks.profile import FIGURES, MAX_BLOCKS, Profile, Scores, Windows, profile
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.model import Model
from lifestream.hmm.smoothing import damping

Verdict = Literal["ok", "anomaly", "drift", "too_few_rows"]

REFERENCE_ROWS = 250_000
"""How many of the learning rows a new stream is judged against."""
LEVEL = 0.01
MOST_OUTSIDE = 0.02
"""The share of values beyond the cells that passes without remark."""


@dataclass(frozen=True, eq=False)
class Reference:
    """What is kept of an ordinary stream, to judge others by: means over windows and blocks."""

    window: int
    block: int
    scores: Floats = axes("window")
    figures: Floats = axes("window", "figure", "channel")
    densities: Floats = axes("block", "feature", "other_feature")

    @classmethod
    def of(cls, usual: Profile) -> Reference:
        windows = usual.windows
        return cls(windows.size, usual.block, windows.scores, windows.figures, usual.densities)

    def followed_by(self, later: Reference) -> Reference:
        """Return the end of both streams together. They must have the same sizes and cells."""
        windows = max(REFERENCE_ROWS // self.window, len(later.scores))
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
