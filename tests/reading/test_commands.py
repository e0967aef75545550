"""Awkward inputs, from the command line to the store."""

import csv
import io
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lifestream import Store
from tests.reading.helpers import mentions, sites

pytestmark = pytest.mark.usefixtures("in_empty_folder")
BY_SITE = ("--state-column", "site")


def counts(cli, store="store"):
    states = cli("status", store, "--json").json["states"]
    return {name: state["rows"] for name, state in states.items()}


def test_reordered_columns_and_other_formats_give_the_same_model(cli):
    frame = sites()
    frame.to_parquet("all.parquet")
    frame[:60].to_parquet("p.parquet")
    frame[60:120].iloc[:, ::-1].to_csv("q.csv", sep=";", decimal=",", encoding="utf-8-sig")
    np.savez("r.npz", site=["r"] * 60, **frame[120:][["b", "c", "a"]])
    cli("ingest", "clean", "all.parquet", *BY_SITE)
    cli("ingest", "store", "p.parquet", *BY_SITE)
    assert cli("ingest", "store", "q.csv", "r.npz").code == 0
    clean, mixed = (cli("fit", store, "--json").json for store in ("clean", "store"))
    np.testing.assert_allclose(mixed["eigenvalues"], clean["eigenvalues"], rtol=1e-10)


def test_a_missing_or_added_column_is_taken_and_said(cli):
    sites("p").to_parquet("p.parquet")
    sites("q", seed=1).drop(columns="b").to_parquet("fewer.parquet")
    sites("r", seed=2).assign(d=1.0).to_parquet("more.parquet")
    cli("ingest", "store", "p.parquet", *BY_SITE)
    ran = cli("ingest", "store", "fewer.parquet", "more.parquet")
    mentions(ran.err, "fewer.parquet: lacks 'b'", "more.parquet: passed over 'd'")
    assert (ran.code, counts(cli)) == (0, {"p": 60, "q": 60, "r": 60})


def test_excluding_a_feature_later_is_refused_even_for_a_known_file(cli):
    sites().to_parquet("t.parquet")
    cli("ingest", "store", "t.parquet", *BY_SITE)
    ran = cli("ingest", "store", "t.parquet", "--exclude", "b")
    assert ran.code == 2
    mentions(ran.err, "'b'", "new store")


def test_an_integer_in_parquet_and_its_digits_in_csv_are_one_state(cli):
    sites([7]).to_parquet("a.parquet")
    sites([7], seed=1).to_csv("b.csv")
    cli("ingest", "store", "a.parquet", "b.csv", *BY_SITE)
    assert counts(cli) == {"7": 120}


def test_the_same_rows_count_once_under_any_name_or_format(cli):
    sites().to_parquet("a.parquet")
    sites().to_parquet("copy.parquet", row_group_size=50)
    sites().to_csv("copy.csv", index=False)
    cli("ingest", "store", "a.parquet", *BY_SITE)
    ran = cli("ingest", "store", "a.parquet", "copy.parquet", "copy.csv")
    assert (ran.code, ran.out.count("counted once")) == (0, 3)
    assert counts(cli) == {"p": 60, "q": 60, "r": 60}


@pytest.mark.parametrize(("option", "rows"), [("--replace", 20), ("--add", 80)])
def test_a_known_path_with_new_content_needs_a_decision(cli, option, rows):
    sites("p").to_csv("t.csv")
    cli("ingest", "store", "t.csv", *BY_SITE)
    sites("p", rows=20, seed=1).to_csv("t.csv")
    ran = cli("ingest", "store", "t.csv")
    mentions(ran.err, "t.csv has changed", "--replace", "--add")
    assert (ran.code, counts(cli)) == (2, {"p": 60})
    for _ in range(2):
        assert (cli("ingest", "store", "t.csv", option).code, counts(cli)) == (0, {"p": rows})


@pytest.mark.parametrize("modern", [True, False])
def test_new_content_at_a_url_is_seen_with_or_without_etags(cli, server, modern):
    server.modern = modern
    sites("p").to_csv("t.csv")
    cli("ingest", "store", f"{server.url}/t.csv", *BY_SITE)
    mentions(cli("ingest", "store", f"{server.url}/t.csv").out, "counted once")
    sites("p", seed=1).to_csv("t.csv")
    mentions(cli("ingest", "store", f"{server.url}/t.csv").err, "has changed")


def test_bad_files_are_named_and_the_good_ones_committed(cli):
    for seed, name in enumerate("bcde"):
        sites(name, seed=seed).to_parquet(f"{name}.parquet")
    Path("a.csv").touch()
    os.truncate("c.parquet", 1000)
    sites("f", seed=9).assign(b=[*range(59), np.inf]).to_parquet("f.parquet")
    np.save("g.npy", np.array([{}]))
    ran = cli("ingest", "store", ".", *BY_SITE)
    mentions(ran.err, "a.csv is empty", "c.parquet", "f.parquet, row 60: column 'b'", "pickled")
    assert (ran.code, counts(cli)) == (2, dict.fromkeys("bde", 60))

    sites("c", seed=1).to_parquet("c.parquet")
    Path("a.csv").unlink()
    Path("g.npy").unlink()
    ran = cli("ingest", "store", ".", "--drop-nonfinite", "--json")  # The store is in "." too.
    assert (ran.code, [file["dropped"] for file in ran.json["files"]]) == (0, [0, 0, 0, 0, 1])
    assert counts(cli) == dict.fromkeys("bcde", 60) | {"f": 59}


def test_a_first_file_that_is_refused_leaves_no_store(cli):
    sites(["p", ""]).to_csv("t.csv")
    ran = cli("ingest", "store", "t.csv", *BY_SITE)
    mentions(ran.err, "row 61 (line 62)", "'site' is empty")
    assert (ran.code, Path("store").exists()) == (2, False)


def test_states_from_folders_file_names_and_times(cli):
    times = pd.date_range("2024-01-31", periods=180, freq="h")
    sites().assign(t=times).to_parquet("parts", partition_cols=["site"])
    cli("ingest", "store", "parts", *BY_SITE, "--exclude", "t")
    assert counts(cli) == {"p": 60, "q": 60, "r": 60}
    cli("ingest", "months", "parts/*/*.parquet", "--state-from", "month", "--time-column", "t")
    assert counts(cli, "months") == {"2024-01": 24, "2024-02": 156}
    for seed, name in enumerate(["x.1", "y"]):
        np.save(f"{name}.npy", np.random.default_rng(seed).random((5, 2)))
    cli("ingest", "named", "*.npy", "--state-from", "filename")
    assert counts(cli, "named") == {"x.1": 5, "y": 5}


def test_odd_names_stay_text_and_never_become_paths(cli):
    states = ["NA", "None", "001", "1", "1.0", "Zürich", "a/b", "..", "../../out", "=1+1"]
    states += ["<script>alert(1)</script>", "[bold]x[/]", "[/oops]", ":smile:"]
    frame = sites([*states, "\x1b[2J"], rows=12).rename(columns={"a": "=A1", "b": "[/b]"})
    frame.to_csv("t.csv", index=False)
    cli("ingest", "store", "t.csv", *BY_SITE)
    assert counts(cli) == dict.fromkeys([*states, "\x1b[2J"], 12)
    assert cli("fit", "store").code == 0
    shown = cli("status", "store").out
    mentions(shown, *states, r"\x1b[2J")
    assert "\x1b" not in shown
    assert not {path.name for path in Path("store").rglob("*")} & {"NA", "Zürich", "b", "out"}

    for name in ("out.csv", "out.parquet"):
        cli("transform", "store", "t.csv", "-o", name, "--keep", "site", "--columns")
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["site", "'=A1", "[/b]", "c"]
    assert [row[0] for row in rows] == frame.site.replace("=1+1", "'=1+1").tolist()
    assert pd.read_parquet("out.parquet").site.tolist() == frame.site.tolist()


def test_transform_aligns_by_name_and_never_overwrites_its_input(cli):
    frame = sites()
    frame.to_csv("t.csv", index=False)
    frame[["c", "a", "b"]].assign(remark="x").to_parquet("other.parquet")
    np.save("bare.npy", frame[["a", "b", "c"]])
    cli("ingest", "store", "t.csv", *BY_SITE)
    cli("fit", "store", "-k", 2)
    cli("transform", "store", "t.csv", "other.parquet", "bare.npy", "-o", "{name}.out.npy")
    for name in ("other", "bare"):
        np.testing.assert_array_equal(np.load(f"{name}.out.npy"), np.load("t.out.npy"))
    assert np.load("t.out.npy").shape == (180, 2)
    before = Path("t.csv").read_bytes()
    assert cli("transform", "store", "t.csv", "-o", "./t.csv").code == 2
    assert Path("t.csv").read_bytes() == before


def test_a_narrow_file_does_not_narrow_the_output(cli):
    frame = sites()
    frame.to_parquet("wide.parquet")
    frame.astype(dict.fromkeys("abc", "f4")).to_parquet("narrow.parquet")
    cli("ingest", "store", "wide.parquet", *BY_SITE)
    cli("fit", "store", "-k", 2)
    cli("transform", "store", "wide.parquet", "-o", "alone.npy")
    cli("transform", "store", "narrow.parquet", "wide.parquet", "-o", "both.npy")
    np.testing.assert_array_equal(np.load("both.npy")[180:], np.load("alone.npy"), strict=True)


@pytest.mark.parametrize("site", ["p", "new"])
def test_a_few_narrow_rows_do_not_make_a_column_constant(cli, site):
    frame = sites(rows=1000).eval("a = 1000 + a / 4")
    frame.to_parquet("wide.parquet")
    frame[:5].astype(dict.fromkeys("abc", "f2")).assign(site=site).to_parquet("narrow.parquet")
    cli("ingest", "store", "wide.parquet", "narrow.parquet", *BY_SITE)
    assert len(cli("fit", "store", "--json").json["eigenvalues"]) == 3


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_sparks_empty_partitions_are_not_bad_files(cli, suffix):
    Path("in").mkdir()
    for number, rows in enumerate([sites()[:0], sites(), sites()[:0]]):
        getattr(rows, f"to_{suffix}")(f"in/part-0000{number}-c000.{suffix}", index=False)
    Path("in/part-00003-c000.csv").touch()
    ran = cli("ingest", "store", "in", *BY_SITE, "--json")
    outcomes = [file["outcome"] for file in ran.json["files"]]
    assert (ran.code, outcomes) == (0, ["empty", "added", "empty", "empty"])
    assert cli("fit", "store").code == cli("transform", "store", "in", "-o", "o.npy").code == 0
    assert len(np.load("o.npy")) == 180
    getattr(sites()[:0], f"to_{suffix}")(f"in/part-00001-c000.{suffix}")
    assert cli("ingest", "store", "in", "--replace").code == 2  # Its old rows would stay.


def test_file_names_that_are_not_utf_8(cli):
    names = [os.fsdecode(b"caf\xe9.parquet"), os.fsdecode(b"caf\xe8.csv")]
    Path(names[0]).write_bytes(sites("p").drop(columns="site").to_parquet())
    sites("q", seed=1).drop(columns="site").to_csv(names[1])
    for _ in range(2):
        assert cli("ingest", "store", ".", "--state-from", "filename").code == 0
    assert counts(cli) == {r"caf\xe9": 60, r"caf\xe8": 60}
    assert cli("fit", "store").code == cli("verify", "store").code == 0
    assert cli("transform", "store", *names, "-o", "{name}.out.parquet").code == 0
    assert len(list(Path().glob("*.out.parquet"))) == 2


def test_a_terminal_that_shows_only_ascii(cli, monkeypatch):
    sites(["Löbü", "q"]).to_csv("t.csv")
    cli("ingest", "store", "t.csv", *BY_SITE)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "ascii"))
    assert cli("status", "store").code == 0
    assert rb"L\xf6b\xfc" in shown.getvalue()


def test_frames_in_memory_are_read_by_name():
    frame = sites()
    with Store("store") as store:
        store.ingest(frame[:120], state_column="site")
        store.ingest(pl.from_pandas(frame[120:].iloc[:, ::-1]))
        model = store.fit(n_components=2)
    np.testing.assert_allclose(model.mean, frame[["a", "b", "c"]].mean())
    for other in (pl.from_pandas(frame[["c", "a", "b"]]), pa.table(frame[["b", "c", "a"]])):
        np.testing.assert_array_equal(model.transform(other), model.transform(frame))


def test_heart_as_a_new_user(cli, shared_data):
    ingest = "ingest", "store", shared_data / "heart", "--target", "num"
    mentions(cli(*ingest).err, "--state-from filename")
    assert cli(*ingest, "--state-from", "filename").code == 0
    assert sum(counts(cli).values()) == 920
    assert np.isfinite(cli("fit", "store", "--conditional", "--json").json["eigenvalues"]).all()


def test_bike_as_a_new_user(cli, shared_data):
    given = shared_data / "bike_hourly.csv", "--state-column", "mnth", "--target", "cnt"
    mentions(cli("ingest", "store", *given).err, "'dteday', as dates", "'instant', as row numbers")
    assert sum(counts(cli).values()) == 17_379
    mentions(cli("fit", "store", "--conditional").err, "leaked")
    cli("transform", "store", given[0], "-o", "out.parquet", "--keep", "cnt")
    assert pd.read_parquet("out.parquet").cnt.tolist() == pd.read_csv(given[0]).cnt.tolist()
