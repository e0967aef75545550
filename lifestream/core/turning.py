"""Turning a new model onto an earlier one's coordinates, so that features keep their meaning."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.model import Model


def turned_onto(model: Model, earlier: Model) -> Model:
    """The model with the earlier one's origin and units, and its features rotated to match.

    A fit decides only which subspace is kept. The signs, the order and any rotation of the features
    within it are arbitrary, and change from one fit to the next. The rotation here is the one that
    moves the learning rows' features least (orthogonal Procrustes). A model whose output is of
    another kind or width is returned as it is.
    """
    if _kind(model) != _kind(earlier) or model.settings.method == "paper":
        return model
    if model.keeps_columns:
        return replace(model, origin=earlier.mean, scale=earlier.scale)
    left, _, right = np.linalg.svd(_covariance(model, earlier.components, model.components))
    return replace(model, origin=earlier.mean, turn=left @ right)


def _kind(model: Model) -> tuple[object, ...]:
    columns = model.null.constant if model.keeps_columns else None
    return model.width, len(model.mean), model.scale is None, columns, model.settings.method


def disagreement(model: Model, earlier: Model) -> float:
    """The root mean square change in the features of the model's learning rows, as a share of
    their spread. It is infinite if the two models' features differ in number."""
    if model.components.shape != earlier.components.shape:
        return np.inf
    change = model.components - earlier.components
    spread = np.trace(_covariance(model, earlier.components, earlier.components))
    return float(np.sqrt(max(np.trace(_covariance(model, change, change)), 0) / spread))


def _covariance(model: Model, first: Array, second: Array) -> Array:
    """Between two sets of features, each given as (features, columns), over the model's pool."""
    if model.prefilter is not None:
        first, second = first @ model.prefilter, second @ model.prefilter
    return first @ model.pool.covariance @ second.T
