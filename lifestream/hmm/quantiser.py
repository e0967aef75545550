"""The frozen map from rows of several channels to cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, N_CELLS, N_FEATURES, Cells, Evidence, check_scale
from lifestream.hmm.directions import persistent_directions

_LEAST_CELL_ROWS = 5
"""No cell is placed on fewer rows, so that no centre gives a row away."""
ROWS_PER_CELL = 15
_PLACING_ROWS = 30_000
_ITERATIONS = 10
LEAST_VARIANCE = 1e-4
"""Of a cell, or of a direction among the standardised channels."""
_FINEST = 0.03
"""Added to each cell's variance, as a share of the variance from one row to the next. Finer cells
spend the regimes on faint differences between quiet stretches."""
_ROWS_PER_DIRECTION = 3
_BATCH_ROWS = 2048
"""Their weights fit in a processor's cache."""
_TRIED_ROWS = 10_000
_RIDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Placement:
    """Where rows lie among the cells."""

    index: Cells
    weights: Array
    """(rows, cells): the probability of each cell, given the row's known channels."""
    log_density: Array
    """Of the known channels, over all regimes together."""


@dataclass(frozen=True, eq=False)
class Quantiser:
    """Round Gaussian cells in a few directions of the whitened rows.

    In all other directions the rows are taken to be one Gaussian. So the cells define a density
    of whole rows, from which a missing channel is integrated out exactly.
    """

    low: Array = axes("channel")
    high: Array = axes("channel")
    """A value beyond these counts as the nearer one."""
    mean: Array = axes("channel")
    scale: Array = axes("channel")
    correlation: Array = axes("channel", "other_channel")
    directions: Array = axes("channel", "direction")
    """They take standardised rows to uncorrelated coordinates of unit variance."""
    centres: Array = axes("cell", "direction")
    variances: Array = axes("cell")
    shares: Array = axes("cell")
    thin: float = -np.inf
    """The log-density under which one in 200 of the pilot's whole rows lay."""

    @classmethod
    def from_pilot(cls, values: Array) -> Quantiser:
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
    def likeness(self) -> Array:
        distances = np.sum((self.centres[:, None] - self.centres) ** 2, axis=2)
        return np.exp(-distances / (self.shares @ distances @ self.shares + _RIDGE))

    @cached_property
    def features(self) -> Array:
        root = np.sqrt(self.shares)
        vectors = np.linalg.eigh(self.likeness * np.outer(root, root))[1][:, ::-1][:, :N_FEATURES]
        return vectors / root[:, None]

    def index(self, values: Array) -> Cells:
        """Return each row's cell, and `MISSING` if it has no value at all."""
        parts = np.array_split(values, len(values) // _BATCH_ROWS + 1)
        return np.concatenate([self.place(part).index for part in parts])

    def evidence(self, values: Array, emission: Array) -> Evidence:
        """Return what the rows say, given `emission[g, j]`, which is P(cell g | state j)."""
        placed = self.place(values)
        # Scaled by the share of the row's cell, so that it reads as P(cell | state).
        log_share = np.where(placed.index == MISSING, 0, placed.weights @ np.log(self.shares))
        table = placed.weights @ (emission / self.shares[:, None]) * np.exp(log_share)[:, None]
        table[placed.index == MISSING] = 1
        return Evidence(placed.index, table, log_share - placed.log_density)

    def count_outside(self, values: Array) -> int:
        """Count the rows with a value beyond the learned range."""
        return int(np.count_nonzero(((values < self.low) | (values > self.high)).any(axis=1)))

    def uncovered(self, values: Array) -> float:
        """Return the share of the whole rows that lie where the pilot had next to none."""
        densities = self._whole_densities(values)
        return float(np.count_nonzero(densities < self.thin) / max(len(densities), 1))

    def place(self, values: Array) -> Placement:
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
            weights[rows] = posterior = softmax(joint, axis=1)
            evidence = joint.max(axis=1) - np.log(posterior.max(axis=1))
            if gaps.any():
                draws = np.abs(1e4 * filled.sum(axis=1, keepdims=True)) % 1
                index[rows] = np.count_nonzero(posterior.cumsum(axis=1)[:, :-1] < draws, axis=1)
            elsewhere = np.sum(filled @ self._precision * filled, axis=1)
            elsewhere -= np.sum(points**2, axis=1)
            volume = self._log_determinant - np.linalg.slogdet(unknown)[1]
            volume += np.log(2 * np.pi * self.scale[~gaps] ** 2).sum()
            log_density[rows] = evidence - (elsewhere + volume) / 2
        return Placement(index, weights, log_density)

    def draw(self, index: NDArray[np.intp], rng: np.random.Generator) -> Array:
        """Draw one row from each of these cells."""
        noise = rng.standard_normal((len(index), self.centres.shape[1]))
        points = self.centres[index] + np.sqrt(self.variances[index, None]) * noise
        rows = rng.multivariate_normal(np.zeros(len(self.mean)), self.correlation, len(index))
        rows += (points - rows @ self.directions) @ (self.correlation @ self.directions).T
        return np.clip(self.mean + self.scale * rows, self.low, self.high)

    @cached_property
    def _precision(self) -> Array:
        return np.asarray(np.linalg.inv(self.correlation), np.float64)

    @cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.correlation)[1])

    def _whole_densities(self, values: Array) -> Array:
        whole = values[~np.isnan(values).any(axis=1)]
        return self.place(whole[:: len(whole) // _TRIED_ROWS + 1]).log_density

    def _by_gaps(
        self, values: Array
    ) -> Iterator[tuple[NDArray[np.intp], NDArray[np.bool_], Array, Array]]:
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


def fit_mixture(points: Array) -> tuple[Array, Array, Array]:
    """Return the centres, variances and shares of round Gaussians, by EM from k-means."""
    from sklearn.cluster import KMeans  # slow to import, and most commands do without

    least = LEAST_VARIANCE + _FINEST * np.mean(np.diff(points, axis=0) ** 2) / 2
    if len(points) > _PLACING_ROWS:
        points = np.random.default_rng(0).choice(points, _PLACING_ROWS, replace=False)
    rows, width = points.shape
    # On the rows as they are, k-means would spend most of the cells on a heavy tail.
    norms = np.linalg.norm(points - np.median(points, axis=0), axis=1, keepdims=True) + 1e-6
    drawn_in = (points - np.median(points, axis=0)) * np.arcsinh(norms) / norms
    size = min(N_CELLS, rows // ROWS_PER_CELL, len(np.unique(drawn_in.round(6), axis=0)))
    labels = KMeans(size, n_init=1, max_iter=20, random_state=0).fit_predict(drawn_in)
    weights = np.eye(size)[labels]
    for _ in range(_ITERATIONS):
        weights = weights[:, weights.sum(axis=0) >= _LEAST_CELL_ROWS]
        counts = weights.sum(axis=0)
        centres = weights.T @ points / counts[:, None]
        variances = weights.T @ np.sum(points**2, axis=1) / counts - np.sum(centres**2, axis=1)
        variances, shares = variances / width + least, counts / counts.sum()
        weights = softmax(
            log_joint(points, centres, np.outer(variances, np.ones(width)), shares), 1
        )
    return centres, variances, shares


def log_joint(points: Array, centres: Array, variances: Array, shares: Array) -> Array:
    """Return log P(cell) + log p(point | cell), less the constant in 2π."""
    constants = np.log(shares) - np.sum(centres**2 / variances + np.log(variances), axis=1) / 2
    terms = np.column_stack([points, points**2, np.ones(len(points))])
    return terms @ np.column_stack([centres / variances, -0.5 / variances, constants]).T


def _range(channel: Array) -> tuple[float, float]:
    """Return bounds well beyond the bulk of the values, which a few gross ones do not move."""
    if not len(values := channel[~np.isnan(channel)]):
        return 0.0, 0.0
    low, high = np.quantile(values, [0.005, 0.995])
    if low == high:
        low, high = values.min(), values.max()
    if low < high:
        check_scale(low, high)
    return float(low - (high - low)), float(high + (high - low))


def _correlation(standard: Array, varies: NDArray[np.bool_]) -> Array:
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
