"""What the estimators take for `states`, `y` and `sample_weight`, and the summaries they give."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import _check_sample_weight

from lifestream.core.arrays import Array, Rows
from lifestream.core.errors import DataError
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.states import Summary
from lifestream.core.summarising.kernel import Coded, Target
from lifestream.core.summarising.precision import Precision
from lifestream.core.summarising.tags import TargetType, encode, encode_target, infer_target_type
from lifestream.core.summarising.weighted import weighted_summary
from lifestream.estimators import blocks
from lifestream.estimators.base import warn
from lifestream.estimators.inputs import Given

HOW_TO_GIVE_STATES = (
    "Call fit(X, y, states=...). In a Pipeline, call "
    "sklearn.set_config(enable_metadata_routing=True) and pass states= to its fit."
)


def require_length(name: str, column: Coded | Array, rows: int) -> None:
    """Refuse states or a target that do not have one entry for each row."""
    length = len(column.codes if isinstance(column, Coded) else column)
    if length != rows:
        raise DataError(f"X has {rows} rows, but {name} has {length}.")


def state_tags(states: ArrayLike | None, rows: int, default: str = "all") -> Coded:
    """Each row's state. Without any, all rows are in the `default` one."""
    if states is None:
        return Coded(np.zeros(rows, np.int32), (default,))
    tags = encode(states, "states")
    require_length("states", tags, rows)
    return tags


def target_of(y: ArrayLike, rows: int, kind: TargetType | Literal["auto"]) -> Coded | Array:
    """Each row's class, or its row of numbers."""
    y = np.asarray(y) if blocks.is_lazy(y) or blocks.is_xarray(y) else y
    target = encode_target(y, infer_target_type(y) if kind == "auto" else kind)
    require_length("y", target, rows)
    return target


def warn_of_no_states(consequence: str) -> None:
    warn([f"No states were given, so {consequence}. {HOW_TO_GIVE_STATES}"])


def by_state(tags: Coded) -> Iterator[tuple[str, Rows]]:
    """Each state's name and the numbers of its rows."""
    order = np.argsort(tags.codes, stable=True)
    ends = np.cumsum(np.bincount(tags.codes, minlength=len(tags.names)))
    for name, rows in zip(tags.names, np.split(order, ends[:-1]), strict=True):
        if len(rows):
            yield name, rows


def summaries_of(
    given: Given,
    tags: Coded,
    target: Target = None,
    sample_weight: ArrayLike | None = None,
    *,
    precision: Precision = "float64",
    all_rows: bool = False,
    features: FeatureMap | None = None,
) -> dict[str, Summary]:
    """Each state's summary. With `all_rows`, its sample has as many rows as the state."""
    if sample_weight is None and not all_rows:
        return blocks.summarise_any(given.rows, tags, target, precision, given.levels, features)
    if blocks.is_lazy(given.rows):
        raise DataError("sample_weight needs X in memory, not a lazy array.")
    blocks.refuse_infinity(X := blocks.dense(given.rows))
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not weights.any():
        raise DataError("Every sample weight is zero, so there is nothing to learn from.")
    # Weights that sum to 1 must not make all the rows count as a single one.
    weights = weights / min(weights[weights > 0].mean(), 1)
    levels = given.levels
    if features and not features.by_column:
        X, levels = features(X), {}
    return {
        name: weighted_summary(X, target, weights, counted, levels, all_rows=all_rows)
        for name, rows in by_state(tags)
        if len(counted := rows[weights[rows] > 0])
    }
