import numpy as np
import pandas as pd
import pytest

from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.reading import expand, fingerprint
from lifestream_storage.writing import write_table
from tests.reading.helpers import mentions, read, refusal

X = np.random.default_rng(0).normal(size=(20, 2))


def test_prefixes_and_globs(s3):
    url = s3.url()
    wanted = [f"{url}/{key}" for key in ("a b.csv", "b.zarr", "site=Zürich/c.csv")]
    for key in (
        "a b.csv",
        "b.zarr/zarr.json",
        "site=Zürich/c.csv",
        "_SUCCESS",
        "_tmp/d.csv",
        "e.txt",
    ):
        s3.put(f"{url}/{key}", b"a\n1\n")
    assert expand([url]) == expand([f"{url}/**/*"]) == wanted
    assert expand([f"{url}/*.csv", f"{url}/site=*"]) == [wanted[0], wanted[2]]
    assert expand([f"{url}/*.txt"]) == [f"{url}/e.txt"]
    assert read(wanted[2], state_column="site").state == ["Zürich"]
    with pytest.raises(InputError, match="No file matches"):
        expand([f"{url}/a"])


def test_a_percent_encoded_folder(s3):
    url = s3.url()
    s3.put(f"{url}/site=a%2Fb/t.csv", b"a\n1\n")
    (found,) = expand([url])
    assert read(found, state_column="site").state == ["a/b"]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npy", "zarr"])
def test_an_output_reads_back_and_replaces_an_earlier_one(s3, suffix):
    url = f"{s3.url()}/out.{suffix}"
    write_table(url, ["a", "b"], [Batch(-X), Batch(-X)])
    before = fingerprint(url)
    write_table(url, ["a", "b"], [Batch(X)])
    np.testing.assert_array_equal(read(url).features, X)
    assert fingerprint(url) != before


def test_refused_credentials_are_named(s3, monkeypatch):
    url = s3.put(f"{s3.url()}/t.csv", pd.DataFrame(X).to_csv().encode())
    for name, value in s3.reader.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StoreError, match="could not be written"):
        write_table(url, ["a", "b"], [Batch(X)])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    mentions(refusal(url), "t.csv", "AWS_SECRET_ACCESS_KEY")
