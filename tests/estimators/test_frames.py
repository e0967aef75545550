import dask.array as da
import dask.dataframe as dd
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from lifestream import LIFE
from tests.reading.helpers import sites

FRAMES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "table": pa.table,
    "batch": pa.record_batch,
    "dask": lambda frame: dd.from_pandas(frame, npartitions=2),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_no_frame_is_read_by_position(kind):
    convert, X, states = FRAMES[kind], sites()[list("abc")], sites().site
    life = LIFE(2).fit(convert(X), states=states)
    expected = LIFE(2).fit(X, states=states).transform(X)
    np.testing.assert_allclose(life.transform(convert(X)), expected, atol=1e-9)
    with pytest.raises(ValueError, match="same order"):
        life.transform(convert(X[list("cab")]))


def test_a_lazy_transform_counts_rows_from_the_start_of_the_array():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    life = LIFE(2).fit(X, states=np.arange(1000) % 2)
    X[750, 1] = np.inf
    with pytest.raises(ValueError, match="row 750, column 1"):
        life.transform(da.from_array(X, chunks=(100, 3))).compute()
