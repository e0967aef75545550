"""Series of several channels with known regimes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter

from benchmarks.hmm.planted import Floats, Integers, slow_regimes

Problem = tuple[Floats, Integers]


def correlated(rng: np.random.Generator, rows: int = 20_000, channels: int = 4) -> Problem:
    """Two regimes with the same Student margins, in which two channels correlate at ±0.7."""
    regimes = slow_regimes(rows, 2, 200, rng)
    values, correlation = rng.standard_normal((rows, channels)), 1.4 * regimes - 0.7
    values[:, 1] = correlation * values[:, 0] + np.sqrt(1 - correlation**2) * values[:, 1]
    return values / np.sqrt(rng.chisquare(3, (rows, 1)) / 3), regimes


def shifted(
    rng: np.random.Generator, rows: int = 20_000, count: int = 4, stay: int = 100, memory: float = 0
) -> Problem:
    """Regimes that differ in the means of six channels, whose noise keeps `memory` of its last."""
    regimes = slow_regimes(rows, count, stay, rng)
    return 1.5 * rng.standard_normal((count, 6))[regimes] + smooth(rng, rows, 6, memory), regimes


def smooth(rng: np.random.Generator, rows: int, channels: int, memory: float) -> Floats:
    """Autoregressive noise of unit variance, which has no regimes."""
    noise = rng.standard_normal((rows, channels))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)


def with_gaps(problem: Problem, share: float, rng: np.random.Generator) -> Problem:
    return np.where(rng.random(problem[0].shape) < share, np.nan, problem[0]), problem[1]


def mixed(problem: Problem, rng: np.random.Generator) -> Problem:
    return problem[0] @ rng.standard_normal((problem[0].shape[1],) * 2), problem[1]


def one_smooth_channel(rng: np.random.Generator, rows: int = 20_000) -> Problem:
    regimes = slow_regimes(rows, 3, 500, rng)
    return 4 * regimes + smooth(rng, rows, 1, 0.95)[:, 0], regimes


PROBLEMS: dict[str, Callable[[np.random.Generator], Problem]] = {
    "A correlation, heavy tails, 4 channels": correlated,
    "The same, 20% of the values missing": lambda rng: with_gaps(correlated(rng), 0.2, rng),
    "The same, mixed into 40 channels": lambda rng: mixed(correlated(rng, channels=40), rng),
    "4 means, stays of 100": shifted,
    "8 means, stays of 20": lambda rng: shifted(rng, count=8, stay=20),
    "4 means, stays of 400, smooth noise": lambda rng: shifted(rng, stay=400, memory=0.95),
    "3 levels of one smooth channel": one_smooth_channel,
    "No regimes, white noise": lambda rng: shifted(rng, count=2, stay=10**9),
    "No regimes, smooth noise": lambda rng: shifted(rng, count=2, stay=10**9, memory=0.99),
    "No regimes, one smooth channel": lambda rng: (
        smooth(rng, 20_000, 1, 0.98)[:, 0],
        np.zeros(20_000, np.intp),
    ),
}
