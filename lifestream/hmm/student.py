"""A smooth density for each state: a multivariate Student's t with its own centre and scale."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from lifestream.core.arrays import Array, axes

DEGREES = (4.0, 16.0, 256.0)
"""The degrees of freedom that are tried, from heavy tails to all but Gaussian ones."""
_POOLED_ROWS = 10
"""Each scale is shrunk towards the pooled one, which counts as this many rows."""


@dataclass(frozen=True, eq=False)
class Student:
    """The densities. Points are (directions, rows), and results (states, rows).

    Log-densities leave out the `−½ log 2π` of each direction.
    """

    share: float
    """Of each state's emission. The cells have the rest."""
    degrees: float
    centres: Array = axes("regime", "direction")
    scales: Array = axes("regime", "direction", "other_direction")

    @classmethod
    def of(
        cls, points: Array, weights: Array, degrees: float, floor: float, passes: int = 2
    ) -> Student:
        """Fit by reweighting. `weights[j, t]` is the share of row `t` that state `j` has."""
        states, width = len(weights), len(points)
        start = cls(1.0, degrees, np.zeros((states, width)), np.empty((states, width, width)))
        student = start.refitted(moments(points, weights), floor)
        for _ in range(passes):
            student = student.refitted(moments(points, weights, student.weigh(points)[1]), floor)
        return student

    @classmethod
    def likeliest(cls, points: Array, weights: Array, floor: float) -> tuple[float, Student]:
        """Return the log-likelihood and the fit under the best of the `DEGREES`."""
        fits = [
            cls.of(points, weights, degrees, floor, int(2 + 8 / degrees)) for degrees in DEGREES
        ]
        scores = [float(np.vdot(weights, fit.weigh(points)[0])) for fit in fits]
        return max(scores), fits[int(np.argmax(scores))]

    def weigh(self, points: Array, seen: int | None = None) -> tuple[Array, Array]:
        """Return each row's log-density, and its weight `(ν + d) / (ν + distance²)` in a refit.

        Only `seen` of the directions count as dimensions, if the others were not observed.
        """
        states, width = self.centres.shape
        roots = np.linalg.inv(np.linalg.cholesky(self.scales))
        spread = np.empty((states, points.shape[1]))
        for state, root in enumerate(roots):
            white = root @ points
            white -= root @ self.centres[state, :, None]
            np.einsum("ij,ij->j", white, white, out=spread[state])
        spread += self.degrees
        half, total = self.degrees / 2, (self.degrees + (width if seen is None else seen)) / 2
        constant = gammaln(total) - gammaln(half) + half * np.log(half) + total * np.log(2)
        heights = constant + np.log(roots.diagonal(axis1=1, axis2=2)).sum(axis=1, keepdims=True)
        return heights - total * np.log(spread), 2 * total / spread

    def refitted(self, sums: Array, floor: float) -> Student:
        """Return the densities with these `moments`, each widened by the variance `floor`.

        A state without rows keeps its centre.
        """
        rows, sums = sums[:, -1, :1] + 1e-9, sums[:, :-1]
        centres = (sums[:, 0, 1:] + 1e-9 * self.centres) / (sums[:, 0, :1] + 1e-9)
        scatter = sums[:, 1:, 1:] - sums[:, 1:, :1] * centres[:, None]
        pooled = scatter.sum(axis=0) / rows.sum()
        scales = (scatter + _POOLED_ROWS * pooled) / (rows[:, :, None] + _POOLED_ROWS)
        return replace(self, centres=centres, scales=scales + floor * np.eye(len(pooled)))

    def viewed(self, view: Array, noise: Array) -> Student:
        """Return the densities of `points @ view`, widened by the variances `noise`."""
        scales = view.T @ self.scales @ view + np.diag(noise)
        return replace(self, centres=self.centres @ view, scales=scales)

    def draw(self, states: NDArray[np.intp], rng: np.random.Generator) -> Array:
        """Draw one point in each of these states, as (rows, directions)."""
        points = rng.standard_normal((len(states), self.centres.shape[1]))
        points *= np.sqrt(self.degrees / rng.chisquare(self.degrees, (len(states), 1)))
        for state, root in enumerate(np.linalg.cholesky(self.scales)):
            points[states == state] = points[states == state] @ root.T + self.centres[state]
        return points


def moments(points: Array, weights: Array, pull: Array | float = 1.0) -> Array:
    """Return each state's sums, (states, d + 2, d + 1), which add over rows.

    They are the products of `(1, point)` under `weights * pull`, and last the sum of `weights`.
    """
    padded = np.vstack([np.ones(points.shape[1]), points])
    sums = np.zeros((len(weights), len(padded) + 1, len(padded)))
    sums[:, :-1] = [padded * row @ padded.T for row in weights * pull]
    sums[:, -1, 0] = weights.sum(axis=1)
    return sums
