import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lifestream import LIFE, Align, LIFERegressor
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


def coded(codes):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=300), "code": rng.choice(np.array(codes, object), 300)})
    return X, X.a + 10 * (X.code == codes[1]), np.arange(300) % 3


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
@pytest.mark.parametrize("codes", [["01", "02", "1A"], ["01", "02", "1A", "1B", "1C"], list("123")])
def test_a_row_is_read_the_same_whatever_rows_come_with_it(codes, convert):
    X, _, states = coded(codes)
    life, some = LIFE("all", output="columns").fit(convert(X), states=states), X.code < "1A"
    alone = life.transform(convert(X[some].reset_index(drop=True)))
    np.testing.assert_allclose(alone, life.transform(convert(X))[some], atol=1e-12)
    assert alone.shape[1] == len(codes)


def test_codes_that_lost_their_zeros_are_refused_and_mixed_objects_are_codes():
    X, y, states = coded(["01", "02", "1A"])
    with pytest.raises(ValueError, match="'code' is stored as numbers"):
        LIFE(2).fit(X, states=states).transform(X.assign(code=2))
    X, y, states = coded([1, 2, "1A"])
    model, twos = LIFERegressor().fit(X, y, states=states), X.code == 2
    predicted = model.predict(X[twos].astype({"code": int}))
    np.testing.assert_allclose(predicted, y[twos], atol=0.5)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("levels", [5, 200])
@pytest.mark.parametrize("first", [2139, 94110])
def test_align_moves_numerals_that_measure_and_no_postal_code(levels, first):
    X = sites()[["a", "c"]].assign(zip=[f"{first + i % levels:05}" for i in range(180)])
    aligned = Align().fit_transform(X.astype({"c": str}), states=sites().site)
    assert aligned.zip.tolist() == X.zip.tolist()
    np.testing.assert_allclose(aligned.c, Align().fit_transform(X, states=sites().site).c)
    assert not np.allclose(aligned.c, X.c)
