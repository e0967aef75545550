"""Folders whose own log says which files count."""

import sys

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from lifestream_storage.backends.s3 import settings
from lifestream_storage.errors import InputError
from lifestream_storage.reading import expand, fingerprint
from tests.reading.helpers import mentions, read, refusal, sites


def delta_table(location, **options):
    """Writes three sites and deletes one and a few rows more. Returns the live rows."""
    frame = sites()
    write_deltalake(location, frame, partition_by=["site"], **options)
    DeltaTable(location, **options).delete("site = 'q' OR a > 1")
    return frame.query("site != 'q' and a <= 1")


def assert_holds(location, live):
    table = read(location, state_column="site")
    found = pd.DataFrame(table.features, columns=table.names).assign(site=table.state)
    assert sorted(found.to_numpy().tolist()) == sorted(live.to_numpy().tolist())


def test_a_delta_table_is_one_source_of_its_live_rows(tmp_path):
    location = str(tmp_path / "my events.parquet")
    live = delta_table(location)
    for pattern in (location, str(tmp_path), f"{tmp_path}/*"):
        assert expand([pattern]) == [location]
    assert_holds(location, live)
    before, rows = fingerprint(location), read(location, state_column="site").features
    write_deltalake(location, sites("a", seed=1), mode="append")
    assert fingerprint(location) != before
    np.testing.assert_array_equal(read(location, state_column="site").features[:-60], rows)
    for pattern in (f"{location}/site=p", f"{location}/**/*.parquet"):
        with pytest.raises(InputError, match="is a part of the Delta table"):
            expand([pattern])


def test_a_delta_table_with_deletion_vectors_enabled(tmp_path):
    write_deltalake(tmp_path, sites(), configuration={"delta.enableDeletionVectors": "true"})
    DeltaTable(tmp_path).delete("site = 'q'")
    assert_holds(tmp_path, sites().query("site != 'q'"))


def test_a_delta_table_on_s3(s3):
    url = s3.url()
    live = delta_table(f"{url}/events", storage_options=settings())
    assert expand([url]) == expand([f"{url}/events"]) == [f"{url}/events"]
    assert_holds(f"{url}/events", live)
    with pytest.raises(InputError, match="is a part of the Delta table"):
        expand([f"{url}/events/site=p"])


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    delta_table(tmp_path)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    monkeypatch.delitem(sys.modules, "lifestream_storage.reading.formats.delta", raising=False)
    mentions(refusal(tmp_path), "pip install deltalake")


@pytest.mark.parametrize(
    ("kind", "marker"),
    [
        ("Hudi", ".hoodie/hoodie.properties"),
        ("Iceberg", "metadata/v1.metadata.json"),
        ("Iceberg", "metadata/00001-5d3c.metadata.json"),
    ],
)
def test_other_table_formats_are_refused_by_name(csv_file, tmp_path, kind, marker):
    csv_file("{}", f"t/{marker}")
    sites().to_parquet(csv_file("", "t/data/0.parquet"))
    (found,) = expand([str(tmp_path)])
    mentions(refusal(found), f"{kind} table")
    with pytest.raises(InputError, match=f"{kind} table"):
        expand([str(tmp_path / "t" / "data")])
