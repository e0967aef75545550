"""Denoising the dependent directions, so that a shortcut does not leak into the kept features.

A shortcut's direction is estimated from small differences between states, so it is noisy. What
the estimate misses stays in the kept features, still correlated with the target, and a predictor
finds it. Vectors are in the pool's whitened coordinates. See docs/denoising.md.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from lifestream.core.arrays import Array, symmetric
from lifestream.core.pool import Pool
from lifestream.core.selection import SamplingNoise, count_independent
from lifestream.core.states import States, Summary

SKEW_ALLOWANCE = 1.5
"""Noise over its Gaussian value. Skew correlates the errors of means and covariances, up to 2."""
LEAN = 1.75
"""How far a shortcut is turned towards the target's effect, per radian of its expected error."""
MOST_LEAN = 0.35
MOST_DIRECTIONS = 64
"""Only this many of the most dependent directions are denoised, which bounds the cost."""
FAINT_MARGIN = 3.0
"""Twice the spectrum's margin, as a false alarm here removes part of the target's effect."""
WEAK = 4.0
"""Below this many noise floors, an eigenvector is too noisy to locate a shortcut well."""
_STEPS = 50
_CHANCE = 9.0
"""Three standard errors, squared."""
_LEAST_KEPT = 1e-3
"""Some of each raw direction always stays, so that no two can be shrunk onto one line."""


@dataclass(frozen=True, eq=False)
class Dependent:
    """Estimated directions of dependence."""

    directions: Array
    """(rank, count), orthonormal, most dependent first."""
    variances: Array
    """(count,). The sampling variance of one coordinate of each."""
    leans: Array
    """(count,). How far each is to be turned towards the target's effect."""


def target_effects(pool: Pool) -> Array:
    """How the pool's mean moves with the target: orthogonal columns, the longest first."""
    embedder = pool.embedder
    G = pool.whitener @ (embedder.reference + pool.centre)
    if embedder.shares is None:
        G = G[:, :-1]
    else:
        level = np.sqrt(embedder.shares)
        G = G - np.outer(G @ level, level)
    vectors, lengths, _ = np.linalg.svd(G, full_matrices=False)
    return (vectors * lengths)[:, lengths > 1e-6 * max(lengths[0], 1)]


def find_dependent(
    states: States,
    pool: Pool,
    priors: Mapping[str, float],
    effects: Array,
    noise: SamplingNoise,
    kappa: float,
    eigenvalues: Array,
    eigenvectors: Array,
) -> tuple[Dependent, int]:
    """The directions to denoise, and how many of the others are within noise of independence."""
    floor = noise.floor(pool.rank, kappa)
    faint = None
    if eigenvalues[-1] - 1 < WEAK * floor:
        faint = _faint_shortcut(states, pool, priors, effects, noise, kappa)
    if faint is None:
        return _above_noise(eigenvalues, eigenvectors, noise), count_independent(eigenvalues, floor)
    others = np.linalg.qr(eigenvectors.T @ faint.directions, mode="complete")[0][:, 1:]
    values, vectors = np.linalg.eigh(others.T * eigenvalues @ others)
    rest = _above_noise(values, eigenvectors @ others @ vectors, noise)
    both = Dependent(
        np.hstack([faint.directions, rest.directions]),
        np.append(faint.variances, rest.variances),
        np.append(faint.leans, rest.leans),
    )
    return both, count_independent(values, floor)


def _above_noise(eigenvalues: Array, eigenvectors: Array, noise: SamplingNoise) -> Dependent:
    """The eigenvectors that stand clear of the noise, with their errors by perturbation theory."""
    rank = len(eigenvectors)
    # The Gaussian floor: kurtosis comes from a sample, which changes with the order of the rows.
    count = len(eigenvalues) - count_independent(eigenvalues, noise.floor(rank))
    count = min(count, MOST_DIRECTIONS)
    strength = eigenvalues[::-1][:count] - 1 - noise.bias(rank)
    variances = SKEW_ALLOWANCE * noise.unit / strength * (1 + noise.bias(rank) / strength)
    leans = np.minimum(LEAN * np.sqrt(variances * rank), MOST_LEAN)
    return Dependent(eigenvectors[:, ::-1][:, :count], variances, leans)


def _faint_shortcut(
    states: States,
    pool: Pool,
    priors: Mapping[str, float],
    effects: Array,
    noise: SamplingNoise,
    kappa: float,
) -> Dependent | None:
    """A shortcut too faint to stand well clear of the noise, sought where the target points.

    The noise floor grows with the number of directions searched, so this finds it from far fewer
    rows. It costs one more pass over the states.
    """
    basis = effects / np.linalg.norm(effects, axis=0)
    response = states.total(partial(_response, pool, priors, basis))
    values, vectors = np.linalg.eigh(symmetric(basis.T @ response))
    if values[-1] <= FAINT_MARGIN * noise.floor(len(values), kappa):
        return None
    direction = response @ vectors[:, -1:]
    length = np.linalg.norm(direction)
    variance = SKEW_ALLOWANCE * noise.unit * values[-1:] / length**2
    # Found by starting from the target's effect, it errs towards that effect already.
    return Dependent(direction / length, variance, leans=np.zeros(1))


def _response(
    pool: Pool, priors: Mapping[str, float], basis: Array, name: str, summary: Summary
) -> Array:
    """The state's deviation from the pool, weighted by how much of it shows within `basis`."""
    state = pool.standardise(summary.moments)
    spread = state.H @ basis - basis
    return priors[name] * (spread @ (basis.T @ spread) + state.G @ (state.G.T @ basis))


def denoise(pool: Pool, D: Array, effects: Array, dependent: Dependent) -> Array:
    """All directions, orthonormal and least dependent first, the last being the denoised ones.

    No direction looks at less dependent ones, so the result is the same for every k.
    """
    raw, variances = dependent.directions, dependent.variances
    # Of all the target's effects, the one that each direction could stand in for.
    targets = effects @ (effects.T @ raw)
    targets[:, np.linalg.norm(targets, axis=0) < 1e-100] = effects[:, :1]
    targets /= np.linalg.norm(targets, axis=0)

    to_axes, sizes = _principal_axes(pool)
    clean = np.linalg.solve(to_axes, _shrink(to_axes @ raw, variances, to_axes @ targets, sizes))
    clean /= np.linalg.norm(clean, axis=0)

    # Err towards removing too much. The cube spares directions that carry little of the target.
    removed = np.linalg.qr(clean)[0]
    remaining = targets - removed @ np.triu(removed.T @ targets)
    clean += dependent.leans * np.sum(clean * targets, axis=0) ** 3 * remaining

    removed, kept = np.hsplit(np.linalg.qr(clean, mode="complete")[0], [len(variances)])
    return np.hstack([kept @ np.linalg.eigh(symmetric(kept.T @ D @ kept))[1], removed[:, ::-1]])


def _principal_axes(pool: Pool) -> tuple[Array, Array]:
    """The map to standardised principal components, and each one's variance over the largest."""
    root = np.linalg.cholesky(symmetric(pool.whitener @ pool.covariance @ pool.whitener.T))
    inverse = np.linalg.inv(root)
    axes, lengths, _ = np.linalg.svd(inverse @ pool.whitener, full_matrices=False)
    return axes.T @ inverse, (lengths[-1] / lengths) ** 2


def _shrink(observed: Array, noise: Array, targets: Array, sizes: Array) -> Array:
    """Each column's posterior mean under `N(β·target, Σⱼ wⱼ diag(shapeⱼ))`, by empirical Bayes.

    The shapes let a shift be spread evenly, lie where the target's effect does, or favour the
    axes of most variance. `β` and `w` are fitted to each column by minorise-maximise steps.
    """
    shapes = np.stack(np.broadcast_arrays(1.0, targets**2, sizes[:, None], sizes[:, None] ** 2))
    shapes = shapes / shapes.sum(axis=1, keepdims=True)
    weights = np.full((len(shapes), 1, len(noise)), 1 / len(shapes))
    for _ in range(_STEPS):
        precision = 1 / (np.sum(weights * shapes, axis=0) + noise)
        information = np.sum(precision * targets**2, axis=0)
        beta = np.sum(precision * targets * observed, axis=0) / information
        # A garrote: a direction unrelated to the target must not be drawn towards it by chance.
        beta *= 1 - _CHANCE / np.maximum(beta**2 * information, _CHANCE)
        score = precision * (observed - beta * targets)
        gain = np.sum(shapes * score**2, axis=1) / np.sum(shapes * precision, axis=1)
        weights *= np.sqrt(gain)[:, None]
    return observed - (1 - _LEAST_KEPT) * noise * score
