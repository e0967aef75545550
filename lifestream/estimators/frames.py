"""scikit-learn's validation of inputs, for the frames whose column names it would not see."""

from __future__ import annotations

from typing import Any

from sklearn.utils import validation


def validate_data(estimator: Any, X: Any, *y: Any, **options: Any) -> Any:
    """As `sklearn.utils.validation.validate_data`, but no frame is taken by position."""
    offers = dir(type(X))
    if "map_partitions" in offers:  # a Dask frame
        X = X.compute()
    elif "collect_schema" in offers and "collect" in offers:  # a lazy Polars frame
        X = X.collect()
    elif "__arrow_c_stream__" in offers and type(X).__module__.startswith("pyarrow"):
        import pyarrow as pa

        X = pa.table(X).to_pandas() if "schema" in offers else X
    return validation.validate_data(estimator, X, *y, **options)
