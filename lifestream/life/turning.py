"""Turning a new model onto an earlier one's coordinates, so that features keep their meaning."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lifestream.core.arrays import Array
from lifestream.life.model import Model

_WORTH_MOVING = 0.5
"""The share of the features' dependence that a new subspace must remove."""


def turned_onto(model: Model, earlier: Model, *, steady: bool = False) -> Model:
    """The model with the earlier one's origin and units, and its features rotated to match.

    A fit decides only which subspace is kept. The signs, the order and any rotation of the features
    within it are arbitrary, and change from one fit to the next. The rotation here is the one that
    moves the learning rows' features least (orthogonal Procrustes). A model with other
    settings, or another number of features, is returned as it is.

    No rotation can bring back a direction that was swapped for another, and on real data every fit
    swaps some. So a `steady` model keeps the earlier subspace too, and gives the very same
    features, unless its own would remove over half of their dependence on the state.
    """
    if _kind(model) != _kind(earlier) or not model.has_basis:
        return model
    if not model.feature_map.has_columns_of(earlier.feature_map):
        return model
    if model.keeps_columns:
        return replace(model, origin=earlier.mean, scale=earlier.scale)
    if (
        steady
        and not model.avoided
        and model.barred == earlier.barred
        and (held := _within(model, earlier))
    ):
        new = held.components
        cross, covariance = _covariance(held, earlier.components, new), _covariance(held, new, new)
        return replace(
            held, origin=earlier.mean, turn=cross @ np.linalg.pinv(covariance, hermitian=True)
        )
    left, _, right = np.linalg.svd(_covariance(model, earlier.components, model.components))
    return replace(model, origin=earlier.mean, turn=left @ right)


def _within(model: Model, earlier: Model) -> Model | None:
    """The model with the earlier one's kept subspace, or None if its own is much better."""
    kept = earlier.to_columns(earlier.directions[:, : earlier.k])
    kept = model.feature_map.from_columns(kept)
    V, excess, k = model.eigenvectors, model.eigenvalues - 1, model.k
    basis = np.linalg.qr((model.pool.colouring @ V).T @ kept, mode="complete").Q
    dependence = float(np.sum(excess @ basis[:, :k] ** 2))
    if dependence - excess[:k].sum() > max(_WORTH_MOVING * dependence, model.noise_floor):
        return None
    parts = [Q @ np.linalg.eigh(Q.T * excess @ Q)[1] for Q in (basis[:, :k], basis[:, k:])]
    return replace(model, eigenvectors=V @ np.hstack(parts), score=None)


def _kind(model: Model) -> tuple[object, ...]:
    columns = model.null.constant if model.keeps_columns else None
    settings = model.settings.method, model.settings.conditional, model.settings.rank
    return model.width, model.encoder.levels, model.scale is None, columns, settings


def _covariance(model: Model, first: Array, second: Array) -> Array:
    """Between two sets of features, each given as (features, columns), over the model's pool."""
    seen = model.feature_map.from_columns
    return seen(first.T).T @ model.pool.covariance @ seen(second.T)
