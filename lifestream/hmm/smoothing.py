"""Kernel density estimation on the cells, in the cosine basis that makes the kernel diagonal."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lifestream.core.arrays import Array

BANDWIDTHS = np.geomspace(0.002, 0.3, 30)
"""The candidates, as fractions of the row of cells."""


def normalise(columns: NDArray[Any], floor: float = 0.0) -> Array:
    """Make each column a distribution, and mix in the share `floor` of the uniform one."""
    positive = np.maximum(columns, 0.0) + 1e-300
    return (1 - floor) * positive / positive.sum(axis=0) + floor / len(positive)


@cache
def cosines(size: int) -> Array:
    """Return Φ, (cells, frequencies), with `ΦᵀΦ = size · I`."""
    basis = np.sqrt(2) * np.cos(np.pi * np.outer(np.arange(size) + 0.5, np.arange(size)) / size)
    basis[:, 0] = 1
    basis.flags.writeable = False
    return basis


def damping(size: int, bandwidth: float) -> Array:
    """Return the factor by which the kernel scales each cosine."""
    return np.exp(-((np.pi * np.arange(size) * bandwidth) ** 2) / 2)


def features(size: int, bandwidth: float) -> Array:
    """Return W, whose row `g` holds the cosine coefficients of the kernel centred on cell `g`."""
    return cosines(size) * damping(size, bandwidth)


def smoother(size: int, bandwidth: float) -> Array:
    """Return the Gaussian kernel reflected at both ends, (cells, cells). Columns sum to one.

    Below a cell's width it has small negative entries, which `normalise` clips.
    """
    return features(size, bandwidth) @ cosines(size).T / size


def pair_density(pairs: NDArray[Any], bandwidth: float) -> Array:
    """Return P₂₁, the coefficients of the density of `(x[t + 1], x[t])`, from counts of pairs."""
    weights = features(len(pairs), bandwidth)
    return weights.T @ pairs @ weights / pairs.sum()


def cross_validation_loss(pairs: NDArray[Any], bandwidths: Array) -> Array:
    """Return the leave-one-out squared error of the pair density, up to a constant."""
    n, basis = float(pairs.sum()), cosines(len(pairs))
    squared = (basis.T @ pairs @ basis / n) ** 2
    left_out = (n * squared - (basis**2).T @ pairs @ basis**2 / n) / (n - 1)
    dampings = (damping(len(pairs), bandwidth) for bandwidth in bandwidths)
    return np.array([d**2 @ squared @ d**2 - 2 * d @ left_out @ d for d in dampings])


def choose_bandwidth(pairs: NDArray[Any]) -> float:
    """Return the candidate with the least cross-validated error."""
    return float(BANDWIDTHS[np.argmin(cross_validation_loss(pairs, BANDWIDTHS))])
