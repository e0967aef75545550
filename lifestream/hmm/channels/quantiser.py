"""The frozen map from rows of several channels to cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import axes
from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, N_FEATURES, PILOT_ROWS, Cells, check_scale
from lifestream.hmm.channels.directions import persistent_directions
from lifestream.hmm.channels.mixture import (
    LEAST_VARIANCE,
    ROWS_PER_CELL,
    fit_mixture,
    log_joint,
    to_probabilities,
)
from lifestream.hmm.chunks import Floats
from lifestream.hmm.regimes.sample import sample_rows

_ROWS_PER_DIRECTION = 3
_BATCH_ROWS = 2048
"""Their weights fit in a processor's cache."""
_TRIED_ROWS = 10_000
_RIDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Placement:
    """Where rows lie among the cells."""

    index: Cells
    weights: Floats
    """(rows, cells): the probability of each cell, given the row's known channels."""
    log_density: Floats
    """Of the known channels, over all regimes together."""


@dataclass(frozen=True, eq=False)
class Quantiser:
    """Round Gaussian cells in a few directions of the whitened rows.

    In all other directions the rows are taken to be one Gaussian. So the cells define a density
    of whole rows, from which a missing channel is integrated out exactly.
    """

    low: Floats = axes("channel")
    high: Floats = axes("channel")
    """A value beyond these counts as the nearer one."""
    mean: Floats = axes("channel")
    scale: Floats = axes("channel")
    correlation: Floats = axes("channel", "other_channel")
    directions: Floats = axes("channel", "direction")
    """They take standardised rows to uncorrelated coordinates of unit variance."""
    centres: Floats = axes("cell", "direction")
    variances: Floats = axes("cell")
    shares: Floats = axes("cell")
    thin: float = -np.inf
    """The log-density under which one in 200 of the pilot's whole rows lay."""

    @classmethod
    def from_pilot(cls, values: Floats) -> Quantiser:
        """Place up to `N_CELLS` cells on rows that are mostly in time order.

        Raises
        ------
        DataError
            If the rows are too few, or no channel varies.
        """
        values = values[~np.isnan(values).all(axis=1)]
        if len(values) < 2 * ROWS_PER_CELL:
            raise DataError(
                f"Too few rows: the series has {len(values)} with a value, and a model of several "
                f"channels needs {2 * ROWS_PER_CELL}."
            )
        low, high = np.array([_range(channel) for channel in values.T]).T
        if not (varies := low < high).any():
            raise DataError("Every channel is constant. Hidden states need one that varies.")
        known = np.ma.masked_invalid(np.clip(values, low, high))
        mean, scale = known.mean(axis=0).filled(0), np.where(varies, known.std(axis=0).filled(), 1)
        correlation = _correlation(((known - mean) / scale).filled(np.nan), varies)
        variances, vectors = np.linalg.eigh(correlation * np.outer(varies, varies))
        kept = variances > LEAST_VARIANCE
        # Whitened in as many directions as there are rows, all rows would be equally far apart.
        kept[: -(len(values) // _ROWS_PER_DIRECTION)] = False
        whitening = vectors[:, kept] / np.sqrt(variances[kept])
        none = np.empty(0)
        whole = cls(low, high, mean, scale, correlation, whitening, none, none, none)
        white = np.empty((len(values), whitening.shape[1]))
        for rows, _, filled, _ in whole._by_gaps(values):
            white[rows] = filled @ whitening
        rotation = persistent_directions(white, variances[kept])
        centres, variances, shares = fit_mixture(white @ rotation)
        directions = whitening @ rotation
        cells = replace(
            whole, directions=directions, centres=centres, variances=variances, shares=shares
        )
        usual = cells._whole_densities(values)
        return replace(cells, thin=float(np.quantile(usual, 0.005))) if len(usual) else cells

    def __len__(self) -> int:
        return len(self.centres)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantiser) and np.array_equal(self.centres, other.centres)

    @cached_property
    def likeness(self) -> Floats:
        distances = np.sum((self.centres[:, None] - self.centres) ** 2, axis=2)
        return np.exp(-distances / (self.shares @ distances @ self.shares + _RIDGE))

    @cached_property
    def features(self) -> Floats:
        root = np.sqrt(self.shares)
        vectors = np.linalg.eigh(self.likeness * np.outer(root, root))[1][:, ::-1][:, :N_FEATURES]
        return vectors / root[:, None]

    def index(self, values: Floats) -> Cells:
        """Return each row's cell, and `MISSING` if it has no value at all."""
        parts = np.array_split(values, len(values) // _BATCH_ROWS + 1)
        return np.concatenate([self.place(part).index for part in parts])

    def count_outside(self, values: Floats) -> int:
        """Count the rows with a value beyond the learned range."""
        return int(np.count_nonzero(((values < self.low) | (values > self.high)).any(axis=1)))

    def uncovered(self, values: Floats) -> float:
        """Return the share of the whole rows that lie where the pilot had next to none."""
        densities = self._whole_densities(values)
        return float(np.count_nonzero(densities < self.thin) / max(len(densities), 1))

    def place(self, values: Floats) -> Placement:
        """Weigh the cells for each row.

        A whole row's index is its likeliest cell. That of a row with gaps is drawn by the weights,
        with its values as the seed, since the likeliest would favour the central cells.
        """
        index = np.full(len(values), MISSING, dtype=np.int16)
        weights, log_density = np.empty((len(values), len(self))), np.full(len(values), np.nan)
        for rows, gaps, filled, unknown in self._by_gaps(values):
            if gaps.all():
                weights[rows] = self.shares
                continue
            # In each of these directions, the gaps leave the share `lost` of the variance open.
            lost, turn = np.linalg.eigh(self.directions[gaps].T @ unknown @ self.directions[gaps])
            left = np.clip(1 - lost, 1e-9, 1)
            points = filled @ self.directions @ turn / np.sqrt(left)
            spread = np.outer(self.variances, left) + (1 - left)
            joint = log_joint(points, self.centres @ turn * np.sqrt(left), spread, self.shares)
            index[rows] = joint.argmax(axis=1)
            evidence = to_probabilities(joint)
            weights[rows] = joint
            if gaps.any():
                draws = np.abs(1e4 * filled.sum(axis=1, keepdims=True)) % 1
                index[rows] = np.count_nonzero(joint.cumsum(axis=1)[:, :-1] < draws, axis=1)
            elsewhere = np.sum(filled @ self._precision * filled, axis=1)
            elsewhere -= np.sum(points**2, axis=1)
            volume = self._log_determinant - np.linalg.slogdet(unknown)[1]
            volume += np.log(2 * np.pi * self.scale[~gaps] ** 2).sum()
            log_density[rows] = evidence - (elsewhere + volume) / 2
        return Placement(index, weights, log_density)

    def draw(self, index: NDArray[np.intp], rng: np.random.Generator) -> Floats:
        """Draw one row from each of these cells."""
        noise = rng.standard_normal((len(index), self.centres.shape[1]))
        points = self.centres[index] + np.sqrt(self.variances[index, None]) * noise
        rows = rng.multivariate_normal(np.zeros(len(self.mean)), self.correlation, len(index))
        rows += (points - rows @ self.directions) @ (self.correlation @ self.directions).T
        return np.clip(self.mean + self.scale * rows, self.low, self.high)

    @cached_property
    def _precision(self) -> Floats:
        return np.asarray(np.linalg.inv(self.correlation), np.float64)

    @cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.correlation)[1])

    def _whole_densities(self, values: Floats) -> Floats:
        whole = values[~np.isnan(values).any(axis=1)]
        return self.place(whole[:: len(whole) // _TRIED_ROWS + 1]).log_density

    def _by_gaps(
        self, values: Floats
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.bool_], Floats, Floats]]:
        """Yield the rows that lack the same channels, and which those are.

        With them come their standardised values, each gap at its mean given the rest of the row,
        and the covariance of the gaps about those means.
        """
        standard = (np.clip(values, self.low, self.high) - self.mean) / self.scale
        missing = np.isnan(standard)
        groups = [np.arange(len(values))] if len(values) else []
        if missing.any():
            patterns = np.packbits(missing, axis=1)
            order = np.lexsort(patterns.T)
            changes = (patterns[order[1:]] != patterns[order[:-1]]).any(axis=1)
            groups = np.split(order, np.flatnonzero(changes) + 1)
        for rows in groups:
            gaps, filled = missing[rows[0]], standard[rows]
            unknown = np.linalg.inv(self._precision[gaps][:, gaps])
            filled[:, gaps] = -filled[:, ~gaps] @ self._precision[~gaps][:, gaps] @ unknown
            yield rows, gaps, filled, unknown


def pilot_rows(channels: int) -> int:
    """Return how many rows of this width place the cells for good."""
    return min(PILOT_ROWS, sample_rows(channels))


def _range(channel: Floats) -> tuple[float, float]:
    """Return bounds well beyond the bulk of the values, which a few gross ones do not move."""
    if not len(values := channel[~np.isnan(channel)]):
        return 0.0, 0.0
    low, high = np.quantile(values, [0.005, 0.995])
    if low == high:
        low, high = values.min(), values.max()
    if low < high:
        check_scale(low, high)
    return float(low - (high - low)), float(high + (high - low))


def _correlation(standard: Floats, varies: NDArray[np.bool_]) -> Floats:
    """Use the whole rows if they are most of the rows, and otherwise each pair's own."""
    known = ~np.isnan(standard) | ~varies
    values, whole = np.nan_to_num(standard) * varies, known.all(axis=1)
    if whole.mean() > 0.5:
        matrix = values[whole].T @ values[whole] / whole.sum()
        least = _RIDGE if whole.sum() > 2 * len(matrix) else 0.5
    else:
        counts = np.maximum(known.T.astype(np.float64) @ known, 1)
        matrix, least = values.T @ values / counts, 1 / np.sqrt(np.median(counts))
    variances, vectors = np.linalg.eigh(matrix + np.diag(~varies))
    return vectors * np.maximum(variances, least) @ vectors.T
