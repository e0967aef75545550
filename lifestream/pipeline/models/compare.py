"""How far two model versions' features lie apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lifestream.core.errors import DataError
from lifestream.pipeline.context import Context, Result
from lifestream.pipeline.models.versions import load_model, resolve_number


@dataclass(frozen=True)
class Comparison(Result):
    """How far two models' kept features lie apart."""

    models: tuple[int, int]
    k: tuple[int, int]
    angles: tuple[float, ...]
    """Principal angles in degrees, largest first, one for each feature of the smaller model.

    Their cosines are the canonical correlations of the two sets of features over the first
    model's rows, so they do not depend on the columns' units.
    """

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"angle": self.angles[0]}


def compare(context: Context, first: int, second: int | None = None) -> Comparison:
    """The angles between two versions' kept features. `second` is by default the current one."""
    from scipy.linalg import subspace_angles

    catalogue = context.repository.read()
    numbers = resolve_number(catalogue, first), resolve_number(catalogue, second)
    a, b = (load_model(context.repository, catalogue, number) for number in numbers)
    if not a.feature_map.has_columns_of(b.feature_map):
        raise DataError(f"Models {numbers[0]} and {numbers[1]} were fitted in different spaces.")
    scale = np.sqrt(np.maximum(a.pool.covariance.diagonal(), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(a.pool.covariance / scale / scale[:, None])
    root = np.sqrt(np.maximum(values, 0))[:, None] * vectors.T * scale
    spans = [a.feature_map.from_columns(model.components.T) for model in (a, b)]
    angles = np.degrees(subspace_angles(root @ spans[0], root @ spans[1]))
    if not len(angles):
        raise DataError(
            f"Model {numbers[1]}'s features do not vary over model {numbers[0]}'s rows."
        )
    return Comparison(numbers, (a.k, b.k), tuple(angles.tolist()))
