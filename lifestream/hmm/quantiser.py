"""The frozen map from rows of several channels to cells."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from scipy.special import softmax

from lifestream.core.arrays import Array, axes
from lifestream.core.errors import DataError
from lifestream.hmm.cells import MISSING, N_FEATURES, Alphabet, Cells, Placement, check_scale
from lifestream.hmm.directions import persistent_directions
from lifestream.hmm.stream import Flags

_MOST_CELLS = 64
_ROWS_PER_CELL = 15
_LEAST_CELL_ROWS = 5
"""No cell is placed on fewer rows, so that no centre gives a row away."""
_PLACING_ROWS = 10_000
_ITERATIONS = 5
_LEAST_VARIANCE = 1e-4
"""Of a density, or of a direction among the standardised channels."""
_FINEST = 0.03
"""Added to each density's variance, as a share of the variance from one row to the next. Finer
ones spend the regimes on faint differences between quiet stretches."""
_ROWS_PER_DIRECTION = 20
_BATCH_ROWS = 2048
"""Their weights fit in a processor's cache."""
_RIDGE = 1e-6


@dataclass(frozen=True, eq=False)
class Observed:
    """Rows that lack the same channels. A row's point `z` is seen as `z @ view`, plus noise."""

    rows: slice | NDArray[np.intp]
    points: Array
    """(directions, rows), as seen."""
    view: Array
    noise: Array
    """Its variance in each direction, which is zero for whole rows, and one if nothing is seen."""
    standard: Array
    """(rows, channels), with each gap at its mean given the rest of the row."""
    log_volume: float
    """Of the known channels' covariance: log det(2πΣ)."""


@dataclass(frozen=True, eq=False)
class Quantiser:
    """Round Gaussian cells in a few directions of the whitened rows.

    In all other directions the rows are taken to be one Gaussian. So a density of those few is
    one of whole rows, from which a missing channel is integrated out. The arrays cover only the
    channels that hold numbers.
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
    finest: float = _LEAST_VARIANCE
    """No density has a smaller variance."""
    symbols: tuple[Alphabet | None, ...] = ()
    """For each channel, if any holds symbols."""

    @classmethod
    def from_pilot(cls, values: Array, alphabets: Sequence[Alphabet | None] = ()) -> Quantiser:
        """Place cells on rows that are mostly in time order.

        Raises
        ------
        DataError
            If the rows are too few, or no channel varies.
        """
        values = values[~np.isnan(values).all(axis=1)]
        if len(values) < 2 * _ROWS_PER_CELL:
            raise DataError(
                f"Too few rows: the series has {len(values)} with a value, and a model of several "
                f"channels needs {2 * _ROWS_PER_CELL}."
            )
        symbols = tuple(alphabets) if any(alphabets) else ()
        numbers = np.ascontiguousarray(values.T[[not one for one in symbols] or slice(None)])
        low, high, mean, scale = np.array([_range(one) for one in numbers]).reshape(-1, 4).T
        if not (varies := low < high).any() and not any(one and len(one) > 2 for one in symbols):
            raise DataError("Every channel is constant. Hidden states need one that varies.")
        correlation = _correlation((np.clip(numbers.T, low, high) - mean) / scale, varies)
        variances, vectors = np.linalg.eigh(correlation * np.outer(varies, varies))
        kept = variances > _LEAST_VARIANCE
        # Among too many directions for the rows, some would persist by chance.
        kept[: -max(len(values) // _ROWS_PER_DIRECTION, 2)] = False
        whitening = vectors[:, kept] / np.sqrt(variances[kept])
        one_cell = np.zeros((1, kept.sum())), np.ones(1), np.ones(1)
        cells = cls(low, high, mean, scale, correlation, whitening, *one_cell, symbols=symbols)
        if not kept.any():
            return cells
        white = np.zeros((len(values), whitening.shape[1]))
        for seen in cells.observed(values):
            white[seen.rows] = seen.standard @ whitening
        rotation = persistent_directions(white, variances[kept])
        points = white @ rotation
        finest = float(_LEAST_VARIANCE + _FINEST * np.mean(np.diff(points, axis=0) ** 2) / 2)
        mixture = fit_mixture(points, finest)
        cells = cls(
            low,
            high,
            mean,
            scale,
            correlation,
            whitening @ rotation,
            *mixture,
            -np.inf,
            finest,
            symbols,
        )
        usual = cells._whole_densities(values)
        return replace(cells, thin=float(np.quantile(usual, 0.005))) if len(usual) else cells

    def __len__(self) -> int:
        return len(self.centres)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantiser) and np.array_equal(self.centres, other.centres)

    @property
    def alphabets(self) -> tuple[Alphabet | None, ...]:
        """For each channel, its symbols if it holds any."""
        return self.symbols or (None,) * len(self.mean)

    @cached_property
    def numeric(self) -> slice | Flags:
        """Picks the channels that hold numbers."""
        return np.array([not one for one in self.symbols]) if self.symbols else slice(None)

    @cached_property
    def units(self) -> Array:
        """(channels,): what errors are divided by, which is NaN for symbols."""
        units = np.full(len(self.alphabets), np.nan)
        units[self.numeric] = self.scale
        return units

    @cached_property
    def features(self) -> Array:
        """(cells, features): smooth functions of the cells, by which streams are compared."""
        distances = np.sum((self.centres[:, None] - self.centres) ** 2, axis=2)
        likeness = np.exp(-distances / (self.shares @ distances @ self.shares + _RIDGE))
        root = np.sqrt(self.shares)
        vectors = np.linalg.eigh(likeness * np.outer(root, root))[1][:, ::-1][:, :N_FEATURES]
        return vectors / root[:, None]

    def index(self, values: Array) -> Cells:
        """Return each row's cell, and `MISSING` if it has no number at all.

        A whole row's is its likeliest. That of a row with gaps is drawn, with its values as the
        seed, since the likeliest would favour the central cells.
        """
        index = np.full(len(values), MISSING, dtype=np.int16)
        for seen in self.observed(values):
            index[seen.rows] = self._index(seen)
        return index

    def place(self, values: Array) -> Placement:
        """Return the rows' cells and points. What gaps leave open is drawn from the row's cell."""
        index, rng = np.full(len(values), MISSING, dtype=np.int16), np.random.default_rng(0)
        points, trust = np.zeros((self.centres.shape[1], len(values))), np.zeros(len(values))
        for seen in self.observed(values):
            index[seen.rows] = cell = self._index(seen)
            points[:, seen.rows], trust[seen.rows] = seen.points, np.prod(1 - seen.noise) + 0.01
            if seen.noise.any():
                variance, shown = self.variances[cell, None], 1 - seen.noise
                drawn = self.points_in(cell, rng)
                echo = drawn @ seen.view + np.sqrt(seen.noise) * rng.standard_normal(drawn.shape)
                gain = variance / (variance * shown + seen.noise)
                points[:, seen.rows] = (drawn + gain * (seen.points.T - echo) @ seen.view.T).T
        whole = np.eye(len(points)), np.zeros(len(points))
        pooled = self.mixed(points, *whole, np.empty((len(self), 0)))[1]
        rows = np.bincount(index[trust > 0], minlength=len(self)) + 1e-9
        return Placement(
            index, points, (pooled - np.log(rows / rows.sum())[index]) * (trust > 0), trust
        )

    def symbol_cells(self, values: Array) -> Cells:
        """Return the cells of the symbols, (channels that hold symbols, rows)."""
        cells = [one.index(values[:, c]) for c, one in enumerate(self.symbols) if one]
        return np.array(cells, dtype=np.int16).reshape(len(cells), len(values))

    def mixed(
        self, points: Array, view: Array, noise: Array, figures: Array, exact: bool = False
    ) -> tuple[Array, Array]:
        """Return each point's posterior mean of the cells' `figures`, and its pooled log-density.

        The figures are (cells, kinds), and their means (kinds, rows). This is most of the cost of
        decoding, so it works in place, and in single precision unless it must be `exact`.
        """
        sums, top = np.empty((figures.shape[1] + 1, points.shape[1])), np.empty(points.shape[1])
        kind = np.float64 if exact else np.float32
        padded = np.vstack([figures.T, np.ones(len(self))]).astype(kind)
        for rows, factors, powers in self._batches(points, view, noise, kind):
            joint = factors @ powers
            top[rows] = most = joint.max(axis=0)
            joint -= most
            sums[:, rows] = padded @ np.exp(np.maximum(joint, -50, out=joint), out=joint)
        return sums[:-1] / sums[-1], top + np.log(sums[-1])

    def log_rest(self, seen: Observed) -> Array:
        """Return what turns the log-density of the rows' points into that of their numbers."""
        whole = np.einsum("ij,ij->i", seen.standard @ self._precision, seen.standard)
        return (np.einsum("ij,ij->j", seen.points, seen.points) - whole - seen.log_volume) / 2

    def count_outside(self, values: Array) -> int:
        """Count the rows with a value beyond the learned range."""
        numbers = values[:, self.numeric]
        return int(np.count_nonzero(((numbers < self.low) | (numbers > self.high)).any(axis=1)))

    def uncovered(self, values: Array) -> float:
        """Return the share of the whole rows that lie where the pilot had next to none."""
        densities = self._whole_densities(values)
        return float(np.count_nonzero(densities < self.thin) / max(len(densities), 1))

    def points_in(self, index: NDArray[Any], rng: np.random.Generator) -> Array:
        """Draw one point from each of these cells, as (rows, directions)."""
        noise = rng.standard_normal((len(index), self.centres.shape[1]))
        return self.centres[index] + np.sqrt(self.variances[index, None]) * noise

    def rows_at(self, points: Array, rng: np.random.Generator) -> Array:
        """Draw the numbers of one row at each of these points. Its symbols are left as NaN."""
        rows = rng.standard_normal((len(points), len(self.mean)))
        rows = rows @ np.linalg.cholesky(self.correlation).T
        rows += (points - rows @ self.directions) @ (self.correlation @ self.directions).T
        values = np.full((len(points), len(self.units)), np.nan)
        values[:, self.numeric] = np.clip(self.mean + self.scale * rows, self.low, self.high)
        return values

    def observed(self, values: Array) -> Iterator[Observed]:
        """Yield the rows that lack the same channels, leaving out those that lack every number."""
        standard = np.clip(values[:, self.numeric], self.low, self.high)
        standard -= self.mean
        standard /= self.scale
        if not (missing := np.isnan(standard)).any():
            width = self.directions.shape[1]
            points, whole = self.directions.T @ standard.T, (np.eye(width), np.zeros(width))
            yield Observed(slice(None), points, *whole, standard, self._log_volume)
            return
        patterns = np.packbits(missing, axis=1)
        order = np.lexsort(patterns.T)
        changes = (patterns[order[1:]] != patterns[order[:-1]]).any(axis=1)
        for rows in np.split(order, np.flatnonzero(changes) + 1):
            if (gaps := missing[rows[0]]).all():
                continue
            filled, unknown = standard[rows], np.linalg.inv(self._precision[gaps][:, gaps])
            filled[:, gaps] = -filled[:, ~gaps] @ self._precision[~gaps][:, gaps] @ unknown
            # In each of these directions, the gaps leave the share `lost` of the variance open.
            lost, turn = np.linalg.eigh(self.directions[gaps].T @ unknown @ self.directions[gaps])
            left = np.clip(1 - lost, 1e-9, 1)
            points = (self.directions @ turn / np.sqrt(left)).T @ filled.T
            volume = self._log_volume - np.linalg.slogdet(unknown)[1]
            volume -= np.log(2 * np.pi * self.scale[gaps] ** 2).sum()
            yield Observed(rows, points, turn * np.sqrt(left), 1 - left, filled, volume)

    @cached_property
    def _precision(self) -> Array:
        return np.asarray(np.linalg.inv(self.correlation), np.float64)

    @cached_property
    def _log_volume(self) -> float:
        volume = np.linalg.slogdet(self.correlation)[1] + np.log(2 * np.pi * self.scale**2).sum()
        return float(volume)

    def _batches(
        self, points: Array, view: Array, noise: Array, kind: DTypeLike = np.float32
    ) -> Iterator[tuple[slice, Array, Array]]:
        """Yield a batch of rows at a time, with the cells' `_factors` and the rows' `_powers`."""
        spread = np.outer(self.variances, 1 - noise) + noise
        factors = _factors(self.centres @ view, spread, self.shares).astype(kind)
        for row in range(0, points.shape[1], _BATCH_ROWS):
            rows = slice(row, row + _BATCH_ROWS)
            yield rows, factors, _powers(points[:, rows].astype(kind))

    def _index(self, seen: Observed) -> Cells:
        index = np.empty(seen.points.shape[1], dtype=np.int16)
        for rows, factors, powers in self._batches(seen.points, seen.view, seen.noise):
            joint = powers.T @ factors.T
            if seen.noise.any():
                draws = np.abs(1e4 * seen.standard[rows].sum(axis=1, keepdims=True)) % 1
                index[rows] = np.sum(softmax(joint, axis=1).cumsum(axis=1)[:, :-1] < draws, axis=1)
            else:
                index[rows] = joint.argmax(axis=1)
        return index

    def _whole_densities(self, values: Array) -> Array:
        values = values[:: len(values) // _PLACING_ROWS + 1]
        (seen,) = self.observed(values[~np.isnan(values).any(axis=1)])
        pooled = self.mixed(seen.points, seen.view, seen.noise, np.empty((len(self), 0)))[1]
        return pooled + self.log_rest(seen)


def fit_mixture(points: Array, finest: float) -> tuple[Array, Array, Array]:
    """Return the centres, variances and shares of round Gaussians, by EM from k-means."""
    from sklearn.cluster import KMeans  # slow to import, and most commands do without

    if len(points) > _PLACING_ROWS:
        points = np.random.default_rng(0).choice(points, _PLACING_ROWS, replace=False)
    rows, width = points.shape
    # On the rows as they are, k-means would spend most of the cells on a heavy tail.
    centred = points - np.median(points, axis=0)
    norms = np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6
    drawn_in = centred * np.arcsinh(norms) / norms
    size = min(_MOST_CELLS, rows // _ROWS_PER_CELL, len(np.unique(drawn_in.round(6), axis=0)))
    labels = KMeans(size, n_init=1, max_iter=10, random_state=0).fit_predict(drawn_in)
    weights = np.eye(size)[:, labels]
    for _ in range(_ITERATIONS):
        weights = weights[weights.sum(axis=1) >= _LEAST_CELL_ROWS]
        counts = weights.sum(axis=1)
        centres = weights @ points / counts[:, None]
        variances = weights @ np.sum(points**2, axis=1) / counts - np.sum(centres**2, axis=1)
        variances, shares = variances / width + finest, counts / counts.sum()
        spread = np.outer(variances, np.ones(width))
        weights = softmax(_factors(centres, spread, shares) @ _powers(points.T), axis=0)
    return centres, variances, shares


def _factors(centres: Array, variances: Array, shares: Array) -> Array:
    """Times a point's `_powers`, these give log P(cell) + log p(point | cell), but for 2π."""
    constants = np.log(shares) - np.sum(centres**2 / variances + np.log(variances), axis=1) / 2
    return np.column_stack([centres / variances, -0.5 / variances, constants])


def _powers(points: Array) -> Array:
    return np.vstack([points, points**2, np.ones(points.shape[1], points.dtype)])


def placing_optimism(cells: Quantiser, rows: int) -> float:
    """Return by how much the cells flatter each row that placed them: Akaike's count over rows."""
    return float(len(cells) * (cells.centres.shape[1] + 2) / min(rows, _PLACING_ROWS))


def _range(channel: Array) -> tuple[float, float, float, float]:
    """Return bounds well beyond the bulk of the values, and the mean and spread within them."""
    if not len(values := channel[~np.isnan(channel)]):
        return 0.0, 0.0, 0.0, 1.0
    low, high = np.quantile(values, [0.005, 0.995])
    if low == high:
        low, high = values.min(), values.max()
    if low == high:
        return low, high, low, 1.0
    check_scale(low, high)
    low, high = low - (high - low), high + (high - low)
    values = np.clip(values, low, high)
    return low, high, values.mean(), values.std()


def _correlation(standard: Array, varies: Flags) -> Array:
    """Use the whole rows if they are most of the rows, and otherwise each pair's own."""
    known = ~np.isnan(standard) | ~varies
    values, whole = np.where(known & varies, standard, 0), known.all(axis=1)
    if whole.mean() > 0.5:
        matrix = values[whole].T @ values[whole] / whole.sum()
        least = _RIDGE if whole.sum() > 2 * len(matrix) else 0.5
    else:
        counts = np.maximum(known.T.astype(np.float64) @ known, 1)
        matrix, least = values.T @ values / counts, 1 / np.sqrt(np.median(counts))
    variances, vectors = np.linalg.eigh(matrix + np.diag(~varies))
    return vectors * np.maximum(variances, least) @ vectors.T
