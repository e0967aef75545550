"""A state as a model's directions see it, and how far that is from the learning pool."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import orth

from lifestream.algebra import Embedding
from lifestream.core.arrays import Array, symmetric
from lifestream.core.errors import DataError
from lifestream.core.moments import Moments
from lifestream.core.sample import Sample
from lifestream.core.wording import counted
from lifestream.life.model import Model
from lifestream.life.survey import Embedder

PARTS = ("mean", "covariance")
"""Of a divergence. Each has its own limit, so that the noise of one cannot hide the other."""

MOST_UNSEEN = 0.05
"""The largest share of rows in unknown classes that a conditional comparison may leave out."""

FEWEST_ROWS = 10
"""With fewer rows, only impossible values are looked for."""


def rows_needed(directions: int, cells: int = 1) -> int:
    """The fewest rows from which a covariance of this many directions is worth judging."""
    return 2 * directions + FEWEST_ROWS - 1 + cells


def count_cells(moments: Moments) -> int:
    """How many coefficients per feature a regression on the target spends."""
    return len(moments.classes) or moments.n_targets + 1


def unseen_classes(model: Model, moments: Moments) -> dict[str, float]:
    """The share of the rows in each class that the model never met."""
    known = set(model.pool.embedder.classes)
    shares = zip(moments.classes, moments.counts / moments.count, strict=False)
    return {name: float(share) for name, share in shares if name not in known}


def can_condition(model: Model, moments: Moments) -> bool:
    """Whether these rows can be compared with the pool given their target."""
    embedder = model.pool.embedder
    if not (embedder.conditional and moments.labelled):
        return False
    learned = 0 if embedder.target_mean is None else len(embedder.target_mean)
    if moments.n_targets != learned:
        had, has = (
            counted(n, "numeric target") if n else "classes" for n in (learned, moments.n_targets)
        )
        raise DataError(f"The model learned from {had}, but these rows have {has}.")
    enough = moments.count >= rows_needed(0, count_cells(moments))
    return enough and sum(unseen_classes(model, moments).values()) <= MOST_UNSEEN


@dataclass(frozen=True, eq=False)
class View:
    """Coordinates in which the learning rows are `Φ(I, 0)`, least dependent first.

    The first `j` coordinates span the model's first `j` directions, for every `j`. Nothing is
    shrunk: that suits a covariance of the full rank, and would hide a change in a few features.
    """

    embedder: Embedder
    weights: Array
    """(coordinates, features)."""
    centre: Array
    ridge: Array

    @classmethod
    def of(cls, model: Model, conditional: bool, count: int | None = None) -> View:
        """The model's first `count` directions, or all, with or without the target."""
        pool, V = model.pool, model.eigenvectors[:, :count]
        weights = V.T @ pool.whitener
        if conditional:
            embedder, centre, ridge = pool.embedder, pool.centre, V.T @ pool.ridge
            spread = V.T @ pool.anchor @ V + ridge @ ridge.T
        else:
            embedder, centre = Embedder(pool.mean[:, None]), np.zeros((len(pool.mean), 1))
            spread, ridge = weights @ pool.covariance @ weights.T, np.zeros((len(weights), 0))
        inverse = np.linalg.inv(np.linalg.cholesky(symmetric(spread)))
        return cls(embedder, inverse @ weights, centre, inverse @ ridge)

    def __getitem__(self, coordinates: slice) -> View:
        return replace(self, weights=self.weights[coordinates], ridge=self.ridge[coordinates])

    def blurred(self, noise: Array) -> View:
        """As if the rows and the pool both had more noise, of covariance `noise @ noise.T`."""
        inverse = np.linalg.inv(np.linalg.cholesky(np.eye(len(noise)) + noise @ noise.T))
        ridge = np.hstack([self.ridge, np.transpose(np.linalg.qr(noise.T, mode="r"))])
        return replace(self, weights=inverse @ self.weights, ridge=inverse @ ridge)

    def blind_to(self, paths: Array) -> View:
        """As if the rows were just like the pool along these (coordinate, path) directions."""
        basis = orth(paths)
        weights, ridge = (m - basis @ (basis.T @ m) for m in (self.weights, self.ridge))
        return replace(self, weights=weights, ridge=np.hstack([ridge, basis]))

    def __call__(self, moments: Moments) -> ViewedState:
        state, W, n = self.embedder(moments), self.weights, moments.count
        cells = self.cells(moments)
        H = symmetric(W @ state.H @ W.T) * (n - 1) / max(n - cells, 1) + self.ridge @ self.ridge.T
        return ViewedState(
            Embedding(H, self._reweigh(W @ (state.G - self.centre), moments)), n, cells
        )

    def cells(self, moments: Moments) -> int:
        return count_cells(moments) if self.embedder.conditional else 1

    def columns(self, moments: Moments) -> tuple[Array, Array]:
        """Each input column's mean less what the pool expects of these rows, and its variance."""
        state, n = self.embedder(moments), moments.count
        G = self._reweigh(state.G - self.centre, moments)
        level = G[:, -1]
        if self.embedder.shares is not None:
            shares = self._shares(moments)
            level = G @ np.sqrt(shares[shares > 0]) / shares.sum()
        return level, state.H.diagonal().clip(0) * n / max(n - self.cells(moments), 1)

    def _shares(self, moments: Moments) -> Array:
        shares = dict(zip(moments.classes, moments.counts / moments.count, strict=True))
        return np.array([shares.get(name, 0.0) for name in self.embedder.classes])

    def _reweigh(self, G: Array, moments: Moments) -> Array:
        """`G` weighted by these rows' own targets instead of the pool's.

        Otherwise one row of a common class, or a slope from a narrow range of the target, would
        bring enough noise to drown any drift.
        """
        embedder = self.embedder
        if embedder.shares is not None:
            shares = self._shares(moments)
            return (G * np.sqrt(shares / embedder.shares))[:, shares > 0]
        if embedder.target_whitener is None or embedder.target_mean is None:
            return G
        m, T = moments.n_features, embedder.target_whitener
        values, vectors = np.linalg.eigh(T @ moments.covariance[m:, m:] @ T.T)
        slope, level = G[:, :-1], G[:, -1]
        offset = T @ (moments.mean[m:] - embedder.target_mean)
        return np.column_stack([slope @ vectors * np.sqrt(values.clip(0)), level + slope @ offset])

    def residuals(self, sample: Sample | None, most: int | None = None) -> Array:
        """A learning state's sampled rows in these coordinates, less what the pool expects."""
        return self.column_residuals(sample, most) @ self.weights.T

    def column_residuals(self, sample: Sample | None, most: int | None = None) -> Array:
        """The same in the input columns. Empty if the sample lacks a target that is needed."""
        embedder = self.embedder
        if sample is None or (
            embedder.conditional and sample.labels is None and sample.targets is None
        ):
            return np.empty((0, self.weights.shape[1]))
        return embedder.residuals(sample[:most], self.centre)


@dataclass(frozen=True, eq=False)
class ViewedState:
    """One state in a view's coordinates."""

    state: Embedding
    rows: float
    cells: int

    def divergence(self, joint: bool = True) -> Array:
        """The divergence from the pool, as (part, coordinate): jointly, or of each on its own."""
        H, G = self.state.H, self.state.G
        if joint:
            return jeffreys_parts(H, G, self.rows)
        return separate_parts(H.diagonal(), np.sum(G**2, axis=1), self.rows)


def separate_parts(variances: Array, squared_means: Array, rows: float | Array) -> Array:
    """Twice each coordinate's own Kullback–Leibler divergence, split into `PARTS`.

    For small changes it equals the Jeffreys divergence less the correlations' share. It inverts no
    covariance, so it can judge fewer rows than there are coordinates.
    """
    variances = np.maximum(variances, 1 / rows)
    return np.stack([squared_means, variances - 1 - np.log(variances)], axis=-2)


def jeffreys_parts(H: Array, G: Array, rows: float) -> Array:
    """The diagonal of `(D̃ − I) / 2`, split into `PARTS`. Leading axes hold several states.

    So many rows cannot show that a variance is below `1 / rows`. Counting it as that keeps the
    divergence of a stuck feature finite.
    """
    values, vectors = np.linalg.eigh(H)
    values = np.maximum(values, 1 / rows)[..., None]
    shifts = vectors @ (np.swapaxes(vectors, -1, -2) @ G / np.sqrt(values))
    of_covariance = vectors**2 @ (values + 1 / values - 2)
    return np.stack([np.sum(G**2 + shifts**2, axis=-1), of_covariance[..., 0]], axis=-2) / 2
