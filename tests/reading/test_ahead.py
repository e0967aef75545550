"""Reading ahead on other threads changes neither the rows nor the errors, and leaves no thread."""

import threading

import numpy as np
import pandas as pd
import pytest

from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table
from lifestream_storage.roles import Roles

X = np.random.default_rng(0).normal(size=(500, 3))


def table_of(path, states):
    frame = pd.DataFrame(X, columns=list("abc")).assign(site=states)
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return Table(path, Roles(state_column="site"), block_bytes=640, read_ahead=True)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_rows_come_in_order(tmp_path, name):
    batches = list(table_of(tmp_path / name, "north").batches())
    assert len(batches) > 20
    assert np.array_equal(np.vstack([batch.features for batch in batches]), X)


def test_an_error_comes_after_the_rows_before_it(tmp_path):
    before, rows = set(threading.enumerate()), []
    table = table_of(tmp_path / "a.parquet", ["north"] * 400 + [None] * 100)
    with pytest.raises(InputError, match="row 401"):
        rows.extend(map(len, table.batches()))
    assert sum(rows) == 400
    assert set(threading.enumerate()) <= before


def test_a_caller_that_stops_early_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    batches = table_of(tmp_path / "a.csv", "north").batches()
    next(batches)
    assert len(set(threading.enumerate()) - before) == 2
    del batches
    assert set(threading.enumerate()) <= before
