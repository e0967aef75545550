import csv
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
import zarr

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError
from lifestream_storage.writing import check_output, write_table
from tests.services import until

X = np.random.default_rng(0).normal(size=(1200, 2))
NAMES = ["f0", "f1"]


def open_zarr(path):
    features = xr.open_zarr(path, consolidated=False, chunks=None).features
    assert features.dims == ("row", "feature")
    return features.sel(feature=NAMES).to_numpy()


READERS = {
    "out.parquet": lambda path: pd.read_parquet(path)[NAMES].to_numpy(),
    "out.csv": lambda path: pd.read_csv(path, dtype=str)[NAMES].to_numpy().astype(float),
    "out.npy": np.load,
    "out.zarr": open_zarr,
}


@pytest.mark.parametrize("name", READERS)
def test_an_output_reads_back_and_replaces_an_earlier_one(tmp_path, name):
    path = tmp_path / name
    assert write_table(str(path), NAMES, []) == 0
    assert READERS[name](path).shape == (0, 2)
    assert write_table(str(path), NAMES, map(Batch, np.split(X, [5, 5, 700]))) == len(X)
    np.testing.assert_array_equal(READERS[name](path), X)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", READERS)
def test_a_failure_leaves_the_earlier_output_and_nothing_else(tmp_path, name):
    def failing():
        yield Batch(X[:3])
        raise InputError("bad row")

    path = tmp_path / name
    write_table(str(path), NAMES, [Batch(X)])
    with pytest.raises(InputError, match="bad row"):
        write_table(str(path), NAMES, failing())
    np.testing.assert_array_equal(READERS[name](path), X)
    assert list(tmp_path.iterdir()) == [path]


def test_carried_text_comes_first_and_is_never_a_formula(tmp_path):
    texts = ["=1+1", "@a", "-2+3", " +x", "-1.5", "007", 'a,"b"\n']
    batch = Batch(X[:7], carried=pa.table({"=id": pa.array(texts).dictionary_encode()}))
    write_table(str(tmp_path / "out.csv"), NAMES, [batch])
    with (tmp_path / "out.csv").open(newline="") as file:
        column = [row[0] for row in csv.reader(file)]
    assert column == ["'=id", "'=1+1", "'@a", "'-2+3", "' +x", *texts[4:]]
    write_table(str(tmp_path / "out.parquet"), NAMES, [batch])
    assert pd.read_parquet(tmp_path / "out.parquet").iloc[:, 0].tolist() == texts


@pytest.mark.parametrize(
    ("name", "carried"),
    [
        ("o.npy", {"id": [1]}),
        ("o.zarr", {"id": [1]}),
        ("o.csv", {"id": [[1, 2]]}),
        ("o.parquet", {"f0": [1]}),
    ],
)
def test_columns_that_cannot_be_carried_are_refused(tmp_path, name, carried):
    with pytest.raises(InputError, match=r"Write \.parquet|Rename"):
        write_table(str(tmp_path / name), NAMES, [Batch(X[:1], carried=pa.table(carried))])
    assert not any(tmp_path.iterdir())


def test_a_carried_column_whose_type_changes_is_refused(tmp_path):
    batches = [Batch(X[:1], carried=pa.table({"id": [value]})) for value in (1, "one")]
    with pytest.raises(InputError, match="another type"):
        write_table(str(tmp_path / "o.parquet"), NAMES, batches)


def test_the_output_is_as_wide_as_its_widest_input(tmp_path):
    parts = X[:2].astype("f4"), X[2:4]
    batches = [Batch(part, carried=pa.table({"y": part[:, 0]})) for part in parts]
    write_table(str(tmp_path / "o.parquet"), NAMES, batches, like=batches)
    expected = np.concatenate(parts)[:, [0, 0, 1]]
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "o.parquet"), expected, strict=True)


def test_a_killed_writer_leaves_no_rows_behind(tmp_path):
    code = """if True:
        import os, sys, numpy
        from lifestream_storage.batch import Batch
        from lifestream_storage.writing import write_table
        def batches():
            yield from [Batch(numpy.ones((100_000, 1)))] * 2
            print(os.path.getsize(os.listdir()[0] + "/new"), flush=True)
            os.kill(os.getpid(), 9)
        write_table("out.npy", ["a"], batches())
    """
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert (ran.returncode, int(ran.stdout) > 800_000) == (-9, True)
    until(lambda: not any(tmp_path.iterdir()), "the rows to go")


def test_what_a_power_cut_left_goes_with_the_next_output(tmp_path):
    old, live, mine = (tmp_path / f".lifestream-{n}" for n in ("abcd1234.tmp", "efgh5678.tmp", "x"))
    for folder in (old, live, mine):
        (folder / "new").mkdir(parents=True)
    for folder in (old, mine):
        os.utime(folder, (0, 0))
    write_table(str(tmp_path / "o.npy"), NAMES, [Batch(X)])
    assert set(tmp_path.iterdir()) == {live, mine, tmp_path / "o.npy"}


def test_other_data_is_never_replaced(tmp_path):
    zarr.create_group(tmp_path / "mine.zarr").create_array("features", data=X)
    (tmp_path / "notes.zarr").mkdir()
    (tmp_path / "notes.zarr" / "thesis.txt").touch()
    (tmp_path / "folder.parquet").mkdir()
    before = sorted(tmp_path.rglob("*"))
    for name in ("mine.zarr", "notes.zarr", "folder.parquet"):
        with pytest.raises(InputError, match="another name"):
            write_table(str(tmp_path / name), NAMES, [Batch(X)])
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("name", "part"), [("o.xlsx", "must end in"), ("no/o.csv", "Create it")])
def test_a_bad_output_is_refused_up_front(tmp_path, name, part):
    with pytest.raises(InputError, match=part):
        check_output(str(tmp_path / name))
