import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from lifestream_storage.backends.urls import connect
from lifestream_storage.errors import InputError
from lifestream_storage.reading import expand, fingerprint
from tests.reading.helpers import mentions, read, refusal
from tests.services import NO_AWS

WANTED = ["a.csv", "b.zarr", "part.0.parquet", "site=1/c[1].CSV"]
UNWANTED = [
    *("README.md", "notes.txt", "_SUCCESS", ".a.csv", "~$a.csv", "a.csv.tmp", "d.partial.csv"),
    *("_temporary/e.csv", ".git/f.csv", "b.zarr/g.csv"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    root = tmp_path / "my [data]"
    for name in [*UNWANTED, *WANTED]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    monkeypatch.chdir(root)
    return root


@pytest.mark.parametrize("pattern", [".", "*", "**", "**/*"])
def test_folders_and_globs_skip_what_is_not_data(folder, pattern):
    assert expand([pattern]) == [str(folder / name) for name in WANTED]


def test_patterns_keep_their_order_and_name_each_file_once(folder):
    found = expand(["site=1/c[1].CSV", "*.csv", "site=1/../a.csv", (folder / "a.csv").as_uri()])
    assert found == [str(folder / "site=1/c[1].CSV"), str(folder / "a.csv")]


def test_a_file_named_in_full_is_always_taken(folder):
    assert expand([".a.csv", "~$a.csv"]) == [str(folder / ".a.csv"), str(folder / "~$a.csv")]


def test_txt_files_are_taken_only_when_asked_for(folder):
    assert expand(["*.txt"]) == expand(["notes.txt"]) == [str(folder / "notes.txt")]


def test_a_link_back_up_the_tree_adds_nothing(folder):
    (folder / "site=1" / "up").symlink_to(folder)
    assert expand([str(folder)]) == [str(folder / name) for name in WANTED]


@pytest.mark.parametrize("pattern", ["absent.csv", "*.npy"])
def test_no_match_is_an_error(folder, pattern):
    with pytest.raises(InputError, match="No file matches"):
        expand(["a.csv", pattern])


@pytest.mark.parametrize(("source", "file"), [("a.csv", "a.csv"), ("b.zarr", "b.zarr/g.csv")])
def test_fingerprint_sees_a_replacement_that_keeps_size_and_time(folder, source, file):
    Path(file).write_text("1")
    os.utime(file, (0, 0))
    before = fingerprint(source)
    assert fingerprint(source) == before
    Path("new").write_text("2")
    os.utime("new", (0, 0))
    Path("new").replace(file)
    assert fingerprint(source) != before


@pytest.mark.parametrize(("modern", "chunked"), [(True, False), (False, False), (False, True)])
def test_files_on_a_web_server(tmp_path, server, modern, chunked):
    server.modern, server.chunked = modern, chunked
    frame = pd.DataFrame({"a": [1.5, 2], "b": [3.0, 4]})
    frame.to_parquet(tmp_path / "a b.parquet")
    frame.to_csv(tmp_path / "a b.csv.gz", index=False)
    np.save(tmp_path / "a b.npy", np.asfortranarray(frame))
    np.savez(tmp_path / "a b.npz", **frame)
    for suffix in ("parquet", "csv.gz", "npy", "npz"):
        (url,) = expand([f"{server.url}/a%20b.{suffix}"])
        table = read(url, state_from="filename")
        assert (table.features.tolist(), table.state) == ([[1.5, 3], [2, 4]], ["a b"] * 2)
        assert bool(fingerprint(url)) == modern
    mentions(refusal(f"{server.url}/absent.csv"), "absent.csv", "does not exist")


def test_remote_parquet_fetches_only_the_columns_in_use(tmp_path, server):
    frame = pd.DataFrame({"a": 1.0, "unused": np.random.default_rng(0).random(200_000)})
    frame.to_parquet(tmp_path / "t.parquet")
    assert read(f"{server.url}/t.parquet", exclude=("unused",)).features.sum() == len(frame)
    assert 0 < sum(server.sent) < (tmp_path / "t.parquet").stat().st_size / 5


def test_remote_text_is_fetched_in_large_pieces(csv_file, server):
    csv_file("a\n" + "0.25\n" * 100_000)
    assert read(f"{server.url}/table.csv").features.sum() == 25_000
    assert len(server.sent) < 10


def test_a_url_with_a_secret_is_refused_without_repeating_it(server):
    for url in (server.url.replace("//", "//me:secret1@") + "/a.csv", f"{server.url}/a?s=secret1"):
        with pytest.raises(InputError, match="must not hold") as caught:
            expand([url])
        assert "secret1" not in str(caught.value)


def test_s3_without_credentials_is_anonymous(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in (NO_AWS | {"AWS_ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(name, value)
    store, key = connect("s3://bucket/a/b/")
    assert (key, store.config["skip_signature"]) == ("a/b", "true")


@pytest.mark.parametrize("chunked", [False, True])
def test_zarr_on_a_web_server(tmp_path, server, chunked):
    server.chunked = chunked
    values = np.arange(6.0).reshape(3, 2)
    zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(2, 2))
    xr.Dataset({"e": (("row", "j"), values)}).to_zarr(tmp_path / "b.zarr", zarr_format=2)
    for name in ("a.zarr", "b.zarr"):
        np.testing.assert_array_equal(read(f"{server.url}/{name}").features, values)
