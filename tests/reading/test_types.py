"""Values that formats write in their own ways: classes, dates, codes for gaps, many levels."""

import json

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lifestream import Store
from lifestream.pipeline.records.tables import CLASSES
from lifestream_storage.format.repository import Repository
from tests.reading.helpers import mentions, read, refusal, sites


@pytest.mark.parametrize("first", [int, bool])
def test_zero_and_one_are_false_and_true(tmp_path, first):
    for seed, kind in enumerate([first, int, bool, float]):
        rows = sites(seed=seed)
        rows.assign(y=(rows.a > 0).astype(kind)).to_csv(tmp_path / f"{seed}.csv", index=False)
    with Store(tmp_path / "s") as store:
        store.ingest(tmp_path / "*.csv", state_column="site", target="y")
    classes = Repository(str(tmp_path / "s")).read()[CLASSES].names
    assert sorted(classes) == [str(first(0)), str(first(1))]
    mixed = pd.DataFrame({"a": 0.5, "y": ["0", "True", "1", "FALSE"]})
    assert read(mixed, target=("y",)).target == list("0110")
    more = read(mixed.assign(y=[2, 0, 1, 0]), target=("y",), classes=("True",))
    assert more.target == ["2", "False", "True", "False"]


def test_a_class_label_has_its_names_and_minus_one_is_no_class(tmp_path):
    def save(labels, names=("neg", "none", "pos")):
        label = {"_type": "ClassLabel", "names": list(names)}
        about = {"huggingface": json.dumps({"info": {"features": {"label": label}}})}
        table = pa.table({"a": [0.5, 1.5, 3.5], "label": labels}, metadata=about)
        pq.write_table(table, tmp_path / "t.parquet")
        return tmp_path / "t.parquet"

    roles = {"target": ("label",)}
    assert read(save([2, 0, 1]), **roles).target == ["pos", "neg", "none"]
    assert read(save([2, 0, 1]), **roles, classes=("0", "1")).target == ["2", "0", "1"]
    assert read(save([0, 1, 2], "123"), **roles).target == ["1", "2", "3"]
    mentions(refusal(save([2, -1, 1]), **roles), "row 2", "--drop-unlabelled")
    assert read(save([-1, -1, -1]), **roles).target is None
    assert np.isnan(read(save([2, -1, 1])).features[:, 1]).tolist() == [False, True, False]


def test_a_data_frame_in_obsm_is_read_by_name(tmp_path):
    rows = sites()[list("abc")].rename(index=str)
    for name in "abc", "cab":
        anndata.AnnData(obs=rows[[]], obsm={"qc": rows[list(name)]}).write(
            tmp_path / f"{name}.h5ad"
        )
    first = read(tmp_path / "abc.h5ad", include=("qc",))
    assert first.names == ("qc:a", "qc:b", "qc:c")
    for later in tmp_path / "cab.h5ad", anndata.read_h5ad(tmp_path / "cab.h5ad"):
        np.testing.assert_array_equal(read(later, **vars(first.roles)).features, rows)


def test_serial_dates(csv_file):
    path = csv_file("visit_date,t,a\n45294,45294,1.5\n45296.75,45296.75,2.5\n")
    dates = np.array(["2024-01-03", "2024-01-05T18"], "M8[ns]")
    table = read(path, time_column="visit_date")
    np.testing.assert_array_equal(table.time, dates)
    mentions(read(path, time_column="t").notes, "--date-format serial")
    np.testing.assert_array_equal(read(path, time_column="t", date_format="serial").time, dates)
    later = csv_file("visit_date,t,a\n2024-01-03,1,1.5\n2024-01-05T18:00,2,2.5\n")
    np.testing.assert_array_equal(read(later, **vars(table.roles)).time, dates)


@pytest.mark.parametrize("day", ["2024-10-27", "27/10/2024"])
def test_zone_names_are_read_where_they_are_unambiguous(csv_file, day):
    def times(*zones):
        return csv_file("t,a\n" + "".join(f"{day} 02:30:00 {zone},1.5\n" for zone in zones))

    utc = [f"2024-10-27T{hour}:30" for hour in ("00", "01", "02", "07")]
    table = read(times("CEST", "CET", "UTC", "EST"), time_column="t")
    np.testing.assert_array_equal(table.time, np.array(utc, "M8[ns]"))
    mentions(refusal(times("CET", "IST"), time_column="t"), "row 2", "IST", "ambiguous")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_declared_codes_are_gaps_in_features_and_targets(dtype):
    rows = pd.DataFrame({"a": np.array([-999, 1, -99.9], dtype), "b": 1.0, "y": [0, 1, -999]})
    codes = {"missing_values": (-999, -99.9)}
    assert np.isnan(read(rows, **codes).features[:, 0]).tolist() == [True, False, True]
    for kind in "class", "numeric":
        mentions(refusal(rows, **codes, target=("y",), target_type=kind), "row 3", "'y'")


def test_a_store_remembers_the_codes(tmp_path):
    rows = sites().mask(sites() == sites().a[0], -999)
    rows.to_csv(tmp_path / "t.csv", index=False)
    rows.replace(-999, np.nan).to_csv(tmp_path / "gaps.csv", index=False)
    with Store(tmp_path / "s") as store:
        store.ingest(tmp_path / "t.csv", state_column="site", missing_values=[-999])
        store.fit(n_components=2)
        store.transform(tmp_path / "*.csv", to=tmp_path / "{name}.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), np.load(tmp_path / "gaps.npy"))


def categories(columns, levels, rows=4000):
    rng = np.random.default_rng(0)
    codes = np.hstack([np.tile(np.arange(levels), (columns, 1)), rng.zipf(1.2, (columns, rows))])
    table = pd.DataFrame(rng.permuted(codes % levels, axis=1).T).add_prefix("c")
    return table.assign(site=np.arange(len(table)) % 2)


def test_only_the_levels_that_a_model_uses_are_kept(tmp_path):
    rows = categories(10, 1000)
    table = read(rows, state_column="site", categorical=("c*",))
    levels = table.batches[-1].levels
    assert [len(names) for names in levels.values()] == [100] * 10
    assert {"(other)", *map(str, rows.c0.value_counts().index[:20])} < set(levels[0])
    assert not np.isnan(table.features).any()
    later = read(rows[:50], **vars(table.roles))
    np.testing.assert_array_equal(later.features, table.features[:50])
    with Store(tmp_path / "s") as store:
        store.ingest(rows, state_column="site", categorical="c*")
        assert store.status().roles["common_levels"] == table.roles.common_levels


def test_too_many_encoded_columns_are_refused_as_they_are_read():
    message = refusal(categories(90, 100, rows=10), state_column="site", categorical=("c*",))
    mentions(message, "9,090 columns once its categories are encoded", "8,192", "--exclude")
