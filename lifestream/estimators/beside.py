"""What `LIFE` takes for `units`, `times` and `predictions`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from lifestream.core.arrays import Rows
from lifestream.core.errors import DataError
from lifestream.core.summarising.kernel import Beside, Coded, Target, beside_rows
from lifestream.core.summarising.tags import encode
from lifestream.estimators.tagged import require_length
from lifestream_storage.batch import Labels, crossed


def with_units(states: Coded, units: Any) -> Coded:
    """The states, each named `unit/state` if there are units."""
    if units is None:
        return states
    require_length("units", tags := encode(units, "units"), len(states.codes))
    both = crossed([Labels(part.codes, tuple(part.names)) for part in (tags, states)])
    return Coded(both.codes, both.names)


def by_first_row(states: Coded) -> list[str]:
    """The states that have rows, in the order in which they first occur."""
    return [states.names[code] for code in pd.unique(states.codes)]


def beside(rows: int, times: Any, predictions: Any) -> Beside:
    """What the samples keep of the rows, apart from their features and target."""
    parts = None if times is None else _times(times), _predictions(predictions)
    for name, part in zip(("times", "predictions"), parts, strict=True):
        if part is not None:
            require_length(name, part, rows)
    return beside_rows(*parts)


def _times(times: Any) -> Rows:
    """Dates in UTC, or plain numbers."""
    try:
        column = pd.Series(times if hasattr(times, "dtype") else list(times))
        if column.dtype.kind not in "iuf":
            column = pd.to_datetime(column, utc=True, format="ISO8601").dt.tz_localize(None)
    except (TypeError, ValueError) as error:
        raise DataError(f"times must hold one date or number for each row: {error}") from None
    if (missing := column.isna().to_numpy()).any():
        raise DataError(f"times is missing in row {missing.argmax()}.")
    return column.to_numpy("datetime64[ns]" if column.dtype.kind == "M" else np.float64)


def _predictions(predictions: Any) -> Target:
    if predictions is None:
        return None
    table = pd.DataFrame(predictions).infer_objects()
    if all(dtype.kind in "iuf" for dtype in table.dtypes):
        return table.to_numpy(np.float64, na_value=np.nan)
    if table.shape[1] != 1:
        raise DataError("predictions must be one column of labels, or columns of numbers.")
    return encode(table.iloc[:, 0].astype(object).fillna(""), "predictions")
