"""Tagging, forecasting, scoring and checking, as a user runs them."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import ortho_group

from benchmarks.hmm import alarms as hmm_alarms
from benchmarks.hmm import scale as hmm_scale
from benchmarks.hmm import synthetic as hmm_synthetic
from benchmarks.hmm.planted import Planted, slow_regimes
from lifestream import NonparametricHMM, Store
from lifestream.pipeline.hmm import timeline
from lifestream.pipeline.hmm.checking import check_arrivals
from lifestream.pipeline.hmm.fitting import refit
from lifestream.pipeline.hmm.tagging import tag_arrivals
from lifestream.pipeline.records.tables import HMM_CHECKS
from tests.hmm.stores import catalogue_of, context_of, machine, saved, stored_tags

FRAME, REGIMES = machine(9000, stay=20)
FRAME["t"] = pd.date_range("2024", periods=9000, freq="s")
OLD, NEW = FRAME[:6000], FRAME[6000:]


@pytest.fixture(scope="module")
def hmm():
    return NonparametricHMM(3).fit(OLD["x"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    steps = Store(folder / "store")
    steps.ingest(*saved(folder, OLD[:2500], OLD[2500:]), no_state=True, time_column="t")
    steps.hmm.fit("x", 3)
    return folder / "store"


@pytest.fixture
def store(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "store")


def add(store, frame, name="new"):
    Store(store).ingest(*saved(store.parent, frame, name=name), no_state=True)


def test_tagging_and_then_life_recover_the_planted_subspace(cli, tmp_path):
    rng = np.random.default_rng(0)
    rows, store = 24_000, tmp_path / "store"
    regimes = slow_regimes(rows, 4, 60, rng)
    sources = rng.standard_normal((rows, 7))
    sources[:, 3:] *= np.exp(rng.normal(0, 0.6, (4, 4)))[regimes]
    sources[:, 3:] += rng.normal(0, 1, (4, 4))[regimes]
    mixing = np.linspace(0.5, 2, 7)[:, None] * ortho_group.rvs(7, random_state=0)
    frame = pd.DataFrame(sources @ mixing.T, columns=list("abcdefg"))
    frame["load"] = rng.gamma(2, size=rows) + 3 * regimes
    stable = np.c_[np.linalg.inv(mixing)[:3], np.zeros(3)]
    frame.to_csv(tmp_path / "rows.csv", index=False)

    assert cli("ingest", store, tmp_path / "rows.csv", "--no-state").code == 0
    assert "hmm tag" in cli("fit", store).err
    assert cli("hmm", "fit", store, "--column", "load", "--json").json["n_states"] == 4
    assert cli("hmm", "tag", store).code == 0
    assert cli("fit", store, "--json").json["k"] == 3
    assert cli("models", "export", store, "-o", tmp_path / "model.npz").code == 0

    found = np.load(tmp_path / "model.npz")["components"]
    quietest = np.linalg.eigh(frame.cov())[1][:, :3]
    assert np.degrees(subspace_angles(found.T, stable.T).max()) < 5
    assert np.degrees(subspace_angles(quietest, stable.T).max()) > 20


def test_tags_are_those_of_the_whole_series_and_no_row_is_rewritten(
    cli, hmm, tmp_path, monkeypatch
):
    monkeypatch.setattr(timeline, "SPAN_ROWS", 700)
    store, order = tmp_path / "store", np.r_[5999:2999:-1, 0:3000]
    files = saved(tmp_path, OLD.iloc[order[:3000]], OLD.iloc[order[3000:]])
    cli("ingest", store, *files, "--no-state", "--time-column", "t")
    cli("hmm", "fit", store, "--column", "x", "-n", 3)
    before = {path: path.stat().st_mtime_ns for path in store.glob("data/shards/**/*")}
    found = cli("hmm", "tag", store, "--json").json

    assert np.array_equal(stored_tags(store), hmm.decode(OLD["x"])[order])
    assert np.mean(stored_tags(store) == REGIMES[order]) > 0.99
    assert found["confidence"] == pytest.approx(hmm.predict_proba(OLD["x"]).max(axis=1).mean())
    assert {path: path.stat().st_mtime_ns for path in store.glob("data/shards/**/*")} == before
    states = cli("status", store, "--json").json["states"]
    assert {name: state["rows"] for name, state in states.items()} == found["rows"]


def test_status_names_the_columns_that_have_a_model(cli, store):
    assert Store(store).status().hidden_models == ("x",)
    assert "hidden-state model: 'x'" in cli("status", store).out


def test_only_new_shards_are_tagged_and_their_past_informs_them(cli, store):
    assert "Tagged 6,000 rows" in cli("hmm", "tag", store).out
    assert "already tagged" in cli("hmm", "tag", store).out
    last = REGIMES[5999]
    # On its own, this value would belong to the neighbouring regime.
    add(store, NEW[:1].assign(x=5.0 * last + (2.7 if last < 2 else -2.7)))
    assert tag_arrivals(context_of(store)).shards == (3,)
    assert stored_tags(store)[-1] == last


def test_a_new_model_retags_every_row_and_life_learns_afresh(cli, store):
    cli("hmm", "tag", store)
    cli("fit", store)
    cli("hmm", "fit", store, "-n", 2)
    add(store, NEW)
    assert tag_arrivals(context_of(store)).shards == (3,)
    assert cli("hmm", "tag", store, "--json").json["shards"] == [1, 2]
    assert "hmm tag" in cli("models", "list", store).out
    Store(store.parent / "fresh").ingest(
        FRAME.assign(s=stored_tags(store)), state_column="s", time_column="t"
    )
    expected = Store(store.parent / "fresh").fit().eigenvalues
    np.testing.assert_allclose(cli("fit", store, "--json").json["eigenvalues"], expected)


def test_a_regime_can_be_forgotten_and_the_other_tags_stay(cli, store):
    cli("hmm", "tag", store)
    before = stored_tags(store)
    assert cli("forget", store, "--state", "regime-1").code == 0
    assert np.array_equal(stored_tags(store), before[before != 1])
    assert cli("verify", store).code == 0
    assert cli("hmm", "fit", store, "--json").json["rows"] == np.count_nonzero(before != 1)
    assert cli("hmm", "tag", store, "--json").json["shards"] == [1, 2]


def test_states_given_at_ingest_are_replaced_only_on_request(cli, tmp_path):
    store = tmp_path / "store"
    cli("ingest", store, *saved(tmp_path, OLD[:900]), "--state", "mine", "--time-column", "t")
    cli("hmm", "fit", store, "--column", "X", "-n", 3)
    ran = cli("hmm", "tag", store)
    assert (ran.code, "--overwrite" in ran.err) == (2, True)
    assert cli("hmm", "tag", store, "--overwrite").code == 0
    assert set(cli("status", store, "--json").json["states"]) == {f"regime-{i}" for i in range(3)}


def test_a_forecast_goes_on_from_the_store_or_from_files(cli, store, hmm):
    for files, series in [([], OLD), (saved(store.parent, NEW, name="new"), NEW)]:
        found = cli(
            "hmm", "forecast", store, *files, "--steps", 3, "--quantile", 0.1, "--json"
        ).json
        expected = hmm.forecast(series["x"], 3)
        np.testing.assert_allclose([found["mean"], found["mode"]], [expected.mean, expected.mode])
        np.testing.assert_allclose(found["quantiles"]["0.1"], expected.quantiles(0.1)[:, 0])
    assert cli("hmm", "forecast", store).out.split("\n")[1].split()[-3:] == ["5%", "50%", "95%"]


def test_a_forecast_is_of_the_sequence_named_or_else_the_latest(tmp_path):
    steps = Store(tmp_path / "store")
    low, high = OLD[REGIMES[:6000] == 0][:400], OLD[REGIMES[:6000] == 2][:300]
    frame = pd.concat([low.assign(unit="low"), high.assign(unit="high")]).drop(columns="t")
    steps.ingest(frame, no_state=True, sequence_column="unit")
    steps.hmm.fit("x", 2)
    assert steps.hmm.forecast().steps.mean == pytest.approx([10], abs=0.4)
    assert steps.hmm.forecast(sequence="low").steps.mean == pytest.approx([0], abs=0.4)


def test_scores_and_each_rows_figures_are_the_estimators(cli, store, hmm):
    (path,), output = saved(store.parent, NEW[::-1], name="new"), store.parent / "out.parquet"
    scores = cli("hmm", "score", store, path, "-o", output, "--json").json["scores"]
    rows, x = pd.read_parquet(output), NEW["x"].to_numpy()
    assert scores["log_density"] == pytest.approx(hmm.score(x) / 3000)
    assert scores["persistence_error"] == pytest.approx(np.abs(np.diff(x)).mean())
    assert rows["time"].dt.tz_localize(None).tolist() == NEW["t"].tolist()
    assert rows["row"].tolist() == list(range(2999, -1, -1))
    assert np.array_equal(rows["regime"], hmm.decode(x))
    np.testing.assert_allclose(rows["mean"], hmm.predict(x))
    np.testing.assert_allclose(rows[["q0.05", "q0.5", "q0.95"]], hmm.predict_quantiles(x))
    assert "On 6,000 rows" in cli("hmm", "score", store).out


def test_new_rows_get_the_estimators_verdict_and_figures(cli, store, hmm):
    add(store, NEW)
    ran, expected = cli("hmm", "check", store, "--json"), hmm.check(NEW["x"])
    assert (ran.code, ran.json["verdict"]) == (0, "ok")
    assert ran.json["comparison"]["p_value"] == expected.comparison.p_value
    assert ran.json["comparison"]["perturbation"] == pytest.approx(
        vars(expected.comparison.perturbation)
    )


def test_drift_and_anomalies_exit_with_3_and_say_where(cli, store):
    shuffled, stuck = NEW.assign(x=NEW["x"].sample(frac=1, random_state=0).values), NEW.copy()
    stuck.loc[7000:7099, "x"] = 5.5
    drifted, faulty = saved(store.parent, shuffled, stuck, name="new")
    ran = cli("hmm", "check", store, drifted)
    assert (ran.code, ran.out.split(":")[0], "Wedin" in ran.out) == (3, "drift", True)
    ran = cli("hmm", "check", store, faulty, "--json")
    (found,) = ran.json["anomalies"]
    assert (ran.code, found["kind"], found["row"]) == (3, "too_predictable", 1099)
    assert (found["source"], found["time"]) == (str(faulty), "2024-01-01T01:58:19Z")


def test_the_monitor_judges_each_arrival_once_and_lets_few_rows_wait(store):
    context = context_of(store)
    assert check_arrivals(context) == {}
    add(store, NEW[:20], "a")
    assert check_arrivals(context) == {}
    add(store, NEW[20:1000], "b")
    ((number, first),) = check_arrivals(context).items()
    assert (number, first.verdict, first.scores.rows) == (1, "ok", 1000)
    assert check_arrivals(context) == {}
    add(store, NEW[1000:].assign(x=lambda rows: rows["x"] + 2.5), "c")
    second = check_arrivals(context)[2]
    assert (second.verdict, second.scores.rows) == ("drift", 2000)
    assert catalogue_of(store)[HMM_CHECKS][2].result == second.to_dict()


def test_mistakes_are_named_with_their_remedy(cli, store):
    for arguments, message in [
        (["fit", "--column", "z"], "no feature 'z'. It has 'x', 'y'"),
        (["fit", "-n", "many"], "whole number from 1 to 64"),
        (["fit", "--max-gap", 0], "--max-gap must be a number above 0"),
        (["fit", "--max-gap", 0.5], "Too few rows"),
        (["tag", "--column", "y"], "none of 'y'"),
        (["forecast", "--steps", 0], "from 1 to 100,000"),
        (["forecast", "--quantile", 95], "between 0 and 1"),
        (["forecast", "--sequence", "a"], "one sequence"),
        (["score", "-o", store.parent / "out.npy"], ".parquet or .csv"),
        (["check"], "Ingest newer rows"),
        (["check", "--level", 0.9], "to 0.5"),
    ]:
        ran = cli("hmm", arguments[0], store, *arguments[1:])
        assert (ran.code, message in ran.err) == (2, True), ran.err


def test_columns_that_cannot_tag_say_why(cli, tmp_path):
    store, rng = tmp_path / "store", np.random.default_rng(0)
    frame = OLD[:900].drop(columns="t").assign(flat=1.0, noise=rng.random(900))
    cli("ingest", store, *saved(tmp_path, frame), "--no-state")
    assert "Run `lifestream hmm fit`" in cli("hmm", "tag", store).err
    assert "for one channel" in cli("hmm", "fit", store, "--method", "spectral").err
    assert "constant" in cli("hmm", "fit", store, "--column", "flat").err
    assert "needs times" in cli("hmm", "fit", store, "--column", "x", "--max-gap", 2).err
    assert "has 1 hidden state" in cli("hmm", "fit", store, "--column", "noise").out
    assert "one regime" in cli("hmm", "tag", store).err
    cli("hmm", "fit", store, "--column", "x", "--method", "spectral")
    assert "Fit the polished model" in cli("hmm", "tag", store, "--column", "x").err
    assert "Name one model" in cli("hmm", "tag", store).err
    assert tag_arrivals(context_of(store)) is None


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        (hmm_synthetic, "| refined |"),
        (hmm_alarms, "| no change |"),
        (hmm_scale, "10,000 rows gave"),
    ],
)
def test_the_benchmarks_run(capsys, benchmark, expected):
    benchmark.main(["--quick"])
    assert expected in capsys.readouterr().out


def test_tags_can_be_the_likeliest_path_and_arrivals_keep_to_that(cli, tmp_path):
    values = Planted.draw(3, np.random.default_rng(0)).sample(3000, np.random.default_rng(1))[0]
    frame, hmm = pd.DataFrame({"x": values}), NonparametricHMM(3).fit(values[:2000])
    (store := Store(path := tmp_path / "store")).ingest(frame[:2000], no_state=True)
    store.hmm.fit(n_states=3)
    by_row = store.hmm.tag()
    assert cli("hmm", "tag", path, "--viterbi", "--json").json["confidence"] < by_row.confidence
    store.ingest(frame[2000:], no_state=True)
    tag_arrivals(context_of(path))
    assert np.array_equal(stored_tags(path)[2000:], hmm.decode(values, algorithm="viterbi")[2000:])
    assert not np.array_equal(stored_tags(path)[2000:], hmm.decode(values)[2000:])


def test_a_refit_keeps_the_settings(store):
    Store(store).hmm.fit("x", 2, bandwidth=0.05)
    again = refit(context_of(store), "x")
    assert (again.n_states, again.bandwidth) == (2, 0.05)
