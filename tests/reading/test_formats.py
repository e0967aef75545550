import gzip
import json
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from itertools import islice

import dask.array as da
import dask.dataframe as dd
import numcodecs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import xarray as xr
import zarr

from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table, expand
from lifestream_storage.reading.formats import parquet
from lifestream_storage.roles import Roles
from tests.reading.helpers import mentions, read, refusal

X = np.random.default_rng(0).normal(size=(50, 70))
SITE = np.array(["NA", "001", "Zürich", "1", "a/b"] * 10)
NAMES = tuple(f"e_{j}" for j in range(X.shape[1]))
SMALL = 7 * X[0].nbytes


def frame():
    return pd.DataFrame(X, columns=NAMES).assign(site=SITE)


def dataset():
    return xr.Dataset({"e": (("row", "j"), X)}, {"site": ("row", SITE.astype(object))})


def save_lists(path, type_):
    pq.write_table(pa.table({"site": SITE, "e": pa.array(X.tolist(), type_)}), path)


def save_group(path):
    group = zarr.create_group(path)
    group.create_array("e", data=X, chunks=(16, 40))
    group.create_array("site", shape=len(X), dtype=str)[:] = SITE


def save_records(path):
    records = np.empty(len(X), [("site", "U6"), ("e", "f8", X.shape[1])])
    records["site"], records["e"] = SITE, X
    np.save(path, records)


def save_stream(path, table):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 12)


def save_hugging_face(path):
    """The layout of `Dataset.save_to_disk`, with a cache that `map` left."""
    path.mkdir()
    table, names = pa.table({"site": SITE, "e": X.tolist()}), []
    for i in range(2):
        names.append({"filename": f"data-0000{i}-of-00002.arrow"})
        save_stream(path / names[-1]["filename"], table[25 * i :][:25])
    save_stream(path / "cache-1f.arrow", table)
    (path / "state.json").write_text(json.dumps({"_data_files": names}))
    assert expand([str(path.parent)]) == [str(path)]


def json_lines():
    rows = zip(SITE, X.tolist(), strict=True)
    return "".join(json.dumps({"site": site, "e": e}) + "\n" for site, e in rows)


FILES = {
    "plain.parquet": lambda path: frame().to_parquet(path, row_group_size=12),
    "categories.parquet": lambda path: frame().astype({"site": "category"}).to_parquet(path),
    "list.parquet": lambda path: save_lists(path, pa.list_(pa.float64())),
    "large.parquet": lambda path: save_lists(path, pa.large_list(pa.float64())),
    "fixed.parquet": lambda path: save_lists(path, pa.list_(pa.float64(), X.shape[1])),
    "t.csv": lambda path: frame().to_csv(path, index=False),
    "t.tsv.gz": lambda path: frame().to_csv(path, index=False, sep="\t"),
    "t.txt": lambda path: frame().to_csv(path, index=False, sep=" "),
    "list.csv": lambda path: pd.DataFrame({"site": SITE, "e": X.tolist()}).to_csv(path),
    "t.feather": lambda path: frame().to_feather(path, chunksize=12),
    "t.arrows": lambda path: save_stream(path, pa.table({"site": SITE, "e": X.tolist()})),
    "t.jsonl": lambda path: path.write_text(json_lines()),
    "t.jsonl.gz": lambda path: path.write_bytes(gzip.compress(json_lines().encode())),
    "hugging face": save_hugging_face,
    "t.npz": lambda path: np.savez(path, e=X, site=SITE),
    "fortran.npz": lambda path: np.savez_compressed(path, e=np.asfortranarray(X), site=SITE),
    "records.npy": save_records,
    "group.zarr": save_group,
    "xarray.zarr": lambda path: dataset().to_zarr(path, consolidated=False),
    "version2.zarr": lambda path: dataset().to_zarr(path, zarr_format=2),
}
OBJECTS = {
    "dict": lambda: {"e": X, "site": list(SITE)},
    "lazy dict": lambda: {"e": da.from_array(X, chunks=(9, 70)), "site": pd.Series(SITE)},
    "frame": frame,
    "indexed frame": lambda: frame().set_index("site"),
    "frame of vectors": lambda: pd.DataFrame({"e": list(X), "site": SITE}),
    "dask frame": lambda: dd.from_pandas(frame(), npartitions=3),
    "polars frame": lambda: pl.from_pandas(frame()),
    "lazy polars frame": lambda: pl.LazyFrame(
        {"site": pl.Series(SITE, dtype=pl.Categorical), "e": X}
    ),
    "arrow table": lambda: pa.table(frame()),
    "arrow stream": lambda: pa.table({"site": SITE, "e": X.tolist()}).to_reader(9),
    "dataset": dataset,
    "dask dataset": lambda: dataset().chunk(row=20),
}


def assert_is_the_table(source):
    table = read(source, state_column="site", block_bytes=SMALL)
    np.testing.assert_array_equal(table.features, X)
    assert (table.names, table.state) == (NAMES, list(SITE))
    assert max(map(len, table.batches)) <= 7


@pytest.mark.parametrize("name", FILES)
def test_every_file_format(tmp_path, name):
    FILES[name](tmp_path / name)
    assert_is_the_table(tmp_path / name)


@pytest.mark.parametrize("name", OBJECTS)
def test_every_kind_of_object(name):
    assert_is_the_table(OBJECTS[name]())


@pytest.mark.parametrize("name", ["plain.parquet", "categories.parquet", "list.parquet"])
@pytest.mark.parametrize("held", [0, 2000, 1 << 20])
def test_row_groups_too_large_to_open_at_once(tmp_path, monkeypatch, name, held):
    monkeypatch.setattr(parquet, "_HELD_BYTES", held)
    monkeypatch.setattr(parquet, "_OPEN_COLUMNS_BYTES", 0)
    FILES[name](tmp_path / name)
    assert_is_the_table(tmp_path / name)


@pytest.mark.parametrize(
    "array",
    [X, np.asfortranarray(X), X.astype(">f8"), X[:, 0], np.asfortranarray(X.reshape(50, 7, 10))],
)
def test_bare_arrays(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    zarr.create_array(tmp_path / "a.zarr", data=array.astype(float))
    lazy = da.from_array(array, chunks=20)
    for source in (tmp_path / "a.npy", tmp_path / "a.zarr", array, lazy, xr.DataArray(array)):
        table = read(source, block_bytes=SMALL)
        np.testing.assert_array_equal(table.features, array.reshape(50, -1))
        assert table.names == tuple(f"x{j}" for j in range(array[0].size))
        assert table.state is None


@pytest.mark.parametrize("read_ahead", [False, True])
@pytest.mark.parametrize("beside", [True, False])
def test_row_groups_of_floats_with_nulls_are_decoded_whole(
    tmp_path, monkeypatch, beside, read_ahead
):
    monkeypatch.setattr(parquet, "_OPEN_COLUMNS_BYTES", 0)
    wide = np.random.default_rng(0).normal(size=(2500, 300)).astype(np.float32)
    wide[::7, 5] = np.nan
    columns = {f"f{j}": pa.array(column, from_pandas=True) for j, column in enumerate(wide.T)}
    columns["f3"] = columns["f3"].cast(pa.float64())
    if beside:
        wide[:, 9] = columns["f9"] = np.arange(len(wide)) % 7
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=1200)
    table = Table(path, Roles(state="one"), block_bytes=5 << 20, read_ahead=read_ahead)
    np.testing.assert_array_equal(np.concatenate([b.features for b in table.batches()]), wide)


def test_sparse_and_masked_arrays():
    np.testing.assert_array_equal(read(scipy.sparse.coo_array(X)).features, X)
    masked = np.ma.masked_equal([[1, 2], [3, -999]], -999)
    assert read(masked, drop_nonfinite=True).features.tolist() == [[1, 2]]


def test_a_lazy_array_is_computed_a_chunk_at_a_time_and_once():
    computed = []

    def note(chunk):
        computed.append(len(chunk))
        return chunk

    lazy = da.from_array(X, chunks=(20, 70)).map_blocks(note, meta=X[:0])
    batches = Table(lazy, Roles(), block_bytes=SMALL).batches()
    computed.clear()
    next(batches)
    assert computed == [20]
    list(batches)
    assert computed == [20, 20, 10]


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (["f2", "f2"], "f2"),
        (["f2", "i1"], "f4"),
        (["f4", "u2", "?"], "f4"),
        (["f4", "i4"], "f8"),
        (["f8", "f2"], "f8"),
    ],
)
def test_features_take_the_narrowest_exact_type(tmp_path, types, expected):
    columns = {f"c{j}": np.array([1, 0, 1], type_) for j, type_ in enumerate(types)}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    for source in (columns, tmp_path / "t.parquet"):
        features = read(source).features
        assert features.dtype == expected
        assert features.T.tolist() == [[1, 0, 1]] * len(types)


def test_lists_between_plain_columns_and_decimals(tmp_path):
    columns = {"a": [Decimal("1.5")], "e": [[2, 3, 4]], "b": [True]}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    table = read(tmp_path / "t.parquet", exclude=("e_1",))
    assert (table.names, table.features.tolist()) == (("a", "e_0", "e_2", "b"), [[1.5, 2, 4, 1]])


def test_missing_and_ragged_lists(tmp_path):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"e": [None, [1.0, 2.0], [3.0, None], []]}), path)
    table = read(path, drop_nonfinite=True)
    assert (table.features.tolist(), table.dropped) == ([[1, 2]], 3)
    pq.write_table(pa.table({"e": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}), path)
    mentions(refusal(path), "row 2", "'e'", "holds 1 values")


def test_arrays_of_different_lengths_are_named():
    arrays = {"train": X, "test": X[:5]}
    mentions(refusal(arrays), "'train' has 50", "'test' has 5", "--exclude")
    np.testing.assert_array_equal(read(arrays, exclude=("train",)).features, X[:5])


@pytest.mark.parametrize(
    "name", ["plain.parquet", "t.tsv.gz", "t.npz", "records.npy", "t.feather", "t.arrows"]
)
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_file_that_is_empty_or_cut_short_is_refused(tmp_path, name, share):
    path = tmp_path / name
    FILES[name](path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    mentions(refusal(path, state_column="site"), name, "still being written")


def test_a_flipped_bit_is_refused_where_the_format_has_checksums(tmp_path):
    np.savez(tmp_path / "t.npz", e=X)
    frame().to_parquet(tmp_path / "t.parquet", write_page_checksum=True, compression=None)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"a\n" + b"1\n" * 500, compresslevel=0))
    for path, inside in [("t.npz", X[40]), ("t.parquet", X[5:8, 3]), ("t.csv.gz", b"1\n1\n")]:
        data = bytearray((tmp_path / path).read_bytes())
        data[data.index(inside if isinstance(inside, bytes) else inside.tobytes())] ^= 1
        (tmp_path / path).write_bytes(data)
        mentions(refusal(tmp_path / path, features_only=True, state_column="site"), path, "damaged")


def test_a_file_that_changes_while_it_is_read_is_refused(csv_file):
    path = csv_file("a\n1\n2\n")
    batches = Table(path, Roles(), block_bytes=8).batches()
    next(batches)
    path.write_text("a\n3\n4\n")
    with pytest.raises(InputError, match="changed while it was being read"):
        list(batches)


@pytest.mark.parametrize("shards", [None, (20, 70)])
def test_a_lost_chunk_of_measurements_is_refused(tmp_path, shards):
    array = zarr.create_array(tmp_path / "a.zarr", data=X, chunks=(10, 35), shards=shards)
    assert not read(tmp_path / "a.zarr").notes
    array[30:40, 35:] = 0  # Zarr deletes the chunk, or drops it from its shard.
    mentions(refusal(tmp_path / "a.zarr"), "row 31", "not stored", "write_empty_chunks")
    array.with_config({"write_empty_chunks": True})[30:40, 35:] = 0
    np.testing.assert_array_equal(read(tmp_path / "a.zarr").features, array[:])


@pytest.mark.parametrize("shards", [None, (20,)])
def test_absent_chunks_that_may_be_meant_are_noted(tmp_path, shards):
    group, states = zarr.create_group(tmp_path / "a.zarr"), np.repeat([1, 1, 1, 0, 2], 10)
    sparse = np.where((X > 1) & (states > 0)[:, None], X, 0)
    group.create_array("e", data=sparse, chunks=(10, 70))
    group.create_array("s", data=states, chunks=(10,), shards=shards)
    table = read(tmp_path / "a.zarr", state_column="s")
    np.testing.assert_array_equal(table.features, sparse)
    mentions(table.notes, "'s', the first from row 31", "'e', the first from row 31")
    assert "'s'" not in read(tmp_path / "a.zarr", exclude=("s",)).notes


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("names", [["größe", "温度"], [f"measurement_{j}" for j in range(600)]])
def test_structured_arrays_with_any_names_and_many_of_them(tmp_path, names):
    values = np.random.default_rng(0).random((3, len(names)))
    np.save(tmp_path / "t.npy", values.view([(name, "f8") for name in names])[:, 0])
    table = read(tmp_path / "t.npy")
    assert (table.names, table.features.tolist()) == (tuple(names), values.tolist())


def test_periods_in_parquet_keep_their_names_before_pandas_is_imported(tmp_path):
    pd.DataFrame({"s": pd.period_range("2024-03", periods=1, freq="M"), "a": 1}).to_parquet(
        tmp_path / "t.pq"
    )
    code = (
        "import sys; from lifestream_storage import reading, roles;"
        "print(*next(reading.Table(sys.argv[1], roles.Roles('s')).batches()).state.names)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "t.pq"]) == b"2024-03\n"


def test_fifty_thousand_columns(tmp_path):
    wide = np.random.default_rng(0).random((3, 50_000), np.float32)
    np.save(tmp_path / "a.npy", wide)
    zarr.create_array(tmp_path / "a.zarr", data=wide, chunks=(2, 20_000))
    pq.write_table(pa.table({"e": list(wide)}), tmp_path / "a.parquet")
    for name in ("a.npy", "a.zarr", "a.parquet"):
        np.testing.assert_array_equal(read(tmp_path / name).features, wide, strict=True)


def test_two_arrays_in_one_npy_are_not_taken_for_one(tmp_path):
    with (tmp_path / "t.npy").open("wb") as file:
        np.save(file, X)
        np.save(file, X)
    mentions(refusal(tmp_path / "t.npy"), "its own file")


def test_pickles_are_refused(tmp_path):
    objects = np.array([{"a": 1}])
    np.save(tmp_path / "t.npy", objects)
    np.savez(tmp_path / "t.npz", e=X[:1], site=objects)
    pickled = [numcodecs.Pickle()]
    zarr.create_array(tmp_path / "t.zarr", shape=3, dtype="f8", zarr_format=2, compressors=pickled)
    for name in ("t.npy", "t.npz", "t.zarr"):
        mentions(refusal(tmp_path / name), name, "pickled")


def test_unknown_and_absent_files(csv_file, tmp_path):
    mentions(refusal(csv_file("a\n1\n", "t.sav")), "t.sav", ".csv")
    mentions(refusal(tmp_path / "absent.csv"), "absent.csv", "does not exist")


def test_roles_and_limits_import_no_heavy_library():
    code = (
        "import sys; from lifestream_storage import limits, roles;"
        "print({'numpy', 'pyarrow', 'obstore'} & set(sys.modules));"
        "import lifestream_storage.reading; print({'pandas', 'zarr', 'dask'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"set()"] * 2


def test_one_row_of_a_large_row_group_costs_little(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_OPEN_COLUMNS_BYTES", 0)
    values = np.arange(60_000.0).reshape(-1, 6)
    pd.DataFrame(values).add_prefix("c").to_parquet(tmp_path / "a.parquet")
    table = Table(tmp_path / "a.parquet", Roles(state="a"), block_bytes=1)
    tracemalloc.start()
    first, peak = table.first_row(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200_000
    rows = [first, *islice(table.batches(), 1100)]
    assert np.array_equal(np.vstack([row.features for row in rows]), values[[0, *range(1100)]])
