"""The directions in which rows keep their level, or their spread, from stretch to stretch."""

from __future__ import annotations

import numpy as np

from lifestream.core.arrays import Array, symmetric

MOST_DIRECTIONS = 16
BLOCKS = (2, 8, 32, 128)
"""The rows in a stretch, for each scale of time that is tried."""
_LEAST_BLOCKS = 16
_NOISE_MARGIN = 1.5
_MOST_ROWS = 32_768
_STRETCH = 512


def persistent_directions(white: Array, variances: Array) -> Array:
    """Return orthonormal directions, (columns, kept), of whitened rows in time order.

    A regime shows as a mean or a covariance that neighbouring blocks of rows share. The products
    of neighbours' means are those of time-lagged independent component analysis. The products of
    their covariances add the directions that differ only in a variance or a correlation. Blocks
    that are paired at random show how large either gets by chance.

    The directions that persist are turned into their principal axes, by the `variances` that
    whitening removed. The faintest go if they are too many: they tend to differ between recordings.
    """
    persistent = np.eye(white.shape[1])
    if white.shape[1] > 2:
        every = -(-len(white) // _MOST_ROWS)
        vectors, clear = _ranked(white[np.arange(len(white)) // _STRETCH % every == 0])
        persistent = vectors[:, : max(clear, 2)]
    turn = np.linalg.eigh(persistent.T * variances @ persistent)[1]
    return persistent @ turn[:, ::-1][:, :MOST_DIRECTIONS]


def _ranked(white: Array) -> tuple[Array, int]:
    """Return all directions, the most persistent first, and how many stand out from chance."""
    rows, width = white.shape
    # Without a cap, a few rows of a heavy tail would set every covariance.
    norms = np.linalg.norm(white, axis=1, keepdims=True)
    capped = white / np.maximum(norms / (np.sqrt(width) + 2), 1)
    capped -= capped.mean(axis=0)
    rng = np.random.default_rng(0)
    shared, chance = np.zeros((2, 2, width, width))
    for size in BLOCKS:
        if (count := rows // size) >= _LEAST_BLOCKS:
            blocks = capped[: count * size].reshape(count, size, width)
            shuffled = blocks[rng.permutation(count)]
            shared += _agreement(blocks[:-1], blocks[1:])
            chance += _agreement(shuffled[:-1], shuffled[1:])
    # Covariances are far noisier than means, so each kind is measured against its own chance.
    weights = 1 / (np.linalg.norm(chance, 2, axis=(1, 2), keepdims=True) + 1e-12)
    if (shows := np.linalg.eigvalsh(weights * shared)[:, -1] > _NOISE_MARGIN).any():
        weights[~shows] = 0
    values, vectors = np.linalg.eigh(np.sum(weights * shared, axis=0))
    noise = np.linalg.norm(np.sum(weights * chance, axis=0), 2)
    clear = np.count_nonzero(values > _NOISE_MARGIN * noise)
    return vectors[:, ::-1], int(clear)


def _agreement(before: Array, after: Array) -> Array:
    """Return the covariance of paired blocks' means, and that of their second moments."""
    count, size, width = before.shape
    means = before.mean(axis=1).T @ after.mean(axis=1) / count
    first, second = before.reshape(-1, width), after.reshape(-1, width)
    # Through the products of rows, so that no block's covariance is ever formed.
    products = first.T @ (before @ after.mT @ after).reshape(-1, width) / (count * size**2)
    pooled = (first.T @ first) @ (second.T @ second) / len(first) ** 2
    return np.array([symmetric(means), symmetric(products - pooled)])
