"""How large a divergence sampling noise alone gives.

Gaussian rows have a closed form for any size. Resampling the learning rows, once, measures by
what factor their tails exceed it. A check then costs no resampling, and always gives one answer.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import chdtri, digamma

from lifestream.core.arrays import Array, axes, inverse_root
from lifestream.monitor.budget import BUDGET
from lifestream.monitor.view import jeffreys_parts, rows_needed

LEVEL = 1 - BUDGET["features"] / 2
"""For each of the two parts."""
MOST_RESAMPLED = 128
"""With more directions than this, the factor comes from the rows' kurtosis."""
_LARGEST_RESAMPLE = 2048
_KURTOSIS_SLACK = 1.1
_FAR_ROWS = 20


@dataclass(frozen=True, eq=False)
class Noise:
    """The factor over the Gaussian limit, by number of rows."""

    source: Literal["resampling", "kurtosis", "moments"]
    sizes: Array = axes("size")
    factors: Array = axes("part", "size")

    @classmethod
    def constant(cls, source: Literal["kurtosis", "moments"], factor: float = 1.0) -> Noise:
        """Heavy tails that inflate the covariance's noise alike at all sizes."""
        return cls(source, np.ones(1), np.array([[1.0], [factor]]))

    def upper(self, rows: float, weights: Array, cells: int = 1, joint: bool = True) -> Array:
        """Each part's `LEVEL` quantile, with these weights on the directions."""
        if not joint:
            # Tails add all their noise to the variances, and none of it to the correlations.
            tails = self.factors.max(axis=1) * [1, 1.5] - [0, 0.5]
            return tails * gaussian_upper(rows, weights, cells, joint)
        at, sizes = np.log(rows), np.log(self.sizes)
        factor = np.exp([np.interp(at, sizes, part) for part in np.log(self.factors)])
        return factor * gaussian_upper(rows, weights, cells)


def gaussian_mean(rows: float, weights: Array, cells: int, joint: bool = True) -> Array:
    """Each part's expectation for Gaussian rows, from the Wishart matrix and its inverse."""
    freedom, scale = rows - cells, (rows - 1) / rows
    if not joint:
        of_log = digamma(freedom / 2) + np.log(2 * scale / freedom)
        return weights.sum() * np.array([cells / rows, scale - 1 - of_log])
    inverse = freedom / (scale * (freedom - len(weights) - 1))
    return weights.sum() * np.array([cells * (1 + inverse) / rows, scale + inverse - 2]) / 2


def gaussian_upper(rows: float, weights: Array, cells: int, joint: bool = True) -> Array:
    """Each part's `LEVEL` quantile, from a χ² with the same mean."""
    k = len(weights)
    even = weights.mean() ** 2 / np.mean(weights**2)
    freedom = k * even * np.array([cells, 1.0])
    if joint:
        # With few rows the smallest eigenvalue dominates, as if there were fewer terms.
        crowding = (1 - (k + 4) / (rows - cells + 1)) ** np.array([1, 3])
        freedom *= np.array([1, (k + 1) / 2]) * crowding
    return gaussian_mean(rows, weights, cells, joint) * chdtri(freedom, 1 - LEVEL) / freedom


def noise_of_tails(residuals: Array, rows: float) -> float:
    """What a state's own far rows add to the covariance's part, beyond what Gaussian rows would."""
    count, k = residuals.shape
    if count < rows_needed(k):
        return 0.0
    lengths = np.sum((residuals - residuals.mean(axis=0)) ** 2, axis=1)
    if not lengths.any():
        return 0.0
    added = k * lengths / lengths.mean() / rows  # to the variance along each row
    return max(float(rows * np.mean(added**2 / (1 + added)) - k * (k + 2) / rows) / 2, 0.0)


def measure_noise(residuals: Array, draws: int, rng: np.random.Generator) -> Noise:
    """The noise of rows like these, which are (rows, directions) and about white."""
    count, k = residuals.shape
    if count < 100 or not residuals.any():
        return Noise.constant("moments")
    if k > MOST_RESAMPLED or count < 8 * k:
        lengths = np.sum(residuals**2, axis=1)
        factor = max((k * np.mean(lengths**2) / lengths.mean() ** 2 - 1) / (k + 1), 1.0)
        return Noise.constant("kurtosis", factor * _KURTOSIS_SLACK)

    # A direction that happens to be constant in the sample is left with Gaussian noise.
    white = residuals + 1e-3 * rng.standard_normal(residuals.shape)
    white -= white.mean(axis=0)
    white = white @ inverse_root(white.T @ white / count)
    draws = min(draws, draws * 2**14 // (_LARGEST_RESAMPLE * k))
    sizes, divergences = _resample(_Urn.of(white), draws, rng)
    upper = np.quantile(divergences, LEVEL, axis=1, method="higher")
    if draws < 600:  # too few to show the quantile itself
        upper = np.maximum(upper, divergences.mean(axis=1) + 3 * divergences.std(axis=1))
    factors = upper / [gaussian_upper(n, np.ones(k), 1) for n in sizes]
    return Noise("resampling", np.array(sizes, float), np.maximum(factors.T, 1.0))


@dataclass(frozen=True, eq=False)
class _Urn:
    """Rows to draw from, of which the first `far` get a fresh length from a Pareto tail.

    With heavy tails a far quantile is set by a row rarer than any in the sample. Plain
    resampling would stake it on the farthest row that the sample happens to hold.
    """

    rows: Array
    far: int
    exponent: float

    @classmethod
    def of(cls, white: Array) -> _Urn:
        lengths = np.linalg.norm(white, axis=1)
        order = np.argsort(-lengths)
        rows, lengths = white[order], lengths[order]
        tail = max(len(rows) // 100, _FAR_ROWS)
        exponent = float(np.mean(np.log(lengths[:tail] / lengths[tail])))  # Hill's estimator
        edge, far = lengths[_FAR_ROWS], lengths[:_FAR_ROWS]
        # Rows far beyond even that tail are a second kind, such as spikes. They stay as they are.
        plausible = edge * (100 * _FAR_ROWS / np.arange(1, _FAR_ROWS + 1)) ** exponent
        smooth = far < plausible
        exponent *= 1 - tail**-0.5  # less one standard error: it overshoots where tails steepen
        at_edge = (rows[:_FAR_ROWS] * (edge / far)[:, None])[smooth]
        rows = np.concatenate([at_edge, rows[:_FAR_ROWS][~smooth], rows[_FAR_ROWS:]])
        return cls(rows, len(at_edge), exponent)

    def draw(self, shape: tuple[int, int], rng: np.random.Generator) -> Array:
        picks = rng.integers(len(self.rows), size=shape)
        drawn, far = self.rows.take(picks, axis=0), picks < self.far
        # Evenly spaced quantiles, since the few longest lengths decide the limit.
        rarity = (rng.permutation(far.sum()) + 0.5) / max(far.sum(), 1)
        drawn[far] *= rarity[:, None] ** -self.exponent
        return drawn


def _resample(urn: _Urn, draws: int, rng: np.random.Generator) -> tuple[list[int], Array]:
    """Sizes that double, and the divergence as each resample grows: (size, draw, part)."""
    k = urn.rows.shape[1]
    sums, products = np.zeros((draws, k, 1)), np.zeros((draws, k, k))
    sizes, divergences, n = [], [], 0
    while n < _LARGEST_RESAMPLE:
        more = min(n or rows_needed(k), _LARGEST_RESAMPLE - n)
        rows = urn.draw((draws, more), rng).swapaxes(1, 2)
        sums += rows @ np.ones((more, 1))
        products += rows @ rows.swapaxes(1, 2)
        n += more
        G = sums / n
        H = products / n - G * G.swapaxes(1, 2)
        sizes.append(n)
        divergences.append(np.sum(jeffreys_parts(H, G, n), axis=-1))
    # For far more rows the divergence is its quadratic term, which falls as 1 / rows.
    quadratic = np.column_stack([np.sum(d**2, axis=(1, 2)) for d in (G, (H - np.eye(k)) / 2**0.5)])
    return [*sizes, 16 * n], np.array([*divergences, quadratic / 16])
