"""Gaps, categories, patterns and the other ways of giving roles, as a `Table` reads them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from lifestream_storage.errors import InputError
from lifestream_storage.levels import level_codes
from lifestream_storage.reading import Table
from lifestream_storage.roles import Roles

ROWS = 300


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "row": np.arange(ROWS),
            "id": [f"P{i:03}" for i in rng.permutation(ROWS)],
            "seen": np.repeat(["1/2/24", "13/2/24"], ROWS // 2),
            "age": np.where(np.arange(ROWS) % 7, rng.normal(50, 9, ROWS).round(1), np.nan),
            "smoker": rng.choice(np.array(["never", "None", "daily", None]), ROWS),
            "stage": rng.integers(1, 4, ROWS),
            "late": [None] * 250 + ["yes", "no"] * 25,
        }
    )


def saved(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path, index=False)
    return path


def read(source, roles=None, **options):
    table = Table(source, roles or Roles(), **options)
    batches = list(table.batches())
    return table, np.concatenate([batch.features for batch in batches]), batches


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_each_column_gets_its_use_and_no_row_is_lost(frame, tmp_path, name):
    table, X, batches = read(
        saved(frame, tmp_path / name), Roles(categorical=("st*",)), block_bytes=999
    )
    assert table.roles.features == ("age", "smoker", "stage", "late")
    assert table.roles.categorical == ("smoker", "stage", "late")
    assert table.roles.exclude == ("row", "id", "seen")
    for said in "'row', as row numbers", "'id', as identifiers", "'seen', as dates":
        assert any(said in note for note in table.notes)
    np.testing.assert_array_equal(X[:, 0], frame.age)
    for j, column in enumerate(table.roles.categorical, 1):
        names = batches[-1].levels[j]
        found = pd.Series(X[:, j]).map(dict(zip(level_codes(names).tolist(), names, strict=True)))
        assert found.fillna("").tolist() == frame[column].fillna("").astype(str).tolist()


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("column", ["age", "stage"])
def test_one_mistyped_cell_is_refused_and_makes_no_category(frame, tmp_path, name, column):
    frame[column] = frame[column].fillna(1).astype(str)
    frame.loc[270, column] = "4o"
    with pytest.raises(InputError, match=f"row 271.*'{column}' holds '4o'"):
        read(saved(frame, tmp_path / name))


def test_quantities_with_units_are_not_taken_for_identifiers(frame):
    with pytest.raises(InputError, match=r"'dose' holds '0.5 mg'.*exclude=\('dose',\)"):
        read(frame.assign(dose=[f"{i + 0.5} mg" for i in range(ROWS)]))


def test_columns_come_and_go(frame):
    roles = read(frame)[0].roles
    table, X, _ = read(frame.drop(columns="smoker").assign(added=1.0), roles)
    assert np.isnan(X[:, 1]).all()
    assert not np.isnan(X[:, 2]).any()
    assert [note.partition(": ")[2] for note in table.notes] == [
        "lacks 'smoker', taken as missing in every row.",
        "passed over 'added', not among the store's features.",
    ]
    with pytest.raises(InputError, match="lacks most of the store's features"):
        read(frame[["age"]], roles)


def test_a_column_that_was_empty_takes_the_kind_of_its_first_values(frame):
    roles = read(frame.assign(smoker=np.nan, age=None))[0].roles
    assert roles.blank == ("age", "smoker")
    later = read(frame, roles)[0].roles
    assert (later.blank, later.categorical) == ((), ("smoker", "late"))


def test_patterns_select_and_exclude_and_an_exact_name_wins():
    frame = pd.DataFrame(np.eye(5), columns=["Metadata_a", "f[1]", "f*", "f2", "g"])
    assert Table(frame, Roles(exclude=("Meta*", "f*"))).roles.features == ("f[1]", "f2", "g")
    assert Table(frame, Roles(include=("f[?]", "g"))).roles.features == ("f[1]", "g")
    with pytest.raises(InputError, match=r"no column 'z\*' for include"):
        Table(frame, Roles(include=("z*",)))


def test_crossed_states_never_run_together():
    frame = pd.DataFrame({"a": ["x/y", "x", "x"], "b": ["z", "y/z", "z"], "f": [1.0, 2, 4]})
    (batch,) = read(frame, Roles(state_column=("a", "b")))[2]
    assert [batch.state.names[code] for code in batch.state.codes] == [r"x\/y/z", r"x/y\/z", "x/z"]


def test_a_known_date_format_settles_an_ambiguous_file():
    roles = Roles(time_column="t", state_from="day")
    first = Table(pd.DataFrame({"t": ["13/02/2018"], "f": [1.0]}), roles).roles
    for text in "01/03/2018", "01/03/2018 10:30", "2018-03-01":
        assert read(pd.DataFrame({"t": [text], "f": [1.0]}), first)[2][0].state.names == (
            "2018-03-01",
        )
    compact = pd.DataFrame({"t": [20180301], "f": [1.0]})
    assert read(compact, replace(roles, date_format="%Y%m%d"))[2][0].state.names == ("2018-03-01",)
    with pytest.raises(InputError, match="date_format='%m/%d/%Y' or date_format='%d/%m/%Y'"):
        Table(pd.DataFrame({"t": ["01/03/2018"], "f": [1.0]}), roles)


def test_roles_come_from_a_second_file_with_the_same_rows(frame, tmp_path):
    main = saved(frame[["id", "age"]], tmp_path / "a.parquet")
    meta, path = frame[["id", "stage"]].assign(y=np.arange(ROWS) / 2), tmp_path / "a_meta.csv"
    roles = Roles("stage", target=("y",), roles_from=str(tmp_path / "{name}_meta.csv"))
    saved(meta, path)
    table, _, batches = read(main, roles, block_bytes=999)
    assert table.roles.features == ("age",)
    assert [int(b.state.names[code]) for b in batches for code in b.state.codes] == [*frame.stage]
    assert np.concatenate([b.target for b in batches]).ravel().tolist() == [*meta.y]
    main = saved(frame[["age", "late"]], main)
    meta = meta.assign(late=frame.late.fillna("no")).drop(columns="id")
    saved(meta, path)
    assert np.concatenate([b.target for b in read(main, roles)[2]]).ravel().tolist() == [*meta.y]
    for wrong, said in (meta[:-1], "fewer rows"), (meta[::-1], "same order"):
        saved(wrong, path)
        with pytest.raises(InputError, match=said):
            read(main, roles)


def test_rows_without_a_target_can_go_while_gaps_stay(frame):
    frame, roles = frame.assign(y=[np.nan, 0.5, 1.5] * 100), Roles(target=("y",))
    with pytest.raises(InputError, match="drop_unlabelled=True"):
        read(frame, roles)
    table, X, _ = read(frame, roles, drop_unlabelled=True)
    assert (table.dropped, len(X)) == (100, 200)
    assert np.isnan(X).any()


def spoiled(kind, folder):
    """A table of a sound column `a`, and a column `bad` that cannot be opened."""
    a, path = np.arange(3.0), folder / f"t.{kind}"
    if kind == "npz":
        np.savez(path, a=a, bad=np.array([{}, 1], object))
    elif kind == "zarr":
        group = zarr.open_group(path, mode="w")
        group["a"] = group["bad"] = a
        metadata = path / "bad" / "zarr.json"
        metadata.write_text(metadata.read_text().replace("zstd", "unknown"))
    elif kind == "parquet":
        pq.write_table(pa.table({"a": a, "bad": [[1.0, 2.0]] * 3}), path)
        start = pq.read_metadata(path).row_group(0).column(1).dictionary_page_offset
        path.write_bytes(path.read_bytes()[:start] + b"\xff" * 9 + path.read_bytes()[start + 9 :])
    elif kind == "csv":
        path.write_text("a,bad,bad\n0,1,x\n1,2,y\n2,3,z\n")
    else:
        return {"a": a, "bad": [[1], [1, 2]]}
    return path


@pytest.mark.parametrize("kind", ["npz", "zarr", "parquet", "csv", "dict"])
def test_an_excluded_column_is_never_opened(tmp_path, kind):
    source = spoiled(kind, tmp_path)
    with pytest.raises(InputError):
        read(source)
    for name in "bad", "b*":
        assert read(source, Roles(exclude=(name,)))[1].tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
@pytest.mark.parametrize("codes", [["01", "02", "1A"], ["1", "2", "1A"], ["01", "02", "10"]])
def test_a_few_repeated_codes_are_a_category(tmp_path, name, codes):
    table, _, batches = read(saved(pd.DataFrame({"code": codes * 30, "a": 0.5}), tmp_path / name))
    assert (table.roles.categorical, batches[-1].levels) == (("code",), {0: tuple(codes)})
