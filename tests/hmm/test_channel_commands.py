"""Models of several columns, through the store and its commands."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import ortho_group
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm import planted_channels as planted
from benchmarks.hmm.planted import slow_regimes
from lifestream import NonparametricHMM, Store
from lifestream.hmm import counts
from lifestream.pipeline.hmm.tagging import tag_arrivals
from lifestream.pipeline.hmm.timeline import Channel
from tests.hmm.stores import context_of, machine, saved, stored_tags

VALUES, REGIMES = planted.shifted(np.random.default_rng(0), 5000, 3, 50)
FRAME = pd.DataFrame(VALUES, columns=["<b>", *"bcdef"])
OLD, NEW = FRAME[:3000], FRAME[3000:]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    store = Store(folder := tmp_path_factory.mktemp("fitted") / "store")
    store.ingest(OLD[:1000], OLD[1000:], no_state=True)
    store.hmm.fit()
    return folder


@pytest.fixture
def store(fitted, tmp_path):
    return shutil.copytree(fitted, tmp_path / "store")


def test_regimes_of_correlation_alone_lead_life_to_the_planted_subspace(cli, tmp_path):
    rng, store = np.random.default_rng(0), tmp_path / "store"
    regimes, sources = slow_regimes(20_000, 3, 200, rng), rng.standard_normal((20_000, 6))
    for regime, pair in enumerate([[3, 4], [4, 5], [5, 3]]):
        own = np.ix_(regimes == regime, pair)
        sources[own] = sources[own] @ [[1, 0.8], [0, 0.6]]
    sources /= np.sqrt(rng.chisquare(6, sources.shape[:1])[:, None] / 6)
    mixing = np.linspace(0.5, 2, 6)[:, None] * ortho_group.rvs(6, random_state=0)
    (path,) = saved(tmp_path, pd.DataFrame(sources @ mixing.T, columns=list("abcdef")))

    assert cli("ingest", store, path, "--no-state").code == 0
    assert "correlate" in cli("hmm", "fit", store).out
    assert cli("hmm", "tag", store).code == 0
    assert adjusted_rand_score(regimes, stored_tags(store)) > 0.9
    assert cli("fit", store, "--json").json["k"] == 3
    assert cli("models", "export", store, "-o", tmp_path / "model.npz").code == 0
    found = np.load(tmp_path / "model.npz")["components"]
    assert np.degrees(subspace_angles(found.T, np.linalg.inv(mixing)[:3].T).max()) < 8


def test_every_command_agrees_with_the_estimator(cli, store, tmp_path):
    hmm, (path,) = NonparametricHMM().fit(OLD), saved(tmp_path, NEW)
    ahead = cli("hmm", "forecast", store, path, "--steps", 2, "--json").json
    np.testing.assert_allclose(ahead["mean"], hmm.forecast(NEW, 2).mean, atol=0.02)
    assert np.shape(ahead["quantiles"]["0.95"]) == (2, 6)
    assert "Column" in cli("hmm", "forecast", store).out
    assert cli("hmm", "score", store, path, "-o", tmp_path / "out.csv").code == 0
    rows = pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(rows["c.value"], NEW["c"])
    np.testing.assert_allclose(rows["c.mean"], hmm.predict(NEW)[:, 2], atol=0.05)
    np.testing.assert_allclose(rows["log_density"], hmm.score_samples(NEW), atol=0.2)
    assert adjusted_rand_score(rows["regime"], REGIMES[3000:]) > 0.97
    assert cli("hmm", "check", store, path).code == 0
    assert cli("verify", store).code == 0


def test_a_check_names_a_stuck_column(cli, store, tmp_path):
    stuck = NEW.assign(d=NEW["d"].mask((NEW.index >= 3500) & (NEW.index < 3600), 0.5))
    ran = cli("hmm", "check", store, *saved(tmp_path, stuck))
    assert (ran.code, "d: stuck" in ran.out) == (3, True)


def test_columns_are_a_set_and_each_set_has_its_own_model(cli, store):
    found = cli("hmm", "fit", store, "--column", "c", "--column", "b", "-n", 2, "--json").json
    assert (found["column"], found["columns"]) == ("b + c", ["b", "c"])
    assert "Name one model" in cli("hmm", "score", store).err
    for name in Store(store).status().hidden_models:
        assert cli("hmm", "score", store, "--column", name, "--json").json["column"] == name


def test_the_report_describes_each_regime(store, tmp_path):
    trait = Store(store).hmm.fit(["<b>", "b"], 2).regimes[0].traits[0]
    Store(store).report(tmp_path / "page.html")
    assert str(trait).replace("<b>", "&lt;b&gt;") in (tmp_path / "page.html").read_text()


def test_a_refit_reads_only_the_new_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "PILOT_ROWS", 3000)
    store, read, reading = Store(tmp_path / "store"), set(), Channel.read
    store.ingest(OLD, no_state=True)
    store.hmm.fit(n_states=3)
    store.ingest(NEW, no_state=True)
    monkeypatch.setattr(Channel, "read", lambda c, s: read.add(s.shard.number) or reading(c, s))
    fitted = store.hmm.fit(n_states=3)
    assert (read, fitted.rows_counted, fitted.scores.rows) == ({2}, 2000, 5000)


@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_regimes_keep_their_names_and_a_new_one_gets_a_new_name(tmp_path, columns):
    frame, regimes = machine(6000)
    store, early = Store(path := tmp_path / "store"), regimes[:3000] > 0
    store.ingest(frame[:3000][early], no_state=True)
    store.hmm.fit(columns, 2)
    assert tag_arrivals(context_of(path)).shards == (1,)
    store.ingest(frame[3000:], no_state=True)
    store.hmm.fit(columns, 3)
    assert tag_arrivals(context_of(path)).shards == (2,)
    truth = np.r_[regimes[:3000][early], regimes[3000:]]
    assert adjusted_rand_score(truth, stored_tags(path)) > 0.97
    assert np.median(stored_tags(path)[truth == 0]) == 2


def test_a_smooth_column_is_tagged_by_its_lasting_regimes(tmp_path):
    values, regimes = planted.one_smooth_channel(np.random.default_rng(6), 10_000)
    store = Store(tmp_path / "store")
    store.ingest(pd.DataFrame({"x": values}), no_state=True)
    assert store.hmm.fit().n_states == 3
    store.hmm.tag()
    assert adjusted_rand_score(regimes, stored_tags(tmp_path / "store")) > 0.9


@pytest.mark.parametrize("columns", [["x"], ["x", "y", "z", "w"]])
def test_a_refit_places_the_cells_afresh_for_a_regime_that_they_miss(
    tmp_path, monkeypatch, columns
):
    monkeypatch.setattr(counts, "PILOT_ROWS", 3000)
    rng, store = np.random.default_rng(0), Store(tmp_path / "store")
    regimes = np.r_[slow_regimes(3000, 2, 50, rng), slow_regimes(1500, 3, 50, rng)]
    frame = pd.DataFrame(rng.standard_normal((4500, 4)), columns=list("xyzw"))
    frame["x"] += 5 * (regimes == 1)
    frame[columns[-1]] += (30 if len(columns) == 1 else 5) * (regimes == 2)
    for part in (frame[:3000], frame[3000:]):
        store.ingest(part, no_state=True)
        fitted = store.hmm.fit(columns)
    assert (fitted.rows_counted, fitted.n_states, fitted.notes) == (4500, 3, ())


def test_scores_are_not_written_over_their_input(cli, store, tmp_path):
    (path,) = saved(tmp_path, NEW)
    assert cli("hmm", "score", store, path, "-o", path).code == 2
    assert pd.read_parquet(path).shape == NEW.shape


def test_gaps_stay_in_their_columns_and_a_category_of_noise_does_no_harm(cli, tmp_path):
    rng, store = np.random.default_rng(0), tmp_path / "store"
    frame = FRAME.mask(rng.random(FRAME.shape) < 0.1)
    frame.insert(0, "shift", rng.choice(["day", "night"], len(frame)))
    old, new = saved(tmp_path, frame[:3000], frame[3000:])
    assert cli("ingest", store, old, "--no-state").code == 0
    fitted = cli("hmm", "fit", store, "--json").json
    assert (fitted["columns"], fitted["rows"]) == (list(frame), 3000)
    assert cli("hmm", "tag", store).code == 0
    assert adjusted_rand_score(REGIMES[:3000], stored_tags(store)) > 0.97
    assert cli("hmm", "check", store, new, "--json").json["verdict"] == "ok"
    assert cli("hmm", "score", store, new, "-o", tmp_path / "out.parquet").code == 0
    scored = pd.read_parquet(tmp_path / "out.parquet")
    assert (scored["c.value"].isna().sum(), scored["c.mean"].isna().sum()) == (
        frame["c"][3000:].isna().sum(),
        0,
    )
    assert cli("hmm", "fit", store, "--column", "c", "-n", 2).code == 0
    assert cli("hmm", "score", store, new, "--column", "c").code == 0
