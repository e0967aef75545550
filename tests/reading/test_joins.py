"""Joining a sheet to a table, matrices whose samples are columns, and keys in the store."""

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from lifestream import Store
from lifestream_storage.errors import InputError
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shard_reader import ShardReader
from lifestream_storage.format.shards import SHARDS
from tests.reading.helpers import mentions, read, refusal, sites

ALL = sites()
ROWS, X = len(ALL), ALL[list("abc")]
IDS = {
    "text": [f"S{i:03}" for i in range(ROWS)],
    "numbers": np.random.default_rng(0).permutation(10_000)[:ROWS],
    "counter": np.arange(ROWS) + 1,
    "floats": np.arange(ROWS) + 1e15,
}


@pytest.fixture
def pair(tmp_path):
    def save(table, sheet, suffix="csv", index=False):
        getattr(table, f"to_{suffix}")(path := tmp_path / f"table.{suffix}", index=index)
        sheet.to_csv(tmp_path / "sheet.csv", index=index)
        return {"source": path, "roles_from": str(tmp_path / "sheet.csv"), "state_column": "site"}

    return save


def shuffled(**columns):
    return ALL[["site"]].assign(**columns).sample(frac=1, random_state=0)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("name", ["sample", "Sample_ID"])
@pytest.mark.parametrize("ids", IDS)
def test_rows_are_joined_by_their_identifiers(pair, ids, name, suffix):
    sheet = shuffled(**{name: IDS[ids]}, y=X.a)
    table = read(**pair(X.assign(sample=IDS[ids]), sheet, suffix), target=("y",), block_bytes=999)
    assert (table.state, table.names) == (ALL.site.tolist(), ("a", "b", "c"))
    np.testing.assert_array_equal(table.target[:, 0], X.a)
    assert table.roles.key_column == "sample"


def test_a_sheet_may_hold_more_rows_lose_zeros_and_serve_many_rows(pair):
    padded = X.assign(id=[f"{i:05}" for i in range(ROWS)])
    assert read(**pair(padded[50:], shuffled(n=range(ROWS)))).state == ALL.site[50:].tolist()
    cells = X.assign(donor=ALL.site + "1")
    sheet = pd.DataFrame({"Donor ID": ["r1", "q1", "p1"], "site": list("rqp")})
    assert read(**pair(cells, sheet)).state == ALL.site.tolist()


def test_counts_and_row_numbers_are_not_taken_for_identifiers(pair):
    counts = X.assign(reads=np.arange(ROWS) % 7)
    table = read(**pair(counts, ALL[["site"]].assign(n=range(ROWS))))
    assert (table.state, table.names[-1]) == (ALL.site.tolist(), "reads")
    sheet = shuffled(ID=IDS["text"]).reset_index(drop=True)
    assert read(**pair(X.assign(id=IDS["text"]), sheet, index=True)).state == ALL.site.tolist()


def test_a_quantity_is_not_taken_for_one_of_a_long_sheets_numbers(pair):
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame({"n": range(50_000), "site": rng.choice(["p", "q"], 50_000)})
    table = read(**pair(pd.DataFrame({"income": rng.integers(50_000, size=50_000)}), sheet))
    assert table.state == sheet.site.tolist()


def test_a_gap_in_the_sheet_is_located_there(pair):
    sheet = shuffled(id=IDS["text"], y=X.a).reset_index(drop=True)
    files = pair(X.assign(id=IDS["text"]), sheet.assign(y=sheet.y.mask(sheet.index == 4)))
    mentions(refusal(**files, target=("y",)), f"row 5 of {files['roles_from']}", "'y'")


def test_rival_keys_are_refused_until_one_is_named(pair):
    sheet = shuffled(ID=IDS["text"]).assign(row=range(ROWS))
    files = pair(X.assign(row=range(ROWS), sample=IDS["text"]), sheet)
    mentions(refusal(**files), "'row'", "'sample' = 'ID'", "--key-column")
    for name in "sample", "ID":
        assert read(**files, key_column=name).state == ALL.site.tolist()


@pytest.mark.parametrize("ids", ["text", "numbers"])
def test_identifiers_that_do_not_match_never_give_way_to_position(pair, ids):
    table, sheet = X.assign(sample=IDS[ids]), shuffled(ID=IDS[ids])
    mistyped = sheet.assign(ID=sheet.ID.mask(sheet.index == 7, sheet.ID.max() * 2))
    mentions(refusal(**pair(table, mistyped)), "row 8", f"'{IDS[ids][7]}'", "not in 'ID'")
    repeated = sheet.assign(ID=sheet.ID.mask(sheet.index == 7, IDS[ids][8]))
    mentions(refusal(**pair(table, repeated)), "unique")
    respelt = pair(table, sheet.assign(ID="x" + sheet.ID.astype(str)))
    mentions(refusal(**respelt, key_column="sample"), "Spell them the same")


@pytest.mark.parametrize("vectors", ["true", "false"])
def test_the_order_of_a_delta_table_is_never_trusted(tmp_path, vectors):
    lake, sheet, live = tmp_path / "lake", tmp_path / "sheet.csv", ALL[X.a < 1]
    for part in np.array_split(np.arange(ROWS), 6):
        rows, how = X.assign(id=IDS["numbers"]).iloc[part], {"delta.enableDeletionVectors": vectors}
        write_deltalake(lake, rows.reset_index(drop=True), mode="append", configuration=how)
    DeltaTable(lake).delete("a >= 1")
    shuffled(id=IDS["numbers"]).to_csv(sheet, index=False)
    table = read(lake, roles_from=str(sheet), state_column="site")
    assert dict(zip(table.features[:, 0], table.state)) == dict(zip(live.a, live.site))  # noqa: B905
    with Store(tmp_path / "store") as store:
        store.ingest(lake, roles_from=str(sheet), state_column="site")
        store.fit(n_components=2)
        with pytest.raises(InputError, match="no fixed order"):
            store.transform(lake, to=tmp_path / "out.npy")
        assert store.transform(lake, to=tmp_path / "out.csv", keep=["id"]).rows == len(live)
    live[["site"]].to_csv(sheet, index=False)
    mentions(refusal(lake, roles_from=str(sheet), state_column="site"), "no order to go by")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("ids", ["text", "counter"])
def test_a_matrix_whose_samples_are_its_columns(pair, suffix, ids):
    matrix = X.set_axis(list(map(str, IDS[ids]))).T.rename_axis("gene").reset_index()
    files = pair(matrix, shuffled(sample=IDS[ids]), suffix)
    table = read(**files)
    assert (table.state, table.names) == (ALL.site.tolist(), ("a", "b", "c"))
    np.testing.assert_array_equal(table.features, X)
    later = read(files["source"], features=("c", "a", "b"), features_only=True)
    np.testing.assert_array_equal(later.features, X[list("cab")])


def test_no_sample_of_a_matrix_is_silently_left_out(pair):
    matrix = X.set_axis(IDS["text"]).T.rename_axis("gene").reset_index()
    files = pair(matrix, shuffled(sample=IDS["text"]).drop(index=7))
    mentions(refusal(**files), "lacks 'S007'", "--exclude S007")
    assert len(read(**files, exclude=("S007",)).state) == ROWS - 1


@pytest.mark.parametrize("grouped", [False, True])
def test_keys_stay_with_their_rows_in_the_store(tmp_path, monkeypatch, grouped):
    monkeypatch.setattr("lifestream_storage.format.shards.needs_grouping", lambda _: grouped)
    monkeypatch.setattr("lifestream_storage.reading.table._MOST_ROWS", 50)
    keys = [None, "007", "é" * 40, *IDS["text"][3:]]
    rows = ALL.assign(id=keys, y=X.a.mask(X.b > 1)).sample(frac=1, random_state=1)
    with Store(tmp_path / "s") as store:
        store.ingest(rows, state_column="site", key_column="id", target="y", drop_unlabelled=True)
        store.forget(state="q")
        assert store.verify().ok
    repository, left = Repository(str(tmp_path / "s")), rows.query("site != 'q' and b <= 1")
    (shard,) = repository.read()[SHARDS].values()
    reader = ShardReader(repository, shard)
    assert reader.keys(0, shard.rows).to_pylist() == left.id.tolist()
    assert reader.keys(5, 9).to_pylist() == left.id[5:9].tolist()
    np.testing.assert_array_equal(reader.features.read(0, shard.rows), left[list("abc")])
