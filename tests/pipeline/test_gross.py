"""In a store, gross values are named by file, row and column, and change nothing else."""

import numpy as np
import pandas as pd
import pytest

from lifestream import DataError, Store


def table(seed, sites="abcd", rows=1000):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(len(sites) * rows, 4)), columns=["f0", "f1", "f2", "f3"])
    frame["f0"] += np.repeat(range(len(sites)), rows)
    return frame.assign(site=np.repeat(list(sites), rows))


@pytest.mark.parametrize("value", [-999, 1e300])
@pytest.mark.parametrize("how", [[], ["--no-rows"]])
def test_one_cell_changes_neither_k_nor_the_alarms(tmp_path, cli, value, how):
    store, learn, new = tmp_path / "store", table(0), table(1, "x")
    learn.loc[2499, "f2"] = new.loc[9, "f1"] = value
    learn.to_csv(tmp_path / "learn.csv", index=False)
    new.to_csv(tmp_path / "new.csv", index=False)
    table(2, "y").eval("f2 = f2 + 3").to_csv(tmp_path / "shifted.csv", index=False)

    said = cli("ingest", store, tmp_path / "learn.csv", "--state-column", "site", *how).err
    said += (fit := cli("fit", store, "--json")).err
    assert fit.json["k"] == 3
    assert "'f2' in row 2,500 of" in said
    assert "learn.csv" in said

    said = cli("ingest", store, tmp_path / "new.csv", tmp_path / "shifted.csv", *how).err
    said += (check := cli("check", store, "--json")).err
    assert [check.json["states"][name]["verdict"] == "drift" for name in "xy"] == [False, True]
    assert "'f1' in row 10 of" in said
    assert cli("verify", store).code == 0


def test_shrinkage_zero_is_exact_and_a_summary_file_gives_no_row_away(tmp_path, cli):
    learn = table(0, "ab")
    learn.loc[5, "f2"] = -999
    learn.to_csv(file := tmp_path / "learn.csv", index=False)
    store = Store(tmp_path / "store")
    store.ingest(file, state_column="site")
    assert np.allclose(store.fit(1, shrinkage=0).mean, learn.iloc[:, :4].mean())
    assert np.allclose(
        store.fit(1, priors="uniform").mean, learn.drop(5).groupby("site").mean().mean()
    )

    ran = cli(
        "summarize", file, "-o", tmp_path / "s.moments.npz", "--state-column", "site", "--json"
    )
    assert (ran.json["rows"], "'f2' in row 6 of" in ran.err) == (1999, True)


def test_many_huge_values_name_their_file_and_the_remedy(tmp_path):
    learn = table(0)
    learn.loc[1000:1500, "f2"] = 1e300
    learn.to_parquet(tmp_path / "huge.parquet")
    store = Store(tmp_path / "store")
    store.ingest(tmp_path / "huge.parquet", state_column="site")
    with pytest.raises(DataError, match=r"huge\.parquet.*'f2'.*row 1,001.*--shard 1"):
        store.fit()


def test_a_state_in_other_units_is_named_and_left_for_the_check(tmp_path, cli):
    learn = table(0)
    learn.loc[learn.site == "b", "f1"] *= 1e13
    store = Store(tmp_path / "store")
    store.ingest(learn, state_column="site")
    model = store.fit()
    assert model.states == ("a", "c", "d")
    assert "state 'b', in which 'f1'" in cli("explain", store.location).err
    assert model.transform(learn[learn.site != "b"], "columns").std(axis=0).max() < 2
    assert store.check().states["b"].verdict == "drift"
    assert store.fit(accept="b").n_states == 4
