"""A fitted LIFE model: a frozen value that maps rows to features."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from lifestream.core.arrays import Array, Rows, axes
from lifestream.core.errors import DataError
from lifestream.core.kernel import BLOCK_ROWS
from lifestream.core.pool import Pool
from lifestream.core.settings import Settings
from lifestream.core.subspace import Null

Output = Literal["features", "columns"]


@dataclass(frozen=True, eq=False)
class Model:
    """The solution of one fit.

    "Features" are the coordinates of the moments. They are the user's columns, unless wide rows
    were first projected onto a `prefilter`.
    """

    settings: Settings
    pool: Pool
    k: int
    independent: int
    """How many directions lie within sampling noise of state-independence."""
    dependence: float
    """`S`, in nats."""
    noise_floor: float
    """About the largest `λ − 1` that sampling noise alone would give."""
    kurtosis: float
    confounding: float
    """The share of the target's variation that the state alone explains."""
    null: Null
    states: tuple[str, ...]
    priors: Array = axes("state")
    rows: Array = axes("state")
    eigenvalues: Array = axes("direction")
    """Ascending."""
    eigenvectors: Array = axes("axis", "direction")
    """`V`, in the pool's whitened coordinates: the directions are `Tᵀ V`.

    After denoising they are still orthonormal, but only near the eigenvectors of `D`.
    """
    prefilter: Array | None = axes("column", "feature", default=None)
    """Orthonormal columns."""

    @cached_property
    def directions(self) -> Array:
        """(features, directions), least dependent first."""
        return self.pool.whitener.T @ self.eigenvectors

    @cached_property
    def components(self) -> Array:
        """(k, columns). The kept features are `(x − mean) @ components.T`."""
        return np.ascontiguousarray(self.to_columns(self.directions[:, : self.k]).T)

    @cached_property
    def mean(self) -> Array:
        """(columns,). With a prefilter, only the part of the mean that it can see."""
        return self.to_columns(self.pool.mean)

    def to_columns(self, vectors: Array) -> Array:
        """Vectors over the features, as vectors over the user's columns."""
        return vectors if self.prefilter is None else self.prefilter @ vectors

    def projection(self, output: Output = "features") -> Projection:
        if output == "features":
            return Projection(self.mean, self.components.T)
        if output != "columns":
            raise DataError(f"The output must be 'features' or 'columns', not {output!r}.")
        if self.settings.method == "paper":
            raise DataError("The paper's method has no directions in the data to remove.")
        dependent = self.to_columns(self.directions[:, self.k :])
        loadings = self.to_columns(self.pool.colouring @ self.eigenvectors[:, self.k :])
        return Projection(self.mean, dependent, loadings)


@dataclass(frozen=True, eq=False)
class Projection:
    """`(x − mean) @ weights`, or with loadings, `x − (x − mean) @ weights @ loadings.T`."""

    mean: Array
    weights: Array
    loadings: Array | None = None

    @property
    def width(self) -> int:
        return self.weights.shape[1] if self.loadings is None else len(self.mean)

    @staticmethod
    def dtype(given: np.dtype[Any]) -> np.dtype[Any]:
        return np.dtype(np.float32 if given in (np.float16, np.float32) else np.float64)

    def __call__(self, X: Rows) -> Rows:
        """Computed in float64, block by block: whitening amplifies rounding."""
        out = np.empty((len(X), self.width), self.dtype(X.dtype))
        step = min(BLOCK_ROWS, max(2**23 // X.shape[1], 1))
        for start in range(0, len(X), step):
            block = X[start : start + step]
            z = (block - self.mean) @ self.weights
            out[start : start + step] = z if self.loadings is None else block - z @ self.loadings.T
        return out
